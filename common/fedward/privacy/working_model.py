"""A public guess at how a site's logits go with its outcomes, against which each patient's rank is worked out.

A sample's outcome falls in one of a few classes, and within a class the logits are normal with one spread. The guess
need not be right: its errors enter the AUROC only as products of two (see queries/ranks.py).
"""

from functools import cached_property

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtr, ndtri

from fedward.samples import Samples
from fedward.study.endpoint import COMPETING, EVENT, Labelled

# Intervals of follow-up end at these multiples of the last horizon, and one more is open.
_ENDS = np.array([0, 1 / 4, 1 / 2, 1, 2])
_INTERVALS = len(_ENDS)
# Ranks compare times on a grid that cuts each interval in so many parts.
PARTS = 5
_WIDEST_SEPARATION = 8.0
# Evenly likely values of a standard normal.
_NORMAL = ndtri((np.arange(48) + 0.5) / 48)
_NORMAL /= _NORMAL.std()


def class_count(study: Labelled) -> int:
    return 2 * _INTERVALS + 1 if study.horizons else 2


def classes(study: Labelled, samples: Samples, parts: int = 1) -> np.ndarray:
    """No or yes. For time to event: censored in each interval, the event in each, and then any competing event."""
    if samples.follow_up is None:
        return samples.label.astype(int)
    times, status = samples.follow_up[:, 0] / study.horizons[-1], samples.follow_up[:, 1]
    place = np.interp(times, _ENDS, np.arange(_INTERVALS)) + 1 - _ENDS[-1] / np.maximum(times, _ENDS[-1])
    count = parts * _INTERVALS
    interval = np.minimum(place * parts, count - 1).astype(int)
    return np.where(status == COMPETING, 2 * count, interval + count * (status == EVENT))


def had_event(samples: Samples) -> np.ndarray:
    """At any time."""
    return samples.label == 1 if samples.follow_up is None else samples.follow_up[:, 1] == EVENT


def event_classes(count: int) -> np.ndarray:
    return (np.arange(count) >= count // 2) & (np.arange(count) < count // 2 * 2)


def with_rate(shares: np.ndarray, rate: float) -> np.ndarray:
    """The classes' shares, scaled so that `rate` of all samples have the event."""
    event = event_classes(len(shares))
    return shares * np.where(event, rate / shares[event].sum(), (1 - rate) / shares[~event].sum())


def shrunk(found: np.ndarray, error: float, guessed: np.ndarray) -> np.ndarray:
    """The classes' shares, from those `found` with this noise. A guess may be off by about its own size."""
    return np.maximum(guessed + (found - guessed) * guessed**2 / (guessed**2 + error**2), guessed / 50)


class WorkingModel:
    """From the `shares` of the classes and the `concordance`. Logits are in standard deviations within a class."""

    def __init__(self, shares: np.ndarray, concordance: float) -> None:
        # `above[a, b]` is 1 if a sample of class a should rank above one of class b. A class's mean logit goes with
        # its martingale residual.
        if len(shares) == 2:
            self.shares, self.above, residuals = shares, np.array([[0.0, 0], [1, 0]]), np.array([0.0, 1])
        else:
            self.shares = np.append(shares[:-1].repeat(PARTS) / PARTS, shares[-1])
            self.above, residuals = _in_time(self.shares)
        self._residuals = residuals - self.shares @ residuals
        self._pairs = self.shares[:, None] * self.above * self.shares
        self.pairs = float(self._pairs.sum())
        ends = -_WIDEST_SEPARATION, _WIDEST_SEPARATION
        self.concordance = float(np.clip(concordance, self._concordance(ends[0]), self._concordance(ends[1])))
        self.means = self._residuals * brentq(lambda gap: self._concordance(gap) - self.concordance, *ends, xtol=1e-4)
        self.deviation = float(np.sqrt(1 + self.shares @ self.means**2))

    def _concordance(self, separation: float) -> float:
        means = self._residuals * separation
        return float((self._pairs * ndtr((means[:, None] - means) / 2**0.5)).sum() / self.pairs)

    def terms(self, own: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """For samples of the classes `own`: their concordant pairs with the model's samples, less those expected."""
        higher = ndtr(logits[:, None] - self.means)
        return (
            self.above[own] * (higher - self.concordance) + self.above.T[own] * (1 - higher - self.concordance)
        ) @ self.shares

    def mean_term(self, other: "WorkingModel", shift: float = 0) -> float:
        """Of the samples of another model, whose logits are higher by `shift`."""
        higher = ndtr((shift + other.means[:, None] - self.means) / 2**0.5)
        terms = self.above * (higher - self.concordance) + self.above.T * (1 - higher - self.concordance)
        return float(other.shares @ terms @ self.shares)

    @property
    def leads(self) -> np.ndarray:
        """By class, the share of samples that it should rank above, less the share that should rank above it."""
        return (self.above - self.above.T) @ self.shares

    @property
    def largest_term(self) -> float:
        compared = (self.above + self.above.T) @ self.shares
        return float(compared.max() * max(self.concordance, 1 - self.concordance))

    @cached_property
    def _typical_terms(self) -> tuple[np.ndarray, np.ndarray]:
        """Those of the model's own samples, and their shares."""
        own = np.arange(len(self.shares)).repeat(len(_NORMAL))
        return self.terms(own, (self.means[:, None] + _NORMAL).ravel()), self.shares[own] / len(_NORMAL)

    @property
    def variance(self) -> float:
        """Of a term."""
        terms, shares = self._typical_terms
        return float(shares @ terms**2)

    def clip_for(self, bias: float) -> float:
        """The lowest clip on a term that takes no more than this from the concordance."""
        (terms, shares), clips = self._typical_terms, np.linspace(0.5, 1, 26) * self.largest_term
        lost = (np.abs(terms) - clips[:, None]).clip(min=0) @ shares / self.pairs
        return float(clips[np.argmax(lost <= bias)])

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        """Of all logits, in their standard deviations."""
        logits = np.linspace(self.means.min() - 4, self.means.max() + 4, 200)
        return np.interp(levels, ndtr(logits[:, None] - self.means) @ self.shares, logits) / self.deviation


def _in_time(shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An event ranks above all who went longer without it, and above half of those who left in the same part."""
    count = len(shares) // 2
    time, event = np.append(np.tile(np.arange(count), 2), count), event_classes(len(shares))
    later = (np.sign(time - time[:, None]) + 1) / 2
    hazard = event * shares / (later @ shares)
    return event[:, None] * later, event - hazard @ later
