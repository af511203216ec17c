"""The Harness API takes its settings from the decorator, keyword arguments and `dlq.toml`."""

import functools

import faust
import pytest

from topology import Topology
from topology.errors import UserError
from topology.testing import Harness


def test_harness_applies_the_decorator_settings_unless_overridden():
    dlq = Topology(faust.App("shop"))

    @dlq.handler("orders", retry=["7s"], decode="json")
    def charge(record):
        raise ValueError(record.data["amount"])

    for handler, overrides, expected_attempt_count in ((charge, {}, 2), (functools.partial(charge), {"retry": []}, 1)):
        with Harness(handler, **overrides) as harness:
            harness.send('{"amount": 5}')
            harness.advance("7s")
            (dead_letter,) = harness.dead_letters
            assert (dead_letter.source.topic, dead_letter.attempts, dead_letter.error.message) == (
                "orders",
                expected_attempt_count,
                "5",
            )

    dlq.handler("refunds", retry=[])(charge)
    with pytest.raises(UserError, match="orders, refunds"):
        Harness(charge)
    with Harness(charge, "refunds") as harness:
        harness.send("{}")
        assert harness.ledger.dead == 1


def test_harness_of_an_app_applies_its_config_file_over_the_decorator(tmp_path):
    (tmp_path / "dlq.toml").write_text('[topics.orders]\nretry = ["2s"]\n')
    dlq = Topology(faust.App("billing"), config=tmp_path / "dlq.toml")

    @dlq.handler("orders", retry=["1h"])
    def handle(record):
        raise ValueError

    with Harness.of(dlq, "orders") as harness:
        harness.send("x")
        harness.advance("2s")
        assert [(envelope.app, envelope.attempts) for envelope in harness.dead_letters] == [("billing", 2)]
