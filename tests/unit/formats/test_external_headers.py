"""Conversion of other systems' dead-letter headers and error text to envelopes."""

import re
import struct
import time
import traceback

import pytest
from confluent_kafka import murmur2
from hypothesis import given
from hypothesis import strategies as st

from topology.formats.codec import Codec
from topology.formats.envelope import Source, parse_id
from topology.formats.error_info import MAX_MESSAGE_BYTES, MAX_TRACE_BYTES
from topology.formats.external_errors import describe_external_error
from topology.formats.external_headers import (
    HEADER_FORMATS,
    DeadLetterConverter,
    ExternalDeadLetter,
    ImportRefusedError,
    OtherTopicError,
)
from topology.formats.headers import ReplayHeader, compute_checksum
from topology.formats.redaction import Redaction

NOW_MS, RECORD_TIMESTAMP_MS = 1_800_000_000_000, 1_700_000_000_000
WRAPPER = "org.springframework.kafka.listener.ListenerExecutionFailedException"
CAUSE_MESSAGE = 'For input string: "x17"'
TRACE = f"""{WRAPPER}: Listener failed
\tat org.springframework.kafka.listener.KafkaMessageListenerContainer.decorate(Container.java:2994)
Caused by: java.lang.NumberFormatException: For input string: "x17"
\tat java.base/java.lang.Integer.parseInt(Integer.java:668)
\tat shop.Prices.lambda$parse$3(Prices.java:41)
\tat shop.Orders$$SpringCGLIB$$0.handle(<generated>)
\t... 12 more
"""


def build_text_headers(prefix, **values):
    return [(prefix + name, None if value is None else str(value).encode()) for name, value in values.items()]


def build_spring_headers(topic="orders", partition=2, offset=300, prefix="kafka_dlt-", trace=TRACE):
    return [
        (f"{prefix}original-topic", topic.encode()),
        (f"{prefix}original-partition", struct.pack(">i", partition)),
        (f"{prefix}original-offset", struct.pack(">q", offset)),
        (f"{prefix}original-timestamp", struct.pack(">q", 1234)),
        ("kafka_dlt-original-consumer-group", b"billing"),
        *build_text_headers(f"{prefix}exception-", fqcn=WRAPPER, message="Listener failed", stacktrace=trace),
        (f"{prefix}exception-cause-fqcn", b"java.lang.NumberFormatException"),
    ]


def convert_record(
    headers, key=b"k", value=b"v", *, offset=7, timestamp=RECORD_TIMESTAMP_MS, header_mapping=None, plain=False
):
    translator = DeadLetterConverter("app", "orders", 4, murmur2, Redaction(), header_mapping or {}, plain)
    return translator.build_envelope(ExternalDeadLetter("old tag", 5, offset, timestamp, key, value, headers), NOW_MS)


@pytest.mark.parametrize("prefix", ["kafka_dlt-", "kafka_"])
def test_spring_record_has_source_and_cause_and_only_spring_headers_are_stripped(prefix):
    user_headers = [("a", b"1"), ("b", None), ("a", b"\xff"), ("error", b"user value"), ("__TypeId__", b"shop.Order")]
    envelope = convert_record(
        [*user_headers, *build_spring_headers(prefix=prefix), ("springDeserializerExceptionValue", b"\xac\xed")]
    )
    assert envelope.source == Source("orders", 2, 300, 1234)
    assert parse_id(envelope.id) == ("orders", 2, 300)
    assert envelope.get_header_pairs() == user_headers
    assert (envelope.worker, envelope.attempts, envelope.last_failed_at) == ("spring:billing", 1, RECORD_TIMESTAMP_MS)
    assert (envelope.error.type, envelope.error.where) == (
        "java.lang.NumberFormatException",
        "shop.Prices.lambda$parse$",
    )
    assert envelope.error.cause == 'java.lang.NumberFormatException: For input string: "x17"'


@pytest.mark.parametrize("attempts", [b"\x04", b"\0\0\0\x04"])
def test_spring_retry_topics_keep_the_first_provenance_and_the_last_error(attempts):
    first, later = (
        build_spring_headers(prefix="kafka_", trace="old"),
        build_spring_headers("orders-retry-0", 0, 1, prefix="kafka_"),
    )
    envelope = convert_record([*first, ("retry_topic-attempts", b"\x02"), *later, ("retry_topic-attempts", attempts)])
    assert (envelope.source, envelope.attempts) == (Source("orders", 2, 300, 1234), 3)
    assert (envelope.error.trace, envelope.headers) == (TRACE, [])


