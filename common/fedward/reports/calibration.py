"""Correct a model's intercept, slope and baseline hazard from noised residuals alone, which costs no budget.

Clipping and short steps leave a model that ranks well, with logits of the wrong level and spread. Each correction is a
Newton step in the form of a Kalman update, so one that is mostly noise is shrunk toward none.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from fedward.privacy.queries.residuals import CURVATURE_GAIN
from fedward.training.hazard import Hazard

# The covariance of the errors in the intercept and in the logarithm of the slope, before any correction.
PRIOR_COVARIANCE = 0.5**2 * np.eye(2)
_LARGEST_STEP = 1.5
# A Newton step misses by about this part of its size.
_MISS = 0.3
# How far a baseline's log rates may be from flat, as standard deviations: by a trend over log time, each by itself,
# and the competing events' all together.
_TREND, _OWN, _COMPETING = 0.4, 0.3, 1.0
_RATIOS = 0.25, 6.0


class Correction(NamedTuple):
    shift: float
    factor: float
    covariance: np.ndarray


def correction(residuals: np.ndarray, noise: float, covariance: np.ndarray) -> Correction:
    """From the mean of the `Residuals`, each of which has the standard deviation `noise`."""
    step, left = _newton(residuals[:2], residuals[[[2, 3], [3, 4]]], noise, covariance)
    step = step.clip(-_LARGEST_STEP, _LARGEST_STEP)
    return Correction(float(step[0]), float(np.exp(step[1])), left + np.diag(_MISS * step) ** 2)


def baseline_ratios(
    hazard: Hazard, residuals: np.ndarray, noise: float, covariance: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """The factor on each rate of the baseline, and the covariance left. The intercept sets the events' level."""
    (gradient, expected), own = residuals[5:].reshape(2, -1).copy(), slice(hazard.intervals)
    share = expected[own].clip(min=noise + 1e-9) / expected[own].clip(min=noise + 1e-9).sum()
    gradient[own] -= share * gradient[own].sum()
    step, left = _newton(gradient, np.diag(expected), noise, _prior(hazard) if covariance is None else covariance)
    ratios = (1 + step).clip(*_RATIOS)
    ratios[own] /= share @ ratios[own]
    return ratios, left + np.diag(_MISS * np.log(ratios)) ** 2


def _prior(hazard: Hazard) -> np.ndarray:
    time = np.log(hazard.edges[1:] + hazard.edges[:-1])
    shape = _TREND**2 * np.outer(time - time.mean(), time - time.mean()) + _OWN**2 * np.eye(len(time))
    return block_diag(shape, shape + _COMPETING**2) if hazard.competes else shape


def _newton(
    gradient: np.ndarray, curvature: np.ndarray, noise: float, covariance: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The step, and the covariance after it. `curvature` is as it was released."""
    curvature, blur = curvature / CURVATURE_GAIN, noise / CURVATURE_GAIN
    strengths, axes = np.linalg.eigh(curvature)
    curvature = axes * np.maximum(strengths, blur + 1e-6) @ axes.T
    error = (noise**2 + blur**2 * 2 * covariance.diagonal().mean() + 1e-12) * np.eye(len(gradient))
    gain = covariance @ curvature @ np.linalg.inv(curvature @ covariance @ curvature + error)
    return gain @ gradient, covariance - gain @ curvature @ covariance
