"""JSON escapes in search, views, exports and redaction."""

import json

import pytest

from tests.support.console import Console, get_partition_ids
from tests.support.dead_letter_topics import open_dlq_topics
from topology.client.export import read_export
from topology.formats.envelope import Attempt, Error, Header

ORDINARY_TEXT = "Müller 山田\u3000太郎 1\u00a0000 👩\u200d💻 Auf\u200clage"
UNSAFE_JSON = r"\u001b[2J\u009b\u202e\u2028\ud83d \u0022\"\u005c\\u00e9\n"
REDACT = {"redact": {"fields": ["straße", "iban"], "patterns": [r"\+49\d+", r"\w+@example\.com", r"\b\d{16}\b"]}}

dlq_topics = pytest.fixture(open_dlq_topics, name="dlq_topics")


def put_escaped_record(dlq_topics, offset):
    value = f'{{"name": {json.dumps(ORDINARY_TEXT)}, "url": "a\\/b\\u002Bc", "unsafe": "{UNSAFE_JSON}"}}'.encode()
    message = f"invalid {json.dumps({'city': 'Köln'})}"
    dlq_topics.put_entry(
        offset,
        key=json.dumps("Zoë").encode(),
        value=value,
        headers=[Header("user", json.dumps({"name": "José"}).encode())],
        error=Error("ValueError", message, f"Traceback\nValueError: {message}", message, "f0"),
        history=[Attempt(1, 0, 0, dlq_topics.topic, "worker", "ValueError", message)],
    )
    dlq_topics.service.producer.flush()
    return value


def test_search_matches_text_regardless_of_case_normalization_and_escapes(dlq_topics):
    cases = [
        ("MÜLLER", {"value": json.dumps({"name": "Müller"}).encode()}),
        ("山田", {"value": json.dumps({"name": "山田"}).encode()}),
        ("𠮷野", {"value": rb'"\uD842\uDFB7\u91CE"'}),
        ("example.com/a", {"value": rb'"https:\/\/example.com\/a"'}),
        ("+4930", {"value": rb'"\u002B4930"'}),
        ("admin", {"value": rb'"\u0041dmin"'}),
        ('say "hi"', {"value": json.dumps('say "hi"').encode()}),
        ("C:\\temp", {"value": json.dumps("C:\\temp").encode()}),
        ('ä \\"b', {"value": json.dumps('ä "b').encode()}),
        ("s\\u00f8ren", {"value": json.dumps("Søren").encode()}),
        ("STRASSE", {"value": "Straße".encode()}),
        ("οδος", {"value": json.dumps("ΟΔΟΣΤΡΩΜΑ").encode()}),
        ("café", {"value": "cafe\u0301".encode()}),
        ("Åse", {"value": json.dumps({"message": json.dumps({"name": "Åse"})}).encode()}),
        ("Zoë", {"key": json.dumps("Zoë").encode()}),
        ("José", {"headers": [Header("user", json.dumps("José").encode())]}),
        ("Köln", {"error": Error("ValueError", f"invalid {json.dumps('Köln').encode()!r}")}),
        ("Łódź", {"error": Error("ValueError", cause=json.dumps("Łódź"))}),
    ]
    dlq_topics.put_entry(0)  # the first row bypasses the raw-bytes filter
    for offset, (_, fields) in enumerate(cases, 1):
        dlq_topics.put_entry(offset, **fields)
    offsets_by_text = {text: dlq_topics.list_offsets(text) for text, _ in cases}
    assert offsets_by_text == {text: [offset] for offset, (text, _) in enumerate(cases, 1)}


def test_search_decodes_no_envelope_that_lacks_the_text_and_escapes(dlq_topics, monkeypatch):
    for offset in range(0, 200, 2):
        dlq_topics.put_entry(
            offset, value=f'{{"name": "Müller 山田", "n": {offset}}}'.encode().ljust(46)
        )  # 46 encodes as \
    decoded, peek = [], dlq_topics.session.codec.decode_without_key
    monkeypatch.setattr(dlq_topics.session.codec, "decode_without_key", lambda data: decoded.append(data) or peek(data))
    assert dlq_topics.list_offsets("absent") == []
    assert len(decoded) == 4  # the first row of each chunk


