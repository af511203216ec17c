"""The queue of a task's source partition. It recognizes replays by their header."""

from collections import deque
from collections.abc import Iterator
from itertools import chain, repeat, starmap
from operator import itemgetter
from typing import Any

from confluent_kafka import Message

from topology.errors import Undecodable
from topology.formats.headers import HEADER_PREFIX, REPLAY_HEADER, RESERVED_HEADERS, split_headers
from topology.formats.offsets import OffsetProgress
from topology.kafka.clients import UNREADABLE_HEADERS
from topology.kafka.fetcher import FetchedBatch
from topology.processing.record_queues import Delivery, PartitionQueue
from topology.record import Record, create_source_record, create_source_records
from topology.stores.replay_store import ReplayStore
from topology.tasks.context import TaskContext, TaskControl

_HEADER_OVERHEAD_BYTES = 150  # memory that a header takes beyond its value
_UNREADABLE: Any = [(REPLAY_HEADER, None)]  # the placeholder for headers that could not be read


class SourceQueue(PartitionQueue):
    """Messages become records only when they are pulled, so that each is still in the CPU cache when it runs."""

    def __init__(self, context: TaskContext, task: TaskControl, progress: OffsetProgress, replays: ReplayStore) -> None:
        super().__init__(context.topic_names.source, progress)
        self._app, self._source, self._task, self._replays = context.app, context.source_partition, task, replays
        self._messages: deque[Message] = deque()

    def receive(self, batch: FetchedBatch) -> None:
        if messages := self._accept_batch(batch):
            if sample := _read_headers(messages[:1])[0]:
                sample_bytes = sum(_HEADER_OVERHEAD_BYTES + len(value or b"") for _, value in sample)
                self._add_memory_usage(len(messages) * sample_bytes)
            self._messages.extend(messages)

    def pull(self, limit: int, now_ms: int) -> list[Record]:
        # The hot path: each step is one loop in C over the batch.
        messages = list(starmap(self._messages.popleft, repeat((), min(limit, len(self._messages)))))
        headers = _read_headers(messages)
        self.needs_admission = any(headers) and _has_own_headers(headers)
        if self.needs_admission:
            records = [
                record for record in map(self._create_record, messages, headers, strict=True) if record is not None
            ]
            if skipped_count := len(messages) - len(records):
                self._release_messages(skipped_count)
                self._task.request_commit()
        else:
            records = create_source_records(messages, headers, self._source)
        self.in_progress.update(records)
        return records

    def _create_record(self, message: Message, headers: Any) -> Record | None:
        """Removes this library's headers. Returns None for a replay that is meant for another app."""
        source = self._source
        if headers is _UNREADABLE:
            error = Undecodable(f"{UNREADABLE_HEADERS}, so the record is stored without any of its headers")
            record = create_source_record(message, None, source)
            self.deliveries[record] = Delivery(record.offset, error=error)
            return record
        headers, replay_header = split_headers(headers) if headers else (None, None)
        if replay_header is None or not replay_header.matches_record(source.topic, source.partition, message.value()):
            return create_source_record(message, headers, source)
        if replay_header.app != self._app:
            return None
        partial_envelope = self._replays.recognize_replay(replay_header, message.key())
        record = create_source_record(message, headers, source, partial_envelope)
        if partial_envelope is not None:
            self.deliveries[record] = Delivery(message.offset() or 0, partial_envelope, is_partial_envelope=True)
        return record

    def has_queued(self, now_ms: int) -> bool:
        return bool(self._messages)

    def get_first_queued_offset(self) -> int | None:
        return self._messages[0].offset() if self._messages else None

    def has_gaps(self) -> bool:
        """Whether a record is queued that the previous owner left unfinished below a finished one."""
        return (offset := self.get_first_queued_offset()) is not None and offset < self._restored_progress.end_offset


def _has_own_headers(headers: list[Any]) -> bool:
    # One substring search costs less than a hash of each name, and usually decides.
    return HEADER_PREFIX in "".join(_iterate_names(headers)) and not RESERVED_HEADERS.isdisjoint(
        _iterate_names(headers)
    )


def _iterate_names(headers: list[Any]) -> Iterator[str]:
    return map(itemgetter(0), chain.from_iterable(filter(None, headers)))


def _read_headers(messages: list[Message]) -> list[Any]:
    """The headers of each message, or None, or `_UNREADABLE`. A second call gives the same result."""
    headers: list[Any] = []
    remaining = map(Message.headers, messages)
    while True:
        try:
            headers.extend(remaining)
            return headers
        except SystemError, UnicodeDecodeError:
            messages[len(headers)].set_headers(_UNREADABLE)  # replaces the incomplete list that it has cached
            headers.append(_UNREADABLE)
