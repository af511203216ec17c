"""The console's authentication and request checks, over HTTP."""

import os
import re
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

from tests.support.console import TOKEN, Console, get_cookie, get_hidden_fields
from topology.client.commands import get_operator_name

IDENTITY_OPTIONS = ("--identity-header", "X-User")


@pytest.fixture
def configured_service(service):
    service.create_topic()
    service.write_config()
    return service


def test_default_console_refuses_requests_until_its_printed_link_is_opened(configured_service):
    service = configured_service
    console, other = Console(service), Console(service)
    pause = {"command": "pause", "topic": service.topic, "id": "p1"}
    assert (
        console.request("/", Cookie=None).status_code
        == console.request("/commands", pause, Cookie=None).status_code
        == 401
    )
    token, other_token = (item.link.partition("?token=")[2] for item in (console, other))
    assert len(token) >= 32
    for invalid_token in ("", token[:-1], other_token, "%ff"):
        response = console.request(f"/jobs?token={invalid_token}", Cookie=None)
        assert (response.status_code, response.headers["Set-Cookie"], get_hidden_fields(response.raw)) == (
            401,
            None,
            {"then": "/jobs"},
        )
    assert console.request(f"/commands?token={token}", pause, Cookie=None).status_code == 401
    assert console.request("/?token=stale").headers["Location"] == "/"
    assert console.request(f"/%2Fevil.example?token={token}", Cookie=None).headers["Location"] == "/%2Fevil.example"

    by_link = console.request(f"/causes?token={token}&closed=1", Cookie=None)
    assert (by_link.status_code, by_link.headers["Location"]) == (303, "/causes?closed=1")
    assert token not in str(by_link.headers) + by_link.raw
    by_form = console.request("/sign-in", {"token": token, "name": "someone else"}, Cookie=None)
    service.produce([{}])
    service.start_worker()
    service.wait_for_ledger(passed=1)
    for command_id, response in [("p2", by_link), ("p3", by_form)]:
        assert console.request("/commands", pause | {"id": command_id}, Cookie=get_cookie(response)).status_code == 303
        assert service.wait_for_job(command_id).request.by == get_operator_name()
    assert len(service.read_topic(service.control_topic)) == 2
    assert console.log.read_text().count(token) == 1


def test_cookie_is_refused_after_sign_out_by_its_console_a_replica_and_a_restart(configured_service):
    def start_console():
        return Console(configured_service, env={"DLQ_CONSOLE_TOKEN": TOKEN})

    def sign_in(console, **headers):
        return get_cookie(console.request("/sign-in", {"name": "me", "token": TOKEN}, **headers))

    console, replica = start_console(), start_console()
    replaced, unrelated = sign_in(console), sign_in(console)
    cookie = sign_in(console, Cookie=replaced)
    assert console.request("/", Cookie=cookie).status_code == 200
    assert console.request("/sign-out", {}, Cookie=cookie).status_code == 303
    assert [console.request("/", Cookie=item).status_code for item in (cookie, replaced, unrelated)] == [401, 401, 200]
    for other in (replica, start_console()):
        assert other.request("/", Cookie=cookie, Host=urlsplit(console.url).netloc).status_code == 401
    link = console.request(f"/?token={TOKEN}")
    assert (link.headers["Location"], link.headers["Set-Cookie"], console.link) == ("/", None, console.url)


def test_two_consoles_on_one_host_set_different_cookie_names(configured_service):
    consoles = [Console(configured_service, env={"DLQ_CONSOLE_TOKEN": TOKEN}) for _ in range(2)]
    cookies = [get_cookie(console.request("/sign-in", {"name": "me", "token": TOKEN})) for console in consoles]
    assert len({cookie.partition("=")[0] for cookie in cookies}) == 2
    assert [console.request("/", Cookie="; ".join(cookies)).status_code for console in consoles] == [200, 200]


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="needs root on Linux, to change the uid")
def test_cookie_is_refused_from_another_local_user(configured_service):
    console = Console(configured_service, env={"DLQ_CONSOLE_TOKEN": TOKEN})
    cookie = get_cookie(console.request("/sign-in", {"name": "me", "token": TOKEN}))
    script = """if True:
        import encodings.idna, http.client, os, sys
        os.setuid(int(sys.argv[1]))
        connection = http.client.HTTPConnection(sys.argv[2])
        connection.request("GET", "/", headers={"Cookie": sys.argv[3]})
        print(connection.getresponse().status)
    """

    def get_status_as(uid):
        command = [sys.executable, "-c", script, str(uid), urlsplit(console.url).netloc, cookie]
        return int(subprocess.check_output(command, timeout=60))

    assert [get_status_as(uid) for uid in (65534, 0)] == [401, 200]


