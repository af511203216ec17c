"""Writes `schemas/command.schema.json` from the types that read commands: `python -m devtools.schemas`."""

import json

import msgspec

from topology.formats.commands import Command
from topology.formats.schemas import find_data_directory

PATH = find_data_directory("schemas") / "command.schema.json"


def generate_command_schema():
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(Command)}
    return json.dumps(schema, indent=2) + "\n"


if __name__ == "__main__":
    PATH.write_text(generate_command_schema())
