"""The demo, which needs no broker."""

import json
import os
import shlex
import subprocess
import sys
import urllib.request
from pathlib import Path

from tests.support.waiting import wait_until

DLQ_COMMAND = [sys.executable, "-m", "topology"]
EXPECTED_SUMMARY = "20 orders = 18 passed + 2 recovered = 20 invoices."


def test_demo_runs_its_scenario_and_removes_its_files(tmp_path):
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    result = subprocess.run(
        [*DLQ_COMMAND, "demo"], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stdout + result.stderr
    for expected_text in (
        "1 recovered in a retry tier",
        "dead (exhausted)",
        '"amount": "12,50"',
        "fix-comma is done",
        EXPECTED_SUMMARY,
    ):
        assert expected_text in result.stdout
    assert not list(tmp_path.iterdir())


def test_demo_with_keep_serves_the_cli_and_the_console_and_cleans_up(tmp_path):
    environment = {**os.environ, "TMPDIR": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    environment["DLQ_CONSOLE_TOKEN"] = "the token of another console"
    with subprocess.Popen([*DLQ_COMMAND, "demo", "--keep"], env=environment, stdout=subprocess.PIPE, text=True) as demo:
        try:
            config = shlex.split(next(line for line in demo.stdout if "--config" in line))[-2]
            link = next(line for line in demo.stdout if "The console is at" in line).split()[-1]
            url, _, token = link.partition("?token=")
            assert token
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor())
            with opener.open(link, timeout=60) as response:
                assert (response.url, b"Sign out" in response.read()) == (url, True)
            assert token not in Path(config).with_name("console.log").read_text()

            def get_error_types():
                stdout = subprocess.check_output(
                    [*DLQ_COMMAND, "--config", config, "groups", "--json"], env=environment
                )
                return {json.loads(line)["error_type"] for line in stdout.splitlines()}

            wait_until(lambda: len(get_error_types()) >= 2, "two causes")
        finally:
            demo.terminate()
        assert demo.wait(60) == 0
    assert not Path(config).exists()