def test_spring_variable_length_timestamp_and_key_exception_are_read():
    headers = [
        *build_spring_headers(prefix="kafka_")[:3],
        ("retry_topic-original-timestamp", RECORD_TIMESTAMP_MS.to_bytes(6)),
    ]
    envelope = convert_record([*headers, ("kafka_key-exception-fqcn", b"BadKey")])
    assert (envelope.source.timestamp, envelope.error.type, envelope.headers) == (RECORD_TIMESTAMP_MS, "BadKey", [])


def test_connect_record_timestamp_is_the_source_timestamp():
    error = {"exception.class.name": "DataException", "exception.message": "bad", "stage": "VALUE_CONVERTER"}
    envelope = convert_record(build_text_headers("__connect.errors.", topic="orders", partition=1, offset=12, **error))
    assert (envelope.source, envelope.last_failed_at) == (Source("orders", 1, 12, RECORD_TIMESTAMP_MS), NOW_MS)
    assert (envelope.error.type, envelope.error.message, envelope.headers) == ("DataException", "bad", [])


def test_streams_topic_and_message_are_optional_and_punctuator_failure_is_refused():
    envelope = convert_record(
        build_text_headers("__streams.errors.", topic=None, partition=3, offset=9, exception="Oops", message=None)
    )
    assert (envelope.source, envelope.error.type, envelope.error.message) == (
        Source("orders", 3, 9, RECORD_TIMESTAMP_MS),
        "Oops",
        "",
    )
    with pytest.raises(ImportRefusedError, match="negative"):
        convert_record(build_text_headers("__streams.errors.", topic=None, partition=-1, offset=-1))


def test_share_group_record_without_key_and_value_is_marked_omitted():
    headers = build_text_headers(
        "__dlq.errors.", topic="orders", partition=0, offset=4, group="g", **{"delivery.count": 5}
    )
    without_payload = convert_record(headers, None, None)
    assert (without_payload.omitted, without_payload.attempts, without_payload.worker) == (True, 5, "share:g")
    assert not convert_record(headers, b"k", None).omitted


def test_arroyo_partition_is_computed_from_the_key_if_its_header_repeats_the_offset():
    assert convert_record(build_text_headers("original_", partition=3, offset=900)).source == Source(
        "orders", 3, 900, -1
    )
    assert convert_record(build_text_headers("original_", partition=900, offset=900)).source == Source(
        "orders", murmur2(b"k", 4), 900, -1
    )


def test_custom_headers_are_read_by_default_or_mapped_names():
    envelope = convert_record(build_text_headers("", error="TypeError: no id", retry=3, trace="t"), key=None)
    assert (envelope.source, envelope.attempts) == (Source("orders", 1, 7, -1), 3)
    assert (envelope.error.type, envelope.error.message) == ("TypeError", "no id")
    assert envelope.get_header_pairs() == [("trace", b"t")]
    header_mapping = {"partition": "x-p", "offset": "x-o", "message": "x-e"}
    envelope = convert_record(
        [*build_text_headers("x-", p=1, o=5, e="first"), *build_text_headers("x-", e="last")],
        header_mapping=header_mapping,
    )
    assert (envelope.source, envelope.error.message, envelope.headers) == (Source("orders", 1, 5, -1), "last", [])
    with pytest.raises(ImportRefusedError, match="header x-o is missing"):
        convert_record(build_text_headers("x-", p=1, o="five"), header_mapping=header_mapping)
    with pytest.raises(ImportRefusedError, match="--plain"):
        convert_record(build_text_headers("", error="not the mapped one"), header_mapping=header_mapping)
    assert convert_record([], plain=True).error.type == "UnknownError"


def test_last_written_format_applies_and_other_source_topic_is_skipped():
    upstream = build_spring_headers("payments")
    envelope = convert_record(
        [*upstream, *build_text_headers("__connect.errors.", topic="orders", partition=1, offset=2)]
    )
    assert (envelope.worker, envelope.get_header_pairs()) == ("connect", upstream)
    with pytest.raises(OtherTopicError, match="payments"):
        convert_record(upstream)


def test_id_is_deterministic_and_unique_per_external_record():
    assert (
        convert_record(build_spring_headers()).id
        == convert_record(build_spring_headers()).id
        != convert_record(build_spring_headers(), offset=8).id
    )


