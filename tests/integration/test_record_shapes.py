"""Edge cases of keys, values, headers, sizes and timestamps, through the tiers, dead letters and a re-drive."""

import asyncio
import os
import time

import pytest
from aiokafka import AIOKafkaProducer
from aiokafka.record.default_records import _DefaultRecordBatchBuilderPy
from confluent_kafka import Producer

from tests.support.topic_cases import (
    create_topic_settings,
    read_dead_letters,
    read_topic_calls,
    start_shared_worker,
    wait_for_alert,
)
from topology.formats.codec import Codec
from topology.utils.durations import DAY_MS

SOURCE_LIMIT_BYTES, INTERNAL_LIMIT_BYTES = 100_000, 20_000
FAIL_UNTIL_REDRIVEN = create_topic_settings("fail_until_redriven")
TOPIC_SETTINGS = {
    **dict.fromkeys(("bytes", "large", "small", "times", "marked"), FAIL_UNTIL_REDRIVEN),
    **dict.fromkeys(("names", "copied", "malformed", "gaps"), create_topic_settings()),
    "typed": create_topic_settings(decode="json"),
}


def create_topics_with_small_limits(service):
    service.create_topic(max_message_bytes=SOURCE_LIMIT_BYTES)
    service.create_topic(
        service.get_internal_topic("retry.100ms"), max_message_bytes=INTERNAL_LIMIT_BYTES, retention_ms=-1
    )
    service.create_topic(
        service.get_internal_topic("dlq"), max_message_bytes=INTERNAL_LIMIT_BYTES, cleanup_policy="compact"
    )


def create_compacted_source(service):
    """Of offsets 0 to 9, compaction leaves 8 and 9."""
    service.create_topic(cleanup_policy="compact", segment_ms=1, min_cleanable_dirty_ratio=0)
    for number in range(10):
        service.produce([{}], key=b"last" if number == 9 else b"same", timestamp=int(time.time() - 60 + number) * 1000)
    service.wait_until(lambda: len(service.read_topic(service.topic)) == 2, "compaction")


@pytest.fixture(scope="module")
def select_topic(bootstrap, tmp_path_factory):
    topic_factories = {
        "large": lambda service: service.create_topic(max_message_bytes=SOURCE_LIMIT_BYTES),
        "times": lambda service: service.create_topic(retention_ms=-1, message_timestamp_after_max_ms=400 * DAY_MS),
        "small": create_topics_with_small_limits,
        "gaps": create_compacted_source,
    }
    with start_shared_worker(bootstrap, tmp_path_factory.mktemp("record"), TOPIC_SETTINGS, topic_factories) as select:
        yield select


def produce_raw(service, copy_count=1, **record):
    """Produce what librdkafka's binding cannot: a header name that is not UTF-8, or a timestamp of 0 or -1."""

    async def send_batch():
        async with AIOKafkaProducer(bootstrap_servers=service.kafka["bootstrap.servers"]) as producer:
            batch = producer.create_batch()
            batch._builder = _DefaultRecordBatchBuilderPy(2, 0, False, -1, -1, -1, 1 << 14)
            for _ in range(copy_count):
                batch.append(**{"timestamp": None, "key": None, "value": b"{}", **record})
            await (await producer.send_batch(batch, service.topic, partition=0))

    asyncio.run(send_batch())


def test_null_empty_and_binary_fields_are_preserved(select_topic):
    service = select_topic("bytes")
    headers = [("a", b"1"), ("b", None), ("a", b"3"), ("c", b"\xff\xfe"), ("d", b"")]
    records = [(None, None, []), (b"", b"", []), (None, b"", []), (b"", None, []), (b"\x83", b"\0\xff", headers)]
    for key, value, pairs in records:
        service.produce([value], key=key, headers=pairs)
    service.wait_for_ledger(dead=5)
    assert [
        (envelope.key, envelope.value, envelope.get_header_pairs()) for envelope in read_dead_letters(service)
    ] == records

    assert service.run_command("redrive", all=True).succeeded == 5
    for offset, (key, value, pairs) in enumerate(records):
        expected = repr((key, value or b"", value is None, pairs))
        assert [call["seen"] for call in read_topic_calls(service, offset=offset)] == [expected] * 3
    replays = [
        (message.key(), message.value(), [pair for pair in message.headers() if not pair[0].startswith("dlq.")])
        for message in service.read_topic(service.topic)[5:]
    ]
    assert replays == records


def test_record_with_non_utf8_header_name_is_undecodable(select_topic):
    class Latin1String(str):
        def encode(self, *_):
            return super().encode("latin-1")

    service = select_topic("names")
    produce_raw(service, copy_count=2, headers=[(Latin1String("café"), b"1")])  # a batch's first record is read twice
    service.produce([{}])
    service.wait_for_ledger(dead=2, passed=1)
    actual = [(envelope.reason, envelope.value, envelope.source.offset) for envelope in read_dead_letters(service)]
    assert actual == [("undecodable", b"{}", 0), ("undecodable", b"{}", 1)]
    assert "without any of its headers" in read_dead_letters(service)[0].error.message

    assert (
        "without their headers"
        in service.run_cli("redrive", service.topic, "--all", "--yes", "--wait", expect=1).stdout
    )
    assert len(service.read_topic(service.topic)) == 3
    assert service.run_command("redrive", all=True, force=True).succeeded == 2


