"""`dead_ttl` is disabled by default."""

from tests.component.harness_helpers import raise_fatal
from topology.testing import Harness


def test_dead_letter_does_not_expire_by_default():
    with Harness(raise_fatal) as harness:
        harness.send("order")
        for _ in range(4):
            harness.advance("100d")
        assert (harness.ledger.dead, harness.archive) == (1, [])
