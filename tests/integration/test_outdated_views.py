"""Outdated dead letters in the CLI and the console. The test writes the index header as a task would."""

import json

import pytest

from tests.support.console import Console, get_hidden_fields, get_partition_ids
from tests.support.dead_letter_topics import open_dlq_topics
from topology.client.export import read_export
from topology.formats.envelope import Closed

NOTICE = "A later record of its key has passed"

dlq_topics = pytest.fixture(open_dlq_topics, name="dlq_topics")


@pytest.fixture(autouse=True)
def put_entries(dlq_topics):
    """Dead letter 2 is rewritten as outdated after it was cached. Archived entry 6 is outdated too."""
    for offset in (0, 2):
        dlq_topics.put_entry(offset)
    assert dlq_topics.list_offsets(outdated=True) == []
    dlq_topics.put_entry(2, outdated=True)
    for offset in (4, 6):
        dlq_topics.put_entry(offset, "archive", outdated=offset == 6, closed=Closed("skip", "me", 1, "why", "c1"))
    assert (dlq_topics.list_offsets(outdated=True), dlq_topics.list_offsets(archived=True, outdated=True)) == ([2], [6])


def test_cli_marks_and_selects_outdated_entries(dlq_topics):
    service, topic = dlq_topics.service, dlq_topics.topic
    for options in ([], ["--archived"]):
        listing = service.run_cli("list", topic, *options)
        assert ["outdated" in line for line in listing.stdout.splitlines()] == [False, False, True]
        assert NOTICE in listing.stderr
    assert [NOTICE in service.run_cli("show", dlq_topics.get_id(offset)).stdout for offset in (0, 2)] == [False, True]
    assert json.loads(service.run_cli("show", dlq_topics.get_id(2), "--json").stdout)["outdated"] is True

    lines = service.run_cli("list", topic, "--json").stdout
    assert [json.loads(line)["outdated"] for line in lines.splitlines()] == [False, True]
    (service.directory / "list.jsonl").write_text(lines)
    assert list(read_export(service.directory / "list.jsonl")) == list(service.read_envelopes().values())
    service.run_cli("export", topic, "--outdated", "-o", "outdated.jsonl")
    assert [envelope.id for envelope in read_export(service.directory / "outdated.jsonl")] == [dlq_topics.get_id(2)]


def test_console_marks_and_selects_outdated_entries(dlq_topics):
    console, path = Console(dlq_topics.service), f"/dead?topic={dlq_topics.topic}"
    assert len(get_partition_ids(console.wait_for_text(path, NOTICE))) == 2
    filtered = console.wait_for_text(f"{path}&outdated=true", NOTICE)
    assert get_partition_ids(filtered) == [dlq_topics.get_id(2)]
    assert get_hidden_fields(filtered.raw)["outdated"] == "true"  # the plan forms select what the list shows
    assert get_partition_ids(console.wait_for_text(f"/archive?topic={dlq_topics.topic}&outdated=true", NOTICE)) == [
        dlq_topics.get_id(6)
    ]
    records = [console.wait_for_text(f"/records/{dlq_topics.get_id(offset)}", "Provenance").text for offset in (0, 2)]
    assert [NOTICE in text for text in records] == [False, True]
