"""Alert rules and transitions, on a real CoordinatorTask with a manual clock."""

import asyncio
from itertools import count

import pytest

from topology.alerts.alert_state import build_json_payload, build_slack_payload
from topology.config.app_config import parse_config
from topology.coordinator.coordinator_task import CoordinatorTask
from topology.formats import history
from topology.formats.codec import Codec
from topology.formats.status import Alert, Cause, Classification, History, Job, Ledger, TaskStatus, TaskWarning
from topology.formats.status_view import StatusView
from topology.tasks.context import WorkerServices
from topology.tasks.lifecycle import TaskLifecycle, TaskState
from topology.utils.durations import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS

START_MS = 1_800_000_000_000


class CoordinatorDriver:
    """Fake clock, scheduler and commit requester of a CoordinatorTask. Applies its writes to `status_view`."""

    def __init__(self, app_settings=None, **topic_settings):
        topic_settings.setdefault("retry", [])
        self.config = parse_config({"app": "billing", "topics": {"orders": topic_settings}, **(app_settings or {})})
        self.status_view, self.time_ms, self.commit_request_count, self.transitions = StatusView(), START_MS, 0, []
        self.task_status = TaskStatus("orders", 0, START_MS, "worker", ledger=Ledger())
        self.status_view.put(self.task_status)
        self.restart_coordinator()

    def now_ms(self):
        return self.time_ms

    def request_commit(self, task, size_bytes, *, urgent):
        self.commit_request_count += 1

    def spawn(self, coroutine):
        coroutine.close()

    def restart_coordinator(self):
        services = WorkerServices(self.config, "worker", Codec(), self.status_view, self, self, None, self, None)
        lifecycle = TaskLifecycle("control[0]")
        lifecycle.transition_to(TaskState.RESTORING)
        self.coordinator = CoordinatorTask(services, lifecycle, None, 0)

    def advance(self, duration_ms=SECOND_MS, step_ms=SECOND_MS, passed_count=0, dead_letter_count=0):
        """Add `passed_count` and `dead_letter_count` records every `step_ms`. Return the firing alerts' names."""
        for _ in range(duration_ms // step_ms):
            self.time_ms += step_ms
            ledger = self.task_status.ledger
            ledger.passed, ledger.failed = ledger.passed + passed_count, ledger.failed + dead_letter_count
            ledger.died, ledger.dead = ledger.died + dead_letter_count, ledger.dead + dead_letter_count
            self.coordinator.on_tick()
            self._commit()
        return {alert.name for alert in self.status_view.get_all(Alert) if alert.firing}

    def _commit(self):
        was_firing_by_key = {alert.key(): alert.firing for alert in self.status_view.get_all(Alert)}
        status_writes = self.coordinator.prepare_commit().internal_writes.get(self.config.status_topic_name, ())
        for _, value, key, *_ in status_writes:
            document = self.status_view.apply_message(key, value)
            if isinstance(document, Alert) and document.firing != was_firing_by_key.get(document.key()):
                self.transitions.append((document.name, document.firing))

    def put_cause(self, fingerprint, partition=0, **fields):
        now_ms = self.time_ms
        fields = {"error_type": "KeyError", "count": 1, "first_seen": now_ms, "last_seen": now_ms, **fields}
        fields.setdefault("last_new_dead_letter_at", now_ms)
        self.status_view.put(cause := Cause("orders", partition, fingerprint, sample_message="card 4111", **fields))
        return cause

    def get_alert(self, name, subject=""):
        return self.status_view.get(Alert, "orders", name, subject)


def test_alert_fires_once_across_coordinator_restarts_then_resolves_and_is_pruned():
    driver = CoordinatorDriver(alerts={"depth": 2})
    assert driver.advance(dead_letter_count=2) == set()
    assert driver.advance(dead_letter_count=1) == {"depth"}
    driver.restart_coordinator()
    driver.advance(dead_letter_count=4)
    assert driver.advance(MINUTE_MS) == {"depth"}
    assert driver.get_alert("depth").message.startswith("7 dead letters")
    driver.task_status.ledger.dead = 0
    assert driver.advance(5 * SECOND_MS) == set()
    assert driver.transitions == [("depth", True), ("depth", False)]
    driver.advance(25 * HOUR_MS, HOUR_MS)
    assert not driver.status_view.get_all(Alert)


def test_intermittent_condition_does_not_flap():
    driver = CoordinatorDriver()
    for _ in range(30):
        for driver.task_status.ledger.dead in (1, 0):
            driver.advance(20 * SECOND_MS)
    assert driver.transitions == [("depth", True), ("depth", False), ("depth", True)]
    assert driver.advance(16 * MINUTE_MS, MINUTE_MS) == set()


def test_idle_app_writes_nothing_while_alerts_fire():
    driver = CoordinatorDriver()
    driver.put_cause("a")
    assert driver.advance(MINUTE_MS, dead_letter_count=5) == {"depth", "dying", "new_cause"}
    driver.advance(history.STEP_MS)
    previous_request_count = driver.commit_request_count
    driver.advance(4 * MINUTE_MS)
    driver.restart_coordinator()
    driver.advance(10 * SECOND_MS)
    assert driver.commit_request_count == previous_request_count


def test_open_dead_letter_keeps_its_alerts_firing_by_default():
    driver = CoordinatorDriver()
    driver.task_status.ledger.dead, driver.task_status.oldest_at = 1, START_MS
    assert driver.advance(200 * DAY_MS, DAY_MS) == {"depth", "oldest"}
    assert not driver.status_view.get_all(Job)


def test_oldest_and_expiry_near_fire_before_dead_ttl():
    driver = CoordinatorDriver(alerts={"depth": False}, dead_ttl="30d")
    driver.task_status.ledger.dead, driver.task_status.oldest_at = 1, START_MS
    assert driver.advance(23 * HOUR_MS, HOUR_MS) == set()
    assert driver.advance(21 * DAY_MS, DAY_MS) == {"oldest"}
    assert driver.advance(DAY_MS, DAY_MS) == {"oldest", "expiry_near"}


@pytest.mark.parametrize(
    ("passed_count", "dead_letter_count", "should_fire"),
    [(0, 1, False), (0, 9, False), (0, 10, True), (90, 10, False), (8900, 1100, True)],
)
def test_dying_alert_requires_a_minimum_count_and_ratio(passed_count, dead_letter_count, should_fire):
    assert (
        "dying" in CoordinatorDriver().advance(passed_count=passed_count, dead_letter_count=dead_letter_count)
    ) == should_fire


def test_dying_alert_does_not_flap_around_its_threshold():
    driver = CoordinatorDriver(alerts={"depth": False, "rise": False})
    for _ in range(5):
        driver.advance(6 * MINUTE_MS, 10 * SECOND_MS, passed_count=89, dead_letter_count=11)
        driver.advance(6 * MINUTE_MS, 10 * SECOND_MS, passed_count=91, dead_letter_count=9)
    assert driver.transitions == [("dying", True)]
    assert driver.advance(6 * MINUTE_MS, 10 * SECOND_MS, passed_count=100) == set()


def test_delayed_dead_letters_of_a_large_burst_fire_no_ratio_alert():
    driver = CoordinatorDriver(retry=["1s", "30s", "5m"], alerts={"depth": False})
    driver.advance(HOUR_MS, MINUTE_MS)
    driver.advance(passed_count=100_000)
    driver.advance(335 * SECOND_MS)
    driver.advance(dead_letter_count=100)
    driver.advance(20 * MINUTE_MS, 2 * SECOND_MS)
    assert driver.transitions == []


def test_rise_alert_keeps_the_baseline_from_before_it_fired():
    driver = CoordinatorDriver(alerts={"depth": False})
    assert driver.advance(HOUR_MS, MINUTE_MS, passed_count=980, dead_letter_count=20) == set()
    assert driver.advance(10 * MINUTE_MS, MINUTE_MS, passed_count=940, dead_letter_count=60) == set()
    assert driver.advance(3 * HOUR_MS, MINUTE_MS, passed_count=910, dead_letter_count=90) == {"rise"}
    assert driver.advance(20 * MINUTE_MS, MINUTE_MS, passed_count=980, dead_letter_count=20) == set()
    assert driver.transitions == [("rise", True), ("rise", False)]


def test_rise_alert_requires_a_baseline():
    driver = CoordinatorDriver(alerts={"depth": False})
    driver.advance(10 * MINUTE_MS, MINUTE_MS, passed_count=1)
    assert driver.advance(passed_count=920, dead_letter_count=80) == set()


def test_cause_fires_new_cause_once_and_returned_cause_when_it_recurs():
    driver = CoordinatorDriver()
    first_cause = driver.put_cause("a", where="shop.charge")
    assert driver.advance() == {"new_cause"}
    assert (
        driver.get_alert("new_cause", "a").message
        == "Records die of a new cause: KeyError in shop.charge (fingerprint a)."
    )
    assert driver.advance(2 * DAY_MS, HOUR_MS) == set()
    second_cause = driver.put_cause("a", partition=1)
    assert driver.advance(MINUTE_MS) == set()
    first_cause.count, first_cause.last_replay_success_at, second_cause.count = 0, driver.time_ms, 0
    assert driver.advance() == set()
    driver.put_cause("a", partition=2)
    assert driver.advance() == {"returned_cause"}
    driver.coordinator._store.put(Classification("orders", "a", "data", "", "on-call", driver.time_ms))
    assert driver.advance(MINUTE_MS) == set()


def test_many_new_causes_fire_six_alerts_and_do_not_suppress_a_later_one():
    driver, fingerprint_counter = CoordinatorDriver(), count()
    for _ in range(20):
        for _ in range(15):
            driver.put_cause(f"f{next(fingerprint_counter)}")
        driver.advance()
    driver.restart_coordinator()
    driver.advance(5 * HOUR_MS, 10 * MINUTE_MS)
    assert driver.transitions == [("new_cause", True)] * 6
    driver.put_cause("later")
    driver.advance()
    assert driver.get_alert("new_cause", "later").firing


def test_pause_task_warning_and_aborted_job_alerts_fire_and_resolve():
    driver = CoordinatorDriver(max_dead=2, alerts={"depth": False})
    driver.task_status.paused = "breaker"
    driver.task_status.notices = {
        kind: TaskWarning(kind, START_MS) for kind in ("lost_range", "oversize", "missing_key")
    }
    driver.coordinator._store.put(
        Job("first", "aborted", START_MS, START_MS, 0, "redrive", "orders", sent=24, failed=24)
    )
    assert driver.advance(dead_letter_count=2) == {
        "breaker_open",
        "max_dead",
        "job_aborted",
        "lost_range",
        "oversize",
        "missing_key",
    }
    driver.task_status.paused, driver.task_status.ledger.dead = None, 1
    assert driver.advance(5 * MINUTE_MS, MINUTE_MS) == {"job_aborted", "lost_range", "oversize"}
    driver.coordinator._store.put(Job("second", "done", driver.time_ms, driver.time_ms, 1, "redrive", "orders", sent=1))
    assert driver.advance(MINUTE_MS) == {"lost_range", "oversize"}
    assert driver.advance(26 * HOUR_MS, HOUR_MS) == set()


def test_alerts_resolve_when_their_topic_is_removed_from_the_config():
    driver = CoordinatorDriver()
    assert driver.advance(dead_letter_count=1) == {"depth"}
    driver.config = parse_config({"app": "billing", "topics": {"refunds": {}}})
    driver.restart_coordinator()
    assert driver.advance(MINUTE_MS) == set()
    driver.advance(9 * DAY_MS, DAY_MS)
    assert not driver.status_view.get_all(History)


def test_alert_text_is_redacted_and_escaped():
    driver = CoordinatorDriver(app_settings={"redact": {"patterns": [r"\d{6}"]}})
    driver.put_cause("a", error_type="<!channel> & <http://x|y>\n\x1b[2J 123456")
    driver.advance()
    alert = driver.get_alert("new_cause", "a")
    assert "&lt;!channel&gt; &amp; &lt;http://x|y&gt;  [2J [redacted]" in build_slack_payload("billing", alert)["text"]
    assert "4111" not in str(build_json_payload("billing", alert))


def test_alert_is_logged_only_after_its_commit(caplog):
    async def run_scenario(*, should_commit):
        driver = CoordinatorDriver()
        driver.spawn = asyncio.ensure_future
        driver.advance(dead_letter_count=1)
        await asyncio.sleep(0)
        assert not caplog.messages
        if should_commit:
            driver.coordinator.prepare_commit()
            driver.coordinator.post_commit()
        else:
            driver.coordinator.close_dirty()
        await asyncio.sleep(0)

    asyncio.run(run_scenario(should_commit=False))
    assert not caplog.messages
    asyncio.run(run_scenario(should_commit=True))
    assert [message.split(".")[0] for message in caplog.messages] == ["[FIRING] depth on orders (billing)"]
