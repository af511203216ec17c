"""`dlq worker`."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from topology.cli.option_types import parse_integer
from topology.cli.parser import Subcommand


def _parse_web_port(argument: str) -> int:
    return parse_integer(argument, 1, 65535)  # Faust's web server does not support port 0


def add_worker_options(parser: ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument(
        "--datadir", type=Path, metavar="DIRECTORY", help="for the RocksDB state stores, which are only a cache"
    )
    add_argument(
        "--web-port",
        type=_parse_web_port,
        default=6066,
        metavar="PORT",
        help="for /metrics, /healthz and /readyz (default: 6066)",
    )
    add_argument(
        "--web-host", default="127.0.0.1", metavar="HOST", help="the address to serve them on (default: 127.0.0.1)"
    )
    levels = ["debug", "info", "warning", "error"]
    add_argument("-l", "--log-level", type=str.lower, choices=levels, default="info", help="default: info")


def run_worker(args: Namespace) -> int:
    # Faust parses these as it is imported, and Kubernetes sets FAUST_WEB_PORT=tcp://... for a service `faust-web`.
    faust_variables = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith(("FAUST_", "F_"))}
    from topology import worker  # lazy: Faust is slow to import

    os.environ.update(faust_variables)
    return worker.run_worker(args.config, args.datadir, args.web_port, args.web_host, args.log_level)


SUBCOMMANDS = {"worker": Subcommand(add_worker_options, run_worker)}
