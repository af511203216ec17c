"""Hypothesis strategies for the stored types, and settings that make a run deterministic."""

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from topology.formats.envelope import Attempt, Closed, Envelope, Error, Header, Source

seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))

counts = st.integers(0, 2**30 - 1)
longs = st.integers(-(2**63), 2**63 - 1)
short_strings = st.text(max_size=12)
optional_bytes = st.none() | st.binary(max_size=40)

envelopes = st.builds(
    Envelope,
    id=short_strings,
    app=short_strings,
    source=st.builds(Source, short_strings, counts, longs, longs),
    key=optional_bytes,
    value=optional_bytes,
    headers=st.lists(st.builds(Header, st.sampled_from("ab") | short_strings, optional_bytes), max_size=4),
    attempts=counts,
    redrives=counts,
    first_failed_at=longs,
    last_failed_at=longs,
    due_at=st.none() | longs,
    dead_at=st.none() | longs,
    reason=st.none() | short_strings,
    error=st.builds(
        Error, short_strings, short_strings, short_strings, st.none() | short_strings, short_strings, short_strings
    ),
    history=st.lists(
        st.builds(Attempt, counts, counts, longs, short_strings, short_strings, short_strings, short_strings),
        max_size=2,
    ),
    worker=short_strings,
    release=short_strings,
    run=longs,
    job=st.none() | short_strings,
    repaired=st.booleans(),
    omitted=st.booleans(),
    closed=st.none() | st.builds(Closed, short_strings, short_strings, longs, short_strings, short_strings),
)
