"""A topic's settings with their code imported: the handler, its decoder and its policy."""

import inspect
from annotationlib import Format
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from topology.config.app_config import Config
from topology.config.loader import import_reference
from topology.config.topic_settings import TopicSettings
from topology.errors import UserError
from topology.handlers.decoding import create_decoder
from topology.handlers.invokers import Handler, detect_unawaited_coroutines
from topology.handlers.middleware import HandlerKind, Middleware, apply_middleware
from topology.policy.retry_policy import RetryPolicy

_MAX_WRAPPER_DEPTH = 100  # a proxy object may answer `__wrapped__` without end


@dataclass(frozen=True)
class Binding:
    topic: str
    settings: TopicSettings
    policy: RetryPolicy
    handler: Handler | None  # None for a topic that is only managed
    is_async: bool


def create_binding(config: Config, topic: str, middleware: Sequence[Middleware] = ()) -> Binding:
    """`middleware` wraps the decoder and the handler, outermost first. Raises UserError."""
    settings = config.get_topic_settings(topic)

    def import_exception(reference: Any, setting: str) -> type[BaseException]:
        error_type = import_reference(reference, config.directory, f"topics.{topic}.{setting}")
        if not (isinstance(error_type, type) and issubclass(error_type, BaseException)):
            raise UserError(f"topics.{topic}.{setting} names {reference!r}, which is not an exception class.")
        return error_type

    policy = RetryPolicy(
        retry_delays_ms=settings.retry,
        quick_delays_ms=settings.quick,
        rules=tuple((import_exception(error_type, "rules"), delays) for error_type, delays in settings.rules.items()),
        fatal_types=tuple(import_exception(error_type, "fatal") for error_type in settings.fatal),
        max_age_ms=settings.max_age,
    )
    if settings.handler is None:
        return Binding(topic, settings, policy, None, True)
    handler = _import_handler(settings, config, f"topics.{topic}.handler")
    kind, chain = HandlerKind(topic, _is_async(handler), settings.batch is not None), [*middleware]
    if decoder := create_decoder(config, topic):
        _refuse_generator(decoder.read, f"topics.{topic}.decode", "Return the value instead")
        chain.append(decoder)
    detect_unawaited_coroutines()
    return Binding(topic, settings, policy, apply_middleware(handler, kind, chain), kind.is_async)


def _import_handler(settings: TopicSettings, config: Config, setting: str) -> Handler:
    handler: Handler = import_reference(settings.handler, config.directory, setting)
    if not callable(handler) or inspect.isclass(handler):
        raise UserError(f"{setting} is {settings.handler!r}, which is not a function. Write it as module:function.")
    _refuse_generator(handler, setting, "Use record.send for output")
    try:
        # A decorator may supply arguments, and annotations may name what only a type checker imports.
        inspect.signature(handler, follow_wrapped=False, annotation_format=Format.STRING).bind(None)
    except TypeError:
        raise UserError(f"{setting} must take one argument: the record, or with `batch` a list of them.") from None
    except ValueError:  # a built-in without a signature
        pass
    return handler


def iterate_wrapped(function: Any) -> Iterator[Any]:
    """Yields `function` and each callable that it is seen to wrap, outermost first."""
    for _ in range(_MAX_WRAPPER_DEPTH):
        yield function
        function = function.func if isinstance(function, partial) else getattr(function, "__wrapped__", None)
        if function is None:
            return


def _is_async(handler: Handler) -> bool:
    """A plain wrapper of an async function is not: it may block, or run an event loop of its own."""
    while isinstance(handler, partial):
        handler = handler.func
    return inspect.iscoroutinefunction(handler) or inspect.iscoroutinefunction(type(handler).__call__)


def _refuse_generator(function: Any, setting: str, remedy: str) -> None:
    for layer in iterate_wrapped(function):
        for code in (layer, type(layer).__call__):
            if inspect.isgeneratorfunction(code) or inspect.isasyncgenfunction(code):
                hint = "" if layer is function else " If its decorator iterates it, remove functools.wraps there."
                raise UserError(f"{setting} has a `yield`, so calling it would not run it. {remedy}.{hint}")
