"""One frozen plan gives both the noise that a site adds and the cost that it is charged.

A plan follows from the study and the round budget alone, so its cost is known before any data is read.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np
from dp_accounting import get_sigma_gaussian

from fedward.errors import Refusal
from fedward.privacy.accounting import EVERYONE, Mechanism, epsilon
from fedward.privacy.breaches import breaches
from fedward.study.schema import FUSION, LABELS, PREDICTOR, Study, VerticalStudy

RESIDUALS = "residuals"
BINS = "bins"

# Under a temporal split the same patients are trained on and tested, so evaluation takes a part of one budget.
_TEMPORAL_EVALUATION_SHARE = 0.15
# Newton steps of the calibration. One does not reach an intercept or a slope that is far off.
_CALIBRATION_STEPS = 2
# A patient's gradient spreads over about this many directions. It sets how many patients the noise is worth.
_GRADIENT_DIRECTIONS = 30
# Noise is searched on a lattice with this ratio, so every machine arrives at the same plan.
_LATTICE = 1.001


def size_of(block: str) -> str:
    return f"size/{block}"


def training_of(block: str) -> str:
    return f"training/{block}"


@dataclass(frozen=True)
class Plan:
    rounds: int
    delta: float
    mechanisms: tuple[Mechanism, ...]
    # Randomised labels reach only the study's sites. They are charged to the label site, beside the study's epsilon.
    labels: Mechanism | None = None
    aggregation: Mapping[str, str] = field(default_factory=dict)  # by block
    # How many sites' noise makes up a mechanism's. Above 1, only their sum is private. Sizes are never shared.
    shares: int = 1

    def __getitem__(self, name: str) -> Mechanism:
        return {mechanism.name: mechanism for mechanism in self.mechanisms}[name]

    def epsilon(self, released: Mapping[str, int] | None = None) -> float:
        """The cost of the whole run, or of the releases counted so far."""
        done = [m if released is None else replace(m, releases=released.get(m.name, 0)) for m in self.mechanisms]
        return epsilon({"": done}, self.delta)

    def charges(self, *, holds_labels: bool) -> tuple[Mechanism, ...]:
        return (*self.mechanisms, self.labels) if holds_labels and self.labels else self.mechanisms

    def size(self, block: str, noised: float) -> float:
        """A site's size for dividing and weighting. A count below its own noise says only that the site is small."""
        return max(noised, self[size_of(block)].noise, 1.0)

    def share_of(self, mechanism: Mechanism, *, step: float = 0.0, length: int = 1) -> Mechanism:
        """What one site draws for `length` values, on a grid whose `step` is given as a part of one patient's reach.

        Rounding adds to that reach, and would swallow a share that is finer than the grid.
        """
        if self.shares == 1:  # the site's part is private before it is rounded
            return mechanism
        share = mechanism.noise * (1 + step * math.sqrt(length)) / math.sqrt(self.shares)
        return replace(mechanism, noise=share and max(share, 2 * step))

    def run_noise(self, block: str) -> float:
        """The noise in a site's summed gradient when all steps are averaged, in clip bounds."""
        m = self[training_of(block)]
        return m.noise / m.sample_rate / math.sqrt(m.steps * m.releases)

    def weights(self, block: str, sizes: Sequence[float]) -> np.ndarray:
        """Weights that sum to 1. By default inverse variance: by size without noise, nearer size squared with it."""
        n = np.array([self.size(block, size) for size in sizes])
        precision = n**2 / (n / _GRADIENT_DIRECTIONS + self.run_noise(block) ** 2)
        aggregation = self.aggregation.get(block, "") if self.shares == 1 else "size"  # every patient counts alike
        chosen = {"size": n, "sum": np.ones_like(n)}.get(aggregation, precision)
        return chosen / chosen.sum()

    def per_patient(self, block: str, sizes: Sequence[float]) -> np.ndarray:
        """The factor that turns each site's sum over patients into its part of the weighted mean."""
        return self.weights(block, sizes) / [self.size(block, size) for size in sizes]

    def noise_factor(self, per_patient: np.ndarray) -> float:
        """The factor on a mechanism's noise in a sum of sites' parts that have these factors."""
        return float(np.linalg.norm(per_patient)) / math.sqrt(self.shares)

    def unweighted(self, block: str, sizes: Sequence[float]) -> float:
        """The number of patients whose plain mean would be as precise as the weighted one, noise apart."""
        return 1 / float(self.weights(block, sizes) @ self.per_patient(block, sizes))

    def worth(self, block: str, sizes: Sequence[float]) -> float:
        """About how many patients would teach a block as much without noise as these sites do with it."""
        noise = self.noise_factor(self.per_patient(block, sizes)) * self.run_noise(block)
        return 1 / (1 / self.unweighted(block, sizes) + _GRADIENT_DIRECTIONS * noise**2)


