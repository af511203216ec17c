"""An app `billing` on InMemoryRuntime, with a handler of `orders` that fails as each record's value specifies."""

import json
from collections import Counter
from contextlib import asynccontextmanager

from topology import Fatal
from topology.config.app_config import parse_config
from topology.formats.status import Ledger
from topology.testing.in_memory_runtime import InMemoryRuntime

PARTITION_0, PARTITION_1 = ("orders", 0), ("orders", 1)


class InMemoryApp(InMemoryRuntime):
    def __init__(self, partition_count, settings):
        self.sent_count = 0
        self.call_hooks = []  # each is called with the record, in one of the next handler calls

        async def handle_order(record):
            order = json.loads(record.value)
            record.send("invoices", str(order["number"]))
            if self.call_hooks:
                self.call_hooks.pop(0)(record)
            if not record.redrives:
                if order["is_fatal"]:
                    raise Fatal("the order is invalid")
                if record.attempt <= order["failure_count"]:
                    raise ConnectionError("the gateway is unreachable")

        settings = {"handler": handle_order, "retry": ["1s", "30s"], **settings}
        super().__init__(parse_config({"app": "billing"}, {"orders": settings}), partition_count)

    def append_order(self, partition=0, *, failure_count=0, is_fatal=False, key=None):
        """Returns the order's number. Its replay always succeeds."""
        number, self.sent_count = self.sent_count, self.sent_count + 1
        value = json.dumps({"number": number, "failure_count": failure_count, "is_fatal": is_fatal})
        self.broker.append(("orders", partition), value.encode(), key)
        return number

    async def send_order(self, partition=0, **options):
        self.append_order(partition, **options)
        await self.run_until_idle()

    async def send_command(self, command, **fields):
        """Returns the command's job."""
        partition_id = self.config.control_topic_name, 0
        job_id = f"command-{len(self.broker.partitions[partition_id])}"
        body = json.dumps({"command": command, "id": job_id, "topic": "orders", **fields})
        offset = self.broker.append(partition_id, body.encode())
        await self.run_until_idle()
        return self.worker.status_view.get_reply(job_id, offset)

    async def redrive_all(self, target="source"):
        return await self.send_command("redrive", all=True, rate=0, target=target)

    def count_outputs(self):
        """The number of committed outputs, by order number."""
        return Counter(int(output.value) for output in self.broker.outputs)

    def get_ledger(self):
        return sum((task.metadata.ledger for task in self.worker.stream_tasks.get_open_tasks().values()), Ledger())


@asynccontextmanager
async def run_app(partition_count=1, **settings):
    app = InMemoryApp(partition_count, settings)
    try:
        await app.start()
        yield app
    finally:
        app.stop()
        app.delete_state()
