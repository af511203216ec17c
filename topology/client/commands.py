"""Sends commands to the control topic and waits for their replies in the status topic."""

import getpass
import os
import socket
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
from confluent_kafka import KafkaException
from msgspec.structs import replace

from topology.client.session import Session, UnacknowledgedError
from topology.errors import UserError
from topology.formats.commands import Command, encrypt_command, parse_command
from topology.formats.status import Job
from topology.kafka.admin import REQUEST_TIMEOUT_SECONDS

REPLY_TIMEOUT_SECONDS = 30.0
_POLL_INTERVAL_SECONDS = 0.05
_WORKER_CHECK_INTERVAL_SECONDS = 1.0

type PollCallback = Callable[[Job | None, bool], None]  # (the latest reply, whether any worker is up)


@dataclass(frozen=True)
class CommandHandle:
    """Identifies a command that was written to the control topic at `offset`."""

    id: str
    offset: int
    dry_run: bool = False


class NoReplyError(UserError):
    """The command is in the control topic, but no worker has replied yet."""


class CommandOutcomeUnknownError(NoReplyError):
    """Kafka failed after the command was produced, so the command may have run, or may still run."""

    def __init__(self, command_id: str, cause: str) -> None:
        super().__init__(
            f"The outcome of command {command_id} is unknown: it may have run, or may still run. "
            f"Kafka failed: {cause.rstrip('.')}. Once Kafka answers, look it up with `dlq jobs {command_id}`. "
            "A command that is sent again with the same id acts once."
        )


def get_operator_name() -> str:
    try:
        user = getpass.getuser()
    except OSError:  # a container's user may have no name
        user = f"uid{os.getuid()}"
    return f"{user}@{socket.gethostname()}"


def generate_command_id(prefix: str) -> str:
    return f"{prefix}-{uuid.uuid4().hex[:10]}"


def prepare_command(session: Session, command: Command) -> tuple[str, bytes]:
    """Return the command's id and encoded message, with `id` and `by` filled in.

    Raises UserError if a worker would reject the message.
    """
    command_id = command.id or generate_command_id(command.command)
    if command.topic:
        session.require_topic(command.topic)
    if command.command == "classify" and command.topic and command.fingerprint:
        with session.lock_status_view() as status_view:
            known_fingerprints = [group.fingerprint for group in status_view.get_cause_summaries(command.topic)]
        if command.fingerprint not in known_fingerprints:  # a worker would store a classification that no view shows
            raise UserError(f"{command.topic} has no cause {command.fingerprint!r}. `dlq groups --all` lists them.")
    try:
        data = msgspec.json.encode(
            encrypt_command(
                replace(command, id=command_id, by=command.by or get_operator_name()), session.config.keyring
            )
        )
    except UnicodeEncodeError:
        raise UserError("The command holds text that is not UTF-8. For such a key, use key_base64.") from None
    parse_command(data, session.config.keyring)
    return command_id, data


def send_command(session: Session, command: Command, timeout_seconds: float | None = None) -> CommandHandle:
    """Raises CommandOutcomeUnknownError if Kafka has not acknowledged it within the timeout.

    `timeout_seconds` is raised to the admin request timeout if it is shorter.
    """
    command_id, data = prepare_command(session, command)
    try:
        offset = session.write_control_message(
            data, None if timeout_seconds is None else max(timeout_seconds, REQUEST_TIMEOUT_SECONDS)
        )
    except UnacknowledgedError as error:
        raise _build_kafka_failure_error(command_id, str(error), dry_run=command.dry_run) from None
    return CommandHandle(command_id, offset, command.dry_run)


def _build_kafka_failure_error(command_id: str, cause: str, *, dry_run: bool) -> UserError:
    if dry_run:
        return UserError(f"Kafka failed: {cause.rstrip('.')}. No plan was made, and nothing was changed.")
    return CommandOutcomeUnknownError(command_id, cause)


def get_reply(session: Session, handle: CommandHandle) -> Job | None:
    """Return the command's reply as of the last `session.refresh`, or None."""
    with session.lock_status_view() as status_view:
        return status_view.get_reply(handle.id, handle.offset)


def is_finished(job: Job) -> bool:
    return job.phase == "over"


def is_planned(job: Job) -> bool:
    return job.phase != "plan"


def wait_for_reply(
    session: Session,
    handle: CommandHandle,
    predicate: Callable[[Job], bool] = is_finished,
    timeout_seconds: float | None = REPLY_TIMEOUT_SECONDS,
    on_poll: PollCallback | None = None,
) -> Job:
    """Poll until the reply satisfies `predicate`, and return it.

    Raises NoReplyError after `timeout_seconds` without any reply, or without a live worker to continue the job.
    Kafka errors are retried within the same timeout, and then raise CommandOutcomeUnknownError.
    """
    last_reply_time, last_worker_check_time, is_worker_up = time.monotonic(), float("-inf"), True
    while True:
        try:
            session.refresh()
            if (job := get_reply(session, handle)) and predicate(job):
                return job
            if (now := time.monotonic()) - last_worker_check_time > _WORKER_CHECK_INTERVAL_SECONDS:
                last_worker_check_time, is_worker_up = now, session.is_worker_up()
        except UserError as error:
            raise _build_kafka_failure_error(handle.id, str(error), dry_run=handle.dry_run) from None
        except KafkaException as error:
            if timeout_seconds is not None and time.monotonic() - last_reply_time > timeout_seconds:
                raise _build_kafka_failure_error(
                    handle.id, session.clients.format_error(error), dry_run=handle.dry_run
                ) from None
            time.sleep(_WORKER_CHECK_INTERVAL_SECONDS)
            continue
        if on_poll:
            on_poll(job, is_worker_up)
        if job and is_worker_up:
            last_reply_time = now
        if timeout_seconds is not None and now - last_reply_time > timeout_seconds:
            cause = "No worker has answered" if is_worker_up else "No worker is up"
            if handle.dry_run:
                raise NoReplyError(f"{cause}, and it takes one to make a plan. Nothing was changed.")
            raise NoReplyError(f"{cause}. Command {handle.id} is kept, and runs when one returns: see `dlq jobs`.")
        time.sleep(_POLL_INTERVAL_SECONDS)


def run_command(
    session: Session,
    command: Command,
    timeout_seconds: float | None = REPLY_TIMEOUT_SECONDS,
    on_poll: PollCallback | None = None,
) -> Job:
    """Send `command` and return its final reply, which may be a rejection."""
    return wait_for_reply(
        session, send_command(session, command, timeout_seconds), is_finished, timeout_seconds, on_poll
    )


def plan_command(
    session: Session,
    command: Command,
    timeout_seconds: float | None = REPLY_TIMEOUT_SECONDS,
    on_poll: PollCallback | None = None,
) -> Job:
    """Run `command` as a dry run. The dry run gets its own id, so `command.id` remains unused."""
    return run_command(
        session, replace(command, id=generate_command_id("plan"), dry_run=True), timeout_seconds, on_poll
    )
