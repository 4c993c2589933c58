"""Where a simulation left the figures of the clinic's model. They are in no public file."""

import json
from pathlib import Path

from fedward.reports.figures import figure, interval


def where_to_look(out: Path, run: str) -> list[str]:
    lines = []
    for path in out.glob(f"sites/*/runs/*/{run}/site.json"):
        if clinic := json.loads(path.read_bytes()).get("clinic"):
            found, measured = clinic["published"], "too few test patients to measure it"
            if "clinic" in found:
                measured = f"{clinic['metric']} {figure(found['clinic'])} ({interval(found['clinic_interval'])})"
            lines.append(f"Screenings use the clinic's model, which is not published: {measured}.")
            lines.append(f"The label site's own report: {path.with_name('report.html')}")
    return lines
