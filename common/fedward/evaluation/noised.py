"""What the server makes of the noised score bins. It reads nothing else, so it costs no budget."""

from typing import Any

import numpy as np
from scipy.special import expit, logit, ndtr, ndtri

from fedward.evaluation import metrics
from fedward.privacy.plan import BINS, Plan
from fedward.privacy.statistics import BIN_COUNT, BIN_EDGES, counted_samples
from fedward.study.schema import Study

TOO_FEW = "too few patients"
ABANDONED = "the key holder was lost, and under shared noise a sum is not made twice"
# An AUROC whose 95% interval is wider than this is not printed.
WIDEST_INTERVAL = 0.3
_DRAWS = 4000
# Patients have unequal numbers of samples, which raises the sampling variance by about this factor.
_UNEVEN = 1.5
# What the order within the bands adds to the AUROC is estimated, with this relative error.
_ESTIMATE_ERROR = 0.35


def without_figures(why: str) -> dict[str, Any]:
    return {"exact": False, "auroc": None, "note": why}


def from_bins(bins: np.ndarray, noise: float, patients: float, event_rate: float) -> dict[str, Any]:
    """Test metrics from the mean bins. The interval covers both the noise and the sampling of about `patients`."""
    bins = bins.reshape(2, BIN_COUNT)
    draws = _draws(bins, noise, patients)
    low, high = _auroc_interval(bins, draws)
    if high - low > WIDEST_INTERVAL or bins.sum(axis=1).min() <= 3 * noise * BIN_COUNT**0.5:
        return without_figures(TOO_FEW)
    mass = bins.clip(min=0)
    flagged = mass[:, ::-1].cumsum(axis=1) / mass.sum(axis=1, keepdims=True)
    edges = expit(BIN_EDGES + logit(event_rate))
    flags = np.arange(BIN_COUNT) >= BIN_COUNT // 2
    found, drawn = (metrics.of_confusion(**metrics.confusion(each, flags)) for each in (mass, draws.clip(min=0)))
    return {
        "exact": False,
        "threshold": event_rate,
        "auroc": float((auroc_of_bins(bins) + _within_bands(bins, auroc_of_bins(bins))).clip(0, 1)),
        "auroc_interval": [max(low, 0.0), min(high, 1.0)],
        **{name: metrics.defined(value) for name, value in found.items()},
        **{f"{name}_interval": _interval(values) for name, values in drawn.items() if np.isfinite(found[name])},
        "roc": {"fpr": [0.0, *flagged[0].tolist()], "tpr": [0.0, *flagged[1].tolist()]},
        "bands": [
            {"from": start, "to": end, "observed": float(cell[1] / cell.sum()) if cell.sum() > 5 * noise else None}
            for start, end, cell in zip([0.0, *edges.tolist()], [*edges.tolist(), 1.0], mass.T, strict=True)
        ],
    }


def forecast(study: Study, plan: Plan, *, patients: int, sites: int) -> float:
    """The width of the AUROC's interval, for equal sites and a model whose AUROC is 0.75."""
    gap, rate = 2**0.5 * ndtri(0.75), study.event_rate
    edges = np.array([-np.inf, *BIN_EDGES, np.inf])
    bins = np.diff(ndtr(edges / gap + np.array([[gap / 2], [-gap / 2]]))) * [[1 - rate], [rate]]
    tested, sizes = max(patients * study.split.test, 1), [patients * (1 - study.split.test) / sites] * sites
    bins *= study.privacy.samples_per_patient / counted_samples(study, plan, BINS, list(study.blocks())[-1], sizes)
    noise = plan[BINS].noise * plan.noise_factor(np.ones(sites)) / tested
    low, high = _auroc_interval(bins, _draws(bins, noise, tested))
    return min(high - low, 1.0)


def _auroc_interval(bins: np.ndarray, draws: np.ndarray) -> list[float]:
    banded = auroc_of_bins(draws)
    return _interval(banded + _within_bands(bins, banded) * np.random.default_rng(1).normal(1, _ESTIMATE_ERROR, _DRAWS))


def _within_bands(bins: np.ndarray, banded: np.ndarray) -> np.ndarray:
    """What ties within a band take from an AUROC, if the two outcomes' scores are normal and equally spread.

    For each distance between the two, the bands are cut where they hold the shares of samples that `bins` shows.
    """
    mass = bins.clip(min=0) + 1e-9
    rates, below = mass.sum(axis=1) / mass.sum(), mass.sum(axis=0).cumsum()[:-1] / mass.sum()
    gaps, scores = np.linspace(0, 6, 61), np.linspace(-5, 11, 321)
    ranked = []
    for gap in gaps:
        means = np.array([[0], [gap]])
        cuts = np.interp(below, rates @ ndtr(scores - means), scores)
        ranked.append(auroc_of_bins(np.diff(ndtr(cuts - means), prepend=0, append=1)))
    lost = np.interp(np.maximum(banded, 1 - banded), ranked, ndtr(gaps / 2**0.5) - ranked)
    return np.sign(banded - 0.5) * lost


def _draws(bins: np.ndarray, noise: float, patients: float) -> np.ndarray:
    mass = bins.clip(min=0)
    spread = np.sqrt(noise**2 + _UNEVEN * mass * mass.sum() / max(patients, 1))
    return np.random.default_rng(0).normal(bins, spread, (_DRAWS, *bins.shape))


def _interval(values: np.ndarray) -> list[float]:
    return np.nanquantile(values, [0.025, 0.975]).tolist()


def auroc_of_bins(bins: np.ndarray) -> np.ndarray:
    return np.nan_to_num(metrics.auroc(bins))
