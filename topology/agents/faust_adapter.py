"""Every use of a private or patched attribute of Faust. `pyproject.toml` limits Faust to the versions that fit."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any

import faust
import mode
from faust.channels import Channel
from mode.utils.queues import FlowControlEvent, ThrowableQueue

from topology.agents.stages import Stage
from topology.tasks.events import Event

AGENT_PREFIX = "dlq."


class _StageChannel(Channel[Any]):
    """Faust suspends and clears the queues of its own channels when its consumer rebalances. This one is exempt."""

    def __init__(self, app: faust.App, *, queue: Any = None, **options: Any) -> None:
        root = options.get("root")
        shared_queue = root.queue if root else ThrowableQueue(flow_control=FlowControlEvent(initially_suspended=False))
        super().__init__(app, queue=shared_queue, **options)


class StageAgents:
    """Registers one Faust agent for each stage, on an in-memory channel of that stage's events."""

    def __init__(self, app: faust.App, stages: list[Stage], on_error: Callable[[BaseException], None]) -> None:
        self._on_error = on_error
        self._channels = {stage.name: _StageChannel(app) for stage in stages}
        for stage in stages:
            app.agent(self._channels[stage.name], name=AGENT_PREFIX + stage.name)(self._create_agent_function(stage))

    def post_event(self, stage: str, event: Event) -> None:
        self._channels[stage].queue.put_nowait(event)

    def _create_agent_function(self, stage: Stage) -> Any:
        async def process_events(stream: Any) -> None:
            async for event in stream:
                try:
                    await stage.handle_event(event)
                except Exception as error:  # Faust would restart the agent without the event, and so lose a batch
                    self._on_error(error)
                del event  # a batch is large, and the next event may be a long time away
                await asyncio.sleep(0)

        return process_events


def run_before_services(app: faust.App, callback: Callable[[], None]) -> None:
    """Calls `callback` when the worker starts. Every module has declared its agents by then, and none has started."""
    list_services = app.boot_strategy.server

    def boot() -> Iterable[mode.ServiceT]:
        callback()
        return list_services()

    app.boot_strategy.server = boot  # type: ignore[method-assign]


def disable_unused_kafka_clients(app: faust.App) -> None:
    """Faust's own consumer and producer serve the app's agents, tables and timers. The stages need neither."""
    if not (app.agents or app.tables or app._app_tasks):
        app.boot_strategy.enable_kafka = False


def run_after_web_setup(app: faust.App, callback: Callable[[Any], None]) -> None:
    """Calls `callback` with the aiohttp router, once the app has added its own routes."""
    add_app_routes = app.on_webserver_init

    def on_webserver_init(web: Any) -> None:
        add_app_routes(web)
        callback(web.web_app.router)

    app.on_webserver_init = on_webserver_init  # type: ignore[method-assign]


def get_pending_stop(worker: faust.Worker) -> asyncio.Future[Any] | None:
    """The shutdown that a signal has started. It may still be running when `worker.start` returns."""
    pending_stop: asyncio.Future[Any] | None = worker._signal_stop_future
    return pending_stop
