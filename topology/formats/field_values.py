"""Extracts the values of named fields from a payload's text and from decoded objects."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from types import ModuleType
from typing import Any
from urllib.parse import unquote_plus

_MAX_OBJECTS = 1_000_000  # a handler can attach any object graph to `record.data`
_NULLS = ("null", "None")
# A string ends at a quote with the same escape depth as the opening one, so JSON inside a JSON string is read too.
_LITERAL = re.compile(
    r"""b?(?<!\\)(?P<escape>\\*+)(?P<quote>["'])(?P<string>(?:(?!(?P=escape)(?P=quote))(?:\\.|.))*+)"""
    r"""(?:(?P=escape)(?P=quote))?(?P<key>\s*+:)?|(?P<unquoted>[^\s"'\\,:\[\]{}()][^"'\\,\[\]{}()]*+)""",
    re.DOTALL,
)


def parse_literals(text: str) -> Iterator[str]:
    """The strings and numbers in `text`, the source of one field's value, as written and as decoded.

    `text` may be invalid or truncated JSON: parsers quote exactly such payloads in their errors.
    """
    for literal in _LITERAL.finditer(text):
        if (string := literal["string"]) and not literal["key"]:
            yield string
            with suppress(ValueError):
                for _ in range(len(literal["escape"]).bit_length() + 1 if "\\" in string else 0):
                    yield (string := json.loads(f'"{string}"', strict=False))
        elif (unquoted := (literal["unquoted"] or "").strip()) and unquoted not in _NULLS:
            yield from (unquoted, unquoted.split(maxsplit=1)[0], unquote_plus(unquoted))
            with suppress(ValueError):
                yield str(json.loads(unquoted))  # as Python prints it: 1.5 for 1.50, True for true


def _list_members(data: Any) -> Iterable[tuple[object, object]]:
    """The names and values that `data` contains. Items of a sequence have no name. A scalar has no members."""
    if isinstance(data, Mapping):
        return data.items()
    if isinstance(data, list | tuple | set | frozenset) and not hasattr(data, "_fields"):
        return ((None, item) for item in data)
    if isinstance(data, type | ModuleType | Enum):
        return ()
    if hasattr(data, "ListFields"):  # a Protobuf message
        return ((field.name, value) for field, value in data.ListFields())
    for attribute in ("_fields", "__struct_fields__", "__dataclass_fields__", "__attrs_attrs__"):
        if fields := getattr(data, attribute, None):
            return ((name, getattr(data, name, None)) for name in (getattr(field, "name", field) for field in fields))
    if hasattr(data, "append") and isinstance(data, Iterable):  # a Protobuf repeated field, or a deque
        return ((None, item) for item in data)
    return (getattr(data, "__dict__", {}) | (getattr(data, "__pydantic_extra__", None) or {})).items()


def find_field_values(data: object, is_selected: Callable[[str], bool]) -> Iterator[str]:
    """As text, every scalar at any depth below a member of `data` whose name `is_selected` accepts."""
    pending = [(data, False)]
    visited: dict[tuple[int, bool], object] = {}  # keeps each object alive, so that its id stays unique
    while pending and len(visited) < _MAX_OBJECTS:
        current, selected = pending.pop()
        if current is None or (id(current), selected) in visited:
            continue
        with suppress(Exception):  # properties and __str__ are the application's code
            if isinstance(current, bytes | bytearray):
                if selected:
                    yield from (current.decode(errors="backslashreplace"), repr(bytes(current))[2:-1], current.hex())
                continue
            members = [] if isinstance(current, str | int | float) else list(_list_members(current))
            if members:
                visited[id(current), selected] = current
                pending += [(item, selected or (isinstance(name, str) and is_selected(name))) for name, item in members]
            elif selected and not isinstance(current, Mapping | list | tuple):
                yield str(current.value if isinstance(current, Enum) else current)
