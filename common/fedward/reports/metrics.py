"""Metrics and curves from scores. They work on tallies, so a thousand bootstrap replicates cost one pass."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, logit

NAMES = {
    "auroc": "AUROC",
    "auprc": "AUPRC",
    "sensitivity_at_90": "Sensitivity at 90% specificity",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "precision": "Precision",
    "npv": "Negative predictive value",
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "f1": "F1",
    "mcc": "Matthews correlation",
    "brier": "Brier score",
    "event_rate": "Observed event rate",
    "mean_risk": "Mean predicted risk",
    "observed_expected": "Observed over expected events",
    "calibration_slope": "Calibration slope",
    "ece": "Expected calibration error",
}
ONE_OUTCOME = "the test set does not have both outcomes"
FEW_OUTCOMES = "too few test cases have one of the outcomes"
# Metrics need this many samples of each outcome, from this many patients.
FEWEST_OUTCOMES = 5
FEWEST_PATIENTS_AN_OUTCOME = 3
_CALIBRATION_BINS = 10
_CURVE_POINTS = 200
_RISK_BINS = 25
_NEWTON_STEPS = 25


class Scores(NamedTuple):
    """`count` is how many samples a row stands for. Under censoring it need not be whole."""

    label: np.ndarray
    logit: np.ndarray
    count: np.ndarray  # type: ignore[assignment]


def tally(scores: Scores) -> tuple[np.ndarray, np.ndarray]:
    """The distinct risks, rising, and the samples at each: [without and with the event, risks]."""
    logits, level = np.unique(scores.logit, return_inverse=True)
    cell = level + len(logits) * scores.label.astype(int)
    return expit(logits), np.bincount(cell, scores.count, 2 * len(logits)).reshape(2, -1)


def patients_by_outcome(label: np.ndarray, patient: np.ndarray) -> np.ndarray:
    """How many patients have a sample without the event, and how many have one with it."""
    return np.array([len(np.unique(patient[label == outcome])) for outcome in (0, 1)])


def enough(samples: np.ndarray, patients: np.ndarray) -> bool:
    """Both are counts by outcome."""
    return bool(samples.min() >= FEWEST_OUTCOMES and patients.min() >= FEWEST_PATIENTS_AN_OUTCOME)


def measure(scores: Scores, threshold: float, patients: np.ndarray | None = None) -> dict[str, Any]:
    """Each metric of NAMES, None where it is not defined, and the confusion matrix. `patients` is by outcome."""
    if len(set(scores.label)) < 2:
        return {"auroc": None, "note": ONE_OUTCOME}
    risk, counts = tally(scores)
    if not enough(counts.sum(axis=1), counts.sum(axis=1) if patients is None else patients):
        return {"auroc": None, "note": FEW_OUTCOMES}
    cells = confusion(counts, flagged(risk, threshold))
    found = {name: defined(value) for name, value in of_tallies(risk, counts, threshold).items()}
    return found | {"confusion": {name: round(float(count)) for name, count in cells.items()}}


def of_tallies(risk: np.ndarray, counts: np.ndarray, threshold: float) -> dict[str, np.ndarray]:
    """Each metric for each tally of `counts`, [..., 2, risks]. NaN where it is not defined."""
    without, events, total = counts[..., 0, :], counts[..., 1, :], counts.sum(axis=(-2, -1))
    false, true = _at_or_above(counts)
    predicted, observed = counts.sum(-2) @ risk, events.sum(-1)
    # Of the samples at each risk, the part that can be flagged before a tenth of those without the event are.
    reached = ((0.1 * false[..., :1] - (false - without) + 1e-9) / np.maximum(without, 1e-12)).clip(0, 1)
    return {
        "auroc": auroc(counts),
        "auprc": _ratio((events * np.nan_to_num(_ratio(true, true + false))).sum(-1), events.sum(-1)),
        "sensitivity_at_90": _ratio((events * reached).sum(-1), events.sum(-1)),
        **of_confusion(**confusion(counts, flagged(risk, threshold))),
        "brier": _ratio(without @ risk**2 + events @ (1 - risk) ** 2, total),
        "event_rate": _ratio(observed, total),
        "mean_risk": _ratio(predicted, total),
        "observed_expected": _ratio(observed, predicted),
        "calibration_slope": _slope(risk, counts),
        "ece": np.abs(calibration_gaps(risk, counts)).sum(-1),
    }


def calibration_gaps(risk: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Expected less observed events in each tenth of the range of risk, over all samples."""
    band = np.minimum(risk * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(int)
    total, predicted, observed = _by_group(risk, counts, band)
    return _ratio(predicted - observed, total.sum(-1, keepdims=True))


def auroc(counts: np.ndarray) -> np.ndarray:
    without, events = counts[..., 0, :], counts[..., 1, :]
    return _ratio((events * (without.cumsum(-1) - without / 2)).sum(-1), without.sum(-1) * events.sum(-1))


def flagged(risk: np.ndarray, threshold: float) -> np.ndarray:
    """A risk that is at the threshold but for rounding is flagged."""
    return risk >= threshold * (1 - 1e-12)


def confusion(counts: np.ndarray, flags: np.ndarray) -> dict[str, np.ndarray]:
    high, low = counts[..., flags].sum(-1), counts[..., ~flags].sum(-1)
    return {"tp": high[..., 1], "fp": high[..., 0], "fn": low[..., 1], "tn": low[..., 0]}


def of_confusion(tp: np.ndarray, fp: np.ndarray, fn: np.ndarray, tn: np.ndarray) -> dict[str, np.ndarray]:
    sensitivity, specificity = _ratio(tp, tp + fn), _ratio(tn, tn + fp)
    return {
        "sensitivity": sensitivity,
        "specificity": specificity,
        "precision": _ratio(tp, tp + fp),
        "npv": _ratio(tn, tn + fn),
        "accuracy": _ratio(tp + tn, tp + fp + fn + tn),
        "balanced_accuracy": (sensitivity + specificity) / 2,
        "f1": _ratio(2 * tp, 2 * tp + fp + fn),
        "mcc": _ratio(tp * tn - fp * fn, np.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn))),
    }


