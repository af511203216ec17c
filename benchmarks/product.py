"""Runs faust-dlq through its public interface: `dlq.toml`, the worker and the CLI."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import samples
from benchmarks.context import ROOT, BenchmarkContext
from benchmarks.orders import SESSION_TIMEOUT_MS
from benchmarks.process import ContenderProcess
from devtools.processes import ChildProcess, find_free_ports


class Service:
    """An app that runs one of `benchmarks.handlers` on `topics`. `settings` apply to each topic.

    The product is imported from `source_directory`. `extra_toml` is added to the top level of dlq.toml.
    """

    def __init__(
        self,
        context: BenchmarkContext,
        topics: Sequence[str],
        handler: str = "handle",
        extra_toml: str = "",
        source_directory: Path = ROOT,
        **settings: object,
    ) -> None:
        self._context, self._source_directory = context, source_directory
        self.topic = topics[0]
        self.app = f"{self.topic}-app"
        self._directory = context.directory / self.app
        self._config_path = self._directory / "dlq.toml"
        self.datadir = self._directory / "data"
        self.samples_path = self._directory / "samples.jsonl"
        settings |= {"handler": f"benchmarks.handlers:{handler}", "fatal": ["benchmarks.orders.InvalidOrderError"]}
        settings["timeout"] = f"{SESSION_TIMEOUT_MS}ms"  # the watchdog exits a worker suspended much longer than this
        lines = [f'app = "{self.app}"', extra_toml, "[kafka]", f'"bootstrap.servers" = "{context.bootstrap}"']
        lines.append(f'"session.timeout.ms" = {SESSION_TIMEOUT_MS}')
        for topic in topics:
            lines += [f"[topics.{topic}]", *(f"{name} = {json.dumps(value)}" for name, value in settings.items())]
        self._directory.mkdir()
        self._config_path.write_text("\n".join(lines) + "\n")

    def get_internal_topic(self, suffix: str) -> str:
        return f"{self.topic}.{self.app}.{suffix}"

    def start(self) -> ContenderProcess:
        command = self._build_command("worker", "--datadir", str(self.datadir), "--web-port", str(*find_free_ports(1)))
        child = ChildProcess(
            command,
            self._directory / "worker.log",
            cwd=self._source_directory,
            env={samples.PATH_VARIABLE: str(self.samples_path)},
        )
        return ContenderProcess(self._context, child, f"{self.app}.dlq", self.get_internal_topic("dlq"))

    def run_json_command(self, *arguments: str) -> Any:
        """Run a command with `--json`, and return what it prints."""
        return json.loads(self.run_command(*arguments, "--json"))

    def run_command(self, *arguments: str) -> str:
        environment = os.environ | {"XDG_CACHE_HOME": str(self._directory / "cache")}
        command = self._build_command(*arguments)
        result = subprocess.run(
            command, cwd=self._source_directory, env=environment, capture_output=True, text=True, timeout=300
        )
        if result.returncode:
            raise RuntimeError(
                f"dlq {' '.join(arguments)} exited with {result.returncode}: {result.stdout}{result.stderr}"
            )
        return result.stdout

    def wait_for_status(self, worker: ContenderProcess, **expected: int) -> None:
        def has_expected_status() -> bool:
            return expected.items() <= self.run_json_command("status")["topics"][self.topic].items()

        worker.wait_until(has_expected_status, f"dlq status to show {expected}", interval_seconds=0.5)

    def _build_command(self, *arguments: str) -> list[str]:
        return [sys.executable, "-m", "topology", *arguments, "--config", str(self._config_path)]
