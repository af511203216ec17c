"""The middleware that creates an OpenTelemetry span for each attempt. It is imported only with `tracing = true`."""

import logging
from typing import Any

from opentelemetry import context, propagate, trace

from topology.config.app_config import Config
from topology.formats.envelope import Error
from topology.formats.error_info import describe_error
from topology.handlers.deferred_results import is_deferred, resolve_result
from topology.handlers.invocation import get_current_invocation
from topology.handlers.invokers import Handler
from topology.handlers.middleware import HandlerKind
from topology.record import Record, Send, get_attempt_state

log = logging.getLogger("topology.worker")

_tracer = trace.get_tracer("faust-dlq")


class TracingMiddleware:
    def __init__(self, config: Config) -> None:
        self._config = config

    def wrap_handler(self, handler: Handler, kind: HandlerKind) -> Handler:
        """One wrapper serves async and plain handlers: a deferred result is awaited inside the span."""
        if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
            log.warning(
                "tracing is on, but no span of %s is exported until a TracerProvider is set. "
                "Call opentelemetry.trace.set_tracer_provider in the handler's module.",
                kind.topic,
            )

        def call_in_span(item: Any) -> Any:
            spans = _CallSpans(self._config, kind.topic, item)
            token = context.attach(spans.handler_context)
            try:
                result = handler(item)
            except BaseException as error:
                spans.end_spans(error)
                raise
            finally:
                context.detach(token)
            return spans.await_result(result) if is_deferred(result.__class__) else spans.end_spans(None)

        return call_in_span


class _CallSpans:
    """The spans of one handler call. Each record's is a child of its `traceparent` header, if it has one.

    A batch has no single parent, so the handler runs in a span of its own, to which each record's span links.
    """

    def __init__(self, config: Config, topic: str, item: Record | list[Record]) -> None:
        self._config, self._span_name = config, f"process {topic}"
        self._common_attributes: dict[str, Any] = {
            "messaging.system": "kafka",
            "messaging.operation.name": "process",
            "messaging.operation.type": "process",
            "messaging.destination.name": topic,
            "messaging.consumer.group.name": config.group_id,
        }
        self._batch_span: trace.Span | None = None
        if isinstance(item, list):
            attributes = {**self._common_attributes, "messaging.batch.message_count": len(item)}
            self._batch_span = _tracer.start_span(
                self._span_name, context.Context(), trace.SpanKind.CONSUMER, attributes
            )
            self.handler_context = trace.set_span_in_context(self._batch_span, context.Context())
        records = item if isinstance(item, list) else [item]
        self._record_contexts = {record: self._start_record_span(record) for record in records}
        if isinstance(item, Record):
            self.handler_context = self._record_contexts[item]

    def _start_record_span(self, record: Record) -> context.Context:
        carrier = {name: value.decode(errors="replace") for name, value in record.headers if value}
        parent = propagate.extract(carrier, context.Context())
        attributes = {
            **self._common_attributes,
            "messaging.message.id": record.id,
            "messaging.destination.partition.id": str(record.partition),
            "messaging.kafka.offset": record.offset,
            "dlq.attempt": record.attempt,
            "dlq.redrives": record.redrives,
        }
        links = [trace.Link(self._batch_span.get_span_context())] if self._batch_span else []
        span = _tracer.start_span(self._span_name, parent, trace.SpanKind.CONSUMER, attributes, links)
        return trace.set_span_in_context(span, parent)

    async def await_result(self, result: Any) -> None:
        token = context.attach(self.handler_context)
        try:
            await resolve_result(result)
        except BaseException as error:
            self.end_spans(error)
            raise
        finally:
            context.detach(token)
        self.end_spans(None)

    def end_spans(self, raised: BaseException | None) -> None:
        invocation = get_current_invocation()
        raised = invocation.batch_error if raised is None else invocation.translate_error(raised)
        call_error = None if raised is None else self._describe_error(raised, *self._record_contexts)
        for record, record_context in self._record_contexts.items():
            error, state = call_error, get_attempt_state(record)
            if error is None and state and state.error is not None:
                error = self._describe_error(state.error, record)
            if error is None and state and state.sends:
                _propagate_context(record, state.sends, record_context)
            self._end_span(trace.get_current_span(record_context), error)
        if self._batch_span:
            self._end_span(self._batch_span, call_error)

    def _describe_error(self, error: BaseException, *records: Record) -> Error:
        return describe_error(error, self._config.redact.bind_records(*records))

    def _end_span(self, span: trace.Span, error: Error | None) -> None:
        """It does not use `record_exception`, which would export the error's text unredacted."""
        if error is not None:
            span.set_attributes({"error.type": error.type, "dlq.fingerprint": error.fingerprint})
            span.set_status(trace.StatusCode.ERROR, error.type)
            attributes = {"exception.type": error.type}
            if not self._config.keyring.active_key_id:  # the text may quote a payload that must stay encrypted
                attributes |= {"exception.message": error.message, "exception.stacktrace": error.trace}
            span.add_event("exception", attributes)
        span.end()


def _propagate_context(record: Record, sends: list[Send], record_context: context.Context) -> None:
    """Makes each output a child of the attempt, unless the handler gave it a parent other than the record's."""
    carrier: dict[str, str] = {}
    propagate.inject(carrier, record_context)
    for send in sends:
        if all(header in record.headers for header in send.headers if header[0] in carrier):
            other_headers = [header for header in send.headers if header[0] not in carrier]
            send.headers[:] = [*other_headers, *((name, value.encode()) for name, value in carrier.items())]