@pytest.mark.parametrize("timestamp", [-1, 0, NOW_MS + 1])
def test_invalid_failure_time_is_replaced_by_the_current_time(timestamp):
    assert convert_record(build_spring_headers(), timestamp=timestamp).last_failed_at == NOW_MS


@pytest.mark.parametrize(
    ("app", "value", "is_matching_mark"), [("app", b"v", True), ("other", b"v", False), ("app", b"w", False)]
)
def test_failed_replay_has_its_job_and_original_offset(app, value, is_matching_mark):
    mark = ReplayHeader("orders:2:11:abcd1234", app, "orders", 2, 1, 2, "fix-1", compute_checksum(value))
    envelope = convert_record([mark.encode(), *build_spring_headers()])
    expected = ("fix-1", 2, 11) if is_matching_mark else (None, 0, 300)
    assert (envelope.job, envelope.redrives, envelope.source.offset) == expected
    assert (parse_id(envelope.id)[2], envelope.headers) == (expected[2], [])


def test_streams_record_timestamp_is_the_source_timestamp_and_not_the_failure_time():
    event_time = NOW_MS - 40 * 86_400_000
    envelope = convert_record(
        build_text_headers("__streams.errors.", topic="orders", partition=3, offset=9), timestamp=event_time
    )
    assert (envelope.source.timestamp, envelope.first_failed_at, envelope.last_failed_at) == (
        event_time,
        NOW_MS,
        NOW_MS,
    )


def build_karafka_headers(topic, prefix="original_"):
    return build_text_headers(prefix, topic=topic, partition=2, offset=300, consumer_group="billing", attempts=3)


def build_cloud_stream_headers(topic):
    headers = [
        pair for pair in build_spring_headers(topic, prefix="x-") if not pair[0].endswith(("group", "cause-fqcn"))
    ]
    return [*headers, ("x-original-timestamp-type", b"CreateTime")]


def build_smallrye_headers(topic, **error):
    error = {"exception-class-name": "shop.Rejected", "reason": "order rejected"} | error
    return build_text_headers("dead-letter-", **error, topic=topic, partition=2, offset=300)


@pytest.mark.parametrize(
    ("build_headers", "options"),
    [
        (build_karafka_headers, {}),
        (lambda topic: build_karafka_headers(topic, "source_"), {}),
        (build_cloud_stream_headers, {}),
        (build_smallrye_headers, {}),
        (lambda topic: build_text_headers("", original_topic=topic, error="failed"), {}),
        (lambda topic: build_text_headers("", original_topic=topic), {"plain": True}),
        (
            lambda topic: build_text_headers("", original_topic=topic, why="failed"),
            {"header_mapping": {"message": "why"}},
        ),
        (lambda topic: build_text_headers("x-original-", topic=topic) + build_text_headers("", error="failed"), {}),
    ],
    ids=["karafka", "karafka-2.5", "cloud-stream", "smallrye", "error-header", "plain", "mapped", "x-original-topic"],
)
def test_shared_topic_record_belongs_to_the_topic_that_its_header_names(build_headers, options):
    with pytest.raises(OtherTopicError, match="refunds"):
        convert_record(build_headers("refunds"), **options)
    assert convert_record([*build_headers("orders"), ("tenant", b"a")], **options).get_header_pairs() == [
        ("tenant", b"a")
    ]


@pytest.mark.parametrize("prefix", ["original_", "source_"])
def test_karafka_gives_provenance_group_attempts_and_error(prefix):
    envelope = convert_record(
        [*build_karafka_headers("orders", prefix), *build_text_headers("", error="KeyError: sku")]
    )
    assert (envelope.source, envelope.worker, envelope.attempts) == (Source("orders", 2, 300, -1), "karafka:billing", 3)
    assert (envelope.error.type, envelope.error.message, envelope.headers) == ("KeyError", "sku", [])


def test_source_offset_header_alone_is_an_ordinary_header():
    envelope = convert_record(build_text_headers("", source_offset=5, error="failed"))
    assert (envelope.worker, envelope.get_header_pairs()) == ("home-made", [("source_offset", b"5")])


def test_cloud_stream_gives_the_last_provenance_and_the_cause():
    envelope = convert_record([*build_cloud_stream_headers("upstream"), *build_cloud_stream_headers("orders")])
    assert (envelope.source, envelope.worker) == (Source("orders", 2, 300, 1234), "spring-cloud-stream")
    assert (envelope.error.type, envelope.error.message) == ("java.lang.NumberFormatException", CAUSE_MESSAGE)


