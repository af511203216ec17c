"""The public test kit: send records to a handler, advance the clock, send commands and inspect the result."""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

import msgspec

from topology.app import Topology, find_declarations
from topology.config.app_config import Config, Encryption, merge_settings, parse_config
from topology.config.loader import load_config
from topology.errors import UserError
from topology.formats.envelope import Envelope, make_id
from topology.formats.status import Job, Ledger
from topology.record import Send, create_send
from topology.testing.in_memory_broker import TOPIC_ID_HASH
from topology.testing.in_memory_runtime import Call, InMemoryRuntime
from topology.utils.durations import parse_duration

type BytesOrText = bytes | str | None


class Harness:
    """One topic with one partition. Each method returns when all of its effects have happened."""

    def __init__(self, handler: Callable[[Any], Any], topic: str | None = None, **settings: Any) -> None:
        """`settings` are the decorator's. They override those that a decorator has given `handler`."""
        declarations = find_declarations(handler)
        if len(declarations) > 1 and topic not in declarations:
            raise UserError(f"The handler is declared for {', '.join(declarations)}. Pass one of them as `topic`.")
        default_topic, declared = next(iter(declarations.items()), ("source", {}))
        topic = default_topic if topic is None else topic
        settings = merge_settings(declarations.get(topic, declared), settings, {"handler": handler})
        self._start_runtime(parse_config({"app": "test"}, {topic: settings}), topic)

    @classmethod
    def of(cls, app: Topology | str | os.PathLike[str], topic: str) -> Self:
        """With the settings that a worker would use: those of a Topology, or of a `dlq.toml`."""
        config = app.configuration(worker=False) if isinstance(app, Topology) else load_config(Path(app))
        config.require_topic(topic)
        harness = cls.__new__(cls)
        harness._start_runtime(replace(config, topics={topic: config.topics[topic]}, encryption=Encryption()), topic)
        return harness

    def _start_runtime(self, config: Config, topic: str) -> None:
        self.topic, self._topic_names = topic, config.get_topic_names(topic)
        self._runtime = InMemoryRuntime(config)
        # It has its own event loop, so that plain and async tests use it in the same way.
        self._loop = asyncio.new_event_loop()
        thread = threading.Thread(target=self._loop.run_forever, name="dlq-harness", daemon=True)
        thread.start()
        self.close = weakref.finalize(self, _stop_runtime, self._runtime, self._loop, thread)
        self._run_coroutine(self._runtime.start())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run_coroutine(self, coroutine: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def send(
        self,
        value: BytesOrText,
        *,
        key: BytesOrText = None,
        headers: Mapping[str, BytesOrText] | Sequence[tuple[str, BytesOrText]] = (),
        timestamp: int | None = None,
        run: bool = True,
    ) -> str:
        """Puts a record in the source, and returns its id. With `run=False` it waits for the next, as in a backlog."""
        record = create_send(self.topic, value, key, headers)
        offset = self._runtime.broker.append((self.topic, 0), record.value, record.key, record.headers, timestamp)
        if run:
            self._run_coroutine(self._runtime.run_until_idle())
        return make_id(self.topic, 0, offset, TOPIC_ID_HASH)

    def advance(self, duration: str | timedelta) -> None:
        """Moves the clock, and runs each retry at the moment that it is due."""
        self._run_coroutine(self._runtime.run_until_idle())
        self._run_coroutine(self._runtime.advance_clock(parse_duration(duration)))

    def command(self, command: str, **fields: Any) -> Job:
        """Sends a control message, and returns its job as it then stands. Raises UserError if it is rejected."""
        runtime, control_partition = self._runtime, (self._runtime.config.control_topic_name, 0)
        body = {"command": command, "id": f"command-{len(runtime.broker.partitions[control_partition])}", **fields}
        if "job" not in body:
            body["topic"] = self.topic
        offset = runtime.broker.append(control_partition, msgspec.json.encode(body))
        self._run_coroutine(runtime.run_until_idle())
        job = runtime.worker.status_view.get_reply(body["id"], offset)
        if job is None or job.state == "rejected":
            raise UserError(job.message if job else f"{body['id']!r} cannot be the id of a command.")
        return job

    def redrive(self, **fields: Any) -> Job:
        """Every dead letter at no rate limit, unless the fields of a `redrive` command say otherwise."""
        return self.command("redrive", **{"all": True, "rate": 0, **fields})

    def job(self, job_id: str) -> Job | None:
        return self._runtime.worker.status_view.get(Job, job_id)

    @property
    def now(self) -> int:
        return self._runtime.clock.time_ms

    @property
    def attempts(self) -> list[Call]:
        """In the order in which they ended."""
        return list(self._runtime.calls)

    @property
    def outputs(self) -> list[Send]:
        """What successful attempts have sent."""
        return list(self._runtime.broker.outputs)

    @property
    def ledger(self) -> Ledger:
        return self._runtime.get_task((self.topic, 0)).metadata.ledger + Ledger()

    @property
    def paused(self) -> str | None:
        return self._runtime.get_task((self.topic, 0)).pipeline.pause_state.get_reason()

    @property
    def dead_letters(self) -> list[Envelope]:
        """The open ones, in source order."""
        return self._read_compacted(self._topic_names.dlq)

    @property
    def archive(self) -> list[Envelope]:
        return self._read_compacted(self._topic_names.archive)

    def _read_compacted(self, topic: str) -> list[Envelope]:
        latest_values = {message.key(): message.value() for message in self._runtime.broker.partitions[topic, 0]}
        envelopes = [self._runtime.codec.decode(value) for value in latest_values.values() if value is not None]
        return sorted(envelopes, key=lambda envelope: envelope.source.offset)


def _stop_runtime(runtime: InMemoryRuntime, loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
    async def stop_loop() -> None:
        runtime.stop()
        await asyncio.sleep(0)
        loop.call_soon(loop.stop)

    asyncio.run_coroutine_threadsafe(stop_loop(), loop)
    if thread is not threading.current_thread():
        thread.join(5)
    if not loop.is_running():
        loop.close()
    runtime.delete_state()
