"""The records of a run. Each value scripts the outcome of every attempt, so the final state is known."""

import random
from typing import NamedTuple

PARTITION_COUNT = 6
KEY_COUNT = 3000
RETRY_DELAYS_MS = (200, 200, 1000)
LONG_DELAY_MS = 3_600_000  # longer than the run, so that some records are still waiting at its end
MAX_REDRIVES = 2

MODES = {
    "default": {"handler": "tests.chaos.handlers:handle"},
    "key": {"handler": "tests.chaos.handlers:handle_with_delay", "order": "key", "concurrency": 64},
    "batch": {"handler": "tests.chaos.handlers:handle_batch", "batch": 100},
    "plain": {"handler": "tests.chaos.handlers:handle_sync", "concurrency": 4},
}


class Script(NamedTuple):
    """A run is a record's attempts from its arrival, or from a replay, to success or a dead letter."""

    number: int
    failed_attempt_count: int = 0  # attempts that fail in its first run
    fatal_run_count: int = 0  # runs that raise Fatal on their first attempt
    has_long_delay: int = 0  # 1 if it fails into the 1h tier

    def encode(self):
        return b"%d %d %d %d" % self

    @classmethod
    def decode(cls, value):
        return cls(*map(int, value.split()))

    def get_outcome(self, redrives, attempt):
        if self.has_long_delay:
            return "long_delay"
        if redrives < self.fatal_run_count:
            return "fatal"
        return "flaky" if not redrives and attempt <= self.failed_attempt_count else "success"

    @property
    def final_state(self):
        return "waiting" if self.has_long_delay else "dead" if self.fatal_run_count > MAX_REDRIVES else "handled"

    @property
    def partition(self):
        return self.number % PARTITION_COUNT

    @property
    def key(self):
        """A long-delay record has a unique key, since in key order it would block that key for an hour."""
        return b"delayed-%d" % self.number if self.has_long_delay else b"%d" % (self.number * 7 % KEY_COUNT)


def generate_scripts(seed, mode):
    """Yields scripts indefinitely. In key order a fifth of all attempts fail."""
    rng, number = random.Random(seed), 0
    failure_probability = 0.2 if mode == "key" else 0.02
    while True:
        sample, failed_attempt_count = rng.random(), 0
        while rng.random() < failure_probability:
            failed_attempt_count += 1
        if sample < 0.001:
            yield Script(number, has_long_delay=1)
        elif sample < 0.006:
            yield Script(number, fatal_run_count=rng.randint(1, MAX_REDRIVES + 1))
        else:
            yield Script(
                number, failed_attempt_count=len(RETRY_DELAYS_MS) + 1 if sample < 0.008 else failed_attempt_count
            )
        number += 1


def get_topic_settings(mode):
    """The topic's table in dlq.toml."""
    return {
        **MODES[mode],
        "retry": [f"{delay_ms}ms" for delay_ms in RETRY_DELAYS_MS],
        "rules": {"tests.chaos.handlers.LongDelayError": [f"{LONG_DELAY_MS}ms"]},
        "max_redrives": MAX_REDRIVES,
        "timeout": "10m",  # time under SIGSTOP must not cause a handler timeout
    }
