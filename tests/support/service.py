"""An app under test, as its users see it: a dlq.toml, worker processes, topics and the CLI."""

import json
import os
import subprocess
import sys
import textwrap
import uuid
from contextlib import suppress
from pathlib import Path

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from devtools.processes import find_free_ports
from tests.support.waiting import wait_until
from topology.formats.codec import Codec
from topology.formats.status_view import StatusView

ROOT = Path(__file__).parents[2]
SCRIPTED_HANDLER = "tests.support.scripted:handle"


def find_free_port():
    return find_free_ports(1)[0]


def format_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {format_toml(item)}" for key, item in value.items()) + "}"
    return "[" + ", ".join(map(format_toml, value)) + "]" if isinstance(value, list) else json.dumps(value)


class Worker:
    def __init__(self, service, name, command, env, module):
        self.datadir = service.directory / f"{name}-data"
        self.log_path = service.directory / f"{name}.log"
        self.port = find_free_port()
        if command:  # a Faust app of the test's own
            arguments = [*command, "--datadir", self.datadir, "worker", "-l", "info"]
        else:
            arguments = [module, "worker", "--datadir", self.datadir]
        with self.log_path.open("ab") as log:
            self.process = service.spawn(*arguments, "--web-port", self.port, env=env, stdout=log, stderr=log)

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    @property
    def is_alive(self):
        return self.process.poll() is None

    def stop(self, timeout=30):
        self.process.terminate()
        return self.process.wait(timeout)

    def kill(self):
        self.process.kill()
        self.process.wait()


