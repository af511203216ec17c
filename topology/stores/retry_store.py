"""The records that wait in retry topics, or tiers. Only this module maps a delay to a topic."""

from bisect import bisect_right
from collections.abc import Iterator

from topology.formats.envelope import Envelope
from topology.formats.index import build_index
from topology.kafka.record_collector import RecordCollector
from topology.state.rows import RetryRow, TierState
from topology.state.state_manager import KeyValueStore
from topology.stores.envelope_encoder import EnvelopeEncoder
from topology.tasks.context import TaskContext

WAKE_HEADER = "dlq.wake"  # when the record leaves its tier, so that a waiting envelope need not be decoded


def select_tier(delays_ms: tuple[int, ...], due_at_ms: int, now_ms: int) -> tuple[int, int]:
    """Returns the delay of the tier for a retry, and when the record leaves that tier.

    A tier is first in, first out, so no record may stay in it for longer than its delay. A wait that matches no
    tier takes the longest one that fits, and then moves to another. `delays_ms` ascends from 0.
    """
    wait_ms = due_at_ms - now_ms
    if wait_ms <= 0 or len(delays_ms) == 1:
        return 0, due_at_ms
    delay_ms = delays_ms[max(1, bisect_right(delays_ms, wait_ms) - 1)]
    return delay_ms, min(due_at_ms, now_ms + delay_ms)


class RetryStore:
    """Has one row for each waiting record. An envelope in a tier counts only if its run and attempts match the row."""

    def __init__(
        self,
        context: TaskContext,
        rows: KeyValueStore[RetryRow],
        erased_runs: KeyValueStore[bytes],
        tiers: dict[int, TierState],
        collector: RecordCollector,
        encoder: EnvelopeEncoder,
    ) -> None:
        self._rows, self._erased_runs, self._tiers = rows, erased_runs, tiers
        self._collector, self._encoder = collector, encoder
        self._delays_ms = context.settings.tiers
        self.topics = {
            delay_ms: context.topic_names.get_tier_topic(delay_ms) for delay_ms in tiers
        }  # retired tiers too

    def get_row(self, record_id: str) -> RetryRow | None:
        return self._rows.get(record_id.encode())

    def scan_rows(self, after: bytes) -> Iterator[tuple[bytes, RetryRow]]:
        return self._rows.scan(after)

    def schedule_retry(self, envelope: Envelope, due_at_ms: int, now_ms: int) -> bool:
        """Writes `envelope` to a tier. Returns false, having changed nothing, if it is too large."""
        delay_ms, wake_at_ms = select_tier(self._delays_ms, due_at_ms, now_ms)
        envelope.due_at, topic = due_at_ms, self.topics[delay_ms]
        if (encoded := self._encoder.encode(topic, envelope)) is None:
            return False
        key, is_replay = envelope.id.encode(), envelope.job is not None
        self._collector.write(topic, key, encoded, [(WAKE_HEADER, b"%d" % wake_at_ms)])
        self._rows.put(key, RetryRow(envelope.run, envelope.attempts, delay_ms, is_replay, build_index(envelope)))
        self._tiers[delay_ms].waiting_count += 1
        return True

    def move_to_next_tier(self, envelope: Envelope, row: RetryRow | None, due_at_ms: int, now_ms: int) -> bool:
        """As `schedule_retry`, for a record that has left the tier of `row` before it is due."""
        is_moved = self.schedule_retry(envelope, due_at_ms, now_ms)
        if is_moved and row:
            self._decrement_tier(row)
        return is_moved

    def remove(self, record_id: str, row: RetryRow) -> None:
        self._rows.put(record_id.encode(), None)
        self._decrement_tier(row)

    def _decrement_tier(self, row: RetryRow) -> None:
        if tier := self._tiers.get(row.delay_ms):
            tier.waiting_count -= 1

    def erase(self, record_id: str) -> None:
        """Removes the row now, and makes the tier's queue skip the envelope when it reaches it."""
        if row := self.get_row(record_id):
            self.remove(record_id, row)
            self._erased_runs.put(record_id.encode(), b"%d" % row.run)

    def consume_erasure(self, envelope: Envelope) -> bool:
        """Whether `envelope` was erased. It returns true only once."""
        key = envelope.id.encode()
        if is_erased := self._erased_runs.get(key) == b"%d" % envelope.run:
            self._erased_runs.put(key, None)
        return is_erased