def widened(
    intervals: dict[str, list[float]], values: dict[str, np.ndarray], cells: dict[str, np.ndarray]
) -> dict[str, list[float]]:
    """`NAME_interval` for each metric, by `at_least_exact`. `cells` is the confusion matrix, counted in patients."""
    tp, fp, fn, tn = (float(cells[name]) for name in ("tp", "fp", "fn", "tn"))
    trials = {"sensitivity": tp + fn, "specificity": tn + fp, "precision": tp + fp, "npv": tn + fn}
    trials["accuracy"] = trials["event_rate"] = tp + fp + fn + tn
    found = {}
    for name, interval in intervals.items():
        if name not in ("brier", "ece", "mean_risk", "observed_expected", "calibration_slope"):
            count = trials.get(name, min(tp + fn, tn + fp))
            interval = at_least_exact(interval, float(values[name]), count, least=-1 if name == "mcc" else 0)
        found[f"{name}_interval"] = interval
    return found


def at_least_exact(interval: list[float], value: float, trials: float, *, least: float = 0) -> list[float]:
    """The bootstrap shows no uncertainty where no case went the other way. So an interval extends at least as far
    toward each end as the exact one for no failure in `trials` does (Clopper and Pearson 1934)."""
    part = 1 - 0.025 ** (1 / max(trials, 1))
    return [min(interval[0], value - part * (value - least)), max(interval[1], value + part * (1 - value))]


def wilson(rate: np.ndarray, trials: np.ndarray) -> np.ndarray:
    """The ends of the 95% interval of a proportion (Wilson 1927)."""
    pull = 1.96**2 / trials
    reach = np.sqrt(pull * rate * (1 - rate) + pull**2 / 4)
    return (np.array([rate + pull / 2 - reach, rate + pull / 2 + reach]) / (1 + pull)).clip(0, 1)


