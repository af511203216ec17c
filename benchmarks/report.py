"""The results of a run, as JSON, Markdown and a chart."""

import dataclasses
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import chart
from benchmarks.contenders import CONTENDERS, PRODUCT_NAME
from benchmarks.orders import WORKLOADS
from benchmarks.throughput import Throughput


@dataclass
class Report:
    machine: dict[str, object]
    options: dict[str, object]
    versions: dict[str, list[str]]
    throughput: dict[str, dict[str, Throughput]] = field(default_factory=dict)  # by workload, then contender
    scenarios: dict[str, dict[str, float]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    seconds: float = 0

    def compute_ratios(self) -> dict[str, dict[str, float]]:
        """faust-dlq's throughput divided by each contender's."""
        return {
            workload: {
                name: row[PRODUCT_NAME].records_per_second / other.records_per_second for name, other in row.items()
            }
            for workload, row in self.throughput.items()
            if PRODUCT_NAME in row
        }

    def format_markdown(self) -> str:
        parts = []
        for workload, results in self.throughput.items():
            ratios = self.compute_ratios().get(workload, {})
            rows = [
                [
                    CONTENDERS[name].title,
                    *map(format_number, (result.records_per_second, result.cpu_us_per_record, result.peak_mb)),
                    format_number(ratios[name]) if ratios else "",
                ]
                for name, result in results.items()
            ]
            header = [WORKLOADS[workload].title, "Records/s", "CPU µs/record", "Peak MB", f"{PRODUCT_NAME} ÷ this"]
            parts.append(_format_table(header, rows))
        for name, metrics in self.scenarios.items():
            parts.append(
                _format_table([name, ""], ([metric, format_number(value)] for metric, value in metrics.items()))
            )
        contender_rows = [
            [CONTENDERS[name].title, CONTENDERS[name].dead_letter_contents, ", ".join(versions)]
            for name, versions in self.versions.items()
        ]
        parts.append(_format_table(["Contender", "A dead letter holds", "Versions"], contender_rows, align="---"))
        parts.append(
            _format_table(["Machine", ""], ([name, str(value)] for name, value in self.machine.items()), align="---")
        )
        parts += [f"**{name} failed.**\n\n```\n{error}\n```" for name, error in self.failures.items()]
        return "\n\n".join(parts) + "\n"

    def write(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        document = dataclasses.asdict(self) | {"ratios": self.compute_ratios()}
        (directory / "results.json").write_text(json.dumps(document, indent=2) + "\n")
        (directory / "results.md").write_text(self.format_markdown())
        panels = {
            WORKLOADS[workload].title: {
                CONTENDERS[name].title: result.records_per_second for name, result in row.items()
            }
            for workload, row in self.throughput.items()
        }
        (directory / "throughput.svg").write_text(
            chart.render_bar_chart(panels, "Records a second", highlight=PRODUCT_NAME)
        )


def format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _format_table(header: list[str], rows: Iterable[list[str]], align: str = "--:") -> str:
    separator = ["---", *[align] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, separator, *rows])