def noise_shares(study: Study, sites: int) -> int:
    """Shares are sized for a quorum less one: a sum may have no more sites, and each of them knows its own share."""
    return max(1, study.federation.quorum_of(sites) - 1) if study.privacy.noise == "shared" else 1


def make_plan(study: Study, rounds: int | None = None, *, sites: int = 1, stored: tuple[Mechanism, ...] = ()) -> Plan:
    """Share the study's epsilon among everything that a run makes public.

    Only shared noise depends on the `sites` of the roster. A run keeps the mechanisms that were `stored` as it began.
    """
    rounds = study.training.rounds if rounds is None else rounds
    if not 1 <= rounds <= study.training.max_rounds:
        raise Refusal(f"The study allows 1 to {study.training.max_rounds} rounds (training.max_rounds), not {rounds}.")
    privacy = study.privacy
    disjoint = study.split.by == "patient"
    train, test = ((study.split.test, 1.0), (0.0, study.split.test)) if disjoint else (EVERYONE, EVERYONE)

    parts = {PREDICTOR: 1.0}
    labels = None
    if isinstance(study, VerticalStudy):
        parts = dict.fromkeys(study.modalities, (1 - study.fusion.share) / len(study.modalities))
        parts[FUSION] = study.fusion.share
        labels = Mechanism(name=LABELS, patients=train, pure_epsilon=privacy.epsilon and study.labels.epsilon)

    shares = {Mechanism(name=RESIDUALS, patients=train, releases=_CALIBRATION_STEPS): privacy.calibration_share}
    for block, training in study.blocks().items():
        steps = Mechanism(
            name=training_of(block),
            patients=train,
            sample_rate=1.0 if training.local_epochs else training.sample_rate,
            steps=1 if training.local_epochs else training.local_steps,
            releases=training.rounds if block == FUSION and not study.joint else rounds,
        )
        shares[Mechanism(name=size_of(block), patients=train)] = privacy.size_share / len(parts)
        shares[steps] = (1 - privacy.size_share - privacy.calibration_share) * parts[block]
    bins = Mechanism(name=BINS, patients=test)
    budgets = [shares, {bins: 1.0}] if disjoint else [shares | {bins: _TEMPORAL_EVALUATION_SHARE}]
    noised = [m for budget in budgets for m in _calibrate(tuple(budget.items()), privacy.epsilon, privacy.delta)]
    if privacy.epsilon and privacy.sigma:
        noised = [replace(m, noise=privacy.sigma) if m.name in map(training_of, parts) else m for m in noised]
    if breaches(study):
        noised = [replace(m, bounded=False) for m in noised]
    aggregation = {block: training.aggregation for block, training in study.blocks().items()}
    return Plan(rounds, privacy.delta, stored or tuple(noised), labels, aggregation, noise_shares(study, sites))


@lru_cache(maxsize=64)
def _calibrate(shares: tuple[tuple[Mechanism, float], ...], target: float | None, delta: float) -> list[Mechanism]:
    """The least noise, in proportion to the shares, that the accountant accepts."""
    if target is None:
        return [mechanism for mechanism, _ in shares]
    single = get_sigma_gaussian(target, delta)

    def at(point: int) -> list[Mechanism]:
        scale = _LATTICE**point
        return [replace(m, noise=scale * m.sample_rate * math.sqrt(m.steps * m.releases / s)) for m, s in shares]

    def fits(point: int) -> bool:
        return epsilon({"": at(point)}, delta) <= target

    # Sampling a few patients for a few steps can need far more noise than the proportion gives: start high.
    floor = max(0.6 / m.noise for m in at(0) if m.sample_rate < 1) if any(m.sample_rate < 1 for m, _ in shares) else 0
    high = math.ceil(math.log(max(single, floor), _LATTICE))
    stride = 16
    while not fits(high):
        high, stride = high + stride, stride * 2
    low = high - 16
    while fits(low):
        low, high = low - 128, low
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if fits(middle) else (middle, high)
    return at(high)
