"""A stock Faust agent, on Faust's own consumer and uvloop. Its arguments are those of the `faust` command."""

import faust

from benchmarks.orders import SESSION_TIMEOUT_MS, InvalidOrderError, validate_order
from benchmarks.peers import BATCH_SIZE, BOOTSTRAP, COMMIT_INTERVAL_SECONDS, DEAD_LETTER_TOPIC, GROUP, TOPIC

app = faust.App(
    GROUP,
    broker=f"kafka://{BOOTSTRAP}",
    value_serializer="raw",
    broker_commit_interval=COMMIT_INTERVAL_SECONDS,
    broker_max_poll_records=BATCH_SIZE,
    broker_session_timeout=SESSION_TIMEOUT_MS / 1000,
    broker_request_timeout=SESSION_TIMEOUT_MS / 1000,
    stream_buffer_maxsize=4 * BATCH_SIZE,
    stream_recovery_delay=0,
    producer_linger=0.005,
    producer_max_batch_size=1 << 18,
    web_enabled=False,
)
dead_letter_topic = app.topic(DEAD_LETTER_TOPIC)


@app.agent(app.topic(TOPIC))
async def handle(stream: faust.Stream) -> None:
    async for key, value in stream.items():
        try:
            validate_order(value)
        except InvalidOrderError:
            await dead_letter_topic.send(key=key, value=value)


if __name__ == "__main__":
    app.main()
