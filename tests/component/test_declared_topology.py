"""`define_stages`, from which the topology is described, agrees with what a running worker reads and writes."""

from unittest.mock import patch

from tests.support.async_tests import run_in_event_loop
from tests.support.in_memory_app import PARTITION_0, run_app
from topology.agents.stages import define_stages
from topology.state.rocksdb import StoreError
from topology.tasks.events import JobStep


async def use_every_stage(app):
    for target in ("source", "private"):
        await app.send_order(failure_count=3)
        await app.advance_clock(32_000)
        assert (await app.redrive_all(target)).state == "done"
    await app.send_order(is_fatal=True)
    await app.advance_clock(1)
    assert (await app.send_command("skip", all=True, why="test")).state == "done"
    await app.send_order(failure_count=1, key=b"customer")
    assert (await app.send_command("erase", key="customer", why="test")).state == "done"
    ledger = app.get_ledger()
    assert (ledger.recovered, ledger.closed) == (2, 2)


@run_in_event_loop
async def test_every_subscription_and_write_is_declared_by_a_stage():
    async with run_app() as app:
        with (
            patch.object(app.scheduler, "post_event", wraps=app.scheduler.post_event) as post_event,
            patch.object(app.broker, "subscribe", wraps=app.broker.subscribe) as subscribe,
            patch.object(app.broker, "run_transaction", wraps=app.broker.run_transaction) as run_transaction,
        ):
            app.worker.handle_error(StoreError("corrupt"))  # the tasks restore from the changelog and resubscribe
            await app.run_until_idle()
            await use_every_stage(app)
        stream_group = app.get_task(PARTITION_0).group
    stages = {stage.name: stage for stage in define_stages(app.config)}

    events = [call.args for call in post_event.call_args_list]
    assert {(name, type(event)) for name, event in events} == {(name, stages[name].event_type) for name in stages}
    reads = {(name, event.batch.subscription.topic) for name, event in events if not isinstance(event, JobStep)}
    declared_reads = {(name, topic) for name, stage in stages.items() for topic in stage.input_topics}
    assert reads <= declared_reads
    assert {call.args[0] for call in subscribe.call_args_list} <= {topic for _, topic in declared_reads}

    writes = {
        ("orders" if group == stream_group else None, topic)
        for call in run_transaction.call_args_list
        for group, batches in call.args[0]
        for batch in batches
        for topic in batch.internal_writes
    }
    assert writes == {(stage.source, topic) for stage in stages.values() for topic in stage.output_topics}
