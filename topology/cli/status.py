"""`dlq status` and `dlq groups`."""

from argparse import ArgumentParser, Namespace

from topology.cli import EXIT_FAILURE
from topology.cli.options import add_optional_topic_argument, open_session
from topology.cli.output import print_fields, print_json, print_line, print_notice
from topology.cli.parser import Subcommand
from topology.client.display import unescape_json
from topology.client.status import Status, TopicStatus, get_causes, get_status
from topology.client.timestamps import format_time, format_time_span
from topology.formats.status_view import CauseSummary
from topology.utils.text import format_count

_PAUSE_DESCRIPTIONS = {
    "breaker": "by the breaker, which probes and resumes by itself",
    "max_dead": "until it is under max_dead",
}


def add_status_options(parser: ArgumentParser) -> None:
    add_optional_topic_argument(parser)
    parser.add_argument("--check", action="store_true", help="exit 1 if an alert fires or a partition has no worker")


def run_status(args: Namespace) -> int:
    with open_session(args) as session:
        app_status = get_status(session, args.topic)
    if args.json:
        print_json(app_status)
    elif not app_status.topics:
        print_line(f"{app_status.app} has no topic in {args.config}, and no worker has run one.")
    else:
        for index, (name, topic) in enumerate(app_status.topics.items()):
            if index:
                print_line()
            _print_topic(app_status, name, topic)
    return EXIT_FAILURE if args.check and not app_status.is_healthy else 0


def _print_topic(app_status: Status, name: str, topic: TopicStatus) -> None:
    details = [format_count(topic.partitions, "partition"), format_count(len(topic.workers), "worker")]
    details += [f"release {release}" for release in topic.releases] + ["managed only"] * topic.managed
    print_line(f"{name} ({', '.join(details)})", "bold")
    if topic.stale:
        since = f" The last change was at {format_time(topic.updated_at)}." if topic.updated_at else ""
        print_line(f"  STALE      {topic.stale}{since}", "yellow")
    ledger_text = (
        f"{topic.failed:,} {'=' if topic.adds_up else 'DOES NOT EQUAL'} {topic.recovered:,} recovered + "
        f"{topic.waiting:,} waiting + {topic.dead:,} dead + {topic.closed:,} closed"
    )
    tiers = [f"{tier.delay}: {tier.waiting:,}" for tier in topic.tiers if tier.waiting or tier.delay != "0s"]
    print_fields(
        [
            ("passed", topic.passed),
            ("failed", ledger_text),
            ("tiers", "   ".join(tiers)),
            ("held", (topic.held and f"{topic.held:,} behind their keys") or None),
            ("in flight", (topic.replaying and format_count(topic.replaying, "replay")) or None),
            ("superseded", topic.superseded or None),
            ("oldest", topic.oldest_at and f"dead for {format_time_span(app_status.at - topic.oldest_at)}"),
            ("lag", topic.lag),
        ]
    )
    for line in _format_warnings(name, topic):
        print_line(f"  {line}", "yellow")
    for job in app_status.jobs:
        if job.topic == name:
            print_fields(
                [("job", f"{job.id} is {job.state}: {job.sent:,} of {job.total:,} sent, {job.failed:,} failed")]
            )
    for alert in app_status.alerts:
        if alert.topic == name:
            print_line(f"  ALERT      {alert.name}: {alert.message} (since {format_time(alert.since)})", "red")


def _format_warnings(name: str, topic: TopicStatus) -> list[str]:
    lines = []
    if pause := topic.pause:
        scope = "the source only, " * pause.source_only
        why = f" ({pause.why})" if pause.why else ""
        lines.append(f"PAUSED     {scope}by {pause.by} at {format_time(pause.at)}{why}. `dlq resume {name}` ends it.")
    for cause, partitions in topic.paused.items():
        if cause in _PAUSE_DESCRIPTIONS:
            lines.append(f"PAUSED     partition {', '.join(map(str, partitions))}, {_PAUSE_DESCRIPTIONS[cause]}")
    for tier in topic.tiers:
        if tier.removable:
            lines.append(f"retired    {tier.topic} is drained, and can be deleted")
        elif tier.retired:
            lines.append(
                f"retired    {tier.topic} still holds {format_count(tier.waiting, 'record')}: keep it until they ran"
            )
    return lines + [f"notice     {notice.message} ({format_time(notice.at)})" for notice in topic.notices.values()]


def add_groups_options(parser: ArgumentParser) -> None:
    add_optional_topic_argument(parser)
    parser.add_argument("--all", action="store_true", help="also the causes that have no open dead letter")


def run_groups(args: Namespace) -> int:
    with open_session(args) as session:
        cause_groups = get_causes(session, args.topic, include_closed=args.all)
        is_worker_up = session.is_worker_up()
    if not is_worker_up:
        print_notice("No worker is up, so these figures may be behind.", "yellow")
    if args.json:
        for group in cause_groups:
            print_json(group)
    elif not cause_groups:
        print_line("No dead letters.")
    else:
        for index, topic in enumerate(dict.fromkeys(group.topic for group in cause_groups)):
            if index:
                print_line()
            _print_groups(topic, [group for group in cause_groups if group.topic == topic])
    return 0


def _print_groups(topic: str, cause_groups: list[CauseSummary]) -> None:
    dead_count_text = format_count(sum(group.count for group in cause_groups), "dead letter")
    print_line(f"{topic}: {dead_count_text}, {format_count(len(cause_groups), 'cause')}", "bold")
    for group in cause_groups:
        print_line()
        location = f" in {group.where}" if group.where else ""
        print_line(f"{group.fingerprint}  {group.count:,} dead  {group.error_type}{location}", "bold")
        if group.returned:
            print_line("  RETURNED   it came back after a successful re-drive", "red")
        print_fields(
            [
                ("seen", f"{format_time(group.first_seen)} to {format_time(group.last_seen)}"),
                ("releases", ", ".join(filter(None, group.releases))),
                ("class", group.category),
                ("note", group.note),
                ("sample", group.sample_id),
                ("message", unescape_json(group.sample_message)),
            ]
        )


SUBCOMMANDS = {
    "status": Subcommand(add_status_options, run_status),
    "groups": Subcommand(add_groups_options, run_groups),
}
