"""95% intervals from the Poisson bootstrap: in a replicate, each patient counts a Poisson(1) number of times."""

from collections.abc import Iterable, Iterator

import numpy as np
from scipy import sparse
from scipy.special import expit, logit, ndtr, stdtrit

from fedward.reports.metrics import (
    Scores,
    auroc,
    calibration_gaps,
    confusion,
    flagged,
    of_tallies,
    patients_by_outcome,
    tally,
    widened,
)

REPLICATES = 1000
FEW = 200
# The edges of four risk bands, as logits around the study's event rate.
BAND_EDGES = np.array([-0.75, 0.0, 0.75])
BANDS = len(BAND_EDGES) + 1
# What travels in the exact sum: replicates of the four risk bands by outcome.
POOLED = (FEW, 2, BANDS)
# And the pairs of the within-site AUROC, with their replicates.
PAIRS = (1 + FEW, 2)
# Fewer patients than this give no honest interval, and their replicates could be taken apart into each one's bands.
FEWEST_PATIENTS = 10
_LEVELS = 1024
_DRAWS_AT_ONCE = 2_000_000

Intervals = dict[str, list[float]]


def intervals(scores: Scores, patient: np.ndarray, threshold: float, *, few: bool = False) -> Intervals:
    """`NAME_interval` for each metric. `patient` numbers each sample's patient from 0. `few` replicates are quicker."""
    if patient.max() + 1 < FEWEST_PATIENTS:
        return {}
    level = _levels(scores, threshold)
    risk = np.bincount(level, expit(scores.logit)) / np.bincount(level)
    drawn = _resample(scores, level, len(risk), patient, FEW if few else REPLICATES, np.random.default_rng(0))
    return _of_replicates(risk, drawn, scores, patients_by_outcome(scores.label, patient), threshold)


def band_replicates(scores: Scores, patient: np.ndarray, event_rate: float, seed: int) -> np.ndarray:
    """A site's part of the pooled bootstrap. `seed` must be secret, and the same if the question is asked again.

    Beyond the histogram, the sum over sites shows how the eight counts vary together: how often the samples of one
    patient share a band and outcome. A small site resamples its samples one by one, which shows nothing of that.
    """
    if not len(patient):
        return np.zeros(POOLED)
    band, unit = _band(expit(scores.logit), event_rate), _units(patient)
    return np.concatenate([*_resample(scores, band, BANDS, unit, POOLED[0], np.random.default_rng(seed))])


def pair_replicates(scores: Scores, patient: np.ndarray, seed: int) -> np.ndarray:
    """A site's part of the within-site AUROC, [1 + FEW, 2]: as it is, then in each replicate of `band_replicates`.

    The columns are concordant less discordant pairs, and all pairs, each over the site's samples (van Elteren 1960).
    """
    if not len(patient):
        return np.zeros(PAIRS)
    level = _levels(scores, 0.5)
    drawn = _resample(scores, level, level.max() + 1, _units(patient), FEW, np.random.default_rng(seed))
    return np.vstack([_pairs(tally(scores)[1]), *map(_pairs, drawn)]) / scores.count.sum()


def pooled_intervals(
    scores: Scores, replicates: np.ndarray, event_rate: float, threshold: float, patients: np.ndarray | None = None
) -> Intervals:
    """Each band's count comes from the sites' replicates. Within a band, scores are reweighted one by one.

    They vary as much as their band does, which holds the effect of repeated samples and of censoring weights.
    """
    risk, counts = tally(scores)
    band = _band(risk, event_rate)
    dispersion = np.maximum(replicates.var(axis=0) / np.maximum(replicates.mean(axis=0), 1e-12), 1)
    drawn = np.random.default_rng(0).gamma(counts / dispersion[:, band], size=(len(replicates), *counts.shape))
    scale = replicates / np.maximum(drawn @ np.eye(BANDS)[band], 1e-300)
    patients = counts.sum(axis=1) if patients is None else patients
    return _of_replicates(risk, [drawn * scale[..., band]], scores, patients, threshold)


