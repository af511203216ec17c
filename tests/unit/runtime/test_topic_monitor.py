from dataclasses import replace

import pytest

from tests.support.async_tests import run_in_event_loop
from tests.support.in_memory_app import PARTITION_0, run_app

TIER = "orders.billing.retry.1s"


def change_topic(app, name, **fields):
    app.broker.topics[name] = replace(app.broker.topics[name], **fields)


@run_in_event_loop
async def test_unchanged_topics_restart_no_task():
    async with run_app() as app:
        task = app.get_task(PARTITION_0)
        await app.worker.topic_monitor.check_topics(include_settings=True)
        await app.run_until_idle()
        assert app.get_task(PARTITION_0) is task


@pytest.mark.parametrize("name", ["orders", TIER, "orders.billing.dlq", "orders.billing.state"])
@pytest.mark.parametrize("change", ["deleted", "re-created"])
@run_in_event_loop
async def test_lost_topic_closes_task_without_commit(name, change, caplog):
    async with run_app() as app:
        task = app.get_task(PARTITION_0)
        if change == "deleted":
            del app.broker.topics[name]
        else:
            change_topic(app, name, topic_id_hash="11111111")
        await app.worker.topic_monitor.check_topics(include_settings=False)
        assert task.lifecycle.is_closed
        assert caplog.messages == [f"Restarting task orders[0]: topic {name} was {change}."]


@run_in_event_loop
async def test_changed_size_limit_restarts_task_after_commit_only_when_settings_are_compared(caplog):
    async with run_app() as app:
        task = app.get_task(PARTITION_0)
        change_topic(app, "orders", settings={"max.message.bytes": "5000"})
        await app.worker.topic_monitor.check_topics(include_settings=False)
        await app.run_until_idle()
        assert app.get_task(PARTITION_0) is task
        commit_count = task.completed_commit_count
        await app.worker.topic_monitor.check_topics(include_settings=True)
        await app.run_until_idle()
        assert task.completed_commit_count == commit_count + 1
        assert app.get_task(PARTITION_0).context.source.max_message_bytes == 5000
        expected_change = "max.message.bytes of topic orders changed from 1048588 to 5000"
        assert caplog.messages == [f"Restarting task orders[0]: {expected_change}."]
