"""Creates the envelope of a record when it first needs one, and adds each failed attempt to it."""

from contextlib import suppress

from topology.errors import Stale
from topology.formats.encryption import MissingKeyError
from topology.formats.envelope import MAX_HISTORY_LENGTH, Attempt, Envelope, Header
from topology.formats.error_info import describe_error, truncate_utf8
from topology.handlers.results import Failure
from topology.processing.record_queues import Delivery, RecordQueue
from topology.record import Record, create_envelope
from topology.stores.dead_letter_store import DeadLetterStore
from topology.stores.replay_store import create_run_token
from topology.tasks.context import WorkerServices

_MAX_HISTORY_MESSAGE_BYTES = 200


class EnvelopeBuilder:
    def __init__(self, services: WorkerServices, dead_letters: DeadLetterStore) -> None:
        self._config, self._worker_id, self._codec = services.config, services.worker_id, services.codec
        self._dead_letters = dead_letters
        self._run = create_run_token()

    def get_envelope(self, queue: RecordQueue, record: Record) -> tuple[Envelope, Delivery]:
        """The complete envelope of a record in progress, and the delivery that holds it."""
        delivery = queue.deliveries.get(record)
        if delivery is None or (envelope := delivery.envelope) is None:
            envelope = create_envelope(record, self._config.app, self._run)
            delivery = queue.deliveries[record] = Delivery(envelope.source.offset, envelope)
        elif delivery.is_partial_envelope:
            delivery.is_partial_envelope = False
            envelope.value, envelope.headers = record.original_value, [Header(*pair) for pair in record.headers]
            self._copy_history_from_dead_letter(envelope)
        return envelope, delivery

    def _copy_history_from_dead_letter(self, envelope: Envelope) -> None:
        if entry := self._dead_letters.get(envelope.id):
            dead_letter = self._codec.decode_without_key(entry.envelope)
            with suppress(MissingKeyError):  # then the history continues without its messages
                dead_letter = self._codec.decrypt_envelope(dead_letter)
            envelope.history, envelope.first_failed_at = dead_letter.history, dead_letter.first_failed_at
            envelope.error, envelope.last_failed_at = dead_letter.error, dead_letter.last_failed_at

    def set_error(self, envelope: Envelope, failure: Failure) -> None:
        failed_at_ms = failure.failed_at_ms
        envelope.error = describe_error(failure.error, self._config.redact.bind_records(failure.record))
        envelope.first_failed_at, envelope.last_failed_at = envelope.first_failed_at or failed_at_ms, failed_at_ms
        envelope.worker, envelope.release = self._worker_id, self._config.release

    def add_attempt(self, envelope: Envelope, failure: Failure, topic: str) -> None:
        """`topic` is the one from which the record was read for this attempt."""
        self.set_error(envelope, failure)
        if isinstance(failure.error, Stale):  # the handler was not called
            return
        envelope.attempts += 1
        history, error = envelope.history, envelope.error
        if len(history) >= MAX_HISTORY_LENGTH:
            del history[1 : len(history) - MAX_HISTORY_LENGTH + 2]
        message, failed_at_ms = truncate_utf8(error.message, _MAX_HISTORY_MESSAGE_BYTES), failure.failed_at_ms
        history.append(
            Attempt(envelope.attempts, envelope.redrives, failed_at_ms, topic, self._worker_id, error.type, message)
        )
