import sys

import pytest

from topology.config.app_config import parse_config
from topology.errors import UserError
from topology.handlers.binding import create_binding
from topology.telemetry.tracing import create_tracing_middleware


def test_otel_extra_is_required_only_when_tracing_is_enabled(monkeypatch):
    monkeypatch.delitem(sys.modules, "topology.telemetry.spans", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    config_without_tracing = parse_config({"app": "billing"}, {"orders": {"handler": len}})
    assert (
        create_binding(config_without_tracing, "orders", create_tracing_middleware(config_without_tracing)).handler
        is len
    )
    with pytest.raises(UserError, match=r"faust-dlq\[otel\]"):
        create_tracing_middleware(parse_config({"app": "billing", "tracing": True}))
