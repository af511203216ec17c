"""Parses TOML tables into frozen dataclasses. Each error names the key that caused it.

A parser takes one value and raises ValueError if it is invalid. A function that returns `Parser` builds one.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import field, fields
from typing import Any

from topology.errors import UserError
from topology.utils.durations import parse_duration
from topology.utils.text import format_suggestion

type Parser[T] = Callable[[Any], T]


def define_setting(default: object, parse: Parser[object], *, secret: bool = False) -> Any:
    """Declare a dataclass field that `parse` reads from the file. If `secret` is true, `repr` omits it."""
    return field(default_factory=lambda: default, metadata={"parse": parse}, repr=not secret)


@contextmanager
def collect_errors(errors: list[str]) -> Iterator[None]:
    """Append each line of the block's UserError to `errors`, so that all errors in a file are reported together."""
    try:
        yield
    except UserError as error:
        errors += str(error).splitlines()


def raise_if_errors(errors: list[str]) -> None:
    if errors:
        raise UserError("\n".join(dict.fromkeys(errors)))


def parse_settings[T](settings_class: type[T], values: object, table_path: str = "") -> T:
    """Raise UserError with one line for each invalid key. `table_path` is the table's dotted path in the file."""
    class_fields = fields(settings_class)  # type: ignore[arg-type]
    parsers = {
        setting_field.name: setting_field.metadata["parse"] for setting_field in class_fields if setting_field.metadata
    }
    if not isinstance(values, Mapping):
        raise UserError(f"{table_path} must be a table, with any of the keys: {', '.join(parsers)}.".lstrip())
    parsed, errors = {}, []
    for key, value in values.items():
        path = f"{table_path}.{key}" if table_path else key
        if key not in parsers:
            errors.append(f"{path} is not a setting. {format_suggestion(key, parsers)}")
            continue
        try:
            parsed[key] = parsers[key](value)
        except ValueError as error:
            errors.append(f"{path}: {error}")
        except UserError as error:
            errors += [f"{path}{' ' if line.startswith('must') else '.'}{line}" for line in str(error).splitlines()]
    raise_if_errors(errors)
    try:
        return settings_class(**parsed)
    except ValueError as error:
        if not table_path:  # a nested table: the parent's call adds the path
            raise
        raise UserError(f"{table_path}: {error}") from None


def parse_table[T](settings_class: type[T]) -> Parser[T]:
    return lambda values: parse_settings(settings_class, values)


def parse_text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"expected text in quotes, got a value of type {type(value).__name__}.")
    if not value.strip():
        raise ValueError("expected text, got an empty string.")
    return value.strip()


def parse_boolean(value: object) -> bool:
    if isinstance(value, bool):
        return value
    return parse_choice("true", "false")(value) == "true"  # an environment variable expands to a string


def parse_integer(minimum: int, maximum: int) -> Parser[int]:
    def parse(value: object) -> int:
        if not str(value).strip().isdecimal() or not minimum <= int(str(value)) <= maximum:
            raise ValueError(f"{value!r} is not a whole number from {minimum} to {maximum}, in digits alone.")
        return int(str(value))

    return parse


def parse_number(minimum: float, maximum: float) -> Parser[float]:
    def parse(value: object) -> float:
        if isinstance(value, str):  # an expanded environment variable, or a percentage
            with suppress(ValueError):
                value = float(value.strip().removesuffix("%")) / (100 if "%" in value else 1)
        if isinstance(value, bool) or not isinstance(value, int | float) or not minimum <= value <= maximum:
            raise ValueError(f"{value!r} is not a number from {minimum} to {maximum}.")
        return value

    return parse


def parse_choice(*choices: str) -> Parser[str]:
    def parse(value: object) -> str:
        normalized = str(value).strip().lower()
        if normalized not in choices:
            raise ValueError(f"{value!r} is not one of {', '.join(choices)}.")
        return normalized

    return parse


def parse_positive_duration(value: object) -> int:
    """Return the duration in milliseconds."""
    if not (duration_ms := parse_duration(value)):
        raise ValueError(f"expected a duration greater than 0 ms, got {value!r}.")
    return duration_ms


def parse_optional[T](parse: Parser[T]) -> Parser[T | None]:
    """TOML has no null, so `false` and "off" disable a setting."""
    return lambda value: None if value is None or value is False or value in ("off", "false") else parse(value)


def parse_list[T](parse: Parser[T]) -> Parser[tuple[T, ...]]:
    return lambda value: tuple(map(parse, value if isinstance(value, list | tuple) else [value]))


def parse_mapping[T](parse: Parser[T]) -> Parser[dict[Any, T]]:
    """Parse a table with arbitrary keys. TOML reads an unquoted `a.b = 1` as nested tables; it becomes key "a.b"."""

    def flatten_table(values: object, prefix: str = "") -> dict[Any, T]:
        if not isinstance(values, Mapping):
            raise ValueError(f"expected a table, got a value of type {type(values).__name__}.")
        flattened: dict[Any, T] = {}
        for key, value in values.items():
            name = f"{prefix}{key}" if prefix else key
            if isinstance(value, Mapping) and "first" not in value:  # a table with "first" is one Backoff value
                entries = flatten_table(value, f"{name}.")
            else:
                try:
                    entries = {name: parse(value)}
                except ValueError as error:
                    raise ValueError(f"{name}: {error}") from None
            if duplicate_keys := flattened.keys() & entries.keys():
                raise ValueError(f"{duplicate_keys.pop()} is set twice.")
            flattened |= entries
        return flattened

    return flatten_table
