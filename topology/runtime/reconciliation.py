"""Corrects a task's restored metadata for what has happened to its topics and its group offset since it was stored."""

import logging

from topology.formats.offsets import OffsetProgress
from topology.state.rows import TaskMetadata, TierState
from topology.tasks.context import TaskContext

log = logging.getLogger("topology.task")


def reconcile_source_progress(
    metadata: TaskMetadata, context: TaskContext, group_offset: int | None, start_offset: int, end_offset: int
) -> list[str]:
    """Sets the offset from which the source is read. Returns a warning if records were deleted before that."""
    task_id, progress = context.task_id, metadata.source_progress
    if metadata.source_id_hash not in ("", context.source.topic_id_hash):
        log.warning("%s was re-created. Reading it from its start.", task_id)
        progress, metadata.rewound_below_offset = OffsetProgress(start_offset), 0
    elif group_offset is not None and group_offset != progress.position:  # an operator has moved the group
        if group_offset < progress.end_offset:
            metadata.rewound_below_offset = max(metadata.rewound_below_offset, progress.end_offset)
        progress = OffsetProgress(group_offset)
    position, warnings = progress.position, []
    if position >= metadata.rewound_below_offset and not metadata.ledger.waiting and not metadata.ledger.held:
        metadata.rewound_below_offset = 0
    if position > end_offset:
        message = "%s ends at offset %d, before the committed %d. Reading it from its start."
        log.warning(message, task_id, end_offset, position)
        progress, metadata.rewound_below_offset = OffsetProgress(start_offset), position
    elif position < start_offset:
        progress = progress.advance(start_offset, ())
        if metadata.is_start_applied:
            warnings.append(
                f"Offsets {position} to {start_offset - 1} of {task_id} were deleted before they were read."
            )
    metadata.source_id_hash, metadata.source_progress = context.source.topic_id_hash, progress
    return warnings


def reconcile_tiers(metadata: TaskMetadata, context: TaskContext, group: str) -> list[str]:
    """Keeps each stored or configured tier whose topic exists. Returns a warning for each that lost records."""
    warnings = []
    for delay_ms in {*metadata.tiers, *context.settings.tiers}:
        name = context.topic_names.get_tier_topic(delay_ms)
        topic, tier = context.topics.get(name), metadata.tiers.get(delay_ms)
        if tier and (topic is None or topic.topic_id_hash != tier.topic_id_hash):
            del metadata.tiers[delay_ms]
            if tier.waiting_count:
                warnings.append(
                    f"{name} was deleted with {tier.waiting_count} records of {context.task_id} waiting in it. "
                    f"Rewind the group {group} to run them again."
                )
        if topic and delay_ms not in metadata.tiers:
            metadata.tiers[delay_ms] = TierState(topic.topic_id_hash)
    return warnings
