"""summary.json and report.html: one file that opens offline."""

import base64
import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedward.files import write_atomic
from fedward.models.trained import NOT_A_DEVICE, label_rule
from fedward.privacy.statement import in_words
from fedward.study.schema import Study

_BLUE = "#1f5f99"


def write_report(folder: Path, study: Study, summary: dict[str, Any]) -> Path:
    write_atomic(folder / "summary.json", json.dumps(summary, indent=1, allow_nan=False))
    environment = jinja2.Environment(loader=jinja2.PackageLoader("fedward.evaluation", "."), autoescape=True)
    environment.filters["figure"] = lambda value: f"{value:.3f}" if isinstance(value, int | float) else "not defined"
    test = summary["test"]
    plots = {
        "roc": "roc" in test and _plot(_roc, test),
        "calibration": ("calibration" in test or "bands" in test) and _plot(_calibration, test),
        "budget": summary.get("epsilon_by_round") and _plot(_budget, summary),
    }
    page = environment.get_template("report.html.j2").render(
        summary,
        study=study,
        plots=plots,
        promise=in_words(summary["privacy"]),
        label_rule=label_rule(study),
        disclaimer=NOT_A_DEVICE,
    )
    write_atomic(folder / "report.html", page)
    return folder / "report.html"


def _plot(draw: Callable[[Axes, dict[str, Any]], None], values: dict[str, Any]) -> str:
    figure = Figure(figsize=(4.2, 3.8), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    draw(axes, values)
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def _roc(axes: Axes, test: dict[str, Any]) -> None:
    axes.plot([0, 1], [0, 1], ":", color="grey")
    axes.plot(test["roc"]["fpr"], test["roc"]["tpr"], "-" if test["exact"] else "o-", color=_BLUE)
    axes.set(xlabel="1 - specificity", ylabel="Sensitivity")


def _calibration(axes: Axes, test: dict[str, Any]) -> None:
    axes.plot([0, 1], [0, 1], ":", color="grey")
    if curve := test.get("calibration"):
        areas = [10 + 150 * count / max(curve["count"]) for count in curve["count"]]
        axes.scatter(curve["predicted"], curve["observed"], areas, color=_BLUE)
    for band in test.get("bands", ()):
        if band["observed"] is not None:
            axes.hlines(band["observed"], band["from"], band["to"], color=_BLUE, linewidth=3)
    axes.set(xlabel="Predicted risk", ylabel="Observed rate")


def _budget(axes: Axes, summary: dict[str, Any]) -> None:
    rounds, spent = zip(*summary["epsilon_by_round"], strict=True)
    axes.plot(rounds, spent, ".-", color=_BLUE)
    axes.axhline(summary["privacy"]["epsilon"], linestyle=":", color="grey")
    axes.set(xlabel="Round", ylabel="Epsilon spent", ylim=(0, None))
