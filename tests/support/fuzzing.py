"""Mutated messages and arbitrary command fields for fuzz tests."""

import random

from hypothesis import strategies as st

from topology.formats.commands import Command

COMMANDS = [
    {"command": "redrive", "id": "a", "topic": "orders", "before": "2027-01-05T12:00:00Z", "rate": 100},
    {"command": "repair", "topic": "t", "repairs": [{"id": "t:0:1:x", "value": "v", "headers": [{"name": "n"}]}]},
    {"command": "skip", "topic": "orders", "why": "old", "ids": ["orders:1:2:9f86d081"], "sealed": "k:AAAA"},
]
# Varints that encode a huge or negative length, and deep JSON and MessagePack nesting.
_FRAGMENTS = [b"\xfe" * 8 + b"\x7f", b"\xfe\xff\xff\xff\x07", b"\xff" * 12, b"\x01", b"[" * 3000, b"\x91" * 3000]
_FRAGMENTS += [b"\xdd\xff\xff\xff\xff", b"\\ud800", b"9" * 5000, b"\0"]


def generate_mutants(data, count):
    generator = random.Random(data[:10])
    for _ in range(count):
        mutant = bytearray(data)
        for _ in range(generator.randint(1, 3)):
            index = generator.randrange(len(mutant) + 1)
            mutant[index : index + generator.choice([0, 1, 1, 4])] = generator.choice(
                [generator.choice(_FRAGMENTS), generator.randbytes(1), b""]
            )
        yield bytes(mutant)


_json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(exclude_categories=())),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=5,
)


command_fields = st.dictionaries(st.sampled_from(Command.__struct_fields__), _json_values, max_size=2)
