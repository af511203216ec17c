"""One program per Python peer, each run in its own environment as `python -m benchmarks.peers.NAME`.

Every peer reads TOPIC, sends invalid orders to DEAD_LETTER_TOPIC, and commits as often as faust-dlq does.
"""

import os

from benchmarks.orders import SESSION_TIMEOUT_MS

BOOTSTRAP = os.environ["BENCHMARK_BOOTSTRAP"]
TOPIC = os.environ["BENCHMARK_TOPIC"]
DEAD_LETTER_TOPIC = os.environ["BENCHMARK_DEAD"]
GROUP = os.environ["BENCHMARK_GROUP"]

COMMIT_INTERVAL_SECONDS = 0.1
BATCH_SIZE = 5000

# librdkafka's default back-off leaves a fast consumer idle for up to a second each time its queue fills.
CONSUMER_CONFIG = {
    "fetch.queue.backoff.ms": 10,
    "isolation.level": "read_committed",
    "session.timeout.ms": SESSION_TIMEOUT_MS,
}
PRODUCER_CONFIG = {"enable.idempotence": True, "queue.buffering.max.messages": 1_000_000}
