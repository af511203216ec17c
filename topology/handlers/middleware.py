"""The interface of code that wraps a handler, such as decoding and tracing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from topology.handlers.invokers import Handler


@dataclass(frozen=True)
class HandlerKind:
    topic: str
    is_async: bool  # otherwise it runs on a thread
    is_batch: bool  # it takes a list of records


class Middleware(Protocol):
    def wrap_handler(self, handler: Handler, kind: HandlerKind) -> Handler:
        """Returns a handler of the same kind. It is called once, at start-up."""


def apply_middleware(handler: Handler, kind: HandlerKind, chain: Sequence[Middleware]) -> Handler:
    """The first of `chain` becomes the outermost wrapper."""
    for middleware in reversed(chain):
        handler = middleware.wrap_handler(handler, kind)
    return handler
