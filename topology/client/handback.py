"""Transfers a source topic to another consumer group without skipping or repeating records."""

import time
from collections.abc import Callable

from topology.client.commands import PollCallback, run_command
from topology.client.session import Session
from topology.errors import UserError
from topology.formats.commands import Command
from topology.formats.status import Ledger
from topology.kafka.topics import format_missing_source


def _validate_target_group(session: Session, group_id: str) -> None:
    if group_id in (session.config.group_id, session.config.control_group_id):
        raise UserError(f"{group_id} is this app's own group. Name the group that is to read the topic next.")
    if member_count := session.cluster.describe_group(group_id).member_count:
        raise UserError(
            f"Group {group_id} has {member_count} live member(s), so Kafka will not move its offsets. Stop them."
        )


def hand_back(
    session: Session,
    pause_command: Command,
    group_id: str,
    timeout_seconds: float | None,
    on_poll: PollCallback | None = None,
    on_drain: Callable[[Ledger], None] | None = None,
) -> dict[int, int]:
    """Return the offsets committed for `group_id`, by partition.

    `pause_command` is the topic's source_only pause, which remains active afterwards.
    """
    topic = session.require_topic(pause_command.topic or "")
    _validate_target_group(session, group_id)
    if not (source := session.cluster.describe_topics([topic]).get(topic)):
        raise UserError(format_missing_source(topic))
    deadline = None if timeout_seconds is None else time.monotonic() + timeout_seconds
    # 1. Stop reading the source.
    if (job := run_command(session, pause_command, timeout_seconds, on_poll)).state != "done":
        raise UserError(f"The pause was {job.state}: {job.message}")
    # 2. Wait until every task has completed all the records that it had consumed.
    while True:
        with session.lock_status_view() as status_view:
            tasks, record_counts, active_pause = (
                status_view.get_tasks(topic),
                status_view.get_ledger(topic),
                status_view.get_active_pause(topic),
            )
        if not active_pause or active_pause.command != job.id:
            raise UserError(f"{topic} was resumed or paused again while it drained. No offset was copied.")
        if sum(task.drained == job.id for task in tasks) >= source.partition_count:
            break
        if deadline and time.monotonic() > deadline:
            raise UserError(
                f"{topic} has not drained: {record_counts.waiting:,} waiting, {record_counts.held:,} held, "
                f"{record_counts.replaying:,} in flight. "
                f"No offset was copied, and it stays paused: run this again, or `dlq resume {topic}`."
            )
        if on_drain:
            on_drain(record_counts)
        if on_poll:
            on_poll(job, session.is_worker_up())
        time.sleep(0.2)
        session.refresh()
    # 3. Copy the offsets. A task commits its offset and its status in one transaction, so the two are equal.
    _validate_target_group(session, group_id)
    session.cluster.set_group_offsets(group_id, {(topic, task.partition): task.position for task in tasks})
    return {task.partition: task.position for task in tasks}
