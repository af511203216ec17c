"""Converts another system's error text to an envelope's `error`: size-limited, redacted and fingerprinted."""

import re
from functools import lru_cache
from itertools import islice

from topology.formats.envelope import Error
from topology.formats.error_info import MAX_MESSAGE_BYTES, compute_fingerprint, truncate_trace, truncate_utf8
from topology.formats.redaction import Redaction

UNKNOWN_TYPE = "UnknownError"
_MAX_FINGERPRINT_FRAMES = 5
_CAUSED_BY = "\nCaused by: "
_EXCEPTION_CLASS = re.compile(r"[\w.$]{0,200}(?:Exception|Error)(?=:|\n|$)")
# Excludes JDK frames, which are common to many causes and change with the JDK version.
_AT_FRAME = re.compile(
    r"\n(?:\t| {1,8})at (?:async |new )?(?![\w.@-]*+/(?:java|jdk|sun)\.|(?:java|jdk|sun)\.)([^\s(]+)"
)
_PYTHON_FRAME = re.compile(r'\n  File "[^"\n]*", line \d+, in (\S+)')
_GENERATED_NAME = re.compile(r"\$\$[^.]*|(?<=\$)(?:Proxy)?\d+|(?::\d+)+$")  # proxies, lambdas, line and column
_VARIABLE_TOKEN = re.compile(r"(?<!\S)[^\s@]++@\S+|(?<![\w-])(?:[^\W\d]|-)*+\d[\w.:-]*")  # addresses, numbers and ids
_PYTHON_TRACEBACK = "Traceback (most recent call last):"
_PYTHON_CHAIN_SEPARATOR = re.compile(r"\n\n(?:The above exception was the direct|During handling of the above) .*\n\n")
_PYTHON_EXCEPTION = re.compile(r"^(?:  \| )?([\w.<>]{1,200}+)(?:: |$)", re.MULTILINE)  # a group's lines have a margin
_JAVA_EXCEPTION = re.compile(r"([\w.$]{1,200}+)(?:: |$)", re.MULTILINE)
_MESSAGE_END = re.compile(r"\n(?:(?:\t| {1,8})(?:at |\.\.\. \d|Suppressed: )|  \+-)")
_SPRING_WRAPPER = re.compile(
    r"org\.springframework\.[\w.]+\.(?:ListenerExecutionFailed|Timestamped|Messaging|MessageHandling|MessageDelivery)Exception"
)
_SPRING_MESSAGE_PREFIX = re.compile(
    r"Listener (?:failed|method '[^']*+' threw exception); (?:nested exception is [\w.$]++: )?"
)


def _parse_exception(section: str, pattern_match: re.Match[str] | None) -> list[tuple[str, str]]:
    """The type and message of the exception that `pattern_match` found in `section`. Empty without a match."""
    if not pattern_match:
        return []
    return [(pattern_match[1], _MESSAGE_END.split(section[pattern_match.end() :], maxsplit=1)[0].strip())]


def _parse_chain(trace: str) -> list[tuple[str, str]]:
    """The type and message of each exception in `trace`, from the outermost to the root cause."""
    chain = []
    if _is_python_trace(trace):
        for section in reversed(_PYTHON_CHAIN_SEPARATOR.split(trace)):
            # A log line may precede the traceback.
            chain += _parse_exception(
                section, _PYTHON_EXCEPTION.search(section, max(section.find(_PYTHON_TRACEBACK), 0))
            )
    else:
        for section in trace.split(_CAUSED_BY):
            chain += _parse_exception(section, _JAVA_EXCEPTION.match(section))
    return chain


def _is_python_trace(trace: str) -> bool:
    return _PYTHON_TRACEBACK in trace and _CAUSED_BY not in trace


def _select_exception(error_type: str, message: str, chain: list[tuple[str, str]]) -> tuple[str, str]:
    """The type and message to show: both of one exception, and not of Spring's wrapper around it."""
    if _SPRING_WRAPPER.fullmatch(error_type):
        return next(
            (exception for exception in chain if not _SPRING_WRAPPER.fullmatch(exception[0])), (error_type, message)
        )
    for index, (chained_type, chained_message) in enumerate(chain):
        if chained_type == error_type:
            # The message header describes the outermost exception, also where the type header names its cause.
            return error_type, chained_message if index or not message else message
    prefix = _SPRING_MESSAGE_PREFIX.match(message)
    return error_type, message[prefix.end() :] if prefix else message


def describe_external_error(error_type: str, message: str, trace: str, redaction: Redaction) -> Error:
    """`error_type`, `message` and `trace` may each be empty. `trace` is a Java, JavaScript or Python trace."""
    if not trace and message.startswith(_PYTHON_TRACEBACK):
        message, trace = "", message
    chain, is_python = _parse_chain(trace.replace("\r\n", "\n")), _is_python_trace(trace)
    if not error_type:
        class_match = _EXCEPTION_CLASS.match(trace or message)
        error_type = chain[0][0] if is_python and chain else class_match[0] if class_match else ""
        message = message.removeprefix(f"{error_type}: ") if error_type else message
    error_type, message = _select_exception(error_type.strip(), message, chain)
    if not message and is_python and chain:  # a type header often lacks the module that the trace has
        message = chain[0][1]
    error_type = truncate_utf8(error_type or UNKNOWN_TYPE, 200)
    root_cause_index = trace.rfind(_CAUSED_BY)
    cause = trace[root_cause_index + len(_CAUSED_BY) :].partition("\n")[0].rstrip() if root_cause_index >= 0 else ""
    functions = _parse_functions(trace, max(root_cause_index, 0)) or _parse_functions(trace, 0)
    root_cause_type = cause.partition(":")[0]
    if is_python and len(chain) > 1:
        cause = ": ".join(filter(None, chain[-1]))
    if redaction:
        message, cause, trace = map(redaction.mask, (message, cause, trace))
    message, cause = truncate_utf8(message, MAX_MESSAGE_BYTES), truncate_utf8(cause, MAX_MESSAGE_BYTES)
    fingerprint = compute_fingerprint(
        error_type, root_cause_type, *functions or [_VARIABLE_TOKEN.sub("#", cause or message)]
    )
    # Java prints the root cause last, followed by its frames. Masking can have moved it.
    trace = truncate_trace(trace, trace.rfind(_CAUSED_BY) + 1 or None)
    return Error(
        error_type, message, trace, cause or None, fingerprint, truncate_utf8(functions[0], 200) if functions else ""
    )


def _parse_functions(trace: str, start: int) -> list[str]:
    """Return the innermost function names from index `start` of `trace`, the raising function first."""
    at_frames = [match[1] for match in islice(_AT_FRAME.finditer(trace, start), _MAX_FINGERPRINT_FRAMES)]
    return [
        _normalize_function_name(frame[:300])
        for frame in at_frames or _PYTHON_FRAME.findall(trace)[: -_MAX_FINGERPRINT_FRAMES - 1 : -1]
    ]


@lru_cache(maxsize=4096)
def _normalize_function_name(frame: str) -> str:
    return _GENERATED_NAME.sub("", frame).rpartition("/")[2]
