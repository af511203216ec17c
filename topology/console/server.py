"""The routes, and the server's start and stop."""

import asyncio
import signal
from collections.abc import Callable
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler
from confluent_kafka import KafkaException
from yarl import URL

from topology.client.session import Session
from topology.console import actions, dead_letters, guard, pages, repair
from topology.console.access import AccessPolicy
from topology.console.render import ACCESS_KEY, IDENTITY_KEY, SESSIONS_KEY, STATE_KEY, compile_templates, render_page
from topology.console.sessions import SessionStore
from topology.console.state import ConsoleState, KafkaErrorFormatter
from topology.errors import UserError
from topology.formats.commands import MAX_COMMAND_BYTES

_MAX_FORM_BYTES = 3 * MAX_COMMAND_BYTES  # percent-encoding takes up to 3 bytes per byte
_ROUTES = [
    web.get("/", pages.show_overview),
    web.get("/causes", pages.list_causes),
    web.get("/dead", dead_letters.list_entries),
    web.get("/archive", dead_letters.list_entries),
    web.get("/find", dead_letters.redirect_search),
    web.get("/records/{id:[^/]+}", dead_letters.show_record),
    web.get("/records/{id:[^/]+}/repair", repair.edit_record),
    web.post("/records/{id:[^/]+}/repair", repair.edit_record),
    web.get("/jobs", pages.list_redrives),
    web.get("/jobs/{id}", pages.show_job),
    web.post("/jobs/{id}", actions.confirm_plan),
    web.get("/audit", pages.list_audit_trail),
    web.post("/plans", actions.create_plan),
    web.post("/commands", actions.submit_command),
    web.post(guard.SIGN_IN_PATH, guard.sign_in),
    web.post(guard.SIGN_OUT_PATH, guard.sign_out),
    web.static("/static", Path(__file__).with_name("static"), name="static"),
]


@web.middleware
async def _refresh_and_handle_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Refresh the status before each authenticated GET, and render errors as pages."""
    state = request.app[STATE_KEY]
    if IDENTITY_KEY in request and request.method == "GET":
        await state.status_refresher.refresh()
    try:
        return await handler(request)
    except UserError as error:
        status_code, title, message = 400, "The request failed", str(error)
    except KafkaException as error:
        status_code, title, message = 503, "Kafka does not answer", state.format_kafka_error(error)
    except web.HTTPNotFound:
        status_code, title, message = 404, "No such page", "The URL may be truncated."
    except web.HTTPRequestEntityTooLarge:
        status_code, title, message = 413, "Too large", f"A command holds at most {MAX_COMMAND_BYTES >> 20} MiB."
    if IDENTITY_KEY not in request:
        return web.Response(status=status_code, text=title)
    return await render_page(request, "error", status_code, title=title, message=message)


def serve(
    session: Session,
    access: AccessPolicy,
    port: int,
    format_kafka_error: KafkaErrorFormatter,
    on_ready: Callable[[str], None],
) -> None:
    """Serve until SIGINT or SIGTERM. `on_ready` gets the URL, which signs in if the token is generated."""
    compile_templates()
    app = web.Application(
        middlewares=[guard.authorize_request, _refresh_and_handle_errors], client_max_size=_MAX_FORM_BYTES
    )
    app[ACCESS_KEY], app[STATE_KEY], app[SESSIONS_KEY] = (
        access,
        ConsoleState(session, format_kafka_error),
        SessionStore(),
    )
    app.on_response_prepare.append(guard.add_headers)
    app.add_routes(_ROUTES)
    try:
        asyncio.run(_run_server(app, access.host, port, on_ready))
    finally:
        app[STATE_KEY].close()


async def _run_server(app: web.Application, host: str, port: int, on_ready: Callable[[str], None]) -> None:
    # No access log: a URL can contain the token, a record's key, or search terms from payloads.
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=2)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise UserError(f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --port.") from None
        refresh_task = asyncio.create_task(app[STATE_KEY].refresh_periodically())
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(signal_number, refresh_task.cancel)
        address, bound_port = runner.addresses[0][:2]
        query = {guard.TOKEN_PARAMETER: token} if (token := app[ACCESS_KEY].generated_token) else None
        on_ready(str(URL.build(scheme="http", host=address, port=bound_port, path="/", query=query)))
        await asyncio.wait([refresh_task])
        if not refresh_task.cancelled():
            refresh_task.result()
    finally:
        await runner.cleanup()
