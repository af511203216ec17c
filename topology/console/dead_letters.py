"""Handlers of the dead letter and archive lists, and of the page of one record."""

from asyncio import to_thread
from typing import Any

from aiohttp import web

from topology.client.display import DisplayFormat, detect_format, format_bytes, unescape_json
from topology.client.listing import Query, get_page
from topology.client.lookup import LookupResult, RecordNotFoundError, lookup_record
from topology.client.status import get_causes
from topology.console.forms import FILTER_FIELDS, build_command, get_choice, get_fields
from topology.console.render import STATE_KEY, build_url, render_page
from topology.errors import UserError
from topology.policy.selection import Selection

_SEARCH_BUDGET_SECONDS = 0.08  # a longer search continues in the next request
_MAX_DISPLAYED_BYTES = 32 << 10
_VALUE_FORMATS: tuple[DisplayFormat, ...] = ("auto", "json", "text", "hex")


async def _render_if_loading(request: web.Request, topic: str) -> web.Response | None:
    state = request.app[STATE_KEY]
    if (progress := await state.get_load_progress(topic)) is None:
        return None
    return await render_page(
        request, "loading", topic=topic, progress=progress, refresh_error=state.get_cache_refresher(topic).error_message
    )


async def list_entries(request: web.Request) -> web.Response:
    state, list_name = request.app[STATE_KEY], request.path[1:]
    parameters = get_fields(request.query, ("topic", "q", "order", *FILTER_FIELDS))
    if "topic" not in parameters:
        if not (topics := state.status.topics):
            raise web.HTTPSeeOther("/")
        raise web.HTTPSeeOther(
            build_url(list_name, topic=max(topics, key=lambda name: topics[name].dead), **parameters)
        )
    if "" in request.query.values():  # drop the form's empty fields, to keep the URL short
        raise web.HTTPSeeOther(build_url(list_name, **parameters))
    topic, cursor = parameters["topic"], request.query.get("cursor")
    if loading_page := await _render_if_loading(request, topic):
        return loading_page
    is_behind = state.is_behind(topic)

    def read_page() -> dict[str, Any]:
        is_newest_first = get_choice(request.query, "order", ("newest", "source")) == "newest"
        selection = Selection.from_command(build_command(request.query, FILTER_FIELDS, command="redrive"))  # never sent
        query = Query(topic, selection, parameters.get("q", ""), list_name == "archive", is_newest_first)
        result_page = get_page(state.session, query, cursor=cursor, time_limit_seconds=_SEARCH_BUDGET_SECONDS)
        rows = [(entry.redacted, entry.is_outdated) for entry in result_page.entries]
        return {"selection": selection, "rows": rows, "next": result_page.next_cursor}

    try:
        context, error_message = await to_thread(read_page), None
    except UserError as error:  # render the filter form again, with the error
        context, error_message = {"selection": Selection(), "rows": [], "next": None}, str(error)
    # While the cache is behind, an empty result may be wrong, so the "catching_up" page polls.
    is_empty = not (context["rows"] or context["next"] or error_message)
    causes = await to_thread(get_causes, state.session, topic, include_closed=True)
    return await render_page(
        request,
        "dead_letters",
        400 if error_message else 200,
        list_name=list_name,
        topic=topic,
        parameters=parameters,
        filters=get_fields(request.query, FILTER_FIELDS),
        cursor=cursor,
        causes=causes,
        cause=next((group for group in causes if group.fingerprint == parameters.get("fingerprint")), None),
        error_message=error_message,
        page="catching_up" if is_behind and is_empty else "dead_letters",
        refresh_error=state.get_cache_refresher(topic).error_message,
        **context,
    )


async def redirect_search(request: web.Request) -> web.Response:
    """Redirect the header's search field to a record if `q` is a record id, and else to a text search."""
    text = get_fields(request.query, ("q",)).get("q", "")
    try:
        request.app[STATE_KEY].session.get_candidate_topics(text)
    except UserError:
        raise web.HTTPSeeOther(build_url("dead", topic=request.query.get("topic"), q=text)) from None
    raise web.HTTPSeeOther(build_url("records", text))


async def find_record(request: web.Request) -> LookupResult | web.Response:
    """Return the record with the path's id, or else a loading or error page."""
    state, record_id = request.app[STATE_KEY], request.match_info["id"]
    if state.status_refresher.error_message:  # `find` would block, and then fail with the same error
        return await render_page(
            request, "error", 503, title="Kafka does not answer", message=state.status_refresher.error_message
        )
    for topic in state.session.get_candidate_topics(record_id):
        if not state.session.get_cache(topic).is_loaded and (loading_page := await _render_if_loading(request, topic)):
            return loading_page
    try:
        return await to_thread(lookup_record, state.session, record_id)
    except RecordNotFoundError as error:
        return await render_page(request, "error", 404, title="Not a dead letter", message=str(error))


async def show_record(request: web.Request) -> web.Response:
    requested_format, show_all = get_choice(request.query, "as", _VALUE_FORMATS), "full" in request.query
    if not isinstance(lookup := await find_record(request), LookupResult):
        return lookup

    def format_value() -> dict[str, Any]:
        entry = lookup.original if "original" in request.query and lookup.original else lookup.entry
        value = entry.redacted.value
        detected_format = detect_format(value or b"")
        display_format = (
            detected_format
            if requested_format == "auto" or (requested_format == "json" and detected_format != "json")
            else requested_format
        )
        is_truncated = not show_all and len(value or b"") > _MAX_DISPLAYED_BYTES
        data = value[:_MAX_DISPLAYED_BYTES] if value and is_truncated and display_format != "json" else value
        text = format_bytes(data, display_format, readable=True)
        # Truncated JSON, or JSON with a lone surrogate, is detected as text.
        if requested_format == "auto" and detected_format == "text":
            text = unescape_json(text)
        return {
            "envelope": lookup.entry.redacted,
            "payload": entry.redacted,
            "is_original": entry is not lookup.entry,
            "value_formats": _VALUE_FORMATS[1 if detected_format == "json" else 2 :],
            "value_format": display_format,
            "text": text[:_MAX_DISPLAYED_BYTES] if is_truncated and display_format == "json" else text,
            "is_truncated": is_truncated,
        }

    return await render_page(request, "record", lookup=lookup, **await to_thread(format_value))
