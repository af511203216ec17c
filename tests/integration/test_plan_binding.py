"""A plan stays bound to the entries that it counted, across partitions and the loss of local state."""


def test_plan_binds_across_partitions_and_a_worker_with_an_empty_disk(service):
    service.create_topic(partitions=3)
    service.write_config()
    service.produce([{"fatal": True}] * 210, partition=lambda index: index % 3)
    worker = service.start_worker()
    service.wait_for_ledger(dead=210)
    planned_ids = sorted(service.read_envelopes())[-10:]
    service.run_command("archive", ids=planned_ids, why="first")
    plan = service.run_command("restore", all=True, dry_run=True)
    worker.kill()
    service.start_worker()
    assert service.run_command("archive", all=True, why="another operator").sent == 200
    assert service.run_command("restore", all=True, plan=plan.id).sent == plan.total == 10
    assert sorted(service.read_envelopes()) == planned_ids
