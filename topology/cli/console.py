"""`dlq console`."""

import os
from argparse import ArgumentParser, Namespace
from ipaddress import ip_network
from pathlib import Path

from topology.cli.option_types import make_option_type, parse_port, parse_text
from topology.cli.options import open_session
from topology.cli.output import format_kafka_error, print_notice
from topology.cli.parser import Subcommand
from topology.client.repair import decode_text, read_file
from topology.console.access import TOKEN_VARIABLE, AccessPolicy

READY_MESSAGE = "The console is at"


def add_console_options(parser: ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("--port", type=parse_port, default=8080, help="default: 8080; 0: any free port")
    add_argument(
        "--host",
        type=parse_text,
        default="127.0.0.1",
        help="any but loopback needs a token or a proxy (default: 127.0.0.1)",
    )
    add_argument(
        "--allow-host",
        action="append",
        type=parse_text,
        default=[],
        metavar="NAME",
        help="an additional allowed Host name",
    )
    add_argument("--read-only", action="store_true", help="refuse every action")
    token_help = f"holds the token to sign in with (default: ${TOKEN_VARIABLE}, or a new token in a printed link)"
    add_argument("--token-file", type=Path, metavar="FILE", help=token_help)
    add_argument(
        "--trusted-proxy",
        action="append",
        type=make_option_type(ip_network),
        default=[],
        metavar="ADDRESS",
        help="the address or network of an authenticating proxy",
    )
    add_argument(
        "--identity-header", type=parse_text, metavar="NAME", help="the proxy's user header, such as X-Forwarded-User"
    )


def run_console(args: Namespace) -> int:
    token_path = args.token_file
    token = decode_text(read_file(token_path), str(token_path)) if token_path else os.environ.get(TOKEN_VARIABLE)
    access = AccessPolicy(
        host=args.host,
        allowed_hosts=args.allow_host,
        read_only=args.read_only,
        token=token and token.strip(),
        trusted_proxies=args.trusted_proxy,
        identity_header=args.identity_header,
    )

    from topology.console.server import serve  # lazy: aiohttp is slow to import

    with open_session(args) as session:
        serve(session, access, args.port, format_kafka_error, lambda url: print_notice(f"{READY_MESSAGE} {url}"))
    return 0


SUBCOMMANDS = {"console": Subcommand(add_console_options, run_console)}
