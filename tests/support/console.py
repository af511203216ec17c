"""Starts `dlq console` and sends it HTTP requests."""

import html
import re
from http.client import HTTPConnection
from types import SimpleNamespace
from urllib.parse import urlencode, urlsplit

MARKUP = """</textarea></pre>"'><b id=injected>{{7*7}}&amp;</b>"""
TOKEN = "0123456789abcdef0123456789abcdef"


class Console:
    def __init__(self, service, *options, env=None):
        self._service = service
        self.log = service.directory / f"console-{len(list(service.directory.glob('console-*')))}.log"
        with self.log.open("wb") as log:
            self.process = service.spawn("topology", "console", "--port", 0, *options, env=env, stderr=log)
        self.link = service.wait_until(lambda: re.search(r"(http://\S+)\n", self.log.read_text()), "the console")[1]
        self.url, _, query = self.link.partition("?")
        self.origin = self.url.rstrip("/")
        self.cookie = None  # sent with each request, unless it has a Cookie argument
        if query:
            self.cookie = get_cookie(self.request(f"/?{query}"))

    def request(self, path, form=None, **headers):
        """POST `form`, or GET if it is None. In `headers`, `_` in a name means `-`, and None omits the header."""
        if form is not None:
            headers = {"Origin": self.origin, "Content_Type": "application/x-www-form-urlencoded", **headers}
        headers = {"Cookie": self.cookie, **headers}
        request_headers = {name.replace("_", "-"): value for name, value in headers.items() if value is not None}
        connection = HTTPConnection(urlsplit(self.url).netloc, timeout=60)
        connection.request(
            "GET" if form is None else "POST", path, form and urlencode(form, doseq=True), request_headers
        )
        response = connection.getresponse()
        raw = response.read().decode()
        connection.close()
        return SimpleNamespace(status_code=response.status, headers=response.headers, raw=raw, text=html.unescape(raw))

    def wait_for_text(self, path, expected_text, **headers):
        return self._service.wait_until(
            lambda: expected_text in (response := self.request(path, **headers)).text and response, expected_text
        )

    def submit_and_wait(self, path, form, expected_text, **headers):
        response = self.request(path, form, **headers)
        assert response.status_code == 303, response.text
        return self.wait_for_text(response.headers["Location"], expected_text, **headers)

    def plan_and_confirm(self, plan, **fields):
        """Request `plan` and confirm it as its page would. Returns the path and the fields of the confirmation."""
        page = self.submit_and_wait("/plans", plan, "Nothing has changed yet")
        path, form_html = re.search(r'action="(/jobs/plan-\w+)"(.*?)</form>', page.raw, re.DOTALL).groups()
        form = get_hidden_fields(form_html) | fields
        self.submit_and_wait(path, form, ">done<")
        return path, form


def get_cookie(response):
    return response.headers["Set-Cookie"].partition(";")[0]


def get_hidden_fields(raw):
    return {name: html.unescape(value) for name, value in re.findall(r'"hidden" name="(\w+)" value="(.*?)"', raw)}


def get_partition_ids(response):
    return re.findall(r'class="row" href="/records/([^"?]+)', response.raw)
