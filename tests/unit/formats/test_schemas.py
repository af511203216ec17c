"""The files in `schemas/` are the formats that the code reads and writes."""

import json
import re

import jsonschema
import msgspec
import pytest

from devtools import schemas
from tests.support.service import ROOT
from topology.formats import envelope
from topology.formats.commands import parse_command
from topology.formats.encryption import Keyring
from topology.formats.schemas import load_schema

DOCUMENTED_COMMANDS = [
    line
    for block in re.findall(r"```json\n(.*?)```", (ROOT / "docs" / "commands.md").read_text(), re.DOTALL)
    for line in block.splitlines()
    if line.startswith('{"command"')
]


def test_command_schema_is_up_to_date():
    assert schemas.PATH.read_text() == schemas.generate_command_schema(), "run: python -m devtools.schemas"


@pytest.mark.parametrize("line", DOCUMENTED_COMMANDS)
def test_documented_commands_are_valid(line):
    jsonschema.validate(json.loads(line), load_schema("command.schema.json"))
    assert parse_command(line.encode(), Keyring()).command == json.loads(line)["command"]


def find_record_schemas(node):
    if isinstance(node, list):
        for child in node:
            yield from find_record_schemas(child)
    elif isinstance(node, dict):
        if node.get("type") == "record":
            yield node
        yield from find_record_schemas([node.get("type"), node.get("items"), node.get("fields")])


def test_envelope_types_have_the_fields_of_the_avro_schema():
    fields_by_record = {
        record["name"]: [field["name"] for field in record["fields"]]
        for record in find_record_schemas(load_schema("envelope.avsc"))
    }
    assert fields_by_record == {
        name: [field.name for field in msgspec.structs.fields(getattr(envelope, name))] for name in fields_by_record
    }
    assert len(fields_by_record) == 7
