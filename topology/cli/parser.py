"""An argument parser that rejects repeated options and suggests only spelling corrections."""

from argparse import Action, ArgumentError, ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from topology.utils.text import correct_spelling


class Subcommand(NamedTuple):
    """The implementation of one `dlq` command. `run` returns the exit code."""

    add_options: Callable[[ArgumentParser], None]
    run: Callable[[Namespace], int]


class _StoreOnce(Action):
    """Rejects a repeated option, where argparse's `store` would silently keep the last value."""

    def __init__(self, seen_destinations: set[str], **options: Any) -> None:
        super().__init__(**options)
        self._seen_destinations = seen_destinations

    def __call__(self, _: ArgumentParser, namespace: Namespace, value: Any, option_string: str | None = None) -> None:
        if option_string:
            if self.dest in self._seen_destinations:
                raise ArgumentError(self, "it is given more than once, and takes one value.")
            self._seen_destinations.add(self.dest)
        setattr(namespace, self.dest, value)


class _AppendDistinct(Action):
    """An option whose type returns (name, value) pairs builds a mapping, so each name may occur once."""

    def __call__(self, _: ArgumentParser, namespace: Namespace, value: Any, option_string: str | None = None) -> None:
        previous_values = getattr(namespace, self.dest) or []
        if isinstance(value, tuple) and value[0] in dict(previous_values):
            raise ArgumentError(self, f"{value[0]!r} is given more than once, and takes one value.")
        setattr(namespace, self.dest, [*previous_values, value])


class StrictParser(ArgumentParser):
    """A parser and its subparsers share `seen_destinations`, to reject an option given to both. Single use."""

    def __init__(self, prog: str, *, seen_destinations: set[str], **kwargs: Any) -> None:
        # No abbreviations: a script's `--re` would change its meaning with the next option that is added.
        super().__init__(prog, allow_abbrev=False, **kwargs)
        for action_name in (None, "store"):
            self.register("action", action_name, partial(_StoreOnce, seen_destinations))
        self.register("action", "append", _AppendDistinct)

    def _check_value(self, action: Action, value: Any) -> None:
        """Replaces `suggest_on_error`, which suggests `pause` for `unpause`."""
        if action.choices is not None and value not in action.choices:
            choices = list(map(str, action.choices))
            correction = correct_spelling(str(value), choices)
            hint = f", maybe you meant {correction!r}?" if correction else ""
            raise ArgumentError(action, f"invalid choice: {value!r}{hint} (choose from {', '.join(choices)})")
