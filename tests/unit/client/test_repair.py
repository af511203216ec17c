"""Building, diffing and parsing repairs."""

import pytest

from tests.unit.client.envelopes import RECORD_ID, make_envelope
from topology.client.repair import PayloadChange, parse_repairs
from topology.errors import UserError


@pytest.mark.parametrize(
    ("old_value", "new_value"), [(b"a", None), (None, b""), (b"\xff", b"a"), (b"a", b"\xff"), (b"[1]", b"[ 1]")]
)
def test_repair_contains_only_the_changed_fields(old_value, new_value):
    change = PayloadChange(make_envelope(key=b"k", value=old_value), make_envelope(key=b"k", value=new_value))
    assert change.to_repair().apply(make_envelope(key=b"other", value=old_value)) == make_envelope(
        key=b"other", value=new_value, repaired=True
    )
    assert {line[0] for line in change.format_diff()} >= {"-", "+"}


def test_parse_repairs_accepts_object_array_or_lines_and_rejects_invalid_input():
    first_repair, second_repair = (
        f'{{"id": "{RECORD_ID}",\r\n "value": "a"}}',
        '{"id": "orders:0:8:9f86d081", "key": null}',
    )
    assert len(parse_repairs(first_repair, "f")) == 1
    assert parse_repairs(f" [{first_repair}, {second_repair}]", "f") == parse_repairs(
        f"{first_repair}\r\n\r\n{second_repair}\n", "f"
    )
    with pytest.raises(UserError, match="twice"):
        parse_repairs(f"{first_repair}\n{first_repair}", "f")
    with pytest.raises(UserError, match="unknown field `valeu`"):
        parse_repairs(first_repair.replace("value", "valeu"), "f")
    with pytest.raises(UserError, match=r"\(line 3\)"):
        parse_repairs(f"{first_repair}\n// a comment", "f")
    with pytest.raises(UserError, match="holds no repair"):
        parse_repairs("", "f")


@pytest.mark.parametrize(
    ("before", "after"), [(r"M\u00fcller", "Müller"), (r"a\/b", "a/b"), ("1\u00a0000", "1 000"), ("a\u200db", "ab")]
)
def test_repair_diff_shows_an_encoding_change_alongside_another_change(before, after):
    envelopes = [
        make_envelope(value=f'{{"text": "{text}", "n": {n}}}'.encode()) for n, text in enumerate((before, after))
    ]
    removed = [line for line in PayloadChange(*envelopes).format_diff() if line.startswith("-")]
    assert removed[0].isascii() and '"text"' in removed[0] and "\\" in removed[0]
