"""The worker's RocksDB. It is a cache of Kafka topics, so the recovery from any error is to delete and restore it."""

import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from rocksdict import BlockBasedOptions, Cache, DBCompressionType, Options, Rdict, ReadOptions, WriteBatch, WriteOptions


class StoreError(Exception):
    """The disk is full, or the files are damaged."""


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # rocksdict raises plain Exception
        raise StoreError(str(error)) from None


def _get_upper_bound(prefix: bytes) -> bytes:
    """Return the smallest key greater than every key that starts with `prefix`."""
    prefix = prefix.rstrip(b"\xff")
    return prefix[:-1] + bytes([prefix[-1] + 1])


class RocksDBStore:
    def __init__(self, path: Path) -> None:
        self.path = path
        table_options = BlockBasedOptions()
        table_options.set_bloom_filter(10, False)
        table_options.set_block_cache(Cache(8 << 20))
        table_options.set_block_size(16 << 10)
        options = Options(raw_mode=True)
        options.create_if_missing(True)
        options.set_block_based_table_factory(table_options)
        options.set_write_buffer_size(8 << 20)
        options.set_compression_type(DBCompressionType.lz4())
        options.set_max_write_buffer_number(3)
        options.set_keep_log_file_num(2)
        # No WAL: rows and their checkpoint are written in one batch, so a crash leaves an older, consistent state.
        self._write_options = WriteOptions()
        self._write_options.disable_wal = True  # type: ignore[assignment, method-assign]
        # On a full disk, a write that waits for a flush would block the event loop indefinitely.
        self._write_options.no_slowdown = True
        with _translate_errors():
            path.mkdir(parents=True, exist_ok=True)
            self._db = Rdict(str(path), options)

    def get(self, key: bytes) -> bytes | None:
        try:
            return self._db.get(key)
        except Exception as error:
            raise StoreError(str(error)) from None

    def scan(self, prefix: bytes, after: bytes = b"") -> Iterator[tuple[bytes, bytes]]:
        """Yield, in key order, the rows under `prefix` whose keys are greater than `after`. Keys omit `prefix`."""
        read_options, prefix_length = ReadOptions(), len(prefix)
        read_options.set_iterate_upper_bound(_get_upper_bound(prefix))
        read_options.fill_cache(False)  # type: ignore[call-arg]
        with _translate_errors():
            iterator = self._db.iter(read_options)
            try:
                iterator.seek(prefix + after + b"\0" if after else prefix)
                while iterator.valid() and (key := iterator.key()).startswith(prefix):
                    yield key[prefix_length:], iterator.value()
                    iterator.next()
                iterator.status()
            finally:
                del iterator  # a traceback would retain the iterator, which holds the database lock

    def write(self, prefix: bytes, rows: Sequence[tuple[bytes, bytes | None]]) -> None:
        """Write `rows` atomically. A value of None deletes the row."""

        def write_batch() -> None:
            batch = WriteBatch(raw_mode=True)  # a write consumes the batch, even if it fails
            put, delete = batch.put, batch.delete
            for key, value in rows:
                if value is None:
                    delete(prefix + key)
                else:
                    put(prefix + key, value)
            self._db.write(batch, self._write_options)

        self._retry_on_write_stall(write_batch)

    def _retry_on_write_stall(self, write: Callable[[], None]) -> None:
        """Retry `write` while RocksDB stalls on pending flushes, unless the flushes are failing."""
        with _translate_errors():
            while True:
                try:
                    return write()
                except Exception as error:
                    if "Write stall" not in str(error):
                        raise
                if self._db.property_int_value("rocksdb.background-errors"):
                    raise OSError("RocksDB cannot flush to its files; check whether the disk is full")
                time.sleep(0.005)

    def delete_prefix(self, prefix: bytes) -> None:
        self._retry_on_write_stall(lambda: self._db.delete_range(prefix, _get_upper_bound(prefix), self._write_options))

    def list_prefixes(self, depth: int) -> list[bytes]:
        """Return the distinct key prefixes of `depth` segments, each of which ends with '/'."""
        prefixes: list[bytes] = []
        with _translate_errors():
            iterator = self._db.iter()
            iterator.seek_to_first()
            while iterator.valid():
                prefixes.append(b"/".join(iterator.key().split(b"/", depth)[:depth]) + b"/")
                iterator.seek(_get_upper_bound(prefixes[-1]))
        return prefixes

    def compact_prefix(self, prefix: bytes) -> None:
        """Compact the range of `prefix`, so that its deleted rows are removed from the disk."""
        with _translate_errors():
            self._db.flush()
            self._db.compact_range(prefix, _get_upper_bound(prefix))

    def close(self) -> None:
        with suppress(Exception):
            self._db.close()

    def destroy(self) -> None:
        self.close()
        shutil.rmtree(self.path, ignore_errors=True)
