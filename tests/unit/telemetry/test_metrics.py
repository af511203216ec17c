import re

from tests.support.monitoring import read_deployed_queries
from tests.support.service import ROOT
from topology.alerts.rules import ALERT_NAMES
from topology.telemetry.metrics import MetricSpec


def test_every_metric_and_alert_is_documented_and_every_alert_has_a_rule():
    monitoring_page = (ROOT / "docs/monitoring.md").read_text()
    exported_names = {spec.metric_name + "_total" * (spec.metric_type == "counter") for spec in MetricSpec}
    assert set(re.findall(r"`(dlq_\w+)`", monitoring_page)) == exported_names
    assert [name for name in ALERT_NAMES if f"`{name}`" not in monitoring_page] == []
    name_patterns = re.findall(r'name=~"(.*?)"', " ".join(read_deployed_queries()))
    assert sorted("|".join(name_patterns).split("|")) == sorted(ALERT_NAMES)
