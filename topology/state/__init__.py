"""The RocksDB tables of a task."""
