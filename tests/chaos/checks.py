"""The checks that docs/guarantees.md names. Each takes RunResults and yields one message per violation."""

from collections import Counter, defaultdict

from tests.chaos.results import get_record_number
from tests.chaos.workload import LONG_DELAY_MS, RETRY_DELAYS_MS

CRASHED_ERROR_TYPE = "topology.Crashed"
ERROR_TYPES = {
    "long_delay": "tests.chaos.handlers.LongDelayError",
    "fatal": "topology.Fatal",
    "flaky": "ConnectionError",
}


def _get_final_states(results):
    final_states = defaultdict(set)
    for output in results.outputs:
        final_states[output.number].add("handled")
    for name in ("waiting", "dead", "closed"):
        for envelope in getattr(results, name):
            final_states[get_record_number(envelope)].add(name)
    return final_states


def nothing_lost(results):
    """Guarantee 1: every record is handled, waiting, dead or closed, and only one of them."""
    if sorted(results.record_numbers.values()) != list(range(len(results.scripts))):
        yield "the source does not hold each of the harness's records once"
    final_states = _get_final_states(results)
    for script in results.scripts:
        if not (actual := final_states.get(script.number)):
            yield f"record {script.number} is lost"
        elif len(actual) > 1:
            yield f"record {script.number} is {' and '.join(sorted(actual))}"
    for envelope in results.retries + results.dead_letter_writes + results.closed:
        script = results.scripts[results.record_numbers[envelope.source.partition, envelope.source.offset]]
        if (envelope.key, envelope.value) != (script.key, script.encode()):
            yield f"{envelope.id} differs in key or value from its source record"


def exactly_once(results):
    """Guarantee 2: each output, retry, dead letter and replay appears once, and no failed attempt has an output."""
    write_counts = Counter(f"the output of record {output.number}" for output in results.outputs)
    write_counts.update(
        f"failed attempt {envelope.redrives}.{envelope.attempts} of {envelope.id}"
        for envelope in results.retries + results.dead_letter_writes
    )
    write_counts.update(
        f"replay {envelope.redrives} of {envelope.partition}:{envelope.offset}" for envelope in results.replays
    )
    yield from (f"{write} appears {count} times" for write, count in write_counts.items() if count > 1)
    for number, redrives, attempt in results.outputs:
        if results.scripts[number].get_outcome(redrives, attempt) != "success":
            yield f"failed attempt {redrives}.{attempt} of record {number} has an output"


def attempts_add_up(results):
    """Guarantee 2: a record's attempts follow the policy with no gap, and fail only as scripted or by a crash."""
    successes = {output.number: (output.redrives, output.attempt) for output in results.outputs}
    for number in successes.keys() | results.failures.keys():
        redrives, attempt = 0, 1
        for envelope in results.failures.get(number, ()):
            outcome, is_crashed = (
                results.scripts[number].get_outcome(redrives, attempt),
                envelope.error.type == CRASHED_ERROR_TYPE,
            )
            if outcome == "fatal" and not is_crashed:
                reason = "fatal"
            elif attempt > (1 if outcome == "long_delay" and not is_crashed else len(RETRY_DELAYS_MS)):
                reason = "crashed" if is_crashed else "exhausted"
            else:
                reason = None
            expected = (redrives, attempt, reason, CRASHED_ERROR_TYPE if is_crashed else ERROR_TYPES.get(outcome))
            if (actual := (envelope.redrives, envelope.attempts, envelope.reason, envelope.error.type)) != expected:
                yield f"record {number} has the failure {actual}, expected {expected}"
                break
            redrives, attempt = (redrives + 1, 1) if reason else (redrives, attempt + 1)
        else:
            if successes.get(number, (redrives, attempt)) != (redrives, attempt):
                yield f"record {number} passed as attempt {successes[number]}, expected {(redrives, attempt)}"


def nothing_blocks(results):
    """Guarantee 3: after the last fault, every record reaches its scripted state, given only re-drives."""
    yield from results.liveness_errors
    final_states = _get_final_states(results)
    for script in results.scripts:
        actual = final_states.get(script.number, set())
        if actual and not actual & ({"dead", "closed"} if script.final_state == "dead" else {script.final_state}):
            is_crashed = any(
                envelope.error.type == CRASHED_ERROR_TYPE for envelope in results.failures.get(script.number, ())
            )
            if not (is_crashed and script.has_long_delay):  # a crash used the only retry of the long-delay rule
                yield f"record {script.number} is {' and '.join(actual)}, not {script.final_state}"


