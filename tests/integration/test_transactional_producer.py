"""TransactionalProducer on real Kafka: hung calls, codec selection and size rejections."""

import os
import threading

import pytest
from confluent_kafka import Producer

from tests.support.stock_consumer import read_batch_codecs
from tests.support.waiting import wait_until
from topology.config.app_config import parse_config
from topology.kafka import clients, compression
from topology.kafka.admin import DEFAULT_MAX_MESSAGE_BYTES
from topology.kafka.connection import connect_to_cluster
from topology.kafka.producer import TransactionAbortedError, TransactionalProducer
from topology.kafka.record_collector import RecordCollector


def test_producer_is_replaced_when_sending_offsets_hangs(service, monkeypatch):
    calls, unblock = [], threading.Event()

    class FirstCallHangsProducer(Producer):
        def send_offsets_to_transaction(self, *arguments):
            calls.append(None)
            if len(calls) == 1:
                unblock.wait()
            super().send_offsets_to_transaction(*arguments)

    monkeypatch.setattr(clients, "Producer", FirstCallHangsProducer)
    topic = service.create_topic()
    kafka_clients = clients.ClientFactory(parse_config({"app": service.app, "kafka": service.kafka}))
    collector = RecordCollector(0, "status", {})
    collector.write(topic, b"key", b"once", None)
    batch = collector.prepare_commit(topic, 1)
    group_commits = [(service.create_consumer(**{"group.id": service.app}).consumer_group_metadata(), [batch])]
    transactional_producer = TransactionalProducer(kafka_clients, service.app)

    with pytest.raises(TransactionAbortedError, match="timed out waiting for a response"):
        transactional_producer.run_transaction(group_commits)
    transactional_producer.run_transaction(group_commits)
    unblock.set()

    wait_until(lambda: all(thread.name != "dlq-offsets" for thread in threading.enumerate()), "the late call to end")
    assert [message.value() for message in service.read_topic(topic)] == [b"once"]


def create_committer(service):
    kafka_clients = clients.ClientFactory(parse_config({"app": service.app, "kafka": service.kafka}))
    metadata = service.create_consumer(**{"group.id": service.app}).consumer_group_metadata()
    transactional_producer = TransactionalProducer(kafka_clients, service.app)

    def commit_writes(writes):
        collector = RecordCollector(0, "status", {service.topic: 0})
        for topic, value, record_id in writes:
            collector.write(topic, b"key", value, None, record_id)
        transactional_producer.run_transaction([(metadata, [collector.prepare_commit(service.topic, 1)])])

    return kafka_clients, commit_writes


def commit_with_retries(commit_writes, writes):
    """Retry as CommitManager does. Return the rejected writes, or an empty list once the transaction commits."""
    for _ in range(12):
        try:
            commit_writes(writes)
            return []
        except TransactionAbortedError as error:
            if error.rejections:
                return [write for _, write, _ in error.rejections]
    raise AssertionError("the transaction is neither committed nor rejected")


def test_codec_is_gzip_from_the_first_output_and_zstd_after_commits_without_outputs(service, monkeypatch):
    monkeypatch.setattr(compression, "DOWNGRADE_COMMIT_COUNT", 2)
    internal, output = service.create_topic(), service.create_topic(f"invoices-{service.app}")
    kafka_clients, commit_writes = create_committer(service)
    kafka_clients.zstd_topics.add(internal)
    small, large = (internal, bytes(1000), None), (internal, bytes(compression.MIN_SWITCH_BYTES), None)
    send = (output, bytes(1000), "id")
    for writes in ([large], [large, send], [large], [large], [small], [large], [large, send]):
        commit_writes(writes)
    assert read_batch_codecs(service, internal) == ["zstd", "gzip", "gzip", "gzip", "gzip", "zstd", "gzip"]
    assert read_batch_codecs(service, output) == ["gzip", "gzip"]


def test_batches_shrink_under_an_unknown_limit_and_only_the_oversize_record_is_rejected(service):
    topic = service.create_topic(max_message_bytes=100_000)
    _, commit_writes = create_committer(service)
    writes = [(topic, os.urandom(10_000), f"small-{index}") for index in range(30)]
    rejected = commit_with_retries(commit_writes, [*writes[:15], (topic, os.urandom(120_000), "large"), *writes[15:]])
    assert [write[5] for write in rejected] == ["large"]
    assert commit_with_retries(commit_writes, writes) == []
    assert [message.value() for message in service.read_topic(topic)] == [value for _, value, _ in writes]


def test_rejected_internal_write_lowers_the_limit_only_while_the_settings_do_not_explain_it(service):
    topic = service.create_topic(max_message_bytes=100_000)
    kafka_clients, commit_writes = create_committer(service)
    assert len(commit_with_retries(commit_writes, [(topic, os.urandom(120_000), None)])) == 1
    cluster = connect_to_cluster(kafka_clients)
    assert 120_000 < cluster.describe_topics([topic], include_settings=False)[topic].max_message_bytes < 121_000
    assert cluster.describe_topics([topic])[topic].max_message_bytes == 100_000
    assert (
        cluster.describe_topics([topic], include_settings=False)[topic].max_message_bytes == DEFAULT_MAX_MESSAGE_BYTES
    )
