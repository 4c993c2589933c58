"""The report's plots, each drawn from a part of a summary."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from fedward.reports.page import COLOURS, plot
from fedward.reports.validation import forest_plot

DENSITY_EDGES = np.linspace(-4.125, 4.125, 34)
_OUTCOMES = ("No event", "Event")
_GUIDE: dict[str, Any] = {"linestyle": ":", "color": "grey"}
_UNIT = (-0.02, 1.02)
_WIDE = 8.6


def plots_of(summary: dict[str, Any], tests: dict[str, dict[str, Any]]) -> dict[str, str]:
    """Every plot that the summary has figures for. A noised curve is drawn only if it has its band."""
    test, exact, local = summary.get("test", {}), tests.get("exact", {}), summary.get("local")
    square: dict[str, tuple[Any, Any]] = {
        "exact precision_recall": (_precision_recall, "precision_recall" in exact and exact),
        "exact decision": (_decision, "decision" in exact and exact),
        "exact risks": (_risks, "risks" in exact and summary),
        "samples_per_patient": (_samples_per_patient, summary.get("samples_per_patient")),
        "convergence": (_convergence, summary.get("convergence")),
        "budget": (_budget, not local and summary.get("epsilon_by_round") and summary),
    }
    for name, own in tests.items():
        square[f"{name} roc"] = _roc, own.get("roc") and (own["exact"] or "low" in own["roc"]) and own
        for row in own.get("by_horizon") or [own]:
            day = f"-{row['horizon']}" if "horizon" in row else ""
            square[f"{name}-calibration{day}"] = _calibration, row.get("calibration")
    found = {name: plot(draw, values, fit=False) for name, (draw, values) in square.items() if values}
    logits = {name: [encoder["logits"]] for name, encoder in summary.get("encoders", {}).items()}
    if rows := summary.get("densities") or logits:
        found["densities"] = plot(_densities, rows, size=(_WIDE, 1.1 + 0.5 * len(rows)), fit=False)
    key = "c_index" if "c_index" in test else "auroc"
    if sites := [site for site in summary.get("by_site", ()) if site.get(key) is not None]:
        found["by_site"] = plot(_by_site, sites, key, test[key], size=(_WIDE, 1 + 0.25 * len(sites)))
    if summary.get("test_by_site"):
        found["forest"] = forest_plot(summary | {"test": tests.get("private", test)})
    return found


def _roc(axes: Axes, test: dict[str, Any]) -> None:
    axes.plot([0, 1], [0, 1], **_GUIDE)
    curve = test["roc"]
    if test["exact"]:
        axes.plot(curve["fpr"], curve["tpr"], color=COLOURS[0])
    else:
        axes.fill_between(curve["fpr"], curve["low"], curve["high"], color=COLOURS[0], alpha=0.3, linewidth=0)
    if "sensitivity_interval" in test and "specificity_interval" in test:
        axes.vlines(1 - test["specificity"], *test["sensitivity_interval"], color=COLOURS[1])
        axes.hlines(test["sensitivity"], *np.subtract(1, test["specificity_interval"]), color=COLOURS[1])
    axes.set(xlabel="1 - specificity", ylabel="Sensitivity", xlim=_UNIT, ylim=_UNIT)


def _precision_recall(axes: Axes, test: dict[str, Any]) -> None:
    axes.axhline(test["event_rate"], **_GUIDE)
    axes.plot(test["precision_recall"]["recall"], test["precision_recall"]["precision"])
    axes.set(xlabel="Recall (sensitivity)", ylabel="Precision", xlim=_UNIT, ylim=_UNIT)


def _calibration(axes: Axes, curve: dict[str, Any]) -> None:
    predicted, observed, low, high = (
        np.array(curve.get(key, curve["observed"]), float) for key in ("predicted", "observed", "low", "high")
    )
    axes.plot([0, 1], [0, 1], **_GUIDE)
    axes.vlines(predicted, low, high, color=COLOURS[0])
    axes.plot(predicted, observed, "o", color=COLOURS[0], markersize=4)
    limits = np.multiply(_UNIT, min(1.05 * np.nanmax([*predicted, *high, 0.05]), 1))
    axes.set(xlabel="Predicted risk", ylabel="Observed rate", xlim=limits, ylim=limits)


def _decision(axes: Axes, test: dict[str, Any]) -> None:
    cuts, rate = np.array(test["decision"]["threshold"]), test["event_rate"]
    axes.plot(cuts, test["decision"]["net_benefit"], label="The model")
    axes.plot(cuts, rate - (1 - rate) * cuts / (1 - cuts), "--", label="Flag everyone")
    axes.axhline(0, label="Flag nobody", **_GUIDE)
    axes.set(xlabel="Threshold", ylabel="Net benefit", xlim=(0, min(1, 3 * rate + 0.1)), ylim=(-rate / 4, rate * 1.1))
    axes.legend(loc="upper right")


def _risks(axes: Axes, summary: dict[str, Any]) -> None:
    risks = summary["test"]["risks"]
    for counts, outcome in zip(risks["counts"], _OUTCOMES, strict=True):
        axes.stairs(np.divide(counts, sum(counts)), risks["edges"], fill=True, alpha=0.5, label=outcome)
    axes.axvline(summary["threshold"], **_GUIDE)
    axes.set(xlabel="Predicted risk", ylabel="Share of the outcome")
    axes.legend(loc="upper right")


def _samples_per_patient(axes: Axes, patients: list[int]) -> None:
    axes.stairs(patients, np.arange(len(patients) + 1) + 0.5, fill=True)
    axes.set(xlabel="Number for one patient", ylabel="Patients")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))


def _convergence(axes: Axes, blocks: dict[str, list[float]]) -> None:
    lines = [axes.plot(range(1, len(distances) + 1), distances, ".-")[0] for distances in blocks.values()]
    axes.set(xlabel="Round", ylabel="Distance from the final model", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    if len(blocks) > 1:
        axes.legend(lines, list(blocks), loc="upper right")


def _budget(axes: Axes, summary: dict[str, Any]) -> None:
    axes.plot(*zip(*summary["epsilon_by_round"], strict=True), ".-")
    if summary["privacy"]["epsilon"] is not None:
        axes.axhline(summary["privacy"]["epsilon"], **_GUIDE)
    axes.set(xlabel="Round", ylabel="Epsilon spent", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))


def _densities(axes: Axes, rows: dict[str, list[list[float]]]) -> None:
    """One ridge a row, each scaled to its own peak."""
    middles = (DENSITY_EDGES[1:] + DENSITY_EDGES[:-1]) / 2
    for place, (name, shares) in enumerate(rows.items()):
        for share, colour, outcome in zip(shares, COLOURS, _OUTCOMES, strict=False):
            height = 0.85 * np.divide(share, np.max(shares) or 1)
            label = None if place else outcome
            axes.fill_between(middles, -place, height - place, color=colour, alpha=0.45, linewidth=0, label=label)
        axes.text(-0.01, 0.15 - place, name[:26], ha="right", transform=axes.get_yaxis_transform())
    axes.set(yticks=[], xlim=(middles[0], middles[-1]), ylim=(0.95 - len(rows), 1.4))
    axes.spines["left"].set_visible(False)
    axes.figure.subplots_adjust(left=0.22)
    if len(next(iter(rows.values()))) > 1:
        axes.legend(loc="upper right", ncols=2, borderaxespad=0)


def _by_site(axes: Axes, sites: list[dict[str, Any]], key: str, overall: float | None) -> None:
    for place, site in enumerate(sites):
        axes.hlines(-place, *site.get(f"{key}_interval", [site[key]] * 2), color=COLOURS[0])
    axes.plot([site[key] for site in sites], -np.arange(len(sites)), "o")
    if overall is not None:
        axes.axvline(overall, **_GUIDE)
    axes.set_yticks(-np.arange(len(sites)), [site["site"][:30] for site in sites])
    axes.set(xlabel="AUROC" if key == "auroc" else "C-index", xlim=_UNIT, ylim=(0.4 - len(sites), 0.6))
