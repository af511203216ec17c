"""Parses the `[redact]` table."""

import re
from dataclasses import dataclass

from topology.config.parsing import define_setting, parse_list, parse_settings, parse_text
from topology.formats.redaction import Redaction


def _parse_pattern(value: object) -> re.Pattern[str]:
    try:
        pattern = re.compile(parse_text(value))
    except re.PatternError as error:
        raise ValueError(f"{value!r} is not a regular expression: {error}.") from None
    if pattern.fullmatch(""):
        raise ValueError(f"{value!r} matches empty text, so it would match everywhere. Use + in place of *.")
    return pattern


def _parse_field_name(value: object) -> str:
    if "," in (name := parse_text(value)):
        raise ValueError(f'{name!r} would be one name. Write a list, such as ["email", "iban"].')
    return name


@dataclass(frozen=True)
class RedactionSettings:
    fields: tuple[str, ...] = define_setting((), parse_list(_parse_field_name))
    patterns: tuple[re.Pattern[str], ...] = define_setting((), parse_list(_parse_pattern))


def parse_redaction(values: object) -> Redaction:
    settings = parse_settings(RedactionSettings, values)
    return Redaction(settings.fields, settings.patterns)
