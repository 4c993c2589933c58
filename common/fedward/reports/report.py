"""summary.json and report.html: one file that opens offline."""

import json
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fedward.files import write_atomic
from fedward.privacy.statement import in_words
from fedward.reports import leakage, metrics, noised, tables
from fedward.reports.page import render
from fedward.reports.plots import plots_of
from fedward.study.schema import Study, VerticalStudy
from fedward.training.trained import NOT_A_DEVICE, NOT_CALIBRATED, NOT_PRIVATE, RECALIBRATED, Model

SITE_SUMMARY = "site.json"


def write_report(folder: Path, study: Study, summary: dict[str, Any], model: Model | None = None) -> Path:
    write_page(folder, study, summary, model)
    write_atomic(folder / "summary.json", json.dumps(summary, indent=1, allow_nan=False))
    return folder / "report.html"


def write_page(folder: Path, study: Study, summary: dict[str, Any], model: Model | None) -> None:
    """report.html and its tables. A site's own are secret."""
    page, secret = page_of(study, summary, model), "site" in summary
    tables.write_tables(folder, page, secret=secret)
    write_atomic(folder / "report.html", page, secret=secret)


def page_of(study: Study, summary: dict[str, Any], model: Model | None = None) -> str:
    summary = {"threshold": study.event_rate} | summary
    # What sites on their default policy get comes first.
    tests = {
        "exact" if own["exact"] else "private": own for key in ("noised_test", "test") if (own := summary.get(key))
    }
    tested_sites = len(summary.get("test_sites") or ()) or summary.get("sites", 0)
    headlines = "auroc", "pooled_auroc", "c_index", "observed_expected"
    values = {
        "study": study,
        "vertical": study.kind == "vertical",
        "several_sites": study.kind == "horizontal" and not summary.get("local") and tested_sites > 1,
        "unit": _unit(study),
        "tests": tests,
        "with_figures": [name for name, own in tests.items() if any(own.get(key) is not None for key in headlines)],
        "near_perfect": _near_perfect(summary.get("test", {})),
        "plots": plots_of(summary, tests),
        "names": metrics.NAMES,
        "promise": NOT_PRIVATE if RECALIBRATED in summary["privacy"] else in_words(summary["privacy"]),
        "label_rule": study.label_rule(),
        "model_words": _model_in_words(model.study if model else study, summary.get("deep_path", True)),
        "release": version("fedward"),
        "tables_folder": tables.FOLDER,
        "disclaimer": NOT_A_DEVICE,
        "not_calibrated": NOT_CALIBRATED,
        "too_few": noised.TOO_FEW,
    }
    return render("reports/report.html.j2", **summary | values | (_equation(model) if model else {}))


def _unit(study: Study) -> str:
    if isinstance(study, VerticalStudy) or study.sample_key:
        return "samples"
    return "patients" if study.time_axis == "none" else "windows"


def _near_perfect(test: dict[str, Any]) -> bool:
    """Noise alone can take an estimate to 1, so its interval must be high too."""
    low = 1 if test.get("exact") else test.get("auroc_interval", [0])[0]
    return (test.get("auroc") or 0) >= leakage.NEAR_PERFECT and low >= 0.9


def _model_in_words(study: Study, deep_path: bool) -> str:
    if isinstance(study, VerticalStudy):
        return "an encoder for each modality, joined by attention"
    if study.modalities:
        return "the sum of the logits of an encoder for each modality"
    if study.model.deep_weight and deep_path:
        return f"a neural network of width {study.model.width} over windows of up to {study.window} visits"
    if study.time_axis == "none":
        return "a logistic regression"
    means = any(column.averaged for column in study.inputs())
    return "a logistic regression on the scored visit" + (" and on means over its window" if means else "")


def _equation(model: Model) -> dict[str, Any]:
    """The page lists the terms that have a unit, and so limits, and counts the features of photographs and text."""
    if (terms := model.coefficients()) is None:
        return {
            "equation": None,
            "exportable": not model.study.joint and vars(model.study).get("standardise") != "site",
        }
    unlisted = terms["if_missing"].notna() & terms["lowest"].isna()
    return {"equation": terms[~unlisted].to_dict("records"), "unlisted_terms": int(unlisted.sum())}


def by_site(folders: Iterable[Path]) -> list[dict[str, Any]]:
    """Each tested site's own figures, the best first. Only a simulation holds its sites' result folders."""
    paths = sorted(path for folder in folders if (path := folder / SITE_SUMMARY).exists())
    sites = [own for path in paths if "standing" in (own := json.loads(path.read_bytes()))]
    return ranked([row for own in sites for row in own.get("by_site", [own["standing"]])])


def ranked(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """By AUROC or, for time to event, by C-index. A site with none has no rank, and comes last."""
    values = [row.get("c_index", row["auroc"]) for row in rows]
    known = [value for value in values if value is not None]
    ranks = [None if value is None else 1 + sum(other > value for other in known) for value in values]
    return sorted(
        (row | {"rank": rank} for row, rank in zip(rows, ranks, strict=True)),
        key=lambda row: row["rank"] or len(rows) + 1,
    )