def test_cli_shows_escaped_text_and_keeps_json_and_exports_exact(dlq_topics):
    service, topic = dlq_topics.service, dlq_topics.topic
    dlq_topics.put_entry(0)
    value = put_escaped_record(dlq_topics, 2)
    listing = service.run_cli("list", topic, "--search", "müller").stdout
    assert '"Zoë"' in listing and "Köln" in listing
    show_output = service.run_cli("show", dlq_topics.get_id(2)).stdout
    for expected in (ORDINARY_TEXT, '"a/b+c"', UNSAFE_JSON, '"Zoë"', "José", f"{len(value)} bytes"):
        assert expected in show_output
    assert show_output.count("Köln") == 4
    dlq_topics.put_entry(4, value=json.dumps({"name": "Çelik"}).encode())
    service.producer.flush()
    assert '    "name": "Çelik"\n' in service.run_cli("show", dlq_topics.get_id(4)).stdout
    assert value.decode() in service.run_cli("show", dlq_topics.get_id(2), "--as", "text").stdout
    assert json.loads(service.run_cli("list", topic, "--search", "山田", "--json").stdout)["value"].encode() == value

    service.run_cli("export", topic, "--search", "Müller", "-o", "found.jsonl")
    path = service.directory / "found.jsonl"
    assert all(text in path.read_text() for text in (ORDINARY_TEXT, "Zoë", "José", "Köln"))
    assert list(read_export(path)) == [service.read_envelopes()[dlq_topics.get_id(2)]]


def test_console_finds_and_shows_escaped_text(dlq_topics):
    dlq_topics.put_entry(0)
    put_escaped_record(dlq_topics, 2)
    console = Console(dlq_topics.service)
    listing = console.wait_for_text(f"/dead?topic={dlq_topics.topic}&q=m%C3%BCller", "Zoë")
    assert get_partition_ids(listing) == [dlq_topics.get_id(2)]
    assert ORDINARY_TEXT in listing.text and "Köln" in listing.text
    record = console.wait_for_text(f"/records/{dlq_topics.get_id(2)}", ORDINARY_TEXT).text
    assert all(text in record for text in ('"a/b+c"', UNSAFE_JSON, "Zoë", "José"))
    assert record.count("Köln") == 4
    dlq_topics.put_entry(4, value=json.dumps({"name": "Çelik"}).encode())
    dlq_topics.service.producer.flush()
    assert (
        '<span class="string">"Çelik"</span>'
        in console.wait_for_text(f"/records/{dlq_topics.get_id(4)}", "Provenance").text
    )


@pytest.mark.parametrize("dlq_topics", [REDACT], indirect=True)
def test_escaped_secrets_are_masked_and_not_searchable(dlq_topics):
    secrets = {
        "Hauptweg": json.dumps({"straße": "Hauptweg"}),
        "DE11": r'{"\u0069ban": "DE11"}',
        "DE22": r'{"body": "{\u0022iban\u0022:\u0022DE22\u0022}"}',
        "DE33": r'{"query": "a\u003d1\u0026iban\u003dDE33"}',
        "30123": r'{"phone": "\u002B4930123"}',
        "gret": json.dumps({"to": "gretü𠮷l@example.com"}),
        "hans": json.dumps({"body": json.dumps({"to": "hansü@example.com"})}),
        "4111111111111111": json.dumps({"note": "card\n4111111111111111"}),
    }
    for offset, text in enumerate(secrets.values()):
        data = text.encode()
        dlq_topics.put_entry(
            offset, key=data, value=data, headers=[Header("h", data)], error=Error("E", text, text, text)
        )
    unmasked = rb'{"name": "M\u00fcller \u0022a\u003db\u0022 \/"}'
    dlq_topics.put_entry(99, value=unmasked)
    assert {secret: dlq_topics.list_offsets(secret) for secret in secrets} == {secret: [] for secret in secrets}
    lines = dlq_topics.service.run_cli("list", dlq_topics.topic, "--json").stdout
    assert [secret for secret in secrets if secret in lines] == []
    assert json.loads(lines.splitlines()[-1])["value"].encode() == unmasked
    mask = dlq_topics.session.config.redact.mask  # of logs, alerts, samples and the repair editor
    assert [secret for secret, text in secrets.items() if secret in mask(text)] == []
