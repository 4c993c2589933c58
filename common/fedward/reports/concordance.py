"""The AUROC or the concordance, from the steps of the rank statistic (privacy/queries/ranks.py)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedward.privacy.queries.ranks import RANK_DEVIATION, SQUARE_GAIN, TERM_GAIN, Step
from fedward.privacy.working_model import WorkingModel
from fedward.reports.answers import Answer, Estimate
from fedward.reports.outline import Outline, design_effect

# How far the concordance may be from a calibrated model's.
_START_ERROR = 0.15
_STARTS = (0.05, 0.985)
# A step misses by this part of its length, and a long one by more. The pairs of time to event are less well known.
_MISS, _LONG_MISS, _TIMED_MISS = 0.1, 0.6, 0.2
# The clip rises until the noise is this part of the sampling error.
_QUIET = 0.5
# The sampling variance at a concordance of c goes about as c (1 - c) to this power.
_POWER = 1.2
# The pooled AUROC's lead rests on approximate ranks, which are off by about this part of it.
_GAP_ERROR = 0.2


class Concordance(NamedTuple):
    """`sampling` is the sampling variance as it would be at a concordance of one half, and `noise` all the rest."""

    value: float
    noise: float
    sampling: float

    def variance(self, at: np.ndarray | float) -> np.ndarray:
        return self.noise + self.sampling * _relative(at)

    def interval(self) -> list[float]:
        """The concordances that the estimate is within 1.96 standard deviations of, as in Wilson's interval."""
        candidates = np.append(np.linspace(0, 1, 4001), value := np.clip(self.value, 0, 1))
        kept = candidates[(candidates - value) ** 2 <= 1.96**2 * self.variance(candidates)]
        return [float(kept.min()), float(kept.max())]


def start(outline: Outline, answers: Sequence[Answer]) -> float:
    """Where the next step begins."""
    found = Estimate(outline.calibrated_concordance(), _START_ERROR**2)
    if answers:
        so_far = within_sites(outline, answers)
        found = found.with_others(Estimate(so_far.value, so_far.noise))
    return float(np.clip(found.value, *_STARTS))


def next_step(outline: Outline, concordance: float, noise: float) -> Step:
    """`noise` is that of the sum."""
    model, effect = WorkingModel(outline.shares, concordance), design_effect(outline.limit).value
    # One sample's term is never clipped, nor a patient's unless that lessens noise that matters.
    least = model.largest_term * max(1 / outline.limit, 1.3 * effect**1.5)
    quiet = _QUIET * np.sqrt(outline.mass.value * model.variance * effect) / max(noise, 1e-9)
    clip = min(max(least, quiet), model.largest_term * (1.5 if len(outline.sizes) > 1 and quiet > least else 1))
    between = outline.rate_variance.value / (outline.rate.value * (1 - outline.rate.value))
    deviation = outline.deviation * outline.within_sites / np.sqrt(1 + (model.deviation**2 - 1) * (1 - between))
    return Step(model.concordance, deviation, clip, outline.anchors, outline.shares)


def within_sites(outline: Outline, answers: Sequence[Answer]) -> Concordance:
    """The steps are averaged by their precision. They share their sampling error, and the errors of the outline."""
    steps, mass, rate = [Step.of(answer.public) for answer in answers], outline.mass, outline.rate
    binomial, model = rate.value * (1 - rate.value), WorkingModel(outline.shares, steps[-1].concordance)
    within = 1 - outline.rate_variance.value / binomial
    pairs = mass.value * model.pairs * within
    starts, clips = np.array([(step.concordance, step.clip) for step in steps]).T
    terms, squares = np.transpose([answer.total for answer in answers]) * [clips / TERM_GAIN, clips**2 / SQUARE_GAIN]
    noises = np.array([answer.noise for answer in answers]) * clips

    # A site's model has the wrong event rate, which is squared in the sum, and multiplies the error in its mean rank.
    anchors, sizes = steps[-1].anchors, outline.sizes
    share, (rate_error, rank_error), (trust, _, _) = sizes / sizes.sum(), anchors.errors(sizes), anchors.trust(sizes)
    apart = outline.rate_variance.value + max((rate.value - anchors.rate) ** 2 - rate.variance, 0)
    misplaced = (1 - trust) ** 2 * apart + (trust * rate_error) ** 2
    found = starts + terms / pairs + (starts - 0.5) * (share @ misplaced) / binomial / within
    rank_variance = np.minimum(rank_error / anchors.rank_deviation, 1) ** 2 + (trust > 0) / sizes
    of_sites = share**2 @ (misplaced * rank_variance) * RANK_DEVIATION**2 / (binomial * within) ** 2

    relative = (mass.variance / mass.value**2) + rate.variance * ((1 - 2 * rate.value) / binomial) ** 2
    relative += _MISS**2 + bool(outline.study.horizons) * _TIMED_MISS**2
    variances, value = (noises / TERM_GAIN / pairs) ** 2, found[-1]
    for _ in range(3):
        missed = np.abs(value - starts) * np.sqrt(relative + (_LONG_MISS * (value - starts)) ** 2)
        weights = 1 / (variances + np.maximum(missed**2 - relative * variances, 0) + 1e-8)
        value = (weights := weights / weights.sum()) @ found
    noise = weights**2 @ variances + of_sites + (weights @ (np.sign(value - starts) * missed)) ** 2
    noise += ((value - 0.5) * (share @ (1 - trust) ** 2) / binomial / within) ** 2 * outline.rate_variance.variance

    effect, expected = design_effect(outline.limit), mass.value * model.variance * within
    sampling = Estimate(expected * effect.value, expected**2 * effect.variance)
    error = weights**2 @ (noises * clips / SQUARE_GAIN) ** 2 + 8 * sampling.value**2 / pairs / 10
    sampling = sampling.with_others(Estimate(weights @ squares, error))
    total = max(sampling.value + sampling.variance**0.5 / 2, expected / outline.limit / 2)
    at = np.clip(weights @ starts, *_STARTS)
    return Concordance(float(value), float(noise), float(total / pairs**2 / _relative(at)))


def pooled(outline: Outline, within: Concordance) -> Concordance:
    """The AUROC over all pairs. The covariance of outcome and rank has a part within sites and one between them."""
    binomial, between = outline.rate.value * (1 - outline.rate.value), outline.rate_and_rank
    kept = (1 - outline.rate_variance.value / binomial) * outline.within_sites
    factor = RANK_DEVIATION / outline.rank_deviation / binomial
    value = 0.5 + (within.value - 0.5) * kept + between.value * factor
    doubt = outline.rate.variance * ((1 - 2 * outline.rate.value) / binomial) ** 2 + _GAP_ERROR**2
    noise = kept**2 * within.noise + factor**2 * (between.variance + between.value**2 * doubt)
    return Concordance(value, noise, within.sampling * kept**0.5)


def _relative(concordance: np.ndarray | float) -> np.ndarray:
    return np.asarray((4 * concordance * (1 - concordance)) ** _POWER)
