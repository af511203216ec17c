"""What `HandlerExecutor` needs from the tasks that it serves."""

from typing import Protocol

from topology.handlers.results import BatchResult
from topology.record import Record


class Work(Protocol):
    records: list[Record]  # empty if all the records that were taken got their outcome without the handler
    is_isolated: bool  # its one record may kill the process, so no other handler may run meanwhile
    has_follow_up: bool  # the task is to be asked again before the other tasks

    def adapt_batch_size(self, records_per_slice: int) -> None: ...


class WorkSource[W: Work](Protocol):
    def take_batch(self) -> W | None:
        """None if nothing can run until the task is scheduled again. `end_batch` must follow a batch with records."""

    async def begin_isolation(self, record: Record) -> bool:
        """Commits that `record` runs next. Returns false if the handler must not be called after all."""

    def process_result(self, batch: W, result: BatchResult) -> None: ...

    async def end_isolation(self) -> None:
        """Commits the outcome of the isolated record."""

    def end_batch(self) -> None: ...
