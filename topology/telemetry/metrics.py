"""Prometheus metrics. They are read from the worker at each scrape, so handling a record pays nothing for them.

Each value has one reporter: the owner of its partition, or for the whole app the coordinator. So `sum` over workers
counts nothing twice. Counts come from committed documents, since one that an abort reverted would look like a reset.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from itertools import accumulate
from typing import NamedTuple

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from topology.alerts.rules import ALERT_NAMES
from topology.formats.status import Alert, Job, JobSpec, TaskStatus
from topology.formats.status_view import StatusView
from topology.kafka.admin import PartitionId
from topology.runtime.worker_runtime import WorkerRuntime
from topology.utils.histogram import BUCKET_BOUNDS_SECONDS, Histogram

_TOPIC, _TASK = ("topic",), ("topic", "partition")
_FAMILY_TYPES = {"gauge": GaugeMetricFamily, "counter": CounterMetricFamily, "histogram": HistogramMetricFamily}


class MetricSpec(Enum):
    """Every metric: its name, its type, its labels besides `application`, and its help text."""

    DEAD_LETTERS = "dlq_dead_letters", "gauge", _TASK, "Open dead letters."
    OLDEST_AGE = "dlq_oldest_age_seconds", "gauge", _TASK, "Age of the oldest open dead letter, or 0."
    WAITING = "dlq_waiting", "gauge", (*_TASK, "tier"), "Records in a tier, replays included."
    HELD = "dlq_held", "gauge", _TASK, "Records held behind a key that is in retry."
    REPLAYING = "dlq_replaying", "gauge", _TASK, "Replays without an outcome."
    LAG = "dlq_lag", "gauge", _TASK, "Source offsets not yet passed."
    PAUSED = "dlq_paused", "gauge", (*_TASK, "reason"), "1 while paused by operator, breaker or max_dead."
    PASSED = "dlq_passed", "counter", _TASK, "Source records handled without a tier."
    FAILED = "dlq_failed", "counter", _TASK, "Records that entered a tier or died, and imports."
    RECOVERED = "dlq_recovered", "counter", _TASK, "Failed records handled later, by a retry or a replay."
    DIED = "dlq_died", "counter", _TASK, "Records that became dead letters, without replays that died again."
    CLOSED = "dlq_closed", "counter", _TASK, "Dead letters skipped, archived, erased or superseded."

    HANDLER_TIME = "dlq_handler_seconds", "histogram", _TOPIC, "Handler time of an attempt, averaged over its batch."
    LATENESS = "dlq_lateness_seconds", "histogram", _TOPIC, "How long after it was due a retry ran."
    STUCK_CALLS = "dlq_stuck_calls", "gauge", _TOPIC, "Handler calls that outlived their timeout and have not returned."
    TASKS = "dlq_tasks", "gauge", _TOPIC, "Partitions that this worker runs."
    COMMITS = "dlq_commits", "counter", (), "Transactions that this worker has committed."
    KAFKA_UP = "dlq_kafka_up", "gauge", (), "1 if Kafka answered this worker's last request for offsets."
    COORDINATOR = "dlq_coordinator", "gauge", (), "1 on the worker that is the coordinator."

    PARTITIONS = "dlq_partitions", "gauge", _TOPIC, "Partitions that some worker should run."
    ALERTS = "dlq_alerts", "gauge", ("topic", "name"), "Alerts that fire."
    JOBS = "dlq_jobs", "gauge", ("topic", "state"), "Jobs under way: running or paused."
    JOB_RECORDS = (
        "dlq_job_records",
        "gauge",
        ("topic", "id", "command", "progress"),
        "Of a job under way: total, sent, succeeded, failed.",
    )

    def __init__(self, metric_name: str, metric_type: str, label_names: tuple[str, ...], help_text: str) -> None:
        self.metric_name, self.metric_type = metric_name, metric_type
        self.label_names, self.help_text = label_names, help_text


class _Sample(NamedTuple):
    spec: MetricSpec
    label_values: tuple[object, ...]
    value: float | Histogram


def _sample_task(task: TaskStatus, end_offset: int | None, now_ms: int) -> Iterator[_Sample]:
    labels, ledger = (task.topic, task.partition), task.ledger
    values = {
        MetricSpec.DEAD_LETTERS: ledger.dead,
        MetricSpec.OLDEST_AGE: 0 if task.oldest_at is None else max(0, now_ms - task.oldest_at) / 1000,
        MetricSpec.HELD: ledger.held,
        MetricSpec.REPLAYING: ledger.replaying,
        MetricSpec.PASSED: ledger.passed,
        MetricSpec.FAILED: ledger.failed,
        MetricSpec.RECOVERED: ledger.recovered,
        MetricSpec.DIED: ledger.died,
        MetricSpec.CLOSED: ledger.closed,
    }
    for spec, value in values.items():
        yield _Sample(spec, labels, value)
    for tier, waiting_count in task.tiers.items():
        yield _Sample(MetricSpec.WAITING, (*labels, tier), waiting_count)
    for reason in ("operator", "breaker", "max_dead"):
        yield _Sample(MetricSpec.PAUSED, (*labels, reason), task.paused == reason)
    if end_offset is not None and not task.managed:
        yield _Sample(MetricSpec.LAG, labels, max(0, end_offset - task.position))


def _sample_worker(runtime: WorkerRuntime, end_offsets: Mapping[PartitionId, int]) -> Iterator[_Sample]:
    partition_ids, is_coordinator = (
        runtime.stream_tasks.get_open_tasks(),
        bool(runtime.coordinator_tasks.get_open_tasks()),
    )
    yield _Sample(MetricSpec.COMMITS, (), runtime.commit_manager.commit_count)
    yield _Sample(MetricSpec.COORDINATOR, (), is_coordinator)
    task_counts = Counter(topic for topic, _ in partition_ids)
    for topic, resources in runtime.topic_resources.items():
        yield _Sample(MetricSpec.TASKS, (topic,), task_counts[topic])
        yield _Sample(MetricSpec.STUCK_CALLS, (topic,), resources.executor.stuck_call_count)
        yield _Sample(MetricSpec.HANDLER_TIME, (topic,), resources.executor.handler_seconds)
        yield _Sample(MetricSpec.LATENESS, (topic,), resources.lateness_seconds)
    for partition_id in partition_ids:
        if task := runtime.status_view.get(TaskStatus, *partition_id):
            yield from _sample_task(task, end_offsets.get(partition_id), runtime.clock.now_ms())
    if is_coordinator:
        yield from _sample_app(runtime.status_view, runtime.config.topics)


def _sample_app(status_view: StatusView, topics: Iterable[str]) -> Iterator[_Sample]:
    alert_counts = Counter((alert.topic, alert.name) for alert in status_view.get_all(Alert) if alert.firing)
    jobs = [job for spec in status_view.get_all(JobSpec) if (job := status_view.get(Job, spec.job))]
    job_counts = Counter((job.topic, job.state) for job in jobs)
    for topic in topics:
        yield _Sample(MetricSpec.PARTITIONS, (topic,), len(status_view.get_tasks(topic)))
        for name in ALERT_NAMES:
            yield _Sample(MetricSpec.ALERTS, (topic, name), alert_counts[topic, name])
        for state in ("running", "paused"):
            yield _Sample(MetricSpec.JOBS, (topic, state), job_counts[topic, state])
    for job in jobs:
        counts = {"total": job.total, "sent": job.sent, "succeeded": job.succeeded, "failed": job.failed}
        for progress, record_count in counts.items():
            yield _Sample(MetricSpec.JOB_RECORDS, (job.topic, job.id, job.command, progress), record_count)


class _SampleCollector(Collector):
    def __init__(self, app: str, samples: list[_Sample]) -> None:
        self._app, self._samples = app, samples

    def collect(self) -> Iterable[Metric]:
        families = {
            spec: _FAMILY_TYPES[spec.metric_type](
                spec.metric_name, spec.help_text, labels=[*spec.label_names, "application"]
            )
            for spec in MetricSpec
        }
        for spec, label_values, value in self._samples:
            labels = [*map(str, label_values), self._app]
            if isinstance(value, Histogram):
                buckets = list(zip(map(str, (*BUCKET_BOUNDS_SECONDS, "+Inf")), accumulate(value.counts), strict=True))
                families[spec].add_metric(labels, buckets, value.sum)
            else:
                families[spec].add_metric(labels, float(value))
        return families.values()


def render_metrics(app: str, runtime: WorkerRuntime | None, end_offsets: Mapping[PartitionId, int] | None) -> bytes:
    """`runtime` is None before the worker has connected, and `end_offsets` while Kafka does not answer."""
    samples = [_Sample(MetricSpec.KAFKA_UP, (), end_offsets is not None)]
    if runtime:
        samples += _sample_worker(runtime, end_offsets or {})
    registry = CollectorRegistry()  # not the global one, whose metric names are the app's
    registry.register(_SampleCollector(app, samples))
    return generate_latest(registry)
