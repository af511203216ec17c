"""A worker that cannot start logs one error with the cause, and exits."""

import pytest

from tests.support.service import find_free_port


def get_startup_failure_log(service):
    worker = service.start_worker()
    assert worker.process.wait(40) > 0
    assert "Traceback" not in worker.log
    return worker.log


@pytest.mark.parametrize(
    ("settings", "expected_fragments"),
    [
        ({"retyr": ["1s"]}, ["retyr", "Did you mean 'retry'?"]),
        ({"retry": ["soon"]}, ["retry", "'soon' is not a duration"]),
        ({"handler": "nowhere:charge"}, ["nowhere:charge", "does not import"]),
        ({"top_level_settings": {"kafka": {"isolation.level": "read_uncommitted"}}}, ["isolation.level", "Remove it"]),
        (
            {"top_level_settings": {"topics": {"o" * 240: {"handler": "json:loads"}}}},
            ["Kafka allows 249", "names.prefix"],
        ),
        (
            {"top_level_settings": {"topics": {name: {"handler": "json:loads"} for name in ("a.b", "a_b")}}},
            ["a.b and a_b collide"],
        ),
        ({}, ["orders-", "does not exist. Create it"]),
    ],
    ids=["unknown key", "bad value", "no handler", "reserved property", "long name", "collision", "no source"],
)
def test_invalid_setup_stops_worker_with_the_cause(service, settings, expected_fragments):
    service.write_config(**settings)
    log = get_startup_failure_log(service)
    assert all(fragment in log for fragment in expected_fragments), log


def test_unreachable_broker_stops_worker_with_its_address(service):
    address = f"127.0.0.1:{find_free_port()}"
    service.write_config(top_level_settings={"kafka": {"bootstrap.servers": address}})
    log = get_startup_failure_log(service)
    assert log.splitlines()[-1].startswith(f"error: Cannot reach Kafka at {address}")
    assert len(log.splitlines()) < 5


def test_internal_topic_with_too_few_partitions_stops_worker_with_both_counts(service):
    service.create_topic(partitions=6)
    service.create_topic(service.get_internal_topic("dlq"), cleanup_policy="compact")
    service.write_config(top_level_settings={"create_topics": False})
    assert f"{service.get_internal_topic('dlq')} has 1 partition, {service.topic} has 6" in get_startup_failure_log(
        service
    )


def test_name_prefix_allows_a_source_topic_with_a_long_name(service):
    service.topic = service.app.ljust(245, "o")
    service.create_topic()
    service.write_config(names={"prefix": f"short-{service.app}"})
    service.produce([{"fail": "always"}])
    service.start_worker()
    service.wait_for_ledger(dead=1)
    assert len(service.read_topic(f"short-{service.app}.dlq")) == 1
