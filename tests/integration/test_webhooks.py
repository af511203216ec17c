"""Alert delivery to webhooks by real workers."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from tests.support.service import find_free_port
from topology.formats.status import Alert, History

TOKEN = "hook-token-7f3a"


@contextmanager
def serve_webhook(status):
    """Serves a webhook that responds with its mutable `status`, and records the accepted and rejected bodies."""
    webhook = SimpleNamespace(status=status, accepted=[], rejected=[])

    class WebhookHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            body, status = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), webhook.status
            (webhook.accepted if status == 200 else webhook.rejected).append(body)
            self.send_response(status)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), WebhookHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        webhook.url = f"http://127.0.0.1:{server.server_port}/{TOKEN}"
        yield webhook
        server.shutdown()


def test_each_webhook_receives_alerts_once_and_in_order_across_outage_and_coordinator_failover(service):
    with serve_webhook(200) as healthy, serve_webhook(503) as unavailable, serve_webhook(400) as rejecting:
        urls = [f"http://127.0.0.1:{find_free_port()}/{TOKEN}", "http://[" + TOKEN, healthy.url, rejecting.url]
        webhooks = [*({"url": url} for url in urls), {"url": unavailable.url, "format": "slack"}]
        service.create_topic(partitions=2)
        service.write_config(top_level_settings={"webhooks": webhooks}, alerts={"new_cause": False})
        workers = [service.start_worker(), service.start_worker()]
        service.produce([{"fatal": True, "card": "SECRET"}] * 2, partition=lambda index: index)
        service.wait_for_ledger(dead=2)

        def get_depth_alert():
            return service.status_view.get(Alert, service.topic, "depth", "")

        service.wait_until(
            lambda: get_depth_alert() and get_depth_alert().sent_to == [3, 4] and unavailable.rejected,
            "the first deliveries",
        )
        (coordinator,) = [worker for worker in workers if "[FIRING] depth" in worker.log]
        coordinator.kill()
        (new_coordinator,) = set(workers) - {coordinator}
        service.wait_until(lambda: "Webhook 5 did not take" in new_coordinator.log, "the coordinator failover")

        assert service.run_command("skip", all=True, why="test orders").state == "done"
        service.wait_until(lambda: len(healthy.accepted) == 2, "the alert to resolve")
        unavailable.status = 200
        service.wait_until(
            lambda: len(unavailable.accepted) == 2 and get_depth_alert().sent_to == [3, 4, 5], "the backlog"
        )

    assert [(body["name"], body["state"]) for body in healthy.accepted] == [("depth", "firing"), ("depth", "resolved")]
    assert healthy.accepted[0]["id"] == healthy.accepted[1]["id"]
    assert rejecting.rejected == healthy.accepted
    assert [body["text"].split()[0] for body in unavailable.accepted] == ["[FIRING]", "[RESOLVED]"]
    assert "[FIRING]" not in new_coordinator.log
    assert not get_depth_alert().delivered
    for secret in ("SECRET", "is invalid"):
        assert secret not in json.dumps(healthy.accepted + unavailable.accepted)
    assert TOKEN not in coordinator.log + new_coordinator.log
    assert max(sample.died for sample in service.status_view.get(History, service.topic).samples) > 0
    assert new_coordinator.stop() == 0
