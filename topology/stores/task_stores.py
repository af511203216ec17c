"""Creates the stores of one stream task. To add a store, create it here, and register it if it caches state."""

from topology.formats.status import Cause
from topology.kafka.record_collector import RecordCollector
from topology.state import rows
from topology.state.envelope_store import EnvelopeStore
from topology.state.rocksdb import RocksDBStore
from topology.state.state_manager import StateManager
from topology.stores.archive_store import ArchiveStore
from topology.stores.blocked_key_store import BlockedKeyStore
from topology.stores.cause_store import CauseStore
from topology.stores.dead_letter_ingestor import DeadLetterIngestor
from topology.stores.dead_letter_reader import DeadLetterReader
from topology.stores.dead_letter_store import DeadLetterStore
from topology.stores.entry_writer import EntryWriter
from topology.stores.envelope_encoder import EnvelopeEncoder
from topology.stores.erasure_cleanup import ErasureCleanup
from topology.stores.job_checkpoint_store import JobCheckpointStore
from topology.stores.key_tracker import KeyTracker
from topology.stores.record_counts import RecordCounts
from topology.stores.replay_store import ReplayStore
from topology.stores.retry_store import RetryStore
from topology.tasks.context import TaskContext, TaskControl, WorkerServices
from topology.tasks.task_warnings import TaskWarnings


class TaskStores:
    def __init__(
        self,
        context: TaskContext,
        services: WorkerServices,
        task: TaskControl,
        database: RocksDBStore,
        state: StateManager,
        dead_letter_copy: EnvelopeStore,
        collector: RecordCollector,
    ) -> None:
        config, clock, codec = services.config, services.clock, services.codec
        metadata, names, open_store, register = state.metadata, context.topic_names, state.open_store, state.register
        self.counts = counts = RecordCounts(metadata.ledger)
        self.warnings = TaskWarnings(metadata.warnings, clock, task)
        self.encoder = encoder = EnvelopeEncoder(codec, context.topics, self.warnings)

        retry_rows, erased_runs = open_store(rows.RETRIES, rows.RetryRow), open_store(rows.ERASED_RETRIES, bytes)
        self.retries = RetryStore(context, retry_rows, erased_runs, metadata.tiers, collector, encoder)

        key_rows, held_rows = open_store(rows.BLOCKED_KEYS, rows.BlockedKey), open_store(rows.HELD_RECORDS, bytes)
        self.blocked_keys = BlockedKeyStore(
            context, task, key_rows, held_rows, metadata, counts, collector, encoder, codec
        )

        job_rows = open_store(rows.JOBS, rows.JobCheckpoint)
        self.job_checkpoints = register(JobCheckpointStore(task, job_rows, collector, services.status_view, clock))

        cohort_rows = open_store(rows.REPLAYS, dict[str, rows.ReplayRow])
        self.replays = register(
            ReplayStore(
                context,
                cohort_rows,
                metadata,
                counts,
                self.retries,
                self.job_checkpoints,
                collector,
                clock,
                config.kafka,
            )
        )

        cause_rows, age_rows = open_store(rows.CAUSES, Cause), open_store(rows.AGES, rows.AgeBucket)
        self.causes = register(CauseStore(context, config, cause_rows, age_rows, collector, clock))

        self.tracked_keys = KeyTracker(
            context,
            metadata.key_tracking,
            open_store(rows.TRACKED_KEYS, rows.TrackedKey),
            open_store(rows.TRACKED_DEAD, bytes),
            open_store(rows.TRACKED_WAITING, bytes),
            open_store(rows.KEYS_TO_MARK, bytes),
            clock,
        )

        self.dead_letter_reader = register(DeadLetterReader(context, task, dead_letter_copy, collector, clock))
        dead_letter_writer = EntryWriter(names.dlq, metadata, collector, encoder)
        self.dead_letters = DeadLetterStore(
            task, dead_letter_copy, dead_letter_writer, self.dead_letter_reader, self.causes, self.tracked_keys
        )
        self.archive = ArchiveStore(context, task, database, EntryWriter(names.archive, metadata, collector, encoder))
        self.erasure_cleanup = ErasureCleanup(context, task, database, metadata, self.dead_letters, self.archive, clock)
        self.ingestor = register(
            DeadLetterIngestor(
                context,
                services,
                task,
                open_store(rows.IMPORTED_IDS, bytes),
                metadata,
                counts,
                self.dead_letters,
                self.job_checkpoints,
                self.erasure_cleanup,
            )
        )
