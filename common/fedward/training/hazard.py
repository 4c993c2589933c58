"""The likelihood of a sample's outcome, given its logit.

The logit is that of the event by the last horizon. For time to event, a baseline spreads those odds over a few
intervals: by day t they are exp(logit) H(t), where H rises from 0 to 1. This is a proportional-odds hazard model
(Bennett, 1983), so risks never fall with time, and a sample's gradient in the logit is at most 1, which suits clipping.
Those who will not have the event by the last horizon meet competing events at a rate of their own in each interval.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_expit, softmax

from fedward.errors import Refusal
from fedward.samples import Samples
from fedward.study.endpoint import CENSORED, COMPETING, EVENT, Labelled

# Intervals end at the horizons, and at these parts of the last one unless a horizon is this near, as a ratio.
_PARTS = np.array([1 / 8, 1 / 4, 1 / 2, 3 / 4])
_NEAR = 1.25
# The cumulative hazard of competing events by the last horizon, at a baseline of zeros.
_COMPETING = 0.15
_LARGEST = 30


class Derivatives(NamedTuple):
    """Of each sample's log-likelihood. That in a value of the baseline is `observed - expected`."""

    score: np.ndarray
    curvature: np.ndarray
    # [samples, baseline]
    observed: np.ndarray
    expected: np.ndarray


class Hazard:
    """`baseline` has a log rate ratio for each interval, and then the competing events'. Empty stands for zeros."""

    def __init__(self, study: Labelled, baseline: Sequence[float] | np.ndarray = ()) -> None:
        self.horizons = np.array(study.horizons, float)
        self.edges, self.competes = _edges(self.horizons), bool(study.endpoint.competing)
        self.intervals = len(self.edges) - 1
        length = self.intervals * (2 if self.competes else 1)
        self.baseline = np.array(baseline, float) if len(baseline) else np.zeros(length)
        if self.baseline.shape != (length,) or not (np.abs(self.baseline) < _LARGEST).all():
            raise Refusal("The baseline hazard does not have the shape that the study gives it.")
        widths = np.diff(self.edges) / max(self.edges[-1], 1)
        own, others = np.split(self.baseline, [self.intervals])
        self.shares = softmax(own + np.log(widths)) if length else widths
        self.rates = _COMPETING * widths * np.exp(others) if self.competes else 0 * widths

    def offsets(self) -> np.ndarray:
        """What each horizon adds to the logit. A yes/no outcome has one, of 0."""
        return np.append(np.log(self.exposure(self.horizons[:-1]) @ self.shares), 0.0)

    def risks(self, logits: np.ndarray) -> np.ndarray:
        """[samples, horizons], from logits with the intercept."""
        return expit(logits[:, None] + self.offsets())

    def exposure(self, days: np.ndarray) -> np.ndarray:
        """[samples, intervals]: the part of each interval that has passed. NumPy is quicker with it by columns."""
        return ((days - self.edges[:-1, None]) / np.diff(self.edges)[:, None]).clip(0, 1).T

    def targets(self, follow_up: np.ndarray) -> np.ndarray:
        """[samples, 3]: the status by the last horizon, log H, and the competing risk among those with no event."""
        days, status = follow_up.T.astype(float)
        passed = self.exposure(np.maximum(days, 0.5))
        status = np.where(days > self.edges[-1], CENSORED, status)
        return np.column_stack([status, np.log(passed @ self.shares), -np.expm1(-passed @ self.rates).clip(min=-0.999)])

    def log_likelihood(self, logits: np.ndarray, samples: Samples) -> np.ndarray:
        """Of each sample, from logits with the intercept. Where follow-up ends in an event, it is a density."""
        if samples.follow_up is None:
            return log_expit(np.where(samples.label == 1, logits, -logits))
        status, offset, competing = self.targets(samples.follow_up).T
        interval = (samples.follow_up[:, 0] > self.edges[1:-1, None]).sum(axis=0)
        free, free_at_last, days = log_expit(-logits - offset), log_expit(-logits), np.diff(self.edges)[interval]
        event = 2 * free + logits + np.log(self.shares[interval] / days)
        other = free_at_last + np.log1p(-competing) + np.log((self.rates[interval] / days).clip(min=1e-300))
        censored = free + np.log1p(-competing * np.exp(free_at_last - free))
        return np.select([status == EVENT, status == COMPETING], [event, other], censored)

    def derivatives(self, logits: np.ndarray, samples: Samples) -> Derivatives:
        """From logits with the intercept. Samples with no follow-up have a yes or no as their label."""
        last = expit(logits)
        if samples.follow_up is None:
            nothing = np.zeros((len(samples), len(self.baseline)))
            return Derivatives(samples.label - last, last * (1 - last), nothing, nothing)
        days = np.maximum(samples.follow_up[:, 0].astype(float), 0.5)
        status, offset, competing = self.targets(samples.follow_up).T
        risk, passed = expit(logits + offset), self.exposure(days)
        # A censored sample's likelihood is (1 - risk) (1 - competing spared), and `spared` is its chance of no event.
        spared = np.exp(log_expit(-logits) - log_expit(-logits - offset))
        ratio = 1 / (1 - competing * spared)
        # The log-likelihood has `now` terms like log(1 - risk), and `later` like log(1 - last).
        now = np.select([status == EVENT, status == COMPETING], [2, 0], ratio)
        later = np.select([status == EVENT, status == COMPETING], [0, 1], 1 - ratio)
        curvature = now * risk * (1 - risk) + later * last * (1 - last)
        curvature += np.where(status == CENSORED, ratio * (ratio - 1) * (risk - last) ** 2, 0)

        ended = ((days > self.edges[:-1, None]) & (days <= self.edges[1:, None])).T
        observed = [ended & (status == EVENT)[:, None]]
        expected = [((now * risk / np.exp(offset))[:, None] * passed + (later * last)[:, None]) * self.shares]
        if self.competes:
            eligible = np.where(status == CENSORED, (1 - competing) * spared * ratio, status == COMPETING)
            observed.append(ended & (status == COMPETING)[:, None])
            expected.append(eligible[:, None] * passed * self.rates)
        score = (status == EVENT) - now * risk - later * last
        return Derivatives(score, curvature, np.hstack(observed).astype(float), np.hstack(expected))

    def with_rates(self, ratios: np.ndarray) -> tuple[np.ndarray, float]:
        """The baseline with each rate multiplied by its ratio, and what that adds to the intercept."""
        baseline = (self.baseline + np.log(ratios)).clip(-_LARGEST / 2, _LARGEST / 2)
        return baseline, float(np.log(ratios[: self.intervals] @ self.shares)) if self.intervals else 0.0


def _edges(horizons: np.ndarray) -> np.ndarray:
    if not len(horizons):
        return np.zeros(1)
    parts = _PARTS * horizons[-1]
    apart = np.abs(np.log(parts[:, None] / horizons)).min(axis=1) > np.log(_NEAR)
    return np.sort([0, *horizons, *parts[apart]])
