"""`dlq plan` and `dlq check`."""

import logging
import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from itertools import groupby
from pathlib import Path

import msgspec

from topology.cli import EXIT_FAILURE
from topology.cli.options import add_json_option
from topology.cli.output import print_json, print_line, print_notice, print_table
from topology.cli.parser import Subcommand
from topology.client.deployment.acls import ROLES, Acl
from topology.client.deployment.check import CheckReport, check_cluster
from topology.client.deployment.plan import DeploymentPlan, make_plan
from topology.config.app_config import Config
from topology.config.loader import import_reference, load_config
from topology.errors import UserError
from topology.kafka.clients import ClientFactory
from topology.kafka.connection import connect_to_cluster
from topology.utils.text import format_count


def _add_topology_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--topology",
        metavar="MODULE:NAME",
        help="a Faust app's Topology, whose decorators count too, in place of --config",
    )


def _load_app_config(args: Namespace, *, is_worker: bool) -> Config:
    logging.getLogger("topology.kafka").addHandler(logging.NullHandler())  # this command reports their errors
    if args.topology is None:
        config = load_config(args.config, worker=is_worker)
        if not config.topics:
            raise UserError(
                f"{args.config} has no topic. Add a [topics.NAME] table, or name a Topology with --topology."
            )
        return config
    from topology.app import Topology

    with redirect_stdout(sys.stderr):
        topology = import_reference(args.topology, Path.cwd(), "--topology")
    if not isinstance(topology, Topology):
        raise UserError(f"--topology is {args.topology!r}, which is not a Topology. Name what Topology(app) returned.")
    return topology.configuration(worker=is_worker)


def add_describe_options(parser: ArgumentParser) -> None:
    parser.add_argument("--format", type=str.lower, choices=("text", "mermaid"), default="text", help="default: text")
    parser.add_argument("--offline", action="store_true", help="do not ask Kafka for the sources' partition counts")
    _add_topology_option(parser)


def run_describe(args: Namespace) -> int:
    from topology.agents.description import describe_topology  # lazy: imports Faust

    config, partition_counts = _load_app_config(args, is_worker=False), {}
    if args.format == "text" and not args.offline:  # the diagram shows no partition counts
        try:
            sources = connect_to_cluster(ClientFactory(config)).describe_topics(config.topics, include_settings=False)
        except UserError as error:
            raise UserError(f"{error} With --offline, the topology is described without Kafka.") from None
        partition_counts = {name: source.partition_count for name, source in sources.items()}
    description = describe_topology(config, partition_counts)
    print(description.to_mermaid() if args.format == "mermaid" else description)
    return 0


def add_plan_options(parser: ArgumentParser) -> None:
    parser.add_argument("--role", type=str.lower, choices=ROLES, help="only this role's ACLs (default: all three)")
    parser.add_argument(
        "--offline", action="store_true", help="do not ask Kafka for the sources' partitions and limits"
    )
    _add_topology_option(parser)
    add_json_option(parser)


def run_plan(args: Namespace) -> int:
    config = _load_app_config(args, is_worker=False)
    try:
        cluster = None if args.offline else connect_to_cluster(ClientFactory(config))
    except UserError as error:
        raise UserError(f"{error} With --offline, the plan is made without Kafka.") from None
    plan = make_plan(config, cluster, [args.role] if args.role else ROLES)
    if args.json:
        print_json(plan)
    else:
        _print_plan(plan)
    for message in plan.notes:
        print_notice(message, "yellow")
    return 0


def _print_plan(plan: DeploymentPlan) -> None:
    for topic in plan.topics:  # not print_table, which truncates the last column to the terminal width
        partitions = format_count(topic.partitions, "partition") if topic.partitions else "the source's partitions"
        print_line(topic.name, "bold")
        print_line(f"  {partitions}, replication {topic.replication or 'as the source'}")
        print_line("  " + " ".join(f"{name}={value}" for name, value in topic.settings.items()))
    for role, acls in plan.acls.items():
        print_line()
        print_line(f"ACLs of the {role} (a name that ends in * is a prefix)", "bold")
        rows = [*_format_acl_rows(acls, ""), *_format_acl_rows(plan.optional_acls[role], "optional: ")]
        print_table(["Type", "Name", "Operations", "Why"], rows)


def _format_acl_rows(acls: list[Acl], reason_prefix: str) -> list[list[str]]:
    return [
        [resource_type, name, ", ".join(acl.operation for acl in resource_acls), reason_prefix + why]
        for (resource_type, name, why), resource_acls in groupby(
            acls, lambda acl: (acl.resource_type, acl.resource, acl.why)
        )
    ]


def add_check_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--role", type=str.lower, choices=ROLES, default="worker", help="the role to check (default: worker)"
    )
    _add_topology_option(parser)
    add_json_option(parser)


def run_check(args: Namespace) -> int:
    report, config = CheckReport(args.role), None
    with report.collect_problems("configuration"):
        config = _load_app_config(args, is_worker=args.role == "worker")
    if config:
        if args.role == "worker":
            _check_handlers(config, report)
        check_cluster(config, report)
    if args.json:
        print_json({"ok": not report.problems, **msgspec.structs.asdict(report)})
    else:
        _print_report(report)
    return EXIT_FAILURE if report.problems else 0


def _check_handlers(config: Config, report: CheckReport) -> None:
    from topology.handlers.binding import create_binding  # lazy: imports Faust
    from topology.telemetry.tracing import create_tracing_middleware

    with report.collect_problems("handlers"):
        create_tracing_middleware(config)
    for topic in config.topics:
        with report.collect_problems("handlers"), redirect_stdout(sys.stderr):  # a module may print as it is imported
            create_binding(config, topic)


def _print_report(report: CheckReport) -> None:
    for area in report.checked:
        problems = [finding for finding in report.problems if finding.area == area]
        print_line(
            f"{area}: {format_count(len(problems), 'problem') if problems else 'ok'}",
            "bold red" if problems else "green",
        )
        for finding in problems:
            print_line(f"  {finding.message}")
        for finding in report.notes:
            if finding.area == area:
                print_line(f"  Note: {finding.message}", "yellow")
    if report.problems and report.checked[-1] != "topics":
        print_line("The remaining checks run once these problems are fixed.")


SUBCOMMANDS = {
    "describe": Subcommand(add_describe_options, run_describe),
    "plan": Subcommand(add_plan_options, run_plan),
    "check": Subcommand(add_check_options, run_check),
}
