"""The console's validation of its access options."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("options", "token", "expected_text"),
    [
        (["--host", "0.0.0.0"], None, "anyone who reaches the console"),
        (["--host", ""], None, "anyone who reaches the console"),
        (["--host", "::", "--read-only"], None, "anyone who reaches the console"),
        (["--identity-header", "X-User"], None, "go together"),
        (["--identity-header", "X-User", "--trusted-proxy", "0.0.0.0/0"], None, "every address"),
        (["--allow-host", "https://dlq.example.com/"], None, "takes a name"),
        (["--token-file", "missing"], None, "Cannot read missing"),
        ([], "", "under 16 characters"),
        ([], "hunter2", "under 16 characters"),
    ],
)
def test_unsafe_options_are_refused_before_anything_starts(tmp_path, monkeypatch, options, token, expected_text):
    """`tmp_path` has no dlq.toml, so the console cannot start listening even if the check is missing."""
    monkeypatch.delenv("DLQ_CONSOLE_TOKEN", raising=False)
    if token is not None:
        monkeypatch.setenv("DLQ_CONSOLE_TOKEN", token)
    command = [sys.executable, "-m", "topology", "console", *options]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert expected_text in result.stderr
    assert "hunter2" not in result.stderr
