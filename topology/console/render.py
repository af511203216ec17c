"""Renders the Jinja templates. Every value is escaped, and no template marks one as safe."""

import asyncio
import re
from collections.abc import Iterator
from functools import partial
from typing import Any
from urllib.parse import quote, urlencode

from aiohttp import web
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from topology.client.commands import generate_command_id
from topology.client.display import (
    OUTDATED_NOTICE,
    escape_unprintable,
    format_bytes_inline,
    truncate_text,
    unescape_json,
)
from topology.client.timestamps import format_time, format_time_span
from topology.client.trends import count_dead_letters_by_hour
from topology.console.access import AccessPolicy
from topology.console.charts import build_charts
from topology.console.sessions import SessionStore
from topology.console.state import ConsoleState
from topology.kafka.clients import now_ms
from topology.utils.text import format_count

ACCESS_KEY = web.AppKey("access", AccessPolicy)
STATE_KEY = web.AppKey("state", ConsoleState)
SESSIONS_KEY = web.AppKey("sessions", SessionStore)
IDENTITY_KEY = web.RequestKey("identity", str)

_JSON_TOKEN = re.compile(r'(?P<name>"(?:[^"\\]|\\.)*+"(?=:))|(?P<string>"(?:[^"\\]|\\.)*+"?)|(?P<plain>[^"]+)')


def build_url(*parts: str, **query: object) -> str:
    path = "/" + "/".join(quote(part, safe=":", errors="replace") for part in parts)
    parameters = {name: value for name, value in query.items() if value not in (None, "")}
    return f"{path}?{urlencode(parameters, safe=':', errors='replace')}" if parameters else path


def _escape_control_characters(value: object) -> object:
    """Make control and bidirectional characters visible, because they could disguise adjacent text.

    Markup (the output of the `e` filter) is left unchanged, so that form values round-trip exactly.
    """
    if isinstance(value, str) and not isinstance(value, Markup):
        return escape_unprintable(value, keep_newlines=True)
    return "" if value is None else value


def _tokenize_json(text: str) -> Iterator[tuple[str | None, str]]:
    return ((token.lastgroup, token[0]) for token in _JSON_TOKEN.finditer(text))


_TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    finalize=_escape_control_characters,
    undefined=StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals |= {
    "build_url": build_url,
    "new_id": generate_command_id,
    "now_ms": now_ms,
    "build_charts": build_charts,
    "deaths_by_hour": count_dead_letters_by_hour,
}
_TEMPLATES.globals["outdated_notice"] = OUTDATED_NOTICE
_TEMPLATES.filters |= {
    "format_number": "{:,}".format,
    "format_count": format_count,
    "format_time": format_time,
    "format_span": format_time_span,
    "format_bytes": partial(format_bytes_inline, readable=True),
    "unescape_json": unescape_json,
    "shorten": truncate_text,
    "tokenize_json": _tokenize_json,
}


def compile_templates() -> None:
    for name in _TEMPLATES.list_templates():
        _TEMPLATES.get_template(name)


async def render_page(request: web.Request, page: str, status_code: int = 200, /, **context: Any) -> web.Response:
    state, access = request.app[STATE_KEY], request.app[ACCESS_KEY]
    base_context = {
        "page": page,
        "status": state.status,
        "refresh_warning": state.status_refresher.warning,
        "refreshed_at_ms": state.status_refresher.refreshed_at_ms,
        "identity": request.get(IDENTITY_KEY),
        "can_act": not access.read_only,
        "can_sign_out": access.has_token,
        "is_token_generated": access.generated_token is not None,
    }
    html = await asyncio.to_thread(_TEMPLATES.get_template(f"{page}.html").render, base_context | context)
    return web.Response(
        body=html.encode(errors="replace"), status=status_code, content_type="text/html", charset="utf-8"
    )