def test_decimal_numbers_under_cloud_stream_names_are_read_as_decimal():
    envelope = convert_record(
        build_text_headers("x-original-", topic="orders", partition=3, offset=12345678, timestamp=RECORD_TIMESTAMP_MS)
    )
    assert envelope.source == Source("orders", 3, 12345678, RECORD_TIMESTAMP_MS)


def test_smallrye_gives_the_first_provenance_and_the_cause():
    cause = {"cause-class-name": "java.io.IOException", "cause": "disk full"}
    envelope = convert_record([*build_smallrye_headers("orders", **cause), *build_smallrye_headers("upstream")])
    assert (envelope.source, envelope.worker, envelope.headers) == (Source("orders", 2, 300, -1), "smallrye", [])
    assert (envelope.error.type, envelope.error.message) == ("java.io.IOException", "disk full")
    assert "shop.Rejected: order rejected" in envelope.error.trace
    error = convert_record(build_smallrye_headers("orders")).error
    assert (error.type, error.message, error.cause) == ("shop.Rejected", "order rejected", None)


def test_header_with_dlq_prefix_can_be_mapped_and_is_otherwise_kept():
    header_mapping = {"topic": "dlq.original.topic"}
    envelope = convert_record(
        build_text_headers("dlq.", **{"original.topic": "orders"}, tenant="a", index="x"), header_mapping=header_mapping
    )
    assert envelope.get_header_pairs() == [("dlq.tenant", b"a")]
    with pytest.raises(OtherTopicError, match="refunds"):
        convert_record([("dlq.original.topic", b"refunds")], header_mapping=header_mapping)


@pytest.mark.parametrize(
    ("trace", "wrapper_message", "expected_message"),
    [
        (TRACE, "Listener failed", CAUSE_MESSAGE),
        (TRACE.replace("\n", "\r\n"), "Listener failed", CAUSE_MESSAGE),
        (TRACE.replace(CAUSE_MESSAGE, "line 1\n line 2"), "Listener failed", "line 1\n line 2"),
        (TRACE.replace(f": {CAUSE_MESSAGE}", ""), "Listener failed", ""),
        (TRACE + "Caused by: java.io.IOException: deeper\n", "Listener failed", CAUSE_MESSAGE),
        ("", "Listener method 'public void shop.Orders.handle(int)' threw exception; not a number", "not a number"),
        ("", "Listener failed; nested exception is java.lang.NumberFormatException: not a number", "not a number"),
    ],
    ids=["trace", "crlf", "multiline", "no-message", "deeper-cause", "spring-3-no-trace", "spring-2-no-trace"],
)
def test_spring_error_has_the_type_and_message_of_the_cause(trace, wrapper_message, expected_message):
    error = convert_record(
        [*build_spring_headers(trace=trace), ("kafka_dlt-exception-message", wrapper_message.encode())]
    ).error
    assert (error.type, error.message) == ("java.lang.NumberFormatException", expected_message)


def format_trace(error, cause=None):
    def raise_error(raised, raised_from):
        raise raised from raised_from

    if cause:
        with pytest.raises(type(cause)):
            raise_error(cause, None)
    with pytest.raises(type(error)) as caught:
        raise_error(error, cause)
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("field", ["trace", "message"])
@pytest.mark.parametrize(
    ("error", "cause", "expected"),
    [
        (KeyError("sku"), None, ("KeyError", "'sku'", None)),
        (StopIteration(), None, ("StopIteration", "", None)),
        (struct.error("2 errors\namount: missing"), None, ("struct.error", "2 errors\namount: missing", None)),
        (ValueError("bad order"), KeyError("sku"), ("ValueError", "bad order", "KeyError: 'sku'")),
    ],
    ids=["simple", "no-message", "multiline", "chain"],
)
def test_python_trace_alone_gives_type_message_and_cause(field, error, cause, expected):
    imported = convert_record(
        [("x-error", format_trace(error, cause).encode())], header_mapping={field: "x-error"}
    ).error
    assert (imported.type, imported.message, imported.cause, imported.where) == (*expected, "raise_error")


def test_python_exception_group_trace_gives_the_type_and_message_of_the_group():
    trace = format_trace(ExceptionGroup("lookups", [KeyError("sku")]))
    error = convert_record([("x-trace", trace.encode())], header_mapping={"trace": "x-trace"}).error
    assert (error.type, error.message) == ("ExceptionGroup", "lookups (1 sub-exception)")


