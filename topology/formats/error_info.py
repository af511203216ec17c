"""Converts an exception to an envelope's `error`: size-limited valid UTF-8, and a fingerprint of its cause."""

import linecache
import re
import sys
from functools import lru_cache
from hashlib import blake2b
from typing import Any

from msgspec.structs import replace

from topology.formats.envelope import Envelope, Error
from topology.formats.error_codes import admit_code, read_error_code
from topology.formats.redaction import Redaction

MAX_MESSAGE_BYTES = 1024
MAX_TRACE_BYTES = 8192
_MAX_CHAINED_EXCEPTIONS = 8
_MAX_FRAMES = 1500
_MAX_NOTES, _MAX_NOTES_BYTES = 16, 2048  # for each exception
_HEAD_FRAME_COUNT, _TAIL_FRAME_COUNT = 5, 25
# Frames omitted from traces and fingerprints. Frames of `topology.kafka.registry` count as decoder frames.
_FRAMEWORK_MODULES = re.compile(r"concurrent\.futures\.|topology\.(?!kafka\.)")

type _Frame = tuple[str, int, str, str]  # file, line, function, module


def truncate_utf8(text: str, max_bytes: int) -> str:
    """Return at most `max_bytes` bytes of valid UTF-8, ending on a character boundary."""
    if len(text) <= max_bytes and text.isascii():
        return text
    data = text[: max_bytes + 1].encode(errors="backslashreplace")
    return data.decode() if len(data) <= max_bytes else data[: max_bytes - 3].decode(errors="ignore") + "..."


def compute_fingerprint(*parts: str) -> str:
    return blake2b("\n".join(parts).encode(errors="replace"), digest_size=6).hexdigest()


def list_error_chain(error: BaseException, *, include_context: bool) -> list[BaseException]:
    """Return `error`, then its `raise ... from` causes and exception group members, depth first.

    With `include_context`, also follow `__context__`: the error that was being handled when another was raised.
    """
    if error.__cause__ is None and error.__context__ is None and not isinstance(error, BaseExceptionGroup):
        return [error]
    pending = [error]
    seen: dict[int, BaseException] = {}
    while pending and len(seen) < 100:
        if id(current := pending.pop()) not in seen:
            seen[id(current)] = current
            if current.__cause__ is not None:
                pending.append(current.__cause__)
            elif include_context and current.__context__ is not None and not current.__suppress_context__:
                pending.append(current.__context__)
            if isinstance(current, BaseExceptionGroup):
                pending.extend(reversed(current.exceptions))
    return [*seen.values()]


def _format_message(error: object, redaction: Redaction) -> str:
    try:
        text = str(error)
    except BaseException:
        return "<str() of the exception failed>"
    return truncate_utf8(redaction.mask(text[: 16 * MAX_MESSAGE_BYTES]), MAX_MESSAGE_BYTES)


def _format_notes(error: BaseException, redaction: Redaction) -> str:
    """Return the notes from `error.add_note`, each followed by a line feed."""
    try:
        if not (notes := getattr(error, "__notes__", None)):
            return ""
        notes = notes[:_MAX_NOTES] if isinstance(notes, list | tuple) else [notes]
    except BaseException:
        return ""
    return truncate_utf8("\n".join(_format_message(note, redaction) for note in notes), _MAX_NOTES_BYTES) + "\n"


def _describe_raise_site(error: BaseException) -> tuple[str, str, str, str]:
    error_class: Any = type(error)
    frames: list[_Frame] = []
    traceback = error.__traceback__
    while traceback and len(frames) < _MAX_FRAMES:  # re-raising one exception object extends its traceback
        frame = traceback.tb_frame
        code = frame.f_code  # not used as the cache key: its hash is recomputed on every call
        frames.append((code.co_filename, traceback.tb_lineno, code.co_qualname, frame.f_globals.get("__name__", "")))
        traceback = traceback.tb_next
    return _describe_frames(error_class, tuple(frames))


def _is_library_frame(frame: _Frame, outermost: _Frame) -> bool:
    """The package of `outermost` is the application, even if it is installed in site-packages."""
    package = str(frame[3]).partition(".")[0]
    return package != str(outermost[3]).partition(".")[0] and (
        package in sys.stdlib_module_names or "site-packages" in frame[0]
    )


