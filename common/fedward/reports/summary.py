"""From exact results to the figures of summary.json."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import expit

from fedward.reports import bootstrap, metrics, survival
from fedward.reports.exact import Group, Horizon, Results, View
from fedward.reports.tested import COUNTS, Tested
from fedward.study.schema import Study
from fedward.training.hazard import Hazard

NONE_HELD_OUT = "no patient was held out for the test"
NOT_FOLLOWED = "nobody was followed until this horizon"
_BY_HORIZON = ("auroc", "brier", "event_rate", "mean_risk", "observed_expected", "calibration_slope", "note")

Figures = dict[str, Any]


def summarise(study: Study, results: Results, threshold: float, baseline: Sequence[float] | np.ndarray = ()) -> Figures:
    """`test` and `cohort`, any `subgroups`, and for a vertical study `views`. `baseline` is the model's."""
    whole = results.whole
    test = {"exact": True} | _figures(study, whole, threshold)
    if "confusion" in test:
        test |= metrics.curves(whole.scores)
    if study.horizons:
        test |= of_concordance(results.concordance, whole)
        test |= {"by_horizon": _by_horizon(study, results, test, threshold, baseline)}
    cohort = {"training": dict(zip(COUNTS, map(int, results.training), strict=True)), "test": whole.counted()}
    summary: Figures = {"test": test, "cohort": cohort}
    groups = {part: tested for part, tested in results.tested.items() if isinstance(part, Group)}
    if groups:
        summary["subgroups"] = [part._asdict() | of_subgroup(study, own, threshold) for part, own in groups.items()]
    if study.kind == "vertical":
        views = {part: tested for part, tested in results.tested.items() if isinstance(part, View)}
        summary["views"] = [
            view._asdict()
            | metrics.measure(tested.scores, threshold, tested.known[1])
            | {"samples": int(tested.counts[1])}
            | {"attention": dict(zip(study.modalities, (total / max(tested.counts[1], 1)).tolist(), strict=True))}
            for (view, tested), total in zip(views.items(), results.attention, strict=True)
        ]
    return summary


def of_subgroup(study: Study, tested: Tested, threshold: float) -> Figures:
    found: Figures = tested.counted()
    if found["patients"] < bootstrap.FEWEST_PATIENTS:
        return found
    return found | _level(tested) | tested.figures(threshold, study.event_rate, few=True)


def _level(tested: Tested, offset: float = 0) -> Figures:
    """The event rate and the mean risk, for samples that may be too few for the other metrics."""
    label, logits, weight = tested.shifted(offset)
    if not len(label):
        return {}
    rate, trials = weight @ label / weight.sum(), min(tested.counts[0], weight.sum() ** 2 / tested.totals[1].sum())
    found = {"event_rate": float(rate), "event_rate_interval": metrics.wilson(rate, trials).tolist()}
    return found | {"mean_risk": float(weight @ expit(logits) / weight.sum())}


def _figures(study: Study, tested: Tested, threshold: float, offset: float = 0) -> Figures:
    found = tested.figures(threshold, study.event_rate, offset)
    if found["auroc"] is None:
        if not tested.known.any():
            found["note"] = NOT_FOLLOWED if tested.counts[1] else NONE_HELD_OUT
        return found
    found["calibration"] = tested.calibration(study.event_rate, offset)
    if tested.patient is None and tested.replicates.any() and study.kind == "horizontal":
        found |= {f"pooled_{key}": found.pop(key) for key in ("auroc", "auroc_interval") if key in found}
        found |= tested.within_sites()
    return found


def of_concordance(sums: np.ndarray, tested: Tested) -> Figures:
    if (found := survival.concordance(sums)) is None:
        return {"c_index": None}
    value, interval = found
    if tested.counts[0] < bootstrap.FEWEST_PATIENTS:
        return {"c_index": value}
    return {"c_index": value, "c_index_interval": interval}


def _by_horizon(
    study: Study, results: Results, last: Figures, threshold: float, baseline: Sequence[float] | np.ndarray
) -> list[Figures]:
    assert len(baseline) or len(study.horizons) == 1, "earlier horizons need the model's baseline"
    rows = []
    for days, offset in zip(study.horizons, Hazard(study, baseline).offsets(), strict=True):
        tested = results.tested.get(Horizon(days), results.whole)
        found = last if tested is results.whole else _figures(study, tested, threshold, offset)
        names = (*_BY_HORIZON, "pooled_auroc", "calibration")
        row = {key: value for key, value in found.items() if key.removesuffix("_interval") in names}
        _, samples, events = map(int, tested.counts)
        counts = {"horizon": days, "events": events, "known": int(tested.known[0].sum())}
        rows.append(counts | {"left_out": samples - round(tested.totals[0].sum())} | _level(tested, offset) | row)
    return rows
