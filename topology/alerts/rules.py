"""The alert rules of a topic. A message contains counts, ids and error types, never a payload or an error message."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from topology.config.topic_settings import TopicSettings
from topology.formats.cause_groups import merge_causes
from topology.formats.history import count_records_between
from topology.formats.status import Alert, Cause, Classification, Job, Sample, TaskStatus
from topology.utils.durations import DAY_MS, HOUR_MS, MINUTE_MS, format_duration
from topology.utils.text import format_count

_EVENT_TTL_MS = DAY_MS  # how long a new cause, an aborted job or a task warning keeps its alert firing
_MIN_DEAD_LETTERS = 10  # in the window; a ratio of fewer is not significant
_MIN_BASELINE_RECORDS = 100
_MAX_CAUSE_ALERTS_PER_HOUR = 5  # further causes are combined into one alert
_OTHER_CAUSES_SUBJECT = "others"
# A task repeats "missing_key" for as long as the key is missing, so its TTL is short.
_WARNING_TTL_MS = {"lost_range": _EVENT_TTL_MS, "oversize": _EVENT_TTL_MS, "missing_key": 3 * MINUTE_MS}
ALERT_NAMES = (
    *("depth", "oldest", "expiry_near", "dying", "rise", "new_cause", "returned_cause"),
    *("breaker_open", "max_dead", "job_aborted", *_WARNING_TTL_MS),
)
_HYSTERESIS_FACTOR = 0.8  # a ratio alert resolves below this fraction of its thresholds


class AlertCondition(NamedTuple):
    name: str
    message: str
    subject: str = ""


@dataclass(frozen=True)
class AlertInputs:
    """The state of one topic that the rules evaluate."""

    topic: str
    settings: TopicSettings
    samples: list[Sample]  # oldest first; the last is the current one
    tasks: list[TaskStatus] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)
    classifications: list[Classification] = field(default_factory=list)
    redrives: list[Job] = field(default_factory=list)
    alerts: Mapping[tuple[str, str], Alert] = field(default_factory=dict)  # by (name, subject), including resolved

    @property
    def current_sample(self) -> Sample:
        return self.samples[-1]

    def is_firing(self, name: str, subject: str = "") -> bool:
        return (alert := self.alerts.get((name, subject))) is not None and alert.firing


def evaluate_rules(inputs: AlertInputs) -> list[AlertCondition]:
    return [
        condition
        for rule in (
            _check_backlog,
            _check_dead_letter_ratio,
            _check_causes,
            _check_pauses,
            _check_aborted_redrive,
            _check_task_warnings,
        )
        for condition in rule(inputs)
    ]


def _check_backlog(inputs: AlertInputs) -> Iterator[AlertCondition]:
    sample, thresholds, ttl_ms = inputs.current_sample, inputs.settings.alerts, inputs.settings.dead_ttl
    if thresholds.depth is not None and sample.dead > thresholds.depth:
        depth_text = format_count(sample.dead, "dead letter")
        yield AlertCondition(
            "depth", f"{depth_text}, over the limit of {thresholds.depth:,}. See `dlq groups {inputs.topic}`."
        )
    if sample.oldest_at is None:
        return
    age_ms = sample.at - sample.oldest_at
    if thresholds.oldest is not None and age_ms > thresholds.oldest:
        yield AlertCondition(
            "oldest", f"A dead letter has been open for more than {format_duration(thresholds.oldest)}."
        )
    if ttl_ms and age_ms > ttl_ms * 3 // 4:
        yield AlertCondition(
            "expiry_near",
            f"A dead letter is in the last quarter of dead_ttl, {format_duration(ttl_ms)}. "
            "Re-drive it, or it moves to the archive unhandled.",
        )


def _count_window_records(inputs: AlertInputs) -> tuple[int, int]:
    """Return the number of new dead letters in the window, and the record count that is their ratio's denominator.

    A record becomes a dead letter one full retry schedule after it arrives. The denominator includes the traffic at
    that arrival time; otherwise a few dead letters after a large burst would give a ratio of 100%.
    """
    samples, now, window_ms = inputs.samples, inputs.current_sample.at, inputs.settings.alerts.window
    record_count, dead_count = count_records_between(samples, now - window_ms, now)
    arrived_at = now - sum(inputs.settings.retry)
    # Retries run slightly late, so count over a window that is 25% wider, and scale the result back.
    arrival_count = count_records_between(samples, arrived_at - window_ms * 5 // 4, arrived_at)[0] * 4 // 5
    return dead_count, max(record_count, arrival_count, dead_count)


def _check_dead_letter_ratio(inputs: AlertInputs) -> Iterator[AlertCondition]:
    dead_count, traffic_count = _count_window_records(inputs)
    if not dead_count:
        return
    thresholds, ratio = inputs.settings.alerts, dead_count / traffic_count

    def exceeds_threshold(name: str, threshold: float | None, baseline: float = 0.0) -> bool:
        scale = _HYSTERESIS_FACTOR if inputs.is_firing(name) else 1
        is_significant = dead_count >= _MIN_DEAD_LETTERS * scale
        return threshold is not None and is_significant and ratio - baseline > threshold * scale

    window = format_duration(thresholds.window)
    message = f"{ratio:.1%} of records died in {window} ({dead_count:,} of {traffic_count:,})"
    if exceeds_threshold("dying", thresholds.dying):
        yield AlertCondition("dying", f"{message}, over the limit of {(thresholds.dying or 0) * 100:g}%.")
    # The baseline period ends where the rise started; otherwise a sustained rise would become its own baseline.
    now = inputs.current_sample.at
    rise_started_at = max(inputs.alerts["rise", ""].since, now - DAY_MS) if inputs.is_firing("rise") else now
    baseline_end = rise_started_at - thresholds.window
    baseline_record_count, baseline_dead_count = count_records_between(
        inputs.samples, baseline_end - DAY_MS, baseline_end
    )
    if baseline_record_count >= _MIN_BASELINE_RECORDS:
        baseline = baseline_dead_count / baseline_record_count
        if exceeds_threshold("rise", thresholds.rise, baseline):
            yield AlertCondition("rise", f"{message}, up from {baseline:.1%} in the day before.")


def _find_recent_causes(inputs: AlertInputs) -> Iterator[tuple[int, AlertCondition]]:
    """Yield (timestamp, condition) for each open cause that is new or has returned, and is not classified since."""
    cutoff = inputs.current_sample.at - _EVENT_TTL_MS
    active = {cause.fingerprint for cause in inputs.causes if cause.count and cause.last_seen > cutoff}
    classified_at = {note.fingerprint: note.at for note in inputs.classifications if note.category != "none"}
    for fingerprint, merged in merge_causes([cause for cause in inputs.causes if cause.fingerprint in active]).items():
        if merged.has_returned and merged.last_new_failure_at > cutoff:
            if classified_at.get(fingerprint, 0) < merged.last_replay_success_at:
                message = f"Back after a successful re-drive: {_describe_cause(merged.causes)}."
                yield merged.last_new_failure_at, AlertCondition("returned_cause", message, fingerprint)
        elif merged.first_seen > cutoff and fingerprint not in classified_at:
            message = f"Records die of a new cause: {_describe_cause(merged.causes)}."
            yield merged.first_seen, AlertCondition("new_cause", message, fingerprint)


def _describe_cause(causes: list[Cause]) -> str:
    location = max([cause.where for cause in causes])
    return f"{causes[0].error_type}{f' in {location}' if location else ''} (fingerprint {causes[0].fingerprint})"


def _check_causes(inputs: AlertInputs) -> Iterator[AlertCondition]:
    if not inputs.settings.alerts.new_cause:
        return
    now, is_rate_limited, other_count = (
        inputs.current_sample.at,
        inputs.is_firing("new_cause", _OTHER_CAUSES_SUBJECT),
        0,
    )
    remaining_alert_count = _MAX_CAUSE_ALERTS_PER_HOUR - sum(
        name.endswith("_cause") and subject != _OTHER_CAUSES_SUBJECT and alert.since > now - HOUR_MS
        for (name, subject), alert in inputs.alerts.items()
    )
    for occurred_at, condition in sorted(_find_recent_causes(inputs)):
        if inputs.is_firing(condition.name, condition.subject):
            yield condition
        elif remaining_alert_count > 0 and (not is_rate_limited or occurred_at > now - MINUTE_MS):
            # While the combined alert fires, only a cause from the last minute gets its own: it covers older ones.
            remaining_alert_count -= 1
            yield condition
        else:
            other_count += 1
    if other_count:
        message = f"More causes are new or back: {other_count:,}. See `dlq groups {inputs.topic}`."
        yield AlertCondition("new_cause", message, _OTHER_CAUSES_SUBJECT)


def _check_pauses(inputs: AlertInputs) -> Iterator[AlertCondition]:
    if paused_count := sum(task.paused == "breaker" for task in inputs.tasks):
        yield AlertCondition(
            "breaker_open",
            f"Nearly every attempt fails, so {paused_count} of {len(inputs.tasks)} partitions "
            "wait for a probe to pass.",
        )
    if (max_dead := inputs.settings.max_dead) and inputs.current_sample.dead >= max_dead:
        yield AlertCondition(
            "max_dead", f"The source is paused at max_dead, {max_dead:,}. Re-drive or close dead letters to resume it."
        )


def _check_aborted_redrive(inputs: AlertInputs) -> Iterator[AlertCondition]:
    """The condition holds until a later re-drive is done, no dead letter is open, or _EVENT_TTL_MS has passed."""
    ended_jobs = [job for job in inputs.redrives if job.sent and job.state in ("done", "aborted")]
    last_job = max(ended_jobs, key=lambda job: job.at, default=None)
    sample = inputs.current_sample
    if last_job and last_job.state == "aborted" and sample.dead and sample.at - last_job.updated_at < _EVENT_TTL_MS:
        message = f"Re-drive {last_job.id} was aborted: {last_job.failed:,} of {last_job.sent:,} replays failed again."
        yield AlertCondition("job_aborted", message, last_job.id)


def _check_task_warnings(inputs: AlertInputs) -> Iterator[AlertCondition]:
    warnings = sorted((pair for task in inputs.tasks for pair in task.notices.items()), key=lambda pair: pair[1].at)
    for kind, warning in dict(warnings).items():
        if inputs.current_sample.at - warning.at < _WARNING_TTL_MS.get(kind, _EVENT_TTL_MS):
            yield AlertCondition(kind, warning.message)
