"""Running totals of a task's dead letters by cause and by age, so that no status query reads the dead letters."""

from topology.config.app_config import Config
from topology.formats.envelope import Error
from topology.formats.error_info import truncate_utf8
from topology.formats.index import Index
from topology.formats.status import Cause
from topology.kafka.record_collector import RecordCollector
from topology.state.rows import AgeBucket
from topology.state.state_manager import KeyValueStore
from topology.tasks.context import Clock, TaskContext
from topology.utils.durations import DAY_MS, HOUR_MS, MINUTE_MS

_EMPTY_CAUSE_RETENTION_MS = 90 * DAY_MS  # so that the return of a cause is noticed
_MAX_RELEASES, _MAX_HOURS, _MAX_SAMPLE_BYTES = 10, 48, 200


class CauseStore:
    def __init__(
        self,
        context: TaskContext,
        config: Config,
        cause_rows: KeyValueStore[Cause],
        age_rows: KeyValueStore[AgeBucket],
        collector: RecordCollector,
        clock: Clock,
    ) -> None:
        self._topic, self._partition = context.topic_names.source, context.partition
        self._redaction, self._keeps_messages = config.redact, not config.keyring.active_key_id
        self._cause_rows, self._age_rows, self._collector, self._clock = cause_rows, age_rows, collector, clock
        self._causes = {key.decode(): cause for key, cause in cause_rows.scan()}  # by fingerprint
        self._ages = {int(key): bucket for key, bucket in age_rows.scan()}  # by minute
        self._dirty_fingerprints: set[str] = set()
        self._dirty_minutes: set[int] = set()
        self._unpublished_fingerprints = set(self._causes)  # the last owner may have crashed before it published them

    def delete_expired_causes(self) -> None:
        oldest_ms = self._clock.now_ms() - _EMPTY_CAUSE_RETENTION_MS
        for fingerprint, cause in list(self._causes.items()):
            if not cause.count and max(cause.last_seen, cause.last_replay_success_at) < oldest_ms:
                self._cause_rows.put(fingerprint.encode(), None)
                self._collector.delete_document(cause.key())
                self._unpublished_fingerprints.discard(fingerprint)
                del self._causes[fingerprint]

    def get_oldest_dead_at(self) -> int | None:
        return self._ages[min(self._ages)].earliest_ms if self._ages else None

    def add(self, record_id: str, index: Index, error: Error | None = None, *, is_new_death: bool = False) -> None:
        failed_at_ms = index.last_failed_at
        if (cause := self._causes.get(index.fingerprint)) is None:
            cause = self._causes[index.fingerprint] = Cause(
                self._topic, self._partition, index.fingerprint, index.error_type, first_seen=failed_at_ms
            )
        cause.count += 1
        if failed_at_ms >= cause.last_seen or cause.sample_id is None:
            cause.sample_id, cause.last_seen = record_id, max(failed_at_ms, cause.last_seen)
            cause.sample_message = error.message if error and self._keeps_messages else ""
        if failed_at_ms < cause.first_seen:
            cause.first_seen = failed_at_ms
        if index.release and index.release not in cause.releases:
            cause.releases = [*cause.releases, index.release][-_MAX_RELEASES:]
        if error:
            cause.where = error.where
        if is_new_death:
            cause.last_new_dead_letter_at = max(failed_at_ms, cause.last_new_dead_letter_at)
            hour = failed_at_ms // HOUR_MS
            cause.hours[hour] = cause.hours.get(hour, 0) + 1
        self._dirty_fingerprints.add(index.fingerprint)
        if (bucket := self._ages.get(minute := index.dead_at // MINUTE_MS)) is None:
            bucket = self._ages[minute] = AgeBucket(0, index.dead_at)
        bucket.count += 1
        self._dirty_minutes.add(minute)

    def remove(self, record_id: str, index: Index, *, is_recovered: bool = False) -> None:
        if cause := self._causes.get(index.fingerprint):
            cause.count -= 1
            if cause.sample_id == record_id:  # its message may quote a payload that is being erased
                cause.sample_id, cause.sample_message = None, ""
            if is_recovered:
                cause.last_replay_success_at = self._clock.now_ms()
            self._dirty_fingerprints.add(index.fingerprint)
        if bucket := self._ages.get(minute := index.dead_at // MINUTE_MS):
            bucket.count -= 1
            if not bucket.count:
                del self._ages[minute]
            self._dirty_minutes.add(minute)

    def clear_counts(self) -> None:
        for cause in self._causes.values():
            cause.count, cause.sample_id, cause.sample_message = 0, None, ""
        self._dirty_fingerprints.update(self._causes)
        self._dirty_minutes.update(self._ages)
        self._ages.clear()

    def prepare_commit(self) -> None:
        for fingerprint in self._dirty_fingerprints:
            cause = self._causes[fingerprint]
            cause.sample_message = truncate_utf8(self._redaction.mask(cause.sample_message), _MAX_SAMPLE_BYTES)
            if len(cause.hours) > _MAX_HOURS:
                cause.hours = dict(sorted(cause.hours.items())[-_MAX_HOURS:])
            self._cause_rows.put(fingerprint.encode(), cause)
        for minute in self._dirty_minutes:
            self._age_rows.put(b"%d" % minute, self._ages.get(minute))
        self._unpublished_fingerprints |= self._dirty_fingerprints
        self._dirty_fingerprints, self._dirty_minutes = set(), set()

    def post_commit(self) -> None:
        pass

    def publish_changes(self) -> None:
        """Publishes the causes that changed up to the last `prepare_commit`."""
        while self._unpublished_fingerprints:
            self._collector.publish_document(self._causes[self._unpublished_fingerprints.pop()])
