"""The PromQL queries of the alert rules and the dashboard in deploy/."""

import json

import yaml

from tests.support.service import ROOT


def read_deployed_queries():
    rules = yaml.safe_load((ROOT / "deploy/prometheus-alerts.yml").read_text())
    dashboard = json.loads((ROOT / "deploy/grafana-dashboard.json").read_text())
    return [
        *(rule["expr"] for group in rules["groups"] for rule in group["rules"]),
        *(target["expr"] for panel in dashboard["panels"] for target in panel["targets"]),
        *(variable["query"] for variable in dashboard["templating"]["list"] if variable["type"] == "query"),
    ]
