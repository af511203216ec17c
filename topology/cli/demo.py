"""`dlq demo`: the example service on the embedded broker, run by the real worker and the real commands."""

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import Any

import msgspec

from topology.cli.console import READY_MESSAGE
from topology.cli.option_types import parse_port
from topology.cli.output import print_block, print_line
from topology.cli.parser import Subcommand
from topology.client.jobs import get_job
from topology.client.listing import Query, iterate_entries
from topology.client.session import Session
from topology.client.status import TopicStatus, get_status
from topology.config.loader import import_reference, load_config
from topology.console.access import TOKEN_VARIABLE
from topology.errors import UserError
from topology.formats.schemas import find_data_directory
from topology.kafka.mock_cluster import start_mock_cluster

_SOURCE_TOPIC, _OUTPUT_TOPIC = "orders", "invoices"
_TIMEOUT_SECONDS = 60.0


def add_demo_options(parser: ArgumentParser) -> None:
    parser.add_argument("--keep", action="store_true", help="stay up with live traffic, to try the other commands")
    parser.add_argument(
        "--port", type=parse_port, default=0, help="with --keep, the console's port (default: a free one)"
    )


def run_demo(args: Namespace) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # either signal stops the children and cleans up
    with ExitStack() as stack:
        demo = _Demo(stack)
        _run_scenario(demo)
        if args.keep:
            with suppress(KeyboardInterrupt):
                _run_live_traffic(demo, args.port)
    return 0


