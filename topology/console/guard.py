"""Request authorization, security headers, and sign-in and sign-out."""

import re
import time

from aiohttp import web
from aiohttp.typedefs import Handler

from topology.client.commands import get_operator_name
from topology.console.access import get_cookie_name
from topology.console.forms import read_form
from topology.console.peer import get_peer_uid
from topology.console.render import ACCESS_KEY, IDENTITY_KEY, SESSIONS_KEY, render_page
from topology.console.sessions import SESSION_SECONDS

SIGN_IN_PATH, SIGN_OUT_PATH = "/sign-in", "/sign-out"
TOKEN_PARAMETER = "token"

_LOCAL_PATH = re.compile(r"/(?![/\\])[!-~]*")
_RESPONSE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "Cache-Control": "no-store",  # pages hold payloads, which must not outlive an erase on someone's disk
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # with no-referrer, browsers send "Origin: null" with our own forms
    "Server": "faust-dlq",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_RESPONSE_HEADERS)
    if _is_static(request):
        response.headers["Cache-Control"] = "no-cache"


def _is_static(request: web.Request) -> bool:
    return request.match_info.route.name == "static"


def _is_read_request(request: web.Request) -> bool:
    return request.method in ("GET", "HEAD")


def _is_cross_site(request: web.Request) -> bool:
    """True for a cross-site request other than top-level navigation. Another port of this host is cross-site."""
    headers = request.headers
    origin, fetch_site = headers.get("Origin"), headers.get("Sec-Fetch-Site")
    if origin is not None and origin.lower() not in [
        f"{scheme}://{request.host.lower()}" for scheme in ("http", "https")
    ]:
        return True
    if not _is_read_request(request):
        return origin is None or fetch_site not in (None, "same-origin")
    return fetch_site not in (None, "none", "same-origin") and headers.get("Sec-Fetch-Dest") != "document"


def _get_cookie(request: web.Request) -> str:
    return request.cookies.get(get_cookie_name(request.host), "")


def _get_client_uid(request: web.Request) -> int | None:
    peer, local = request.get_extra_info("peername"), request.get_extra_info("sockname")
    return get_peer_uid(peer[:2], local[:2]) if peer and local else None


def _get_identity(request: web.Request) -> str | None:
    access = request.app[ACCESS_KEY]
    if access.identity_header and access.is_trusted_proxy(request.remote):
        # If the header is repeated, the client supplied one of the values, so neither is trusted.
        names = request.headers.getall(access.identity_header, [])
        if len(names) == 1 and names[0].strip():
            return names[0].strip().encode(errors="replace").decode()[:200]
    return request.app[SESSIONS_KEY].get_identity(_get_cookie(request), _get_client_uid(request), time.time())


@web.middleware
async def authorize_request(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Check the Host, origin and identity. A rejection reveals nothing about the app."""
    access = request.app[ACCESS_KEY]
    if not access.is_allowed_host(request.headers.get("Host", "")):
        raise web.HTTPForbidden(text="This Host name is not allowed. Start the console with --allow-host NAME.")
    if _is_cross_site(request):
        raise web.HTTPForbidden(text="This request came from another site. A proxy must pass on the Host header.")
    if _is_static(request) or request.path in (SIGN_IN_PATH, SIGN_OUT_PATH):
        return await handler(request)
    if access.has_token and _is_read_request(request) and TOKEN_PARAMETER in request.query:
        return await _sign_in_by_link(request)
    if (identity := _get_identity(request)) is None:
        if not access.has_token:
            raise web.HTTPForbidden(text="This request did not come through the trusted proxy with an identity.")
        return await render_page(
            request, "sign_in", 401, next_path=request.raw_path if _is_read_request(request) else "/"
        )
    request[IDENTITY_KEY] = identity
    if access.read_only and not _is_read_request(request):
        raise web.HTTPForbidden(text="This console is read-only. Act with the dlq command, or through another console.")
    return await handler(request)


def _redirect_locally(path: str) -> web.Response:
    return web.Response(status=303, headers={"Location": path if _LOCAL_PATH.fullmatch(path) else "/"})


def _start_session(request: web.Request, identity: str, next_path: str) -> web.Response:
    sessions, response = request.app[SESSIONS_KEY], _redirect_locally(next_path)
    sessions.delete_session(_get_cookie(request))  # the browser replaces this cookie, so Sign out could not end it
    # Lax, so that a link from another site opens signed in. GET requests change no state.
    response.set_cookie(
        get_cookie_name(request.host),
        sessions.create_session(identity, _get_client_uid(request), time.time()),
        max_age=SESSION_SECONDS,
        httponly=True,
        samesite="Lax",
        secure=request.headers.get("Origin", "").startswith("https:"),
    )
    return response


async def _sign_in_by_link(request: web.Request) -> web.Response:
    """Redirects to the same URL without the token, so that it is in neither the address bar nor a Referer.

    Only a generated token signs in this way: a configured one is long-lived, and needs a name for the audit trail.
    """
    access, next_path = request.app[ACCESS_KEY], str(request.rel_url.without_query_params(TOKEN_PARAMETER))
    if access.generated_token and access.is_valid_token(request.query[TOKEN_PARAMETER]):
        return _start_session(request, get_operator_name(), next_path)
    if access.token or _get_identity(request):
        return _redirect_locally(next_path)
    return await render_page(request, "sign_in", 401, next_path=next_path, is_rejected=True)


async def sign_in(request: web.Request) -> web.StreamResponse:
    access, form = request.app[ACCESS_KEY], await read_form(request)
    name, next_path = form.get("name", "").strip()[:100], form.get("then", "")
    if not (access.is_valid_token(form.get("token", "").strip()) and (name or access.generated_token)):
        return await render_page(request, "sign_in", 401, next_path=next_path, name=name, is_rejected=True)
    return _start_session(request, get_operator_name() if access.generated_token else f"{name} (by token)", next_path)


async def sign_out(request: web.Request) -> web.StreamResponse:
    request.app[SESSIONS_KEY].delete_session(_get_cookie(request))
    response = _redirect_locally("/")
    response.del_cookie(get_cookie_name(request.host))
    return response
