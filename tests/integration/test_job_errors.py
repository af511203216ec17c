"""No command that passes validation terminates a worker or stalls a partition."""

from hypothesis import given, settings

from tests.support.command_strategies import create_command_strategy
from tests.support.strategies import seeded


def test_accepted_commands_do_not_terminate_the_worker(service):
    service.create_topic(partitions=2)
    service.write_config(order="key", retry=["1h"])
    for index, script in enumerate([{"fatal": True}, {}, {"fail": 1}, {}] * 4):
        service.produce([script], key=str(index % 6), partition=index % 2)
    worker = service.start_worker()
    service.wait_until(lambda: service.status_view.get_ledger(service.topic).held, "dead, waiting and held records")

    @settings(seeded, max_examples=150)
    @given(create_command_strategy(service.topic, sorted(service.read_envelopes())))
    def send_command(command):
        service.produce([command], topic=service.control_topic)

    send_command()
    assert service.run_command("resume").state == "done"
    passed_count = service.status_view.get_ledger(service.topic).passed
    service.produce([{}] * 2, key="new", partition=lambda index: index)
    service.wait_until(
        lambda: service.status_view.get_ledger(service.topic).passed >= passed_count + 2,
        "both partitions to process a record",
    )
    assert service.run_command("skip", all=True, why="test", dry_run=True).state == "done"
    assert worker.is_alive and "Traceback" not in worker.log, worker.log
