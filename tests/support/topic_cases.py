"""Runs many test cases on one worker, with one topic per case, since starting a worker is the slowest step."""

from contextlib import contextmanager

from confluent_kafka import TopicPartition

from tests.support.service import Service
from topology.formats.status import Alert

SHORT_SESSION_CONFIG = {"session.timeout.ms": 2000}


def create_topic_settings(handler="follow_script", **settings):
    """A topic's settings, with a handler of `tests.support.faulty_handlers`."""
    return {"handler": f"tests.support.faulty_handlers:{handler}", "retry": ["100ms"], **settings}


def switch_topic(service, case):
    """Sets `service.topic`, the default topic of the service's methods, to the topic of `case`."""
    service.topic = f"{case}-{service.app}"
    return service


def configure_topics(service, settings_by_case, kafka=None, **top_level_settings):
    topics = {f"{case}-{service.app}": settings for case, settings in settings_by_case.items()}
    service.write_config(
        top_level_settings={
            "topics": topics,
            "kafka": service.kafka | SHORT_SESSION_CONFIG | (kafka or {}),
            **top_level_settings,
        }
    )


@contextmanager
def start_shared_worker(bootstrap, directory, settings_by_case, topic_factories=None, kafka=None):
    """Yields a function that selects a case's topic. `topic_factories` overrides `Service.create_topic`."""
    with Service({"bootstrap.servers": bootstrap}, directory) as service:
        for case in settings_by_case:
            (topic_factories or {}).get(case, Service.create_topic)(switch_topic(service, case))
        configure_topics(service, settings_by_case, kafka)
        worker = service.start_worker()
        yield lambda case: switch_topic(service, case)
        assert worker.is_alive, worker.log


def read_topic_calls(service, **expected):
    """Returns the handler calls for `service.topic` that have the `expected` fields."""
    expected = {"topic": service.topic, **expected}.items()
    return [call for call in service.read_calls() if expected <= call.items()]


def read_dead_letters(service):
    return sorted(
        service.read_envelopes().values(), key=lambda envelope: (envelope.source.partition, envelope.source.offset)
    )


def wait_for_alert(service, name):
    def get_firing_alerts():
        return [
            alert for alert in service.status_view.get_all(Alert) if (alert.topic, alert.name) == (service.topic, name)
        ]

    return service.wait_until(get_firing_alerts, f"the {name} alert")[0]


def delete_source_records(service):
    """Deletes all records of partition 0, as retention would."""
    for future in service.admin.delete_records([TopicPartition(service.topic, 0, -1)]).values():
        future.result()
