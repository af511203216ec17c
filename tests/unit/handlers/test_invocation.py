import asyncio
import math
from contextvars import Context

import pytest

from tests.support.task_components import SOURCE, START_MS, create_envelope
from topology.config.topic_settings import TopicSettings
from topology.errors import HandlerTimeout
from topology.handlers.invocation import HandlerInvocation
from topology.handlers.invokers import ThreadInvoker, invoke_async
from topology.handlers.results import BatchResult, Failure
from topology.record import Send, SourcePartition, create_record

ERROR = ValueError("failed")


@pytest.fixture
def records():
    return [create_record(create_envelope(offset), SourcePartition(SOURCE, 0, "00000000")) for offset in range(3)]


@pytest.fixture(params=["async", "thread"])
def invoke_handler(request, records):
    """Runs a plain function through each invoker, and returns the `BatchResult`."""

    def invoke_handler(handler, *, batch=None, deadline=math.inf):
        invocation = HandlerInvocation(records, TopicSettings(batch=batch), deadline, lambda: START_MS)

        async def handle_async(item):
            handler(item)

        async def run_invoker():
            if request.param == "async":
                assert await invoke_async(handle_async, invocation, asyncio.current_task())
            else:
                await (invoker := ThreadInvoker(handler, Context())).invoke(invocation)
                invoker.stop()

        asyncio.run(run_invoker())
        return invocation.end()

    return invoke_handler


def test_result_of_passing_records_has_only_their_count(invoke_handler):
    assert invoke_handler(lambda _: None) == BatchResult(3)


def test_result_has_each_failure_and_the_sends_of_passing_records(invoke_handler, records):
    def handle_record(record):
        if record.offset < 2:
            record.send("invoices", b"value")
        if record.offset == 0:
            raise ERROR

    expected_sends = {records[1]: [Send("invoices", b"value", None, [])]}
    assert invoke_handler(handle_record) == BatchResult(3, [Failure(records[0], ERROR, START_MS)], expected_sends)
    assert invoke_handler(lambda _: None) == BatchResult(3)


def test_batch_handler_fails_single_records_in_batch_order(invoke_handler, records):
    def handle_batch(batch):
        batch[2].fail(ERROR)
        batch[0].fail(ERROR)

    result = invoke_handler(handle_batch, batch=3)
    assert (result.called_count, [failure.record for failure in result.failures]) == (3, [records[0], records[2]])


def test_batch_error_discards_the_sends_and_failures_of_the_attempt(invoke_handler):
    def handle_batch(batch):
        batch[0].send("invoices", b"value")
        batch[1].fail(KeyError())
        raise ERROR

    assert invoke_handler(handle_batch, batch=3) == BatchResult(3, batch_error=ERROR)
    assert invoke_handler(lambda _: None, batch=3) == BatchResult(3)


def test_invocation_past_its_deadline_calls_only_the_first_record(invoke_handler, records):
    called_records = []
    assert invoke_handler(called_records.append, deadline=0) == BatchResult(1)
    assert called_records == records[:1]


def test_send_on_a_record_whose_attempt_has_ended_fails_the_caller(invoke_handler, records):
    result = invoke_handler(lambda _: records[0].send("invoices", b"value"))
    assert [(failure.record.offset, type(failure.error)) for failure in result.failures] == [
        (1, RuntimeError),
        (2, RuntimeError),
    ]
    assert len(result.sends[records[0]]) == 1


def test_interrupted_call_that_returns_fails_with_a_timeout(records):
    invocation = HandlerInvocation(records, TopicSettings(), math.inf, lambda: START_MS)
    invocation.interrupted_item = records[0]

    result = invocation.end()

    assert (result.called_count, [type(failure.error) for failure in result.failures]) == (1, [HandlerTimeout])
