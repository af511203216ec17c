"""A worker's state directory: locked, private, and holding its RocksDB and the suffix of its transactional id."""

import fcntl
import logging
import shutil
import uuid
from pathlib import Path
from time import monotonic

from topology.errors import UserError
from topology.state.rocksdb import RocksDBStore, StoreError

log = logging.getLogger("topology.state")

_MIN_REBUILD_INTERVAL_SECONDS = 60.0  # a database that fails again this soon is not helped by another rebuild


class StateDirectory:
    def __init__(self, path: Path) -> None:
        """Raises UserError."""
        self._path = path
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock_file = (path / "worker-id").open("a+b", buffering=0)
            fcntl.flock(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.directory_id = self._load_or_create_id()
        except BlockingIOError:
            raise UserError(f"Another worker is using {path}. Give each worker its own --datadir.") from None
        except OSError as error:
            raise UserError(
                f"Cannot write to {path}: {error.strerror}. Free space, or choose another --datadir."
            ) from None
        self.database = self._open_database()
        self._rebuilt_at = -_MIN_REBUILD_INTERVAL_SECONDS

    def _load_or_create_id(self) -> str:
        """The id is stored, so that a restarted worker aborts its own open transaction before that times out."""
        self._lock_file.seek(0)
        try:
            return uuid.UUID(self._lock_file.read(100).decode()).hex
        except ValueError:
            self._lock_file.truncate(0)
            self._lock_file.write((directory_id := uuid.uuid4().hex).encode())
            return directory_id

    def _open_database(self) -> RocksDBStore:
        database_path = self._path / "store"
        try:
            return RocksDBStore(database_path)
        except StoreError as error:
            log.warning("The store in %s does not open (%s). Rebuilding it from Kafka.", database_path, error)
        shutil.rmtree(database_path, ignore_errors=True)
        try:
            return RocksDBStore(database_path)
        except StoreError as error:
            raise self._create_user_error(error) from None

    def rebuild_database(self, error: StoreError) -> None:
        """Replaces `database` with an empty one. Raises UserError if that fails, or was done within the last minute."""
        if monotonic() - self._rebuilt_at <= _MIN_REBUILD_INTERVAL_SECONDS:
            raise self._create_user_error(error)
        log.warning("RocksDB failed (%s). Rebuilding it from Kafka.", error)
        self._rebuilt_at = monotonic()
        self.database.destroy()
        self.database = self._open_database()

    def close(self) -> None:
        self.database.close()
        self._lock_file.close()

    def _create_user_error(self, error: StoreError) -> UserError:
        return UserError(
            f"RocksDB keeps failing in {self._path}: {error}. Free space there, or choose another --datadir."
        )
