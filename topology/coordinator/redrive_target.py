"""Decides whether a re-drive may replay into the source topic."""

from dataclasses import dataclass

from topology.config.app_config import Config
from topology.errors import UserError
from topology.formats.commands import Command


@dataclass(frozen=True)
class SourceInfo:
    partition_count: int
    is_compacted: bool = False
    is_writable: bool = True
    other_groups: tuple[str, ...] = ()  # the consumer groups that read it, apart from this app's
    is_incomplete: bool = False  # the ACLs hide its cleanup policy, or some consumer groups


def select_target(config: Config, command: Command, source: SourceInfo, dead_count: int) -> str:
    """Returns "source" or "private". Raises UserError if the choice is unsafe to make for the user, or not possible."""
    topic = command.topic or ""
    settings = config.get_topic_settings(topic)
    target = command.target or settings.redrive_target
    if settings.handler is None:
        if target == "private":
            raise UserError(f"{topic} has no handler here, so nothing would read the private target. Use source.")
        other_groups = source.other_groups if len(source.other_groups) > 1 else ()  # one is its own consumer
    else:
        other_groups = tuple(group for group in source.other_groups if group != config.get_previous_group(topic))
        if target is None and settings.max_dead and dead_count >= settings.max_dead:
            return "private"  # the source is paused until these replays succeed
    if target is None and (risk := _describe_risk(source, other_groups)):
        raise UserError(
            f'{topic} {risk}. Choose a target: "private" replays to this app alone, and "source" replays '
            "into the topic all the same. The redrive_target setting makes the choice once."
        )
    if target != "private" and not source.is_writable:
        raise UserError(f'The workers may not write to {topic}. Grant that, or use the target "private".')
    return target or "source"


def _describe_risk(source: SourceInfo, other_groups: tuple[str, ...]) -> str | None:
    if source.is_compacted:
        return "is compacted, so a replay could overwrite newer data"
    if other_groups:
        return f"is also read by {', '.join(other_groups[:5])}, which would see every replay"
    if source.is_incomplete:
        return "may be compacted or read by others, which the workers have no right to see"
    return None
