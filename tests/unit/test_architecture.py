"""Rules of encapsulation, checked on the syntax tree of each module of `topology`."""

import ast
from pathlib import Path

import pytest

import topology
from topology.formats.status import Ledger
from topology.record import Record

PACKAGE_DIRECTORY = Path(topology.__file__).parent
PRIVATE_RECORD_FIELDS = {name for name in Record.__struct_fields__ if name.startswith("_")}
# Several types have fields with the names of Ledger's. These variables are known to hold those types.
NON_LEDGER_VARIABLES = {"progress", "plan"}


def list_attributes(source):
    return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)]


def find_private_record_accesses(source):
    return [
        ast.unparse(node)
        for node in list_attributes(source)
        if node.attr in PRIVATE_RECORD_FIELDS and ast.unparse(node.value) != "self"
    ]


def find_ledger_writes(source):
    """Any target that is not known to have another type counts as a ledger, so that an alias is found too."""
    return [
        ast.unparse(node)
        for node in list_attributes(source)
        if node.attr in Ledger.__struct_fields__
        and not isinstance(node.ctx, ast.Load)
        and ast.unparse(node.value) not in {"self", *NON_LEDGER_VARIABLES}
    ]


def find_modules(find_matches):
    paths = PACKAGE_DIRECTORY.rglob("*.py")
    return {path.relative_to(PACKAGE_DIRECTORY).as_posix() for path in paths if find_matches(path.read_text("utf-8"))}


def test_only_record_and_the_invokers_use_private_fields_of_record():
    assert find_modules(find_private_record_accesses) == {"record.py", "handlers/invokers.py"}


def test_only_record_counts_changes_a_ledger():
    assert find_modules(find_ledger_writes) == {"stores/record_counts.py"}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("print(record._envelope)", ["record._envelope"]),
        ("batch[0]._attempt_state = None", ["batch[0]._attempt_state"]),
        ("self.record._message.offset()", ["self.record._message"]),
        ("self._source = record.value", []),
    ],
)
def test_check_finds_private_record_accesses(source, expected):
    assert find_private_record_accesses(source) == expected


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("ledger.dead += 1", ["ledger.dead"]),
        ("self._metadata.ledger.held = 0", ["self._metadata.ledger.held"]),
        ("counts = metadata.ledger; counts.failed, other = 1, 2", ["counts.failed"]),
        ("progress.failed += ledger.failed", []),
    ],
)
def test_check_finds_ledger_writes(source, expected):
    assert find_ledger_writes(source) == expected
