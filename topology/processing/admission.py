"""Decides whether the handler is called for a record, and gives any other record its outcome."""

from topology.errors import Crashed, HandlerTimeout, Stale
from topology.handlers.binding import Binding
from topology.processing.outcome_processor import OutcomeProcessor
from topology.processing.record_queues import RecordQueue
from topology.processing.result_processor import ResultProcessor
from topology.record import Record
from topology.stores.blocked_key_store import BlockedKeyStore


class Admission:
    def __init__(
        self,
        binding: Binding,
        outcomes: OutcomeProcessor,
        results: ResultProcessor,
        blocked_keys: BlockedKeyStore,
        crashed_record_ids: list[str],
        stuck_record_ids: set[str],
    ) -> None:
        """`stuck_record_ids` has the records whose timed-out handler call is still running in this process."""
        self._policy, self._timeout_ms = binding.policy, binding.settings.timeout
        self._outcomes, self._results, self._blocked_keys = outcomes, results, blocked_keys
        self._crashed_record_ids, self._stuck_record_ids = crashed_record_ids, stuck_record_ids

    @property
    def checks_every_record(self) -> bool:
        """If false, `admit` returns true for every ordinary source record of a task without key locks."""
        return bool(self._policy.max_age_ms or self._crashed_record_ids or self._stuck_record_ids)

    def admit(self, queue: RecordQueue, record: Record, now_ms: int) -> bool:
        """Returns false if the record has been failed, held or withdrawn instead."""
        delivery = queue.deliveries.get(record)
        error: BaseException
        if delivery and delivery.error:
            error, delivery.error = delivery.error, None
        elif self._crashed_record_ids and record.id in self._crashed_record_ids:
            self._crashed_record_ids.remove(record.id)
            error = Crashed("the worker process died while it ran this record alone")
        elif delivery and self._outcomes.withdraw_replay(delivery):
            self._results.finish_without_call(queue, record)
            return False
        elif not self._blocked_keys.is_empty and self._must_hold(record, was_held=bool(delivery and delivery.was_held)):
            self._outcomes.hold_record(queue, record)
            self._results.finish_without_call(queue, record)
            return False
        elif self._stuck_record_ids and record.id in self._stuck_record_ids:
            error = HandlerTimeout(self._timeout_ms, ", and that attempt is still running")
        elif self._policy.max_age_ms and self._policy.is_stale(record.timestamp, record.redrives, now_ms):
            error = Stale("the record is older than max_age")
        else:
            if delivery:
                delivery.is_admitted = True
            return True
        self._results.fail_without_call(queue, record, error, now_ms)
        return False

    def _must_hold(self, record: Record, *, was_held: bool) -> bool:
        return not was_held and record.attempt == 1 and self._blocked_keys.is_blocked(record.key, record.id)
