"""Selects the codec of a transaction, and checks whether a compressed record fits a topic."""

import zlib
from collections.abc import Mapping
from compression import zstd
from enum import Enum, IntEnum, auto
from typing import Any

from topology.formats.codec import MAX_DECOMPRESSED_BYTES
from topology.formats.envelope import Headers
from topology.kafka.admin import TopicInfo
from topology.kafka.record_collector import estimate_wire_bytes

DOWNGRADE_COMMIT_COUNT = 600  # consecutive commits that do not need the current mode, before a cheaper one is used
MIN_SWITCH_BYTES = 256 << 10  # a smaller transaction saves less CPU time than replacing the producer costs
_FAST_GZIP_LEVEL, _DEFAULT_GZIP_LEVEL, _DEFAULT_ZSTD_LEVEL = 1, 6, 3
_CHUNK_BYTES = 256 << 10
_TOLERANCE = 0.01  # between the output sizes of this process's compressor and librdkafka's


class CompressionMode(IntEnum):
    """In order of CPU cost. Each mode is also valid for a transaction that requires a lower one."""

    ZSTD = auto()  # only topics in `Clients.zstd_topics`
    FAST_GZIP = auto()  # any topic: gzip is the only codec that every client has built in
    DEFAULT_GZIP = auto()  # a value that may exceed its topic's limit at the fast level


_PROPERTIES: dict[CompressionMode, dict[str, Any]] = {
    CompressionMode.ZSTD: {"compression.type": "zstd"},
    CompressionMode.FAST_GZIP: {"compression.type": "gzip", "compression.level": _FAST_GZIP_LEVEL},
    CompressionMode.DEFAULT_GZIP: {"compression.type": "gzip", "compression.level": _DEFAULT_GZIP_LEVEL},
}


def get_configured_codec(kafka_properties: Mapping[str, Any]) -> str | None:
    """The codec that the [kafka] table sets, under either of librdkafka's names for the property."""
    codec = kafka_properties.get("compression.type", kafka_properties.get("compression.codec"))
    return None if codec is None else str(codec).lower()


class CompressionSelector:
    """A producer has one codec, so a change of mode replaces it. The mode rises at once and falls with hysteresis."""

    def __init__(self, kafka_properties: Mapping[str, Any]) -> None:
        self._is_configured = get_configured_codec(kafka_properties) is not None
        self._mode = self._required_mode = CompressionMode.ZSTD
        self._lower_mode_commit_count = 0

    def get_properties(self) -> dict[str, Any]:
        """The producer's compression properties. Empty if [kafka] sets the codec."""
        return {} if self._is_configured else _PROPERTIES[self._mode]

    def select_mode(self, required_mode: CompressionMode, transaction_bytes: int) -> None:
        self._required_mode = required_mode
        can_downgrade = (
            self._lower_mode_commit_count >= DOWNGRADE_COMMIT_COUNT and transaction_bytes >= MIN_SWITCH_BYTES
        )
        if required_mode >= self._mode or can_downgrade:
            self._mode, self._lower_mode_commit_count = required_mode, 0

    def count_commit(self) -> None:
        self._lower_mode_commit_count += self._required_mode < self._mode


class SizeCheckResult(Enum):
    FITS = auto()
    UNCERTAIN = auto()  # the broker decides: the size is within _TOLERANCE, or the codec is lz4 or snappy
    TOO_LARGE = auto()


def check_record_size(
    kafka_properties: Mapping[str, Any], topic: TopicInfo, key: bytes | None, value: bytes | None, headers: Headers
) -> SizeCheckResult:
    """Compares a record for `topic` with max.message.bytes. It is compressed only if it exceeds that uncompressed.

    The broker checks a batch as the producer compressed it, and again if the topic's compression.type differs.
    """
    if (size_bytes := estimate_wire_bytes(key, value, headers)) <= topic.max_message_bytes:
        return SizeCheckResult.FITS
    configured_codec = get_configured_codec(kafka_properties)
    codecs = {configured_codec or "gzip", topic.codec} - {"producer"}
    if size_bytes > MAX_DECOMPRESSED_BYTES or codecs & {"none", "uncompressed"}:
        return SizeCheckResult.TOO_LARGE
    # TransactionalProducer selects DEFAULT_GZIP by the size of the value alone.
    is_fast = configured_codec is None and len(value or b"") <= topic.max_batch_bytes
    configured_level = int(kafka_properties.get("compression.level", -1))
    header_parts = (part for name, content in headers for part in (name.encode(), content or b""))
    data = b"".join([key or b"", value or b"", *header_parts])
    available_bytes = topic.max_message_bytes - (size_bytes - len(data))
    compressed_bytes = 0
    for codec in codecs:
        level = _DEFAULT_ZSTD_LEVEL if codec == "zstd" else _FAST_GZIP_LEVEL if is_fast else _DEFAULT_GZIP_LEVEL
        if configured_level >= 0 and codec == (configured_codec or "gzip"):
            level = configured_level
        compressed_bytes = max(compressed_bytes, _measure_compressed_size(data, codec, level, available_bytes))
    if compressed_bytes > available_bytes:
        return SizeCheckResult.TOO_LARGE
    is_certain = codecs <= {"gzip", "zstd"} and compressed_bytes <= available_bytes * (1 - _TOLERANCE)
    return SizeCheckResult.FITS if is_certain else SizeCheckResult.UNCERTAIN


def _measure_compressed_size(data: bytes, codec: str, level: int, max_bytes: int) -> int:
    """Stops early above `max_bytes`. For lz4 and snappy, which Python lacks, gzip's size is the lower bound."""
    compressor = zstd.ZstdCompressor(level) if codec == "zstd" else zlib.compressobj(min(level, 9))
    size_bytes, view = 0, memoryview(data)
    for start in range(0, len(data), _CHUNK_BYTES):
        size_bytes += len(compressor.compress(view[start : start + _CHUNK_BYTES]))
        if size_bytes > max_bytes:
            return size_bytes
    return size_bytes + len(compressor.flush())
