"""The coordinator replies to every message on the control topic, however malformed."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.fuzzing import COMMANDS, command_fields, generate_mutants
from tests.support.strategies import seeded
from topology.formats.status import Job
from topology.testing import Harness


async def handle(record):
    pass


def send_control_message(harness, data):
    """Assert that `data` gets exactly one reply, and return that reply."""
    runtime = harness._runtime
    offset = runtime.broker.append((runtime.config.control_topic_name, 0), data)
    harness.advance("0s")
    (reply,) = [job for job in runtime.worker.status_view.get_all(Job) if job.offset == offset]
    assert reply.state != "rejected" or 0 < len(reply.message.encode()) < 2000
    return reply


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command["command"])
def test_mutated_command_gets_a_reply(command):
    with Harness(handle, "orders") as harness:
        for mutant in generate_mutants(json.dumps(command).encode(), 200):
            send_control_message(harness, mutant)
        valid_command = b'{"command": "pause", "topic": "orders"}'
        assert send_control_message(harness, valid_command).state == "done"


@seeded
@given(st.sampled_from(COMMANDS), command_fields)
def test_command_with_arbitrary_fields_gets_a_reply(command, fields):
    with Harness(handle, "orders") as harness:
        send_control_message(harness, json.dumps(command | fields).encode())
