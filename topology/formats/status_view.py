"""An in-memory materialized view of the status topic, used by workers, the CLI and the console."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec

from topology.formats.status import AnyDocument, Cause, Classification, Document, Job, Ledger, Pause, TaskStatus

encode_document = msgspec.json.Encoder().encode
_decode_document = msgspec.json.Decoder(AnyDocument).decode


class KeyedMessage(Protocol):
    def key(self) -> bytes | None: ...
    def value(self) -> bytes | None: ...


@dataclass(frozen=True)
class CauseSummary:
    """The dead letters of one fingerprint, over all partitions. `--json` prints these field names."""

    topic: str
    fingerprint: str
    error_type: str
    where: str  # the application function that raised
    count: int
    first_seen: int
    last_seen: int
    releases: list[str]
    sample_id: str | None
    sample_message: str
    returned: bool  # a new record was dead-lettered with this cause after a replay had succeeded
    hours: dict[int, int]  # dead letters per hour since the epoch
    category: str | None
    note: str


def sum_ledgers(tasks: list[TaskStatus]) -> Ledger:
    return sum((task.ledger for task in tasks), Ledger())


def find_oldest_dead_at(tasks: list[TaskStatus]) -> int | None:
    return min((task.oldest_at for task in tasks if task.oldest_at is not None), default=None)


class StatusView:
    def __init__(self) -> None:
        self._documents_by_type: dict[type, dict[str, Any]] = defaultdict(dict)

    def apply_message(self, key: bytes | None, value: bytes | None) -> Document | None:
        """Apply one message of the status topic. A message that this release cannot decode is ignored."""
        document_key = (key or b"").decode(errors="replace")
        if value is None:
            self.remove(document_key)
            return None
        try:
            document: Document = _decode_document(value)
        except ValueError, RecursionError:
            return None
        if document.key() != document_key:
            return None
        self.put(document)
        return document

    def apply_messages(self, messages: Iterable[KeyedMessage]) -> list[Document]:
        """Apply the last of `messages` for each key. Most are superseded, and are not decoded."""
        latest = {message.key(): message.value() for message in messages}
        return [document for key, value in latest.items() if (document := self.apply_message(key, value))]

    def put(self, document: Document) -> None:
        self._documents_by_type[type(document)][document.key()] = document

    def remove(self, key: str) -> None:
        for documents in self._documents_by_type.values():
            documents.pop(key, None)

    def get_all[D: Document](self, document_type: type[D]) -> Collection[D]:
        return self._documents_by_type[document_type].values()

    def get[D: Document](self, document_type: type[D], *key_parts: object) -> D | None:
        """`key_parts` follow the tag in the document's key, as in `get(JobPartitionProgress, job, partition)`."""
        return self._documents_by_type[document_type].get(
            "/".join(map(str, (document_type.__struct_config__.tag, *key_parts)))
        )

    def get_topics(self) -> list[str]:
        return sorted({task.topic for task in self.get_all(TaskStatus)})

    def get_tasks(self, topic: str) -> list[TaskStatus]:
        return sorted(
            (task for task in self.get_all(TaskStatus) if task.topic == topic), key=lambda task: task.partition
        )

    def get_ledger(self, topic: str) -> Ledger:
        return sum_ledgers(self.get_tasks(topic))

    def get_oldest_dead_at(self, topic: str) -> int | None:
        return find_oldest_dead_at(self.get_tasks(topic))

    def get_active_pause(self, topic: str) -> Pause | None:
        """Return the operator's pause of `topic`, if it is in effect."""
        pause = self.get(Pause, topic)
        return pause if pause and pause.paused else None

    def get_accepted_job(self, command_id: str | None) -> Job | None:
        """Return the job with `command_id`, unless it was rejected: the id of a rejected command can be reused."""
        job = self.get(Job, command_id)
        return job if job and job.state != "rejected" else None

    def get_reply(self, command_id: str, offset: int) -> Job | None:
        """Return the reply to the command at `offset` of the control topic."""
        if rejection := self.get(Job, f"{command_id}@{offset}"):
            return rejection
        job = self.get(Job, command_id)
        return job if job and job.offset >= offset else None

    def get_cause_summaries(self, topic: str) -> list[CauseSummary]:
        """Return one summary per fingerprint, by descending count of open dead letters."""
        causes_by_fingerprint: dict[str, list[Cause]] = defaultdict(list)
        for cause in self.get_all(Cause):
            if cause.topic == topic:
                causes_by_fingerprint[cause.fingerprint].append(cause)
        return sorted(
            map(self._merge_causes, causes_by_fingerprint.values()),
            key=lambda summary: (-summary.count, summary.fingerprint),
        )

    def _merge_causes(self, causes: list[Cause]) -> CauseSummary:
        sample = max(causes, key=lambda cause: (cause.sample_id is not None, cause.last_seen))
        classification = self.get(Classification, sample.topic, sample.fingerprint)
        hours: Counter[int] = Counter()
        for cause in causes:
            hours.update(cause.hours)
        return CauseSummary(
            topic=sample.topic,
            fingerprint=sample.fingerprint,
            error_type=sample.error_type,
            where=sample.where,
            count=sum(cause.count for cause in causes),
            first_seen=min(cause.first_seen for cause in causes),
            last_seen=max(cause.last_seen for cause in causes),
            releases=sorted({release for cause in causes for release in cause.releases}),
            sample_id=sample.sample_id,
            sample_message=sample.sample_message,
            returned=0
            < max(cause.last_replay_success_at for cause in causes)
            < max(cause.last_new_dead_letter_at for cause in causes),
            hours=dict(sorted(hours.items())),
            category=classification.category if classification and classification.category != "none" else None,
            note=classification.note if classification else "",
        )
