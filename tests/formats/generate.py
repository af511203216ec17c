"""Writes the fixtures in `format1/` with the code of commit 0c42521. Run it from the repository root:

    release=$(mktemp -d)
    git archive 0c42521 topology schemas | tar -x -C "$release"
    PYTHONPATH="$release:$PWD" .venv/bin/python -P -m tests.formats.generate

Run it only to add a case, and commit only that case: nonces and run tokens differ in each run. Its imports name the
modules of that commit, so they must not follow a rename. It refuses to run with any other version of `topology`.
"""

import base64
import json
import linecache
import socket
import subprocess
import sys
import tempfile
import types
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path
from unittest import mock

import msgspec
from confluent_kafka import Message, murmur2
from msgspec.structs import replace
from topology.agents.gates import digest_of
from topology.model import commands, errors, status
from topology.model.board import encode_document
from topology.model.codec import Codec
from topology.model.commands import Command, Repair, RepairedHeader
from topology.model.envelope import Attempt, Closed, Envelope, Error, Header, Source
from topology.model.failure import describe
from topology.model.foreign import Letter, Translator
from topology.model.index import INDEX_HEADER, Index, encode_index, index_of
from topology.model.keyring import Keyring
from topology.model.progress import Progress
from topology.model.redaction import Redaction
from topology.model.replay import ReplayMark, checksum
from topology.operations.export import write_export
from topology.state.shelf import Entry, Shelf
from topology.state.store import Store
from topology.state.table import Bookmark, task_prefix

import topology
from devtools.source_tree import ROOT
from tests.formats.fixtures import ENCRYPTION_KEY_ID, ENCRYPTION_KEYS, FIXTURE_DIRECTORY, START_TIME_MS, extract_fields
from tests.support.release import RELEASE_COMMIT
from topology.state import rows

T = START_TIME_MS
KEYRING = Keyring(ENCRYPTION_KEYS, ENCRYPTION_KEY_ID)
RECORD_ID, OTHER_ID, FINGERPRINT = "orders:3:1042:9f86d081", "orders:3:1043:9f86d081", "a1b2c3d4e5f6"
RECORD_KEY, RECORD_VALUE = b"customer-7", '{"product": "café"}'.encode()