def never_early(results):
    """Guarantee 4: in the call log, every retry starts at least its delay after the committed failure."""
    first_calls = {}
    for call in results.calls:
        first_calls.setdefault((call.number, call.redrives, call.attempt), call.timestamp_ms)
    retries = {(get_record_number(retry), retry.redrives, retry.attempts): retry for retry in results.retries}
    for (number, redrives, attempt), timestamp_ms in first_calls.items():
        if attempt == 1:
            continue
        if not (retry := retries.get(previous := (number, redrives, attempt - 1))):
            yield f"attempt {redrives}.{attempt} of record {number} follows no committed failure"
            continue
        delay_ms = (
            LONG_DELAY_MS
            if retry.error.type == ERROR_TYPES["long_delay"]
            else RETRY_DELAYS_MS[min(attempt - 2, len(RETRY_DELAYS_MS) - 1)]
        )
        failed_at_ms = max(retry.last_failed_at, first_calls.get(previous, 0))
        if timestamp_ms < failed_at_ms + delay_ms:
            early_ms = failed_at_ms + delay_ms - timestamp_ms
            yield f"attempt {redrives}.{attempt} of record {number} ran {early_ms:.1f} ms early"


def disk_is_a_cache(results):
    """Guarantee 5: with every disk deleted, a new worker has the dead letters that Kafka has."""
    if results.restored_dead_letter_count != (expected_count := len(results.dead) + len(results.closed)):
        yield f"a new worker found {results.restored_dead_letter_count} dead letters, and Kafka had {expected_count}"


def replays_in_order(results):
    """Each re-drive sends the original bytes to their own partition, in ascending offset, and counts them right."""
    last_offsets = {}
    for replay in results.replays:
        number = results.record_numbers.get((replay.partition, replay.offset))
        if number is None or (replay.key, replay.value) != (
            results.scripts[number].key,
            results.scripts[number].encode(),
        ):
            yield f"the replay of {replay.partition}:{replay.offset} is not that record"
        if replay.offset <= (previous := last_offsets.get((replay.job, replay.partition), -1)):
            yield f"job {replay.job} replayed {replay.partition}:{replay.offset} after offset {previous}"
        last_offsets[replay.job, replay.partition] = replay.offset
    replay_counts = Counter(replay.job for replay in results.replays)
    for job in results.jobs:
        if job.state != "done" or not job.total == job.sent == job.succeeded + job.failed == replay_counts[job.id]:
            counts = f"{job.total} planned, {job.sent} sent, {job.succeeded} + {job.failed} outcomes"
            replay_count = replay_counts[job.id]
            yield f"job {job.id} is {job.state} with {counts}, and Kafka has {replay_count} replays. {job.message}"


def keys_in_order(results):
    """With order = "key", each key's outputs are in source order. Replays are exempt."""
    last_numbers = {}
    for output in results.outputs if results.is_key_ordered else ():
        if not output.redrives:
            key = results.scripts[output.number].key
            if output.number < last_numbers.get(key, -1):
                yield f"key {key.decode()} has the output of record {output.number} after that of {last_numbers[key]}"
            last_numbers[key] = output.number


def outdated_are_marked(results):
    """With order = "key", an open dead letter is marked as outdated exactly if a later record of its key has passed."""
    last_numbers = defaultdict(int)
    for output in results.outputs if results.is_key_ordered else ():
        key = results.scripts[output.number].key
        last_numbers[key] = max(last_numbers[key], output.number)
    for envelope in results.dead:
        if (is_marked := envelope.id in results.outdated_ids) != (
            get_record_number(envelope) < last_numbers[envelope.key]
        ):
            yield f"{envelope.id} is wrongly {'marked' if is_marked else 'not marked'} as outdated"


def ledger_matches(results):
    """The status topic's ledger balances, and each count is what the topics show."""
    if not results.ledger.balanced:
        yield f"{results.ledger} does not balance"
    recovered_count = sum(output.number in results.failures for output in results.outputs)
    actual_counts = {
        "passed": len(results.outputs) - recovered_count,
        "failed": len(results.failures),
        "recovered": recovered_count,
        "waiting": len(results.waiting),
        "dead": len(results.dead),
        "closed": len(results.closed),
        "died": sum(not envelope.redrives for envelope in results.dead_letter_writes),
        **dict.fromkeys(("superseded", "replaying", "held"), 0),
    }
    for name, count in actual_counts.items():
        if getattr(results.ledger, name) != count:
            yield f"the ledger has {name} = {getattr(results.ledger, name)}, and Kafka shows {count}"


def workers_behave(results):
    """No worker exits unexpectedly or ignores SIGTERM, and a full disk causes an error exit without a traceback."""
    yield from results.worker_errors


CHECKS = (
    *(nothing_lost, exactly_once, attempts_add_up, nothing_blocks, never_early, disk_is_a_cache),
    *(replays_in_order, keys_in_order, outdated_are_marked, ledger_matches, workers_behave),
)


def find_violations(results):
    return {check.__name__: list(check(results)) for check in CHECKS}
