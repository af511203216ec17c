"""Only the header names that faust-dlq writes are reserved. Other names that start with `dlq.` are the user's."""

import pytest

from topology.errors import UserError
from topology.stores.retry_store import WAKE_HEADER
from topology.testing import Harness

USER_HEADERS = [("dlq.original.topic", b"orders"), ("tenant", b"a"), ("dlq.replay.count", None)]
RESERVED_NAMES = ["dlq.replay", "dlq.index", "dlq.erased", WAKE_HEADER]


@pytest.mark.parametrize("reserved_names", [[], *([name] for name in RESERVED_NAMES)], ids=str)
def test_user_header_with_dlq_prefix_reaches_handler_retry_envelope_and_replay(reserved_names):
    received = []

    async def handle(record):
        received.append(record.headers)
        if not record.redrives:
            raise ValueError("failed")

    with Harness(handle, retry=["1s"]) as harness:
        harness.send(b"order", headers=[*USER_HEADERS, *((name, b"x") for name in reserved_names)])
        harness.advance("1s")
        assert [dead_letter.get_header_pairs() for dead_letter in harness.dead_letters] == [USER_HEADERS]
        assert harness.redrive().succeeded == 1
    assert received == [USER_HEADERS] * 3


def test_repair_accepts_a_user_header_with_dlq_prefix_and_rejects_reserved_names():
    async def handle(record):
        raise ValueError("failed")

    with Harness(handle, retry=[]) as harness:
        record_id = harness.send(b"order")

        def repair_header(name):
            harness.command("repair", repairs=[{"id": record_id, "headers": [{"name": name, "value": "a"}]}])

        repair_header("dlq.tenant")
        for name in RESERVED_NAMES:
            with pytest.raises(UserError, match=name):
                repair_header(name)
        assert [dead_letter.get_header_pairs() for dead_letter in harness.dead_letters] == [[("dlq.tenant", b"a")]]
