"""Error codes that distinguish errors of one type raised at one line, such as HTTP 404 and 503."""

import re
from collections.abc import Iterable
from enum import Enum
from functools import lru_cache
from typing import Any

MAX_CODES_PER_SITE = 32

_STATUS = re.compile(r"[0-9]{1,3}|[A-Za-z_]{1,32}")  # excludes ids and free text
_CODE_PATTERNS = {
    "status_code": _STATUS,
    "status": _STATUS,
    "errno": re.compile(r"-?[0-9]{1,5}"),
    "sqlstate": re.compile(r"[0-9A-Z]{5}"),
}


def _read_attributes(owner: object, names: Iterable[str]) -> dict[str, object]:
    """Those of `names` that `owner` has, with a value other than None."""
    values = {}
    for name in names:
        try:
            if (value := getattr(owner, name, None)) is not None:
                values[name] = value
        except BaseException:  # a property is the application's code
            continue
    return values


def _format_code(value: object) -> str:
    """Empty unless `value` is a short integer, a string or an enum member. Calls no method of a subclass."""
    if isinstance(value, int) and not isinstance(value, bool):
        return int.__repr__(value) if int.bit_length(value) < 32 else ""
    if isinstance(value, Enum):
        return value._name_
    return str.__str__(value) if isinstance(value, str) else ""


def _read_pydantic_code(error: Any) -> str:
    """The type of the first error, such as `missing`. Its location is left out, since it can hold a record's keys."""
    try:
        return f"type={error.errors()[0]['type']}"
    except BaseException:
        return ""


def read_error_code(error: BaseException) -> str:
    """The codes on `error` and on `error.response`, as text. Empty if it has none."""
    error_class = type(error)
    if error_class.__name__ == "ValidationError" and str(error_class.__module__).startswith("pydantic"):
        return _read_pydantic_code(error)
    response = _read_attributes(error, ("response",)).get("response")
    codes = []
    for owner in (error,) if response is None else (error, response):
        for name, value in _read_attributes(owner, _CODE_PATTERNS).items():
            if _CODE_PATTERNS[name].fullmatch(code := _format_code(value)):
                codes.append(f"{name}={code}")
    return " ".join(codes)


@lru_cache(maxsize=2048)
def _get_admitted_codes(site_fingerprint: str) -> set[str]:
    return set()


def admit_code(site_fingerprint: str, code: str) -> bool:
    """Whether `code` is among the first MAX_CODES_PER_SITE that this process has seen with `site_fingerprint`.

    An attribute that holds a per-record value would otherwise make a cause for each record.
    """
    admitted = _get_admitted_codes(site_fingerprint)
    if len(admitted) < MAX_CODES_PER_SITE:
        admitted.add(code)
    return code in admitted
