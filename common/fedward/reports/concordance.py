"""The AUROC or the concordance, from the steps of the rank statistic (privacy/queries/ranks.py)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from fedward.privacy.queries.ranks import RANK_DEVIATION, SQUARE_GAIN, TERM_GAIN, Anchors, Step
from fedward.privacy.working_model import WorkingModel, with_rate
from fedward.reports.answers import Answer, Estimate
from fedward.reports.outline import Outline, design_effect

# How far the concordance may be from a calibrated model's.
_START_ERROR = 0.15
_STARTS = (0.05, 0.985)
# A step misses by this part of its length, and a long one by more. The pairs of time to event are less well known.
_MISS, _LONG_MISS, _TIMED_MISS = 0.1, 0.6, 0.2
# The clip rises until the noise is this part of the sampling error.
_QUIET = 0.5
_CLIP_BIAS = 0.002
# What the working models may miss, for each part of the outcome's variance that lies between sites.
_MISFIT = 0.025
# The sampling variance at a concordance of c goes about as c (1 - c) to this power.
_POWER = 1.2
# It is itself estimated, from clipped terms, so it is raised by this factor.
_MARGIN = 1.25
# The pooled AUROC's lead rests on approximate ranks, which are off by about this part of it.
_GAP_ERROR = 0.2
# An interval is rounded outward to this.
_STEP = 1e-4


class Concordance(NamedTuple):
    """`sampling` is the sampling variance as it would be at a concordance of one half, and `noise` all the rest."""

    value: float
    noise: float
    sampling: float

    def variance(self, at: np.ndarray | float) -> np.ndarray:
        return self.noise + self.sampling * _relative(at)

    def interval(self) -> list[float]:
        """The concordances that the estimate is within 1.96 standard deviations of, as in Wilson's interval."""
        candidates = np.append(np.arange(0, 1, _STEP), value := np.clip(self.value, 0, 1))
        kept = candidates[(candidates - value) ** 2 <= 1.96**2 * self.variance(candidates)]
        return [max(float(kept.min()) - _STEP, 0), min(float(kept.max()) + _STEP, 1)]


def start(outline: Outline, answers: Sequence[Answer]) -> float:
    """Where the next step begins."""
    found = Estimate(outline.calibrated_concordance(), _START_ERROR**2)
    if answers:
        so_far = within_sites(outline, answers)
        found = found.with_others(Estimate(so_far.value, so_far.noise))
    return float(np.clip(found.value, *_STARTS))


def next_step(outline: Outline, concordance: float, noise: float) -> Step:
    """`noise` is that of the sum."""
    model, effect = WorkingModel(outline.shares, concordance), design_effect(outline.study, outline.limit).value
    between = outline.rate_variance.value / (outline.rate.value * (1 - outline.rate.value))
    # A patient's term is clipped only where that lessens noise that matters. Unusual sites have larger terms.
    least = model.clip_for(_CLIP_BIAS) * min(max(1.1 / outline.limit, 1.3 * effect**1.5), 1)
    least *= 1 + 0.7 * between / outline.limit
    quiet = _QUIET * np.sqrt(outline.mass.value * model.variance * effect) / max(noise, 1e-9)
    clip = min(max(least, quiet), model.largest_term * (1.5 if len(outline.sizes) > 1 and quiet > least else 1))
    deviation = outline.deviation * outline.within_sites / np.sqrt(1 + (model.deviation**2 - 1) * (1 - between))
    return Step(model.concordance, deviation, clip, outline.anchors, outline.shares)


