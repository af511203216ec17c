"""The records and the handler that every benchmarked library shares.

This module imports only the standard library, since each library runs it in its own virtual environment.
"""

import base64
import json
import os
from dataclasses import dataclass

ORDER_SIZE_BYTES = 200
# For every consumer group. It is long, so that a consumer keeps its partitions while suspended with SIGSTOP.
SESSION_TIMEOUT_MS = 280_000
_TEMPLATE = (
    b'{"serial":"%09d","customer":"c-%06d","sku":"widget-%04d","quantity":%d,"failures":%d,"price":19.99,'
    b'"currency":"EUR","country":"NL","created":"2026-01-01T12:00:00Z","note":"'
)
_TEMPLATE += b"x" * (ORDER_SIZE_BYTES - len(_TEMPLATE % (0, 0, 0, 0, 0)) - 2) + b'"}'
_ORDER_PREFIX = b'{"serial":"'


class InvalidOrderError(Exception):
    """A permanent failure, which is not retried."""


class ServiceUnavailableError(Exception):
    """A transient failure, which is retried."""


def validate_order(value: bytes, attempt: int = 1) -> None:
    fields = json.loads(value)
    if fields["quantity"] < 1:
        raise InvalidOrderError("quantity must be at least 1")
    if fields["failures"] >= attempt:
        raise ServiceUnavailableError("the payment service did not answer")


def create_order(sequence_number: int, *, is_invalid: bool = False, failure_count: int = 0) -> bytes:
    """An order of `ORDER_SIZE_BYTES` bytes that is invalid, or fails its first `failure_count` attempts (9 at most)."""
    return _TEMPLATE % (
        sequence_number,
        sequence_number % 999_983,
        sequence_number % 9973,
        not is_invalid,
        failure_count,
    )


def find_order(value: bytes) -> bytes:
    """The order in a record's value, which is the order itself or an envelope with its unmodified bytes."""
    start = value.index(_ORDER_PREFIX)
    return value[start : start + ORDER_SIZE_BYTES]


@dataclass(frozen=True)
class Workload:
    """One order in every `failure_interval` fails.

    It succeeds after `failure_count` failed attempts, or fails permanently if `failure_count` is 0.
    """

    title: str
    failure_interval: int = 0
    failure_count: int = 0
    padding_bytes: int = 0  # bytes of random text around each order
    header_count: int = 0
    has_hot_key: bool = False  # nine records in ten share one key

    def create_value(self, sequence_number: int) -> bytes:
        order_bytes = self.create_order(sequence_number)
        if not self.padding_bytes:
            return order_bytes
        return b'{"blob":"%b","copy":%b,%b' % (
            base64.b64encode(os.urandom(self.padding_bytes * 3 // 4)),
            order_bytes,
            order_bytes[1:],
        )

    def create_key(self, sequence_number: int) -> bytes:
        return b"hot" if self.has_hot_key and sequence_number % 10 != 5 else b"%d" % sequence_number

    def is_failing(self, sequence_number: int) -> bool:
        return self.failure_interval > 0 and sequence_number % self.failure_interval == 0

    def create_order(self, sequence_number: int) -> bytes:
        if self.is_failing(sequence_number):
            return create_order(sequence_number, is_invalid=not self.failure_count, failure_count=self.failure_count)
        return create_order(sequence_number)


WORKLOADS = {
    "pass": Workload("All pass"),
    "some-die": Workload("10% die at once", failure_interval=10),
    "some-retry": Workload("10% fail twice through tiers, then pass", failure_interval=10, failure_count=2),
    "all-die": Workload("All die", failure_interval=1),
}
