import pytest

from tests.support.task_components import START_MS
from topology.formats.envelope import Error
from topology.formats.index import Index
from topology.formats.status import Cause
from topology.utils.durations import DAY_MS, HOUR_MS, MINUTE_MS


@pytest.fixture
def task(create_task):
    return create_task()


def create_index(at_ms=START_MS, fingerprint="first", release=""):
    return Index(fingerprint, "ValueError", "exhausted", release, at_ms, dead_at=at_ms)


def publish_causes(task):
    """Commits, and returns the causes in the status topic by fingerprint."""
    task.commit()
    return {cause.fingerprint: cause for cause in task.status_view.get_all(Cause)}


def test_cause_accumulates_its_dead_letters_across_a_reopen(task):
    task.stores.causes.add("late", create_index(START_MS + 5, release="2"), Error(message="late"), is_new_death=True)
    task.commit_and_reopen()
    task.stores.causes.add("early", create_index(release="1"), Error(message="early"))
    task.stores.causes.add("other", create_index(fingerprint="second"))

    causes = publish_causes(task)

    cause = causes["first"]
    assert (cause.count, causes["second"].count) == (2, 1)
    assert (cause.first_seen, cause.last_seen, cause.releases) == (START_MS, START_MS + 5, ["2", "1"])
    assert (cause.sample_id, cause.sample_message) == ("late", "late")
    assert cause.hours == {START_MS // HOUR_MS: 1}


def test_removing_the_sample_deletes_its_message(task):
    task.stores.causes.add("id", create_index(), Error(message="payload"))
    task.commit_and_reopen()
    task.stores.causes.remove("id", create_index(), is_recovered=True)

    cause = publish_causes(task)["first"]
    assert (cause.count, cause.sample_id, cause.sample_message) == (0, None, "")
    assert cause.last_replay_success_at == START_MS


def test_oldest_time_advances_as_dead_letters_are_removed(task):
    times_ms = START_MS, START_MS + MINUTE_MS
    for at_ms in times_ms:
        task.stores.causes.add("id", create_index(at_ms))
    for at_ms in times_ms:
        task.commit_and_reopen()
        assert task.stores.causes.get_oldest_dead_at() == at_ms
        task.stores.causes.remove("id", create_index(at_ms))
    task.commit_and_reopen()
    assert task.stores.causes.get_oldest_dead_at() is None


@pytest.mark.parametrize(("age_ms", "expected"), [(90 * DAY_MS, {"first", "open"}), (90 * DAY_MS + 1, {"open"})])
def test_cause_without_dead_letters_expires_after_90_days(task, age_ms, expected):
    task.stores.causes.add("open", create_index(fingerprint="open"))
    task.stores.causes.add("id", create_index())
    task.stores.causes.remove("id", create_index())
    task.commit_and_reopen()
    task.clock.time_ms += age_ms

    task.stores.causes.delete_expired_causes()
    task.commit_and_reopen()

    assert set(publish_causes(task)) == expected


def test_cause_keeps_a_bounded_sample_and_its_latest_releases_and_hours(task):
    for hour in range(50):
        index = create_index(hour * HOUR_MS, release=str(hour))
        task.stores.causes.add("id", index, Error(message="x" * 1000), is_new_death=True)

    cause = publish_causes(task)["first"]
    assert cause.releases == [str(hour) for hour in range(40, 50)]
    assert sorted(cause.hours) == list(range(2, 50))
    assert 0 < len(cause.sample_message.encode()) <= 200


def test_cleared_counts_stay_cleared_after_reopen(task):
    task.stores.causes.add("id", create_index())
    task.commit()
    task.stores.causes.clear_counts()
    task.commit_and_reopen()
    assert (publish_causes(task)["first"].count, task.stores.causes.get_oldest_dead_at()) == (0, None)
