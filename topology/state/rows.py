"""The rows of a task's state stores, as MessagePack.

This is a stored format. Add a field only at the end and with a default, and keep the `name` of a renamed one.
"""

from typing import Any

import msgspec
from msgspec import Struct, field

from topology.formats.index import Index
from topology.formats.offsets import OffsetProgress
from topology.formats.status import JobPartitionProgress, Ledger, TaskWarning

METADATA_KEY = b"head"
# The key prefix of each store, then the rest of its keys and its values.
RETRIES = b"attempts/"  # id: RetryRow
REPLAYS = b"replays/"  # job id + "/" + cohort: a map from id to ReplayRow
JOBS = b"jobs/"  # job id: JobCheckpoint
BLOCKED_KEYS = b"gates/"  # key digest: BlockedKey
HELD_RECORDS = b"held/"  # key digest + sequence number: an envelope
CAUSES = b"causes/"  # fingerprint: Cause
AGES = b"ages/"  # minute since 1970: AgeBucket
IMPORTED_IDS = b"imported/"  # id: b"1"
ERASED_RETRIES = b"erased/"  # id: the run token of an erased record whose envelope is still in its tier, in decimal
TRACKED_KEYS = b"tracked-keys/"  # key digest: TrackedKey
TRACKED_DEAD = b"tracked-dead/"  # key digest + id: the source offset, in decimal
TRACKED_WAITING = b"tracked-waiting/"  # the same for a record in a tier
KEYS_TO_MARK = b"keys-to-mark/"  # key digest: b"1" while the key may have outdated dead letters that are not marked

encode_value = msgspec.msgpack.Encoder().encode


def create_row_decoder[T](row_type: type[T]) -> msgspec.msgpack.Decoder[T]:
    row_decoder: Any = msgspec.msgpack.Decoder(row_type)
    return row_decoder  # type: ignore[no-any-return]


class TierState(Struct):
    topic_id_hash: str = field(name="tag")  # `progress` is void in a re-created topic
    progress: OffsetProgress = OffsetProgress()
    waiting_count: int = field(name="waiting", default=0)


class KeyTracking(Struct):
    """The state of `detect_outdated`."""

    record_count: int = 0  # rows in TRACKED_DEAD and TRACKED_WAITING
    start_offset: int | None = None  # the source offset at which detection was enabled; None while it is disabled
    needs_backfill: bool = False  # dead letters from before `start_offset` are not tracked yet
    history_offset: int | None = None  # the source must be read from here for passes that were not tracked


class TrackedKey(Struct, array_like=True, gc=False):
    record_count: int = 0
    dead_count: int = 0
    passed_offset: int = -1  # the highest source offset of this key that passed while it was tracked


class TaskMetadata(Struct):
    """A task's positions and counts. Every transaction of the task rewrites this row."""

    format: int = 1
    source_id_hash: str = field(name="source_tag", default="")
    dlq_id_hash: str = field(name="dlq_tag", default="")
    is_start_applied: bool = field(name="started", default=False)  # the `start` setting applies only once
    initial_partition_count: int = field(name="first_partitions", default=0)
    source_progress: OffsetProgress = field(name="source", default=OffsetProgress())
    rewound_below_offset: int = field(name="rewound_below", default=0)  # lower source offsets may have run before
    tiers: dict[int, TierState] = {}  # by delay in ms
    # In the dead-letter topic, all that other producers wrote below this offset has been ingested.
    ingested_offset: int = field(name="adopted", default=0)
    ledger: Ledger = field(default_factory=Ledger)  # changed only through RecordCounts
    blocked_key_count: int = field(name="gates", default=0)
    unconsumed_replay_count: int = field(name="travelling", default=0)  # sent to the source, with no outcome there yet
    # The next four fields belong to CrashIsolation.
    max_uncommitted_records: int | None = field(name="stride", default=None)  # None after a clean close
    process_token: int = field(name="process", default=0)  # of the process that set `max_uncommitted_records`
    isolated_record_id: str | None = field(name="mark", default=None)
    crashed_record_ids: list[str] = field(name="blamed", default_factory=list)  # until counted as a failed attempt
    warnings: dict[str, TaskWarning] = field(name="notices", default_factory=dict)  # by kind
    sequence: int = 0  # written into each dead letter and archive entry; it rises at each start and each plan
    key_tracking: KeyTracking = field(default_factory=KeyTracking)
    segment_roll_times: list[int] = []  # when to append to the compacted topics, for the earliest and latest erase


class RetryRow(Struct, array_like=True, gc=False):
    """A record that waits in a tier."""

    run: int
    attempts: int
    delay_ms: int  # of its tier
    is_replay: bool
    index: Index


class ReplayRow(Struct, array_like=True, gc=False):
    """A dead letter whose replay is in flight."""

    run: int
    job_id: str
    cohort: int
    source_timestamp: int
    is_repaired: bool
    is_unconsumed: bool  # it is in the source topic, and not yet in a tier or held
    skips_outdated: bool = False
    is_erased: bool = False  # its dead letter was erased, so it must not run


class BlockedKey(Struct, array_like=True, gc=False):
    """A key whose later records are held. They are numbered from `first_number` up to, but excluding, `end_number`."""

    blocking_id: str  # of the record that they wait for; empty when the first of them may run
    first_number: int = 0
    end_number: int = 0


class AgeBucket(Struct, array_like=True, gc=False):
    """The open dead letters that died in one minute."""

    count: int
    earliest_ms: int


class JobCheckpoint(Struct):
    """A task's part of a job."""

    progress: JobPartitionProgress = field(name="share")
    started_at_ms: int = field(name="began_at")
    cursor: bytes = b""
    failure_counts: dict[int, int] = field(name="failures", default_factory=dict)  # by cohort
