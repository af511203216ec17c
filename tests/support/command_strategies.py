"""A Hypothesis strategy for control messages that pass validation."""

import json
from datetime import UTC

from hypothesis import strategies as st

from topology.errors import UserError
from topology.formats.commands import parse_command
from topology.formats.encryption import Keyring

TEXTS = st.text(min_size=1, max_size=8) | st.sampled_from(["\0", "\n", "é" * 1000, "a/b", "%s{}"])
KEYS = st.sampled_from(["0", "1", "2", ""]) | TEXTS
TIMESTAMPS = st.datetimes(timezones=st.just(UTC)).map(lambda timestamp: timestamp.isoformat()) | st.sampled_from(
    ["0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59"]
)
RATES = st.sampled_from([0, 1e-320, 5e-324, 0.001, 0.5, 1e9]) | st.floats(0, 1e9)
JOB_IDS = st.sampled_from(["job-0", "job-1", "job-2", "job-3"])


def create_command_strategy(topic, known_ids):
    edge_case_ids = [f"{known_ids[0]}/original", f"{topic}:0:{'9' * 18}:x", f"{topic}:00:01:\0", "other:0:1:/"]
    ids = st.sampled_from([*known_ids, *edge_case_ids])
    selectors = {
        "ids": st.lists(ids, min_size=1, max_size=4),
        "key": KEYS,
        "error_type": st.sampled_from(["Fatal", "."]),
        "partitions": st.lists(st.sampled_from([0, 0, 1, 2**63]), min_size=1, max_size=2),
        "after": TIMESTAMPS,
        "before": TIMESTAMPS,
        "limit": st.sampled_from([1, 2, 10**12]),
        "outdated": st.booleans(),
        "plan": JOB_IDS,
        "dry_run": st.booleans(),
    }
    selections = st.lists(st.sampled_from(sorted(selectors)), max_size=2).flatmap(
        lambda names: st.fixed_dictionaries({name: selectors[name] for name in names})
    )
    redrive_options = {
        "rate": RATES,
        "target": st.sampled_from(["source", "private"]),
        "force": st.booleans(),
        "include_outdated": st.booleans(),
        "abort_above": st.sampled_from([0, 1e-320, 1]),
        "max_in_flight": st.sampled_from([1, 10**6]),
    }
    headers = st.lists(st.fixed_dictionaries({"name": KEYS}, optional={"value": TEXTS}), max_size=2)
    repairs = st.fixed_dictionaries(
        {"id": ids}, optional={"key": st.none() | KEYS, "value": st.none() | TEXTS, "headers": headers}
    )

    def build_commands(command_names, required=None, optional=None):
        fields = {"command": st.sampled_from(command_names), "why": TEXTS, **(required or {})}
        return st.fixed_dictionaries(fields, optional={"id": JOB_IDS, "by": TEXTS, **(optional or {})})

    def add_selection(commands):
        return st.tuples(commands, selections).map(lambda pair: {"all": True, **pair[0], **pair[1]})

    topic_field = {"topic": st.just(topic)}
    return st.one_of(
        add_selection(build_commands(["redrive"], topic_field, redrive_options)),
        add_selection(build_commands(["skip", "archive", "restore", "erase"], topic_field)),
        build_commands(["repair"], {**topic_field, "repairs": st.lists(repairs, min_size=1, max_size=3)}),
        build_commands(["pause", "resume", "cancel"], {"job": JOB_IDS}),
        build_commands(["throttle"], {"job": JOB_IDS, "rate": RATES}),
        build_commands(["pause", "resume"], topic_field),
        build_commands(
            ["classify"], {**topic_field, "fingerprint": TEXTS, "category": st.just("bug")}, {"note": TEXTS}
        ),
    ).filter(is_valid_command)


def is_valid_command(command):
    try:
        parse_command(json.dumps(command).encode(), Keyring())
    except UserError:
        return False
    return True
