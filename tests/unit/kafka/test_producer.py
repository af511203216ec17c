"""The retry loop of TransactionalProducer, on a fake producer."""

import gc
import weakref
from types import SimpleNamespace

import pytest
from confluent_kafka import KafkaError, KafkaException

from tests.support.waiting import wait_until
from topology.config.app_config import parse_config
from topology.kafka.producer import TransactionalProducer

RETRIABLE_ERROR = KafkaError(KafkaError.COORDINATOR_NOT_AVAILABLE, retriable=True)
FATAL_ERROR = KafkaError(KafkaError._FENCED)


class FakeProducer:
    def __init__(self, errors):
        self.errors = errors

    def poll(self, _timeout):
        return 0

    def init_transactions(self, _timeout):
        if self.errors:
            raise KafkaException(self.errors.pop(0))


def create_transactional_producer(create_producer):
    clients = SimpleNamespace(config=parse_config({"app": "app"}))
    clients.create_producer = lambda *_, **__: create_producer()
    return TransactionalProducer(clients, "app")


def test_init_is_retried_after_retriable_errors():
    producer = FakeProducer([RETRIABLE_ERROR] * 3)
    assert create_transactional_producer(lambda: producer).ensure_producer() is producer
    assert producer.errors == []


def test_init_is_not_retried_once_stopping():
    transactional_producer = create_transactional_producer(lambda: FakeProducer([RETRIABLE_ERROR]))
    transactional_producer.is_stopping = True
    with pytest.raises(KafkaException, match="timed out"):
        transactional_producer.ensure_producer()


def test_producer_that_fails_to_init_is_destroyed_without_garbage_collection():
    references = []

    def create_producer():
        references.append(weakref.ref(producer := FakeProducer([RETRIABLE_ERROR, FATAL_ERROR])))
        return producer

    gc.disable()
    try:
        with pytest.raises(KafkaException, match="_FENCED"):
            create_transactional_producer(create_producer).ensure_producer()
        wait_until(lambda: references[0]() is None, "the producer to be destroyed", 10)
    finally:
        gc.enable()
