"""Checks from Kafka that every record ended where it should."""

import time
from collections import Counter

from confluent_kafka import Message

from benchmarks.context import BenchmarkContext
from benchmarks.load_producer import ProducedOrders
from benchmarks.orders import find_order
from benchmarks.reader import TopicReader


class OutputVerifier:
    """A contender's dead letters, and the records that it passed on a retry."""

    def __init__(self, context: BenchmarkContext, dead_letter_topic: str, recovered_topic: str) -> None:
        self._context = context
        self._dead_letter_topic = dead_letter_topic
        self._dead_letter_offsets = context.get_end_offsets(dead_letter_topic)
        self._recovered_reader = TopicReader(context, recovered_topic, fetch_wait_ms=500)  # it is open during every run
        self._recovered_records: list[Message] = []
        self._expected_recovered: list[bytes] = []
        self._expected_dead_letters: list[bytes] = []

    def __enter__(self) -> OutputVerifier:
        return self

    def __exit__(self, *_: object) -> None:
        self._recovered_reader.close()

    def expect_orders(self, produced_orders: ProducedOrders) -> None:
        failing_orders = produced_orders.get_failing_orders()
        self._expected_recovered, self._expected_dead_letters = (
            (failing_orders, []) if produced_orders.workload.failure_count else ([], failing_orders)
        )
        self._recovered_records = []

    def is_recovery_complete(self) -> bool:
        self._recovered_records += self._recovered_reader.poll_records()
        return len(self._recovered_records) >= len(self._expected_recovered)

    def verify_outputs(self) -> None:
        """Raise unless the output topics contain exactly the failing orders, once each and byte for byte."""
        _verify_records(
            "recovered", self._expected_recovered, [*self._recovered_records, *self._recovered_reader.read_to_end()]
        )
        # This reader opens only now, since its fetching would take processor time from the run.
        with TopicReader(self._context, self._dead_letter_topic, self._dead_letter_offsets) as reader:
            dead_letters = list(reader.read_to_end())
            if len(dead_letters) < len(
                self._expected_dead_letters
            ):  # stock Faust commits without waiting for its producer
                time.sleep(1)
                dead_letters += reader.read_to_end()
        self._dead_letter_offsets = self._context.get_end_offsets(self._dead_letter_topic)
        _verify_records("dead", self._expected_dead_letters, dead_letters)


def _verify_records(outcome: str, expected: list[bytes], records: list[Message]) -> None:
    actual = [find_order(record.value()) for record in records]
    if sorted(actual) != expected:
        missing, extra = Counter(expected) - Counter(actual), Counter(actual) - Counter(expected)
        raise RuntimeError(
            f"Expected {len(expected):,} {outcome} records: {missing.total():,} are missing, {extra.total():,} extra."
        )
