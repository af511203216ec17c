"""Validates and executes one message of the control topic, and creates its reply."""

import logging
from typing import Protocol

from confluent_kafka import Message
from msgspec.structs import replace

from topology.coordinator.job_manager import JobManager
from topology.coordinator.redrive_target import SourceInfo
from topology.errors import UserError
from topology.formats.commands import Command, parse_command, read_command_id
from topology.formats.status import Classification, Document, Job, Pause
from topology.stores.coordinator_store import CoordinatorStore
from topology.tasks.context import WorkerServices

log = logging.getLogger("topology.control")

_IMMEDIATE_TOPIC_COMMANDS = ("pause", "resume", "classify")  # the others that name a topic start a job


class SourceInspector(Protocol):
    async def inspect_source(self, topic: str, *, includes_groups: bool) -> SourceInfo:
        """Raises UserError if the topic does not exist."""


class CommandProcessor:
    def __init__(
        self, services: WorkerServices, store: CoordinatorStore, jobs: JobManager, inspector: SourceInspector
    ) -> None:
        self._config, self._keyring, self._clock = services.config, services.codec.keyring, services.clock
        self._store, self._jobs, self._inspector = store, jobs, inspector

    async def process_message(self, message: Message) -> Job:
        """It writes only after its last `await`, so that a command's effects and its offset commit together."""
        now_ms, offset, timestamp = self._clock.now_ms(), message.offset() or 0, message.timestamp()[1]
        job_id = read_command_id(message.value()) or f"control-{offset}-{timestamp}"
        reply = Job(job_id, "done", timestamp if 0 < timestamp < now_ms else now_ms, now_ms, offset)
        try:
            command = parse_command(message.value(), self._keyring)
            reply = replace(reply, command=command.command, topic=command.topic, request=command.to_audit_copy())
            reply.digest = command.compute_digest()
            source = await self._inspect_source(command)
            if (earlier := self._store.view.get_accepted_job(job_id)) and earlier.digest == reply.digest:
                return replace(earlier, offset=max(offset, earlier.offset))
            if earlier:
                raise UserError(f"The id {job_id} was used for another command. Choose a new one.")
            return self._jobs.start_job(command, reply, source) if source else self._apply_command(command, reply)
        except UserError as error:
            reason = str(error)
        except Exception as error:  # raising would stop every coordinator that reads this message
            log.exception("Command %s failed.", job_id)
            reason = f"An internal error, {type(error).__name__}. The worker's log has the trace."
        return replace(
            reply, state="rejected", message=reason, conflict=self._store.view.get_accepted_job(job_id) is not None
        )

    async def _inspect_source(self, command: Command) -> SourceInfo | None:
        """Returns None for a command that starts no job."""
        if command.topic is None:
            return None
        self._config.require_topic(command.topic)
        if command.command in _IMMEDIATE_TOPIC_COMMANDS:
            return None
        has_target = command.target or self._config.get_topic_settings(command.topic).redrive_target
        includes_groups = command.command == "redrive" and not has_target
        return await self._inspector.inspect_source(command.topic, includes_groups=includes_groups)

    def _apply_command(self, command: Command, reply: Job) -> Job:
        """For a command whose whole effect is one document."""
        topic, author = command.topic or "", command.by or ""
        document: Document
        if command.job is not None:
            document = self._jobs.create_changed_job(command)
            reply.topic = document.topic
        elif command.command == "classify":
            category = command.category or "none"
            document = Classification(topic, command.fingerprint or "", category, command.note or "", author, reply.at)
        else:
            assert command.command in ("pause", "resume"), f"{command.command} has no branch here"
            is_paused = command.command == "pause"
            document = Pause(topic, is_paused, command.source_only, reply.id, author, command.why or "", reply.at)
        if not command.dry_run:
            self._store.put(document)
        return reply
