"""The results of a run: the topics as a read_committed consumer reads them, and the log of handler calls."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tests.chaos.call_log import Call, read_calls
from tests.chaos.workload import LONG_DELAY_MS, RETRY_DELAYS_MS, Script
from topology.formats.codec import Codec
from topology.formats.envelope import Envelope, parse_id
from topology.formats.headers import split_headers
from topology.formats.index import read_index
from topology.formats.status import Job, Ledger
from topology.utils.durations import format_duration


class Output(NamedTuple):
    number: int
    redrives: int
    attempt: int


class Replay(NamedTuple):
    job: str
    partition: int
    offset: int  # of the original
    redrives: int
    key: bytes
    value: bytes


def get_record_number(envelope):
    return int(envelope.value.split()[0])


def get_tier_topics(service):
    return [
        service.get_internal_topic(f"retry.{format_duration(delay_ms)}")
        for delay_ms in sorted({0, *RETRY_DELAYS_MS, LONG_DELAY_MS})
    ]


@dataclass
class RunResults:
    scripts: list[Script]
    record_numbers: dict[tuple[int, int], int]  # the number of the record at each partition and offset of the source
    calls: list[Call]
    outputs: list[Output]  # in the order of their partitions' logs
    retries: list[Envelope]  # every failed attempt that was written to a tier
    dead_letter_writes: list[Envelope]  # excludes rewrites that only set the outdated flag
    outdated_ids: set[str]  # of the open dead letters
    replays: list[Replay]  # in the order of their partitions' logs
    waiting: list[Envelope]  # waiting, dead and closed are the state at the end of the run
    dead: list[Envelope]
    closed: list[Envelope]
    ledger: Ledger
    jobs: list[Job]
    is_key_ordered: bool
    liveness_errors: list[str]
    worker_errors: list[str]
    restored_dead_letter_count: int | None  # as counted by a worker that started with an empty disk

    @cached_property
    def failures(self):
        """Each record's committed failed attempts, in the order that they were made."""
        failures = defaultdict(list)
        for envelope in sorted(
            self.retries + self.dead_letter_writes, key=lambda failure: (failure.redrives, failure.attempts)
        ):
            failures[get_record_number(envelope)].append(envelope)
        return dict(failures)


def _read_source_topic(service):
    record_numbers, replays = {}, []
    for message in service.read_topic(service.topic):
        if replay_header := split_headers(message.headers() or [])[1]:
            offset = parse_id(replay_header.id)[2]
            replays.append(
                Replay(
                    replay_header.job,
                    message.partition(),
                    offset,
                    replay_header.redrives,
                    message.key(),
                    message.value(),
                )
            )
        else:
            record_numbers[message.partition(), message.offset()] = Script.decode(message.value()).number
    return record_numbers, replays


def _read_dead_letter_topic(service):
    """Returns the dead-letter writes and the outdated ids. A rewrite that only sets is_outdated is not counted."""
    dead_letter_writes, latest = [], {}
    for message in service.read_topic(service.get_internal_topic("dlq")):
        value, (last_value, was_outdated) = message.value(), latest.get(message.key(), (None, False))
        is_outdated = value is not None and read_index(message.headers(), value).is_outdated
        if value is not None and not (value == last_value and is_outdated and not was_outdated):
            dead_letter_writes.append(Codec().decode(value))
        latest[message.key()] = value, is_outdated
    return dead_letter_writes, {key.decode() for key, (_, is_outdated) in latest.items() if is_outdated}


def collect_results(service, tier_messages, **run_fields):
    decode = Codec().decode
    record_numbers, replays = _read_source_topic(service)
    dead_letter_writes, outdated_ids = _read_dead_letter_topic(service)
    # Records that TierReader has not consumed are still in their topics.
    remaining_messages = [message for tier in get_tier_topics(service) for message in service.read_topic(tier)]
    messages = {
        (message.topic(), message.partition(), message.offset()): message
        for message in tier_messages + remaining_messages
    }
    retries = []
    for _, message in sorted(messages.items()):
        if (envelope := decode(message.value())).attempts:
            retries.append(envelope)
        elif envelope.redrives:  # a replay by the private target, before its first attempt
            replays.append(
                Replay(
                    envelope.job,
                    message.partition(),
                    envelope.source.offset,
                    envelope.redrives,
                    envelope.key,
                    envelope.value,
                )
            )
    return RunResults(
        record_numbers=record_numbers,
        calls=read_calls(service.directory),
        outputs=[Output(*map(int, message.value().split())) for message in service.read_topic(f"{service.topic}-out")],
        retries=retries,
        dead_letter_writes=dead_letter_writes,
        outdated_ids=outdated_ids,
        replays=replays,
        waiting=[
            decode(message.value()) for message in remaining_messages if message.topic() == get_tier_topics(service)[-1]
        ],
        dead=list(service.read_envelopes().values()),
        closed=list(service.read_envelopes("archive").values()),
        ledger=service.status_view.get_ledger(service.topic),
        **run_fields,
    )
