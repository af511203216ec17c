"""The stages of the topology. Each runs as one named Faust agent, which processes one event at a time.

A handler is not called by an agent. The source and retry agents queue fetched records in their task, and
`HandlerExecutor` takes them from there, so a slow handler blocks no agent.
"""

from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any

from topology.config.app_config import Config
from topology.coordinator.coordinator_task import CoordinatorTask
from topology.processing.stream_task import StreamTask
from topology.runtime.status_reader import StatusReader
from topology.state.changelog_reader import ChangelogReader
from topology.tasks import events
from topology.tasks.events import Event, JobStep, RecordBatch, StatusBatch


@dataclass(frozen=True)
class Stage:
    name: str
    event_type: type[Event]
    process: Callable[[Any], Awaitable[None] | None]
    input_topics: tuple[str, ...]
    output_topics: tuple[str, ...] = ()  # that its events can lead to writes to, apart from a handler's own outputs
    source: str | None = None  # None for a stage of the whole app

    async def handle_event(self, event: Event) -> None:
        """Ignores a batch whose subscription was closed while the event was queued."""
        is_obsolete = not isinstance(event, JobStep) and event.batch.subscription.is_closed
        if not is_obsolete and (result := self.process(event)) is not None:
            await result


def queue_source_records(event: RecordBatch[StreamTask]) -> None:
    event.owner.on_source_batch(event.batch)


def queue_retries(event: RecordBatch[StreamTask]) -> None:
    event.owner.on_retry_batch(event.batch)


def index_dead_letters(event: RecordBatch[StreamTask]) -> None:
    event.owner.on_dead_letter_batch(event.batch)


def run_job_step(event: JobStep[StreamTask]) -> None:
    event.task.on_job_step()


async def execute_commands(event: RecordBatch[CoordinatorTask]) -> None:
    await event.owner.on_command_batch(event.batch)


def update_status_view(event: StatusBatch[StatusReader]) -> None:
    event.reader.on_status_batch(event.batch)


def restore_state(event: RecordBatch[ChangelogReader]) -> None:
    event.owner.apply_batch(event.batch)


def queue_scanned_records(event: RecordBatch[StreamTask]) -> None:
    event.owner.on_scan_batch(event.batch)


def define_stages(config: Config) -> list[Stage]:
    source_stages = [stage for source in config.topics for stage in _define_source_stages(config, source)]
    changelogs = tuple(config.get_topic_names(source).state for source in config.topics)
    consumed_topics = tuple(
        topic
        for stage in source_stages
        if stage.process in (queue_source_records, queue_retries)
        for topic in stage.input_topics
    )
    return [
        *source_stages,
        Stage(
            events.CONTROL_STAGE,
            RecordBatch,
            execute_commands,
            (config.control_topic_name,),
            (config.status_topic_name,),
        ),
        Stage(events.STATUS_STAGE, StatusBatch, update_status_view, (config.status_topic_name,)),
        Stage(events.CHANGELOG_STAGE, RecordBatch, restore_state, changelogs),
        Stage(events.SCAN_STAGE, RecordBatch, queue_scanned_records, consumed_topics),
    ]


def _define_source_stages(config: Config, source: str) -> Iterator[Stage]:
    names, settings = config.get_topic_names(source), config.get_topic_settings(source)
    tiers = {delay_ms: names.get_tier_topic(delay_ms) for delay_ms in settings.tiers}
    task_state = names.state, config.status_topic_name  # every commit of a task writes these
    replay_targets = (source,) if settings.handler is None else (source, tiers[0])
    if settings.handler is not None:
        # An error's rule or RetryAfter can select any tier, from the source and from any other tier.
        outputs = *tiers.values(), names.dlq, *task_state
        yield Stage(events.get_source_stage(source), RecordBatch, queue_source_records, (source,), outputs, source)
        for delay_ms, tier in tiers.items():
            yield Stage(events.get_retry_stage(source, delay_ms), RecordBatch, queue_retries, (tier,), outputs, source)
    name, inputs, outputs = events.get_dead_letter_stage(source), (names.dlq, names.archive), (names.dlq, *task_state)
    yield Stage(name, RecordBatch, index_dead_letters, inputs, outputs, source)
    outputs = *replay_targets, names.dlq, names.archive, *task_state
    yield Stage(events.get_redrive_stage(source), JobStep, run_job_step, (), outputs, source)
