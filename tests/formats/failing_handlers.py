"""Handlers and decoders with known fingerprints.

A fingerprint includes this module's name, its function names and the text of the raising line. Do not change them.
"""

import asyncio
import functools
import time
from dataclasses import dataclass

from topology import Fatal, RetryAfter


class PaymentError(Exception):
    pass


@dataclass
class Order:
    amount: int


def get_price(product):
    return {}[product]


def accept_record(record):
    pass


async def accept_record_async(record):
    pass


def raise_builtin(record):
    get_price("book")


async def raise_builtin_async(record):
    get_price("book")


def raise_custom(record):
    raise PaymentError("the card was declined")


def raise_connection_error(record):
    raise ConnectionError("the gateway closed the connection")


def raise_from_cause(record):
    try:
        get_price("book")
    except KeyError as error:
        raise PaymentError("the product has no price") from error


def raise_in_except_block(record):
    try:
        get_price("book")
    except KeyError:
        raise PaymentError("the product has no price")  # noqa: B904


def raise_from_none(record):
    try:
        get_price("book")
    except KeyError:
        raise PaymentError("the product has no price") from None


def raise_long_chain(record, depth=12):
    try:
        raise_long_chain(record, depth - 1) if depth else get_price("book")
    except Exception as error:
        raise PaymentError(f"depth {depth}") from error


def raise_group(record):
    errors = []
    for handler in (raise_builtin, raise_custom):
        try:
            handler(record)
        except Exception as error:
            errors.append(error)
    raise ExceptionGroup("two steps failed", errors)


async def raise_in_task_group(record):
    async with asyncio.TaskGroup() as group:
        group.create_task(raise_builtin_async(record))


def raise_recursively(record, depth=50):
    return raise_recursively(record, depth - 1) if depth else get_price("book")


def raise_fatal(record):
    raise Fatal("the order is invalid")


def raise_retry_after(record):
    raise RetryAfter(1)


def raise_system_exit(record):
    raise SystemExit(3)


def send_invalid_value(record):
    record.send("invoices", 17)


def fail_with_caught_error(records):
    for record in records:
        try:
            get_price("book")
        except KeyError as error:
            record.fail(error)


def exceed_timeout(record):
    time.sleep(2)


async def exceed_timeout_async(record):
    await asyncio.Event().wait()


def add_wrapper(handler):
    @functools.wraps(handler)
    def call_handler(record):
        return handler(record)

    return call_handler


class CallableHandler:
    async def __call__(self, record):
        get_price("book")


def decode_amount(value):
    return int(value)


def fail_if_requested(record):
    if record.value == b"fatal":
        raise_fatal(record)
    if record.value == b"retry":
        raise_custom(record)
