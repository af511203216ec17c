"""Handlers of pages that need only the status topic, and so never wait for a dead letter cache."""

from asyncio import to_thread
from collections.abc import Callable
from typing import Any

import msgspec
from aiohttp import web

from topology.client import commands, jobs, plans
from topology.client.session import Session
from topology.client.status import get_causes
from topology.client.trends import get_trend_points
from topology.console.forms import get_choice, get_fields, get_integer
from topology.console.render import STATE_KEY, build_url, render_page
from topology.errors import UserError
from topology.formats.commands import SELECTORS
from topology.formats.status import Job
from topology.policy.job_progress import REASON_OUTDATED
from topology.utils.durations import parse_duration

_PAGE_SIZE = 50
_SPANS = ("1h", "6h", "24h", "7d")


async def show_overview(request: web.Request) -> web.Response:
    state, span = request.app[STATE_KEY], get_choice(request.query, "span", _SPANS)
    session, status = state.session, state.status

    def read_trends_and_causes() -> dict[str, Any]:
        span_ms = parse_duration(span)
        return {
            "trends": {
                name: get_trend_points(session, name, topic, status.at, span_ms)
                for name, topic in status.topics.items()
            },
            "causes": {name: get_causes(session, name) for name in status.topics},
        }

    return await render_page(
        request, "overview", status=status, span=span, spans=_SPANS, **await to_thread(read_trends_and_causes)
    )


def _paginate[T](request: web.Request, rows: list[T]) -> dict[str, Any]:
    row_offset, parameters = get_integer(request.query, "skip") or 0, get_fields(request.query, ("topic", "closed"))
    path, next_offset = request.path[1:], row_offset + _PAGE_SIZE
    return {
        "rows": rows[row_offset:next_offset],
        "total": len(rows),
        "topic": parameters.get("topic"),
        "previous": build_url(path, **parameters, skip=max(0, row_offset - _PAGE_SIZE) or None) if row_offset else None,
        "next": build_url(path, **parameters, skip=next_offset) if next_offset < len(rows) else None,
    }


async def list_causes(request: web.Request) -> web.Response:
    closed = "closed" in request.query
    cause_groups = await to_thread(
        get_causes, request.app[STATE_KEY].session, request.query.get("topic"), include_closed=closed
    )
    return await render_page(request, "causes", closed=closed, **_paginate(request, cause_groups))


async def _render_job_list(request: web.Request, read_jobs: Callable[[Session, str | None], list[Job]]) -> web.Response:
    found_jobs = await to_thread(read_jobs, request.app[STATE_KEY].session, request.query.get("topic"))
    return await render_page(
        request,
        "jobs",
        is_audit=read_jobs is jobs.list_audit_trail,
        describe_shortfall=jobs.describe_shortfall,
        **_paginate(request, found_jobs),
    )


async def list_redrives(request: web.Request) -> web.Response:
    return await _render_job_list(request, jobs.list_jobs)


async def list_audit_trail(request: web.Request) -> web.Response:
    return await _render_job_list(request, jobs.list_audit_trail)


async def show_job(request: web.Request) -> web.Response:
    """With the parameter `at`, wait for the reply to the command at that offset of the control topic."""
    session, job_id, offset = request.app[STATE_KEY].session, request.match_info["id"], get_integer(request.query, "at")
    if offset is None:
        try:
            job = await to_thread(jobs.get_job, session, job_id)
        except UserError as error:
            return await render_page(request, "error", 404, title="No such job", message=str(error))
    elif reply := await to_thread(commands.get_reply, session, commands.CommandHandle(job_id, offset)):
        job = reply
    else:
        is_planning, is_unacknowledged = job_id.startswith("plan-"), "unacknowledged" in request.query
        return await render_page(
            request, "waiting", id=job_id, is_planning=is_planning, is_unacknowledged=is_unacknowledged
        )
    is_plan = job.request is not None and job.request.dry_run
    if is_plan and not commands.is_finished(job):
        return await render_page(request, "waiting", id=job_id, is_planning=True, is_unacknowledged=False)
    fields = msgspec.to_builtins(job.request) if job.request else {}
    cause_groups = await to_thread(get_causes, session, job.topic, include_closed=True) if job.plan else []
    context: dict[str, Any] = {
        "job": job,
        "selection": {name: value for name, value in fields.items() if name in SELECTORS},
        "error_types": {group.fingerprint: group.error_type for group in cause_groups},
    }
    if not is_plan:
        return await render_page(request, "job", shortfall=jobs.describe_shortfall(job), **context)
    command = plans.get_planned_command(job, request.query.get("key"))
    if command.key is not None:
        context["selection"]["key"] = command.key
    context["outdated_count"] = job.left_out.get(REASON_OUTDATED, 0)
    return await render_page(
        request, "plan", command=command, confirmed_job=plans.get_accepted_job(session, command.id), **context
    )
