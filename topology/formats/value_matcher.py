"""Finds where text quotes known values: whole, escaped or truncated. Time is linear in the text and the values."""

import json
import re
from bisect import bisect
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from itertools import compress, count
from operator import ne
from urllib.parse import quote, quote_plus

type Span = tuple[int, int]

_MIN_PREFIX_LENGTH = 8  # a prefix of this length identifies a value, whatever surrounds it
_MIN_TOKEN_BYTES = 3  # a shorter value matches only between delimiters, since it also occurs as a word or a count
_MAX_OVERLAP = 64  # characters that two adjacent matches may share
_MAX_SEPARATE_SEARCHES = 64  # above this substring count, one sliding window is faster than `str.find` for each

_ELLIPSIS = re.compile(r"\s{0,3}(?:\.\.\.|…)")
_TOKEN_START = re.compile(r"(?<![A-Za-z0-9])|(?<=\\[nrt])")
_TOKEN_END = re.compile(r"(?![A-Za-z0-9])")
_DELIMITED_START = re.compile(r"""(?<=['"(\[{=,])|(?<=[,:=] )|^""")
_DELIMITED_END = re.compile(r"""\\*['"]|[)\]},;&\n]|$""")


def _list_escaped_forms(value: str) -> set[str]:
    """`value` as repr, JSON, SQL and URLs write it, and as a second repr or JSON encoding writes those."""
    if value.isascii() and value.isalnum():
        return {value}
    data = value.encode(errors="backslashreplace")
    forms = {repr(value)[1:-1], ascii(value)[1:-1], repr(data)[2:-1], value}
    forms |= {json.dumps(value)[1:-1], json.dumps(value, ensure_ascii=False)[1:-1]}
    forms |= {form.replace("\\", "\\\\") for form in forms}
    forms |= {form.replace("'", "\\'") for form in forms}
    return forms | {value.replace("'", "''"), quote(data), quote_plus(data)}


def _fold_case(text: str) -> str:
    """Lower case with the same indexes: U+0130 alone lowers to two characters, and sigma depends on its position."""
    return text.replace("\u0130", "I").lower().replace("\u03c2", "\u03c3")


def _find_substrings(text: str, substrings: Collection[str]) -> Iterator[Span]:
    """Every occurrence, overlapping ones included. No substring is longer than _MIN_PREFIX_LENGTH."""
    if len(substrings) > _MAX_SEPARATE_SEARCHES:
        for length in set(map(len, substrings)):
            starts = range(len(text) - length + 1)
            yield from ((start, start + length) for start in starts if text[start : start + length] in substrings)
        return
    for substring in substrings:
        start = -1
        while (start := text.find(substring, start + 1)) >= 0:
            yield start, start + len(substring)


class _PrefixIndex:
    def __init__(self, values: Iterable[str]) -> None:
        self._values = sorted(values)
        self._prefixes = {value[:_MIN_PREFIX_LENGTH] for value in self._values if len(value) >= _MIN_PREFIX_LENGTH}

    def _measure_prefix(self, text: str, start: int, stop: int) -> int:
        """The length of the longest prefix of a value that `text[start:stop]` starts with."""
        window_length = _MAX_OVERLAP
        while True:
            window = text[start : min(start + window_length, stop)]
            index = bisect(self._values, window)
            length = max(
                next(compress(count(), map(ne, window, neighbor, strict=False)), min(len(window), len(neighbor)))
                for neighbor in self._values[max(index - 1, 0) : index + 1]
            )
            if length < window_length:
                return length
            window_length *= 4

    def find_long_prefixes(self, text: str) -> Iterator[Span]:
        matched_end = 0
        for start, _ in sorted(_find_substrings(text, self._prefixes)):
            if start >= matched_end - _MAX_OVERLAP:
                end = start + self._measure_prefix(text, start, len(text))
                matched_end = max(matched_end, end)
                yield start, end

    def find_short_prefixes(self, text: str) -> Iterator[Span]:
        """Prefixes below _MIN_PREFIX_LENGTH that start a token and end at an ellipsis."""
        for end in (ellipsis.start() for ellipsis in _ELLIPSIS.finditer(text)):
            for start in range(max(end - _MIN_PREFIX_LENGTH + 1, 0), end):
                if _TOKEN_START.match(text, start) and self._measure_prefix(text, start, end) == end - start:
                    yield start, end
                    break


class ValueMatcher:
    def __init__(self, values: Iterable[str]) -> None:
        """`values` must have at least one item, and no empty one."""
        forms = {form for value in values for form in _list_escaped_forms(value)}
        self._short_forms = {form for form in forms if len(form) < _MIN_PREFIX_LENGTH}
        self._folded_forms = set(map(_fold_case, forms))
        self._prefix_index = _PrefixIndex(self._folded_forms)

    @cached_property
    def _suffix_index(self) -> _PrefixIndex:
        return _PrefixIndex(form[::-1] for form in self._folded_forms)

    def find_spans(self, text: str) -> Iterator[Span]:
        """The spans are in no order, and may overlap."""
        for start, end in _find_substrings(text, self._short_forms):
            is_token = len(text[start:end].encode(errors="replace")) >= _MIN_TOKEN_BYTES
            before, after = (_TOKEN_START, _TOKEN_END) if is_token else (_DELIMITED_START, _DELIMITED_END)
            if before.match(text, start) and after.match(text, end):
                yield start, end
        folded = _fold_case(text)
        yield from self._prefix_index.find_long_prefixes(folded)
        if "..." in text or "…" in text:
            yield from self._prefix_index.find_short_prefixes(folded)
            yield from ((len(text) - end, len(text) - start) for start, end in self._find_suffixes(folded[::-1]))

    def _find_suffixes(self, reversed_text: str) -> Iterator[Span]:
        """Only next to an ellipsis: elsewhere a suffix, such as an address's domain, is usually other text."""
        yield from self._suffix_index.find_short_prefixes(reversed_text)
        for start, end in self._suffix_index.find_long_prefixes(reversed_text):
            # The match includes dots of the ellipsis if the value continues with dots.
            if any(_ELLIPSIS.match(reversed_text, end - dot_count) for dot_count in range(4)):
                yield start, end
