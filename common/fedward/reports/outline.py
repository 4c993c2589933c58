"""What the test's first sums say of the patients: how many they are, their logits, and how far their sites differ.

Each figure starts from a public guess, and moves from it as far as the noise allows. They set up the later queries,
and enter the results only through terms whose uncertainty is in the intervals.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import least_squares
from scipy.special import logit, ndtr

from fedward.privacy import working_model
from fedward.privacy.plan import Plan, size_of
from fedward.privacy.queries import profile, spread
from fedward.privacy.queries.bins import Bins
from fedward.privacy.queries.profile import Profile
from fedward.privacy.queries.ranks import Anchors, Ranks, Step
from fedward.privacy.queries.spread import Spread
from fedward.privacy.queries.tested import Tested
from fedward.privacy.statistics import counted_samples
from fedward.privacy.working_model import WorkingModel
from fedward.reports.answers import Answer, Answers, Estimate
from fedward.study.schema import Study

# The first look's scale is this many times the guessed deviation of the logits.
FIRST_SCALE = 1.3
# How wrong the guesses may be, as standard deviations: the mean logit, the log of its deviation, and the event rate's.
_GUESS_ERRORS = np.array([0.8, 0.6])
_FURTHEST = np.array([15, 5])
TYPICAL_CONCORDANCE = 0.75
_RATE_ERROR = 0.6
# The part of a variance that lies between sites, as a guess and its error.
_BETWEEN = Estimate(0.1, 0.12**2)
_LEVELS = (np.arange(48) + 0.5) / 48


@dataclass(frozen=True)
class Outline:
    study: Study
    # The sites' noised sizes as they count in a divisor, and how many of a patient's samples count in full.
    sizes: np.ndarray
    limit: float
    # What one patient's samples weigh together, on average.
    weight: Estimate
    # Of the test patients: their number, and their samples' weight.
    patients: Estimate
    mass: Estimate
    rate: Estimate
    shares: np.ndarray
    # The mean and the deviation of the logits, and the covariance of that mean and the deviation's logarithm.
    centre: float
    deviation: float
    covariance: np.ndarray
    anchors: Anchors
    # Between sites: the variance of the event rate, and its covariance with the mean rank.
    rate_variance: Estimate
    rate_and_rank: Estimate
    rank_deviation: float

    @classmethod
    def of(cls, study: Study, plan: Plan, answers: Answers, guess: tuple[float, float], concordance: float) -> Self:
        """`guess` has a centre and a deviation of the logits. Their shape is taken from the `concordance`."""
        block, noised = list(study.blocks())[-1], [*answers.values()][-1].sizes
        sizes = np.array([plan.size(block, size) for size in noised])
        limit = counted_samples(study, plan, Bins(), block, noised)
        counted = Estimate(max(sum(noised), sizes.max()), len(sizes) * plan[size_of(block)].noise ** 2)
        patients = _patients(study, plan, answers.one(Tested), counted)
        first, second = answers.one(Spread), answers.one(Profile)
        seen = patients if first and study.kind == "vertical" else counted  # by those two
        weight = _weight(study, limit, first, seen)
        mass = Estimate(weight.value * patients.value, _product_variance(weight, patients))
        if table := answers.one(Bins):
            mass = mass.with_others(Estimate(table.total.sum(), table.noise**2 * len(table.total)))
        seen = Estimate(weight.value * seen.value, _product_variance(weight, seen))
        rate, shares = _outcomes(study, first, second, seen.value)
        shape = WorkingModel(shares, concordance).quantiles(_LEVELS)
        centre, deviation, covariance = _logits(first, second, seen, guess, shape / shape.std())

        stated = second.public.given if second else (centre, deviation, 1, rate.value)
        ranks = spread.moments(centre + deviation * shape / shape.std(), *stated[:2])[:, 0]
        gains = profile.gains(*stated[2:])[:2] * seen.value / counted.value
        variances = np.array([rate.value * (1 - rate.value), ranks.var() + 1e-6])
        noise, effect = plan[Profile.name].noise if second else 0.0, design_effect(study, limit).value
        rate_variance, rate_and_rank, rank_variance = _between(second, sizes, gains, noise, variances, effect)
        mean_rank = second.total[1] / gains[1] / counted.value if second and len(sizes) == 1 else ranks.mean()
        anchors = Anchors(
            stated[0],
            stated[1],
            stated[3],
            gains[0],
            gains[1],
            noise,
            rate.value,
            float(np.clip(mean_rank, -0.98, 0.98)),
            rate_variance.value,
            rank_variance.value,
            (variances[1] - rank_variance.value) ** 0.5,
        )
        mass = Estimate(max(mass.value, mass.variance**0.5, 1), mass.variance)
        found = weight, patients, mass, rate, shares, centre, deviation, covariance, anchors
        return cls(study, sizes, limit, *found, rate_variance, rate_and_rank, variances[1] ** 0.5)

    @property
    def within_sites(self) -> float:
        """The part of the logits' deviation that lies within sites."""
        return self.anchors.rank_deviation / self.rank_deviation

    def calibrated_concordance(self) -> float:
        """Within sites, of a model whose calibration slope is 1."""
        binomial, variance = self.rate.value * (1 - self.rate.value), (self.deviation * self.within_sites) ** 2
        return float(ndtr(np.sqrt((np.sqrt(1 + 4 * binomial * variance) - 1) / (4 * binomial))))


