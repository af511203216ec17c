"""Message fragments shared by errors, alerts, the CLI and the console."""

import re
from collections.abc import Iterable

# Below these lengths, one edit often gives a different word: `not` and `note`, `date` and `rate`.
_MIN_LENGTH_FOR_TRANSPOSITION, _MIN_LENGTH_FOR_INSERTION, _MIN_LENGTH_FOR_SUBSTITUTION = 3, 4, 6


def format_count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def format_suggestion(name: str, choices: Iterable[str]) -> str:
    """Return a hint for the unknown `name`: the choice that it misspells, or else all `choices`."""
    sorted_choices = sorted(choices)
    if correction := correct_spelling(name, sorted_choices):
        return f"Did you mean {correction!r}?"
    return f"Known: {', '.join(sorted_choices) or 'none'}."


def correct_spelling(name: str, choices: Iterable[str]) -> str | None:
    """The one choice that differs from `name` only in case and separators, or by one typo in one word.

    Similarity is not enough: `not_before` resembles `before`, and `min_dead` is two edits from `max_dead`.
    """
    words, candidates = _split_words(name), {choice: _split_words(choice) for choice in choices}
    matches = [choice for choice, expected in candidates.items() if "".join(words) == "".join(expected)]
    matches = matches or [choice for choice, expected in candidates.items() if _has_one_typo(words, expected)]
    return matches[0] if len(matches) == 1 else None


def _split_words(name: str) -> list[str]:
    return re.findall(r"[^-_.\s]+", name.lower())


def _has_one_typo(words: list[str], expected_words: list[str]) -> bool:
    if len(words) != len(expected_words):
        return False
    differences = [pair for pair in zip(words, expected_words, strict=True) if pair[0] != pair[1]]
    return len(differences) == 1 and _is_typo(*differences[0])


def _is_typo(word: str, expected: str) -> bool:
    """Whether the words differ by a plural ending or by one edit. A different digit denotes a different thing."""
    shorter, longer = sorted((word, expected), key=len)
    if len(shorter) < _MIN_LENGTH_FOR_TRANSPOSITION or re.findall(r"\d", word) != re.findall(r"\d", expected):
        return False
    if longer in (f"{shorter}s", f"{shorter.removesuffix('y')}ies"):
        return True
    index = next((index for index, character in enumerate(shorter) if character != longer[index]), len(shorter))
    suffix, other_suffix = shorter[index:], longer[index:]
    return (
        suffix == other_suffix[:2][::-1] + other_suffix[2:]
        or (len(shorter) >= _MIN_LENGTH_FOR_INSERTION and suffix == other_suffix[1:])
        or (len(shorter) >= _MIN_LENGTH_FOR_SUBSTITUTION and suffix[1:] == other_suffix[1:])
    )
