from dataclasses import dataclass

from confluent_kafka import Message

from topology.config.app_config import parse_config
from topology.handlers.binding import create_binding
from topology.handlers.middleware import HandlerKind, apply_middleware
from topology.record import SourcePartition, create_source_record

KIND = HandlerKind("orders", is_async=False, is_batch=False)


@dataclass
class RecordingMiddleware:
    name: str
    events: list
    kind: HandlerKind | None = None

    def wrap_handler(self, handler, kind):
        self.kind = kind

        def handle_record(record):
            self.events.append(f"enter {self.name}")
            handler(record)
            self.events.append(f"exit {self.name}")

        return handle_record


def test_first_middleware_is_the_outermost():
    events = []
    chain = [RecordingMiddleware("first", events), RecordingMiddleware("second", events)]
    apply_middleware(events.append, KIND, chain)("handler")
    assert events == ["enter first", "enter second", "handler", "exit second", "exit first"]


def test_empty_chain_adds_no_wrapper():
    assert apply_middleware(print, KIND, []) is print


def test_binding_decodes_inside_its_middleware():
    events = []

    def decode_value(value):
        events.append("decode")
        return value.decode()

    settings = {"handler": lambda record: events.append(record.data), "decode": decode_value}
    middleware = RecordingMiddleware("outer", events)
    binding = create_binding(parse_config({"app": "test"}, {"orders": settings}), "orders", [middleware])

    binding.handler(create_source_record(Message(value=b"data"), None, SourcePartition("orders", 0, "00000000")))

    assert events == ["enter outer", "decode", "data", "exit outer"]
    assert middleware.kind == KIND