def within_sites(outline: Outline, answers: Sequence[Answer]) -> Concordance:
    """The steps are averaged by their precision. They share their sampling error, and the errors of the outline."""
    steps, mass, rate = [Step.of(answer.public) for answer in answers], outline.mass, outline.rate
    model = WorkingModel(outline.shares, steps[-1].concordance)
    within, correction = _of_sites(outline, model, steps[-1].anchors)
    pairs = mass.value * model.pairs * within
    starts, clips = np.array([(step.concordance, step.clip) for step in steps]).T
    terms, squares = np.transpose([answer.total for answer in answers]) * [clips / TERM_GAIN, clips**2 / SQUARE_GAIN]
    noises = np.array([answer.noise for answer in answers]) * clips
    found, variances = starts + terms / pairs + correction.value, (noises / TERM_GAIN / pairs) ** 2

    # The pairs are known only roughly, so a step is off in proportion to its length.
    relative = mass.variance / mass.value**2 + _MISS**2 + (_TIMED_MISS**2 if outline.study.horizons else 0)
    relative += rate.variance * ((1 - 2 * rate.value) / (rate.value * (1 - rate.value))) ** 2
    value = found[-1]
    for _ in range(3):
        missed = (value - starts) * np.sqrt(relative + (_LONG_MISS * (value - starts)) ** 2)
        weights = 1 / (variances + np.maximum(missed**2 - relative * variances, 0) + 1e-8)
        weights /= weights.sum()
        value = weights @ found
    noise = weights**2 @ variances + (weights @ missed) ** 2 + correction.variance

    effect, expected = design_effect(outline.study, outline.limit), mass.value * model.variance * within
    sampling = Estimate(expected * effect.value, expected**2 * effect.variance)
    error = weights**2 @ (noises * clips / SQUARE_GAIN) ** 2 + sampling.value**2 / pairs
    sampling = sampling.with_others(Estimate(weights @ squares, error))
    total = _MARGIN * max(sampling.value, 0.7 * expected / outline.limit)
    return Concordance(float(value), float(noise), float(total / pairs**2 / _relative(weights @ starts)))


def pooled(outline: Outline, within: Concordance) -> Concordance:
    """The AUROC over all pairs. The covariance of outcome and logit has a part within sites and one between them."""
    binomial, between = outline.rate.value * (1 - outline.rate.value), outline.rate_and_rank
    inside = binomial - outline.rate_variance.value

    def of(auroc: float, covariance: float) -> float:
        gap = ndtri(np.clip(auroc, 0.001, 0.999)) * (2 * inside) ** 0.5
        whole = gap / np.hypot(1, gap) * inside**0.5 * outline.within_sites + covariance / outline.rank_deviation
        correlation = np.clip(whole / binomial**0.5, -0.99, 0.99)
        return float(ndtr(correlation / np.sqrt(2 * binomial * (1 - correlation**2))))

    own, error = float(np.clip(within.value, 0, 1)), within.noise**0.5
    doubt = np.hypot(between.variance**0.5, _GAP_ERROR * between.value)
    moves = [of(own + error, between.value) - of(own - error, between.value)]
    moves.append(of(own, between.value + doubt) - of(own, between.value - doubt))
    return Concordance(of(own, between.value), float(np.square(moves).sum() / 4), within.sampling * inside / binomial)


def _of_sites(outline: Outline, model: WorkingModel, anchors: Anchors) -> tuple[float, Estimate]:
    """The part of the pairs that is left within sites, and what to add for the errors in the sites' working models.

    The errors in a site's event rate and mean logit are each squared in the sum, and their product adds noise.
    """
    sizes, rate, between = outline.sizes, outline.rate, outline.rate_variance
    share, (rate_error, rank_error) = sizes / sizes.sum(), anchors.errors(sizes)
    of_rate, of_rank, _ = anchors.trust(sizes)
    apart = between.value + max((rate.value - anchors.rate) ** 2 - rate.variance, 0)
    rates = (1 - of_rate) ** 2 * apart + (of_rate * rate_error) ** 2
    ranks = ((1 - of_rank) ** 2 * anchors.rank_variance + (of_rank * rank_error) ** 2) / anchors.rank_deviation**2

    step, signs = min(rate.value, 1 - rate.value) / 2, (1, -1)
    others = [WorkingModel(with_rate(outline.shares, rate.value + sign * step), model.concordance) for sign in signs]
    within = 1 - between.value * (1 - np.mean([other.pairs for other in others]) / model.pairs) / step**2
    pairs = model.pairs * within
    by_rate = -np.mean([model.mean_term(other) for other in others]) / step**2 / pairs
    shift = model.deviation * np.sqrt(share @ ranks + share @ (of_rank**2 / sizes))
    by_rank = -np.mean([model.mean_term(model, sign * shift) for sign in signs]) / pairs

    binomial = rate.value * (1 - rate.value)
    left = np.minimum(rank_error / anchors.rank_deviation, 1) ** 2 + (of_rate > 0) / sizes
    variance = share**2 @ (rates * left) * (RANK_DEVIATION / binomial / within) ** 2
    variance += (by_rate * share @ (1 - of_rate) ** 2) ** 2 * between.variance + (by_rank / 2) ** 2
    variance += (_MISFIT * between.value / binomial) ** 2
    return float(within), Estimate(by_rate * (share @ rates) + by_rank, variance)


def _relative(concordance: np.ndarray | float) -> np.ndarray:
    return np.asarray((4 * concordance * (1 - concordance)) ** _POWER)
