"""Keeps the local copy of the dead-letter topic current, without fetching what the task has just written itself."""

from topology.kafka.fetcher import Subscription
from topology.kafka.record_collector import RecordCollector
from topology.state.envelope_store import EnvelopeEntry, EnvelopeStore, Row, encode_row
from topology.tasks.context import Clock, TaskContext, TaskControl
from topology.tasks.events import get_dead_letter_stage

_MIN_WRITES_TO_SKIP_FETCH = 32  # in one commit; fewer are cheaper to fetch than a new subscription is
_RESUME_DELAY_MS = 300  # after the last commit that was applied without a fetch

type _Rows = list[Row] | None  # None if one of the writes must be fetched


class DeadLetterReader:
    """The offset of a commit's last write shows whether another producer has written since the copy's position.

    If none has, and the commit is large, its entries go straight into the copy. Otherwise the topic is fetched.
    """

    def __init__(
        self,
        context: TaskContext,
        task: TaskControl,
        local_copy: EnvelopeStore,
        collector: RecordCollector,
        clock: Clock,
    ) -> None:
        self._topic, self._stage = context.topic_names.dlq, get_dead_letter_stage(context.topic_names.source)
        self._task, self._local_copy, self._collector, self._clock = task, local_copy, collector, clock
        self._subscription: Subscription | None = None
        self._buffered_rows: _Rows = []
        self._committing_rows: _Rows = []
        self._committing_change_number = self._expected_first_offset = 0
        self._transaction_marker_offset: int | None = None  # of the task's last transaction in this topic
        self._paused_until_ms = 0

    def resume_fetching(self) -> None:
        if self._clock.now_ms() < self._paused_until_ms:
            self._task.schedule_timer(self._paused_until_ms, self.resume_fetching)
        elif self._paused_until_ms and (self._buffered_rows or self._committing_rows):
            pass  # `post_commit` decides
        elif self._subscription is None:
            self._subscription = self._task.subscribe(self._stage, self._topic, self._local_copy.position)

    def buffer_write(self, key: bytes, entry: EnvelopeEntry, *, must_fetch: bool) -> None:
        if must_fetch:
            self._buffered_rows = None
        elif self._buffered_rows is not None:
            try:
                self._buffered_rows.append(encode_row(key, entry))
            except ValueError:  # a tombstone whose key is no record id
                self._buffered_rows = None

    def prepare_commit(self) -> None:
        position = self._local_copy.position
        self._committing_rows, self._buffered_rows = self._buffered_rows, []
        self._committing_change_number = self._local_copy.change_number
        self._expected_first_offset = position + (position == self._transaction_marker_offset)

    def post_commit(self) -> None:
        rows, self._committing_rows = self._committing_rows, []
        if rows == []:
            return
        end_offset = self._transaction_marker_offset = self._collector.end_offsets[self._topic]
        is_contiguous = self._expected_first_offset + len(rows or ()) == end_offset > self._local_copy.position
        if rows and len(rows) >= _MIN_WRITES_TO_SKIP_FETCH and is_contiguous:
            if self._subscription:
                self._subscription.close()
                self._subscription = None
            self._local_copy.apply_committed_rows(rows, self._committing_change_number, end_offset)
            self._paused_until_ms = self._clock.now_ms() + _RESUME_DELAY_MS
        else:
            self._paused_until_ms = 0
        self.resume_fetching()
