from unittest.mock import AsyncMock, Mock

import faust

from tests.support.async_tests import run_in_event_loop
from topology.agents.description import describe_topology
from topology.agents.faust_adapter import StageAgents
from topology.agents.stages import Stage, define_stages
from topology.config.app_config import parse_config
from topology.kafka.fetcher import FetchedBatch, Subscription
from topology.tasks.events import RecordBatch


@run_in_event_loop
async def test_registered_faust_agents_have_described_names():
    config = parse_config({"app": "billing"}, {"orders": {"handler": "billing:charge"}, "refunds": {}})
    app = faust.App("billing")
    StageAgents(app, define_stages(config), Mock())
    assert list(app.agents) == [agent.name for agent in describe_topology(config, {}).agents]


@run_in_event_loop
async def test_stage_ignores_batch_of_closed_subscription():
    stage = Stage("orders.source", RecordBatch, AsyncMock(), ("orders",))
    event = RecordBatch(Mock(), FetchedBatch(Subscription("orders", 0, 0, Mock())))
    await stage.handle_event(event)
    event.batch.subscription.close()
    await stage.handle_event(event)
    stage.process.assert_awaited_once_with(event)
