"""Lossless export and import of envelopes, as an Avro container file or JSON Lines."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from io import BufferedReader
from pathlib import Path
from typing import IO, Literal

import fastavro
import msgspec
from fastavro.write import Writer

from topology.client.json_format import from_json, to_export_json
from topology.errors import UserError
from topology.formats.avro import SCHEMA, from_avro, to_avro
from topology.formats.envelope import Envelope

type ExportFormat = Literal["avro", "jsonl"]

_MAX_LINE_BYTES = 256 << 20
_FORMAT_BY_SUFFIX: dict[str, ExportFormat] = {".avro": "avro", ".jsonl": "jsonl", ".ndjson": "jsonl"}
_AVRO_MAGIC = b"Obj\x01"


def write_export(envelopes: Iterable[Envelope], file: IO[bytes], export_format: ExportFormat) -> int:
    """Return the number of envelopes written."""
    avro_writer = Writer(file, SCHEMA, codec="deflate") if export_format == "avro" else None
    envelope_count = 0
    for envelope in envelopes:
        envelope_count += 1
        if avro_writer:
            avro_writer.write(to_avro(envelope))
        else:
            file.write(msgspec.json.encode(to_export_json(envelope)) + b"\n")
    if avro_writer:
        avro_writer.flush()
    return envelope_count


def export_to_file(envelopes: Iterable[Envelope], path: Path, export_format: ExportFormat | None = None) -> int:
    """Atomically create `path` with mode 0600. Return the number of envelopes written."""
    if not (export_format := export_format or _FORMAT_BY_SUFFIX.get(path.suffix.lower())):
        raise UserError(f"Cannot infer the format of {path}. Use the suffix .avro or .jsonl, or give --format.")
    if os.path.lexists(path):
        raise UserError(f"{path} exists already. Remove it, or choose another name.")
    try:
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".dlq-export-", delete_on_close=False) as file:
            envelope_count = write_export(envelopes, file.file, export_format)
            file.close()
            os.rename(file.name, path)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None
    return envelope_count


def read_export(path: Path) -> Iterator[Envelope]:
    """Yield the envelopes of a file in either format, without decrypting them. Raises UserError."""
    try:
        with path.open("rb") as file:
            yield from _read_avro(file, path) if file.peek(4).startswith(_AVRO_MAGIC) else _read_json_lines(file, path)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def _read_avro(file: BufferedReader, path: Path) -> Iterator[Envelope]:
    try:
        yield from map(from_avro, fastavro.reader(file, reader_schema=SCHEMA))
    except Exception as error:  # fastavro raises arbitrary exception types on corrupt input
        raise UserError(f"{path} is truncated, corrupt or not an export file ({type(error).__name__}).") from None


def _read_json_lines(file: BufferedReader, path: Path) -> Iterator[Envelope]:
    for line_number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_BYTES), b""), 1):
        try:
            if text := line.decode("utf-8-sig").strip():
                yield from_json(msgspec.json.decode(text))
        except UnicodeDecodeError:
            raise UserError(f"{path}, line {line_number}, is not UTF-8 text. Save it as UTF-8.") from None
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"{path}, line {line_number}, is not an envelope: {error}. "
                "Expected one envelope per line, as `dlq export` writes."
            ) from None
