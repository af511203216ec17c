"""Restarts a task when one of its topics is deleted, re-created or given another size limit."""

import asyncio
import logging
from itertools import count

from topology.errors import UserError
from topology.kafka.admin import TopicInfo
from topology.processing.stream_task import StreamTask
from topology.runtime.broker import Broker
from topology.runtime.task_manager import TaskManager
from topology.tasks.context import Scheduler

log = logging.getLogger("topology.kafka")

_CHECK_INTERVAL_SECONDS = 10.0
_CHECKS_PER_SETTINGS_CHECK = 6  # reading the settings takes a further request


class TopicMonitor:
    def __init__(self, broker: Broker, tasks: TaskManager[StreamTask], scheduler: Scheduler) -> None:
        self._broker, self._tasks, self._scheduler = broker, tasks, scheduler

    async def run_check_loop(self) -> None:
        for check_number in count(1):
            await asyncio.sleep(_CHECK_INTERVAL_SECONDS)
            try:
                await self.check_topics(include_settings=check_number % _CHECKS_PER_SETTINGS_CHECK == 0)
            except UserError as error:
                self._broker.log_throttled_warning(str(error))

    async def check_topics(self, *, include_settings: bool) -> None:
        if tasks := list(self._tasks.get_open_tasks().values()):
            names = {name for task in tasks for name in task.context.topics}
            current_topics = await self._broker.describe_topics(names, include_settings=include_settings)
            for task in tasks:
                if not task.lifecycle.is_closed:
                    self._restart_if_changed(task, current_topics, include_settings)

    def _restart_if_changed(self, task: StreamTask, current: dict[str, TopicInfo], compares_settings: bool) -> None:
        context = task.context
        changes = (
            _describe_change(topic, current.get(name), compares_settings) for name, topic in context.topics.items()
        )
        if (change := next(filter(None, changes), None)) is None:
            return
        log.warning("Restarting task %s: %s.", task.task_id, change)
        # A final commit needs the topics that the task writes to, which exclude a retired tier.
        written_topics = [context.topic_names.source, *context.topic_names.get_internal_topics(context.settings.tiers)]
        if any(_describe_change(context.topics[name], current.get(name), False) for name in written_topics):
            task.close_dirty()
        else:
            self._scheduler.spawn(task.close_clean())


def _describe_change(previous: TopicInfo, current: TopicInfo | None, compares_settings: bool) -> str | None:
    if current is None:
        return f"topic {previous.name} was deleted"
    if current.topic_id_hash != previous.topic_id_hash:
        return f"topic {previous.name} was re-created"
    if compares_settings and current.max_message_bytes != previous.max_message_bytes:
        change = f"from {previous.max_message_bytes} to {current.max_message_bytes}"
        return f"max.message.bytes of topic {previous.name} changed {change}"
    return None
