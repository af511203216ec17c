"""Listing from the local cache, on real Kafka with no worker. The tests write the topics as a task would."""

import base64
import json
import sqlite3
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from hashlib import blake2b

import pytest
from confluent_kafka import Producer, TopicPartition
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource

from tests.support.dead_letter_topics import open_dlq_topics
from topology.client import commands, repair
from topology.client.listing import Query, get_page
from topology.client.lookup import lookup_record
from topology.client.status import get_status
from topology.errors import UserError
from topology.formats.commands import MAX_COMMAND_BYTES, Command
from topology.formats.envelope import Closed
from topology.formats.index import ERASED_HEADER
from topology.kafka.topics import ensure_topics

ENCRYPTION_CONFIG = {"key": "k1", "keys": {"k1": base64.b64encode(bytes(32)).decode()}}


dlq_topics = pytest.fixture(open_dlq_topics, name="dlq_topics")


def test_listing_applies_selectors_search_and_pagination(dlq_topics):
    for offset in reversed(range(12)):
        dlq_topics.put_entry(offset, release=f"r{offset // 6}", reason="stale" if offset == 4 else "fatal")
    dlq_topics.put_entry(12, value="Grüße".encode())
    dlq_topics.produce_raw(13, b"someone else's")
    dlq_topics.put_entry(14)
    dlq_topics.produce_raw(14, None)
    all_offsets = [0, 2, 4, 6, 8, 10, 12, 1, 3, 5, 7, 9, 11]
    assert dlq_topics.list_offsets() == all_offsets
    assert dlq_topics.list_offsets(fingerprint="f1") == dlq_topics.list_offsets(error_type="Error1") == [4, 10, 1, 7]
    assert dlq_topics.list_offsets(error_type="rror1") == dlq_topics.list_offsets(fingerprint="' OR 1 --") == []
    assert (
        dlq_topics.list_offsets(reason="stale")
        == dlq_topics.list_offsets(key=b"key-4")
        == dlq_topics.list_offsets('"N": 4')
        == [4]
    )
    assert dlq_topics.list_offsets(release="r1", partitions=frozenset([1])) == [7, 9, 11]
    assert dlq_topics.list_offsets(after=9997, before=9999) == [2, 3]
    assert dlq_topics.list_offsets(ids=frozenset(map(dlq_topics.get_id, (3, 6, 99)))) == [6, 3]
    assert dlq_topics.list_offsets("GRÜ") == [12]

    for query, options, expected in [
        (Query(dlq_topics.topic), {}, all_offsets),
        (Query(dlq_topics.topic, newest_first=True), {}, sorted(all_offsets)),
        (Query(dlq_topics.topic, search="key-1"), {"time_limit_seconds": 0}, [10, 12, 1, 11]),
    ]:
        listed_offsets, cursor = [], ""
        while cursor is not None:
            current_page = get_page(dlq_topics.session, query, 3, cursor, **options)
            listed_offsets += [entry.stored.source.offset for entry in current_page.entries]
            cursor = current_page.next_cursor
        assert listed_offsets == expected
    with pytest.raises(UserError, match="cursor"):
        get_page(dlq_topics.session, Query(dlq_topics.topic), cursor="invalid")


def test_sync_skips_aborted_records_and_ends_at_a_transaction_marker(dlq_topics):
    producer = Producer({**dlq_topics.service.kafka, "transactional.id": dlq_topics.service.app})
    producer.init_transactions(30)
    for offset, end_transaction in [(0, producer.commit_transaction), (2, producer.abort_transaction)]:
        producer.begin_transaction()
        dlq_topics.put_entry(offset, producer=producer)
        producer.flush()
        end_transaction(30)
    dlq_topics.service.wait_until(lambda: dlq_topics.list_offsets() == [0])
    dlq_topics.put_entry(4)
    dlq_topics.service.wait_until(lambda: dlq_topics.list_offsets() == [0, 4])


