"""The metrics and health endpoints of real workers, and the queries in deploy/ that depend on them."""

import re
import time
from http.client import HTTPConnection

import pytest
from prometheus_client.parser import text_string_to_metric_families

from devtools import broker
from tests.support.monitoring import read_deployed_queries
from tests.support.service import Service
from topology.formats.status import TaskStatus

APP_WITH_CONFLICTING_ROUTES = """
import faust
from topology import Topology

app = faust.App({app!r}, web_bind="127.0.0.1", web_in_thread=True)
Topology(app, config="dlq.toml")

@app.page("/metrics")
async def metrics(self, request):
    return self.text("app metrics")

health = faust.web.Blueprint("health")

@health.route("/healthz", name="healthz")
class Health(faust.web.View):
    async def get(self, request):
        return self.text("app health")

app.web.blueprints.add("", health)
"""


def http_get(worker, path):
    connection = HTTPConnection("127.0.0.1", worker.port, timeout=10)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    except ConnectionError:
        return None, ""
    finally:
        connection.close()


def scrape_metrics(*workers, path="/metrics"):
    families = [family for worker in workers for family in text_string_to_metric_families(http_get(worker, path)[1])]
    return [sample for family in families for sample in family.samples]


def sum_samples(samples, name, /, **labels):
    return sum(
        sample.value for sample in samples if sample.name == f"dlq_{name}" and labels.items() <= sample.labels.items()
    )


@pytest.fixture(scope="module")
def worker_samples(bootstrap, tmp_path_factory):
    """Samples from two workers with dead letters, records in a tier, a running job and a paused topic with lag."""
    with Service({"bootstrap.servers": bootstrap}, tmp_path_factory.mktemp("busy")) as service:
        service.create_topic(partitions=4)
        service.write_config(retry=["100ms", "1h"])
        workers = [service.start_worker(), service.start_worker()]
        service.wait_until(
            lambda: all(sum_samples(scrape_metrics(worker), "tasks") == 2 for worker in workers),
            "two tasks on each worker",
        )
        scripts = [{}] * 4 + [{"fail": 1}] * 4 + [{"fail": "always"}] * 4 + [{"fatal": True, "card": "SECRET"}] * 8
        service.produce(scripts, partition=lambda index: index % 4)
        service.wait_until(lambda: len(service.read_calls()) == 28, "every attempt")
        service.wait_for_ledger(passed=4, recovered=4, waiting=4, dead=8)
        service.send_command("redrive", all=True, rate=0.01, id="slow", target="private", abort_above=1)
        service.run_command("pause", source_only=True)
        service.wait_until(lambda: all(task.paused for task in service.status_view.get_all(TaskStatus)), "the pause")
        service.produce([{}] * 5)
        required_labels_by_metric = {"alerts": {"name": "depth"}, "job_records": {}, "lag": {}}

        def scrape_if_complete():
            samples = scrape_metrics(*workers)
            has_required_metrics = all(
                sum_samples(samples, name, **labels) for name, labels in required_labels_by_metric.items()
            )
            return has_required_metrics and sum_samples(samples, "paused") == 4 and samples

        samples = service.wait_until(scrape_if_complete, "the metrics")
        assert [http_get(worker, path) for worker in workers for path in ("/healthz", "/readyz")] == [(200, "ok\n")] * 4
        return samples


def test_metrics_summed_over_workers_count_nothing_twice(worker_samples):
    expected = {
        **{"dead_letters": 8, "passed_total": 4, "failed_total": 16, "recovered_total": 4, "died_total": 8},
        **{"lag": 5, "tasks": 4, "partitions": 4, "coordinator": 1, "kafka_up": 2, "jobs": 1},
    }
    assert {name: sum_samples(worker_samples, name) for name in expected} == expected
    assert sum_samples(worker_samples, "waiting", tier="1h") == 4
    assert sum_samples(worker_samples, "paused", reason="operator") == 4
    assert sum_samples(worker_samples, "alerts", name="depth") == 1
    assert sum_samples(worker_samples, "job_records", id="slow", progress="total") == 8
    assert (
        sum_samples(worker_samples, "handler_seconds_count")
        == sum_samples(worker_samples, "handler_seconds_bucket", le="+Inf")
        >= 28
    )
    assert sum_samples(worker_samples, "lateness_seconds_count") >= 8
    assert 0 < sum_samples(worker_samples, "oldest_age_seconds", partition="0") < 120
    assert "SECRET" not in str(worker_samples)


def test_alert_rules_and_dashboard_query_only_exported_series(worker_samples):
    for query in read_deployed_queries():
        selectors = re.findall(r"(dlq_\w+)(?:\{(.*?)\})?", query)
        assert selectors, query
        grouping_labels = {label for labels in re.findall(r"by \((.*?)\)", query) for label in labels.split(", ")}
        for name, matchers in selectors:
            series = [sample.labels for sample in worker_samples if sample.name == name]
            assert series, query
            assert grouping_labels <= {*series[0], "instance"}, query
            for label, values in re.findall(r'(\w+)=~?"(.*?)"', matchers):
                exported_values = {labels[label] for labels in series}
                assert values.startswith("$") or set(values.split("|")) <= exported_values, query


def test_faust_app_keeps_its_own_routes_on_conflicting_paths(service):
    service.create_topic()
    service.write_config()
    (service.directory / "shop.py").write_text(APP_WITH_CONFLICTING_ROUTES.format(app=service.app))
    worker = service.start_worker(command=["faust", "-A", "shop"])
    service.wait_until(lambda: http_get(worker, "/readyz")[0] == 200, "the worker to be ready")
    assert [http_get(worker, path)[1] for path in ("/metrics", "/healthz")] == ["app metrics", "app health"]
    assert http_get(worker, "/dlq/healthz") == (200, "ok\n")
    assert sum_samples(scrape_metrics(worker, path="/dlq/metrics"), "tasks") == 1


@pytest.mark.skipif(not broker.is_available(), reason="needs a dedicated broker: install Java and Maven")
def test_endpoints_respond_promptly_during_broker_outage(tmp_path):
    with broker.Cluster() as cluster, Service({"bootstrap.servers": cluster.bootstrap}, tmp_path) as service:
        service.create_topic()
        service.write_config()
        worker = service.start_worker()
        service.wait_until(lambda: any(sample.name == "dlq_lag" for sample in scrape_metrics(worker)), "the lag")
        cluster.stop_node(1, kill=True)
        max_scrape_seconds = 0

        def scrape_if_kafka_down():
            nonlocal max_scrape_seconds
            started_at, samples = time.monotonic(), scrape_metrics(worker)
            max_scrape_seconds = max(max_scrape_seconds, time.monotonic() - started_at)
            return not sum_samples(samples, "kafka_up") and samples

        assert "dlq_lag" not in {sample.name for sample in service.wait_until(scrape_if_kafka_down, "kafka_up to be 0")}
        assert max_scrape_seconds < 3
        assert http_get(worker, "/readyz") == (503, "Kafka does not answer.\n")
        assert http_get(worker, "/healthz") == (200, "ok\n")
