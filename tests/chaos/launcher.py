"""Runs `python -m topology` with a failpoint registered at each injection point."""

import os
import random
import runpy
import threading

from tests.chaos import failpoints
from topology.kafka.producer import TransactionalProducer
from topology.state.rocksdb import RocksDBStore, _translate_errors
from topology.utils.injection import register_injection

SEND_DELAY_SECONDS = 0.03  # longer than linger.ms, so that queued requests reach the broker before the signal


def schedule_signal(injection_point, max_delay_seconds):
    """If the failpoint at `injection_point` is set, send its signal from a timer, within `max_delay_seconds`."""
    if signal := failpoints.consume_signal(injection_point):
        threading.Timer(random.uniform(0, max_delay_seconds), os.kill, (os.getpid(), signal)).start()


def shrink_write_buffer():
    """With the default buffer, a short run would flush no SST file for the disk faults to affect."""
    original_init = RocksDBStore.__init__

    def init_with_small_buffer(self, path):
        original_init(self, path)
        with _translate_errors():  # set_options writes a file, so on a full disk it must raise StoreError too
            self._db.set_options({"write_buffer_size": str(64 << 10)})

    RocksDBStore.__init__ = init_with_small_buffer


def break_commit_order():
    """Commit the offsets first, and the records in a second transaction. A kill between the two loses records."""
    produce, commit, deferred_batches = (
        TransactionalProducer._produce_batches,
        TransactionalProducer._commit_transaction,
        [],
    )

    def commit_separately(self, producer):
        batches = deferred_batches.pop()
        commit(self, producer)
        if any(batch.output_writes for batch in batches):
            failpoints.trigger_failpoint("between")
        producer.begin_transaction()
        produce(self, producer, batches)
        commit(self, producer)

    TransactionalProducer._produce_batches = lambda self, producer, batches: deferred_batches.append(batches)
    TransactionalProducer._commit_transaction = commit_separately


def main():
    if os.environ.get("CHAOS_BREAK"):
        break_commit_order()
    shrink_write_buffer()
    register_injection("records_produced", lambda: failpoints.trigger_failpoint("produce", SEND_DELAY_SECONDS))
    register_injection("offsets_sent", lambda: failpoints.trigger_failpoint("offsets", SEND_DELAY_SECONDS))
    register_injection("before_commit", lambda: schedule_signal("commit", 0.005))
    register_injection("before_store_write", lambda: failpoints.trigger_failpoint("store"))
    register_injection("changelog_batch_applied", lambda: failpoints.trigger_failpoint("restore"))
    register_injection("replay_sent", lambda: schedule_signal("redrive", 0.2))
    runpy.run_module("topology", run_name="__main__")


if __name__ == "__main__":
    main()
