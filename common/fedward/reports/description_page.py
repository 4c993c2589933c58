"""The files of `describe`: table1.csv, flow.csv, study.yaml, report.html and summary.json."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml
from matplotlib.axes import Axes

from fedward.data.table import write_csv
from fedward.files import write_atomic
from fedward.privacy.statement import in_words
from fedward.reports.centres import with_estimates
from fedward.reports.conclusion import patients_in_words
from fedward.reports.description import EVENTS, Row
from fedward.reports.page import plot, render
from fedward.reports.tables import write_tables
from fedward.study.schema import Study


def write_description(folder: Path, study: Study, summary: dict[str, Any]) -> None:
    fields, changes = with_estimates(study, summary)
    origin = f"# {study.name}, with centres and scales from the noised sums of run {summary['run']}.\n"
    write_atomic(folder / "study.yaml", origin + yaml.safe_dump(fields, sort_keys=False, allow_unicode=True))
    write_csvs(folder, summary)
    write_atomic(folder / "report.html", page := page_of(study, summary, changes=changes))
    write_tables(folder, page, secret=False)
    write_atomic(folder / "summary.json", json.dumps(summary, indent=1, allow_nan=False))


def write_csvs(folder: Path, description: dict[str, Any]) -> None:
    """table1.csv also has the points of the curves."""
    points = [
        {"variable": curve["of"], "level": f"day {day}", "statistic": "cumulative_incidence"}
        | {key: curve[key][at] for key in ("value", "low", "high")}
        for curve in description["curves"]
        for at, day in enumerate(curve["days"])
    ]
    write_csv(pd.DataFrame([*description["table1"], *points]).round(6), folder / "table1.csv")
    write_csv(pd.DataFrame(description["flow"]), folder / "flow.csv")


def page_of(study: Study, summary: dict[str, Any], **values: Any) -> str:
    words = {"headline": patients_in_words(summary), "promise": in_words(summary["privacy"])}
    curves = summary["curves"] and plot(_curves, summary["curves"])
    return render("reports/description_page.html.j2", study=study, summary=summary, curves=curves, **words, **values)


def _curves(axes: Axes, curves: list[Row]) -> None:
    for shift, curve in enumerate(curves):
        value, low, high = (100 * np.array([0, *curve[key]], float) for key in ("value", "low", "high"))
        days = np.array([0, *curve["days"]]) + shift * curve["days"][-1] / 80
        label = "The event" if curve["of"] == EVENTS else "A competing event"
        axes.errorbar(days, value, [value - low, high - value], fmt="o:", capsize=3, label=label)
    axes.set(xlabel="Days", ylabel="Cumulative incidence, %", ylim=(0, None))
    axes.legend(loc="upper left")
