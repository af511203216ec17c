"""Writing and reading export files."""

import stat

import fastavro
import pytest

from tests.unit.client.envelopes import make_envelope
from topology.client.export import export_to_file, read_export
from topology.errors import UserError
from topology.formats.envelope import Closed, Header, Sealed


@pytest.mark.parametrize("file_name", ["dead.avro", "dead.jsonl"])
def test_export_round_trips_and_has_owner_only_permissions(tmp_path, file_name):
    headers = [Header("a", b"1"), Header("b", None), Header("a", b""), Header("c", b"\xff\xfe")]
    envelopes = [
        make_envelope(key=None, value=b""),
        make_envelope(key=b"", value=None, headers=headers, closed=Closed("skip", "me", 1, "why", "c")),
        make_envelope(key=b"\x83", value="\ufeffQUJD\u2028\n\0".encode()),
        make_envelope(sealed=Sealed("k1", b"\0\xff")),
    ]
    path = tmp_path / file_name
    assert export_to_file(envelopes, path) == 4
    assert list(read_export(path)) == envelopes
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    with pytest.raises(UserError, match="exists already"):
        export_to_file([], path)
    if file_name.endswith("avro"):
        with path.open("rb") as file:
            assert [record["key"] for record in fastavro.reader(file)] == [None, b"", b"\x83", None]

    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match=r"truncated|line 4"):
        list(read_export(path))


def test_failed_export_leaves_no_file(tmp_path):
    def yield_then_raise():
        yield make_envelope()
        raise UserError("no key")

    with pytest.raises(UserError, match="no key"):
        export_to_file(yield_then_raise(), tmp_path / "dead.jsonl")
    assert not list(tmp_path.iterdir())
