"""An operator's workflow for one incident, from the alert to a balanced ledger."""

import json
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

HANDLER_TEMPLATE = """
    import json

    async def handle(record):
        order = json.loads(record.value)
        record.send("{output_topic}", str(float({amount})), key=record.key)
"""


@pytest.fixture
def webhook():
    received = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/", received
        server.shutdown()


def test_operator_resolves_faulty_release_and_ledger_balances(service, webhook):
    url, alerts = webhook
    topic, output_topic = service.create_topic(partitions=2), service.create_topic(f"invoices-{service.app}")

    def configure_release(name, amount):
        top_level_settings = {"release": name, "webhooks": [{"url": url}]}
        service.write_config(
            code=HANDLER_TEMPLATE.format(output_topic=output_topic, amount=amount),
            top_level_settings=top_level_settings,
        )

    def run_json_command(*arguments, **options):
        return [json.loads(line) for line in service.run_cli(*arguments, "--json", **options).stdout.splitlines()]

    # A faulty release dead-letters every order. The webhook receives an alert without payloads.
    configure_release("v2", 'order["amuont"]')
    worker = service.start_worker()
    service.produce([{"amount": index, "card": "SECRET"} for index in range(30)], partition=lambda index: index % 2)
    service.wait_for_ledger(dead=30)
    service.wait_until(lambda: any(topic in alert and "depth" in alert for alert in alerts), "the alert")
    assert "ALERT" in service.run_cli("status", "--check", expect=1).stdout

    # One cause, which the old code reproduces and the fix does not.
    (group,) = run_json_command("groups")
    assert (group["count"], group["error_type"], group["releases"]) == (30, "KeyError", ["v2"])
    run_json_command("classify", topic, "--fingerprint", group["fingerprint"], "--category", "bug", "--note", "a typo")
    (dry_run,) = run_json_command("try", group["sample_id"], expect=1)
    assert dry_run["error"]["fingerprint"] == group["fingerprint"]
    configure_release("v3", '(order["amount"])')
    (dry_run,) = run_json_command("try", group["sample_id"])
    assert [send["topic"] for send in dry_run["sends"]] == [output_topic]
    assert service.read_topic(output_topic) == []

    # After the fix, two orders fail because their data is invalid.
    worker.stop()
    fix_deployed_at = datetime.now(UTC).isoformat()
    service.start_worker()
    service.produce([{"amount": "12,50"}, {"test": True}])
    service.wait_for_ledger(dead=32)

    (job,) = run_json_command("redrive", topic, "--before", fix_deployed_at, "--wait", stdin="y\n")
    assert (job["state"], job["sent"], job["succeeded"]) == ("done", 30, 30)
    comma_order, test_order = run_json_command("list", topic)
    assert run_json_command("list", topic, "--search", "12,50", "--release", "v3") == [comma_order]

    run_json_command("repair", comma_order["id"], env={"VISUAL": "sed -i s/12,50/12.50/"}, stdin="y\n")
    run_json_command("redrive", comma_order["id"], "--yes", "--wait")
    run_json_command("skip", test_order["id"], "--why", "a test order", "--by", "on-call", "--yes")

    service.wait_for_ledger(dead=0)
    ledger = run_json_command("status")[0]["topics"][topic]
    assert [ledger[name] for name in ("failed", "recovered", "waiting", "dead", "closed")] == [32, 31, 0, 0, 1]
    assert sorted(float(message.value()) for message in service.read_topic(output_topic)) == sorted([*range(30), 12.5])
    audit_log = run_json_command("audit", topic)
    assert [job["command"] for job in audit_log] == ["skip", "redrive", "repair", "redrive", "classify"]
    assert (audit_log[0]["request"]["by"], audit_log[0]["request"]["why"]) == ("on-call", "a test order")
    classified_group = next(
        row for row in run_json_command("groups", "--all") if row["fingerprint"] == group["fingerprint"]
    )
    assert (classified_group["count"], classified_group["category"], classified_group["note"]) == (0, "bug", "a typo")
    service.wait_until(
        lambda: "depth" not in [alert["name"] for alert in run_json_command("status")[0]["alerts"]],
        "the alert to resolve",
    )
    assert not any("SECRET" in alert for alert in alerts)
