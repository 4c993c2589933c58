"""From exact results to the figures of summary.json."""

from typing import Any

import numpy as np
from scipy.special import expit
from sklearn import metrics

from fedward.evaluation.exact import COHORT, Results, Scores
from fedward.study.schema import Study, VerticalStudy

_CALIBRATION_BINS = 10
_CURVE_POINTS = 200


def summarise(study: Study, results: Results) -> dict[str, Any]:
    """`test`, `cohort`, and for a vertical study `views`."""
    whole = next(iter(results.scores.values()))
    summary: dict[str, Any] = {
        "test": {"exact": True, **measure(whole, study.event_rate), **curves(whole)},
        "cohort": {
            part: dict(zip(COHORT, map(int, counts), strict=True))
            for part, counts in zip(("training", "test"), results.cohort, strict=True)
        },
    }
    if isinstance(study, VerticalStudy):
        summary["views"] = [
            view._asdict()
            | measure(scores, study.event_rate)
            | {"attention": dict(zip(study.modalities, (total / max(scores.count.sum(), 1)).tolist(), strict=True))}
            for (view, scores), total in zip(results.scores.items(), results.attention, strict=True)
        ]
    return summary


def measure(scores: Scores, threshold: float) -> dict[str, Any]:
    label, logit, count = scores
    if len(set(label)) < 2:
        return {"auroc": None, "note": "the test set does not have both outcomes"}
    risk = expit(logit)
    tn, fp, fn, tp = metrics.confusion_matrix(label, risk >= threshold, sample_weight=count).ravel().tolist()
    total, predicted, observed = _calibration(scores)
    return {
        "auroc": float(metrics.roc_auc_score(label, logit, sample_weight=count)),
        "auprc": float(metrics.average_precision_score(label, logit, sample_weight=count)),
        "brier": float(metrics.brier_score_loss(label, risk, sample_weight=count)),
        "ece": float(np.average(np.abs(predicted - observed), weights=total)),
        "sensitivity": tp / (tp + fn),
        "specificity": tn / (tn + fp),
        "precision": tp / (tp + fp) if tp + fp else None,
        "f1": 2 * tp / (2 * tp + fp + fn),
        "confusion": {"tp": int(tp), "fp": int(fp), "fn": int(fn), "tn": int(tn)},
    }


def curves(scores: Scores) -> dict[str, Any]:
    if len(set(scores.label)) < 2:
        return {}
    fpr, tpr, _ = metrics.roc_curve(scores.label, scores.logit, sample_weight=scores.count)
    kept = np.unique(np.linspace(0, len(fpr) - 1, _CURVE_POINTS).round().astype(int))
    total, predicted, observed = _calibration(scores)
    return {
        "roc": {"fpr": fpr[kept].round(4).tolist(), "tpr": tpr[kept].round(4).tolist()},
        "calibration": {"predicted": predicted.tolist(), "observed": observed.tolist(), "count": total.tolist()},
    }


def _calibration(scores: Scores) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Samples, mean risk and event rate in each tenth of risk that is not empty."""
    risk = expit(scores.logit)
    band = np.minimum(risk * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(int)
    total, predicted, observed = (np.bincount(band, scores.count * value) for value in (1, risk, scores.label))
    used = total > 0
    return total[used], predicted[used] / total[used], observed[used] / total[used]
