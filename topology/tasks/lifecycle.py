"""The state machine of one task instance. A restart creates a new instance, with a new `TaskLifecycle`."""

import asyncio
from collections.abc import Callable
from enum import Enum, auto


class TaskState(Enum):
    CREATED = auto()
    RESTORING = auto()  # reads its state from Kafka, and calls no handler
    RUNNING = auto()
    CLOSING = auto()  # starts no new work, and commits what it has finished
    CLOSED = auto()  # does nothing more; what it had not committed is discarded


_TRANSITIONS = {
    TaskState.CREATED: {TaskState.RESTORING, TaskState.CLOSED},
    TaskState.RESTORING: {TaskState.RUNNING, TaskState.CLOSING, TaskState.CLOSED},
    TaskState.RUNNING: {TaskState.CLOSING, TaskState.CLOSED},
    TaskState.CLOSING: {TaskState.CLOSED},
    TaskState.CLOSED: set(),
}


class IllegalTransitionError(RuntimeError):
    pass


class TaskLifecycle:
    def __init__(self, task_id: str) -> None:
        self.task_id = task_id
        self.state = TaskState.CREATED
        self._closed = asyncio.Event()
        self._close_callbacks: list[Callable[[], None]] = []

    def call_on_close(self, callback: Callable[[], None]) -> None:
        """`callback` runs within the transition to CLOSED."""
        self._close_callbacks.append(callback)

    def transition_to(self, state: TaskState) -> None:
        if state not in _TRANSITIONS[self.state]:
            raise IllegalTransitionError(f"Task {self.task_id} cannot go from {self.state.name} to {state.name}.")
        self.state = state
        if state is TaskState.CLOSED:
            self._closed.set()
            while self._close_callbacks:
                self._close_callbacks.pop()()

    @property
    def is_closed(self) -> bool:
        return self.state is TaskState.CLOSED

    @property
    def accepts_work(self) -> bool:
        return self.state in (TaskState.RESTORING, TaskState.RUNNING)

    async def wait_until_closed(self) -> None:
        await self._closed.wait()
