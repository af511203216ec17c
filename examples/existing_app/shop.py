"""A Faust app with an agent and a table of its own, and a handler with retries beside them.

Run it with `faust -A shop worker`.
"""

import json
import os

import faust

from topology import Record, Topology

app = faust.App(
    os.environ.get("SHOP_APP", "shop"),
    broker=f"kafka://{os.environ.get('KAFKA_BOOTSTRAP', 'localhost:9092')}",
    topic_partitions=2,
    # A fetch from before a rebalance lasts up to 1 s. If Faust restores a table meanwhile, that fetch can take and
    # discard the changelog's records, and the restore then never ends.
    stream_recovery_delay=2,
)
dlq = Topology(app)

visits = app.topic(f"{app.conf.name}-visits", key_type=str, value_type=bytes, value_serializer="raw")
totals = app.topic(f"{app.conf.name}-totals", key_type=str)
visits_by_page = app.Table("visits-by-page", default=int)


@app.agent(visits)
async def count_visits(stream):
    async for page, _ in stream.items():
        visits_by_page[page] += 1
        await totals.send(key=page, value=visits_by_page[page])


@dlq.handler(f"orders-{app.conf.name}", retry=["200ms", "1s"], decode="json")
async def charge(record: Record) -> None:
    if record.attempt <= record.data.get("declines", 0):
        raise ConnectionError("the card was declined")
    record.send(f"{app.conf.name}-receipts", json.dumps({"order": record.data["order"]}), key=record.key)
