"""An error suggests a name only for a misspelling of it, never a name with another meaning."""

import json

import pytest

from tests.unit.cli.test_usage import run_dlq
from topology.config.app_config import parse_config
from topology.errors import UserError
from topology.formats.commands import parse_command
from topology.formats.encryption import Keyring
from topology.utils.text import format_suggestion


@pytest.mark.parametrize(
    "arguments",
    [
        "redrive orders --at 12:00",
        "redrive orders --not-before 12:00",
        "redrive orders --date 2027-01-05",
        "redrive orders --no-wait",
        "redrive orders --min-in-flight 5",
        "redrive orders --exclude-outdated",
        "redrive orders --target no-source",
        "export orders -o a.avro --encrypt",
        "pause orders --ids a",
        "unpause orders",
        "unarchive orders",
    ],
)
def test_cli_does_not_suggest_another_meaning(capsys, arguments):
    exit_code, _, stderr = run_dlq(capsys, *arguments.split())
    assert exit_code == 2 and "you mean" not in stderr


@pytest.mark.parametrize(
    "fields", [{"not_before": "2027-01-05T12:00:00Z"}, {"except_ids": []}, {"date": 1}, {"command": "unpause"}], ids=str
)
def test_control_message_error_does_not_suggest_another_meaning(fields):
    with pytest.raises(UserError, match="Known: "):
        parse_command(json.dumps({"command": "redrive", "topic": "orders", "all": True, **fields}).encode(), Keyring())


@pytest.mark.parametrize("name", ["min_dead", "no_retry", "non_fatal", "min_age"])
def test_setting_error_does_not_suggest_another_meaning(name):
    with pytest.raises(UserError, match="Known: "):
        parse_config({"app": "a", "topics": {"orders": {"handler": "a:b", name: 1}}})


@pytest.mark.parametrize(
    ("name", "choices"),
    [("orders-v2", ["orders-v1"]), ("orders.eu", ["orders.us"]), ("orderss", ["orders", "ordersx"]), ("", ["a"])],
)
def test_similar_or_ambiguous_name_is_not_suggested(name, choices):
    assert format_suggestion(name, choices).startswith("Known: ")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("dryRun", "dry_run"),
        ("dry-rnu", "dry_run"),
        ("keys", "key"),
        ("retries", "retry"),
        ("befor", "before"),
        ("bbefore", "before"),
        ("befure", "before"),
    ],
)
def test_misspelled_name_is_suggested(name, expected):
    assert format_suggestion(name, ["before", "dry_run", "key", "retry"]) == f"Did you mean {expected!r}?"
