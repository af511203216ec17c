"""The events that flow through the topology's stages, and the names of those stages. See `agents/stages.py`."""

from dataclasses import dataclass

from topology.kafka.fetcher import FetchedBatch
from topology.utils.durations import format_duration

# The stages of the whole app.
CONTROL_STAGE, STATUS_STAGE, CHANGELOG_STAGE, SCAN_STAGE = "control", "status", "changelog", "scan"


def get_source_stage(topic: str) -> str:
    return f"{topic}.source"


def get_retry_stage(topic: str, delay_ms: int) -> str:
    return f"{topic}.retry.{format_duration(delay_ms)}"


def get_dead_letter_stage(topic: str) -> str:
    return f"{topic}.dead_letters"


def get_redrive_stage(topic: str) -> str:
    return f"{topic}.redrive"


@dataclass(frozen=True, slots=True)
class RecordBatch[T]:
    """Records that were fetched from one partition for `owner`: a task, or the reader of its changelog."""

    owner: T
    batch: FetchedBatch


@dataclass(frozen=True, slots=True)
class StatusBatch[T]:
    """Documents that were fetched from the status topic."""

    reader: T
    batch: FetchedBatch


@dataclass(frozen=True, slots=True)
class JobStep[T]:
    """A request to do the next few milliseconds of the jobs of `task`."""

    task: T


type Event = RecordBatch[object] | StatusBatch[object] | JobStep[object]
