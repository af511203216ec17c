"""Handlers of forms that send commands. Each form carries its command id, so resubmitting it is idempotent."""

import time
from asyncio import to_thread, wait_for
from collections.abc import Callable
from contextlib import suppress

from aiohttp import web

from topology.client import commands, jobs, plans
from topology.console.forms import FILTER_FIELDS, build_command, get_choice, read_form
from topology.console.render import IDENTITY_KEY, STATE_KEY, build_url
from topology.errors import UserError
from topology.formats.commands import SELECTORS, Command
from topology.formats.status import Job

_PLANNED_COMMANDS = ("redrive", "skip", "archive", "restore")
_IMMEDIATE_COMMANDS = ("pause", "resume", "cancel", "throttle", "classify")
_REPLY_TIMEOUT_SECONDS = 1.5  # then the browser is redirected to a page that polls for the reply


async def wait_for_reply(
    request: web.Request,
    handle: commands.CommandHandle,
    condition: Callable[[Job], bool],
    timeout_seconds: float = _REPLY_TIMEOUT_SECONDS,
) -> Job | None:
    """Return the job once it meets `condition`, or None after `timeout_seconds`, even if a Kafka call blocks."""
    session, deadline = request.app[STATE_KEY].session, time.monotonic() + timeout_seconds

    def poll_reply() -> Job | None:
        with suppress(commands.NoReplyError):
            job = commands.wait_for_reply(
                session, handle, lambda job: condition(job) or time.monotonic() > deadline, timeout_seconds
            )
            return job if condition(job) else None
        return None

    with suppress(TimeoutError):
        return await wait_for(to_thread(poll_reply), timeout_seconds)
    return None


async def send_command(request: web.Request, command: Command) -> commands.CommandHandle:
    """Raises OutcomeUnknown if Kafka does not acknowledge `command` within _REPLY_TIMEOUT_SECONDS."""
    if command.id is None:
        raise UserError("The form has no command id. Reload the page, and try again.")
    return await to_thread(commands.send_command, request.app[STATE_KEY].session, command, _REPLY_TIMEOUT_SECONDS)


async def send_once(request: web.Request, command: Command, success_url: str | None = None) -> web.Response:
    """Send `command` unless it has run. Redirect to `success_url` if it is done in time, else to its job's page."""
    session, command_id = request.app[STATE_KEY].session, command.id or ""
    if (
        existing_job := plans.get_accepted_job(session, command_id)
    ) and existing_job.digest == command.compute_digest():
        raise web.HTTPSeeOther(success_url or build_url("jobs", existing_job.id))
    previous_reply = commands.get_reply(session, commands.CommandHandle(command_id, -1))
    try:
        handle = await send_command(request, command)
    except commands.CommandOutcomeUnknownError:
        min_offset = previous_reply.offset + 1 if previous_reply else 0
        raise web.HTTPSeeOther(build_url("jobs", command_id, at=min_offset, unacknowledged="true")) from None
    reply = await wait_for_reply(request, handle, lambda _: True)
    is_done = reply is not None and reply.state == "done"
    raise web.HTTPSeeOther(success_url if success_url and is_done else build_url("jobs", handle.id, at=handle.offset))


async def create_plan(request: web.Request) -> web.Response:
    form = await read_form(request)
    field_names = ("topic", "all", "ids", "limit", "target", "force", "include_outdated", *FILTER_FIELDS)
    command = build_command(
        form, field_names, command=get_choice(form, "command", _PLANNED_COMMANDS), by=request[IDENTITY_KEY]
    )
    if not command.get_set_fields() & SELECTORS:
        raise UserError("No row is selected. Go back and select some, or use the buttons that act on all that match.")
    handle = await to_thread(plans.request_plan, request.app[STATE_KEY].session, command)
    raise web.HTTPSeeOther(build_url("jobs", handle.id, at=handle.offset, key=command.key))


async def confirm_plan(request: web.Request) -> web.Response:
    state, form = request.app[STATE_KEY], await read_form(request)
    await state.status_refresher.refresh()  # another console may have made the plan
    plan_job = await to_thread(jobs.get_job, state.session, request.match_info["id"])
    if plan_job.command not in _PLANNED_COMMANDS:
        raise UserError(f"The console does not execute a plan to {plan_job.command}. Use the dlq command.")
    submitted = build_command(form, ("id", "why", "rate", "key"), command="redrive")
    command = plans.build_confirmed_command(
        plan_job, submitted.key, id=submitted.id, by=request[IDENTITY_KEY], why=submitted.why, rate=submitted.rate
    )
    return await send_once(request, command)


async def submit_command(request: web.Request) -> web.Response:
    form = await read_form(request)
    field_names = ("id", "topic", "job", "why", "rate", "source_only", "fingerprint", "category", "note")
    command = build_command(
        form, field_names, command=get_choice(form, "command", _IMMEDIATE_COMMANDS), by=request[IDENTITY_KEY]
    )
    if command.fingerprint:
        return await send_once(
            request, command, build_url("dead", topic=command.topic, fingerprint=command.fingerprint)
        )
    return await send_once(request, command, build_url("jobs", command.job) if command.job else "/")