class Service:
    def __init__(self, kafka, directory):
        """`kafka` holds the librdkafka properties of the test's own clients, and by default of the workers."""
        self.kafka, self.directory = kafka, directory
        self.app = f"app{uuid.uuid4().hex[:8]}"
        self.topic = f"orders-{self.app}"
        self.control_topic, self.status_topic = f"{self.app}.dlq.control", f"{self.app}.dlq.status"
        self.admin = AdminClient({**kafka, "log_level": 0})
        self.producer = Producer(
            {**kafka, "log_level": 0, "enable.idempotence": True, "message.max.bytes": 50 << 20, "batch.size": 200_000}
        )
        self.env = {"SERVICE_DIRECTORY": str(directory), "PYTHONPATH": str(ROOT)}
        self.workers, self._processes = [], []
        self._status_view, self._status_consumer = StatusView(), None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.wait()
        if self._status_consumer:
            self._status_consumer.close()
        with suppress(KafkaException):
            if topics := [name for name in self.admin.list_topics(timeout=5).topics if self.app in name]:
                for future in self.admin.delete_topics(topics, request_timeout=10).values():
                    future.result()

    def get_internal_topic(self, suffix):
        return f"{self.topic}.{self.app}.{suffix}"

    def create_topic(self, topic=None, partitions=1, **settings):
        """Underscores in the names of settings stand for dots."""
        topic = topic or self.topic
        config = {name.replace("_", "."): str(value) for name, value in settings.items()}
        self.admin.create_topics([NewTopic(topic, partitions, config=config)])[topic].result()
        wait_until(lambda: len(self.admin.list_topics(topic, timeout=10).topics[topic].partitions) == partitions, topic)
        return topic

    def write_config(self, *, top_level_settings=None, code=None, **settings):
        """Writes dlq.toml for `self.topic`. `code` becomes handlers.py, and its `handle` the handler."""
        if code:
            (self.directory / "handlers.py").write_text(textwrap.dedent(code))
        topic = {"handler": "handlers:handle" if code else SCRIPTED_HANDLER, "retry": ["100ms", "200ms"], **settings}
        document = {
            "app": self.app,
            "kafka": {**self.kafka, "session.timeout.ms": 6000},
            "topics": {self.topic: {name: value for name, value in topic.items() if value is not None}},
            **(top_level_settings or {}),
        }
        (self.directory / "dlq.toml").write_text(
            "".join(f"{key} = {format_toml(value)}\n" for key, value in document.items())
        )

    def spawn(self, *arguments, env=None, **options):
        """Starts `python -m ARGUMENTS` in the service's directory."""
        environment = {**os.environ, **self.env, "XDG_CACHE_HOME": str(self.directory / "cache"), **(env or {})}
        command = [sys.executable, "-m", *map(str, arguments)]
        self._processes.append(process := subprocess.Popen(command, cwd=self.directory, env=environment, **options))
        return process

    def start_worker(self, name=None, *, command=None, env=None, module="topology"):
        """Starts a worker. Reusing a `name` reuses its state directory. `command` is like ["faust", "-A", "shop"]."""
        self.workers.append(worker := Worker(self, name or f"worker{len(self.workers)}", command, env, module))
        return worker

    def run_cli(self, *arguments, env=None, stdin="", expect=0, timeout=120):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = self.spawn("topology", *arguments, env=env, text=True, **pipes)
        stdout_text, stderr_text = process.communicate(stdin, timeout)
        assert expect in (None, process.returncode), (
            f"exit {process.returncode}\n{stdout_text}\n{stderr_text}\n{self.get_diagnostics()}"
        )
        return subprocess.CompletedProcess(arguments, process.returncode, stdout_text, stderr_text)

    def produce(self, values, *, topic=None, partition=0, **options):
        """Each value is bytes, None or a script of the scripted handler. `partition` may map the value's index."""
        for index, value in enumerate(values):
            data = json.dumps(value).encode() if isinstance(value, dict) else value
            while len(self.producer) > 50_000:
                self.producer.poll(0.01)
            target_partition = partition(index) if callable(partition) else partition
            self.producer.produce(topic or self.topic, data, partition=target_partition, **options)
        assert self.producer.flush(60) == 0

    def mark_fixed(self):
        (self.directory / "fixed").touch()

    def read_calls(self):
        """Every call of the scripted handler, in time order."""
        lines = [line for path in self.directory.glob("calls-*.log") for line in path.read_text().split("\n")[:-1]]
        return sorted(map(json.loads, lines), key=lambda call: call["at"])

    def create_consumer(self, **properties):
        defaults = {"group.id": "unused", "enable.partition.eof": True, "enable.auto.commit": False, **properties}
        return Consumer(
            {**self.kafka, **defaults, "log_level": 0, "fetch.wait.max.ms": 20, "auto.offset.reset": "earliest"}
        )

    def read_topic(self, topic):
        """Every committed message that the topic has now."""
        unread_partitions = set(self.admin.list_topics(topic, timeout=10).topics[topic].partitions)
        consumer, messages = self.create_consumer(), []

        def is_at_end():
            while unread_partitions and (batch := consumer.consume(10_000, 0.02)):
                for message in batch:
                    if not message.error():
                        messages.append(message)
                    elif message.error().code() == KafkaError._PARTITION_EOF:
                        unread_partitions.discard(message.partition())
            return not unread_partitions

        try:
            consumer.assign([TopicPartition(topic, partition, 0) for partition in unread_partitions])
            wait_until(is_at_end, f"the end of {topic}")
        finally:
            consumer.close()
        return messages

    def read_envelopes(self, suffix="dlq", codec=None):
        """The envelopes that the dead-letter topic or the archive holds, by key."""
        latest = {message.key(): message.value() for message in self.read_topic(self.get_internal_topic(suffix))}
        return {key.decode(): (codec or Codec()).decode(value) for key, value in latest.items() if value is not None}

    @property
    def status_view(self):
        """The current contents of the status topic."""
        if not self._status_consumer:
            if self.admin.list_topics(self.status_topic, timeout=10).topics[self.status_topic].error:
                return self._status_view
            self._status_consumer = self.create_consumer()
            self._status_consumer.assign([TopicPartition(self.status_topic, 0, 0)])
        while messages := self._status_consumer.consume(10_000, 0):
            self._status_view.apply_messages(message for message in messages if not message.error())
        return self._status_view

    def get_diagnostics(self):
        logs = "\n".join(
            f"--- {worker.log_path.name}, exit code {worker.process.poll()}\n{worker.log[-3000:]}"
            for worker in self.workers[-4:]
        )
        return f"Last ledger read: {self._status_view.get_ledger(self.topic)}\n{logs}"

    def wait_until(self, condition, description="the condition", timeout=60):
        return wait_until(condition, description, timeout, self.get_diagnostics)

    def wait_for_ledger(self, timeout=60, **counts):
        def get_matching_ledger():
            ledger = self.status_view.get_ledger(self.topic)
            return all(getattr(ledger, name) == count for name, count in counts.items()) and ledger

        return self.wait_until(get_matching_ledger, f"the ledger to show {counts}", timeout)

    def send_command(self, command, **fields):
        """Writes a control message with a plain producer, and returns its id."""
        body = {"command": command, "id": uuid.uuid4().hex[:8], **fields}
        if "job" not in body:
            body.setdefault("topic", self.topic)
        self.produce([body], topic=self.control_topic)
        return body["id"]

    def wait_for_job(self, job_id, timeout=60):
        """Waits until the job has finished, and returns it."""
        return self.wait_until(
            lambda: (job := self.status_view.get_reply(job_id, -1)) and job.phase == "over" and job,
            f"job {job_id}",
            timeout,
        )

    def run_command(self, command, **fields):
        return self.wait_for_job(self.send_command(command, **fields))
