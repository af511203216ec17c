"""With `order="key"`, a record is held until the earlier records of its key have finished."""

import asyncio
import random

import pytest

from tests.component.harness_helpers import get_values
from topology import Fatal
from topology.testing import Harness

RECORD_COUNT, KEY_COUNT = 150, 23
ALWAYS_FAILS = 99  # a failure count greater than any attempt number


@pytest.mark.parametrize("seed", range(12))
def test_key_order_and_ledger_balance_hold_for_any_combination_of_settings(seed):
    generator = random.Random(seed)
    settings = {
        "order": "key",
        "retry": ["1s", "3s"],
        "concurrency": generator.choice([1, 4]),
        "batch": generator.choice([None, 7]),
        "quick": generator.choice([[], ["10ms"]]),
        "breaker": generator.choice([False, True]),
    }
    failure_counts = [generator.choice([0, 0, 0, 1, 2, ALWAYS_FAILS]) for _ in range(RECORD_COUNT)]

    def handle_record(record):
        record.send("out", record.value, key=record.key)
        if record.attempt <= failure_counts[int(record.value)]:
            raise ConnectionError

    def handle_sync(argument):
        for record in argument if settings["batch"] else [argument]:
            handle_record(record)

    async def handle_async(argument):
        await asyncio.sleep(0)
        handle_sync(argument)

    with Harness(generator.choice([handle_sync, handle_async]), **settings) as harness:
        for index in range(RECORD_COUNT):
            harness.send(str(index), key=str(index % KEY_COUNT), run=False)
            if generator.random() < 0.1:
                harness.advance("700ms")
                assert harness.ledger.balanced
        harness.advance("4h")
        successful_indexes = [
            index for index, failure_count in enumerate(failure_counts) if failure_count < ALWAYS_FAILS
        ]
        for key_index in range(KEY_COUNT):
            output_indexes = [int(output.value) for output in harness.outputs if output.key == str(key_index).encode()]
            assert output_indexes == [index for index in successful_indexes if index % KEY_COUNT == key_index]
        ledger = harness.ledger
        assert (ledger.dead, ledger.waiting, ledger.held) == (RECORD_COUNT - len(successful_indexes), 0, 0)
        assert ledger.balanced and ledger.passed + ledger.recovered == len(successful_indexes)


@pytest.mark.parametrize("closing_command", ["redrive", "skip", "erase"])
def test_held_record_is_released_when_the_dead_letter_of_its_key_closes(closing_command):
    async def handle(record):
        if record.value == b"first" and not record.redrives:
            raise Fatal
        record.send("out", record.value)

    with Harness(handle, order="key", on_dead="hold") as harness:
        harness.send("first", key="k")
        harness.send("second", key="k")
        harness.advance("1d")
        assert (harness.outputs, harness.ledger.held) == ([], 1)
        harness.command(closing_command, all=True, why="test")
        assert get_values(harness.outputs) == [b"first", b"second"][closing_command != "redrive" :]
        assert harness.ledger.held == 0 and harness.ledger.balanced
