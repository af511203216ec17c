"""Unusual handler failures that do not terminate the worker process."""

from itertools import pairwise

import pytest

from tests.support.topic_cases import create_topic_settings, read_dead_letters, read_topic_calls, start_shared_worker
from topology.formats.codec import Codec
from topology.kafka.topics import MAX_ENVELOPE_OVERHEAD_BYTES

SETTINGS_BY_CASE = {
    "error-text": create_topic_settings("run_action", retry=["0s"] * 20),
    **dict.fromkeys(("async", "fatal", "numbered", "memory"), create_topic_settings("run_action")),
    "sync": create_topic_settings("run_action_sync"),
    "async-timeout": create_topic_settings("run_action", timeout="300ms"),
    "sync-timeout": create_topic_settings("run_action_sync", timeout="300ms"),
    "sends": create_topic_settings(),
}


@pytest.fixture(scope="module")
def select_case(bootstrap, tmp_path_factory):
    kafka = {"session.timeout.ms": 6000}
    with start_shared_worker(
        bootstrap, tmp_path_factory.mktemp("failure"), SETTINGS_BY_CASE, kafka=kafka
    ) as switch_topic:
        yield switch_topic


def test_envelope_size_is_bounded_for_any_error_after_many_retries(select_case):
    service = select_case("error-text")
    service.produce([b"no message", b"unprintable", b"surrogate", b"2 MB", b"1,000 frames"])
    service.wait_for_ledger(dead=5)
    dead_letters = no_message, unprintable, surrogate, long_message, deep_trace = read_dead_letters(service)
    assert (no_message.error.type, no_message.error.message) == ("ValueError", "")
    assert unprintable.error.type.endswith("Unprintable")
    assert surrogate.error.message == "half a pair: \\ud800"
    assert long_message.error.message.strip("é") == "..."
    assert deep_trace.error.type == "RecursionError"
    assert "more frames" in deep_trace.error.trace
    for envelope in dead_letters:
        assert [entry.attempt for entry in envelope.history] == [1, *range(7, 22)]
        assert len(Codec().encode(envelope)) < MAX_ENVELOPE_OVERHEAD_BYTES


@pytest.mark.parametrize("case", ["async", "sync"])
def test_exit_and_cancellation_exceptions_fail_only_the_attempt(select_case, case):
    service = select_case(case)
    service.produce([b"sys.exit", b"cancelled", b"interrupt", b"stop iteration", b"fine"])
    service.wait_for_ledger(dead=4, passed=1)
    assert [(envelope.reason, envelope.attempts) for envelope in read_dead_letters(service)] == [("exhausted", 2)] * 4


def test_wrapped_fatal_error_is_not_retried_and_its_root_cause_is_recorded(select_case):
    service = select_case("fatal")
    service.produce([b"wrapped", b"group"])
    service.wait_for_ledger(dead=2)
    assert [
        (envelope.reason, envelope.attempts, envelope.error.type, envelope.error.cause)
        for envelope in read_dead_letters(service)
    ] == [
        ("fatal", 1, "RuntimeError", "topology.Fatal: the root"),
        ("fatal", 1, "ExceptionGroup", "topology.Fatal: the root"),
    ]


def test_errors_that_differ_only_in_message_share_a_fingerprint(select_case):
    service = select_case("numbered")
    service.produce([b"numbered"] * 3 + [b"no message"])
    service.wait_for_ledger(dead=4)
    assert len({envelope.error.message for envelope in read_dead_letters(service)}) == 4
    assert [cause.count for cause in service.status_view.get_cause_summaries(service.topic)] == [3, 1]


def test_memory_error_fails_only_its_own_record(select_case):
    service = select_case("memory")
    service.produce([b"fine", b"memory error", b"fine"])
    service.wait_for_ledger(dead=1, passed=2)
    assert read_dead_letters(service)[0].error.type == "MemoryError"


def test_async_handler_that_awaits_blocks_or_busy_loops_times_out(select_case):
    service = select_case("async-timeout")
    service.produce([b"wait", b"fine", b"block", b"fine", b"spin", b"fine"])
    service.wait_for_ledger(dead=3, passed=3)
    actual = [(envelope.value, envelope.attempts, envelope.error.type) for envelope in read_dead_letters(service)]
    assert actual == [(value, 2, "topology.HandlerTimeout") for value in (b"wait", b"block", b"spin")]


def test_sync_handler_times_out_and_its_attempts_never_overlap(select_case):
    service = select_case("sync-timeout")
    service.produce([b"block", b"sleep 1 s", b"fine"])
    service.wait_for_ledger(dead=2, passed=1)
    assert [envelope.error.type for envelope in read_dead_letters(service)] == ["topology.HandlerTimeout"] * 2
    assert len(read_topic_calls(service, offset=0)) == 1  # its first call has still not returned
    assert all(later["at"] - call["at"] >= 1000 for call, later in pairwise(read_topic_calls(service, offset=1)))


def test_send_rejected_by_kafka_fails_only_that_attempt(select_case):
    service = select_case("sends")
    output_topic = service.create_topic(f"out-{service.app}", max_message_bytes=10_000)
    compacted_topic = service.create_topic(f"table-{service.app}", cleanup_policy="compact")
    valid_send = [output_topic, 0, None]
    invalid_sends = [
        [f"missing-{service.app}", 0, None],
        [output_topic, 20_000, None],
        [compacted_topic, 0, None],
        ["no such name!", 0, None],
    ]
    service.produce(
        script
        for invalid_send in invalid_sends
        for script in ({"send": [valid_send, invalid_send]}, {"send": [valid_send]})
    )
    service.wait_for_ledger(dead=4, passed=4, waiting=0)

    for envelope, (topic, _, _) in zip(read_dead_letters(service), invalid_sends, strict=True):
        assert topic in envelope.error.message
    assert [envelope.error.type for envelope in read_dead_letters(service)[:3]] == ["topology.SendRefused"] * 3
    assert len(service.read_topic(output_topic)) == 4
    assert len(read_topic_calls(service, attempt=1)) == 8
