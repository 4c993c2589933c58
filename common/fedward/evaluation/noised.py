"""What the server makes of the noised statistics. It reads nothing else, so it costs no budget."""

from typing import Any

import numpy as np
from scipy.special import expit, logit, ndtr, ndtri

from fedward.evaluation import metrics
from fedward.privacy.plan import BINS, Plan
from fedward.privacy.statistics import BIN_COUNT, BIN_EDGES, SLOPE_GAIN

TOO_FEW = "too few patients"
# An AUROC whose 95% interval is wider than this is not printed.
WIDEST_INTERVAL = 0.3
# How far off the intercept is expected to be, in logits. A correction that is mostly noise is shrunk toward none.
_INTERCEPT_PRIOR = 0.7
_DRAWS = 4000


def intercept_correction(residuals: np.ndarray, noise: float) -> float:
    """One Newton step from the mean residuals, each of which has standard deviation `noise`."""
    slope, curvature = residuals[0], max(residuals[1] / SLOPE_GAIN, noise / SLOPE_GAIN, 0.01)
    return float(np.clip(slope * curvature / (curvature**2 + (noise / _INTERCEPT_PRIOR) ** 2), -3, 3))


def from_bins(bins: np.ndarray, noise: float, patients: float, event_rate: float) -> dict[str, Any]:
    """Test metrics from the mean bins. The interval covers both the noise and the sampling of about `patients`."""
    bins = bins.reshape(2, BIN_COUNT)
    draws = _draws(bins, noise, patients)
    low, high = _interval(auroc_of_bins(draws))
    if high - low > WIDEST_INTERVAL or bins.sum(axis=1).min() <= 3 * noise * BIN_COUNT**0.5:
        return {"exact": False, "auroc": None, "note": TOO_FEW}
    mass = bins.clip(min=0)
    flagged = mass[:, ::-1].cumsum(axis=1) / mass.sum(axis=1, keepdims=True)
    edges = expit(BIN_EDGES + logit(event_rate))
    flags = np.arange(BIN_COUNT) >= BIN_COUNT // 2
    found, drawn = (metrics.of_confusion(**metrics.confusion(each, flags)) for each in (mass, draws.clip(min=0)))
    return {
        "exact": False,
        "threshold": event_rate,
        "auroc": float(auroc_of_bins(bins).clip(0, 1)),
        "auroc_interval": [max(low, 0.0), min(high, 1.0)],
        **{name: metrics.defined(value) for name, value in found.items()},
        **{f"{name}_interval": _interval(values) for name, values in drawn.items() if np.isfinite(found[name])},
        "roc": {"fpr": [0.0, *flagged[0].tolist()], "tpr": [0.0, *flagged[1].tolist()]},
        "bands": [
            {"from": start, "to": end, "observed": float(cell[1] / cell.sum()) if cell.sum() > 5 * noise else None}
            for start, end, cell in zip([0.0, *edges.tolist()], [*edges.tolist(), 1.0], mass.T, strict=True)
        ],
    }


def forecast(plan: Plan, *, patients: int, sites: int, test_share: float, event_rate: float) -> float:
    """The width of the AUROC's interval, for equal sites and a model whose AUROC is 0.75."""
    gap = 2**0.5 * ndtri(0.75)
    edges = np.array([-np.inf, *BIN_EDGES, np.inf])
    bins = np.diff(ndtr(edges / gap + np.array([[gap / 2], [-gap / 2]]))) * [[1 - event_rate], [event_rate]]
    tested = max(patients * test_share, 1)
    low, high = _interval(auroc_of_bins(_draws(bins, plan[BINS].noise * sites**0.5 / tested, tested)))
    return min(high - low, 1.0)


def _draws(bins: np.ndarray, noise: float, patients: float) -> np.ndarray:
    mass = bins.clip(min=0)
    spread = np.sqrt(noise**2 + mass * mass.sum() / max(patients, 1))
    return np.random.default_rng(0).normal(bins, spread, (_DRAWS, *bins.shape))


def _interval(values: np.ndarray) -> list[float]:
    return np.nanquantile(values, [0.025, 0.975]).tolist()


def auroc_of_bins(bins: np.ndarray) -> np.ndarray:
    return np.nan_to_num(metrics.auroc(bins))
