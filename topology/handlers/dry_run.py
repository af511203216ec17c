"""Runs the local handler on one dead letter, and publishes nothing."""

import asyncio
from contextvars import copy_context
from dataclasses import dataclass
from time import monotonic

from msgspec.structs import replace

from topology.config.app_config import Config
from topology.errors import UserError
from topology.formats.envelope import Envelope, Error
from topology.formats.error_info import describe_error
from topology.handlers.binding import Binding, create_binding
from topology.handlers.invocation import HandlerInvocation
from topology.handlers.invokers import ThreadInvoker, invoke_async
from topology.handlers.watchdog import LoopMonitor
from topology.kafka.clients import now_ms
from topology.record import Send, SourcePartition, create_record


@dataclass(frozen=True)
class DryRunResult:
    error: Error | None
    sends: list[Send]
    is_fatal: bool


def run_handler_once(config: Config, topic: str, envelope: Envelope) -> DryRunResult:
    """The handler sees what it would on a replay. Its own side effects are real."""
    binding = create_binding(config, topic)
    source = SourcePartition(topic, envelope.source.partition, "")
    record = create_record(replace(envelope, attempts=0, redrives=envelope.redrives + 1), source)
    invocation = HandlerInvocation([record], binding.settings, 0, now_ms)
    runner = asyncio.Runner()
    has_returned = runner.run(_invoke_with_timeout(binding, invocation))
    result = invocation.end()
    if has_returned:
        runner.close()  # which would wait for a stuck handler
    if (error := result.failures[0].error if result.failures else result.batch_error) is None:
        return DryRunResult(None, result.sends.get(record, []), False)
    is_fatal = binding.policy.get_non_retryable_reason(error) is not None
    return DryRunResult(describe_error(error, config.redact.bind_records(record)), [], is_fatal)


async def _invoke_with_timeout(binding: Binding, invocation: HandlerInvocation) -> bool:
    """Returns false if the handler is stuck."""
    if (handler := binding.handler) is None:
        raise UserError(
            f"{binding.topic} has no handler in the configuration. Name one with --handler module:function."
        )

    async def invoke_handler() -> None:
        if binding.is_async:
            await invoke_async(handler, invocation, task)
        else:
            await ThreadInvoker(handler, copy_context()).invoke(invocation)

    task, is_stuck = asyncio.create_task(invoke_handler()), False
    with LoopMonitor([binding.settings.timeout]) as monitor:
        while not (task.done() or is_stuck):
            started_at = monotonic()
            stalled_seconds = await monitor.wait_for_tick(task)
            is_stuck = not task.done() and invocation.enforce_timeout(monotonic() - started_at, stalled_seconds)
    return not is_stuck