PLAIN = Envelope(
    id=RECORD_ID,
    app="billing",
    source=Source("orders", 3, 1042, T - 9000),
    key=RECORD_KEY,
    value=RECORD_VALUE,
    headers=[Header("trace", b"abc"), Header("null", None), Header("empty", b""), Header("trace", b"\xff\x00")],
    attempts=4,
    redrives=2,
    first_failed_at=T + 1,
    last_failed_at=T + 2,
    dead_at=T + 3,
    reason="exhausted",
    error=Error(
        "billing.PaymentError",
        "declined: café",
        'Traceback (most recent call last):\n  File "/app/billing.py", line 12, in charge\nbilling.PaymentError\n',
        "KeyError: 'book'",
        FINGERPRINT,
        "billing.charge",
    ),
    worker="worker-1",
    release="1.4.2",
    run=2**52 - 1,
)
HISTORY = [
    Attempt(number + 5, number // 8, T + 100 + number, "orders.billing.retry.30s", "worker-2", "KeyError", f"#{number}")
    for number in range(16)
]
FULL = replace(
    PLAIN,
    history=HISTORY,
    due_at=T + 4,
    job="redrive-1",
    repaired=True,
    closed=Closed("archive", "on-call", T + 5, "obsolete", "archive-1"),
)
ENVELOPES = {
    "plain": PLAIN,
    "with_history": FULL,
    "waiting": replace(PLAIN, history=HISTORY[:1], due_at=T + 30_000, dead_at=None, reason=None),
    "held": Envelope(id=OTHER_ID, app="billing", source=Source("orders", 3, 1043, -1), key=RECORD_KEY, error=Error()),
    "null_payload": PLAIN.without_payload(),
    "empty_payload": replace(PLAIN, key=b"", value=b""),
    "binary_payload": replace(PLAIN, key=b"\x80\x00", value=bytes(range(256))),
    "omitted": replace(PLAIN.without_payload(), omitted=True, reason="oversize"),
    "receipt": replace(FULL.without_payload().without_text(), closed=Closed("erase", "dpo", T + 6, "request", "e-1")),
}

_SELECTORS = {
    "topic": "orders",
    "ids": [RECORD_ID, OTHER_ID],
    "fingerprint": FINGERPRINT,
    "error_type": "PaymentError",
    "reason": "exhausted",
    "release": "1.4.2",
    "partitions": [3, 5],
    "after": datetime(2026, 12, 1, 8, 30, tzinfo=UTC),
    "before": datetime(2026, 12, 31, 9, 0, 0, 250_000, tzinfo=timezone(timedelta(hours=2))),
    "limit": 500,
}
_REDRIVE_OPTIONS = {"rate": 12.5, "target": "private", "force": True, "abort_above": 0.35, "max_in_flight": 70}
_REPAIR_HEADERS = [RepairedHeader("text", "é"), RepairedHeader("binary", None, b"\xff"), RepairedHeader("null")]
_REPAIRS = [
    Repair(RECORD_ID, key="customer-8", value='{"product": "tea"}', headers=_REPAIR_HEADERS),
    Repair(OTHER_ID, key_base64=b"\x80", value_base64=b"\x81"),
    Repair("orders:3:1044:9f86d081", value=None),
]
COMMANDS = {
    name: Command(command=name.partition("_")[0], id=f"{name}-1", by="on-call", why="incident 12", **fields)
    for name, fields in {
        "redrive": {**_SELECTORS, **_REDRIVE_OPTIONS, "key": "customer-7", "dry_run": True},
        "redrive_all": {"topic": "orders", "all": True, "rate": 0.0, "target": "source"},
        "skip": {**_SELECTORS, "key_base64": b"\x80\x00"},
        "archive": {**_SELECTORS, "key": "café"},
        "restore": {**_SELECTORS, "key": "customer-7"},
        "erase": {"topic": "orders", "key": "customer-7"},
        "repair": {"topic": "orders", "repairs": _REPAIRS},
        "pause_topic": {"topic": "orders", "source_only": True},
        "pause_job": {"job": "redrive-1"},
        "resume_topic": {"topic": "orders"},
        "resume_job": {"job": "redrive-1"},
        "cancel": {"job": "redrive-1"},
        "throttle": {"job": "redrive-1", "rate": 5.0},
        "classify": {"topic": "orders", "fingerprint": FINGERPRINT, "category": "bug", "note": "fixed in 1.4.3"},
    }.items()
} | {"redrive_minimal": Command(command="redrive", topic="orders", all=True)}

LEDGER = status.Ledger(101, 74, 17, 18, 19, 20, 7, 8, 9, 40)
NOTICES = {"oversize": status.Notice("a record is too large", T + 10)}
PLAN = status.Plan(31, {FINGERPRINT: 30, "0123456789ab": 1}, {"in flight": 2}, 3)
SHARE = status.Share("redrive-1", 3, PLAN, 21, 15, 4, {"unreadable": 5}, True, True)
CAUSE = status.Cause(
    *("orders", 3, FINGERPRINT, "billing.PaymentError", "billing.charge", 19, T + 11, T + 12, ["1.4.1", "1.4.2"]),
    *(RECORD_ID, "declined: café", T + 13, T + 14, {499_655: 6, 499_656: 13}),
)
DOCUMENTS = {
    "task": status.TaskStatus(
        *("orders", 3, T + 15, "worker-1", "1.4.2", False, True, 1050, 6, LEDGER, {"0s": 1, "30s": 17}, ["5m"]),
        *({"0s": 11, "30s": 12}, T + 16, "breaker", "pause-1", NOTICES),
    ),
    "cause": CAUSE,
    "note": status.Note("orders", FINGERPRINT, "bug", "fixed in 1.4.3", "on-call", T + 17),
    "pause": status.Pause("orders", True, False, "pause-1", "on-call", "incident 12", T + 18),
    "job": status.Job(
        *("redrive-1", "paused", T + 19, T + 20, 44, "redrive", "orders", COMMANDS["redrive"].for_audit()),
        *(COMMANDS["redrive"].digest(), False, "paused by on-call", "probe", "private", 12.5, PLAN, {3: 25, 5: 6}),
        *(31, 2.48, 21, 15, 4, {"unreadable": 5}),
    ),
    "job_conflict": status.Job("redrive-1", "rejected", T + 21, T + 22, 45, conflict=True, message="the id is in use"),
    "work": status.Work("repair-1", COMMANDS["repair"], 6, T + 23),
    "work_sealed": status.Work("redrive-1", commands.seal(COMMANDS["redrive"], KEYRING), 6),
    "share": SHARE,
    "alert": status.Alert(
        topic="orders",
        name="new_cause",
        subject=FINGERPRINT,
        message="orders has a new cause",
        firing=False,
        since=T + 24,
        at=T + 25,
        delivered=True,
        sent_to=[1, 3],
        relapsed=True,
    ),
    "history": status.History("orders", [status.Sample(T, 0, 0, 0, 0, None), status.Sample(T + 26, 1, 2, 3, 4, T)]),
}
INDEX = Index(FINGERPRINT, "billing.PaymentError", "exhausted", "1.4.2", T + 2, T + 3, 2, 77, "skip", True, 88, 2**59)


def create_case(data, value, **more):
    return {**more, "data": data, "expected": extract_fields(value, {})}


def generate_rows():
    head = rows.Head(
        *(1, "9f86d081", "60303ae2", True, 6, Progress(1060, frozenset({1050, 1055})), 900),
        {0: rows.Tier("fd61a03a", Progress(11), 1), 30_000: rows.Tier("a4e624d6", Progress(14, frozenset({12})), 17)},
        *(33, LEDGER, 2, 5, 64, 123_456, RECORD_ID, [OTHER_ID], NOTICES),
    )
    replays = {  # The boolean fields differ, so that a change of their order is detected.
        RECORD_ID: rows.Replay(555, "redrive-1", 2, T - 9000, True, False),
        OTHER_ID: rows.Replay(556, "redrive-1", 2, T - 8000, False, True),
    }
    digest, cursor = digest_of(RECORD_KEY), b"\x00" + (1042).to_bytes(8) + RECORD_ID.encode()
    values = {
        "head": (rows.HEAD, head),
        "attempts": (rows.ATTEMPTS + RECORD_ID.encode(), rows.Waiting(555, 4, 30_000, True, INDEX)),
        "replays": (rows.REPLAYS + b"redrive-1/2", replays),
        "jobs": (rows.JOBS + b"redrive-1", rows.Assignment(SHARE, T + 27, cursor, {2: 4})),
        "gates": (rows.GATES + digest, rows.Gate(RECORD_ID, 7, 9)),
        "causes": (rows.CAUSES + FINGERPRINT.encode(), CAUSE),
        "ages": (rows.AGES + b"%d" % (T // 60_000), rows.Age(19, T + 3)),
    }
    return {name: create_case(rows.encode(value), value, table=name, key=key) for name, (key, value) in values.items()}


def generate_raw_rows():
    """The changelog rows whose values are not MessagePack."""
    held_key = rows.HELD + digest_of(RECORD_KEY) + (7).to_bytes(8)
    return {
        "held": create_case(Codec().encode(ENVELOPES["held"]), ENVELOPES["held"], key=held_key),
        "imported": {"key": rows.IMPORTED + RECORD_ID.encode(), "data": b"1"},
    }


def generate_local_rows():
    """The rows that exist only in RocksDB, with their full keys."""
    prefix, encoded = task_prefix("orders", 3) + b"dead/", Codec().encode(FULL)
    entry, bookmark = Entry(replace(index_of(FULL, encoded), stamp=2**59), encoded), Bookmark("60303ae2")
    with tempfile.TemporaryDirectory() as directory:
        shelf = Shelf(store := Store(Path(directory)), prefix, bookmark)
        headers = [(INDEX_HEADER, encode_index(entry.index))]
        assert not list(shelf.apply([Message("orders.billing.dlq", 3, 76, RECORD_ID.encode(), encoded, headers)]))
        shelf.position = 77
        shelf.save(T + 28)
        (entry_key, entry_data), (bookmark_key, bookmark_data) = store.scan(prefix)
        store.close()
    return {
        "entry": create_case(entry_data, entry, key=prefix + entry_key),
        "bookmark": create_case(bookmark_data, bookmark, key=prefix + bookmark_key),
    }


def generate_documents():
    return {name: create_case(encode_document(each), each, key=each.key().encode()) for name, each in DOCUMENTS.items()}


def generate_envelopes():
    codecs = {
        "": Codec(),
        "_encrypted": Codec(KEYRING),
        "_registry": Codec(schema_id=70_000),
        "_registry_encrypted": Codec(KEYRING, 70_000),
    }
    cases = {}
    for name, envelope in ENVELOPES.items():
        for suffix, codec in codecs.items():
            if not suffix or name in ("plain", "omitted") or (name, suffix) == ("with_history", "_encrypted"):
                cases[name + suffix] = case = create_case(data := codec.encode(envelope), envelope)
                if codec.keyring.active:
                    case["expected_without_key"] = extract_fields(codec.peek(data), {})
    return cases


def generate_commands():
    cases = {}
    for name, command in COMMANDS.items():
        commands.validate(command)
        cases[name] = create_case(msgspec.json.encode(command), command, digest=command.digest())
        if (sealed := commands.seal(command, KEYRING)).sealed:
            cases[f"{name}_sealed"] = create_case(msgspec.json.encode(sealed), command, digest=command.digest())
    return cases


def generate_headers():
    mark = ReplayMark(RECORD_ID, "billing", "orders", 3, 555, 2, "redrive-1", checksum(RECORD_VALUE))
    cases = {"replay": create_case(mark.header()[1], mark, name=mark.header()[0], message_value=RECORD_VALUE)}
    for name, envelope in {"index": PLAIN, "index_archived": FULL, "index_receipt": ENVELOPES["receipt"]}.items():
        index = replace(index_of(envelope, encoded := Codec().encode(envelope)), stamp=2**59)
        cases[name] = create_case(encode_index(index), index, name=INDEX_HEADER, message_value=encoded)
    return cases


def generate_exports():
    """Writes the export files. Each contains the envelopes that its case names."""
    cases = {}
    for name, codec in {"plain": Codec(), "encrypted": Codec(KEYRING)}.items():
        for form in ("avro", "jsonl"):
            with (FIXTURE_DIRECTORY / f"export_{name}.{form}").open("wb") as file:
                write_export(map(codec.seal, ENVELOPES.values()), file, form)
            cases[f"{name}_{form}"] = {
                "file_name": f"export_{name}.{form}",
                "is_encrypted": name == "encrypted",
                "envelope_names": list(ENVELOPES),
            }
    return cases


def generate_lifecycle(scenarios):
    """The key, value and headers of each message that a task writes, by topic."""
    with mock.patch("topology.testing.harness.now_ms", return_value=T), scenarios.create_lifecycle_harness() as harness:
        scenarios.run_lifecycle(harness)
        return {
            topic: [{"key": each.key(), "value": each.value(), "headers": each.headers() or []} for each in messages]
            for topic, messages in sorted(harness._world.topics.items())
            if messages and topic.startswith("orders")
        }


def generate_fingerprints(scenarios):
    def summarize_error(error):
        return {"type": error.type, "fingerprint": error.fingerprint, "where": error.where}

    def import_error(headers, mapping):
        translator = Translator("billing", "orders", 1, murmur2, Redaction(), mapping)
        return translator.envelope(Letter("old", 0, 7, T, b"key", b"value", headers), T).error

    own_errors = [errors.Undecodable("x"), errors.Crashed("x"), errors.Stale("x"), errors.SendRefused("x")]
    own_errors.append(errors.HandlerTimeout(1000))
    return {
        "harness": {name: summarize_error(scenarios.run_harness_case(name)) for name in scenarios.HARNESS_CASES},
        "worker": {type(each).__name__: summarize_error(describe(each, Redaction())) for each in own_errors},
        "imported": {name: summarize_error(import_error(*case)) for name, case in scenarios.IMPORT_CASES.items()},
    }


def import_scenarios():
    """Compiles `failing_handlers` under a fixed file name, so that stored traces contain no local path."""
    module, file_name = types.ModuleType("tests.formats.failing_handlers"), "/app/failing_handlers.py"
    source = (Path(__file__).parent / "failing_handlers.py").read_text()
    linecache.cache[file_name] = len(source), None, source.splitlines(keepends=True), file_name
    sys.modules[module.__name__] = module
    exec(compile(source, file_name, "exec"), module.__dict__)
    from tests.formats import scenarios

    return scenarios


def verify_release():
    package_directory = Path(topology.__file__).parent
    for path in package_directory.rglob("*.py"):
        revision = f"{RELEASE_COMMIT}:{path.relative_to(package_directory.parent)}"
        if subprocess.run(["git", "show", revision], cwd=ROOT, capture_output=True).stdout != path.read_bytes():
            sys.exit(f"{path} differs from {revision}. Set PYTHONPATH as the docstring of {__file__} shows.")


def write_fixtures(name, cases):
    """Writes one line for each member of a case, which keeps the files short and their diffs readable."""

    def encode_bytes(data):
        for local_text in (str(ROOT), sys.prefix, str(Path(topology.__file__).parent), socket.gethostname()):
            assert len(local_text) < 4 or local_text.encode() not in data, f"{name} contains {local_text!r}"
        return {"base64": base64.b64encode(data).decode()}

    def format_case(case):
        members = case.items() if isinstance(case, dict) else ((None, item) for item in case)
        lines = [
            "    " + (f'"{key}": ' if key else "") + json.dumps(value, default=encode_bytes) for key, value in members
        ]
        opening, closing = "{}" if isinstance(case, dict) else "[]"
        return f"{opening}\n{',\n'.join(lines)}\n  {closing}"

    body = ",\n".join(f'  "{case_name}": {format_case(case)}' for case_name, case in cases.items())
    (FIXTURE_DIRECTORY / f"{name}.json").write_text(f"{{\n{body}\n}}\n")


def main():
    verify_release()
    scenarios = import_scenarios()
    FIXTURE_DIRECTORY.mkdir(exist_ok=True)
    write_fixtures("rows", generate_rows())
    write_fixtures("raw_rows", generate_raw_rows())
    write_fixtures("local_rows", generate_local_rows())
    write_fixtures("documents", generate_documents())
    write_fixtures("envelopes", generate_envelopes())
    write_fixtures("commands", generate_commands())
    write_fixtures("headers", generate_headers())
    write_fixtures("exports", generate_exports())
    write_fixtures("lifecycle", generate_lifecycle(scenarios))
    write_fixtures("fingerprints", generate_fingerprints(scenarios))


if __name__ == "__main__":
    main()
