"""Decodes JSON escape sequences, so that text matches regardless of how its producer escaped it."""

import json
import re
from bisect import bisect_right
from collections.abc import Iterator

_ESCAPE_RUN = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])++')
_NESTED_ESCAPE = re.compile(
    r'\\++(?:(u[dD][89abAB][0-9a-fA-F]{2})\\++(?=u[dD][c-fC-F][0-9a-fA-F]{2}))?(u[0-9a-fA-F]{4}|["/bfnrt])?'
)
_ESCAPED_DELIMITER = re.compile(r"(?<!\\)\\*(\\u00(?:2[0267]|3[aAdD]))")  # space, quotes, &, : and =
_MAX_DEPTH = 3  # such as JSON, in a JSON string, in an error's repr


def decode_escapes(text: str) -> str:
    """Decodes one level of escapes. A backslash that starts no valid escape is kept."""
    return _ESCAPE_RUN.sub(lambda run: json.loads(f'"{run[0]}"'), text)


def iterate_decodings(text: str) -> Iterator[str]:
    """Yields `text`, and then the result of decoding each level of its escapes."""
    yield text
    for _ in range(_MAX_DEPTH):
        if "\\" not in text or text == (text := decode_escapes(text)):
            return
        yield text


def decode_delimiters(text: str) -> str:
    """Decodes escaped delimiters: Gson and .NET also escape the quotes and the = around a field inside a string."""
    if "\\u00" not in text:
        return text
    return _ESCAPED_DELIMITER.sub(lambda escape: decode_escapes(escape[1]).replace('"', '\\"'), text)


def replace_escaped_matches(pattern: re.Pattern[str], replacement: str, text: str) -> str:
    """Replaces each match of `pattern` that exists only after decoding escapes. Other text is unchanged."""
    if "\\" not in text:
        return text
    decoded_ends, shifts = [0], [0]  # from decoded_ends[i] on, text index = decoded index + shifts[i]

    def decode_escape(escape: re.Match[str]) -> str:
        character = decode_escapes("".join(f"\\{code}" for code in escape.groups() if code)) or "\\"
        shifts.append(shifts[-1] + len(escape[0]) - len(character))
        decoded_ends.append(escape.end() - shifts[-1])
        return character

    parts, position = [], 0
    for match in pattern.finditer(_NESTED_ESCAPE.sub(decode_escape, text)):
        start, end = (index + shifts[bisect_right(decoded_ends, index) - 1] for index in match.span())
        plain_match = pattern.match(text, start)
        if not plain_match or plain_match.end() < end:
            parts += [text[position:start], replacement]
            position = end
    return "".join(parts) + text[position:]