def test_erased_payload_is_removed_from_owner_only_cache_files(dlq_topics):
    for offset in range(300):
        dlq_topics.put_entry(offset, value=b"PAYLOAD-%d-" % offset * (1 + offset % 7 * 400))
    assert len(dlq_topics.list_offsets()) == 300
    assert b"PAYLOAD-7-" in dlq_topics.read_cache_files()
    dlq_topics.produce_raw(7, None, [(ERASED_HEADER, b"")])
    assert len(dlq_topics.list_offsets()) == 299
    assert b"PAYLOAD-7-" not in dlq_topics.read_cache_files()

    dlq_topics.produce_raw(8, None)
    dlq_topics.put_entry(8, "archive", value=b"PAYLOAD-8-", closed=Closed("skip", "me", 1, "why", "c1"))
    assert dlq_topics.list_offsets("payload-8-", archived=True) == [8]
    dlq_topics.put_entry(8, "archive", value=None, closed=Closed("erase", "me", 2, "why", "c2"))
    assert dlq_topics.list_offsets(archived=True) == [8]
    assert b"PAYLOAD-8-" not in dlq_topics.read_cache_files()

    cache_directory = dlq_topics.service.directory / "cache" / "faust-dlq"
    assert {stat.S_IMODE(path.stat().st_mode) for path in cache_directory.iterdir()} == {0o600}
    assert stat.S_IMODE(cache_directory.stat().st_mode) == 0o700


def test_roll_tombstones_leave_the_cache_unchanged(dlq_topics):
    dlq_topics.put_entry(0)
    dlq_topics.put_entry(2, "archive")
    for suffix in ("dlq", "archive"):
        dlq_topics.service.produce([None], topic=dlq_topics.service.get_internal_topic(suffix), key="roll")
    assert (dlq_topics.list_offsets(), dlq_topics.list_offsets(archived=True)) == ([0], [2])


def test_version_1_cache_file_is_rebuilt_in_place_without_its_payloads(dlq_topics):
    service = dlq_topics.service
    cluster_id = service.admin.list_topics(timeout=30).cluster_id
    digest = blake2b(f"1 {cluster_id} {service.get_internal_topic('dlq')}".encode(), digest_size=8).hexdigest()
    path = service.directory / "cache" / "faust-dlq" / f"{dlq_topics.topic}-{digest}.sqlite"
    path.parent.mkdir(parents=True)
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("CREATE TABLE meta (tags, synced_at, erased)")
        db.execute("CREATE TABLE dead (name PRIMARY KEY, part, source_offset, kind, failed_at, key_hint, at, envelope)")
        db.execute("INSERT INTO dead VALUES (?, 0, 2, 1, 0, 0, 0, ?)", [dlq_topics.get_id(2), b"ERASED-SINCE" * 10_000])
    dlq_topics.put_entry(0, outdated=True)
    assert dlq_topics.list_offsets() == dlq_topics.list_offsets(outdated=True) == [0]
    assert b"ERASED-SINCE" not in dlq_topics.read_cache_files()
    assert list(path.parent.glob("*.sqlite")) == [path]


def test_cache_is_invalidated_by_retention_tombstone_expiry_and_topic_recreation(dlq_topics):
    service, cluster = dlq_topics.service, dlq_topics.session.cluster
    for offset in (0, 2):
        dlq_topics.put_entry(offset)
        dlq_topics.put_entry(offset, "archive")
    assert dlq_topics.list_offsets(archived=True) == [0, 2]
    for future in service.admin.delete_records([TopicPartition(service.get_internal_topic("archive"), 0, 1)]).values():
        future.result()
    assert dlq_topics.list_offsets(archived=True) == [2]

    with dlq_topics.session.get_cache(dlq_topics.topic).connect() as db, db:
        db.execute("DELETE FROM dead")  # simulates a change that the cache missed
    assert dlq_topics.list_offsets() == []
    entry = ConfigEntry("delete.retention.ms", "1", incremental_operation=AlterConfigOpType.SET)
    resource = ConfigResource("topic", service.get_internal_topic("dlq"), incremental_configs=[entry])
    service.admin.incremental_alter_configs([resource])[resource].result()
    service.wait_until(lambda: dlq_topics.list_offsets() == [0, 2])

    dlq = service.get_internal_topic("dlq")
    service.admin.delete_topics([dlq])[dlq].result()
    service.wait_until(lambda: not cluster.describe_topics([dlq]))
    ensure_topics(cluster, [dlq_topics.topic])
    assert service.run_cli("list", dlq_topics.topic, "--json").stdout == ""


