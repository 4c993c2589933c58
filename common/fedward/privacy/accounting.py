"""What was released, as plain data, and the epsilon that it costs."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any

from dp_accounting import get_epsilon_gaussian
from dp_accounting.pld import privacy_loss_distribution as pld
from dp_accounting.pld.common import DifferentialPrivacyParameters

Span = tuple[float, float]
EVERYONE: Span = (0.0, 1.0)

# The accountant rounds privacy losses pessimistically to this grid.
_INTERVAL = 5e-4


@dataclass(frozen=True, kw_only=True)
class Mechanism:
    """One kind of release: `releases` answers, each from `steps` Poisson-sampled Gaussian sums.

    `noise` is the standard deviation over the most that one patient adds; 0 is no noise, and no bound.
    `pure_epsilon` stands in its place for randomised response. `patients` is the range of split positions that
    the mechanism reads. If it is not `bounded`, one patient can add any amount, and noise bounds nothing.
    """

    name: str
    patients: Span
    noise: float = 0.0
    sample_rate: float = 1.0
    steps: int = 1
    releases: int = 1
    pure_epsilon: float | None = None
    bounded: bool = True

    @classmethod
    def load_all(cls, stored: Iterable[Mapping[str, Any]]) -> tuple["Mechanism", ...]:
        """From what `dataclasses.asdict` gave, after a trip through JSON."""
        return tuple(cls(**{**fields, "patients": tuple(fields["patients"])}) for fields in stored)


def epsilon(by_split_key: Mapping[str, Sequence[Mechanism]], delta: float) -> float:
    """The cost to the patient whom the mechanisms touch most, when that patient is added or removed.

    A patient has one position under each split key, and positions under different keys are unrelated.
    """
    cases: set[tuple[Mechanism, ...]] = {()}
    for groups in map(_groups, by_split_key.values()):  # order does not matter, so like runs add few cases
        cases = {tuple(sorted(case + group, key=repr)) for case in cases for group in groups}
    return max(_compose(case, delta) for case in cases)


def _groups(mechanisms: Iterable[Mechanism]) -> set[tuple[Mechanism, ...]]:
    """Each largest set of mechanisms that can meet in one patient."""
    used = [mechanism for mechanism in mechanisms if mechanism.releases]
    starts = {mechanism.patients[0] for mechanism in used}
    return {tuple(m for m in used if m.patients[0] <= start < m.patients[1]) for start in starts} or {()}


@lru_cache(maxsize=256)
def _compose(mechanisms: tuple[Mechanism, ...], delta: float) -> float:
    if not all(m.bounded for m in mechanisms):
        return math.inf
    losses = []
    precision = 0.0  # Gaussians that sample everyone compose exactly, into one
    for m in mechanisms:
        if m.pure_epsilon is not None:
            parameters = DifferentialPrivacyParameters(m.pure_epsilon * m.releases)
            losses.append(pld.from_privacy_parameters(parameters, _INTERVAL))
        elif not m.noise:
            return math.inf
        elif m.sample_rate == 1:
            precision += m.steps * m.releases / m.noise**2
        else:
            losses.append(_gaussian(m.noise, m.sample_rate).self_compose(m.steps * m.releases))
    if not losses:
        return float(get_epsilon_gaussian(precision**-0.5, delta)) if precision else 0.0
    if precision:
        losses.append(_gaussian(precision**-0.5, 1.0))
    return float(reduce(lambda a, b: a.compose(b), losses).get_epsilon_for_delta(delta))


@lru_cache(maxsize=32)
def _gaussian(noise: float, sample_rate: float) -> pld.PrivacyLossDistribution:
    return pld.from_gaussian_mechanism(noise, sampling_prob=sample_rate, value_discretization_interval=_INTERVAL)
