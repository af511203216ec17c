"""The handlers that faust-dlq's worker runs."""

import asyncio
import json
import time
from typing import TYPE_CHECKING

from benchmarks import samples
from benchmarks.orders import InvalidOrderError, ServiceUnavailableError, validate_order

if TYPE_CHECKING:
    from topology import Record

SLOW_HANDLER_SECONDS = 0.010
_ERROR_TYPES = [type(f"Invalid{index}", (InvalidOrderError,), {}) for index in range(997)]
_failed_at: dict[str, float] = {}


async def handle(record: Record) -> None:
    validate_order(record.value, record.attempt)
    if record.attempt > 1:
        record.send(f"{record.topic}.recovered", record.value, key=record.key)


def plain(record: Record) -> None:
    validate_order(record.value)


async def batch(records: list[Record]) -> None:
    for record in records:
        try:
            validate_order(record.value)
        except InvalidOrderError as error:
            record.fail(error)


async def varied_errors(record: Record) -> None:
    """No two errors have the same message, and they have a thousand causes."""
    try:
        validate_order(record.value)
    except InvalidOrderError as error:
        raise _ERROR_TYPES[record.offset % 997](f"order {record.id} is refused") from error


async def slow(record: Record) -> None:
    validate_order(record.value)
    await asyncio.sleep(SLOW_HANDLER_SECONDS)


async def fixed_before_redrive(record: Record) -> None:
    if record.redrives:
        json.loads(record.value)
    else:
        validate_order(record.value)


async def note_latency(record: Record) -> None:
    samples.write_latency(record.key)


async def note_retries(record: Record) -> None:
    """Record the time of each retry and of the failure before it."""
    if record.attempt > 1:
        samples.write_sample([_failed_at.pop(record.id), time.monotonic()])
    try:
        await handle(record)
    except ServiceUnavailableError:
        _failed_at[record.id] = time.monotonic()
        raise
