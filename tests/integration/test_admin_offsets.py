"""An offset request that times out must raise, or the topic would appear truncated."""

import pytest
from confluent_kafka import KafkaException

from tests.support.proxy import start_proxy
from topology.client.session import Session
from topology.config.loader import load_config


def test_end_offset_request_that_times_out_raises(service):
    partition_id = (service.create_topic(), 0)
    service.produce([{}] * 5)
    with start_proxy(service) as proxy, Session(load_config(service.directory / "proxied.toml")) as session:
        assert session.cluster.get_end_offsets([partition_id]) == {partition_id: 5}
        with proxy.withhold_responses(), pytest.raises(KafkaException):
            session.cluster.get_end_offsets([partition_id])