def outline_of(study: Study, plan: Plan, answers: Answers) -> tuple[Outline, float]:
    """From all the answers, with the concordance that gave its shape."""
    steps = answers.of(Ranks)
    value = Step.of(steps[-1].public).concordance if steps else TYPICAL_CONCORDANCE
    return Outline.of(study, plan, answers, _guess_of(answers), value), value


def guess_from(made_up: np.ndarray) -> tuple[float, float]:
    """A centre and a deviation of the logits. Real patients' inputs go together, and so spread them further."""
    return float(made_up.mean()), float(np.clip(1.3 * made_up.std(), 0.5, 3))


def _guess_of(answers: Answers) -> tuple[float, float]:
    """The centre and deviation that the test began with."""
    if first := answers.one(Spread):
        return first.public.given[0], first.public.given[1] / FIRST_SCALE
    return float(logit(next(iter(answers.values())).public.centre)), 1.0


def shares_an_outcome(study: Study) -> bool:
    """Whether a patient's samples tend to: their two eyes do, and so do windows that end in one event."""
    return bool(study.horizons or study.modalities)


def design_effect(study: Study, limit: float) -> Estimate:
    """A guess at the variance of a patient's terms for each unit of their weight, over that of one sample."""
    if limit == 1:
        return Estimate(1, 0.15**2)
    typical = study.privacy.samples_per_patient
    guess = (0.75 if shares_an_outcome(study) else typical**-0.9) * typical / limit
    return Estimate(guess, (guess / 2) ** 2)


def _patients(study: Study, plan: Plan, tested: Answer | None, counted: Estimate) -> Estimate:
    ratio = plan.test_ratio
    if study.split.by == "time" and plan.task == "train":  # those with enough visits are on both sides
        found = Estimate(0.8 * counted.value, counted.variance + (0.3 * counted.value) ** 2)
    else:
        chance = ratio * (1 + ratio) * counted.value if plan.task == "train" else 0
        found = Estimate(ratio * counted.value, ratio**2 * counted.variance + chance)
    if tested:
        found = found.with_others(Estimate(tested.total.sum(), 2 * tested.noise**2))
    return Estimate(max(found.value, 1), found.variance)


def _weight(study: Study, limit: float, first: Answer | None, patients: Estimate) -> Estimate:
    if limit == 1:
        return Estimate(1, 0)
    guess = 0.8 * min(1, study.privacy.samples_per_patient / limit) ** 0.7
    found = Estimate(guess, (0.25 * guess) ** 2)
    if first:
        divisor, count = first.public.given[2] * spread.CLASS_GAIN * patients.value, len(first.total) - 2
        variance = count * (first.noise / divisor) ** 2 + guess**2 * patients.variance / patients.value**2
        found = found.with_others(Estimate(first.total[:-2].sum() / divisor, variance + 0.03**2 * guess**2))
    return Estimate(float(np.clip(found.value, 1 / limit, 1)), found.variance)


