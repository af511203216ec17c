"""Everything that the CLI prints. All text is escaped here, and none is read as markup."""

import json
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched
from typing import TYPE_CHECKING, Any

import msgspec
from confluent_kafka import KafkaError, KafkaException
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from topology.client.display import escape_unprintable, truncate_text
from topology.errors import UserError

if TYPE_CHECKING:
    from rich.progress import Progress


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError


STDOUT = _Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
STDERR = _Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def print_line(text: str = "", style: str = "", console: Console = STDOUT) -> None:
    """Print one line. Line feeds in `text` are escaped, so that a record cannot forge a line of output."""
    console.print(Text(escape_unprintable(text), style))


def print_notice(text: str, style: str = "") -> None:
    """Print a diagnostic line to standard error, apart from the command's result."""
    print_line(text, style, STDERR)


def print_block(text: str, console: Console = STDOUT) -> None:
    """Print multi-line `text`, indented."""
    console.file.writelines(f"  {escape_unprintable(line)}\n" for line in text.removesuffix("\n").split("\n"))


def print_error(text: str) -> None:
    STDERR.print(Text.assemble(("dlq: ", "bold red"), escape_unprintable(text, keep_newlines=True)))


def format_kafka_error(error: KafkaException) -> str:
    cause = error.args[0] if error.args else error
    description = cause.str() if isinstance(cause, KafkaError) else str(cause)
    return f"Kafka failed: {description.rstrip('.')}. Check that its brokers are up, and try again."


def print_json(document: object) -> None:
    """Print `document` as one line of ASCII JSON, which contains no terminal control characters."""
    sys.stdout.write(json.dumps(msgspec.to_builtins(document)) + "\n")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], console: Console = STDOUT) -> int:
    """Print `rows` and return their count. Integers are right-aligned, and only the last column is truncated."""
    widths, row_count = list(map(len, headings)), 0
    for batch in batched(rows, 1000, strict=False):
        right_aligned = [any(isinstance(row[column], int) for row in batch) for column in range(len(headings))]
        lines = [[_format_cell(value) for value in row] for row in batch]
        widths = [max(width, *(cell_len(line[column]) for line in lines)) for column, width in enumerate(widths)]
        last_column_width = (
            max(30, console.width - sum(widths[:-1]) - 2 * len(headings)) if console.is_terminal else None
        )
        if not row_count:
            print_line(_format_row(headings, widths, right_aligned, None), "bold", console)
        console.file.writelines(_format_row(line, widths, right_aligned, last_column_width) + "\n" for line in lines)
        row_count += len(lines)
    return row_count


def _format_cell(value: object) -> str:
    return f"{value:,}" if isinstance(value, int) else "-" if value is None else escape_unprintable(str(value))


def _format_row(
    cells: Sequence[str], widths: list[int], right_aligned: list[bool], last_column_width: int | None
) -> str:
    padded = []
    for cell, width, is_right_aligned in zip(
        [*cells[:-1], truncate_text(cells[-1], last_column_width)], widths, right_aligned, strict=True
    ):
        padding = " " * (width - cell_len(cell))
        padded.append(padding + cell if is_right_aligned else cell + padding)
    return "  ".join(padded).rstrip()


def print_fields(fields: Iterable[tuple[str, object]], console: Console = STDOUT) -> None:
    """Print a line for each (label, value), except where the value is None or empty."""
    for label, value in fields:
        if value not in (None, ""):
            console.print(Text.assemble((f"  {label:<10} ", "dim"), _format_cell(value)))


def require_confirmation(question: str) -> None:
    """Raises UserError unless the answer is yes."""
    STDERR.print(Text(f"{escape_unprintable(question)} [y/N] "), end="")
    answer = sys.stdin.buffer.readline(100)
    if not sys.stdin.isatty() or not answer:
        STDERR.print()
    if answer.strip().lower() not in (b"y", b"yes"):
        raise UserError("Nothing was changed." + ("" if answer else " To go ahead without being asked, add --yes."))


class ProgressBar:
    """A progress bar on a terminal after 0.3 s; otherwise a line every 10 s."""

    def __init__(self, title: str) -> None:
        self._title = escape_unprintable(title)
        self._next_update_at = time.monotonic() + (0.3 if STDERR.is_terminal else 10)
        self._progress: Progress | None = None

    def update(self, completed: int, total: int, detail: str = "") -> None:
        if time.monotonic() < self._next_update_at:
            return
        if not STDERR.is_terminal:
            self._next_update_at = time.monotonic() + 10
            print_notice(f"{self._title}: {completed:,} of {total:,}  {detail}".rstrip())
            return
        self._progress = self._progress or self._start_progress()
        self._progress.update(
            self._progress.task_ids[0], completed=completed, total=total, detail=escape_unprintable(detail)
        )

    def _start_progress(self) -> Progress:
        from rich import progress

        column_options: dict[str, Any] = {"markup": False}
        display = progress.Progress(
            progress.TextColumn("{task.description}", **column_options),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.fields[detail]}", **column_options),
            console=STDERR,
            transient=True,
            redirect_stdout=False,
        )
        display.add_task(self._title, detail="")
        display.start()
        return display

    def close(self) -> None:
        if self._progress:
            self._progress.stop()


@contextmanager
def show_progress(title: str) -> Iterator[ProgressBar]:
    bar = ProgressBar(title)
    try:
        yield bar
    finally:
        bar.close()
