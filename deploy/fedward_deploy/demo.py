"""What `fedward demo` and `docker compose up` share: the size of each cohort, and the last lines."""

from pathlib import Path
from typing import Any

from fedward import diseases
from fedward.reports.conclusion import conclusion
from fedward.reports.figures import headline


def patients_of(disease: str) -> int:
    generator = diseases.generator(disease)
    return int(getattr(generator, "DEMO_PATIENTS", generator.DEFAULT_PATIENTS))


def results(summary: dict[str, Any], folder: Path) -> str:
    model = ", with the deep path" if summary.get("deep_path") else ""
    lines = [f"{summary['study']}: {summary['sites']} sites, {summary['rounds_completed']} rounds{model}."]
    if "noised_test" in summary:  # what real sites would let out by default
        lines.append(headline(summary | {"test": summary["noised_test"]}))
    return "\n  ".join([*lines, *conclusion(summary, folder).splitlines()])
