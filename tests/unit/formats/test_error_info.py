"""Any exception converts to size-limited valid text with a stable fingerprint."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.support.strategies import seeded
from topology.formats.error_info import MAX_MESSAGE_BYTES, MAX_TRACE_BYTES, describe_error, truncate_utf8
from topology.formats.redaction import Redaction

any_text = st.text(st.characters(exclude_categories=()))  # lone surrogates too
long_text = st.builds(lambda text, repeat_count: text * repeat_count, any_text, st.sampled_from([1, 300, 5000]))


@seeded
@given(long_text, st.integers(3, 2000))
def test_truncate_utf8_returns_a_bounded_valid_prefix(text, max_bytes):
    encoded, truncated = text.encode(errors="backslashreplace"), truncate_utf8(text, max_bytes).encode()
    assert len(truncated) <= max_bytes
    assert (
        truncated == encoded
        if len(encoded) <= max_bytes
        else truncated.endswith(b"...") and encoded.startswith(truncated[:-3])
    )


class UnprintableError(Exception):
    def __str__(self):
        raise RuntimeError("str() failed")


def add_traceback(error, depth=0):
    def recurse(remaining_depth):
        if not remaining_depth:
            raise error
        recurse(remaining_depth - 1)

    with pytest.raises(type(error)):
        recurse(depth)
    return error


def chain_errors(outer, inner, attribute):
    setattr(outer, attribute, inner)
    return outer


leaf_errors = st.builds(
    add_traceback,
    st.builds(ValueError)
    | st.builds(KeyError, long_text)
    | st.builds(OSError, long_text)
    | st.builds(UnprintableError),
    st.sampled_from([0, 3, 100]),
)
errors = st.recursive(
    leaf_errors,
    lambda inner: (
        st.builds(chain_errors, leaf_errors, inner, st.sampled_from(["__cause__", "__context__"]))
        | st.builds(ExceptionGroup, any_text, st.lists(inner, min_size=1, max_size=4))
    ),
    max_leaves=12,
)


@seeded
@given(errors, st.sampled_from([Redaction(), Redaction(fields=("card",))]))
@example(ValueError("é" * (1 << 20)), Redaction())
def test_any_exception_is_described_in_bounded_valid_text(error, redaction):
    described = describe_error(error, redaction)
    assert described.type.endswith(type(error).__name__)
    assert len(described.message.encode()) <= MAX_MESSAGE_BYTES
    assert len(described.trace.encode()) <= MAX_TRACE_BYTES
    assert len((described.cause or "").encode()) <= MAX_MESSAGE_BYTES + 202
    assert len(described.fingerprint) == 12


@seeded
@given(st.sampled_from("aé語😀"), st.integers(1, 12))
def test_truncated_trace_ends_with_the_outermost_error(character, cause_count):
    error = ValueError(character * 1000)
    for _ in range(cause_count):
        error = chain_errors(ValueError(character * 1000), error, "__cause__")
    trace = describe_error(chain_errors(KeyError("outermost"), error, "__cause__"), Redaction()).trace
    assert trace.endswith("KeyError: 'outermost'\n")


def test_cyclic_cause_chain_terminates():
    first, second = ValueError("first"), KeyError("second")
    assert describe_error(
        chain_errors(first, chain_errors(second, first, "__cause__"), "__cause__"), Redaction()
    ).cause == ("KeyError: 'second'")


def compute_handler_fingerprint(path, source, argument):
    path.write_text(source)
    module = {"__name__": "shop"}
    exec(compile(source, str(path), "exec"), module)
    with pytest.raises(ValueError) as caught:
        module["charge"](argument)
    return describe_error(caught.value.with_traceback(caught.tb.tb_next), Redaction()).fingerprint


def test_fingerprint_depends_on_the_raising_line_but_not_on_message_or_line_number(tmp_path):
    source = """def charge(order):
    if order < 0:
        raise ValueError(f"order {order} is negative")
    raise ValueError(f"order {order} has no price")
"""
    first = compute_handler_fingerprint(tmp_path / "a.py", source, 1)
    assert compute_handler_fingerprint(tmp_path / "b.py", "import os\n\n\n" + source, 2) == first
    assert compute_handler_fingerprint(tmp_path / "c.py", source, -1) != first
