"""FastStream in batch mode on confluent-kafka and uvloop, with type casting, decoding and logging off."""

import asyncio

import uvloop
from faststream import AckPolicy, FastStream, StreamMessage
from faststream.confluent import KafkaBroker

from benchmarks.orders import InvalidOrderError, validate_order
from benchmarks.peers import BATCH_SIZE, BOOTSTRAP, CONSUMER_CONFIG, DEAD_LETTER_TOPIC, GROUP, PRODUCER_CONFIG, TOPIC

broker = KafkaBroker(BOOTSTRAP, config=CONSUMER_CONFIG | PRODUCER_CONFIG, linger_ms=5, apply_types=False, logger=None)


async def get_raw_messages(batch: StreamMessage) -> tuple:
    return batch.raw_message


@broker.subscriber(
    TOPIC,
    group_id=GROUP,
    auto_offset_reset="earliest",
    batch=True,
    max_records=BATCH_SIZE,
    polling_interval=0.02,
    ack_policy=AckPolicy.ACK,
    decoder=get_raw_messages,
    no_reply=True,
)
async def handle(batch: tuple) -> None:
    deliveries = []
    for message in batch:
        try:
            validate_order(message.value())
        except InvalidOrderError:
            deliveries.append(
                await broker.publish(message.value(), DEAD_LETTER_TOPIC, key=message.key(), no_confirm=True)
            )
    await asyncio.gather(*deliveries)


if __name__ == "__main__":
    uvloop.run(FastStream(broker, logger=None).run())
