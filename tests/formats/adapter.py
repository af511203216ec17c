"""The only module through which the format tests use internal code. A rename changes this file and no test."""

from contextlib import contextmanager
from unittest import mock

from confluent_kafka import murmur2

from topology import errors
from topology.client.export import read_export, write_export
from topology.formats import commands
from topology.formats.codec import Codec
from topology.formats.encryption import Keyring
from topology.formats.error_info import describe_error
from topology.formats.external_headers import DeadLetterConverter, ExternalDeadLetter
from topology.formats.headers import split_headers
from topology.formats.index import Index, build_index, encode_index, read_index
from topology.formats.redaction import Redaction
from topology.formats.status import Cause
from topology.formats.status_view import StatusView, encode_document
from topology.state import rows
from topology.state.envelope_store import EnvelopeStore
from topology.state.rocksdb import RocksDBStore
from topology.state.state_manager import OffsetCheckpoint, get_task_prefix
from topology.stores.blocked_key_store import hash_key

__all__ = ["encode_document", "encode_index", "read_export", "read_index", "write_export"]

# Maps (struct class, attribute name) to the field's name in format 1. Only a renamed field of an array-encoded struct
# needs an entry, and any other field is found by its encoded name.
RENAMED_FIELDS = {
    (Index, "change_number"): "stamp",
    (rows.RetryRow, "delay_ms"): "tier",
    (rows.RetryRow, "is_replay"): "replay",
    (rows.ReplayRow, "job_id"): "job",
    (rows.ReplayRow, "source_timestamp"): "timestamp",
    (rows.ReplayRow, "is_repaired"): "repaired",
    (rows.ReplayRow, "is_unconsumed"): "travelling",
    (rows.BlockedKey, "blocking_id"): "owner",
    (rows.BlockedKey, "first_number"): "first",
    (rows.BlockedKey, "end_number"): "end",
    (rows.AgeBucket, "earliest_ms"): "earliest",
}

KEY_PREFIXES = {
    "head": rows.METADATA_KEY,
    "attempts": rows.RETRIES,
    "replays": rows.REPLAYS,
    "jobs": rows.JOBS,
    "gates": rows.BLOCKED_KEYS,
    "held": rows.HELD_RECORDS,
    "causes": rows.CAUSES,
    "ages": rows.AGES,
    "imported": rows.IMPORTED_IDS,
}
_ROW_TYPES = {
    "head": rows.TaskMetadata,
    "attempts": rows.RetryRow,
    "replays": dict[str, rows.ReplayRow],
    "jobs": rows.JobCheckpoint,
    "gates": rows.BlockedKey,
    "causes": Cause,
    "ages": rows.AgeBucket,
}
encode_row = rows.encode_value
hash_record_key = hash_key


def decode_row(table, data):
    return rows.create_row_decoder(_ROW_TYPES[table]).decode(data)


def read_local_rows(directory, stored_rows, topic, partition, record_id):
    """Writes `stored_rows` to a new RocksDB, and returns a task's bookmark and its dead letter `record_id` from it."""
    store, prefix = RocksDBStore(directory), get_task_prefix(topic, partition) + b"dead/"
    try:
        store.write(b"", stored_rows)
        bookmark = OffsetCheckpoint.load(store, prefix)
        return bookmark, EnvelopeStore(store, prefix, bookmark).get(record_id.encode())
    finally:
        store.close()


def decode_document(key, data):
    """Returns None unless `data` is a status document whose key is `key`."""
    return StatusView().apply_message(key, data)


def decode_envelope(data, keys=None):
    return Codec(Keyring(keys)).decode(data)


def decode_envelope_without_key(data):
    return Codec().decode_without_key(data)


def decode_envelope_prefix(data):
    """Decodes only the fields up to `redrives`, as a re-drive does."""
    return Codec().decode_without_key(data, leading_fields_only=True)


def decrypt_envelope(envelope, keys):
    return Codec(Keyring(keys)).decrypt_envelope(envelope)


def encode_envelope(envelope):
    return Codec().encode(envelope)


def parse_command(data, keys):
    return commands.parse_command(data, Keyring(keys))


def decrypt_work_request(work, keys):
    return commands.decrypt_command(work.request, Keyring(keys))


def compute_command_digest(command):
    return command.compute_digest()


def compute_index(encoded_envelope):
    return build_index(decode_envelope(encoded_envelope), encoded_envelope)


def read_replay_mark(headers, topic, partition, value):
    """Returns None unless `headers` mark this record as a replay."""
    mark = split_headers(headers)[1]
    return mark if mark and mark.matches_record(topic, partition, value) else None


def encode_replay_mark(mark):
    return mark.encode()


def describe_worker_error(class_name):
    """Describes an error that the worker creates without raising it."""
    return describe_error(getattr(errors, class_name)(1000), Redaction())


def describe_imported_error(headers, header_mapping):
    translator = DeadLetterConverter("billing", "orders", 1, murmur2, Redaction(), header_mapping)
    return translator.build_envelope(ExternalDeadLetter("old", 0, 7, 1, b"key", b"value", headers), 1).error


@contextmanager
def set_harness_start_time(time_ms):
    with mock.patch("topology.testing.in_memory_runtime.now_ms", return_value=time_ms):
        yield


def get_harness_messages(harness, topic):
    return harness._runtime.broker.partitions[topic, 0]
