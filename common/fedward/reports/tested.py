"""Some test samples with a yes or no each: all of them, a subgroup, or those whose outcome by a horizon is known."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from fedward.reports import bootstrap, metrics, survival
from fedward.reports.metrics import Scores
from fedward.samples import Samples

COUNTS = ("patients", "samples", "events")
# Scores closer than this many logits count as tied, once they are pooled.
FINE, COARSE = 1 / 512, 1 / 32
# The histogram covers this many logits on each side of the threshold.
_RANGE = 12
# Sums that are not whole numbers are sent as multiples of this.
UNIT = 1 / 128
FEW_AT_ONE_SITE = "too few sites have test cases of both outcomes"


@dataclass(frozen=True)
class Tested:
    """Under censoring, `scores` has only the samples whose outcome is known, and they stand for the rest."""

    scores: Scores  # the model's own logits, which for time to event are those of the last horizon
    counts: np.ndarray  # COUNTS, with the censored samples
    known: np.ndarray  # [samples and patients, without and with the event]
    rarer: np.ndarray  # the samples and the patients with a site's rarer outcome
    totals: np.ndarray  # [the weights and their squares, without and with the event]
    replicates: np.ndarray  # bootstrap.POOLED
    pairs: np.ndarray  # bootstrap.PAIRS
    patient: np.ndarray | None = None  # of each score, unless they are pooled

    @classmethod
    def of(
        cls, samples: Samples, logits: np.ndarray, horizon: float | None, event_rate: float, seed: int | None = None
    ) -> Self:
        """What is to be pooled needs a secret `seed` for its replicates."""
        label, weight = samples.label, np.ones(len(samples))
        if samples.follow_up is not None and horizon:
            label, weight = survival.at_horizon(samples.follow_up, horizon)
        counts, kept = np.array([samples.keys["patient_id"].nunique(), len(samples), label.sum()]), weight > 0
        scores, patient = Scores(label[kept], logits[kept], weight[kept]), pd.factorize(samples.patients()[kept])[0]
        known = np.array([np.bincount(scores.label, minlength=2), metrics.patients_by_outcome(scores.label, patient)])
        replicates, pairs = np.zeros(bootstrap.POOLED), np.zeros(bootstrap.PAIRS)
        if seed is not None:
            replicates = bootstrap.band_replicates(scores, patient, event_rate, seed)
            pairs = bootstrap.pair_replicates(scores, patient, seed)
        totals = np.array([np.bincount(scores.label, scores.count**power, 2) for power in (1, 2)])
        return cls(scores, counts, known, known.min(axis=1), totals, replicates, pairs, patient)

    def pack(self, threshold: float, resolution: float, unit: float) -> np.ndarray:
        """A vector that can be summed over sites. The threshold is an edge, so pooling flags the same samples."""
        (label, logits, weight), bins = self.scores, _bins(resolution)
        cell = ((np.nan_to_num(logits) - logit(threshold) + _RANGE) / resolution).clip(0, bins - 1)
        cell = np.where(metrics.flagged(expit(logits), threshold), cell.clip(min=bins // 2), cell).astype(int)
        histogram = np.bincount(cell + bins * label.astype(int), weight, 2 * bins)
        weighted = [part / unit for part in (histogram, self.totals, self.replicates)]
        parts = *weighted, self.pairs / UNIT, self.counts, self.known, self.rarer
        return np.concatenate([part.ravel() for part in parts])

    @staticmethod
    def packed_length(resolution: float) -> int:
        return sum(map(math.prod, _shapes(resolution)))

    @classmethod
    def unpack(cls, vector: np.ndarray, threshold: float, resolution: float, unit: float) -> Self:
        shapes = _shapes(resolution)
        parts = np.split(vector, np.cumsum([math.prod(shape) for shape in shapes[:-1]]))
        histogram, totals, replicates, pairs, counts, known, rarer = map(np.reshape, parts, shapes)
        label, cell = np.nonzero(histogram > 0)
        scores = Scores(label, logit(threshold) - _RANGE + (cell + 0.5) * resolution, histogram[label, cell] * unit)
        return cls(scores, counts, known, rarer, totals * unit, replicates * unit, pairs * UNIT)

    def counted(self) -> dict[str, int]:
        return dict(zip(COUNTS, map(int, self.counts), strict=True))

    def shifted(self, offset: float) -> Scores:
        return self.scores._replace(logit=self.scores.logit + offset)

    def figures(self, threshold: float, event_rate: float, offset: float = 0, *, few: bool = False) -> dict[str, Any]:
        """Each metric and its interval. `offset` leads from the logits to those of this horizon."""
        scores, patients = self.shifted(offset), self.known[1]
        found = metrics.measure(scores, threshold, patients)
        if found["auroc"] is None:
            return found
        if self.patient is not None:
            return found | bootstrap.intervals(scores, self.patient, threshold, few=few)
        if self.replicates.any() and self.counts[0] >= bootstrap.FEWEST_PATIENTS:
            centre = expit(logit(event_rate) + offset)
            found |= bootstrap.pooled_intervals(scores, self.replicates, centre, threshold, patients)
        return found

    def calibration(self, event_rate: float, offset: float = 0) -> dict[str, list[float]]:
        replicates = self.replicates
        if self.patient is not None:
            replicates = bootstrap.band_replicates(self.scores, self.patient, event_rate, 0)
        return metrics.calibration(self.shifted(offset), bootstrap.design_effect(replicates))

    def within_sites(self) -> dict[str, Any]:
        """The AUROC among pairs of samples from one site, which gains nothing from differences between sites."""
        if not metrics.enough(*self.rarer):
            return {"auroc": None, "note": FEW_AT_ONE_SITE}
        lead, pairs = self.pairs[self.pairs[:, 1] > 0].T
        auroc, *drawn = (0.5 + lead / pairs / 2).clip(0, 1).tolist()
        if self.counts[0] < bootstrap.FEWEST_PATIENTS or len(drawn) < 0.95 * bootstrap.FEW:
            return {"auroc": auroc}
        rarer = float(self.rarer[1])
        interval = metrics.at_least_exact(bootstrap.percentiles(np.array(drawn), rarer), auroc, rarer)
        return {"auroc": auroc, "auroc_interval": interval}


def _bins(resolution: float) -> int:
    return int(2 * _RANGE / resolution)


def _shapes(resolution: float) -> list[tuple[int, ...]]:
    return [(2, _bins(resolution)), (2, 2), bootstrap.POOLED, bootstrap.PAIRS, (len(COUNTS),), (2, 2), (2,)]
