"""The report of `validate`: a finished model's private test over all sites, and as a forest plot."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from fedward.data.table import write_csv
from fedward.files import write_atomic
from fedward.privacy.statement import in_words
from fedward.reports.exact import Results
from fedward.reports.figures import headline
from fedward.reports.page import COLOURS, plot, render
from fedward.reports.summary import summarise
from fedward.reports.tables import write_tables
from fedward.samples import Samples
from fedward.study.schema import Study
from fedward.training.trained import Model

Figures = dict[str, Any]

NAMES = {
    "patients": "Patients",
    "events": "Patients with an event",
    "c_index": "C-index",
    "pooled_c_index": "C-index, over pairs from any sites",
    "auroc": "AUROC",
    "pooled_auroc": "AUROC, over pairs from any sites",
    "event_rate": "Event rate",
    "mean_risk": "Mean risk",
    "observed_expected": "Observed / expected",
    "calibration_slope": "Calibration slope",
    "brier": "Brier score",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "precision": "Positive predictive value",
    "npv": "Negative predictive value",
}
_ALL = "All sites"


def write_validation(folder: Path, study: Study, summary: Figures) -> None:
    rows = [
        {"site": row["site"], "figure": key, "value": row[key]}
        | dict(zip(("low", "high"), row[f"{key}_interval"], strict=True))
        for row in [summary["test"] | {"site": _ALL}, *summary["test_by_site"]]
        for key in NAMES
        if row.get(key) is not None
    ]
    write_csv(
        pd.DataFrame(rows, columns=["site", "figure", "value", "low", "high"]).round(6), folder / "validation.csv"
    )
    write_atomic(folder / "report.html", page := _page(study, summary))
    write_tables(folder, page, secret=False)
    write_atomic(folder / "summary.json", json.dumps(summary, indent=1, allow_nan=False))


def write_own_validation(
    folder: Path, study: Study, summary: Figures, site: str, own: tuple[Model, Samples] | None
) -> None:
    """A site with labels has the model's last block and its samples, and sets its exact figures beside the pooled."""
    exact = {}
    if own and len(samples := own[1]):
        model, nobody = own[0], samples.take(np.zeros(len(samples), bool))
        results = Results.of(study, model.last, model.intercept, nobody, samples)
        exact = summarise(study, results, model.threshold, model.baseline)["test"]
        exact["patients"] = samples.keys["patient_id"].nunique()
        exact["events"] = samples.keys["patient_id"][samples.label == 1].nunique()
    write_atomic(folder / "summary.json", json.dumps(summary, indent=1))
    write_atomic(folder / "site.json", json.dumps({"site": site, "test": exact}, indent=1), secret=True)
    write_atomic(folder / "report.html", _page(study, summary, site=site, own=exact), secret=True)


def forest_plot(summary: Figures) -> str:
    """The `src` of its image, or "" if the noise hides every site's figure."""
    key, rows = "c_index" if "c_index" in summary["test"] else "auroc", summary.get("test_by_site", [])
    if all(row.get(key) is None for row in rows):
        return ""
    return plot(_forest, [*rows, summary["test"] | {"site": _ALL}], key, size=(8.6, 1.3 + 0.3 * len(rows)))


def _page(study: Study, summary: Figures, **values: Any) -> str:
    curve = summary["test"].get("calibration")
    images = {"forest": forest_plot(summary), "calibration": curve and plot(_calibration, curve)}
    words = {"headline": headline(summary), "promise": in_words(summary["privacy"]), "names": NAMES}
    return render("reports/validation.html.j2", study=study, summary=summary, images=images, **words, **values)


def _forest(axes: Axes, rows: list[Figures], key: str) -> None:
    """The last row is the pooled one."""
    axes.axvline(0.5, linestyle=":", color="grey")
    for place, row in enumerate(rows):
        if (value := row.get(key)) is None:
            axes.text(
                0.01, place, "hidden by the noise", color="grey", va="center", transform=axes.get_yaxis_transform()
            )
            continue
        pooled, (low, high) = row is rows[-1], row[f"{key}_interval"]
        axes.plot([low, high], [place, place], color=COLOURS[pooled])
        axes.plot(value, place, "D" if pooled else "s", color=COLOURS[pooled], clip_on=False)
    axes.set_yticks(range(len(rows)), [row["site"] for row in rows])
    axes.set(xlabel=NAMES[key], xlim=(min(axes.get_xlim()[0], 0.4), 1), ylim=(len(rows) - 0.5, -0.5))


def _calibration(axes: Axes, curve: Figures) -> None:
    axes.plot([0, 1], [0, 1], linestyle=":", color="grey")
    axes.vlines(curve["predicted"], curve["low"], curve["high"], color=COLOURS[0])
    axes.plot(curve["predicted"], np.array(curve["observed"], float), "o", color=COLOURS[0], clip_on=False)
    axes.set(xlabel="Predicted risk", ylabel="Observed rate", xlim=(0, 1), ylim=(0, 1))
