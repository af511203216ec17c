"""Inputs that `generate.py` runs with the released code and the tests run with the current code. Public API only."""

import functools
import struct

from tests.formats import failing_handlers as handlers
from topology.testing import Harness

# Handler and topic settings, by case name.
HARNESS_CASES = {
    "builtin": (handlers.raise_builtin, {}),
    "builtin_async": (handlers.raise_builtin_async, {}),
    "builtin_batch": (handlers.raise_builtin, {"batch": 10}),
    "builtin_batch_async": (handlers.raise_builtin_async, {"batch": 10}),
    "builtin_concurrent": (handlers.raise_builtin_async, {"concurrency": 4}),
    "builtin_after_decode": (handlers.raise_builtin, {"decode": bytes.upper}),
    "builtin_after_decode_async": (handlers.raise_builtin_async, {"decode": bytes.upper}),
    "custom": (handlers.raise_custom, {}),
    "connection_error_without_errno": (handlers.raise_connection_error, {}),
    "explicit_cause": (handlers.raise_from_cause, {}),
    "implicit_context": (handlers.raise_in_except_block, {}),
    "suppressed_context": (handlers.raise_from_none, {}),
    "long_chain": (handlers.raise_long_chain, {}),
    "group": (handlers.raise_group, {}),
    "task_group": (handlers.raise_in_task_group, {}),
    "recursion": (handlers.raise_recursively, {}),
    "system_exit": (handlers.raise_system_exit, {}),
    "wrapper": (handlers.add_wrapper(handlers.raise_builtin), {}),
    "wrapper_around_async": (handlers.add_wrapper(handlers.raise_builtin_async), {}),
    "partial": (functools.partial(handlers.raise_recursively, depth=0), {}),
    "callable_object": (handlers.CallableHandler(), {}),
    "invalid_send": (handlers.send_invalid_value, {}),
    "record_fail_with_caught_error": (handlers.fail_with_caught_error, {"batch": 10}),
    "fatal": (handlers.raise_fatal, {}),
    "retry_after": (handlers.raise_retry_after, {}),
    "timeout": (handlers.exceed_timeout, {"timeout": "100ms"}),
    "timeout_async": (handlers.exceed_timeout_async, {"timeout": "100ms"}),
    "stale": (handlers.accept_record, {"max_age": "1s"}),
    "decode_json": (handlers.accept_record, {"decode": "json"}),
    "decode_dataclass": (handlers.accept_record, {"decode": handlers.Order}),
    "decode_function": (handlers.accept_record, {"decode": handlers.decode_amount}),
    "decode_function_async": (handlers.accept_record_async, {"decode": handlers.decode_amount}),
    "decode_function_batch": (handlers.accept_record, {"decode": handlers.decode_amount, "batch": 10}),
    "decode_function_batch_async": (handlers.accept_record_async, {"decode": handlers.decode_amount, "batch": 10}),
}


def run_harness_case(name):
    """Returns the error of the dead letter that the case `name` of HARNESS_CASES produces."""
    handler, settings = HARNESS_CASES[name]
    with Harness(handler, retry=[], **settings) as harness:
        harness.send(b"not a number", timestamp=harness.now - 60_000)
        (dead_letter,) = harness.dead_letters
        return dead_letter.error


def run_lifecycle(harness):
    """Makes a task write every kind of changelog row, except an import marker, and every kind of header."""
    erased_id, archived_id, replayed_id = (harness.send(b"fatal", key=key) for key in (b"a", b"b", b"c"))
    harness.send(b"retry", key=b"d")
    harness.send(b"held", key=b"d")
    harness.command("erase", id="erase-1", ids=[erased_id], why="deletion request")
    harness.command("archive", id="archive-1", ids=[archived_id], why="obsolete")
    harness.command("repair", id="repair-1", repairs=[{"id": replayed_id, "value": "retry"}])
    harness.command("redrive", id="redrive-1", ids=[replayed_id], rate=0, target="source")


def create_lifecycle_harness():
    return Harness(handlers.fail_if_requested, "orders", retry=["30s"], order="key")


_JAVA_TRACE = """java.lang.IllegalStateException: order 17 has no customer
\tat java.base/java.util.Optional.orElseThrow(Optional.java:403)
\tat shop.Customers.lambda$find$3(Customers.java:41)
\tat shop.Orders$$SpringCGLIB$$0.handle(<generated>)
\tat jdk.proxy2/jdk.proxy2.$Proxy87.handle(Unknown Source)
\tat app//shop.Listener.onMessage(Listener.java:20)
\tat shop.Container.invoke(Container.java:77)
\tat shop.Container.poll(Container.java:60)
\tat shop.Container.run(Container.java:31)
"""
_SPRING_WRAPPER = "org.springframework.kafka.listener.ListenerExecutionFailedException"
_SPRING_TRACE = f"""{_SPRING_WRAPPER}: Listener failed
\tat org.springframework.kafka.listener.KafkaMessageListenerContainer.decorate(Container.java:2994)
Caused by: {_JAVA_TRACE}\t... 12 more
"""
_PYTHON_TRACE = """Traceback (most recent call last):
  File "/app/consumer.py", line 30, in handle
    charge(order)
  File "/app/billing.py", line 12, in charge
    return PRICES[order.product]
KeyError: 'book'
"""
_JAVASCRIPT_TRACE = "TypeError: order 17\n    at charge (/app/billing.js:12:9)\n    at async /app/consumer.js:30:2"


def _create_headers(prefix, values):
    return [(prefix + name, value.encode()) for name, value in values.items()]


def _create_spring_headers(error_fields):
    return [
        ("kafka_dlt-original-topic", b"orders"),
        ("kafka_dlt-original-partition", struct.pack(">i", 0)),
        ("kafka_dlt-original-offset", struct.pack(">q", 300)),
        *_create_headers("kafka_dlt-exception-", error_fields),
    ]


_POSITION = {"topic": "orders", "partition": "0", "offset": "300"}
_JAVA_TYPE = "java.lang.IllegalStateException"
_HEADER_MAPPING = {"type": "x-type", "message": "x-message", "trace": "x-trace"}

# Another system's dead-letter headers and the `--header` mapping, by case name.
IMPORT_CASES = {
    "spring": (_create_spring_headers({"fqcn": _JAVA_TYPE, "message": "no customer", "stacktrace": _JAVA_TRACE}), {}),
    "spring_with_cause": (
        _create_spring_headers(
            {"fqcn": _SPRING_WRAPPER, "cause-fqcn": _JAVA_TYPE, "message": "failed", "stacktrace": _SPRING_TRACE}
        ),
        {},
    ),
    "connect": (
        _create_headers(
            "__connect.errors.", {**_POSITION, "exception.class.name": _JAVA_TYPE, "exception.stacktrace": _JAVA_TRACE}
        ),
        {},
    ),
    "streams_without_trace": (
        _create_headers("__streams.errors.", {**_POSITION, "exception": _JAVA_TYPE, "message": "order 17 is late"}),
        {},
    ),
    "java_trace_only": (_create_headers("x-", {"trace": _JAVA_TRACE}), _HEADER_MAPPING),
    "python": (
        _create_headers("x-", {"type": "KeyError", "message": "'book'", "trace": _PYTHON_TRACE}),
        _HEADER_MAPPING,
    ),
    "javascript_trace_only": (_create_headers("x-", {"trace": _JAVASCRIPT_TRACE}), _HEADER_MAPPING),
    "message_only": ([("error", b"ValueError: order 17 of user@example.com costs 1.50")], {}),
}