def percentiles(values: np.ndarray, rarer: float) -> list[float]:
    """Expanded for the few patients with the `rarer` outcome, as a t interval is (Hesterberg 2015)."""
    rarer = max(rarer, 2)
    tail = ndtr(stdtrit(rarer - 1, 0.025) * np.sqrt(rarer / (rarer - 1)))
    return np.quantile(values, [tail, 1 - tail], method="weibull").tolist()


def design_effect(replicates: np.ndarray) -> float:
    """How many times the variance of an event rate within a risk band is that of independent, unweighted samples."""
    events, total = replicates[:, 1], replicates.sum(axis=1)
    rate = events.sum(axis=0) / np.maximum(total.sum(axis=0), 1e-12)
    independent = total.mean(axis=0) @ (rate * (1 - rate))
    return max(float((events - rate * total).var(axis=0).sum() / independent), 1.0) if independent > 0 else 1.0


def _pairs(counts: np.ndarray) -> np.ndarray:
    """[..., 2]: of the pairs of one sample with the event and one without, concordant less discordant, and all."""
    pairs = counts.sum(axis=-1).prod(axis=-1)
    return np.stack([np.nan_to_num(2 * auroc(counts) - 1) * pairs, pairs], axis=-1)


def _of_replicates(
    levels: np.ndarray, drawn: Iterable[np.ndarray], scores: Scores, patients: np.ndarray, threshold: float
) -> Intervals:
    """From batches of tallies at the risks in `levels`. A metric that is undefined in over 5% of them gets none."""
    risk, counts = tally(scores)
    gaps, values = calibration_gaps(risk, counts), of_tallies(risk, counts, threshold)
    parts, drifts, found = [], [], {}
    for batch in drawn:
        parts.append(of_tallies(levels, batch, threshold))
        drifts.append(np.abs(calibration_gaps(levels, batch) - gaps).sum(-1))
    for name in values:
        own = np.concatenate([part[name] for part in parts])
        if np.isfinite(own).mean() >= 0.95:
            found[name] = percentiles(own[np.isfinite(own)], patients.min())
    if "ece" in found:  # sampling inflates it, by at most the sum of the errors in its gaps
        found["ece"][0] = max(float(values["ece"] - np.nanquantile(np.concatenate(drifts), 0.95)), 0.0)
    in_patients = counts * (patients / np.maximum(counts.sum(axis=1), 1))[:, None]
    return widened(found, values, confusion(in_patients, flagged(risk, threshold)))


def _units(patient: np.ndarray) -> np.ndarray:
    return patient if patient.max() + 1 >= FEWEST_PATIENTS else np.arange(len(patient))


def _levels(scores: Scores, threshold: float) -> np.ndarray:
    """Each score's rank. Among many, neighbours are merged, but never across the threshold."""
    logits, level = np.unique(scores.logit, return_inverse=True)
    if len(logits) <= _LEVELS:
        return level
    merged = level * _LEVELS // len(logits) + flagged(expit(scores.logit), threshold)
    return np.unique(merged, return_inverse=True)[1]


def _band(risk: np.ndarray, event_rate: float) -> np.ndarray:
    return np.searchsorted(expit(BAND_EDGES + logit(event_rate)), risk, side="right")


def _resample(
    scores: Scores, level: np.ndarray, levels: int, unit: np.ndarray, replicates: int, random: np.random.Generator
) -> Iterator[np.ndarray]:
    """Tallies, [some replicates, 2, levels], a batch at a time."""
    units = int(unit.max()) + 1
    own = sparse.csr_array((scores.count, (unit, level + levels * scores.label.astype(int))), (units, 2 * levels))
    batch = max(1, _DRAWS_AT_ONCE // units)
    for start in range(0, replicates, batch):
        yield (random.poisson(1, (min(batch, replicates - start), units)) @ own).reshape(-1, 2, levels)
