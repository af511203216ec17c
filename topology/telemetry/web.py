"""/metrics, /healthz and /readyz on the Faust worker's web server."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

import faust
from aiohttp.web import Request, Response, UrlDispatcher
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from topology.agents.faust_adapter import run_after_web_setup
from topology.config.app_config import Config
from topology.kafka.admin import PartitionId
from topology.runtime.worker_runtime import WorkerRuntime
from topology.telemetry.metrics import render_metrics

PATH_PREFIX = "/dlq"  # each endpoint is also served under this, in case the app has taken its plain path
_KAFKA_TIMEOUT_SECONDS = 0.5  # for which a request waits for Kafka; a Kubernetes probe times out after 1 s

type _Endpoint = Callable[[], Coroutine[Any, Any, Response]]


class _EndOffsetCache:
    """The end offsets of a worker's source partitions. At most one request to Kafka is in flight."""

    def __init__(self) -> None:
        self._end_offsets: dict[PartitionId, int] | None = None
        self._request: asyncio.Task[None] | None = None

    async def get_end_offsets(self, runtime: WorkerRuntime) -> dict[PartitionId, int] | None:
        """The previous result if Kafka is slow to answer, and None once a request has failed."""
        if runtime.stream_tasks.has_joined:
            if self._request is None or self._request.done():
                self._request = asyncio.create_task(self._refresh(runtime))
            await asyncio.wait([self._request], timeout=_KAFKA_TIMEOUT_SECONDS)
        return self._end_offsets

    async def _refresh(self, runtime: WorkerRuntime) -> None:
        # With the status topic, a worker that has no task also tests its connection.
        partition_ids = [*runtime.stream_tasks.get_open_tasks(), (runtime.config.status_topic_name, 0)]
        self._end_offsets = await runtime.broker.try_get_end_offsets(partition_ids)


class WorkerEndpoints:
    def __init__(
        self, config: Config, get_runtime: Callable[[], WorkerRuntime | None], is_stopping: Callable[[], bool]
    ) -> None:
        """`get_runtime` returns None until the worker has connected to Kafka."""
        self._app, self._get_runtime, self._is_stopping = config.app, get_runtime, is_stopping
        self._cache = _EndOffsetCache()

    async def get_metrics(self) -> Response:
        runtime = self._get_runtime()
        body = render_metrics(self._app, runtime, await self._cache.get_end_offsets(runtime) if runtime else None)
        return Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def get_liveness(self) -> Response:
        """Tests only the event loop: a fatal error ends the process, and a restart would not bring Kafka back."""
        return Response(text="ok\n")

    async def get_readiness(self) -> Response:
        runtime = self._get_runtime()
        if self._is_stopping():
            reason = "The worker is stopping."
        elif runtime is None or not runtime.stream_tasks.has_joined:
            reason = "The worker has not joined its group yet."
        elif await self._cache.get_end_offsets(runtime) is None:
            reason = "Kafka does not answer."
        elif not runtime.stream_tasks.is_ready:
            reason = "The worker is restoring its partitions."
        else:
            return Response(text="ok\n")
        return Response(text=f"{reason}\n", status=503)


def add_endpoints(app: faust.App, endpoints: WorkerEndpoints) -> None:
    """A path that the app already serves is left to the app."""
    loop = asyncio.get_running_loop()
    routes = {"/metrics": endpoints.get_metrics, "/healthz": endpoints.get_liveness, "/readyz": endpoints.get_readiness}

    async def handle_request(endpoint: _Endpoint, request: Request) -> Response:
        # With web_in_thread the server has its own event loop, and the worker's state is not thread-safe.
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(endpoint(), loop))

    def add_routes(router: UrlDispatcher) -> None:
        app_paths = {resource.canonical for resource in router.resources()}
        for path, endpoint in routes.items():
            for free_path in {path, PATH_PREFIX + path} - app_paths:
                router.add_get(free_path, partial(handle_request, endpoint))

    run_after_web_setup(app, add_routes)
