"""A consumer that supports only gzip can read sources and outputs, and envelopes are stored compressed."""

import json

import pytest

from tests.support.stock_consumer import read_batch_codecs, run_stock_consumer

PORTABLE_CODECS = {"none", "gzip"}
PADDING = "compressible " * 50  # librdkafka sends a batch uncompressed if compression does not shrink it


def test_stock_consumer_reads_source_and_outputs_through_retries_dead_letters_and_redrive(service):
    source, output = service.create_topic(partitions=2), service.create_topic(f"invoices-{service.app}", partitions=2)
    service.write_config()
    service.start_worker()
    outcomes = [{}, {"fail": 2}, {"fail": "always"}, {"fatal": True}] * 10
    orders = [{"number": number, "out": output, "text": PADDING, **outcome} for number, outcome in enumerate(outcomes)]

    def parse_orders(records):
        return sorted((json.loads(record.value) for record in records), key=lambda order: order["number"])

    with run_stock_consumer(service, source, output) as consumer:
        service.produce(orders, partition=lambda number: number // 4 % 2)
        service.wait_for_ledger(passed=10, recovered=10, dead=20)
        assert len(consumer.wait_for_records(output, 20)) == 20

        service.mark_fixed()
        arguments = "redrive", source, "--all", "--target", "source", "--yes", "--wait", "--json"
        assert json.loads(service.run_cli(*arguments).stdout)["succeeded"] == 20
        assert service.wait_for_ledger(passed=10, recovered=30, dead=0).balanced
        assert parse_orders(consumer.wait_for_records(output, 40)) == orders
        replays = [record for record in consumer.wait_for_records(source, 60) if record.headers]
        assert parse_orders(replays) == [order for order in orders if order["number"] % 4 >= 2]

    for topic in (source, output, service.control_topic, service.status_topic):
        assert set(read_batch_codecs(service, topic)) <= PORTABLE_CODECS, topic
    for suffix in ("retry.200ms", "dlq"):
        assert read_batch_codecs(service, service.get_internal_topic(suffix))[0] != "none"


@pytest.mark.parametrize(("status_exists", "expected_codec"), [(False, "zstd"), (True, "gzip")])
def test_app_without_outputs_stores_envelopes_compressed_and_status_portable(service, status_exists, expected_codec):
    service.create_topic()
    service.create_topic(service.get_internal_topic("dlq"), cleanup_policy="compact", max_message_bytes=4 << 20)
    if status_exists:  # without a compression.type of its own
        service.create_topic(service.status_topic, cleanup_policy="compact")
    service.write_config()
    worker = service.start_worker()
    service.produce([{"fatal": True, "text": PADDING}])
    service.wait_for_ledger(dead=1)
    assert set(read_batch_codecs(service, service.status_topic)) <= PORTABLE_CODECS
    assert read_batch_codecs(service, service.get_internal_topic("dlq")) == [expected_codec]
    assert ("Set compression.type=gzip" in worker.log) == status_exists


@pytest.mark.parametrize("name", ["compression.type", "compression.codec"])
def test_configured_codec_applies_to_outputs_and_envelopes(service, name):
    service.create_topic()
    output = service.create_topic(f"invoices-{service.app}")
    service.write_config(top_level_settings={"kafka": service.kafka | {name: "lz4"}})
    service.start_worker()
    service.produce([{"out": output, "text": PADDING}, {"fatal": True, "text": PADDING}])
    service.wait_for_ledger(passed=1, dead=1)
    assert (
        read_batch_codecs(service, output) == read_batch_codecs(service, service.get_internal_topic("dlq")) == ["lz4"]
    )