def calibration(scores: Scores, design_effect: float) -> dict[str, list[float]]:
    """By tenths of the samples, from the lowest risks up. Equal risks stay together, which can leave fewer groups."""
    risk, counts = tally(scores)
    at = counts.sum(axis=0)
    tenth = ((at.cumsum() - at / 2) / at.sum() * _CALIBRATION_BINS).astype(int).clip(max=_CALIBRATION_BINS - 1)
    sums = np.array(_by_group(risk, counts, tenth))
    total, predicted, observed = sums[:, sums[0] > 0]
    low, high = wilson(observed / total, total / design_effect)
    found = {"predicted": predicted / total, "observed": observed / total, "low": low, "high": high, "count": total}
    return {key: part.round(4).tolist() for key, part in found.items()}


def curves(scores: Scores) -> dict[str, Any]:
    if len(set(scores.label)) < 2:
        return {}
    risk, counts = tally(scores)
    false, true = _at_or_above(counts)
    kept = np.unique(np.linspace(0, len(risk) - 1, _CURVE_POINTS).round().astype(int))[::-1]
    cuts = np.arange(1, 100) / 100
    first = np.searchsorted(risk, cuts)
    gain, harm = np.append(true, 0)[first], np.append(false, 0)[first]
    edges = np.linspace(0, np.ceil(risk[-1] * 10) / 10, _RISK_BINS + 1)
    found = {
        "roc": {"fpr": np.append(0, false[kept] / false[0]), "tpr": np.append(0, true[kept] / true[0])},
        "precision_recall": {"recall": true[kept] / true[0], "precision": (true / (true + false))[kept]},
        "decision": {"threshold": cuts, "net_benefit": (gain - harm * cuts / (1 - cuts)) / counts.sum()},
        "risks": {"edges": edges, "counts": np.array([np.histogram(risk, edges, weights=row)[0] for row in counts])},
    }
    return {name: {key: part.round(4).tolist() for key, part in curve.items()} for name, curve in found.items()}


def defined(value: Any) -> float | None:
    return float(value) if np.isfinite(value) else None


def _at_or_above(counts: np.ndarray) -> np.ndarray:
    """False and true positives with each risk as the threshold."""
    return np.moveaxis(counts[..., ::-1].cumsum(-1)[..., ::-1], -2, 0)


def _by_group(risk: np.ndarray, counts: np.ndarray, group: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Samples, expected events and events in each of ten groups."""
    member, total = np.eye(_CALIBRATION_BINS)[group], counts.sum(-2)
    return total @ member, (total * risk) @ member, counts[..., 1, :] @ member


def _slope(risk: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Of a logistic regression of the label on the logit, for every tally at once. NaN where it has no finite fit."""
    total, events = counts.sum(-2), counts[..., 1, :]
    logits = logit(risk.clip(1e-12, 1 - 1e-12))
    powers = (logits - logits.mean())[:, None] ** np.arange(3)
    level = logit((events.sum(-1) + 0.5) / (total.sum(-1) + 1))
    slope = np.zeros_like(level)
    for _ in range(_NEWTON_STEPS):
        fitted = expit(level[..., None] + slope[..., None] * powers[:, 1])
        expected = total * fitted
        g0, g1 = np.moveaxis((events - expected) @ powers[:, :2], -1, 0)
        h0, h1, h2 = np.moveaxis(expected * (1 - fitted) @ powers, -1, 0)
        determinant = np.where(h0 * h2 - h1**2 > 1e-9 * h0 * h2, h0 * h2 - h1**2, np.nan)
        step = (h0 * g1 - h1 * g0) / determinant
        level, slope = level + (h2 * g0 - h1 * g1) / determinant, slope + step
        if not (np.abs(step) > 1e-3).any():
            break
    return np.where(np.abs(step) <= 1e-3, slope, np.nan)


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return part / np.where(whole == 0, np.nan, whole)
