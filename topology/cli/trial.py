"""`dlq try`."""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from dataclasses import replace

from msgspec import structs

from topology.cli import EXIT_FAILURE
from topology.cli.entries import find_record, print_payload
from topology.cli.option_types import parse_text
from topology.cli.options import add_json_option, open_session
from topology.cli.output import print_block, print_json, print_line
from topology.cli.parser import Subcommand
from topology.client.display import unescape_json
from topology.client.json_format import payload_to_json
from topology.client.lookup import load_full_envelope
from topology.errors import UserError
from topology.formats.envelope import Header
from topology.handlers.dry_run import run_handler_once
from topology.utils.text import format_count


def add_try_options(parser: ArgumentParser) -> None:
    parser.add_argument("record_id", type=parse_text, metavar="ID", help="a record's id")
    parser.add_argument("--handler", metavar="MODULE:NAME", help="default: the topic's handler in the settings")
    add_json_option(parser)
    parser.epilog = "What the handler does besides record.send, such as calling an API, really happens."


def run_try(args: Namespace) -> int:
    with open_session(args) as session:
        lookup = find_record(session, args.record_id)
        envelope = load_full_envelope(session, lookup.entry.decrypted)
    if envelope.closed and envelope.closed.action == "erase":
        raise UserError(f"{envelope.id} was erased, so there is nothing to try.")
    settings = session.config.get_topic_settings(lookup.topic)
    if not (handler := args.handler or settings.handler):
        raise UserError(f"{args.config} names no handler for {lookup.topic}. Give one with --handler module:name.")
    config = replace(session.config, topics={**session.config.topics, lookup.topic: replace(settings, handler=handler)})
    with redirect_stdout(sys.stderr):  # keep the handler's output out of the command's result
        result = run_handler_once(config, lookup.topic, envelope)

    # Redact the handler's error and output records, like any stored envelope.
    error = result.error and session.display.redact_envelope(structs.replace(envelope, error=result.error)).error
    sends = []
    for send in result.sends:
        source, headers = structs.replace(envelope.source, topic=send.topic), [Header(*pair) for pair in send.headers]
        output_envelope = structs.replace(envelope, source=source, key=send.key, value=send.value, headers=headers)
        sends.append(session.display.redact_envelope(output_envelope))
    if args.json:
        outputs = [{"topic": sent_envelope.source.topic, **payload_to_json(sent_envelope)} for sent_envelope in sends]
        print_json({"id": envelope.id, "passed": not error, "fatal": result.is_fatal, "error": error, "sends": outputs})
    elif error:
        cause_text = (
            "the same cause as before" if error.fingerprint == envelope.error.fingerprint else "a different cause"
        )
        print_line(f"{envelope.id} fails{' fatally' * result.is_fatal}, of {cause_text} ({error.fingerprint}).", "red")
        print_block(unescape_json(error.trace))
    else:
        print_line(
            f"{envelope.id} passes, and would send {format_count(len(sends), 'record')}. Nothing was published.",
            "green",
        )
        for sent_envelope in sends:
            print_line(f"To {sent_envelope.source.topic}", "bold")
            print_payload(sent_envelope)
    return EXIT_FAILURE if error else 0


SUBCOMMANDS = {"try": Subcommand(add_try_options, run_try)}
