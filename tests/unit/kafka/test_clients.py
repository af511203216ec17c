"""The rate limit on warnings about transient errors."""

import time

from topology.config.app_config import parse_config
from topology.kafka.clients import ClientFactory


def test_warnings_are_limited_separately_for_each_key(caplog):
    clients = ClientFactory(parse_config({"app": "app"}))
    assert clients.log_throttled_warning("Cannot fetch from orders: timeout")
    assert not clients.log_throttled_warning("Cannot fetch from orders: disconnected")
    assert clients.log_throttled_warning("Cannot fetch from users: timeout")
    assert clients.log_throttled_warning("first", key="connection")
    assert not clients.log_throttled_warning("second", key="connection")
    assert caplog.messages == ["Cannot fetch from orders: timeout", "Cannot fetch from users: timeout", "first"]


def test_warning_is_logged_again_after_30_seconds(monkeypatch):
    now_seconds = 0
    monkeypatch.setattr(time, "monotonic", lambda: now_seconds)
    clients = ClientFactory(parse_config({"app": "app"}))
    assert clients.log_throttled_warning("warning")
    now_seconds = 29
    assert not clients.log_throttled_warning("warning")
    now_seconds = 31
    assert clients.log_throttled_warning("warning")
