"""The gradient and information of a small regression, from which the server takes Newton steps to its ratios.

It is logistic, or for time to event a piecewise-exponential model of the cause-specific hazard. Clipped residuals
bias it. So a sample with unusual inputs is weighted down instead (a Mallows weight), and follow-up is cut where the
cumulative hazard reaches 1. Neither reads the outcome, and together they keep every row inside the bound.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from fedward.privacy.queries import Public, Query
from fedward.samples import Samples
from fedward.study.cohort import Cohort
from fedward.study.endpoint import EVENT
from fedward.study.schema import Study

STEPS = 6
# The first steps only find the neighbourhood of the estimate, and give more of their budget to the information.
SEARCHING = 2
_INFORMATION = {"odds": (0.5, 0.3), "hazard": (0.6, 0.5)}
# The edges of the baseline hazard's intervals, as parts of the last horizon.
_EDGES = np.array([0, 0.2, 0.5, 1])


class Term(NamedTuple):
    name: str
    # What the ratio compares, and the input's place and its change for that.
    per: str
    place: int
    change: float


def terms(study: Cohort) -> list[Term]:
    """A category's first level is its reference."""
    places, found = {column.name: place for place, column in enumerate(study.inputs())}, []
    for name in study.ratios:
        feature = study.features[name]
        first, *others = feature.levels or ["no", "yes"]
        if feature.kind == "category":
            found += [Term(f"{name}={x}", f"against {first}", places[f"{name}={x}"], 1 / feature.scale) for x in others]
        elif feature.kind == "binary":
            found.append(Term(name, f"{others[0]} against {first}", places[name], 1 / feature.scale))
        elif feature.log:
            doubled = f"doubling of {name} + {feature.offset:g}" if feature.offset else "doubling"
            found.append(Term(name, f"per {doubled}", places[name], math.log(2) / feature.scale))
        else:
            found.append(Term(name, f"per {feature.scale:g}", places[name], 1))
    return found


class Regression:
    """Its coefficients are the terms', then an intercept, or a log hazard for each interval."""

    def __init__(self, study: Study) -> None:
        assert isinstance(study, Cohort)
        self.study, self.terms = study, terms(study)
        self.kind = "hazard" if study.horizons else "odds"
        self.edges = _EDGES * max(study.horizons, default=0)
        self.size = len(self.terms) + (len(_EDGES) - 1 if study.horizons else 1)
        # A yes/no input or a level is brought to a gap of 2, and so to about the spread of a number.
        self.gains = np.array([1 if study.inputs()[term.place].continuous else 2 / term.change for term in self.terms])
        # A sample counts in full up to this squared L2 norm, which is a little below that of typical inputs.
        self.typical = 0.7 * len(self.terms) + 1
        # The most that a sample's gradient and information can be, as L2 norms.
        self.bounds = math.sqrt(self.typical + bool(study.horizons)), self.typical / (1 if study.horizons else 4)

    def start(self) -> np.ndarray:
        rate = self.study.event_rate
        level = np.log(-np.log1p(-rate) * np.diff(_EDGES)) if self.study.horizons else logit(rate)
        return np.append(np.zeros(len(self.terms)), level)

    def factors(self, step: int) -> tuple[float, float]:
        """On the gradient and on the information, in a row."""
        share = _INFORMATION[self.kind][step >= SEARCHING]
        return math.sqrt(1 - share) / self.bounds[0], math.sqrt(share) / self.bounds[1]

    def triangle(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The information's upper triangle, and factors that keep its L2 norm."""
        first, second = np.triu_indices(self.size)
        return first, second, np.where(first == second, 1, math.sqrt(2))

    def derivatives(self, samples: Samples, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's weighted gradient, and the triangle of its information."""
        visits = samples.rows[samples.window[:, -1]] if samples.window is not None else samples.rows[:, -1]
        x = visits[:, [term.place for term in self.terms]] * self.gains
        weight = np.minimum(1, self.typical / (1 + (x**2).sum(axis=1)))[:, None]
        linear = (x * coefficients[: x.shape[1]]).sum(axis=1, keepdims=True) + coefficients[x.shape[1] :]
        if not self.study.horizons:
            observed, expected = samples.label[:, None], expit(linear)
            variance = expected * (1 - expected)
        else:
            observed, expected = self._events(samples, np.exp(linear.clip(-30, 30)))
            variance = expected
        first, second, factors = self.triangle()
        gradient, information = np.zeros((len(x), self.size)), np.zeros((len(x), len(first)))
        for place, level in enumerate(np.eye(linear.shape[1])):
            design = np.hstack([x, np.tile(level, (len(x), 1))])
            gradient += weight * (observed - expected)[:, [place]] * design
            information += weight * variance[:, [place]] * design[:, first] * design[:, second] * factors
        return gradient, information

    def _events(self, samples: Samples, hazards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Observed and expected in each interval, given each whole interval's cumulative hazard."""
        assert samples.follow_up is not None
        days, status = np.maximum(samples.follow_up[:, :1], 0.5), samples.follow_up[:, 1:]
        cumulative = (hazards * ((days - self.edges[:-1]) / np.diff(self.edges)).clip(0, 1)).cumsum(axis=1)
        ended = (days > self.edges[:-1]) & (days <= self.edges[1:]) & (status == EVENT) & (cumulative <= 1)
        return ended.astype(float), np.diff(cumulative.clip(max=1), prepend=0, axis=1)


class Ratios(Query):
    name = "ratios"
    what = "Sums over training patients, from which the odds or hazard ratios are fitted"
    test = False
    by_patient = True

    def applies(self, study: Study) -> bool:
        return isinstance(study, Cohort) and bool(study.ratios)

    def share(self, study: Study) -> float:
        return 2.0

    def releases(self, study: Study) -> int:
        return STEPS

    def length(self, public: Public) -> int:
        size = Regression(public.study).size
        return size + size * (size + 1) // 2

    def rows(self, samples: Samples, logits: np.ndarray, public: Public) -> np.ndarray:
        """`public.given` holds the coefficients."""
        regression = Regression(public.study)
        parts = regression.derivatives(samples, np.array(public.given) if public.given else regression.start())
        return np.hstack([part * factor for part, factor in zip(parts, regression.factors(public.step), strict=True)])


QUERY = Ratios()
