"""`Topology`: adds the handlers, the stages' agents and the worker's runtime to a Faust app."""

import atexit
import logging
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import faust

from topology.agents.description import TopologyDescription, describe_topology
from topology.agents.faust_adapter import disable_unused_kafka_clients, run_before_services
from topology.config.app_config import Config, parse_config
from topology.config.loader import load_config, read_document
from topology.errors import UserError
from topology.handlers.binding import create_binding, iterate_wrapped
from topology.runtime.process import flush_open_files
from topology.service import WorkerService, prepare_exit
from topology.telemetry.logs import enable_json_logs
from topology.telemetry.tracing import create_tracing_middleware

log = logging.getLogger("topology.worker")

# Each use of a `handler` decorator, as its topic and its settings, which include the function.
_declarations: list[tuple[str, dict[str, Any]]] = []


def find_declarations(handler: Callable[..., Any]) -> dict[str, dict[str, Any]]:
    """The settings, by topic, that decorators gave `handler` or a function that it wraps."""
    layers = list(iterate_wrapped(handler))
    return {topic: settings for topic, settings in _declarations if settings["handler"] in layers}


class Topology:
    """Retries, dead letters and re-drive for the topics of a Faust app.

    `config` names a `dlq.toml`, whose settings for a topic override those of its decorator.
    """

    def __init__(self, app: faust.App, config: str | os.PathLike[str] | None = None) -> None:
        self.app = app
        self._config_path = None if config is None else Path(config).absolute()
        self._declared_settings: dict[str, dict[str, Any]] = {}  # by topic
        run_before_services(app, self._install_service)

    def handler[H: Callable[..., Any]](self, topic: str, **settings: Any) -> Callable[[H], H]:
        """Makes a function the handler of `topic`. It takes the per-topic settings, which are checked at start-up."""

        def register_handler(function: H) -> H:
            if topic in self._declared_settings:
                raise UserError(f"{topic} has two handlers. A topic takes one in each app.")
            self._declared_settings[topic] = {**settings, "handler": function}
            _declarations.append((topic, self._declared_settings[topic]))
            return function

        return register_handler

    def configuration(self, *, worker: bool = True) -> Config:
        """The file and the decorators together. Raises UserError."""
        base = {"app": self.app.conf.name}
        if self._config_path is None:
            config = parse_config(base, self._declared_settings)
        else:
            config = load_config(self._config_path, worker=worker, base=base, declared=self._declared_settings)
        if not config.topics:
            raise UserError("No topic is configured. Add a [topics.NAME] table, or a @handler.")
        brokers = ",".join(f"{url.host}:{url.port or 9092}" for url in self.app.conf.broker)
        config.kafka.setdefault("bootstrap.servers", brokers)
        return replace(config, faust_group=config.faust_group or self.app.conf.id)

    def describe(self, partitions: Mapping[str, int] | None = None) -> TopologyDescription:
        """The agents that a worker runs, and their topics. It does not connect to Kafka. Raises UserError.

        With `partitions`, the partition count of each source, the description totals the internal partitions.
        """
        return describe_topology(self.configuration(worker=False), {} if partitions is None else partitions)

    def _install_service(self) -> None:
        atexit.register(flush_open_files)  # before the handlers are imported, so that it runs after their callbacks
        try:
            config = self.configuration()
            if config.log_format == "json":
                enable_json_logs(config)
            self._log_overrides(config)
            middleware = create_tracing_middleware(config)
            bindings = [create_binding(config, topic, middleware) for topic in config.topics]
            disable_unused_kafka_clients(self.app)
            WorkerService(self.app, config, bindings).install()
        except UserError as error:
            prepare_exit(error)
            sys.exit(1)
        for binding in bindings:
            if binding.handler is None:
                log.warning("%s has no handler: its dead letters are managed, and its records not read.", binding.topic)

    def _log_overrides(self, config: Config) -> None:
        document = read_document(self._config_path) if self._config_path else {}
        if config.faust_group != config.app and "faust_group" not in document:
            message = 'The `dlq` command cannot see this app\'s group. Add faust_group = "%s" to its dlq.toml.'
            log.warning(message, config.faust_group)
        file_settings = document.get("topics", {})
        for topic, declared in self._declared_settings.items():
            if overridden := sorted(declared.keys() & file_settings.get(topic, {}).keys()):
                message = "%s sets %s of %s, in place of what its decorator says."
                log.warning(message, self._config_path, ", ".join(overridden), topic)