def test_processes_share_a_cold_cache_and_report_a_corrupt_one(dlq_topics):
    service = dlq_topics.service
    for offset in range(5000):
        dlq_topics.put_entry(offset)
    service.producer.flush()
    readers = [service.spawn("topology", "list", dlq_topics.topic, "--json", stdout=subprocess.PIPE) for _ in range(3)]
    assert [len(reader.communicate()[0].splitlines()) for reader in readers] == [5000] * 3

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    for option in ("--json", "--all"):
        process = service.spawn("topology", "list", dlq_topics.topic, option, **pipes)
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)

    dlq_topics.session.get_cache(dlq_topics.topic).path.write_bytes(b"\xff\xff\xff\xff" * 1000)
    assert "only a copy: delete it" in service.run_cli("list", dlq_topics.topic, expect=1).stderr


@pytest.mark.parametrize(
    "dlq_topics", [{"encryption": ENCRYPTION_CONFIG, "redact": {"fields": ["card"]}}], indirect=True
)
def test_secrets_are_encrypted_on_disk_and_redacted_in_views(dlq_topics):
    service = dlq_topics.service
    value = b'{"card": "4111-1111", "sku": "MARKER"}'
    dlq_topics.put_entry(0, value=value)
    assert dlq_topics.list_offsets("marker") == [0]
    assert dlq_topics.list_offsets("4111-") == []
    assert b"MARKER" not in dlq_topics.read_cache_files()
    for arguments in (
        ["show", dlq_topics.get_id(0)],
        ["show", dlq_topics.get_id(0), "--json"],
        ["list", dlq_topics.topic, "--json"],
    ):
        stdout = service.run_cli(*arguments).stdout
        assert "MARKER" in stdout and "4111-" not in stdout

    service.run_cli("export", dlq_topics.topic, "-o", "sealed.jsonl")
    service.run_cli("export", dlq_topics.topic, "-o", "clear.jsonl", "--decrypt")
    assert b"MARKER" not in (service.directory / "sealed.jsonl").read_bytes()
    assert json.loads((service.directory / "clear.jsonl").read_bytes())["value"] == value.decode()

    service.write_config()
    assert "encrypted with key 'k1'" in service.run_cli("show", dlq_topics.get_id(0)).stdout
    for selector in (["--search", "marker"], ["--key", "key-0"]):
        assert "[encryption.keys]" in service.run_cli("list", dlq_topics.topic, *selector, expect=1).stderr


@pytest.mark.parametrize("dlq_topics", [{"encryption": ENCRYPTION_CONFIG}], indirect=True)
def test_large_repairs_are_split_into_encrypted_commands_within_the_size_limit(dlq_topics):
    for offset in range(8):
        dlq_topics.put_entry(offset)
    dlq_topics.list_offsets()
    session = dlq_topics.session
    changes = repair.build_changes_from_function(session, Query(dlq_topics.topic), lambda draft: b"MARKER" * 150_000)
    proposal = repair.build_proposal(
        session, Command(command="repair", id="big", topic=dlq_topics.topic), changes, limit=7
    )
    assert [(command.id, len(command.repairs)) for command in proposal.commands] == [
        (f"big.{n}", 2) for n in (1, 2, 3)
    ] + [("big.4", 1)]
    for command in proposal.commands:
        commands.send_command(session, command)
    sent_values = [message.value() for message in dlq_topics.service.read_topic(dlq_topics.service.control_topic)]
    assert len(sent_values) == 4
    assert all(len(data) <= MAX_COMMAND_BYTES and b"MARKER" not in data for data in sent_values)


def test_session_is_safe_to_share_between_threads(dlq_topics):
    session, service = dlq_topics.session, dlq_topics.service

    def write_send_and_read(offset):
        dlq_topics.put_entry(offset)
        service.producer.flush()
        handle = commands.send_command(session, Command(command="pause", topic=dlq_topics.topic))
        return (
            lookup_record(session, dlq_topics.get_id(offset)).entry.redacted.key,
            handle.offset,
            get_status(session).topics[dlq_topics.topic],
        )

    with ThreadPoolExecutor(6) as pool:
        keys, offsets, statuses = zip(*pool.map(write_send_and_read, range(24)), strict=True)
    assert list(keys) == [b"key-%d" % offset for offset in range(24)]
    assert sorted(offsets) == list(range(24))
    assert {topic_status.partitions for topic_status in statuses} == {2}
