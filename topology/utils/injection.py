"""Named points in the commit and restore paths at which fault tests run a callback. Production registers none."""

from collections.abc import Callable

_callbacks: dict[str, Callable[[], None]] = {}


def register_injection(name: str, callback: Callable[[], None]) -> None:
    """Run `callback` each time the point `name` is reached, on the thread that reaches it. Replaces an earlier one."""
    _callbacks[name] = callback


def reach_injection_point(name: str) -> None:
    """Run the callback that is registered for `name`, if any. Its exception propagates to the caller."""
    if callback := _callbacks.get(name):
        callback()
