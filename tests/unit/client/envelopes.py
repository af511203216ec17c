"""A minimal envelope for the client's unit tests."""

from topology.formats.envelope import Envelope, Error, Source

RECORD_ID = "orders:0:7:9f86d081"


def make_envelope(**fields):
    return Envelope(
        **{"id": RECORD_ID, "app": "a", "source": Source("orders", 0, 7, -1), "error": Error("E"), **fields}
    )
