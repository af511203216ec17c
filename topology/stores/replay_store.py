"""Replays in flight: sends each, recognizes it when it is consumed, and reports its outcome to its job."""

import logging
import secrets
from collections import defaultdict
from collections.abc import Mapping

from msgspec.structs import replace

from topology.formats.envelope import NO_ERROR, Envelope, Source, parse_id
from topology.formats.headers import ReplayHeader, compute_checksum
from topology.kafka.compression import SizeCheckResult, check_record_size
from topology.kafka.record_collector import RecordCollector
from topology.state.rows import ReplayRow, TaskMetadata
from topology.state.state_manager import KeyValueStore
from topology.stores.job_checkpoint_store import JobCheckpointStore, ReplayOutcome
from topology.stores.record_counts import RecordCounts
from topology.stores.retry_store import RetryStore
from topology.tasks.context import Clock, TaskContext
from topology.utils.injection import reach_injection_point

log = logging.getLogger("topology.task")


def create_run_token() -> int:
    """Tells a series of attempts of a record from an earlier series.

    A task consumes each source record once, and a job replays each dead letter once, so each needs only one token.
    """
    return secrets.randbits(52)  # within the precision of any JSON reader


class ReplayStore:
    """Jobs bound the replays in flight, so all rows are in memory. A stored row holds a whole cohort of them."""

    def __init__(
        self,
        context: TaskContext,
        cohort_rows: KeyValueStore[dict[str, ReplayRow]],
        metadata: TaskMetadata,
        counts: RecordCounts,
        retries: RetryStore,
        job_checkpoints: JobCheckpointStore,
        collector: RecordCollector,
        clock: Clock,
        kafka_properties: Mapping[str, str],
    ) -> None:
        self._context, self._cohort_rows, self._metadata, self._counts = context, cohort_rows, metadata, counts
        self._retries, self._job_checkpoints, self._collector, self._clock = retries, job_checkpoints, collector, clock
        self._source, self._kafka_properties = context.source, kafka_properties
        self._rows = {record_id: row for _, cohort in cohort_rows.scan() for record_id, row in cohort.items()}
        self._cohorts: dict[tuple[str, int], dict[str, ReplayRow]] = defaultdict(dict)  # by job id and cohort
        for record_id, row in self._rows.items():
            self._cohorts[row.job_id, row.cohort][record_id] = row
        self._dirty_cohorts: set[tuple[str, int]] = set()
        self._consumed_ids: set[str] = set()  # read from the source, and with no stored outcome yet
        self.get_row = self._rows.get

    def write_to_source(self, envelope: Envelope, job_id: str, run: int) -> bool:
        """Writes a dead letter's record to its source partition. Returns false if Kafka would refuse it."""
        context, source, value = self._context, self._source, envelope.value
        redrives = envelope.redrives + 1
        replay_header = ReplayHeader(
            envelope.id, context.app, source.name, context.partition, run, redrives, job_id, compute_checksum(value)
        )
        headers = [*envelope.get_header_pairs(), replay_header.encode()]
        verdict = check_record_size(self._kafka_properties, source, envelope.key, value, headers)
        if verdict is not SizeCheckResult.FITS or (envelope.key is None and source.is_compacted):
            return False
        self._collector.write(source.name, envelope.key, value, headers, envelope.id)
        return True

    def send_replay(
        self, envelope: Envelope, job_id: str, run: int, cohort: int, skips_outdated: bool, *, is_private: bool
    ) -> bool:
        """Sends a dead letter to the source, or to the private tier. Returns false if it does not fit there."""
        if is_private:
            now_ms, redrives = self._clock.now_ms(), envelope.redrives + 1
            replay = replace(envelope, attempts=0, redrives=redrives, reason=None, dead_at=None, job=job_id, run=run)
            if not self._retries.schedule_retry(replay, now_ms, now_ms):
                return False
        elif not self.write_to_source(envelope, job_id, run):
            return False
        row = ReplayRow(
            run, job_id, cohort, envelope.source.timestamp, envelope.repaired, not is_private, skips_outdated
        )
        self._rows[envelope.id] = self._cohorts[job_id, cohort][envelope.id] = row
        self._dirty_cohorts.add((job_id, cohort))
        self._metadata.unconsumed_replay_count += not is_private
        self._counts.count_replay_start()
        reach_injection_point("replay_sent")
        return True

    def recognize_replay(self, replay_header: ReplayHeader, key: bytes | None) -> Envelope | None:
        """The identity of a source record with a replay header, or None if no such replay is in flight.

        The envelope has no payload or history. Most replays pass, so the dead letter is decoded only after a failure.
        """
        row = self._rows.get(replay_header.id)
        if (
            row is None
            or row.run != replay_header.run
            or not row.is_unconsumed
            or replay_header.id in self._consumed_ids
        ):
            return None
        self._consumed_ids.add(replay_header.id)
        return Envelope(
            id=replay_header.id,
            app=replay_header.app,
            source=Source(
                replay_header.topic, replay_header.partition, parse_id(replay_header.id)[2], row.source_timestamp
            ),
            key=key,
            redrives=replay_header.redrives,
            error=NO_ERROR,
            run=row.run,
            job=row.job_id,
            repaired=row.is_repaired,
        )

    def mark_consumed(self, record_id: str) -> None:
        """Records that the replay of `record_id` has moved from the source to a tier or to the held records."""
        if record_id in self._consumed_ids and (row := self._rows.get(record_id)):
            self._consumed_ids.remove(record_id)
            row.is_unconsumed = False
            self._metadata.unconsumed_replay_count -= 1
            self._dirty_cohorts.add((row.job_id, row.cohort))

    def mark_erased(self, record_id: str) -> None:
        if row := self._rows.get(record_id):
            row.is_erased = True
            self._dirty_cohorts.add((row.job_id, row.cohort))

    def end_replay(self, record_id: str, row: ReplayRow, outcome: ReplayOutcome) -> None:
        self._consumed_ids.discard(record_id)
        del self._rows[record_id]
        del self._cohorts[row.job_id, row.cohort][record_id]
        self._dirty_cohorts.add((row.job_id, row.cohort))
        self._metadata.unconsumed_replay_count -= row.is_unconsumed
        self._counts.count_replay_end()
        self._job_checkpoints.count_replay_outcome(row.job_id, row.cohort, outcome)

    def fail_lost_replays(self, source_position: int) -> list[str]:
        """Ends the replays that retention deleted before `source_position` reached them, and returns their ids."""
        source, collector = self._source.name, self._collector
        if source_position < collector.end_offsets[source] or collector.has_uncommitted_writes(source):
            return []
        lost_rows = {record_id: row for record_id, row in self._rows.items() if row.is_unconsumed}
        for record_id, row in lost_rows.items():
            self.end_replay(record_id, row, "failed")
        message = "Retention deleted %d replays from %s before they were read. Their dead letters are open again."
        log.warning(message, len(lost_rows), self._context.task_id)
        return list(lost_rows)

    def prepare_commit(self) -> None:
        while self._dirty_cohorts:
            job_id, cohort = self._dirty_cohorts.pop()
            if not (rows := self._cohorts[job_id, cohort]):
                del self._cohorts[job_id, cohort]
            self._cohort_rows.put(f"{job_id}/{cohort}".encode(), rows or None)

    def post_commit(self) -> None:
        pass