def _outcomes(study: Study, first: Answer | None, second: Answer | None, mass: float) -> tuple[Estimate, np.ndarray]:
    """The share of samples with the event at any time, and of each class of outcomes."""
    binomial = study.event_rate * (1 - study.event_rate)
    rate = Estimate(study.event_rate, (_RATE_ERROR * binomial) ** 2 * (4 if study.horizons else 1))
    event = working_model.event_classes(count := working_model.class_count(study))
    shares = np.ones(count)
    if study.horizons and not study.endpoint.competing:
        shares[-1] = 1e-6
    if first:
        divisor = first.public.given[2] * spread.CLASS_GAIN * mass
        found, error = first.total[:-2] / divisor, first.noise / divisor
        contrast = event - rate.value
        variance = error**2 * (contrast**2).sum() + binomial / mass
        rate = rate.with_others(Estimate(rate.value + found @ contrast, variance))
        guessed = working_model.with_rate(shares, np.clip(rate.value, 0.01, 0.99))
        shares = working_model.shrunk(found, error, guessed)
    if second:
        *_, gain, stated = second.public.given
        divisor = profile.gains(gain, stated)[0] * mass
        found_rate = stated + second.total[0] / divisor
        rate = rate.with_others(Estimate(found_rate, (second.noise / divisor) ** 2 + binomial / mass))
    least = min(max(rate.variance**0.5, 0.002), 0.25)
    rate = Estimate(float(np.clip(rate.value, least, 1 - least)), rate.variance)
    return rate, working_model.with_rate(shares, rate.value)


def _logits(
    first: Answer | None, second: Answer | None, mass: Estimate, guess: tuple[float, float], shape: np.ndarray
) -> tuple[float, float, np.ndarray]:
    """The centre and deviation at which logits of this `shape` have the moments that were measured."""
    looks = []
    if first:
        looks.append((first, first.total[-2:], first.public.given[2] * spread.MOMENT_GAINS))
    if second:
        looks.append((second, second.total[1:3], profile.gains(*second.public.given[2:])[1:]))
    start = np.array([guess[0], np.log(guess[1])])

    def misfits(point: np.ndarray) -> np.ndarray:
        found = [(point - start) / _GUESS_ERRORS]
        for answer, total, gains in looks:
            expected = spread.moments(point[0] + np.exp(point[1]) * shape, *answer.public.given[:2]).mean(axis=0)
            measured = total / gains / mass.value
            variance = ((answer.noise / gains) ** 2 + 0.2 * mass.value + measured**2 * mass.variance) / mass.value**2
            found.append((measured - expected) / np.sqrt(variance + 0.01**2))
        return np.concatenate(found)

    fit = least_squares(misfits, start, bounds=(start - _FURTHEST, start + _FURTHEST), xtol=1e-3)
    return float(fit.x[0]), float(np.exp(fit.x[1])), np.linalg.inv(fit.jac.T @ fit.jac)


def _between(
    answer: Answer | None, sizes: np.ndarray, gains: np.ndarray, noise: float, variances: np.ndarray, effect: float
) -> tuple[Estimate, Estimate, Estimate]:
    """Between sites: the variance of their event rates, its covariance with their mean ranks, and those's variance."""
    if len(sizes) == 1:
        return Estimate(0, 0), Estimate(0, 0), Estimate(0, 0)
    rate, rank = (Estimate(_BETWEEN.value * whole, _BETWEEN.variance * whole**2) for whole in variances)
    both = Estimate(0, _BETWEEN.variance * variances.prod())
    if answer:
        damped, errors = 1 / (sizes + profile.DAMPING), (noise / gains) ** 2
        means, whole = answer.total[:2] / gains / sizes.sum(), damped @ sizes**2
        products = answer.total[-3:] / gains[[0, 0, 1]] / gains[[0, 1, 1]] / whole - means[[0, 0, 1]] * means[[0, 1, 1]]
        products[[0, 2]] -= errors * (damped.sum() / whole - len(sizes) / sizes.sum() ** 2)
        products[[0, 2]] -= variances * effect * (damped @ sizes / whole - 1 / sizes.sum())
        apart = np.maximum(products[[0, 2]], [rate.value / 2, rank.value / 2])
        squared, linear = (damped**2).sum() / whole**2, damped**2 @ sizes**2 / whole**2
        of_squares = 2 * errors**2 * squared + 4 * errors * apart * linear
        rate = rate.with_others(Estimate(products[0], of_squares[0]))
        rank = rank.with_others(Estimate(products[2], of_squares[1]))
        both = Estimate(products[1], errors.prod() * squared + errors @ apart[::-1] * linear)
    rate, rank = (
        Estimate(float(np.clip(own.value, 0, 0.9 * whole)), own.variance)
        for own, whole in zip((rate, rank), variances, strict=True)
    )
    return rate, both, rank


def _product_variance(first: Estimate, second: Estimate) -> float:
    return first.value**2 * second.variance + second.value**2 * first.variance
