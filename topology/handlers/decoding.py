"""The middleware for the `decode` setting: it sets `record.data` from the bytes of the value."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from typing import Any, get_origin, is_typeddict

import faust
import msgspec
from faust.serializers import codecs

from topology.config.app_config import Config
from topology.config.loader import import_reference
from topology.errors import Undecodable, UserError
from topology.handlers.deferred_results import is_deferred, resolve_result
from topology.handlers.invokers import Handler, resolve_from_thread
from topology.handlers.middleware import HandlerKind
from topology.kafka.registry import Registry, RegistryUnavailable
from topology.record import Record
from topology.utils.text import format_suggestion


@dataclass(frozen=True)
class Decoder:
    read: Callable[[bytes], Any]
    is_blocking: Callable[[bytes], bool] | None = None  # whether reading this value goes over the network
    transient_errors: tuple[type[Exception], ...] = ()  # errors that say nothing about the bytes, and so are retried
    may_defer: bool = False  # `read` is the app's code, so what it returns may have to be awaited

    def wrap_handler(self, handler: Handler, kind: HandlerKind) -> Handler:
        """Returns a handler that decodes first."""
        return (self._wrap_async if kind.is_async else self._wrap_plain)(handler, kind.is_batch)

    def _wrap_plain(self, handler: Handler, is_batch: bool) -> Handler:
        decode = self._decode_on_thread if self.may_defer else self._decode

        def handle_record(record: Record) -> Any:
            decode(record)
            return handler(record)

        def handle_batch(records: list[Record]) -> Any:
            return handler(decoded) if (decoded := _decode_each(records, decode)) else None

        return handle_batch if is_batch else handle_record

    def _wrap_async(self, handler: Handler, is_batch: bool) -> Handler:
        decode, is_blocking, may_defer = self._decode, self.is_blocking, self.may_defer

        async def handle_record(record: Record) -> Any:
            if is_blocking and record.value and is_blocking(record.value):
                await asyncio.to_thread(decode, record)
            else:
                decode(record)
                if may_defer and is_deferred(record.data.__class__):
                    await self._resolve_data(record)
            return await handler(record)

        async def handle_batch(records: list[Record]) -> Any:
            if is_blocking and any(record.value and is_blocking(record.value) for record in records):
                decoded = await asyncio.to_thread(_decode_each, records, decode)
            elif may_defer:
                decoded = await self._decode_each_async(records)
            else:
                decoded = _decode_each(records, decode)
            return await handler(decoded) if decoded else None

        return handle_batch if is_batch else handle_record

    def _decode(self, record: Record) -> None:
        try:
            record.data = None if record.value is None else self.read(record.value)
        except self.transient_errors:
            raise
        except Exception as error:
            raise _create_undecodable(error) from error

    async def _resolve_data(self, record: Record) -> None:
        try:
            record.data = await resolve_result(record.data)
        except Exception as error:
            raise _create_undecodable(error) from error

    def _decode_on_thread(self, record: Record) -> None:
        self._decode(record)
        if is_deferred(record.data.__class__):
            resolve_from_thread(self._resolve_data(record))

    async def _decode_each_async(self, records: list[Record]) -> list[Record]:
        decoded = []
        for record in records:
            try:
                self._decode(record)
                if is_deferred(record.data.__class__):
                    await self._resolve_data(record)
                decoded.append(record)
            except Exception as error:
                record.fail(error)
        return decoded


def _create_undecodable(error: Exception) -> Undecodable:
    return Undecodable(f"the value does not decode: {type(error).__name__}: {error}")


def _decode_each(records: list[Record], decode: Callable[[Record], None]) -> list[Record]:
    """Returns the records that decode, and fails the others."""
    decoded = []
    for record in records:
        try:
            decode(record)
            decoded.append(record)
        except Exception as error:
            record.fail(error)
    return decoded


def create_decoder(config: Config, topic: str) -> Decoder | None:
    if (reference := config.get_topic_settings(topic).decode) is None:
        return None
    setting = f"topics.{topic}.decode"
    if reference == "registry":
        registry = Registry(config)
        return Decoder(registry.read, registry.needs_schema_fetch, (RegistryUnavailable,))
    if isinstance(reference, str) and ":" not in reference and "." not in reference:
        try:
            return Decoder(codecs.get_codec(reference).loads)
        except KeyError:
            known_names = [*codecs.codecs, "registry"]
            raise UserError(
                f"{setting} is {reference!r}, which is no Faust codec. {format_suggestion(reference, known_names)}"
            ) from None
    target = import_reference(reference, config.directory, setting)
    if read := _find_reader(target):
        return Decoder(read, may_defer=isinstance(target, faust.Codec))
    if not callable(target):
        raise UserError(
            f"{setting} must be a Faust codec or model, a msgspec or pydantic type, or a function of bytes."
        )
    return Decoder(target, may_defer=True)


def _find_reader(target: Any) -> Callable[[bytes], Any] | None:
    """For a codec or a type that a known library reads."""
    if isinstance(target, faust.Codec):
        return target.loads
    if isinstance(target, type) and issubclass(target, faust.Record):
        serializer = target._options.serializer or "json"
        return lambda value: target.loads(value, serializer=serializer)
    if validate := getattr(target, "model_validate_json", None) or getattr(target, "validate_json", None):  # pydantic
        return validate  # type: ignore[no-any-return]
    is_struct = isinstance(target, type) and issubclass(target, msgspec.Struct)
    if is_struct or is_dataclass(target) or is_typeddict(target) or get_origin(target) or target in (dict, list):
        return msgspec.json.Decoder(target).decode
    return None
