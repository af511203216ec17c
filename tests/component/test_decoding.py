"""The `decode` setting: typed values, async decoders and undecodable records."""

import asyncio
import dataclasses
import functools
import json

import faust
import pydantic
import pytest

from tests.component.harness_helpers import run_backlog
from tests.component.wrappers import wrap_async, wrap_future, wrap_plain
from topology.testing import Harness


class FaustOrder(faust.Record):
    cents: int


class PydanticOrder(pydantic.BaseModel):
    cents: int


@dataclasses.dataclass
class DataclassOrder:
    cents: int


@pytest.mark.parametrize(
    "decode", ["json", FaustOrder, PydanticOrder, DataclassOrder, json.loads, "json:loads", dict[str, int]]
)
@pytest.mark.parametrize("batch", [None, 10])
def test_value_is_decoded_to_the_type_or_dead_lettered_as_undecodable(decode, batch):
    decoded_values = []

    def handle(argument):
        decoded_values.extend(record.data for record in (argument if batch else [argument]))

    with Harness(handle, decode=decode, batch=batch) as harness:
        run_backlog(harness, ['{"cents": 5}', b"\xff{", None])
        order, tombstone = decoded_values
        assert (order["cents"] if isinstance(order, dict) else order.cents, tombstone) == (5, None)
        assert [(envelope.reason, envelope.value) for envelope in harness.dead_letters] == [("undecodable", b"\xff{")]


@pytest.mark.parametrize("wrap", [wrap_plain, wrap_async])
@pytest.mark.parametrize("wrap_decoder", [functools.partial, wrap_plain, wrap_future])
@pytest.mark.parametrize("batch", [None, 10])
def test_async_decoder_is_awaited(wrap, wrap_decoder, batch):
    decoded_values = []

    async def decode(value):
        await asyncio.sleep(0)
        return json.loads(value)

    def handle(argument):
        decoded_values.extend(record.data for record in (argument if batch else [argument]))

    with Harness(wrap(handle), decode=wrap_decoder(decode), batch=batch) as harness:
        run_backlog(harness, ["[1]", "{", None])
        assert decoded_values == [[1], None]
        assert [(envelope.value, envelope.reason) for envelope in harness.dead_letters] == [(b"{", "undecodable")]
