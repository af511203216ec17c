"""Background clients of a fault run: the producer of the source topic and the reader of the retry tiers."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from confluent_kafka import Producer, TopicPartition

from tests.chaos.workload import PARTITION_COUNT

FAST_RECONNECT_CONFIG = {"reconnect.backoff.max.ms": 200, "retry.backoff.max.ms": 200}


class PeriodicThread:
    """Calls `callback` repeatedly on a thread during a `with` block. `__exit__` raises the thread's exception."""

    def __init__(self, callback, interval_seconds):
        self._callback, self._interval_seconds, self._stop_event = callback, interval_seconds, threading.Event()

    def _run_loop(self):
        while not self._stop_event.wait(self._interval_seconds):
            self._callback()

    def __enter__(self):
        self._pool = ThreadPoolExecutor(1)
        self._future = self._pool.submit(self._run_loop)

    def __exit__(self, *_):
        self._stop_event.set()
        self._pool.shutdown()
        self._future.result()


class ScriptProducer:
    def __init__(self, service, scripts):
        self.sent = []
        self._topic, self._scripts = service.topic, scripts
        overrides = {
            "enable.idempotence": True,
            "message.timeout.ms": 0,
            "queue.buffering.max.messages": 0,
            "linger.ms": 20,
        }
        self._producer = Producer({**service.kafka, **FAST_RECONNECT_CONFIG, **overrides, "log_level": 0})

    def send(self, record_count):
        for script in islice(self._scripts, max(record_count, 0)):
            self._producer.produce(self._topic, script.encode(), script.key, script.partition)
            self.sent.append(script)
        self._producer.poll(0)

    def send_at_rate(self, records_per_second):
        start_time, initial_count = time.monotonic(), len(self.sent)
        return PeriodicThread(
            lambda: self.send(
                initial_count + int((time.monotonic() - start_time) * records_per_second) - len(self.sent)
            ),
            0.02,
        )

    def flush(self):
        assert self._producer.flush(120) == 0, "Source records were still undelivered after 120 s."


class TierReader:
    """Workers delete tier records once they are handled, so the harness reads them as they are committed."""

    def __init__(self, service, topics):
        self.messages = []
        self._consumer = service.create_consumer(**FAST_RECONNECT_CONFIG)
        self._consumer.assign(
            [TopicPartition(topic, partition, 0) for topic in topics for partition in range(PARTITION_COUNT)]
        )

    def poll(self):
        self.messages += [message for message in self._consumer.consume(10_000, 0.1) if not message.error()]

    def close(self):
        self._consumer.close()
