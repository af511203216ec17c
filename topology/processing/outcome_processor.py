"""Applies the outcome of each attempt to the stores: a pass, a retry in a tier, a hold, or a dead letter."""

from collections.abc import Mapping, Sequence

from topology.errors import SendRefused
from topology.formats.envelope import Envelope
from topology.handlers.binding import Binding
from topology.handlers.results import Failure
from topology.kafka.record_collector import RecordCollector
from topology.policy.retry_policy import DeadLetterDecision
from topology.processing.envelope_builder import EnvelopeBuilder
from topology.processing.failure_log import FailureLog
from topology.processing.record_queues import Delivery, RecordQueue
from topology.record import Record, Send
from topology.state.rows import ReplayRow, TaskMetadata
from topology.stores.task_stores import TaskStores
from topology.tasks.context import WorkerServices


class OutcomeProcessor:
    def __init__(
        self,
        binding: Binding,
        services: WorkerServices,
        stores: TaskStores,
        metadata: TaskMetadata,
        collector: RecordCollector,
        failure_log: FailureLog,
    ) -> None:
        self._policy, self._clock, self._failure_log = binding.policy, services.clock, failure_log
        self._is_ordered, self._holds_after_death = binding.settings.order == "key", binding.settings.on_dead == "hold"
        self._metadata, self._collector, self._counts = metadata, collector, stores.counts
        self._retries, self._dead_letters, self._replays = stores.retries, stores.dead_letters, stores.replays
        self._blocked_keys, self._tracked_keys = stores.blocked_keys, stores.tracked_keys
        self._envelopes = EnvelopeBuilder(services, stores.dead_letters)

    # Successes

    def process_successes(self, queue: RecordQueue, records: list[Record], sends: Mapping[Record, list[Send]]) -> None:
        """`sends` may include records that have failed since."""
        for record in records if sends else ():
            if record_sends := sends.get(record):
                self._collector.add_sends(record_sends, record.id)
        pass_count = len(records)
        for record in filter(queue.deliveries.__contains__, records) if queue.deliveries else ():
            delivery = queue.deliveries[record]
            if envelope := delivery.envelope:
                pass_count -= self._process_recovery(envelope, delivery)
        self._counts.count_passes(pass_count)
        if self._tracked_keys.state.record_count:
            self._tracked_keys.record_passes(records)

    def _process_recovery(self, envelope: Envelope, delivery: Delivery) -> bool:
        """Returns false if the record was never counted as failed, as after a quick retry or a hold."""
        if self._tracked_keys.state.record_count:
            self._tracked_keys.untrack(envelope.id, envelope.key)
        was_waiting, replay = self._remove_from_tier(envelope, delivery)
        if replay:
            self._replays.end_replay(envelope.id, replay, "succeeded")
            if index := self._dead_letters.local_copy.get_index(envelope.id.encode()):
                self._dead_letters.close(envelope.id, envelope.key, index, is_recovered=True)
                self._counts.count_replay_success()
        elif was_waiting:
            self._counts.count_retry_success()
        if not self._blocked_keys.is_empty:
            self._blocked_keys.record_outcome(envelope.id, envelope.key, was_held=delivery.was_held, blocks_key=False)
        return was_waiting or replay is not None

    # Failures

    def process_failures(self, queue: RecordQueue, failures: Sequence[Failure]) -> dict[Record, int]:
        """Applies the retry policy to each failure. Returns the due time of each record that gets a quick retry."""
        quick_retries = {}
        for failure in failures:
            record, failed_at_ms = failure.record, failure.failed_at_ms
            envelope, delivery = self._envelopes.get_envelope(queue, record)
            self._envelopes.add_attempt(envelope, failure, queue.topic)
            decision = self._policy.decide_outcome(envelope.attempts, failure.error, failed_at_ms)
            self._failure_log.log_failure(envelope, is_dead=isinstance(decision, DeadLetterDecision))
            if isinstance(decision, DeadLetterDecision):
                self._write_dead_letter(
                    envelope, delivery, decision.reason, *self._remove_from_tier(envelope, delivery)
                )
            elif decision.is_quick:
                record.attempt = envelope.attempts + 1
                quick_retries[record] = decision.due_at_ms
                continue
            else:
                self._write_retry(envelope, delivery, decision.due_at_ms, failed_at_ms)
            del queue.deliveries[record]  # now, so that the batch's successes usually need no lookup
        return quick_retries

    def schedule_retry(self, queue: RecordQueue, record: Record, due_at_ms: int, now_ms: int) -> None:
        """Moves a record that was waiting for a quick retry to a tier."""
        self._write_retry(*self._envelopes.get_envelope(queue, record), due_at_ms, now_ms)

    def _write_retry(self, envelope: Envelope, delivery: Delivery, due_at_ms: int, now_ms: int) -> None:
        was_waiting, replay = self._remove_from_tier(envelope, delivery)
        if not delivery.has_retry_row and self._may_have_run_before(envelope):
            self._supersede_earlier_retry(envelope.id, is_replay=replay is not None)
        if not self._retries.schedule_retry(envelope, due_at_ms, now_ms):
            self._write_dead_letter(envelope, delivery, "oversize", was_waiting, replay)
            return
        if replay:
            self._replays.mark_consumed(envelope.id)
        else:
            if not was_waiting:
                self._counts.count_first_retry()
            if self._tracked_keys.tracks_waiting:
                self._tracked_keys.track_waiting(envelope)
        if self._is_ordered or delivery.was_held:
            self._blocked_keys.record_outcome(
                envelope.id, envelope.key, was_held=delivery.was_held, blocks_key=self._is_ordered
            )

    def _supersede_earlier_retry(self, record_id: str, *, is_replay: bool) -> None:
        """A record has one retry row, so a second run of it ends the run that is still in a tier."""
        if row := self._retries.get_row(record_id):
            self._retries.remove(record_id, row)
            if not row.is_replay:
                self._counts.count_closed_retry(is_superseded=True)
            elif not is_replay and (replay := self._replays.get_row(record_id)):
                self._replays.end_replay(record_id, replay, "failed")

    def _write_dead_letter(
        self, envelope: Envelope, delivery: Delivery, reason: str, was_waiting: bool, replay: ReplayRow | None
    ) -> None:
        envelope.reason, envelope.due_at, envelope.dead_at = reason, None, envelope.last_failed_at
        is_new_id = replay is None and not self._may_have_run_before(envelope)
        previous = None if is_new_id else self._dead_letters.get(envelope.id)
        is_outdated = previous is not None and previous.index.is_outdated
        self._dead_letters.open(
            envelope, previous, is_new_id=is_new_id, is_new_death=not replay, is_outdated=is_outdated
        )
        if replay:
            self._replays.end_replay(envelope.id, replay, "failed")
            if previous is None:  # another producer deleted its dead letter in the meantime
                self._counts.count_ingested_dead_letter()
        else:
            self._counts.count_death(was_waiting=was_waiting)
            if previous:
                self._counts.count_closed_dead_letter(is_superseded=True)
        if self._is_ordered or not self._blocked_keys.is_empty:
            self._blocked_keys.record_outcome(
                envelope.id, envelope.key, was_held=delivery.was_held, blocks_key=self._holds_after_death
            )

    # Outcomes without an attempt

    def hold_record(self, queue: RecordQueue, record: Record) -> None:
        """Stores a record whose key is blocked, until the records before it have their outcomes."""
        envelope, delivery = self._envelopes.get_envelope(queue, record)
        is_held = self._blocked_keys.hold(envelope)
        was_waiting, replay = self._remove_from_tier(envelope, delivery)
        if not is_held:
            error = SendRefused("the record is too large to be held")
            self._envelopes.set_error(envelope, Failure(record, error, self._clock.now_ms()))
            self._write_dead_letter(envelope, delivery, "oversize", was_waiting, replay)
        elif replay:
            self._replays.mark_consumed(envelope.id)

    def withdraw_replay(self, delivery: Delivery) -> bool:
        """Ends a replay if it was erased, or a later record of its key has passed. Returns whether it did."""
        if (envelope := delivery.envelope) is None or not envelope.job:
            return False
        replay, dead_letters = self._replays.get_row(envelope.id), self._dead_letters
        if replay is None or replay.run != envelope.run or not (replay.skips_outdated or replay.is_erased):
            return False
        index = dead_letters.local_copy.get_index(envelope.id.encode())
        if not (replay.is_erased or dead_letters.is_outdated(envelope.id, envelope.key, index)):
            return False
        self._remove_from_tier(envelope, delivery)
        self._replays.end_replay(envelope.id, replay, "erased" if replay.is_erased else "outdated")
        dead_letters.renew_sequence(envelope.id)
        self._blocked_keys.record_outcome(envelope.id, envelope.key, was_held=delivery.was_held, blocks_key=False)
        return True

    def _remove_from_tier(self, envelope: Envelope, delivery: Delivery) -> tuple[bool, ReplayRow | None]:
        """Returns whether the record is counted as waiting, and its replay row if it is a replay in flight."""
        was_waiting = False
        row = self._retries.get_row(envelope.id) if delivery.has_retry_row else None
        if row is not None and row.run == envelope.run:
            self._retries.remove(envelope.id, row)
            was_waiting = not row.is_replay
        replay = self._replays.get_row(envelope.id) if envelope.job else None
        if replay is None or replay.run != envelope.run:
            envelope.job, replay = None, None
        return was_waiting, replay

    def _may_have_run_before(self, envelope: Envelope) -> bool:
        return envelope.source.offset < self._metadata.rewound_below_offset or envelope.redrives > 0
