"""Parsing of control messages."""

import pytest

from topology.errors import UserError
from topology.formats.commands import parse_command
from topology.formats.encryption import Keyring


def test_command_with_a_duplicate_field_is_rejected():
    with pytest.raises(UserError, match="'key' more than once"):
        parse_command(b'{"command": "erase", "topic": "t", "why": "w", "key": "c4", "key": "c1"}', Keyring())
