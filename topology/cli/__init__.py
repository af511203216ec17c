"""The `dlq` command: argument parsing, prompts and output. The logic is in `topology.client`.

To add a command, register its module and summary in `COMMANDS`, and add it to that module's table:

    SUBCOMMANDS = {"status": Subcommand(add_status_options, run_status)}

Every command already has --config. `run` returns the exit code, and raises UserError for a user error.

Only the selected command's module is imported, so `dlq --help` imports none. `options` has the shared options and
`open_session`, and `option_types` their parsers. Print through `output`, which escapes terminal control characters.
"""

import os
import sys
from argparse import SUPPRESS, ArgumentParser, RawDescriptionHelpFormatter
from importlib import import_module
from io import TextIOWrapper
from pathlib import Path
from typing import Any, NoReturn

from topology.cli.parser import StrictParser, Subcommand
from topology.utils.text import correct_spelling

# Command name -> (module in this package, summary for --help).
COMMANDS = {
    "worker": ("worker", "run the handlers of dlq.toml"),
    "demo": ("demo", "watch an orders service fail and recover, with no broker needed"),
    "console": ("console", "serve the web console"),
    "plan": ("deploy", "print the topics and the ACLs that the app needs"),
    "describe": ("deploy", "print the app's agents, and the topics that each reads and writes"),
    "check": ("deploy", "test the settings, handlers, connection, ACLs and topics"),
    "status": ("status", "show each topic's ledger, tiers, lag and alerts"),
    "groups": ("status", "show the dead letters by cause"),
    "list": ("entries", "list dead letters, or the archive"),
    "show": ("entries", "show one record: payload, attempts and trace"),
    "export": ("entries", "write dead letters to an Avro or JSON Lines file"),
    "import": ("import_command", "import another system's dead letters, or an export file"),
    "try": ("trial", "run the local handler on a dead letter, and publish nothing"),
    "classify": ("triage", "classify a cause as bug, data or permanent, with a note"),
    "redrive": ("redrive", "replay dead letters, in source order"),
    "jobs": ("jobs", "show re-drives and their progress"),
    "pause": ("control", "pause a topic or a re-drive"),
    "resume": ("control", "resume a topic or a re-drive"),
    "cancel": ("control", "cancel a re-drive"),
    "throttle": ("control", "change the rate of a re-drive"),
    "repair": ("repair", "change dead letters, keeping the originals in the archive"),
    "skip": ("triage", "close dead letters that should never be handled"),
    "archive": ("triage", "move dead letters to the archive"),
    "restore": ("triage", "reopen skipped or archived dead letters"),
    "erase": ("triage", "remove payloads permanently, leaving a receipt"),
    "audit": ("jobs", "show who did what, when and why"),
    "handback": ("control", "drain a topic and give its offsets to another group"),
}

EXIT_FAILURE, EXIT_NO_REPLY, EXIT_INTERRUPTED, EXIT_BROKEN_PIPE = 1, 3, 130, 141


class _CommandParser(StrictParser):
    """A subparser that imports its module and adds its options only when its command is selected."""

    def parse_known_args(self, *args: Any, **kwargs: Any) -> Any:
        name = self.get_default("name")
        module_name, _ = COMMANDS[name]
        subcommand: Subcommand = import_module(f"{__name__}.{module_name}").SUBCOMMANDS[name]
        subcommand.add_options(self)
        self.set_defaults(run=subcommand.run)
        parsed, unknown_arguments = super().parse_known_args(*args, **kwargs)
        if unknown_arguments:
            long_options = [option for option in self._option_string_actions if option.startswith("--")]
            correction = correct_spelling(unknown_arguments[0].partition("=")[0], long_options)
            self.error(
                f"{unknown_arguments[0]!r} is not an argument of this command."
                + (f" Did you mean {correction}?" if correction else "")
            )
        return parsed, unknown_arguments

    def error(self, message: str) -> NoReturn:
        """Exit with `message` only: argparse's multi-line usage text would obscure it."""
        self.exit(2, f"{self.prog}: {message}\n`{self.prog} --help` shows the options.\n")


def _build_parser() -> ArgumentParser:
    parser_options: dict[str, Any] = {"seen_destinations": set()}
    config_option: dict[str, Any] = {"type": Path, "metavar": "FILE", "help": "the app's settings (default: dlq.toml)"}
    parser = StrictParser(
        "dlq",
        description="Retries, dead letters and re-drive for Kafka.",
        epilog="`dlq COMMAND --help` shows a command's options.",
        formatter_class=RawDescriptionHelpFormatter,
        **parser_options,
    )
    parser.add_argument("--config", default=Path("dlq.toml"), **config_option)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", parser_class=_CommandParser)
    for name, (_, summary) in COMMANDS.items():
        subparser = subparsers.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", **parser_options
        )
        subparser.add_argument("--config", default=SUPPRESS, **config_option)
        subparser.set_defaults(name=name)
    return parser


def _run_command(arguments: list[str] | None) -> int:
    parser = _build_parser()
    args = parser.parse_args(arguments)
    if "run" not in args:
        parser.print_help(sys.stderr)
        return 2

    from confluent_kafka import KafkaException

    from topology.cli.output import format_kafka_error, print_error
    from topology.errors import UserError

    try:
        exit_code: int = args.run(args)
    except UserError as error:
        print_error(str(error))
        return EXIT_FAILURE
    except KafkaException as error:
        print_error(format_kafka_error(error))
        return EXIT_FAILURE
    sys.stdout.flush()
    return exit_code


def main(arguments: list[str] | None = None) -> NoReturn:
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(_run_command(arguments))
    except KeyboardInterrupt:
        sys.exit(EXIT_INTERRUPTED)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # else the flush at interpreter exit fails
        sys.exit(EXIT_BROKEN_PIPE)
