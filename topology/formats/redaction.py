"""Masks named fields and patterns in displayed and logged text. Stored payloads and replays are never masked."""

import re
from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from topology.formats.envelope import Envelope
from topology.formats.field_values import find_field_values, parse_literals
from topology.formats.value_matcher import Span, ValueMatcher
from topology.utils.escapes import decode_delimiters, replace_escaped_matches

MASK = "[redacted]"

# A field's value is a quoted string (possibly truncated), a list or object, or a bare value.
_QUOTED = r"""b?\\*"(?:[^"\\]|\\.)*+"?|b?\\*'(?:[^'\\]|\\.)*+'?"""
_SCALAR = re.compile(rf"{_QUOTED}|[^,;&)\]}}\n]*", re.DOTALL)
_NESTING = re.compile(rf"{_QUOTED}|(?P<open>[\[{{(])|(?P<close>[\]}})])", re.DOTALL)
_MASK_PATTERN = re.compile(re.escape(MASK))
# A Python or Java stack frame, which has code and no data.
_STACK_FRAME = re.compile(
    r'^(?:  File "[^"\n]*+", line \d+, in .*(?:\n    .*)?|\tat [\w.$/@<>-]++\([\w.: ]*+\))', re.MULTILINE
)


class RedactableRecord(Protocol):
    """The public attributes of `Record` that can hold the value of a redacted field."""

    @property
    def key(self) -> bytes | None: ...
    @property
    def value(self) -> bytes | None: ...
    @property
    def original_value(self) -> bytes | None: ...
    @property
    def headers(self) -> Sequence[tuple[str, bytes | None]]: ...
    @property
    def data(self) -> object:
        """Raises AttributeError if the value has not been decoded."""


def _find_value_end(text: str, start: int) -> int:
    if not text.startswith(("[", "{", "("), start):
        scalar = _SCALAR.match(text, start)
        return scalar.end() if scalar else start
    depth = 0
    for token in _NESTING.finditer(text, start):
        depth += (token.lastgroup == "open") - (token.lastgroup == "close")
        if not depth:
            return token.end()
    return len(text)


def _build_character_pattern(character: str) -> str:
    """Matches `character` in either case: as it is, as a JSON escape, or as the repr of its UTF-8 bytes."""
    forms = {character}
    for variant in (character, character.lower(), character.upper()):
        forms.add(f"\\u{variant.encode('utf-16-be').hex(' ', 2).replace(' ', '\\u')}")
        forms.add(repr(variant.encode())[2:-1])
    if character == "/":
        forms.add("\\/")
    # Each repr or JSON encoding around the text doubles its backslashes.
    return f"(?:{'|'.join(re.escape(form).replace(r'\\', r'\\{1,4}') for form in sorted(forms))})"


def _replace_spans(text: str, spans: Iterable[Span], replacement: str) -> str:
    """Spans that overlap get one `replacement`."""
    parts, position = [], 0
    for start, end in sorted(spans):
        if start >= position:
            parts += [text[position:start], replacement]
        position = max(position, end)
    return "".join(parts) + text[position:]


@dataclass(frozen=True)
class Redaction:
    fields: tuple[str, ...] = ()
    patterns: tuple[re.Pattern[str], ...] = ()

    def __bool__(self) -> bool:
        return bool(self.fields or self.patterns)

    @cached_property
    def _field_name_pattern(self) -> re.Pattern[str]:
        names = "|".join("".join(map(_build_character_pattern, name)) for name in self.fields)
        initials = re.escape("".join(name[0] for name in self.fields))  # one class test rejects most positions
        return re.compile(rf"""(?=[\\{initials}])(?<!\w)(?:{names})\\*["']?\s*[:=]\s*""", re.IGNORECASE)

    def is_redacted_field(self, name: str) -> bool:
        """Whether the entire value of a header or field called `name` is masked."""
        return name.lower() in map(str.lower, self.fields)

    def mask(self, text: str) -> str:
        """Masks `name: value` and `name=value` as JSON and Python print them, then the patterns."""
        if self.fields:
            text = self._mask_fields(text)
            if (decoded := decode_delimiters(text)) != text and (masked := self._mask_fields(decoded)) != decoded:
                text = masked
        for pattern in self.patterns:
            text = pattern.sub(MASK, replace_escaped_matches(pattern, MASK, text))
        return text

    def _mask_fields(self, text: str) -> str:
        return _replace_spans(text, self._find_field_spans(text), f'"{MASK}"')

    def bind_records(self, *records: RedactableRecord) -> Redaction:
        """A Redaction for error text, which also masks the values that `records` have in the redacted fields."""
        if not self.fields:
            return self
        values: set[str] = set()
        for record in records:
            # A handler can assign to `record.value`, so the value that it was given is read too.
            values.update(self._find_values((record.key, record.value, record.original_value), record.headers))
            values.update(find_field_values(getattr(record, "data", None), self.is_redacted_field))
        return self._bind_values(values)

    def bind_envelope(self, envelope: Envelope) -> Redaction:
        """Like `bind_records`. An Avro or Protobuf value is read only if the caller has converted it to JSON."""
        if not self.fields:
            return self
        return self._bind_values(self._find_values((envelope.key, envelope.value), envelope.get_header_pairs()))

    def _find_field_spans(self, text: str) -> Iterator[Span]:
        """The span of the value after each field name."""
        position = 0
        while name := self._field_name_pattern.search(text, position):
            position = _find_value_end(text, name.end())
            yield name.end(), position

    def _find_values(self, payloads: Iterable[object], headers: Sequence[tuple[str, bytes | None]]) -> Iterator[str]:
        yield from find_field_values([{name: value} for name, value in headers], self.is_redacted_field)
        for payload in {part for part in (*payloads, *(value for _, value in headers)) if isinstance(part, bytes)}:
            text = payload.decode(errors="backslashreplace")
            for start, end in self._find_field_spans(text):
                yield from parse_literals(text[start:end])

    def _bind_values(self, values: Iterable[str]) -> Redaction:
        stripped = set(map(str.strip, values)) - {""}
        return (
            _RecordRedaction(self.fields, self.patterns, base=self, matcher=ValueMatcher(stripped))
            if stripped
            else self
        )


@dataclass(frozen=True, kw_only=True)
class _RecordRedaction(Redaction):
    base: Redaction  # has the compiled field names
    matcher: ValueMatcher = field(repr=False)

    def mask(self, text: str) -> str:
        if spans := list(self.matcher.find_spans(text)):
            # An odd index among these bounds is inside a frame.
            frame_bounds = [bound for frame in _STACK_FRAME.finditer(text) for bound in frame.span()]
            spans = [
                (start, end)
                for start, end in spans
                if not (index := bisect(frame_bounds, start)) % 2 or end > frame_bounds[index]
            ]
            # All spans come from the original text: a mask inside a field name or a pattern's match would hide it.
            spans += self.base._find_field_spans(text)
            spans += (match.span() for pattern in (_MASK_PATTERN, *self.patterns) for match in pattern.finditer(text))
            text = _replace_spans(text, spans, MASK)
        return self.base.mask(text)