def _find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def _stop_process(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(15)
    except subprocess.TimeoutExpired:
        process.kill()


class _Demo:
    """A copy of the example in a temporary directory, and the child processes that run in it."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self.directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="dlq-demo-")))
        self.config = self.directory / "dlq.toml"
        for file in (find_data_directory("examples") / "orders").glob("*.*"):
            shutil.copyfile(file, self.directory / file.name)
        self.edit_config("localhost:9092", stack.enter_context(start_mock_cluster()))
        os.environ["XDG_CACHE_HOME"] = str(self.directory / "cache")
        self.session = stack.enter_context(Session(load_config(self.config)))
        self.traffic: Any = import_reference("traffic:", self.directory, "The example's traffic")
        self._producer = self.session.clients.create_producer()
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    def edit_config(self, old: str, new: str) -> None:
        self.config.write_text(self.config.read_text().replace(old, new))

    def start_process(self, name: str, *arguments: str, stderr: int = subprocess.STDOUT) -> subprocess.Popen[bytes]:
        with (self.directory / f"{name}.log").open("ab") as log:
            command = [sys.executable, "-m", "topology", name, *arguments]
            child = subprocess.Popen(command, cwd=self.directory, stdin=subprocess.DEVNULL, stdout=log, stderr=stderr)
        self._children[name] = child
        self._stack.callback(_stop_process, child)
        return child

    def start_console(self, console_port: int) -> str:
        """Returns the console's line with its sign-in link. Only its other lines are written to its log."""
        os.environ.pop(TOKEN_VARIABLE, None)  # with a configured token, the console prints no sign-in link
        lines = iter(self.start_process("console", "--port", str(console_port), stderr=subprocess.PIPE).stderr or ())
        log = self._stack.enter_context((self.directory / "console.log").open("ab", buffering=0))
        for line in lines:
            if line.startswith(READY_MESSAGE.encode()):
                threading.Thread(target=log.writelines, args=[lines], daemon=True).start()
                return line.decode().strip()
            log.write(line)
        raise self._build_error("console", "the console exited")

    def start_worker(self) -> None:
        if old_worker := self._children.get("worker"):
            _stop_process(old_worker)
        self.start_process("worker", "--datadir", str(self.directory / "data"), "--web-port", str(_find_free_port()))

    def produce(self, orders: list[tuple[str, bytes]]) -> None:
        for key, value in orders:
            self._producer.produce(_SOURCE_TOPIC, value, key)
        self._producer.flush(_TIMEOUT_SECONDS)

    def run_dlq(self, *arguments: str) -> None:
        print_line()
        print_line(f"$ dlq {shlex.join(arguments)}", "bold cyan")
        sys.stdout.flush()
        command = [sys.executable, "-m", "topology", *arguments]
        if subprocess.run(command, cwd=self.directory, stdin=subprocess.DEVNULL, check=False).returncode:
            raise self._build_error("worker", f"`dlq {arguments[0]}` failed")

    def check_processes(self) -> None:
        for name, child in self._children.items():
            if child.poll() is not None:
                raise self._build_error(name, f"the {name} exited")

    def wait_until(self, condition: Callable[[TopicStatus], object], description: str) -> TopicStatus:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while True:
            self.session.refresh()
            if condition(current := get_status(self.session).topics[_SOURCE_TOPIC]):
                return current
            self.check_processes()
            if time.monotonic() > deadline:
                raise self._build_error("worker", f"it waited {_TIMEOUT_SECONDS:.0f} s for {description}")
            time.sleep(0.1)

    def _build_error(self, name: str, reason: str) -> UserError:
        log_tail = (self.directory / f"{name}.log").read_text(errors="replace")[-3000:]
        return UserError(f"The demo stopped, because {reason}. The {name}'s log ends:\n{log_tail}")

    def count_invoices(self) -> int:
        cluster = self.session.cluster
        end_offsets = cluster.get_end_offsets(
            (_OUTPUT_TOPIC, partition)
            for partition in range(cluster.describe_topics([_OUTPUT_TOPIC])[_OUTPUT_TOPIC].partition_count)
        )
        return sum(map(len, self.session.reader.read_batches({}, end_offsets)))


def _print_step(title: str) -> None:
    print_line()
    print_line(title, "bold")


def _run_scenario(demo: _Demo) -> None:
    orders = demo.traffic.story()
    _print_step("1. An orders service starts on the embedded broker. A failed order is retried three times.")
    print_block(demo.config.read_text().partition("[topics.orders]\n")[2])
    demo.produce(orders)
    demo.start_worker()

    _print_step(
        f"2. {len(orders)} orders arrive. One meets a flaky payment gateway, and one has its amount as '12,50'."
    )
    current = demo.wait_until(
        lambda current: current.dead and current.passed + current.recovered + current.dead == len(orders),
        "the orders",
    )
    print_line(
        f"{current.passed} passed, {current.recovered} recovered in a retry tier, and {current.dead} died. "
        "None blocked another."
    )
    demo.run_dlq("status")

    _print_step("3. The dead letter's envelope has the untouched order, each attempt and the trace.")
    demo.session.refresh(_SOURCE_TOPIC)
    record_id = next(iterate_entries(demo.session, Query(_SOURCE_TOPIC))).stored.id
    demo.run_dlq("show", record_id)

    _print_step("4. The bug is fixed: prices.py now reads a decimal comma. The fix is tried, then released as 1.0.1.")
    shutil.copyfile(demo.directory / "prices_fixed.py", demo.directory / "prices.py")
    demo.edit_config('release = "1.0.0"', 'release = "1.0.1"')
    demo.start_worker()
    demo.run_dlq("try", record_id)
    demo.wait_until(lambda current: current.releases == ["1.0.1"] and not current.stale, "the new release")

    _print_step("5. A control message re-drives the dead letter.")
    demo.run_dlq("redrive", _SOURCE_TOPIC, "--all", "--id", "fix-comma", "--yes", "--wait")
    current = demo.wait_until(
        lambda current: not current.dead and not get_status(demo.session).alerts, "the depth to reach 0"
    )
    print_line(f"Any Kafka client could have sent that, to {demo.session.config.control_topic_name}:")
    print_block(json.dumps(msgspec.to_builtins(get_job(demo.session, "fix-comma").request)))

    _print_step("6. The counts add up.")
    demo.run_dlq("status")
    invoice_count = demo.count_invoices()
    if not (current.adds_up and current.passed + current.recovered == invoice_count == len(orders)):
        raise UserError(f"The counts do not add up: {len(orders)} orders, {invoice_count} invoices, {current}.")
    print_line()
    print_line(
        f"{len(orders)} orders = {current.passed} passed + {current.recovered} recovered = {invoice_count} invoices.",
        "bold green",
    )


def _run_live_traffic(demo: _Demo, console_port: int) -> None:
    _print_step("The demo stays up with live traffic, some of it bad. In another terminal, try:")
    executable = "dlq" if shutil.which("dlq") else shlex.join([sys.executable, "-m", "topology"])
    for command in ("status", "groups", "list orders", "redrive orders --all"):
        print_line(f"  {executable} --config {shlex.quote(str(demo.config))} {command}")
    print_line(demo.start_console(console_port))
    print_line("Press Ctrl-C to stop.")
    sys.stdout.flush()
    for order_number in count(len(demo.traffic.story()) + 1):
        demo.check_processes()
        demo.produce([demo.traffic.live(order_number)])
        time.sleep(0.5)


SUBCOMMANDS = {"demo": Subcommand(add_demo_options, run_demo)}
