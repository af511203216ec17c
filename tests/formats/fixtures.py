"""Loads the fixtures in `format1/`, and compares decoded objects with their expected values."""

import base64
import json
from datetime import datetime
from pathlib import Path

import msgspec
import pytest

FIXTURE_DIRECTORY = Path(__file__).parent / "format1"
ENCRYPTION_KEY_ID = "test1"
ENCRYPTION_KEYS = {ENCRYPTION_KEY_ID: bytes(range(32))}
START_TIME_MS = 1_798_761_600_000


def load_fixtures(name):
    """Returns the cases of `format1/NAME.json` by case name. `{"base64": ...}` objects become bytes."""

    def decode_bytes(fields):
        return base64.b64decode(fields["base64"]) if fields.keys() == {"base64"} else fields

    return json.loads((FIXTURE_DIRECTORY / f"{name}.json").read_bytes(), object_hook=decode_bytes)


def parametrize_fixtures(name):
    """Runs a test once for each case of `format1/NAME.json`, which it receives as `case`."""
    cases = load_fixtures(name)
    return pytest.mark.parametrize("case", cases.values(), ids=list(cases))


def extract_fields(value, renamed_fields):
    """Converts `value` to built-in types: a struct to a dict by format 1 field name, and a mapping to sorted pairs.

    `renamed_fields` maps (struct class, attribute name) to the format 1 name, where that is not the encoded name.
    """
    match value:
        case msgspec.Struct():
            return {
                renamed_fields.get((type(value), field.name), field.encode_name): extract_fields(
                    getattr(value, field.name), renamed_fields
                )
                for field in msgspec.structs.fields(value)
            }
        case dict():
            return [[key, extract_fields(item, renamed_fields)] for key, item in sorted(value.items())]
        case list() | tuple():
            return [extract_fields(item, renamed_fields) for item in value]
        case set() | frozenset():
            return sorted(value)
        case datetime():
            return value.isoformat()
        case msgspec.UNSET:
            return "<unset>"
    return value


def find_differences(actual, expected, *, allow_trailing_items=False, path="$"):
    """Returns a message for each value of `expected` that `actual` lacks or changes. `actual` may have more keys.

    With `allow_trailing_items`, its lists may also be longer, as array-encoded structs are once they gain a field.
    """
    if isinstance(actual, dict) and isinstance(expected, dict):
        differences = [f"{path}.{key} is missing" for key in expected if key not in actual]
        children = [(f"{path}.{key}", actual[key], item) for key, item in expected.items() if key in actual]
    elif isinstance(actual, list) and isinstance(expected, list):
        is_valid_length = len(actual) >= len(expected) if allow_trailing_items else len(actual) == len(expected)
        differences = [] if is_valid_length else [f"{path} has {len(actual)} items, expected {len(expected)}"]
        children = [(f"{path}[{index}]", *pair) for index, pair in enumerate(zip(actual, expected, strict=False))]
    else:
        is_equal = actual == expected and isinstance(actual, type(expected))
        return [] if is_equal else [f"{path} is {actual!r}, expected {expected!r}"]
    for child_path, actual_item, expected_item in children:
        differences += find_differences(
            actual_item, expected_item, allow_trailing_items=allow_trailing_items, path=child_path
        )
    return differences
