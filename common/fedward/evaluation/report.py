"""summary.json and report.html: one file that opens offline."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fedward.evaluation import metrics
from fedward.evaluation.page import render
from fedward.evaluation.plots import plots_of
from fedward.files import write_atomic
from fedward.models.trained import NOT_A_DEVICE, label_rule
from fedward.privacy.statement import in_words
from fedward.study.schema import Study

SITE_SUMMARY = "site.json"


def write_report(folder: Path, study: Study, summary: dict[str, Any]) -> Path:
    write_atomic(folder / "report.html", page_of(study, summary))
    write_atomic(folder / "summary.json", json.dumps(summary, indent=1, allow_nan=False))
    return folder / "report.html"


def page_of(study: Study, summary: dict[str, Any]) -> str:
    summary = {"threshold": study.event_rate} | summary
    values = {
        "study": study,
        "plots": plots_of(summary),
        "names": metrics.NAMES,
        "promise": in_words(summary["privacy"]),
        "label_rule": label_rule(study),
        "disclaimer": NOT_A_DEVICE,
    }
    return render("report.html.j2", **summary | values)


def by_site(folders: Iterable[Path]) -> list[dict[str, Any]]:
    """Each tested site's own figures, best AUROC first. Only a simulation holds its sites' result folders."""
    rows = []
    for path in sorted(folder / SITE_SUMMARY for folder in folders):
        if path.exists() and "test" in (own := json.loads(path.read_bytes())):
            test = {key: own["test"][key] for key in (*metrics.NAMES, "auroc_interval") if key in own["test"]}
            figures = {"loss": own.get("loss", {}).get("test"), "confidence": own.get("confidence")}
            rows.append({"site": own["site"]} | own["cohort"]["test"] | test | figures)
    ranked = [row["auroc"] for row in rows if row["auroc"] is not None]
    for row in rows:
        row["rank"] = None if row["auroc"] is None else 1 + sum(other > row["auroc"] for other in ranked)
    return sorted(rows, key=lambda row: row["rank"] or len(rows) + 1)
