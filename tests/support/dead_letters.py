"""Puts dead letters into given states, for the tests of commands."""

from tests.support.topic_cases import read_dead_letters

SCRIPTED_TOPIC = {"handler": "tests.support.scripted:handle", "retry": ["1h"]}


def create_dead_letters(service, values, **options):
    """Each value must make the scripted handler raise Fatal. Returns the ids of the new dead letters."""
    failed_count = service.status_view.get_ledger(service.topic).failed
    service.produce(values, **options)
    service.wait_for_ledger(failed=failed_count + len(values))
    return [envelope.id for envelope in read_dead_letters(service)[-len(values) :]]


def make_in_flight(service, record_id):
    """Re-drives the dead letter with a value that fails again, so that its replay waits in the 1h tier."""
    service.run_command("repair", repairs=[{"id": record_id, "value": '{"fail": "always"}'}])
    service.send_command("redrive", ids=[record_id])
    service.wait_until(
        lambda: service.status_view.get_tasks(service.topic)[0].tiers.get("1h"), "the replay to wait in a tier"
    )
