"""A lower bound on what one step gives away, from telling steps with canary patients from steps without.

The two error rates of any such test bound mu, the shift that a patient causes in standard deviations of the noise
(Gaussian differential privacy). One patient's shift is too small to measure in few trials. But a step that is
mu-private for one patient is (k * mu)-private for k, so a bound for a group, divided by k, holds for one patient.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from scipy.special import ndtri
from scipy.stats import beta

from fedward.audit.patients import as_patients, random_inputs
from fedward.crypto import sums
from fedward.privacy import step
from fedward.privacy.accounting import Mechanism
from fedward.samples import Samples
from fedward.training.block import Block
from fedward.training.objective import Objective

# A canary has several samples, all alike and far out of range, so only clipping by patient holds it to the bound.
_SAMPLES_EACH = 4
_SCALE = 30.0
# The group shifts a correct step by this many standard deviations: enough to measure, with room to see more.
_GROUP_SHIFT = 2.0
_LARGEST_GROUP = 1000
# Further trials, as a part of the counted ones, that only place the threshold.
_REHEARSED = 0.15


def shift_bound(
    model: Block,
    objective: Objective,
    mechanism: Mechanism,
    free: np.ndarray,
    random: np.random.Generator,
    *,
    sites: int,
    trials: int,
    error: float,
) -> float:
    """A lower bound on mu for a patient whom the step samples. It is too high with probability `error` at most.

    `sites` sites draw the mechanism's noise, which the attacker does not know. The canaries are at the first.
    """
    one_step = replace(mechanism, sample_rate=1.0, steps=1)
    # Some layers start at zero, and would hide those below them from the gradient.
    weights = model.weights() + random.normal(0, 0.01, model.size())
    inputs = random_inputs(free, 1, random, scale=_SCALE)
    wrong_label = model.load(weights).logits(as_patients(inputs, np.zeros(1))) + objective.intercept < 0

    def canaries(count: int) -> Samples:
        label = wrong_label.repeat(count)
        return as_patients(inputs.repeat(count, 0), label, samples_each=_SAMPLES_EACH, hazard=objective.hazard)

    group = group_size(mechanism, sites)
    direction = step.local_update(model, canaries(group), objective, replace(one_step, noise=0), size=1)
    read = np.argsort(-np.abs(direction))[: sums.SLOTS]  # one ciphertext holds nearly all of the shift
    keys = sums.make_keys()

    def scores(count: int, draws: int) -> np.ndarray:
        held = [canaries(count), *[canaries(0)] * (sites - 1)]
        rounds = (
            [step.local_update(model, own, objective, one_step, size=1)[read] for own in held] for _ in range(draws)
        )
        return np.array([_through_sum(updates, *keys) @ direction[read] for updates in rounds])

    return bound_from_scores(scores, group, trials=trials, error=error)


def group_size(mechanism: Mechanism, sites: int) -> int:
    return int(np.clip(round(_GROUP_SHIFT * mechanism.noise * sites**0.5), 1, _LARGEST_GROUP))


def bound_from_scores(scores: Callable[[int, int], np.ndarray], group: int, *, trials: int, error: float) -> float:
    """`scores` gives the attacker's statistic with so many canaries, in so many draws of the noise."""
    rehearsed = round(_REHEARSED * trials) + 1
    absent, groups, bounds = scores(0, rehearsed + trials), {1, group}, []
    for count in groups:  # a single canary shows more where there is little or no noise
        present = scores(count, rehearsed + trials)
        threshold = (absent[:rehearsed].mean() + present[:rehearsed].mean()) / 2
        mistakes = np.sum(absent[rehearsed:] > threshold), np.sum(present[rehearsed:] <= threshold)
        bounds.append(mu_from_mistakes(*mistakes, trials=trials, error=error / len(groups)) / count)
    return max(bounds)


def mu_from_mistakes(false_alarms: int, misses: int, *, trials: int, error: float) -> float:
    """From Clopper-Pearson upper limits on both error rates, each measured in `trials`."""
    rates = [beta.ppf(1 - error / 2, n + 1, trials - n) if n < trials else 1.0 for n in (false_alarms, misses)]
    return max(-float(ndtri(rates).sum()), 0.0)


def _through_sum(parts: Sequence[np.ndarray], public_key: bytes, secret_key: bytes) -> np.ndarray:
    """The sum with one more site. It sends zeros, which is as good as an update that the attacker knows."""
    grid = sums.grid_for(np.abs(parts).max() or 1.0) + 1
    return sums.decrypt(sums.add(sums.encrypt(site, grid, public_key) for site in (*parts, 0 * parts[0])), secret_key)
