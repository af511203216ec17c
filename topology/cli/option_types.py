"""Parsers for argparse's `type`. Each raises an error that describes the expected format."""

import base64
import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from math import isfinite

from topology.config import parsing
from topology.errors import UserError
from topology.formats.envelope import parse_id
from topology.utils.durations import parse_duration


def make_option_type[T](parse: Callable[[str], T]) -> Callable[[str], T]:
    """Wrap `parse` so that argparse prints its error message, instead of a generic one."""

    def parse_option(argument: str) -> T:
        try:
            return parse(argument)
        except (ValueError, UserError) as error:
            raise ArgumentTypeError(str(error)) from None

    return parse_option


def parse_integer(argument: str, minimum: int = 1, maximum: int = 10**12) -> int:
    return make_option_type(parsing.parse_integer(minimum, maximum))(argument)


def parse_port(argument: str) -> int:
    return parse_integer(argument, 0, 65535)


def parse_rate(argument: str) -> float:
    try:
        if isfinite(number := float(argument.removesuffix("/s"))) and number >= 0:
            return number
    except ValueError:
        pass
    raise ArgumentTypeError(
        f"{argument!r} is not a rate. Give records per second, such as 100 or 0.5, or 0 for no cap."
    )


def parse_seconds(argument: str) -> float:
    return parse_duration(argument) / 1000


def parse_record_ids(argument: str) -> list[str]:
    ids = argument.replace(",", " ").split()
    for record_id in ids or [argument]:
        parse_id(record_id)
    return ids


def parse_partitions(argument: str) -> list[int]:
    return [parse_integer(item, 0, 2**31) for item in argument.replace(",", " ").split() or [argument]]


def parse_fingerprint(argument: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{12}", fingerprint := argument.strip().lower()):
        raise ArgumentTypeError(f"{argument!r} is not a fingerprint: 12 hexadecimal digits, as `dlq groups` shows.")
    return fingerprint


def parse_base64(argument: str) -> bytes:
    try:
        return base64.b64decode(argument, validate=True)
    except ValueError:
        raise ArgumentTypeError("it is not base64.") from None


def parse_text(argument: str) -> str:
    """Bytes that are not UTF-8 reach Python as lone surrogates, which cannot be encoded later."""
    if any("\ud800" <= character <= "\udfff" for character in argument):
        raise ArgumentTypeError("it is not UTF-8 text.")
    return argument


def parse_ratio(argument: str) -> float:
    try:
        return parsing.parse_number(0, 1)(argument)
    except ValueError:
        raise ArgumentTypeError(f"{argument!r} is not a ratio. Write it like 0.2 or 20%.") from None
