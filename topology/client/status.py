"""An app's status, from the status topic and the consumer group's assignment. It reads no dead letters."""

from collections import Counter
from dataclasses import replace

from msgspec import Struct
from msgspec.structs import asdict

from topology.client.session import Session
from topology.errors import UserError
from topology.formats.status import Alert, Job, Ledger, Pause, TaskStatus, TaskWarning
from topology.formats.status_view import CauseSummary, StatusView
from topology.kafka.admin import PartitionId
from topology.kafka.clients import now_ms
from topology.utils.durations import parse_duration


class TierStatus(Struct):
    delay: str
    topic: str
    waiting: int
    retired: bool  # no task's retry policy includes this delay any more
    removable: bool  # retired and drained: its topic can be deleted


class TopicStatus(Ledger, kw_only=True):
    adds_up: bool
    managed: bool
    partitions: int
    tiers: list[TierStatus]
    lag: int | None  # consumer lag on the source topic; None if its end offsets are unavailable
    oldest_at: int | None
    updated_at: int | None
    pause: Pause | None  # the pause that an operator requested
    paused: dict[str, list[int]]  # partitions by pause reason: operator, breaker or max_dead
    notices: dict[str, TaskWarning]
    workers: list[str]
    releases: list[str]
    unserved: list[int]  # partitions that are assigned to no live worker
    stale: str | None  # why the counts may be out of date


class Status(Struct):
    app: str
    at: int
    topics: dict[str, TopicStatus]
    alerts: list[Alert]  # only firing alerts
    jobs: list[Job]  # only jobs that have not ended

    @property
    def is_healthy(self) -> bool:
        """Workers evaluate the alerts, so the absence of alerts counts only if every partition is assigned."""
        return not self.alerts and all(topic.adds_up and not topic.unserved for topic in self.topics.values())


def get_status(session: Session, topic: str | None = None) -> Status:
    source_topics = [session.require_topic(topic)] if topic else session.list_topics()
    assigned_partitions, end_offsets = (
        session.get_assigned_partitions(),
        _fetch_source_end_offsets(session, source_topics),
    )
    with session.lock_status_view() as status_view:
        alerts = [alert for alert in status_view.get_all(Alert) if alert.firing and (not topic or alert.topic == topic)]
        jobs = [job for job in status_view.get_all(Job) if not job.ended and job.topic in source_topics]
        topics = {
            name: _build_topic_status(session, status_view, name, assigned_partitions, end_offsets)
            for name in source_topics
        }
    alerts.sort(key=lambda alert: (alert.topic, alert.since))
    return Status(session.config.app, now_ms(), topics, alerts, sorted(jobs, key=lambda job: job.at))


def _fetch_source_end_offsets(session: Session, topics: list[str]) -> dict[PartitionId, int]:
    try:
        sources = session.cluster.describe_topics(topics).values() if topics else ()
        return session.cluster.get_end_offsets(
            [(source.name, partition) for source in sources for partition in range(source.partition_count)], stable=True
        )
    except UserError:  # a user without ACLs on the source topics still gets everything but the lag
        return {}


def _build_topic_status(
    session: Session,
    status_view: StatusView,
    topic: str,
    assigned_partitions: frozenset[PartitionId] | None,
    all_end_offsets: dict[PartitionId, int],
) -> TopicStatus:
    tasks, record_counts = status_view.get_tasks(topic), status_view.get_ledger(topic)
    end_offsets = {partition: end for (name, partition), end in all_end_offsets.items() if name == topic}
    partitions = sorted({*end_offsets, *(task.partition for task in tasks)})
    unassigned_partitions = (
        []
        if assigned_partitions is None
        else [partition for partition in partitions if (topic, partition) not in assigned_partitions]
    )
    live_tasks = [task for task in tasks if task.running and task.partition not in unassigned_partitions]
    is_managed = any(task.managed for task in tasks)
    paused: dict[str, list[int]] = {}
    for task in tasks:
        if task.paused:
            paused.setdefault(task.paused, []).append(task.partition)
    warnings = sorted((pair for task in tasks for pair in task.notices.items()), key=lambda pair: pair[1].at)
    lags = [max(0, end_offsets[task.partition] - task.position) for task in tasks if task.partition in end_offsets]
    return TopicStatus(
        **asdict(record_counts),
        adds_up=record_counts.balanced,
        managed=is_managed,
        partitions=len(partitions),
        tiers=_build_tier_statuses(session, topic, tasks),
        lag=sum(lags) if lags and not is_managed else None,
        oldest_at=status_view.get_oldest_dead_at(topic),
        updated_at=max((task.at for task in tasks), default=None),
        pause=status_view.get_active_pause(topic),
        paused=paused,
        notices=dict(warnings),
        workers=sorted({task.worker for task in live_tasks}),
        releases=sorted({task.release for task in live_tasks if task.release}),
        unserved=unassigned_partitions,
        stale=_describe_staleness(tasks, partitions, unassigned_partitions, is_rebalancing=assigned_partitions is None),
    )


def _describe_staleness(
    tasks: list[TaskStatus], partitions: list[int], unassigned_partitions: list[int], *, is_rebalancing: bool
) -> str | None:
    """Staleness is derived from the assignment, not from timestamps, because an idle worker writes no status."""
    if not tasks:
        return "No worker has run this topic yet."
    if is_rebalancing:
        return "The workers are rebalancing."
    if unassigned_partitions == partitions:
        return "No worker is up."
    if unassigned_partitions:
        return f"No worker has partition {', '.join(map(str, unassigned_partitions))}."
    if restoring_partitions := sorted(set(partitions) - {task.partition for task in tasks if task.running}):
        return f"Partition {', '.join(map(str, restoring_partitions))} is being restored."
    return None


def _build_tier_statuses(session: Session, topic: str, tasks: list[TaskStatus]) -> list[TierStatus]:
    waiting_counts: Counter[str] = Counter()
    for task in tasks:
        waiting_counts.update(task.tiers)
    configured_delays = {delay for task in tasks for delay in task.tiers if delay not in task.retired}
    topic_names = session.config.get_topic_names(topic)
    return [
        TierStatus(
            delay,
            topic_names.get_tier_topic(parse_duration(delay)),
            count,
            delay not in configured_delays,
            delay not in configured_delays and not count,
        )
        for delay, count in sorted(waiting_counts.items(), key=lambda pair: parse_duration(pair[0]))
    ]


def get_causes(session: Session, topic: str | None = None, *, include_closed: bool = False) -> list[CauseSummary]:
    """Return the causes, largest first per topic. `include_closed` adds those with no open dead letter."""
    source_topics = [session.require_topic(topic)] if topic else session.list_topics()
    with session.lock_status_view() as status_view:
        causes = [
            cause
            for name in source_topics
            for cause in status_view.get_cause_summaries(name)
            if include_closed or cause.count
        ]
    return [replace(cause, sample_message=session.config.redact.mask(cause.sample_message)) for cause in causes]
