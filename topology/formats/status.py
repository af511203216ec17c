"""The JSON documents of the status topic. Each has one writer, and replaces the previous document with its key.

Encoded field names and tags are a stored format. Times are milliseconds since the epoch.
"""

from typing import Literal

from msgspec import Struct, field

from topology.formats.commands import Command
from topology.formats.envelope import parse_id
from topology.formats.offsets import OffsetProgress

_MAX_EXPIRED_IDS = 20  # for each partition of a job


class Document(Struct, tag_field="kind", kw_only=True):
    def key(self) -> str:
        raise NotImplementedError


class Ledger(Struct):
    """Record counts since the topic's first run. Invariant: failed = recovered + waiting + dead + closed."""

    passed: int = 0  # source records handled without a tier
    failed: int = 0  # records that entered a tier or were dead-lettered, and imports
    recovered: int = 0  # handled later, by a retry or a replay
    waiting: int = 0  # in a tier, and not also a dead letter
    dead: int = 0  # open dead letters, in flight or not
    closed: int = 0  # skipped, archived, erased or superseded
    superseded: int = 0  # subset of closed: replaced by reprocessing after an offset reset
    replaying: int = 0  # subset of dead: replays without an outcome
    held: int = 0  # blocked by an earlier record of the same key that is in retry
    died: int = 0  # records dead-lettered, excluding failed replays

    def __add__(self, other: Ledger) -> Ledger:
        return Ledger(*(getattr(self, name) + getattr(other, name) for name in self.__struct_fields__))

    @property
    def balanced(self) -> bool:
        return self.failed == self.recovered + self.waiting + self.dead + self.closed


class TaskWarning(Struct):
    """A condition that needs an operator's attention. `at` is its latest occurrence."""

    message: str
    at: int


class TaskStatus(Document, tag="task"):
    """Written by the task, in the transaction of the changes that it counts, at most four times a second."""

    topic: str
    partition: int
    at: int
    worker: str
    release: str = ""
    running: bool = True  # false after the task has closed cleanly
    managed: bool = False  # the topic has no handler
    position: int = 0  # the committed source offset
    first_partitions: int = 0  # the source's partition count at the task's first run
    ledger: Ledger = field(default_factory=Ledger)
    tiers: dict[str, int] = {}  # records in each tier, by its delay as in the topic's name
    retired: list[str] = []  # keys of `tiers` that are no longer configured
    tier_positions: dict[str, int] = {}  # the next offset to consume from each tier, keyed like `tiers`
    oldest_at: int | None = None  # dead_at of the oldest open dead letter, up to a minute early
    paused: Literal["operator", "breaker", "max_dead"] | None = None
    drained: str | None = None  # id of the source_only pause under which nothing is left in flight, waiting or held
    notices: dict[str, TaskWarning] = {}  # by kind: lost_range, oversize, missing_key
    previous_group: str | None = None  # the consumer group that the topic is taken over from

    def key(self) -> str:
        return f"task/{self.topic}/{self.partition}"


class Cause(Document, tag="cause"):
    """Written by the task: its dead letters of one fingerprint. Retained at count 0 to detect a recurrence."""

    topic: str
    partition: int
    fingerprint: str
    error_type: str
    where: str = ""
    count: int = 0
    first_seen: int = 0
    last_seen: int = 0
    releases: list[str] = []  # the latest 10
    sample_id: str | None = None
    sample_message: str = ""  # empty with encryption on, and once the sample is closed
    last_replay_success_at: int = field(default=0, name="fixed_at")
    last_new_dead_letter_at: int = field(default=0, name="fresh_at")  # excludes replays
    hours: dict[int, int] = {}  # dead letters per hour since the epoch, for the latest 48 non-empty hours

    def key(self) -> str:
        return f"cause/{self.topic}/{self.partition}/{self.fingerprint}"


class Classification(Document, tag="note"):
    """Written by the coordinator on a `classify` command."""

    topic: str
    fingerprint: str
    category: str
    note: str
    by: str
    at: int

    def key(self) -> str:
        return f"note/{self.topic}/{self.fingerprint}"


class Pause(Document, tag="pause"):
    """Written by the coordinator on `pause` and `resume` of a topic."""

    topic: str
    paused: bool
    source_only: bool
    command: str
    by: str
    why: str
    at: int

    def key(self) -> str:
        return f"pause/{self.topic}"


class Plan(Struct):
    """The counts from a job's planning phase."""

    matched: int = 0  # entries that it can act on
    causes: dict[str, int] = {}  # `matched` by fingerprint
    left_out: dict[str, int] = {}  # selected but skipped entries, by reason
    waiting: int = 0  # matching records that are still in the tiers


class PlanBound(Struct, omit_defaults=True):
    """Together with its selection, this identifies the entries that a plan counted in one partition."""

    sequence: int  # entries with a higher sequence number were written after the plan began
    source: OffsetProgress | None = None  # for waiting and held records: those that were finished in the source by then
    last_cursor: bytes | None = None  # the last entry within `limit`
    excluded_ids: frozenset[str] = frozenset()  # skipped for a reason that can end without a write


