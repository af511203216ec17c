"""A third-party consumer: aiokafka with no codec but gzip, as it is installed by default before Python 3.14."""

import asyncio
import struct
import threading
from collections import defaultdict
from contextlib import contextmanager
from unittest.mock import patch

from aiokafka import AIOKafkaClient, AIOKafkaConsumer, codec
from aiokafka.protocol.fetch import FetchRequest

from tests.support.waiting import wait_until

CODECS = ("none", "gzip", "snappy", "lz4", "zstd")
_CONTROL_BATCH_FLAG = 0x20


class StockConsumer:
    def __init__(self):
        self._records, self._error, self._is_stopping = defaultdict(list), None, False

    def get_records(self, topic):
        """The committed records that it has read so far. Raises the error that ended the consumer, if any."""
        if self._error:
            raise self._error
        return list(self._records[topic])

    def wait_for_records(self, topic, count):
        wait_until(lambda: len(self.get_records(topic)) >= count, f"{count} records in {topic}")
        return self.get_records(topic)

    async def _consume_topics(self, bootstrap, topics):
        options = {"isolation_level": "read_committed", "auto_offset_reset": "earliest", "fetch_max_wait_ms": 100}
        try:
            async with AIOKafkaConsumer(*topics, bootstrap_servers=bootstrap, **options) as consumer:
                while not self._is_stopping:
                    for partition, records in (await consumer.getmany(timeout_ms=100)).items():
                        self._records[partition.topic] += records
        except Exception as error:
            self._error = error


@contextmanager
def run_stock_consumer(service, *topics):
    consumer = StockConsumer()
    thread = threading.Thread(
        target=asyncio.run, args=[consumer._consume_topics(service.kafka["bootstrap.servers"], topics)]
    )
    with patch.multiple(codec, _has_zstd=False, _has_cramjam=False):
        thread.start()
        try:
            yield consumer
        finally:
            consumer._is_stopping = True
            thread.join()


def read_batch_codecs(service, topic):
    """The codec of each data batch in partition 0, as the broker stores it."""

    async def fetch_log():
        client = AIOKafkaClient(bootstrap_servers=service.kafka["bootstrap.servers"])
        await client.bootstrap()
        try:
            leader = service.admin.list_topics(topic, timeout=10).topics[topic].partitions[0].leader
            response = await client.send(leader, FetchRequest(0, 0, 64 << 20, 0, [(topic, [(0, 0, 64 << 20)])]))
            return response.topics[0][1][0][-1]
        finally:
            await client.close()

    log, position, codecs = asyncio.run(fetch_log()), 0, []
    while position < len(log):
        length, attributes = struct.unpack_from(">8xi9xh", log, position)
        if not attributes & _CONTROL_BATCH_FLAG:
            codecs.append(CODECS[attributes & 7])
        position += 12 + length
    return codecs
