"""Compares OffsetProgress with a set of finished offsets, for any order of outcomes, commits and restarts."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.strategies import seeded
from topology.formats.offsets import OffsetProgress
from topology.state.rows import create_row_decoder, encode_value

END_OFFSET = 40
operation_strategy = st.tuples(
    st.sampled_from(["start", "start", "finish", "finish", "commit", "restart"]), st.integers(0, 5)
)


@settings(seeded, max_examples=500)
@given(st.sets(st.integers(0, END_OFFSET - 1), min_size=10), st.lists(operation_strategy, min_size=20, max_size=80))
def test_restart_processes_exactly_the_records_without_a_committed_outcome(log_offsets, operations):
    """`log_offsets` has gaps, as transaction markers and compaction cause."""
    restored = committed = OffsetProgress()
    queue, in_flight, finished, durable = sorted(log_offsets), [], set(), set()
    for operation, number in operations:
        if operation == "start":
            in_flight, queue = in_flight + queue[:number], queue[number:]
        elif operation == "finish" and in_flight:
            finished.add(in_flight.pop(number % len(in_flight)))
        elif operation == "commit":
            previous, durable = committed, set(finished)
            committed = restored.advance(queue[0] if queue else END_OFFSET, in_flight)
            assert {offset for offset in log_offsets if committed.is_finished(offset)} == finished
            assert committed.position == min(log_offsets - finished, default=END_OFFSET)
            assert committed.position >= previous.position
        elif operation == "restart":
            restored, in_flight, finished = (
                create_row_decoder(OffsetProgress).decode(encode_value(committed)),
                [],
                set(durable),
            )
            queue = [
                offset
                for offset in sorted(log_offsets)
                if offset >= restored.position and not restored.is_finished(offset)
            ]
            assert set(queue) == log_offsets - durable
