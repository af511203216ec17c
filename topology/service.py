"""Starts and stops the worker's runtime with its Faust app, and ends the process after a fatal error."""

import asyncio
import logging
import sys
from typing import Any

import faust
import mode

from topology.agents.faust_adapter import StageAgents
from topology.agents.stages import define_stages
from topology.config.app_config import Config
from topology.errors import UserError
from topology.handlers.binding import Binding
from topology.runtime.process import restart_process, start_exit_deadline, tune_garbage_collector
from topology.runtime.worker_runtime import RestartRequiredError, WorkerRuntime, create_kafka_runtime
from topology.state.state_directory import StateDirectory
from topology.telemetry.web import WorkerEndpoints, add_endpoints

log = logging.getLogger("topology.worker")


class WorkerService:
    def __init__(self, app: faust.App, config: Config, bindings: list[Binding]) -> None:
        """Locks the state directory. Raises UserError."""
        self._app, self._config, self._bindings = app, config, bindings
        self._state_directory = StateDirectory(app.conf.datadir / "dlq")
        self._runtime: WorkerRuntime | None = None  # until Kafka has answered
        self._shutdown: asyncio.Task[None] | None = None
        self._exit: asyncio.Task[None] | None = None

    def install(self) -> None:
        """Adds the agents, the HTTP endpoints and a service to the app, which must not have started yet."""
        agents, start_runtime = StageAgents(self._app, define_stages(self._config), self._handle_error), self._start

        class DeadLetterRuntime(mode.Service):
            mundane_level = "debug"  # otherwise "Stopping..." would follow the error that ended the worker

            async def on_start(self) -> None:
                await start_runtime(agents)

        add_endpoints(self._app, WorkerEndpoints(self._config, lambda: self._runtime, lambda: bool(self._shutdown)))
        self._app.service(DeadLetterRuntime)
        self._app.on_before_shutdown.connect(self._stop, weak=False)  # Faust cancels the agents after this

    async def _start(self, agents: StageAgents) -> None:
        try:
            runtime = await create_kafka_runtime(
                self._config, self._bindings, self._state_directory, agents.post_event, self._exit_on_error
            )
        except UserError as error:
            self._exit_on_error(error)
            return
        if self._shutdown is None:
            self._runtime = runtime
            tune_garbage_collector()
            runtime.start()
            runtime.start_periodic_work()

    async def _stop(self, *_: Any, **__: Any) -> None:
        self._shutdown = self._shutdown or asyncio.create_task(self._stop_runtime())
        await asyncio.shield(self._shutdown)

    async def _stop_runtime(self) -> None:
        if self._runtime:
            await self._runtime.stop()
        self._state_directory.close()

    def _handle_error(self, error: BaseException) -> None:
        assert self._runtime is not None  # only the runtime posts events
        self._runtime.handle_error(error)

    def _exit_on_error(self, error: BaseException) -> None:
        async def stop_and_exit() -> None:
            try:
                await self._stop()
            finally:
                prepare_exit(error)
                if isinstance(error, RestartRequiredError):
                    restart_process()
                # Raised in a callback, SystemExit leaves the event loop without being stored in a task.
                asyncio.get_running_loop().call_soon(sys.exit, 1)

        self._exit = self._exit or asyncio.create_task(stop_and_exit())


def prepare_exit(error: BaseException) -> None:
    """Reports why the process ends, and limits how long its exit may take."""
    if isinstance(error, RestartRequiredError):
        log.error("Restarting the worker: %s.", error)
    elif isinstance(error, UserError):
        print(f"error: {error}", file=sys.__stderr__, flush=True)
    else:
        log.critical("The worker stops on an internal error. Nothing uncommitted is lost.", exc_info=error)
    start_exit_deadline(1)
