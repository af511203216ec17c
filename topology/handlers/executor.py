"""Runs one topic's handler on the batches of its tasks, in as many slots as its `concurrency`."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import copy_context
from time import monotonic
from typing import Any

from topology.handlers.binding import Binding
from topology.handlers.invocation import HandlerInvocation
from topology.handlers.invokers import ThreadInvoker, invoke_async
from topology.handlers.isolation_lock import IsolationLock
from topology.handlers.results import BatchResult
from topology.handlers.work_source import Work, WorkSource
from topology.record import Record
from topology.utils.histogram import Histogram

log = logging.getLogger("topology.task")

_TIME_SLICE_SECONDS = 0.003  # for which handlers that never wait may keep the event loop
_MAX_BATCH_SECONDS = 4 * _TIME_SLICE_SECONDS  # a batch is sized for one slice; what is left at this limit is requeued
_BLOCKING_SECONDS = 0.05  # a batch this long may have blocked the event loop, which then gets a pause
_PAUSE_SECONDS = 0.002  # enough for the several loop iterations that a commit or an HTTP request takes

type ResultObserver = Callable[[list[Record], BatchResult], None]


class _SlotTask(asyncio.Task[None]):
    """The task that an async handler sees as `current_task()`. Cancelling it affects only the call in progress."""

    invocation: HandlerInvocation | None = None  # while the task is in the handler

    def cancel(self, msg: Any = None) -> bool:
        if self.invocation is None:
            return False
        self.invocation.stop()
        return super().cancel(msg)

    def stop(self) -> None:
        super().cancel()


class _Slot:
    """One asyncio task, and for a plain handler one thread. A slot whose handler is stuck is replaced."""

    task: _SlotTask
    source: WorkSource[Any]
    batch: Work

    def __init__(self) -> None:
        self.thread: ThreadInvoker | None = None
        self.invocation: HandlerInvocation | None = None  # until it has ended
        self.started_at = 0.0


class HandlerExecutor:
    def __init__(
        self,
        binding: Binding,
        isolation_lock: IsolationLock,
        get_time_ms: Callable[[], int],
        load_topic_metadata: Callable[[set[str]], Awaitable[None]],
        on_error: Callable[[BaseException], None],
        on_result: ResultObserver | None = None,
    ) -> None:
        """`load_topic_metadata` is awaited with the topics of a result's sends, before the result is processed."""
        self.binding, self._isolation_lock, self._get_time_ms = binding, isolation_lock, get_time_ms
        self._load_topic_metadata, self._on_error, self._on_result = load_topic_metadata, on_error, on_result
        self.stuck_record_ids: set[str] = set()  # of the calls that outlived their timeout and have not returned
        self.stuck_call_count = 0
        self.handler_seconds = Histogram()
        self._handler: Any = binding.handler  # no slot exists without one
        self._concurrency = binding.settings.concurrency
        self._clean_context = copy_context()
        self._slots: set[_Slot] = set()
        self._idle_slots: list[asyncio.Future[None]] = []
        self._run_queue: deque[WorkSource[Any]] = deque()
        self._scheduled: set[WorkSource[Any]] = set()
        self._yield_lock = asyncio.Lock()
        self._yielded_at = self._pause_seconds = 0.0
        self._timeouts_checked_at = monotonic()
        self._is_stopped = False

    @property
    def is_busy(self) -> bool:
        return bool(self._run_queue) or len(self._idle_slots) < len(self._slots)

    def schedule(self, source: WorkSource[Any]) -> None:
        """Asks `source` for batches until it has none."""
        if source not in self._scheduled and self._handler is not None:
            self._scheduled.add(source)
            self._run_queue.appendleft(source)  # to the front: it may have a retry that is due
            self._activate_slot()

    def interrupt(self, source: WorkSource[Any]) -> bool:
        """Ends the invocations of `source` after the calls in progress. Returns whether there are any."""
        invocations = [slot.invocation for slot in self._slots if slot.invocation and slot.source is source]
        for invocation in invocations:
            invocation.stop()
        return bool(invocations)

    def stop(self) -> None:
        self._is_stopped = True
        for slot in self._slots:
            slot.task.stop()
        self._idle_slots.clear()

    # Slots

    def _activate_slot(self) -> None:
        if self._idle_slots:
            self._idle_slots.pop().set_result(None)
        elif len(self._slots) < self._concurrency and not self._is_stopped:
            self._slots.add(slot := _Slot())
            self._start_task(slot)

    def _start_task(self, slot: _Slot, first_step: Callable[[], Coroutine[Any, Any, None]] | None = None) -> None:
        name, context = f"dlq {self.binding.topic}", self._clean_context.copy()
        slot.task = _SlotTask(self._run_slot(slot, first_step), name=name, context=context)

    async def _run_slot(self, slot: _Slot, first_step: Callable[[], Coroutine[Any, Any, None]] | None) -> None:
        own_task, is_available = slot.task, self._isolation_lock.is_available
        try:
            if first_step:
                await first_step()
            while slot.task is own_task and slot in self._slots and not self._is_stopped:
                if monotonic() - self._yielded_at > _TIME_SLICE_SECONDS:
                    await self._yield_to_loop()
                while not is_available.is_set():
                    await is_available.wait()
                if self._run_queue:
                    await self._run_next_batch(slot)
                else:
                    self._idle_slots.append(idle := asyncio.get_running_loop().create_future())
                    await idle
        except Exception as error:
            self._slots.discard(slot)
            self._on_error(error)
        finally:
            if slot.thread:
                slot.thread.stop()

    async def _yield_to_loop(self) -> None:
        """Slots pass one at a time, so that the event loop runs between any two handlers that block it."""
        async with self._yield_lock:
            if monotonic() - self._yielded_at > _TIME_SLICE_SECONDS:
                pause_seconds, self._pause_seconds = self._pause_seconds, 0.0
                await asyncio.sleep(pause_seconds)
                self._yielded_at = monotonic()

    # One batch

    async def _run_next_batch(self, slot: _Slot) -> None:
        slot.started_at = monotonic()
        source, batch = self._run_queue.popleft(), None
        try:
            batch = source.take_batch()
        finally:
            if batch is None:
                self._scheduled.discard(source)
        if batch is None:
            return
        if batch.has_follow_up:
            self._run_queue.appendleft(source)
        else:
            self._run_queue.append(source)
        if not batch.records:
            return
        if self._idle_slots or len(self._slots) < self._concurrency:
            self._activate_slot()
        slot.source, slot.batch = source, batch
        if not batch.is_isolated:
            self._isolation_lock.acquire_shared()
        else:
            await self._isolation_lock.acquire_exclusive()
            if not await source.begin_isolation(batch.records[0]):
                await self._complete_batch(slot, BatchResult(0))
                return
        deadline = slot.started_at + _MAX_BATCH_SECONDS
        invocation = HandlerInvocation(batch.records, self.binding.settings, deadline, self._get_time_ms)
        slot.invocation = invocation
        if self.binding.is_async:
            slot.task.invocation = invocation
            if not self._keep_task(slot, invocation, await invoke_async(self._handler, invocation, slot.task)):
                return
        else:
            slot.thread = slot.thread or ThreadInvoker(self._handler, self._clean_context)
            await slot.thread.invoke(invocation)
        if slot.invocation is invocation:
            await self._complete_batch(slot, invocation.end())

    def _keep_task(self, slot: _Slot, invocation: HandlerInvocation, is_reusable: bool) -> bool:
        """Returns false if the handler has made the slot's task unsafe to reuse. A new task then continues."""
        slot.task.invocation = None
        if is_reusable and not slot.task.cancelling():
            return True
        if slot.invocation is invocation and not self._is_stopped:
            invocation.task, invocation.has_returned = None, True
            self._start_task(slot, lambda: self._resume_invocation(slot, invocation))
        return False

    async def _resume_invocation(self, slot: _Slot, invocation: HandlerInvocation) -> None:
        slot.task.invocation, invocation.has_returned = invocation, False
        is_reusable = await invoke_async(self._handler, invocation, slot.task)
        if self._keep_task(slot, invocation, is_reusable) and slot.invocation is invocation:
            await self._complete_batch(slot, invocation.end())

    async def _complete_batch(self, slot: _Slot, result: BatchResult) -> None:
        source, batch, called_count, slot.invocation = slot.source, slot.batch, result.called_count, None
        if not batch.is_isolated:
            self._isolation_lock.release_shared()
        try:
            if called_count:
                self.handler_seconds.observe((seconds := monotonic() - slot.started_at) / called_count, called_count)
                if seconds > _BLOCKING_SECONDS and self._yielded_at < slot.started_at and self.binding.is_async:
                    self._pause_seconds = _PAUSE_SECONDS
            if self._on_result:
                self._on_result(batch.records[:called_count], result)
            if result.sends:
                await self._load_topic_metadata({send.topic for sends in result.sends.values() for send in sends})
            if not self._is_stopped:
                source.process_result(batch, result)
            if self._concurrency == 1:
                batch.adapt_batch_size(int(called_count * _TIME_SLICE_SECONDS / (monotonic() - slot.started_at)))
            if batch.is_isolated:
                await source.end_isolation()
        finally:
            if batch.is_isolated:
                self._isolation_lock.release_exclusive()
            source.end_batch()

    # Timeouts

    def enforce_timeouts(self, now: float, stalled_seconds: float) -> None:
        """`stalled_seconds` is for how long the event loop was blocked since the previous call."""
        elapsed_seconds, self._timeouts_checked_at = now - self._timeouts_checked_at, now
        stalled_seconds = min(stalled_seconds, elapsed_seconds)
        for slot in list(self._slots):
            if slot.invocation and slot.invocation.enforce_timeout(elapsed_seconds, stalled_seconds):
                self._replace_stuck_slot(slot, slot.invocation)

    def _replace_stuck_slot(self, slot: _Slot, invocation: HandlerInvocation) -> None:
        records = invocation.records if self.binding.settings.batch else [invocation.current_item]
        record_ids = {record.id for record in records}
        log.warning("The handler of %s is stuck on %s, and cannot be stopped.", self.binding.topic, min(record_ids))
        result, slot.invocation = invocation.end(), None
        self._slots.remove(slot)
        self.stuck_record_ids |= record_ids
        self.stuck_call_count += 1

        def on_return(_: object) -> None:
            self.stuck_record_ids -= record_ids
            self.stuck_call_count -= 1

        slot.task.add_done_callback(on_return)
        self._slots.add(replacement := _Slot())
        self._start_task(replacement, lambda: self._complete_batch(slot, result))