@lru_cache(maxsize=2048)
def _describe_frames(error_class: type, frames: tuple[_Frame, ...]) -> tuple[str, str, str, str]:
    """Return the type name, formatted stack, function and fingerprint. Formatting costs 100 times a cache lookup.

    The fingerprint hashes the type, the functions and the source of the raising line. It excludes messages and
    line numbers, which differ between failures with one cause.
    """
    module = "topology" if error_class.__module__ == "topology.errors" else error_class.__module__
    type_name = truncate_utf8(
        error_class.__qualname__ if module == "builtins" else f"{module}.{error_class.__qualname__}", 200
    )
    user_frames = [frame for frame in frames if not _FRAMEWORK_MODULES.match(str(frame[3]))]
    source_lines = [linecache.getline(file, line_number or 0).strip()[:200] for file, line_number, _, _ in user_frames]
    formatted_frames = [
        f'  File "{file}", line {line_number}, in {function}\n' + (f"    {source}\n" if source else "")
        for (file, line_number, function, _), source in zip(user_frames, source_lines, strict=True)
    ]
    if (omitted_count := len(formatted_frames) - _HEAD_FRAME_COUNT - _TAIL_FRAME_COUNT) > 0:
        formatted_frames[_HEAD_FRAME_COUNT:-_TAIL_FRAME_COUNT] = [f"  ... {omitted_count} more frames ...\n"]
    stack = "".join(["Traceback (most recent call last):\n", *formatted_frames]) if formatted_frames else ""
    functions = [f"{module}.{function}" for _, _, function, module in user_frames]
    raising_line = re.sub(r"\s+", "", source_lines[-1]) if source_lines else ""
    app_functions = [
        function
        for function, frame in zip(functions, user_frames, strict=True)
        if not _is_library_frame(frame, user_frames[0])
    ]
    where = truncate_utf8(app_functions[-1], 200) if app_functions else ""
    return (
        type_name,
        truncate_utf8(stack, 4 * MAX_TRACE_BYTES),
        where,
        compute_fingerprint(type_name, *dict.fromkeys(functions), raising_line),
    )


def describe_error(error: BaseException, redaction: Redaction) -> Error:
    type_name, stack, where, fingerprint = _describe_raise_site(error)
    message = _format_message(error, redaction)
    trace, cause = f"{stack}{type_name}: {message}\n{_format_notes(error, redaction)}", None
    code = read_error_code(error)
    if wrapped := list_error_chain(error, include_context=True)[1:]:
        for inner in wrapped[: _MAX_CHAINED_EXCEPTIONS - 1] + wrapped[_MAX_CHAINED_EXCEPTIONS - 1 :][-1:]:
            inner_type_name, inner_stack, inner_where, inner_fingerprint = _describe_raise_site(inner)
            cause = f"{inner_type_name}: {_format_message(inner, redaction)}"
            notes = _format_notes(inner, redaction)
            trace = f"{inner_stack}{cause}\n{notes}\nThe exception above led to this one:\n\n{trace}"
            where = inner_where or where
        fingerprint = compute_fingerprint(fingerprint, inner_fingerprint)
        # The outermost code in the chain, and the root cause's.
        code = code or next(filter(None, map(read_error_code, wrapped[:-1])), "")
        code = f"{code} {read_error_code(wrapped[-1])}".strip()
    if code and admit_code(fingerprint, code):
        fingerprint = compute_fingerprint(fingerprint, code)
    return Error(type_name, message, truncate_trace(trace), cause, fingerprint, where)


def mask_error_text(envelope: Envelope, redaction: Redaction) -> Envelope:
    """Apply `redaction` to the error and history of `envelope`, for text that `describe_error` has not masked."""
    error, mask = envelope.error, redaction.mask
    return replace(
        envelope,
        error=replace(
            error,
            message=truncate_utf8(mask(error.message), MAX_MESSAGE_BYTES),
            trace=truncate_trace(mask(error.trace)),
            cause=error.cause and truncate_utf8(mask(error.cause), max(len(error.cause.encode()), MAX_MESSAGE_BYTES)),
        ),
        history=[
            replace(attempt, message=truncate_utf8(mask(attempt.message), MAX_MESSAGE_BYTES))
            for attempt in envelope.history
        ],
    )


def truncate_trace(trace: str, tail_index: int | None = None) -> str:
    """Limit `trace` to MAX_TRACE_BYTES, keeping its head and tail, which hold the error and its root cause.

    The tail starts at `tail_index`. By default, it is the end of `trace`.
    """
    if 4 * len(trace) <= MAX_TRACE_BYTES or len(data := trace.encode()) <= MAX_TRACE_BYTES:
        return trace
    max_tail_bytes = MAX_TRACE_BYTES // 2
    if tail_index is None:
        head, tail = data, data[-max_tail_bytes:]
    else:
        head, tail = trace[:tail_index].encode(), truncate_utf8(trace[tail_index:], max_tail_bytes).encode()
    if len(head) > (max_head_bytes := MAX_TRACE_BYTES - max_tail_bytes - 8):  # reserves space for the ellipsis line
        head = head[:max_head_bytes] + b"\n  ...\n"
    return (head + tail).decode(errors="ignore")
