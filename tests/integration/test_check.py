"""`dlq plan` and `dlq check` on a broker without ACLs. test_secure_cluster.py covers ACLs."""

import json

SHOP_MODULE_SOURCE = """
import faust
from topology import Topology

print("importing")
dlq = Topology(faust.App("shop"))

@dlq.handler("carts", retry=["7s"], names={"dlq": "carts-dead"})
async def handle(record): ...
"""


def list_app_topics(service):
    return {name for name in service.admin.list_topics(timeout=10).topics if service.app in name}


def test_topics_created_from_plan_pass_check_and_work_without_create_topics(service):
    service.create_topic(partitions=3, max_message_bytes=200_000)
    service.write_config(top_level_settings={"create_topics": False})
    plan = json.loads(service.run_cli("plan", "--json").stdout)
    by_name = {topic["name"]: topic for topic in plan["topics"]}
    dlq = by_name[service.get_internal_topic("dlq")]
    assert (dlq["partitions"], dlq["replication"], dlq["settings"]["max.message.bytes"]) == (3, 1, "400000")
    assert not [acl for acl in plan["acls"]["worker"] if acl["operation"] in ("Create", "Alter")]
    plan_output = service.run_cli("plan", "--role", "reader").stdout
    assert (
        all(name in plan_output for name in by_name) and "retention.ms=-1" in plan_output and "Write" not in plan_output
    )

    problems = json.loads(service.run_cli("check", "--json", expect=1).stdout)["problems"]
    assert [problem["message"].split()[0] for problem in problems] == list(by_name)
    assert list_app_topics(service) == {service.topic}
    for name, topic in by_name.items():
        service.create_topic(name, topic["partitions"], **topic["settings"])
    report = json.loads(service.run_cli("check", "--json").stdout)
    assert (report["ok"], report["notes"], len(report["checked"])) == (True, [], 5)
    service.start_worker()
    service.produce([{"fail": "always"}], partition=2)
    service.wait_for_ledger(dead=1)


def test_check_reports_every_problem_at_once_and_changes_nothing(service):
    service.create_topic(partitions=2)
    service.create_topic(service.get_internal_topic("dlq"), 1, cleanup_policy="delete")
    service.create_topic(service.get_internal_topic("retry.0s"), 2, retention_ms=60_000)
    topics = {
        service.topic: {"handler": "nowhere:charge", "retry": [], "start": f"group:typo-{service.app}"},
        f"absent-{service.app}": {"handler": "json:loads", "fatal": ["json.loads"]},
    }
    service.write_config(top_level_settings={"create_topics": False, "topics": topics})
    topics_before = list_app_topics(service)
    stdout = service.run_cli("check", expect=1).stdout
    for expected_text in (
        "No module named 'nowhere'",
        "not an exception class",
        f"The source topic absent-{service.app} does not exist",
        f"{service.get_internal_topic('dlq')} has 1 partition, {service.topic} has 2",
        "cleanup.policy=delete",
        "retention.ms=60000",
        f"{service.status_topic} does not exist",
        f"typo-{service.app}, which has no offsets",
    ):
        assert expected_text in stdout
    assert list_app_topics(service) == topics_before
    assert not [group for group in service.admin.list_consumer_groups().result().valid if service.app in group.group_id]
    assert "nowhere" not in service.run_cli("check", "--role", "reader", expect=1).stdout


def test_check_reports_handler_and_connection_problems_together(service):
    service.write_config(handler="nowhere:charge", top_level_settings={"kafka": {"session.timeout.ms": "soon"}})
    handlers, connection = json.loads(service.run_cli("check", "--json", expect=1).stdout)["problems"]
    assert (handlers["area"], connection["area"]) == ("handlers", "connection")
    assert "session.timeout.ms" in connection["message"]


def test_plan_needs_no_broker_and_reads_the_decorators_of_a_faust_app(service):
    (service.directory / "shop.py").write_text(SHOP_MODULE_SOURCE)
    plan = json.loads(service.run_cli("plan", "--offline", "--json", "--topology", "shop:dlq").stdout)
    assert {"carts.shop.retry.7s", "carts-dead", "shop.dlq.status"} < {topic["name"] for topic in plan["topics"]}
    assert plan["topics"][0]["partitions"] is None and plan["notes"]
    assert "not a Topology" in service.run_cli("plan", "--topology", "shop:handle", expect=1).stderr
