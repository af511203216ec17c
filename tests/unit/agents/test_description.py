"""The description of the topology, from `describe_topology`, `Topology.describe` and `dlq describe`."""

import re

import faust
import pytest

from tests.support.service import ROOT
from topology import Topology
from topology.agents.description import describe_topology
from topology.cli import main
from topology.config.app_config import parse_config
from topology.errors import UserError

ORDERS_SETTINGS = {"handler": "billing:charge", "retry": ["1s", "30s"]}
CONFIG = parse_config({"app": "billing"}, {"orders": ORDERS_SETTINGS})
TWO_SOURCE_CONFIG = parse_config({"app": "billing"}, {"orders": ORDERS_SETTINGS, "refunds": {"retry": []}})


def test_text_lists_each_agent_with_its_function_and_topics():
    settings = {"handler": "billing:charge", "retry": [], "names": {"prefix": "o"}}
    assert str(describe_topology(parse_config({"app": "billing"}, {"orders": settings}), {"orders": 3})) == (
        """\
Topology billing

  Source orders (3 partitions)
    Agent dlq.orders.source: queue_source_records(RecordBatch)
      <-- orders
      --> o.retry.0s, o.dlq, o.state, billing.dlq.status
    Agent dlq.orders.retry.0s: queue_retries(RecordBatch)
      <-- o.retry.0s
      --> o.retry.0s, o.dlq, o.state, billing.dlq.status
    Agent dlq.orders.dead_letters: index_dead_letters(RecordBatch)
      <-- o.dlq, o.archive
      --> o.dlq, o.state, billing.dlq.status
    Agent dlq.orders.redrive: run_job_step(JobStep)
      --> orders, o.retry.0s, o.dlq, o.archive, o.state, billing.dlq.status

  Whole app
    Agent dlq.control: execute_commands(RecordBatch)
      <-- billing.dlq.control
      --> billing.dlq.status
    Agent dlq.status: update_status_view(StatusBatch)
      <-- billing.dlq.status
    Agent dlq.changelog: restore_state(RecordBatch)
      <-- o.state
    Agent dlq.scan: queue_scanned_records(RecordBatch)
      <-- orders, o.retry.0s

1 source topic and 6 internal topics. The internal topics have 14 partitions."""
    )


@pytest.mark.parametrize(
    ("partition_counts", "expected_count", "expected_text"),
    [
        ({"orders": 3, "refunds": 2}, 28, "28 partitions"),
        ({"orders": 3}, None, "2 + 6 * 3 + 4 * partitions(refunds) partitions"),
    ],
)
def test_totals_are_a_number_only_if_every_partition_count_is_known(partition_counts, expected_count, expected_text):
    description = describe_topology(TWO_SOURCE_CONFIG, partition_counts)
    assert description.partition_count == expected_count
    expected_line = f"2 source topics and 12 internal topics. The internal topics have {expected_text}."
    assert str(description).splitlines()[-1] == expected_line


def test_topic_without_handler_has_no_source_or_retry_agent():
    agents = [agent for agent in describe_topology(TWO_SOURCE_CONFIG, {}).agents if agent.source == "refunds"]
    assert [agent.name for agent in agents] == ["dlq.refunds.dead_letters", "dlq.refunds.redrive"]


def test_text_names_the_tiers_of_a_topic_without_handler():
    text = str(describe_topology(parse_config({"app": "billing"}, {"refunds": {"retry": ["1s"]}}), {}))
    assert "Unused until their source has a handler: refunds.billing.retry.0s, refunds.billing.retry.1s" in text


@pytest.mark.parametrize("partition_counts", [6, [6], {"order": 6}, *({"orders": n} for n in (0, -1, 2.5, "6", True))])
def test_invalid_partition_counts_are_refused(partition_counts):
    with pytest.raises(UserError, match=r"partition count|Did you mean 'orders'"):
        describe_topology(CONFIG, partition_counts)


def test_architecture_page_shows_generated_diagram():
    diagram = re.search(r"```mermaid\n(flowchart LR\n.*?)\n```", (ROOT / "docs/architecture.md").read_text(), re.S)
    assert diagram[1] == describe_topology(CONFIG, {}).to_mermaid()


def test_topology_describes_decorated_handlers():
    topology = Topology(faust.App("billing"))
    topology.handler("orders", retry=["1s", "30s"])(lambda record: None)
    assert topology.describe() == describe_topology(CONFIG, {})
    assert topology.describe({"orders": 3}).partition_count == 20


@pytest.mark.parametrize(
    ("options", "expected_output"),
    [
        (["--offline"], str(describe_topology(CONFIG, {}))),
        (["--format", "mermaid"], describe_topology(CONFIG, {}).to_mermaid()),
    ],
    ids=["offline", "mermaid"],
)
def test_cli_describes_without_kafka(tmp_path, capsys, monkeypatch, options, expected_output):
    monkeypatch.setattr("topology.cli.deploy.connect_to_cluster", lambda _: pytest.fail("connected to Kafka"))
    config_path = tmp_path / "dlq.toml"
    config_path.write_text('app = "billing"\n[topics.orders]\nhandler = "billing:charge"\nretry = ["1s", "30s"]\n')
    with pytest.raises(SystemExit) as exit_info:
        main(["describe", "--config", str(config_path), *options])
    assert (exit_info.value.code, capsys.readouterr().out) == (0, expected_output + "\n")