def test_value_at_the_size_limit_is_intact_after_retry_dead_letter_and_replay(select_topic):
    service, value = select_topic("large"), os.urandom(SOURCE_LIMIT_BYTES - 100)
    service.produce([value])
    service.wait_for_ledger(dead=1)
    (envelope,) = read_dead_letters(service)
    assert (envelope.value == value, envelope.attempts, bool(envelope.error.trace)) == (True, 2, True)

    assert service.run_command("redrive", all=True, target="source").succeeded == 1
    assert len(service.read_topic(service.topic)) == 1  # the replay header does not fit, so the private target is used
    assert read_topic_calls(service)[-1]["seen"] == read_topic_calls(service)[0]["seen"]


def test_small_internal_topics_are_logged_and_trace_is_dropped_before_payload(select_topic):
    service = select_topic("small")
    near_limit_value, oversize_value = os.urandom(INTERNAL_LIMIT_BYTES - 2200), os.urandom(2 * INTERNAL_LIMIT_BYTES)
    service.produce([near_limit_value, oversize_value])
    service.wait_for_ledger(dead=2)
    for suffix in ("dlq", "retry.100ms"):
        assert f"{service.get_internal_topic(suffix)} takes 20,000 bytes" in service.workers[0].log
    first, second = read_dead_letters(service)
    assert (first.value == near_limit_value, first.error.trace, first.error.type) == (True, "", "ConnectionError")
    assert (second.value, second.omitted, second.reason, second.source.offset) == (None, True, "oversize", 1)
    assert "oversize" in service.status_view.get_tasks(service.topic)[0].notices
    assert wait_for_alert(service, "oversize").firing


def test_retry_delay_is_independent_of_the_record_timestamp(select_topic):
    service, now = select_topic("times"), int(time.time() * 1000)
    timestamps = [0, -1, now - 365 * DAY_MS, now + 365 * DAY_MS]
    for timestamp in timestamps:
        produce_raw(service, timestamp=timestamp)
    service.wait_for_ledger(dead=4)
    assert [envelope.source.timestamp for envelope in read_dead_letters(service)] == timestamps
    for offset in range(4):
        first, second = read_topic_calls(service, offset=offset)
        assert second["at"] - first["at"] >= 100

    assert service.run_command("redrive", all=True).succeeded == 4
    for message in service.read_topic(service.get_internal_topic("dlq")) + service.read_topic(service.topic)[4:]:
        assert now <= message.timestamp()[1] <= time.time() * 1000


def test_undecodable_value_is_dead_lettered_without_retry(select_topic):
    service = select_topic("typed")
    service.produce([b"\xff{", {}])
    service.wait_for_ledger(dead=1, passed=1)
    (envelope,) = read_dead_letters(service)
    assert (envelope.reason, envelope.value, envelope.attempts) == ("undecodable", b"\xff{", 1)
    assert [call["offset"] for call in read_topic_calls(service)] == [1]


def test_replay_headers_copied_to_another_record_are_ignored(select_topic):
    service = select_topic("marked")
    service.produce([{}])
    service.wait_for_ledger(dead=1)
    service.run_command("redrive", all=True)
    replay_headers = service.read_topic(service.topic)[1].headers()

    service.produce([{"other": "value"}], headers=replay_headers)
    service.wait_for_ledger(dead=1, failed=2, recovered=1)
    assert read_dead_letters(service)[0].headers == []
    select_topic("copied").produce([{}], headers=replay_headers)
    service.wait_for_ledger(passed=1)
    assert [(call["offset"], call["attempt"], call["redrives"]) for call in read_topic_calls(service)] == [(0, 1, 0)]


def test_malformed_records_in_internal_topics_become_dead_letters(select_topic):
    service = select_topic("malformed")
    service.produce([{"fatal": True}])
    service.wait_for_ledger(dead=1)
    truncated = Codec().encode(read_dead_letters(service)[0])[:60]
    service.produce([b"malformed in a tier", truncated], topic=service.get_internal_topic("retry.100ms"))
    service.produce([b"malformed in the dlq"], topic=service.get_internal_topic("dlq"), key=b"first")
    service.produce([truncated + b"!"], topic=service.get_internal_topic("dlq"), key=b"second")
    service.produce([{"fail": 1}])
    assert service.wait_for_ledger(dead=5, recovered=1).balanced

    malformed = [envelope.value for envelope in read_dead_letters(service) if envelope.reason == "undecodable"]
    assert sorted(malformed) == sorted([b"malformed in a tier", truncated, b"malformed in the dlq", truncated + b"!"])
    record_count = len(service.read_topic(service.get_internal_topic("dlq")))
    service.produce([{"fail": 1}])
    service.wait_for_ledger(dead=5, recovered=2)
    assert len(service.read_topic(service.get_internal_topic("dlq"))) == record_count


def test_aborted_records_and_compaction_gaps_are_skipped(select_topic):
    service = select_topic("gaps")
    producer = Producer({**service.kafka, "transactional.id": f"{service.app}-upstream"})
    producer.init_transactions(30)
    for key, end_transaction in ((b"a", producer.abort_transaction), (b"b", producer.commit_transaction)):
        producer.begin_transaction()
        producer.produce(service.topic, b"{}", key)
        producer.flush()
        end_transaction(30)
    service.wait_for_ledger(passed=3)
    assert [call["offset"] for call in read_topic_calls(service)] == [8, 9, 12]
    service.wait_until(
        lambda: service.status_view.get_tasks(service.topic)[0].position == 14, "the commit to pass the last marker"
    )
