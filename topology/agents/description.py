"""The graph of an app's topics and stages, as text or as a Mermaid flowchart."""

from collections.abc import Mapping
from dataclasses import dataclass

from topology.agents.faust_adapter import AGENT_PREFIX
from topology.agents.stages import Stage, define_stages
from topology.config.app_config import Config
from topology.errors import UserError
from topology.tasks.events import SCAN_STAGE
from topology.utils.text import format_count


@dataclass(frozen=True)
class AgentDescription:
    name: str
    source: str | None  # None for an agent of the whole app
    event: str
    function: str
    reads: tuple[str, ...]
    writes: tuple[str, ...]


@dataclass(frozen=True)
class TopologyDescription:
    """`str` gives the text that `dlq describe` prints."""

    app: str
    agents: tuple[AgentDescription, ...]
    sources: dict[str, int | None]  # the partition count of each source topic, or None if it is unknown
    internal_topics: dict[str, str | None]  # the source whose partition count each has, or None for one partition

    @property
    def partition_count(self) -> int | None:
        """Of all internal topics together, or None if that of a source is unknown."""
        counts = [1 if source is None else self.sources[source] for source in self.internal_topics.values()]
        return None if None in counts else sum(filter(None, counts))

    def __str__(self) -> str:
        lines = [f"Topology {self.app}"]
        for source in [*self.sources, None]:
            partition_count = self.sources[source] if source else None
            suffix = f" ({format_count(partition_count, 'partition')})" if partition_count else ""
            lines += ["", f"  Source {source}{suffix}" if source else "  Whole app"]
            for agent in (agent for agent in self.agents if agent.source == source):
                lines.append(f"    Agent {agent.name}: {agent.function}({agent.event})")
                lines += [f"      <-- {', '.join(agent.reads)}"] if agent.reads else []
                lines += [f"      --> {', '.join(agent.writes)}"] if agent.writes else []
        used_topics = {topic for agent in self.agents for topic in (*agent.reads, *agent.writes)}
        if unused_topics := [topic for topic in self.internal_topics if topic not in used_topics]:
            lines += ["", f"  Unused until their source has a handler: {', '.join(unused_topics)}"]
        return "\n".join([*lines, "", self._format_totals()])

    def _format_totals(self) -> str:
        sources = format_count(len(self.sources), "source topic")
        topics = f"{sources} and {format_count(len(self.internal_topics), 'internal topic')}."
        if self.partition_count is not None:
            return f"{topics} The internal topics have {format_count(self.partition_count, 'partition')}."
        owners = list(self.internal_topics.values())
        terms = [
            f"{owners.count(source)} * {count or f'partitions({source})'}" for source, count in self.sources.items()
        ]
        return f"{topics} The internal topics have {owners.count(None)} + {' + '.join(terms)} partitions."

    def to_mermaid(self) -> str:
        """Shows the flow of records. It omits what every agent of a source does: write its changelog and its status."""
        agents = [agent for agent in self.agents if agent.name != AGENT_PREFIX + SCAN_STAGE]
        shared_inputs = {topic for agent in agents if agent.source is None for topic in agent.reads}
        topic_ids = {topic: f"t{number}" for number, topic in enumerate([*self.sources, *self.internal_topics])}
        lines = ["flowchart LR", *(f'  {topic_id}[("{topic}")]' for topic, topic_id in topic_ids.items())]
        for number, agent in enumerate(agents):
            writes = [topic for topic in agent.writes if agent.source is None or topic not in shared_inputs]
            lines.append(f'  a{number}["{agent.name}"]')
            lines += [f"  {' & '.join(map(topic_ids.__getitem__, agent.reads))} --> a{number}"] if agent.reads else []
            lines += [f"  a{number} --> {' & '.join(map(topic_ids.__getitem__, writes))}"] if writes else []
        return "\n".join(lines)


def describe_topology(config: Config, partition_counts: Mapping[str, int]) -> TopologyDescription:
    """`partition_counts` has the source topics whose partition count is known. Raises UserError."""
    if not isinstance(partition_counts, Mapping):
        raise UserError(f"partitions must map source topics to partition counts, got {partition_counts!r}.")
    for topic, count in partition_counts.items():
        config.require_topic(topic)
        if type(count) is not int or count < 1:
            raise UserError(f"The partition count of {topic} must be an integer of at least 1, got {count!r}.")
    internal_topics: dict[str, str | None] = {
        topic: source
        for source, settings in config.topics.items()
        for topic in config.get_topic_names(source).get_internal_topics(settings.tiers)
    }
    internal_topics |= dict.fromkeys((config.control_topic_name, config.status_topic_name))
    sources = {source: partition_counts.get(source) for source in config.topics}
    return TopologyDescription(config.app, tuple(map(_describe_agent, define_stages(config))), sources, internal_topics)


def _describe_agent(stage: Stage) -> AgentDescription:
    event, function = stage.event_type.__name__, stage.process.__name__
    return AgentDescription(
        AGENT_PREFIX + stage.name, stage.source, event, function, stage.input_topics, stage.output_topics
    )
