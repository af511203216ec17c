"""Finds a record by id in the dead-letter topic, the retry tiers or the archive."""

from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from topology.client.cache import ProgressCallback
from topology.client.listing import Entry, Query, iterate_entries
from topology.client.session import Session
from topology.client.timestamps import format_time
from topology.errors import Undecodable, UserError
from topology.formats.envelope import Envelope, Header, parse_id
from topology.formats.headers import split_headers
from topology.formats.status import Job, TaskStatus
from topology.kafka.clients import read_headers_or_none
from topology.policy.selection import Selection
from topology.utils.durations import parse_duration


@dataclass(frozen=True)
class PendingRetry:
    tier: str  # the name of the tier's topic
    due_at: int | None
    job: str | None  # the id of the re-drive, if the record is a replay


@dataclass(frozen=True)
class LookupResult:
    topic: str
    state: Literal["dead", "waiting", "archived"]
    entry: Entry
    waiting: PendingRetry | None = None  # set for a dead letter if its replay is in a tier
    in_flight: bool | None = False  # None if unknown: its task has replays in flight, but it is in no tier
    original: Entry | None = None  # the entry before its first repair


class RecordNotFoundError(UserError):
    pass


def lookup_record(session: Session, record_id: str, on_progress: ProgressCallback | None = None) -> LookupResult:
    """Refresh the status view and the relevant caches, then find `record_id`. Raises RecordNotFoundError."""
    session.refresh()
    for topic in session.get_candidate_topics(record_id):
        session.get_cache(topic).sync(on_progress)
        if result := _find_in_topic(session, topic, record_id):
            return result
    if job := _find_expiry_job(session, record_id):
        raise RecordNotFoundError(
            f"{record_id} is not a dead letter, in a tier or in the archive. Job {job.id} archived unhandled dead "
            f"letters in its range of offsets at {format_time(job.at)}, after dead_ttl, and the archive keeps them "
            f"only for archive_retention. `dlq jobs {job.id}` shows what expired."
        )
    raise RecordNotFoundError(
        f"{record_id} is not a dead letter, in a tier or in the archive. It may have been handled, be running or "
        "held behind its key, or have left the archive after archive_retention. `dlq list` shows the ids."
    )


def _find_expiry_job(session: Session, record_id: str) -> Job | None:
    topic, partition, offset = parse_id(record_id)
    with session.lock_status_view() as status_view:
        for job in status_view.get_all(Job):
            expired = job.expired.get(partition)
            if job.topic == topic and expired and expired.first_offset <= offset <= expired.last_offset:
                is_listed_in_full = expired.count == len(expired.ids)
                if record_id in expired.ids or not is_listed_in_full:
                    return job
    return None


def _find_in_topic(session: Session, topic: str, record_id: str) -> LookupResult | None:
    selection = Selection(ids=frozenset([record_id]))
    dead_entry = next(iterate_entries(session, Query(topic, selection)), None)
    archived_entries = list(iterate_entries(session, Query(topic, selection, archived=True)))
    original = next(
        (
            candidate
            for candidate in archived_entries
            if candidate.stored.closed and candidate.stored.closed.action == "repair"
        ),
        None,
    )
    with session.lock_status_view() as status_view:
        task = status_view.get(
            TaskStatus, topic, dead_entry.stored.source.partition if dead_entry else parse_id(record_id)[1]
        )
    if dead_entry and not (task and task.ledger.replaying):
        return LookupResult(topic, "dead", dead_entry, original=original)
    if (
        not dead_entry
        and archived_entries
        and archived_entries[0].stored.closed
        and archived_entries[0].stored.closed.action == "erase"
    ):
        return LookupResult(
            topic, "archived", archived_entries[0]
        )  # the erased envelope remains in its tier until it is due
    entry, pending_retry = _find_in_tiers(session, task, record_id) if task else (None, None)
    if dead_entry:
        return LookupResult(
            topic, "dead", dead_entry, pending_retry, True if pending_retry and pending_retry.job else None, original
        )
    if entry:
        return LookupResult(topic, "waiting", entry, pending_retry, original=original)
    if archived_entries:
        return LookupResult(
            topic, "archived", archived_entries[0], original=None if archived_entries[0] is original else original
        )
    return None


def _find_in_tiers(session: Session, task: TaskStatus, record_id: str) -> tuple[Entry | None, PendingRetry | None]:
    topic_names, key = session.config.get_topic_names(task.topic), record_id.encode()
    positions = {
        (topic_names.get_tier_topic(parse_duration(delay)), task.partition): task.tier_positions.get(delay, 0)
        for delay, count in task.tiers.items()
        if count
    }
    candidates = []
    for batch in session.reader.read_batches(positions, session.cluster.get_end_offsets(positions, stable=True)):
        for message in batch:
            if message.key() == key:
                with suppress(Undecodable):  # a malformed record, which its task will dead-letter separately
                    candidates.append(
                        (message.timestamp()[1], message.topic() or "", Entry(session, message.value() or b""))
                    )
    if not candidates:
        return None, None
    _, tier, entry = max(
        candidates, key=lambda candidate: candidate[0]
    )  # the status view lags, so a later tier may have a copy
    return entry, PendingRetry(tier, entry.stored.due_at, entry.stored.job)


def load_full_envelope(session: Session, envelope: Envelope) -> Envelope:
    """Return `envelope` with its key, value and headers, read from the source topic if they were omitted for size."""
    if not envelope.omitted:
        return envelope
    source = envelope.source
    partition_id = (source.topic, source.partition)
    end_offset = min(source.offset + 1, session.cluster.get_end_offsets([partition_id], stable=True)[partition_id])
    with closing(session.reader.read_batches({partition_id: source.offset}, {partition_id: end_offset})) as batches:
        for message in (message for batch in batches for message in batch):
            if message.offset() == source.offset:
                headers = [Header(*pair) for pair in split_headers(read_headers_or_none(message) or [])[0]]
                return replace(envelope, key=message.key(), value=message.value(), headers=headers, omitted=False)
    raise UserError(f"{envelope.id} was too large to carry its payload, and {source.topic} no longer has it.")
