"""Odds and hazard ratios from noised sums. Their intervals hold the sampling error and the noise."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fedward.privacy.queries.ratios import SEARCHING, STEPS, Regression
from fedward.study.schema import Study

TOO_SMALL = "The study is too small for these ratios at its epsilon. Fewer of them, or more patients, would help."
_LARGEST_STEP = 1.5
# A term is left out if the noise in the information is more than this part of what there is on that term.
_MOST_BLUR = 0.5
_Z = 1.96


class Sums(NamedTuple):
    """The mean of `Ratios` for each patient, the deviation of its noise, and the patients that it is worth."""

    values: np.ndarray
    noise: float
    patients: float


class _Step(NamedTuple):
    at: np.ndarray
    gradient: np.ndarray
    information: np.ndarray
    # The deviation of the noise in the gradient, and on the information's diagonal.
    noise: float
    blur: float
    patients: float


def fit(study: Study, ask: Callable[[int, np.ndarray], Sums | None]) -> np.ndarray:
    """[2, terms]: each log ratio and its standard error, or NaN. `ask` gives a step's sums at some coefficients."""
    regression, steps = Regression(study), list[_Step]()
    estimate, count = regression.start(), len(regression.terms)
    for number in range(STEPS):
        if sums := ask(number, estimate):
            steps.append(_unpack(regression, number, estimate, sums))
            move = _pooled(steps)[0] - estimate
            estimate = estimate + move / max(1, np.linalg.norm(move) / _LARGEST_STEP)
    if len(steps) < SEARCHING + 2:
        return np.full((2, count), np.nan)
    estimate, covariance, blurred = _pooled(steps)
    found = np.array([estimate, np.sqrt(covariance.diagonal() * (1 + blurred**2))])
    found[:, blurred > _MOST_BLUR] = np.nan
    return found[:, :count] * regression.gains * [term.change for term in regression.terms]


def summarise(study: Study, found: np.ndarray) -> dict[str, Any]:
    """For summary.json."""
    rows, hidden = [], []
    for term, (estimate, error) in zip(Regression(study).terms, found.T, strict=True):
        if np.isnan(estimate):
            hidden.append(term.name)
        else:
            ratio, low, high = np.exp(estimate + _Z * error * np.array([0, -1, 1])).tolist()
            rows.append({"term": term.name, "per": term.per, "ratio": ratio, "low": low, "high": high})
    note = f"No ratio is given for {', '.join(hidden)}. {TOO_SMALL}" if hidden else None
    return {"kind": Regression(study).kind, "terms": rows, "note": note}


def _unpack(regression: Regression, number: int, at: np.ndarray, sums: Sums) -> _Step:
    (first, second, factors), gains = regression.triangle(), regression.factors(number)
    gradient, triangle = np.split(sums.values, [regression.size])
    information = np.zeros((regression.size, regression.size))
    information[first, second] = information[second, first] = triangle / factors / gains[1]
    return _Step(at, gradient / gains[0], information, sums.noise / gains[0], sums.noise / gains[1], sums.patients)


def _pooled(steps: list[_Step]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One Newton step from the mean of the later steps, its covariance, and how blurred each coefficient's is."""
    near, informative = steps[min(SEARCHING, len(steps) - 1) :], steps[min(1, len(steps) - 1) :]
    precisions = np.array([1 / (step.blur**2 + 1e-30) for step in informative])
    blur, size = precisions.sum() ** -0.5, len(steps[0].at)
    strengths, axes = np.linalg.eigh(np.average([step.information for step in informative], 0, precisions))
    # Noise has an L2 norm of about this in each row, so no direction is known to be weaker.
    spread = blur * np.sqrt((size + 1) / 2) + 1e-6
    inverse = axes / np.maximum(strengths, spread) @ axes.T
    move = inverse @ np.mean([step.gradient for step in near], axis=0)
    # The gradients' variance is at most the information, whatever a patient's samples have in common.
    sampling = inverse / min(step.patients for step in near)
    noise = np.mean([step.noise**2 for step in near]) / len(near) + blur**2 * move @ move
    blurred = spread * np.linalg.norm(inverse, axis=1)
    return np.mean([step.at for step in near], axis=0) + move, sampling + noise * inverse @ inverse, blurred
