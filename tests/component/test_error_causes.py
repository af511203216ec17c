"""Which errors share a fingerprint, and what their traces hold."""

import asyncio
import errno
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import aiohttp
import httpx
import msgspec
import pydantic
import pytest
import requests

from topology import Fatal
from topology.testing import Harness


def collect_errors(handler, values, **settings):
    with Harness(handler, retry=[], **settings) as harness:
        for value in values:
            harness.send(str(value).encode())
        assert len(harness.dead_letters) == len(values)
        return [dead_letter.error for dead_letter in harness.dead_letters]


def group_by_fingerprint(handler, values, **settings):
    groups = {}
    for value, error in zip(values, collect_errors(handler, values, **settings), strict=True):
        groups.setdefault(error.fingerprint, []).append(value)
    return list(groups.values())


class StatusHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(int(self.path.split("/")[1]))

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def server_url():
    with ThreadingHTTPServer(("127.0.0.1", 0), StatusHandler) as server:
        Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def get_with_requests(url):
    with requests.Session() as session:
        session.trust_env = False
        session.get(url).raise_for_status()


def get_with_httpx(url):
    httpx.get(url, trust_env=False).raise_for_status()


def get_with_aiohttp(url):
    async def send_request():
        async with aiohttp.ClientSession() as session, session.get(url) as response:
            response.raise_for_status()

    asyncio.run(send_request())


@pytest.mark.parametrize("is_wrapped", [False, True], ids=["direct", "wrapped"])
@pytest.mark.parametrize("get_url", [get_with_requests, get_with_httpx, get_with_aiohttp])
def test_each_http_status_has_one_fingerprint(server_url, get_url, is_wrapped):
    def handle(record):
        try:
            get_url(f"{server_url}/{record.value.decode()}")
        except Exception as error:
            if is_wrapped:
                raise Fatal("the request failed") from error
            raise

    groups = group_by_fingerprint(handle, ["401/a", "404/a", "503/a", "404/b"])
    assert groups == [["401/a"], ["404/a", "404/b"], ["503/a"]]


class ServiceError(Exception):
    pass


def build_handler(attribute, codes):
    async def handle(record):
        error = ServiceError(record.id)
        setattr(error, attribute, codes[int(record.value)])
        raise error

    return handle


@pytest.mark.parametrize(
    ("attribute", "codes"),
    [
        ("status_code", [404, 503, HTTPStatus.NOT_FOUND]),
        ("status", ["NOT_FOUND", "UNAVAILABLE", "NOT_FOUND"]),
        ("errno", [errno.ENOSPC, errno.EIO, errno.ENOSPC]),
        ("sqlstate", ["23505", "40P01", "23505"]),
    ],
)
def test_each_error_code_has_one_fingerprint(attribute, codes):
    assert group_by_fingerprint(build_handler(attribute, codes), range(3)) == [[0, 2], [1]]


def test_code_in_the_middle_of_a_chain_is_part_of_the_fingerprint():
    async def handle(record):
        error = OSError(int(record.value), "failed")
        error.__cause__ = KeyError("root")
        raise Fatal("wrapper") from error

    assert len(group_by_fingerprint(handle, [errno.ENOSPC, errno.EIO])) == 2


def test_status_that_is_not_a_code_does_not_change_the_fingerprint():
    codes = [None, "order 17 failed", "ord-17", 1_700_000_000, 10**5000, 1.5, True, object(), {"id": 1}, b"404"]
    assert len(group_by_fingerprint(build_handler("status", codes), range(len(codes)))) == 1


def test_per_record_code_makes_a_bounded_number_of_fingerprints():
    async def handle(record):
        raise OSError(1000 + int(record.value), "failed")

    assert len(group_by_fingerprint(handle, range(100), breaker=False)) == 33


def test_error_whose_attributes_raise_is_described():
    class BrokenError(Exception):
        def __getattr__(self, name):
            raise SystemExit(name)

    async def handle(record):
        raise BrokenError("the message")

    assert [error.message for error in collect_errors(handle, [1])] == ["the message"]


class PydanticOrder(pydantic.BaseModel):
    amount: int


class MsgspecOrder(msgspec.Struct):
    amount: int


@pytest.mark.parametrize("in_handler", [False, True], ids=["decode", "handler"])
@pytest.mark.parametrize("model", [PydanticOrder, MsgspecOrder])
def test_missing_field_and_invalid_json_have_one_fingerprint_each(model, in_handler):
    async def handle(record):
        if model is PydanticOrder:
            model.model_validate_json(record.value)
        msgspec.json.decode(record.value, type=model)

    settings = {} if in_handler else {"decode": model}
    groups = group_by_fingerprint(handle, ["{}", "{", '{"id": 2}', "<xml>"], **settings)
    assert groups == [["{}", '{"id": 2}'], ["{", "<xml>"]]


def test_notes_follow_their_exception_in_the_trace_and_do_not_change_the_fingerprint():
    async def handle(record):
        cause, error = KeyError("sku"), ValueError("bad order")
        cause.add_note("in the price list")
        error.add_note(f"tenant {record.value.decode()}")
        error.add_note("second note")
        raise error from cause

    first, second = collect_errors(handle, ["a", "b"])
    assert "KeyError: 'sku'\nin the price list\n" in first.trace
    assert first.trace.endswith("ValueError: bad order\ntenant a\nsecond note\n")
    assert (first.message, first.fingerprint) == ("bad order", second.fingerprint)


@pytest.mark.parametrize(
    "notes", [["é" * 10**6] * 1000, ["\ud800", None], "text", 5], ids=["long", "bad", "str", "int"]
)
def test_any_notes_give_a_bounded_trace_that_keeps_the_error(notes):
    (error,) = collect_errors(build_handler("__notes__", [notes]), [0])
    assert error.trace.partition(f"ServiceError: {error.message}\n")[2]
    assert len(error.trace.encode()) < 3000
