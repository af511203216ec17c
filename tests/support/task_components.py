"""The real stores and record pipeline of one task, without a worker. A test fetches, runs and commits explicitly."""

from types import SimpleNamespace

import pytest

from topology.config.app_config import parse_config
from topology.formats.codec import Codec
from topology.formats.envelope import NO_ERROR, Envelope, Source, make_id
from topology.formats.status_view import StatusView
from topology.handlers.binding import create_binding
from topology.handlers.results import BatchResult, Failure
from topology.kafka.fetcher import FetchedBatch
from topology.kafka.record_collector import RecordCollector
from topology.processing.failure_log import FailureLog
from topology.processing.record_pipeline import RecordPipeline, TopicResources
from topology.state.envelope_store import EnvelopeStore
from topology.state.rocksdb import RocksDBStore
from topology.state.rows import TierState
from topology.state.state_manager import OffsetCheckpoint, StateManager
from topology.stores.task_stores import TaskStores
from topology.tasks.context import TaskContext, WorkerServices
from topology.tasks.lifecycle import TaskLifecycle, TaskState
from topology.testing.in_memory_broker import TOPIC_ID_HASH, InMemoryBroker
from topology.testing.virtual_time import VirtualClock
from topology.utils.histogram import Histogram

SOURCE = "orders"
START_MS = 1_800_000_000_000


def get_record_id(offset):
    return make_id(SOURCE, 0, offset, TOPIC_ID_HASH)


def create_envelope(offset, key=b"key", **fields):
    fields = {"value": b"value", "error": NO_ERROR, "run": 1, **fields}
    return Envelope(id=get_record_id(offset), app="test", source=Source(SOURCE, 0, offset, START_MS), key=key, **fields)


def get_offsets(batch):
    return [record.offset for record in batch.records]


class FakeTaskControl:
    """Records what the components request."""

    def __init__(self):
        self.lifecycle = TaskLifecycle(f"{SOURCE}[0]")
        self.lifecycle.transition_to(TaskState.RESTORING)
        self.lifecycle.transition_to(TaskState.RUNNING)
        self.commit_requests = []  # the `urgent` argument of each
        self.timer_times_ms = []
        self.wake_count = 0

    def request_commit(self, *, urgent=False):
        self.commit_requests.append(urgent)

    def is_overloaded(self):
        return False

    def wake(self):
        self.wake_count += 1

    def schedule_timer(self, at_ms, callback):
        self.timer_times_ms.append(at_ms)

    def subscribe(self, stage, topic, offset):
        return None


class TaskComponents:
    def __init__(self, database, settings):
        self._database = database
        self._config = parse_config({"app": "test"}, {SOURCE: {"handler": lambda _: None, **settings}})
        self.clock, self.codec = VirtualClock(START_MS), Codec(self._config.keyring)
        self.broker, self.status_view = InMemoryBroker(self._config, self.clock, 1), StatusView()
        self.topic_names = self._config.get_topic_names(SOURCE)
        self.reopen()

    def reopen(self):
        """Discards all that is not committed, and starts again from RocksDB."""
        config, broker, binding = self._config, self.broker, create_binding(self._config, SOURCE)
        context = TaskContext(config.app, binding.settings, self.topic_names, 0, broker.topics)
        services = WorkerServices(config, "worker", self.codec, self.status_view, self.clock, None, None, None, broker)
        self.control = control = FakeTaskControl()
        self._state = state = StateManager(self._database, b"state/", OffsetCheckpoint(TOPIC_ID_HASH))
        self.metadata, self.ledger = state.metadata, state.metadata.ledger
        for delay_ms in binding.settings.tiers:
            self.metadata.tiers.setdefault(delay_ms, TierState(TOPIC_ID_HASH))
        end_offsets = {topic: len(self.get_messages(topic)) for topic in broker.topics}
        self._collector = collector = RecordCollector(0, config.status_topic_name, end_offsets)
        local_copy = EnvelopeStore(self._database, b"dead/", OffsetCheckpoint(TOPIC_ID_HASH))
        self.stores = TaskStores(context, services, control, self._database, state, local_copy, collector)
        executor = SimpleNamespace(binding=binding, stuck_record_ids=set())
        resources = TopicResources(executor, FailureLog(hides_messages=False), Histogram())
        self.pipeline = RecordPipeline(context, services, control, resources, state, self.stores, collector)
        state.register(self.pipeline)
        self.stores.tracked_keys.start(self.metadata.source_progress.end_offset)
        self.pipeline.crash_isolation.start()
        self.commit()

    def commit(self):
        """Appends the buffered writes to their topics, and then fetches the source and the tiers."""
        self._state.prepare_commit()
        self.stores.causes.publish_changes()
        batch = self._collector.prepare_commit(SOURCE, self.metadata.source_progress.position)
        for writes in batch.internal_writes.values():
            for topic, value, key, _, headers, _ in writes:
                batch.end_offsets[topic] = self.broker.append((topic, 0), value, key, headers) + 1
                if topic == self._config.status_topic_name:
                    self.status_view.apply_message(key, value)
        self.broker.outputs += [value for _, value, *_ in batch.output_writes]
        self._collector.post_commit()
        self._state.post_commit(0, self.clock.time_ms)
        self._fetch_messages()

    def commit_and_reopen(self):
        self.commit()
        self.reopen()

    def append_records(self, keys):
        for key in keys:
            self.broker.append((SOURCE, 0), b"value", key)
        self._fetch_messages()

    def get_messages(self, topic):
        return self.broker.partitions[topic, 0]

    def _fetch_messages(self):
        def fetch_batch(queue):
            messages = self.get_messages(queue.topic)
            return FetchedBatch(None, messages[queue.fetch_offset :], len(messages), is_at_end=True)

        self.pipeline.source.receive(fetch_batch(self.pipeline.source))
        for tier in self.pipeline.tiers:
            tier.receive(fetch_batch(tier), self.clock.time_ms)

    def take_batch(self):
        return self.pipeline.take_batch()

    def complete_batch(self, batch, *, failed_offsets=(), **result_fields):
        """The records at `failed_offsets` fail with ValueError, and the others pass."""
        failed_records = [record for record in batch.records if record.offset in failed_offsets]
        failures = [Failure(record, ValueError("failed"), self.clock.time_ms) for record in failed_records]
        result_fields.setdefault("called_count", len(batch.records))
        self.pipeline.process_result(batch, BatchResult(failures=failures, **result_fields))

    def run_batch(self, *, failed_offsets=()):
        """Takes and completes the next batch. Returns its source offsets."""
        self.complete_batch(batch := self.take_batch(), failed_offsets=failed_offsets)
        return get_offsets(batch)


@pytest.fixture
def create_task(tmp_path):
    """A function from topic settings to `TaskComponents`. A test calls it once."""
    database = RocksDBStore(tmp_path / "state")
    yield lambda **settings: TaskComponents(database, settings)
    database.close()