class ExpiredRange(Struct):
    """The dead letters of one partition that `dead_ttl` moved to the archive in one job."""

    count: int
    first_offset: int
    last_offset: int
    ids: list[str]  # the first 20

    @classmethod
    def extend(cls, current: ExpiredRange | None, record_id: str) -> ExpiredRange:
        """`record_id` must have the highest offset so far."""
        offset = parse_id(record_id)[2]
        current = current or cls(0, offset, offset, [])
        return cls(current.count + 1, current.first_offset, offset, [*current.ids, record_id][:_MAX_EXPIRED_IDS])


JobState = Literal["running", "paused", "done", "cancelled", "aborted", "rejected"]


class Job(Document, tag="job"):
    """Written by the coordinator: the reply to a command, and its progress. Jobs form the audit trail."""

    id: str
    state: JobState
    at: int  # when the command was sent
    updated_at: int
    offset: int  # in the control topic, of the latest copy of the command; -1 if the workers made it
    command: str | None = None  # None if it could not be read
    topic: str | None = None
    request: Command | None = None  # without payloads
    digest: str = ""
    conflict: bool = False  # the rejection of a different command that reuses an id
    message: str = ""  # why it was rejected or aborted, or why nothing was done
    phase: Literal["plan", "probe", "act", "over"] = "over"  # "over" once the counts are final
    target: str | None = None
    rate: float | None = None
    plan: Plan | None = None
    partitions: dict[int, int] = {}  # how many entries each partition is to act on
    total: int = 0
    seconds: float | None = None  # estimated duration of `total` at `rate`
    sent: int = 0  # replays, or entries acted on
    succeeded: int = 0
    failed: int = 0
    left_out: dict[str, int] = {}
    selection_digest: str = ""  # of a dry run, which a command that names it as its `plan` must match
    bounds: dict[int, PlanBound] = {}  # of a dry run, for each of `partitions`
    expired: dict[int, ExpiredRange] = {}  # of a job for `dead_ttl`, by partition

    def key(self) -> str:
        return f"job/{self.id}@{self.offset}" if self.conflict else f"job/{self.id}"

    @property
    def ended(self) -> bool:
        return self.state not in ("running", "paused")


class JobSpec(Document, tag="work"):
    """Written by the coordinator: a job's complete command, for the tasks. Deleted when the job ends."""

    job: str
    request: Command
    partitions: int
    dead_before: int | None = None
    planned_at: int | None = None  # these two are from the dry run that `request.plan` names
    bounds: dict[int, PlanBound] | None = None

    def key(self) -> str:
        return f"work/{self.job}"


class JobPartitionProgress(Document, tag="share"):
    """Written by the task: a job's progress in one partition. Deleted when the job ends."""

    job: str
    partition: int
    plan: Plan
    sent: int = 0
    succeeded: int = 0
    failed: int = 0
    left_out: dict[str, int] = {}  # planned but skipped entries, by reason
    finished: bool = False  # the task sends no more replays
    # More than `abort_above` of 100 consecutive replays failed.
    is_over_failure_limit: bool = field(default=False, name="tripped")
    bound: PlanBound | None = None
    is_recounted: bool = False  # `plan` and `bound` cover only its part of the dry run's `limit`
    withdrawn: dict[str, int] = {}  # of `sent`, by reason: replays that ended without an attempt
    expired: ExpiredRange | None = None
    error: str | None = None  # the unexpected error that ended the job in this partition

    def key(self) -> str:
        return f"share/{self.job}/{self.partition}"

    @property
    def in_flight(self) -> int:
        return self.sent - self.succeeded - self.failed - sum(self.withdrawn.values())


class Alert(Document, tag="alert", kw_only=True):
    """Written by the coordinator. `subject` distinguishes alerts of one name, for example by fingerprint."""

    topic: str
    name: str
    subject: str = ""
    message: str
    firing: bool = True
    since: int  # when it fired
    at: int  # when it fired or resolved
    delivered: bool = False  # this state has been delivered to all webhooks
    sent_to: list[int] = []  # 1-based configuration indexes of the webhooks that have received it
    relapsed: bool = False  # it fired again soon after it had resolved, so it is slower to resolve

    def key(self) -> str:
        return f"alert/{self.topic}/{self.name}/{self.subject}"


class Sample(Struct, array_like=True):
    at: int
    dead: int
    waiting: int
    seen: int  # passed + failed
    died: int
    oldest_at: int | None


class History(Document, tag="history"):
    """Written by the coordinator: a topic's totals over time, oldest first. A sample is valid until the next."""

    topic: str
    samples: list[Sample]

    def key(self) -> str:
        return f"history/{self.topic}"


AnyDocument = TaskStatus | Cause | Classification | Pause | Job | JobSpec | JobPartitionProgress | Alert | History
