"""Youden's threshold from validation scores, pooled as a histogram that the encrypted sum can add."""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit

from fedward.reports.survival import at_horizon
from fedward.samples import Samples

_BINS = 2048
LENGTH = 2 * _BINS


def histogram(samples: Samples, logits: np.ndarray, horizons: Sequence[int] = ()) -> np.ndarray:
    """For time to event, samples are weighted for the site's censoring before the last horizon."""
    weight = None if samples.follow_up is None else at_horizon(samples.follow_up, horizons[-1])[1]
    cell = np.minimum(expit(np.nan_to_num(logits)) * _BINS, _BINS - 1).astype(int)
    counts = np.bincount(cell + _BINS * samples.label.astype(int), weight, LENGTH)
    return np.diff(counts.cumsum().round().astype(int), prepend=0)  # whole numbers, whose rounding does not add up


def threshold(pooled: np.ndarray) -> float | None:
    """The highest risk from which flagging gives the most sensitivity plus specificity. It needs both outcomes."""
    counts = pooled.reshape(2, _BINS)
    if not counts.sum(axis=1).all():
        return None
    false_rate, true_rate = counts[:, :0:-1].cumsum(axis=1) / counts.sum(axis=1, keepdims=True)
    return float(_BINS - 1 - np.argmax(true_rate - false_rate)) / _BINS
