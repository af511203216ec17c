"""Writes a source's dead-letter topic and archive as a task would, and lists them through a client session."""

from topology.client.listing import Query, iterate_entries
from topology.client.session import Session
from topology.config.loader import load_config
from topology.formats.envelope import Envelope, Error, Source, make_id
from topology.formats.index import INDEX_HEADER, build_index, encode_index
from topology.kafka.topics import ensure_topics
from topology.policy.selection import Selection


class DeadLetterTopics:
    def __init__(self, service, app_settings):
        self.service, self.topic = service, service.topic
        service.create_topic(partitions=2)
        service.write_config(top_level_settings=app_settings)
        self.session = Session(load_config(service.directory / "dlq.toml"))
        ensure_topics(self.session.cluster, [self.topic])

    def get_id(self, offset):
        return make_id(self.topic, offset % 2, offset, "00000000")

    def put_entry(self, offset, topic_suffix="dlq", producer=None, outdated=False, **fields):
        default_fields = {
            "key": b"key-%d" % offset,
            "value": b'{"n": %d}' % offset,
            "last_failed_at": 10_000 - offset,
            "reason": "fatal",
            "error": Error(f"shop.Error{offset % 3}", fingerprint=f"f{offset % 3}"),
        }
        source = Source(self.topic, offset % 2, offset, 0)
        envelope = Envelope(id=self.get_id(offset), app=self.service.app, source=source, **default_fields | fields)
        data = self.session.codec.encode(envelope)
        index = build_index(envelope, data)
        if outdated:
            index.outdated_sequence = 7
        self.produce_raw(offset, data, [(INDEX_HEADER, encode_index(index))], topic_suffix, producer)

    def produce_raw(self, offset, data, headers=None, topic_suffix="dlq", producer=None):
        producer = self.service.producer if producer is None else producer
        producer.produce(
            self.service.get_internal_topic(topic_suffix),
            data,
            self.get_id(offset),
            partition=offset % 2,
            headers=headers,
        )

    def list_offsets(self, search="", archived=False, **selectors):
        self.service.producer.flush()
        self.session.refresh(self.topic)
        query = Query(self.topic, Selection(**selectors), search, archived)
        return [entry.stored.source.offset for entry in iterate_entries(self.session, query, 3)]

    def read_cache_files(self):
        return b"".join(path.read_bytes() for path in (self.service.directory / "cache").rglob("*.*"))


def open_dlq_topics(service, monkeypatch, request):
    monkeypatch.setenv("XDG_CACHE_HOME", str(service.directory / "cache"))
    dlq_topics = DeadLetterTopics(service, getattr(request, "param", None))
    with dlq_topics.session:
        yield dlq_topics
