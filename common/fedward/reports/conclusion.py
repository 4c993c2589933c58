"""What a command prints when a task has ended."""

from pathlib import Path
from typing import Any

from fedward.privacy.statement import in_words
from fedward.reports.figures import headline
from fedward.study.task import DESCRIBE


def conclusion(summary: dict[str, Any], folder: Path) -> str:
    described = summary.get("task") == DESCRIBE
    lines = [patients_in_words(summary) if described else headline(summary)]
    if not summary.get("local"):
        lines.append(in_words(summary["privacy"]))
    if described:
        lines += [
            f"Table 1: {folder / 'table1.csv'}",
            f"The study, with these centres and scales: {folder / 'study.yaml'}",
        ]
    return "\n".join([*lines, f"Report: {folder / 'report.html'}"])


def patients_in_words(description: dict[str, Any]) -> str:
    """Of those with a label."""
    counts = [row for row in description["table1"] if row["statistic"] == "count"]
    patients, events = (f"{row['value']:,} ({row['low']:,} to {row['high']:,})" for row in counts[-2:])
    return f"About {patients} patients are included, and about {events} of them have the event (noised, 95% intervals)."
