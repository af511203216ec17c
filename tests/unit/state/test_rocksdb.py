"""The worker's RocksDB, when its files are corrupt."""

import os

import pytest

from topology.state.rocksdb import RocksDBStore, StoreError


def test_corrupt_store_can_be_recreated_while_its_scan_error_is_referenced(tmp_path):
    store = RocksDBStore(tmp_path / "store")
    store.write(b"rows/", [(b"%04d" % index, os.urandom(200)) for index in range(2000)])
    store.close()
    (sst_path,) = store.path.glob("*.sst")
    with sst_path.open("r+b") as file:
        file.seek(100_000)
        file.write(bytes(100))

    store = RocksDBStore(store.path)
    with pytest.raises(StoreError, match="Corruption") as raised:
        list(store.scan(b"rows/"))
    store.destroy()
    assert list(RocksDBStore(store.path).scan(b"rows/")) == [], raised
