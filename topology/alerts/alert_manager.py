"""Runs on the coordinator: it records each topic's history, and raises and resolves the topic's alerts."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from topology.alerts.alert_state import RESOLVED_RETENTION_MS, AlertStateMachine, format_summary, get_state_name
from topology.alerts.rules import AlertCondition, AlertInputs, evaluate_rules
from topology.alerts.webhooks import WebhookSender
from topology.formats import history
from topology.formats.status import Alert, Cause, Classification, History, Job, Sample, TaskStatus
from topology.formats.status_view import find_oldest_dead_at, sum_ledgers
from topology.stores.coordinator_store import CoordinatorStore
from topology.tasks.context import TaskControl, WorkerServices

log = logging.getLogger("topology.alert")

_FINAL_DELIVERY_TIMEOUT_SECONDS = 2.0  # for a request in progress when the coordinator closes


def _group_by_topic[D: (Alert, Cause, Job, Classification, TaskStatus)](documents: Iterable[D]) -> dict[Any, list[D]]:
    groups = defaultdict(list)
    for document in documents:
        groups[document.topic].append(document)
    return groups


class AlertManager:
    """All that must survive a coordinator is in its Alert and History documents."""

    def __init__(self, services: WorkerServices, task: TaskControl, store: CoordinatorStore) -> None:
        self._config, self._status_view, self._scheduler = services.config, services.status_view, services.scheduler
        self._task, self._store = task, store
        self._senders = [
            WebhookSender(self._config.app, webhook, number, services.clock, self._scheduler, self._record_delivery)
            for number, webhook in enumerate(self._config.webhooks, 1)
        ]
        self._state_machines: dict[str, AlertStateMachine] = {}  # by topic
        self._unannounced: list[Alert] = []
        self._announcer: asyncio.Task[None] | None = None

    def start(self) -> None:
        """Sends what the previous coordinator had not delivered."""
        for alert in sorted(self._store.view.get_all(Alert), key=lambda alert: alert.at):
            self._send_to_webhooks(alert)

    async def finish_deliveries(self) -> None:
        await asyncio.gather(*(sender.finish_delivery(_FINAL_DELIVERY_TIMEOUT_SECONDS) for sender in self._senders))

    def stop(self) -> None:
        for sender in self._senders:
            sender.stop()

    def on_tick(self, now_ms: int) -> None:
        if not self._task.lifecycle.accepts_work:
            return
        self._delete_expired_documents(now_ms)
        committed, own = self._status_view, self._store.view
        tasks, causes = _group_by_topic(committed.get_all(TaskStatus)), _group_by_topic(committed.get_all(Cause))
        classifications, alerts = _group_by_topic(own.get_all(Classification)), _group_by_topic(own.get_all(Alert))
        redrives = _group_by_topic([job for job in own.get_all(Job) if job.command == "redrive"])
        for topic in {*self._config.topics, *alerts}:  # the alerts of a topic that is no longer served resolve
            conditions, has_new_sample = [], False
            if (settings := self._config.topics.get(topic)) and tasks[topic]:
                sample = history.build_sample(sum_ledgers(tasks[topic]), find_oldest_dead_at(tasks[topic]), now_ms)
                samples, has_new_sample = self._record_sample(topic, sample, settings.alerts.window)
                known_alerts = {(alert.name, alert.subject): alert for alert in alerts[topic]}
                documents = tasks[topic], causes[topic], classifications[topic], redrives[topic], known_alerts
                conditions = evaluate_rules(AlertInputs(topic, settings, samples, *documents))
            self._update_alerts(topic, alerts[topic], conditions, now_ms, updates_messages=has_new_sample)
        if self._unannounced and (self._announcer is None or self._announcer.done()):
            self._announcer = self._scheduler.spawn(self._announce_alerts())

    def _record_sample(self, topic: str, sample: Sample, window_ms: int) -> tuple[list[Sample], bool]:
        """Returns the topic's samples up to and including `sample`, and whether `sample` was stored."""
        stored = self._store.view.get(History, topic)
        samples = stored.samples if stored else history.create_history(sample.at)
        sample.at = max(sample.at, samples[-1].at)  # the previous coordinator's clock may have been ahead
        if is_stored := history.should_append_sample(samples, sample, min(history.STEP_MS, window_ms // 10)):
            self._store.put(History(topic, history.append_sample(samples, sample)), urgent=False)
        return [*samples, sample], is_stored

    def _update_alerts(
        self, topic: str, alerts: list[Alert], conditions: list[AlertCondition], now_ms: int, *, updates_messages: bool
    ) -> None:
        if topic not in self._state_machines:
            self._state_machines[topic] = AlertStateMachine(
                topic, self._config.get_topic_settings(topic).alerts.window, self._config.redact
            )
        state_machine = self._state_machines[topic]
        # Messages change only with the history, so that an idle app writes nothing.
        for alert in state_machine.update_messages(alerts, conditions) if updates_messages else ():
            self._store.put(alert, urgent=False)
        for alert in state_machine.compute_transitions(alerts, conditions, now_ms):
            alert.delivered = not self._senders
            self._store.put(alert)
            self._unannounced.append(alert)

    def _delete_expired_documents(self, now_ms: int) -> None:
        for alert in list(self._store.view.get_all(Alert)):
            if not alert.firing and now_ms - alert.at > RESOLVED_RETENTION_MS:
                self._store.delete(alert.key())
        for document in list(self._store.view.get_all(History)):
            if document.topic not in self._config.topics and now_ms - document.samples[-1].at > history.RETENTION_MS:
                self._store.delete(document.key())

    async def _announce_alerts(self) -> None:
        """Announces only committed alerts. A coordinator that has been fenced cannot commit, so it announces none."""
        while self._unannounced:
            alerts, self._unannounced = self._unannounced, []
            await self._task.commit_now()
            if self._task.lifecycle.is_closed:
                return
            for alert in alerts:
                fields = {"alert": alert.name, "topic": alert.topic, "state": get_state_name(alert)}
                level = logging.WARNING if alert.firing else logging.INFO
                log.log(level, "%s", format_summary(self._config.app, alert), extra=fields)
                self._send_to_webhooks(alert)

    def _send_to_webhooks(self, alert: Alert) -> None:
        for sender in self._senders:
            if self._task.lifecycle.accepts_work and not (alert.delivered or sender.number in alert.sent_to):
                sender.send(alert)

    def _record_delivery(self, alert: Alert, webhook_number: int) -> None:
        current = self._store.view.get(Alert, alert.topic, alert.name, alert.subject)
        if current and (current.at, current.firing) == (alert.at, alert.firing):
            sent_to = sorted({*current.sent_to, webhook_number})
            is_delivered = all(sender.number in sent_to for sender in self._senders)
            self._store.put(replace(current, sent_to=sent_to, delivered=is_delivered))
