"""The console's pages over 1,000,000 dead letters: while it loads them, and once it is warm."""

import html
import re
import secrets
import sys
import time
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlencode

from benchmarks import usage
from benchmarks.context import ROOT, BenchmarkContext
from benchmarks.scenarios import backlog
from devtools.processes import ChildProcess, find_free_ports, wait_for

_REQUESTS_PER_REPEAT = 3  # of each page, for each repeat


def run_scenario(context: BenchmarkContext) -> dict[str, float]:
    """Reports the maximum latency of each page."""
    fixture = backlog.build_backlog(context, "dead")
    directory, (port,), topic = fixture.service.datadir.parent, find_free_ports(1), fixture.service.topic
    command = [sys.executable, "-m", "topology", "console", "--config", directory / "dlq.toml", "--port", str(port)]
    token = secrets.token_hex(16)
    environment = {"XDG_CACHE_HOME": str(directory / "cache"), "DLQ_CONSOLE_TOKEN": token}
    with ChildProcess(command, directory / "console.log", cwd=ROOT, env=environment) as console:
        wait_for(lambda: console.check_running() or "The console is at" in console.read_log_tail(), "the console")
        cookie = _sign_in(port, token)
        metrics = {"dead_letters": max(fixture.peak_mb), **_time_initial_load(port, cookie, f"/dead?topic={topic}")}
        for name, path in _find_page_paths(port, cookie, topic).items():
            metrics[f"{name}_ms"] = max(
                _get_page(port, cookie, path)[0] for _ in range(_REQUESTS_PER_REPEAT * context.repeats)
            )
        return metrics | {"peak_mb": usage.read_peak_mb(console.pid)}


def _sign_in(port: int, token: str) -> str:
    """Returns the value for the Cookie header."""
    headers = {"Origin": f"http://127.0.0.1:{port}", "Content-Type": "application/x-www-form-urlencoded"}
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("POST", "/sign-in", urlencode({"name": "benchmark", "token": token}), headers)
        return connection.getresponse().headers["Set-Cookie"].partition(";")[0]


def _get_page(port: int, cookie: str, path: str) -> tuple[float, str]:
    start_time = time.monotonic()
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("GET", path, headers={"Cookie": cookie})
        response = connection.getresponse()
        page = response.read().decode()
    if response.status != 200:
        raise RuntimeError(f"GET {path} returned {response.status}: {page[-1500:]}")
    return 1000 * (time.monotonic() - start_time), page


def _time_initial_load(port: int, cookie: str, path: str) -> dict[str, float]:
    start_time, max_latency_ms, progress_values = time.monotonic(), 0.0, set()

    def is_loaded() -> bool:
        nonlocal max_latency_ms
        latency_ms, page = _get_page(port, cookie, path)
        max_latency_ms = max(max_latency_ms, latency_ms)
        progress_values.update(re.findall(r'<progress value="(\d+)"', page))
        return 'data-page="loading"' not in page

    wait_for(is_loaded, "the console to load", timeout=900, interval_seconds=0.25)
    return {
        "load_seconds": time.monotonic() - start_time,
        "progress_steps_shown": len(progress_values),
        "while_loading_ms": max_latency_ms,
    }


def _find_page_paths(port: int, cookie: str, topic: str) -> dict[str, str]:
    def find_link(path: str, attribute: str) -> str:
        if not (match := re.search(f'{attribute} href="(.*?)"', _get_page(port, cookie, path)[1])):
            raise RuntimeError(f"{path} has no link with {attribute}.")
        return html.unescape(match[1])

    list_path = f"/dead?topic={topic}"
    record_path = find_link(list_path, 'class="row"')
    return {
        "overview": "/",
        "causes": "/causes",
        "one_cause": find_link("/causes", 'class="row"'),
        "list": list_path,
        "list_next_page": find_link(list_path, 'rel="next"'),
        "list_last_partition": f"{list_path}&order=source&partitions=5",
        # These match nothing, so they scan every row.
        "filter_by_key": f"{list_path}&key=absent",
        "filter_by_reason": f"{list_path}&reason=absent",
        "filter_by_time": f"{list_path}&before=2001-01-01",
        "search_step": f"{list_path}&q=absent",
        "record": record_path,
        "repair": f"{record_path}/repair",
        "archive": f"/archive?topic={topic}",
        "redrives": "/jobs",
        "audit": "/audit",
    }
