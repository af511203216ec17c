"""Quix Streams: a dataframe that keeps the failures and writes them to a topic."""

from quixstreams import Application

from benchmarks.orders import InvalidOrderError, validate_order
from benchmarks.peers import (
    BOOTSTRAP,
    COMMIT_INTERVAL_SECONDS,
    CONSUMER_CONFIG,
    DEAD_LETTER_TOPIC,
    GROUP,
    PRODUCER_CONFIG,
    TOPIC,
)


def is_invalid(value: bytes) -> bool:
    try:
        validate_order(value)
    except InvalidOrderError:
        return True
    return False


def main() -> None:
    app = Application(
        BOOTSTRAP,
        consumer_group=GROUP,
        auto_offset_reset="earliest",
        commit_interval=COMMIT_INTERVAL_SECONDS,
        consumer_poll_timeout=0.01,
        consumer_extra_config=CONSUMER_CONFIG,
        producer_extra_config=PRODUCER_CONFIG,
        loglevel="WARNING",
    )
    orders = app.dataframe(app.topic(TOPIC, value_deserializer="bytes"))
    orders.filter(is_invalid).to_topic(app.topic(DEAD_LETTER_TOPIC, value_serializer="bytes"))
    app.run()


if __name__ == "__main__":
    main()
