"""A ridge fit with no privacy, for a yes/no outcome or time to event. What it gives must stay at the site."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import Bounds, minimize
from scipy.special import logit

from fedward.samples import Samples
from fedward.study.schema import Study
from fedward.training.hazard import Hazard

# The penalties on the intercept and on the baseline. They keep a tiny fit finite.
_INTERCEPT_PENALTY = 0.05
_BASELINE_PENALTY = 0.5
_LARGEST_RATE = 10


class Fit(NamedTuple):
    weights: np.ndarray
    intercept: float
    baseline: np.ndarray

    def logits(self, x: np.ndarray) -> np.ndarray:
        """With the intercept, and without the fit's `offset`."""
        return x @ self.weights + self.intercept


def fit(
    study: Study,
    x: np.ndarray,
    samples: Samples,
    *,
    penalty: float | np.ndarray,
    toward: float | np.ndarray = 0.0,
    offset: float | np.ndarray = 0.0,
    flip_rate: float = 0.0,
    nonnegative: bool = False,
) -> Fit:
    """The most of the summed log-likelihood less penalty / 2 * (weights - toward)^2.

    `samples` gives only the outcomes. `offset` is added to each logit. `flip_rate` is for randomised yes/no labels.
    """
    count, rates = x.shape[1], len(Hazard(study).baseline)
    design = np.column_stack([x, np.ones(len(x))]).astype(float)
    start = np.concatenate([np.broadcast_to(toward, count), [logit(study.event_rate)], np.zeros(rates)])
    penalties = np.concatenate([np.broadcast_to(penalty, count), [_INTERCEPT_PENALTY], [_BASELINE_PENALTY] * rates])

    # The search is in units of about a standard error, where it needs a third of the steps.
    squares = np.append(np.square(design).sum(axis=0), np.full(rates, len(x) / max(rates, 1)))
    unit = (penalties + study.event_rate * (1 - study.event_rate) * squares).clip(min=1e-12) ** -0.5

    def loss(steps: np.ndarray) -> tuple[float, np.ndarray]:
        values = steps * unit
        hazard, logits = Hazard(study, values[count + 1 :]), design @ values[: count + 1] + offset
        found, likelihood = hazard.derivatives(logits, samples), hazard.log_likelihood(logits, samples)
        score, by_rate = found.score, (found.observed - found.expected).sum(axis=0)
        if flip_rate:
            seen = flip_rate + (1 - 2 * flip_rate) * np.exp(likelihood)
            score, likelihood = score * (1 - flip_rate / seen), np.log(seen)
        by_rate[: hazard.intervals] -= hazard.shares * by_rate[: hazard.intervals].sum()  # the shares sum to 1
        pull = penalties * (values - start)
        return pull @ (values - start) / 2 - likelihood.sum(), unit * (pull - np.append(design.T @ score, by_rate))

    most = np.append(np.full(count + 1, np.inf), np.full(rates, _LARGEST_RATE))
    least = np.where(nonnegative & (np.arange(len(most)) < count), 0, -most)
    values = (
        unit * minimize(loss, start / unit, jac=True, method="L-BFGS-B", bounds=Bounds(least / unit, most / unit)).x
    )
    return Fit(values[:count], float(values[count]), values[count + 1 :])
