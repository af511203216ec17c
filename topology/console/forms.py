"""Parses query strings and forms. Fields are named like the attributes of Command."""

from collections import Counter
from collections.abc import Collection
from datetime import UTC
from typing import Any

import msgspec
from aiohttp import web
from multidict import MultiDict, MultiMapping

from topology.client.timestamps import parse_time
from topology.errors import UserError
from topology.formats.commands import Command

type Fields = MultiMapping[str]

FILTER_FIELDS = ("fingerprint", "error_type", "reason", "release", "key", "partitions", "after", "before", "outdated")
_LIST_FIELDS = ("ids", "partitions")  # repeated values of these are combined


def _reject_repeated_fields(fields: Fields) -> Fields:
    """Returns `fields`. A reader of a repeated field would get its first value and discard the others."""
    for name, occurrence_count in Counter(name for name, _ in fields.items()).items():
        if occurrence_count > 1 and name not in _LIST_FIELDS:
            raise UserError(f"{name!r:.100} is given more than once, and takes one value.")
    return fields


async def read_form(request: web.Request) -> Fields:
    try:
        form = await request.post()
    except ValueError, LookupError:
        raise UserError("The form is not UTF-8 text. Reload the page, and send it again.") from None
    return _reject_repeated_fields(MultiDict((name, value) for name, value in form.items() if isinstance(value, str)))


def get_fields(fields: Fields, names: Collection[str]) -> dict[str, str]:
    """Return the non-empty fields in `names`. Surrounding whitespace is stripped, except from `key`."""
    _reject_repeated_fields(fields)
    raw_values = ((name, ",".join(filter(None, fields.getall(name, [])))) for name in names)
    return {name: value for name, text in raw_values if (value := text if name == "key" else text.strip())}


def build_command(fields: Fields, names: Collection[str], **overrides: Any) -> Command:
    """Only the fields in `names` are read from the request, so that a client cannot set others, such as `by`."""
    values: dict[str, Any] = get_fields(fields, names)
    if "ids" in values:
        values["ids"] = list(filter(None, fields.getall("ids")))
    if "partitions" in values:
        values["partitions"] = values["partitions"].replace(",", " ").split()
    for name in values.keys() & {"after", "before"}:
        try:
            values[name] = parse_time(values[name], UTC)
        except UserError as error:
            raise UserError(f"{name}: {error}") from None
    try:
        return msgspec.convert(values | overrides, Command, strict=False)
    except msgspec.ValidationError as error:
        message, _, field_path = str(error).partition(" - at `$.")
        raise UserError(f"{field_path.rstrip('`') or 'The form'} is not valid: {message:.200}.") from None


def get_integer(fields: Fields, name: str) -> int | None:
    if (text := _reject_repeated_fields(fields).get(name)) is None:
        return None
    if not (text.isascii() and text.isdecimal() and len(text) < 19):
        raise UserError(f"{name} is {text!r:.100}, which is not an integer >= 0. The URL may be truncated.")
    return int(text)


def get_choice[T: str](fields: Fields, name: str, choices: Collection[T]) -> T:
    """Return field `name`, which must be one of `choices`. The first choice is the default."""
    _reject_repeated_fields(fields)
    for candidate in choices:
        if (fields.get(name) or candidate) == candidate:
            return candidate
    raise UserError(f"{name} is {fields[name]!r:.100}, and must be one of: {', '.join(choices)}.")