def test_host_origin_identity_and_read_only_checks_reject_requests(service):
    service.create_topic()
    service.write_config()
    service.produce([{"fatal": True}])
    service.start_worker()
    (service.directory / "token").write_text(TOKEN + "\n")
    default_console = Console(service, "--allow-host", "dlq.example.com")
    read_only = Console(
        service, "--read-only", "--token-file", "token", "--trusted-proxy", "127.0.0.2", *IDENTITY_OPTIONS
    )
    proxied = Console(service, "--trusted-proxy", "127.0.0.1", *IDENTITY_OPTIONS)
    service.wait_for_ledger(dead=1)
    record_path = f"/records/{next(iter(service.read_envelopes()))}"
    pause = {"command": "pause", "topic": service.topic, "id": "p1", "by": "someone else"}

    for host in ("evil.example", "localhost.evil.example:80", "127.0.0.1@evil.example"):
        assert default_console.request("/", Host=host).status_code == 403
        assert default_console.request("/commands", pause, Host=host, Origin=f"http://{host}").status_code == 403
    for origin in ("http://evil.example", "http://127.0.0.1:1", "null", None):
        assert default_console.request("/commands", pause, Origin=origin).status_code == 403
    assert default_console.request("/", Origin="http://evil.example").status_code == 403
    assert default_console.request("/commands", pause, Sec_Fetch_Site="same-site").status_code == 403
    assert default_console.request("/", Sec_Fetch_Site="cross-site", Sec_Fetch_Dest="script").status_code == 403
    assert default_console.request("/", Sec_Fetch_Site="cross-site", Sec_Fetch_Dest="document").status_code == 200
    for host in ("DLQ.example.com:443", "[::1]:9000"):
        cookie = get_cookie(
            default_console.request(default_console.link.removeprefix(default_console.origin), Host=host, Cookie=None)
        )
        assert default_console.request("/", Host=host, Cookie=cookie).status_code == 200
    headers = default_console.wait_for_text(record_path, "Provenance").headers
    assert headers["Cache-Control"] == "no-store"
    assert re.search("default-src 'none'.*frame-ancestors 'none'", headers["Content-Security-Policy"])

    untrusted_response = read_only.request(record_path, X_User="mallory")  # not from the proxy's address
    assert untrusted_response.status_code == 401
    assert "is invalid" not in untrusted_response.text
    assert read_only.request("/sign-in", {"name": "me", "token": TOKEN[:-1]}).status_code == 401
    signed_in = read_only.request("/sign-in", {"name": "me", "token": TOKEN, "then": "//evil.example"})
    assert signed_in.headers["Location"] == "/"
    assert "HttpOnly" in signed_in.headers["Set-Cookie"]
    cookie = get_cookie(signed_in)
    assert "Re-drive…" not in read_only.wait_for_text(record_path, "is invalid", Cookie=cookie).text
    for path in ("/commands", "/plans", "/jobs/plan-1", f"{record_path}/repair"):
        assert "read-only" in (refusal := read_only.request(path, pause, Cookie=cookie)).text
        assert refusal.status_code == 403
    assert TOKEN not in cookie + read_only.log.read_text()
    assert proxied.request("/").status_code == proxied.request("/commands", pause).status_code == 403
    assert not service.read_topic(service.control_topic)

    proxied.submit_and_wait("/commands", pause, "by on-call@example.com", X_User="on-call@example.com")
    assert service.wait_for_job("p1").request.by == "on-call@example.com"
    default_console.process.terminate()
    assert default_console.process.wait(30) == 0
