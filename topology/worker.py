"""`dlq worker`: the Faust app that a `dlq.toml` describes."""

import asyncio
import logging
import socket
from pathlib import Path

import uvloop
from faust import App, Worker

from topology.agents.faust_adapter import get_pending_stop
from topology.app import Topology
from topology.config.loader import load_config
from topology.errors import UserError
from topology.runtime.process import start_exit_deadline

_CANCEL_TIMEOUT_SECONDS = 1.0


def run_worker(config_path: Path, datadir: Path | None, web_port: int, web_host: str, log_level: str) -> int:
    """Runs until SIGTERM or SIGINT, and returns the exit code. Raises UserError."""
    config = load_config(config_path, worker=True)
    _check_port(web_host, web_port)
    asyncio.set_event_loop(loop := uvloop.new_event_loop())
    datadir = (datadir or Path(f"{config.app}-data")).absolute()
    app = App(
        config.app,
        datadir=str(datadir).replace("{", "{{").replace("}", "}}"),
        web_bind=web_host,
        web_port=web_port,
        loop=loop,
        env={},  # Faust would let APP_VERSION, WEB_PORT and some 70 other variables override these
    )
    Topology(app, config_path)
    app.finalize()
    logging.basicConfig(level=log_level.upper(), format="%(asctime)s %(levelname)s %(message)s")
    if log_level.upper() != "DEBUG":  # Faust logs every step of every agent
        for name in ("faust", "mode", "aiohttp.access"):
            logging.getLogger(name).setLevel(logging.WARNING)
    worker = Worker(app, loop=loop, quiet=True, override_logging=False, redirect_stdouts=False)
    worker.spinner = None
    try:
        loop.run_until_complete(worker.start())
        if pending_stop := get_pending_stop(worker):
            loop.run_until_complete(pending_stop)
    finally:
        start_exit_deadline(exit_code := 1 if worker.crash_reason else 0)
        loop.run_until_complete(_stop_tasks(worker))
    return exit_code


async def _stop_tasks(worker: Worker) -> None:
    """Cancels what is left on the event loop, as `asyncio.run` does, but does not wait long for a stuck handler."""
    await worker.stop()
    if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=_CANCEL_TIMEOUT_SECONDS)
    await asyncio.get_running_loop().shutdown_asyncgens()


def _check_port(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot serve metrics on {host}:{port}: {error}. Choose another --web-port.") from None