def test_java_trace_alone_gives_the_type_and_message_of_the_cause():
    error = convert_record([("x-trace", TRACE.encode())], header_mapping={"trace": "x-trace"}).error
    assert (error.type, error.message) == ("java.lang.NumberFormatException", CAUSE_MESSAGE)


def compute_fingerprint(error_type="", message="", trace=""):
    return describe_external_error(error_type, message, trace, Redaction()).fingerprint


def test_fingerprint_ignores_line_numbers_generated_names_and_ids():
    moved = TRACE.replace(":41", ":58").replace("x17", "abc").replace("$3", "$4").replace("$$0", "$$1")
    assert compute_fingerprint("E", "one", TRACE) == compute_fingerprint("E", "two", moved)
    assert compute_fingerprint("E", "", TRACE) != compute_fingerprint("E", "", TRACE.replace("Prices", "Taxes"))
    assert compute_fingerprint("E", "", TRACE) != compute_fingerprint(
        "E", "", TRACE.replace("NumberFormat", "IllegalState")
    )
    node = "TypeError: order {0}\n    at charge (/app/a.js:{0}:9)\n    at /app/b.js:{0}:2"
    python = 'Traceback:\n  File "a.py", line {0}, in charge\n    x\nKeyError: {0}'
    for trace in node, python:
        first, second = trace.format(1), trace.format(22)
        assert (
            compute_fingerprint(trace=first)
            == compute_fingerprint(trace=second)
            != compute_fingerprint(trace=first.replace("charge", "ship"))
        )
    first = compute_fingerprint(message="order 17 of a@b.nl, id abcdefab-1234-4abc-8def-abcdefabcdef, costs 1.50")
    assert first == compute_fingerprint(
        message="order 9000 of c@d.de, id 0f8fad5b-d9cb-469f-a165-70867728950e, costs 20"
    )
    assert first != compute_fingerprint(message="order 17 was not found")


def test_error_text_is_redacted_and_bounded_and_keeps_the_root_cause():
    trace = (
        "Outer: card=4111\n" + "\tat a.B.é(B.java:1)\n" * 50_000 + "Caused by: Root: card=4111\n\tat a.C.d(C.java)\n"
    )
    error = describe_external_error(
        "E" * 999, "card=4111, " + "é" * 10**6, trace, Redaction(("card",), (re.compile("zzz"),))
    )
    assert "4111" not in repr(error)
    assert len(error.message.encode()) <= MAX_MESSAGE_BYTES and len(error.trace.encode()) <= MAX_TRACE_BYTES
    assert error.trace.startswith("Outer") and error.trace.endswith("a.C.d(C.java)\n") and len(error.type) == 200


def test_truncated_java_trace_keeps_the_start_of_a_long_root_cause():
    head = "Outer: failed\n\tat a.B.c(B.java:1)\nCaused by: Root: disk full\n"
    trace = describe_external_error("", "", head + "\tat a.C.d(C.java:2)\n" * 1000, Redaction()).trace
    assert trace.startswith(head) and trace.endswith("...") and len(trace.encode()) <= MAX_TRACE_BYTES


@pytest.mark.parametrize("fragment", ["a", "-", "a.", "\n\tat ", "\nCaused by: ", '\n  File "', "$", ":1", "@"])
def test_megabyte_of_repetitive_text_is_parsed_within_two_cpu_seconds(fragment):
    text, start_seconds = fragment * (10**6 // len(fragment)), time.process_time()
    assert describe_external_error("", text, "\n\tat " + text, Redaction()).fingerprint
    assert time.process_time() - start_seconds < 2


HEADER_VALUES = (
    st.none() | st.binary(max_size=10) | st.sampled_from([b"orders", b"1", b"\0\0\0\1", b"9" * 30, b"\x7f" * 8])
)


@given(
    st.sampled_from(HEADER_FORMATS).flatmap(
        lambda header_format: st.fixed_dictionaries(dict.fromkeys(header_format.headers.values(), HEADER_VALUES))
    )
)
def test_any_header_values_give_an_envelope_or_a_refusal(headers):
    headers_with_topic = {name: b"orders" if name.endswith("topic") else value for name, value in headers.items()}
    try:
        envelope = convert_record(list(headers_with_topic.items()))
    except ImportRefusedError:
        return
    assert parse_id(envelope.id) == ("orders", envelope.source.partition, envelope.source.offset)
    if envelope.source.partition < 4:
        assert Codec().decode(Codec().encode(envelope)) == envelope
