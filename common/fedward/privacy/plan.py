"""One frozen plan gives what can leave a site, the noise that the site adds, and the cost that it is charged.

A plan follows from the study and the round budget alone, so its cost is known before any data is read.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np
from dp_accounting import get_sigma_gaussian

from fedward.errors import OverLimit
from fedward.plugins import papers
from fedward.privacy.accounting import EVERYONE, GAUSSIAN_PART, Mechanism, Span, epsilon
from fedward.privacy.disclosures import disclosures, relays
from fedward.privacy.private_settings import non_private_settings
from fedward.privacy.queries import Query, TestQuery, queries
from fedward.privacy.queries.bins import Bins
from fedward.privacy.queries.count import Count
from fedward.privacy.queries.profile import Profile
from fedward.privacy.queries.residuals import Residuals
from fedward.privacy.releases import Noised, Release, Unbounded
from fedward.study.schema import FUSION, LABELS, PREDICTOR, Study, VerticalStudy
from fedward.study.task import TRAIN, Task

RESIDUALS, BINS = Residuals.name, Bins.name
_SUMMED = "Everyone, summed over sites"

# Under a temporal split the same patients are trained on and tested, so evaluation takes a part of one budget.
_TEMPORAL_EVALUATION_SHARE = 0.15
# A patient's gradient spreads over about this many directions. It sets what noise takes from the sample size.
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
    releases: tuple[Release, ...] = ()
    # Randomised labels reach only the study's sites. They are charged to the label site, beside the study's epsilon.
    labels: Mechanism | None = None
    aggregation: Mapping[str, str] = field(default_factory=dict)  # by block
    # How many sites' noise makes up a mechanism's. Above 1, only their sum is private. See `has_full_noise`.
    shares: int = 1
    sites_per_patient: int = 1
    shared_noise: bool = False
    task: Task = TRAIN
    # The test patients for each patient that a site's size counts.
    test_ratio: float = 1.0

    def __getitem__(self, name: str) -> Mechanism:
        return {mechanism.name: mechanism for mechanism in self.mechanisms}[name]

    def epsilon(self, released: Mapping[str, int] | None = None, *, sites: int | None = None) -> float:
        """The cost of the whole run, or of the releases counted so far, to a patient who is at so many `sites`."""
        done = [m if released is None else replace(m, releases=released.get(m.name, 0)) for m in self.mechanisms]
        return epsilon(at_sites(done, sites or self.sites_per_patient, shared=self.shared_noise), self.delta)

    def steps_of(self, task: str) -> Sequence[int]:
        """The rounds or steps in which a sum is made for `task`. The exact results' sum has no name."""
        found = [self[r.name].releases for r in self.releases if r.task == task and isinstance(r, Noised | Unbounded)]
        return range(1, self.rounds + 1) if task == "train" else range(max(found, default=not task))

    def has(self, name: str) -> bool:
        return any(mechanism.name == name for mechanism in self.mechanisms)

    def noise_in_sum(self, name: str, sites: int) -> float:
        """The standard deviation of the noise in the plain sum of a statistic over so many sites."""
        return self[name].noise * math.sqrt(sites / (1 if has_full_noise(name) else self.shares))

    def for_task(self, task: str) -> "Plan":
        """The plan whose weights apply to the sum for a task."""
        plain = any(isinstance(r, Noised) and r.task == task and r.query and r.query.plain for r in self.releases)
        return replace(self, aggregation=dict.fromkeys(self.aggregation, "size")) if plain else self

    def size(self, block: str, noised: float) -> float:
        """A site's size for dividing and weighting. A count below its own noise says only that the site is small."""
        return max(noised, self[size_of(block)].noise, 1.0)

    def share_of(self, mechanism: Mechanism, *, step: float = 0.0, length: int = 1) -> Mechanism:
        """What one site draws for `length` values, on a fixed-point scale with this `step`, in sensitivities.

        Rounding adds to the sensitivity, and would swallow a share that is finer than a step.
        """
        if self.shares == 1:  # the site's part is private before it is rounded
            return mechanism
        share = mechanism.noise * (1 + step * math.sqrt(length)) / math.sqrt(self.shares)
        return replace(mechanism, noise=share and max(share, 2 * step))

    def run_noise(self, block: str) -> float:
        """The noise in a site's summed gradient when all steps are averaged, in clip bounds."""
        if self.task != TRAIN:
            return 0.0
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

    def effective_size(self, block: str, sizes: Sequence[float]) -> float:
        """The effective sample size: about how many patients would be as precise without noise as these with it."""
        noise = self.noise_factor(self.per_patient(block, sizes)) * self.run_noise(block)
        return 1 / (1 / self.unweighted(block, sizes) + _GRADIENT_DIRECTIONS * noise**2)


def at_sites(mechanisms: Sequence[Mechanism], sites: int, *, shared: bool) -> dict[str, Sequence[Mechanism]]:
    """What a patient at several sites meets, by split key. Under shared noise their terms are in one sum."""
    if not shared or sites == 1:
        return {str(site): mechanisms for site in range(sites)}
    return {
        "": [
            replace(m, releases=m.releases * sites)
            if has_full_noise(m.name)
            else replace(m, noise=m.noise / sites, sample_rate=1 - (1 - m.sample_rate) ** sites)
            for m in mechanisms
        ]
    }


def has_full_noise(name: str) -> bool:
    """Whether a site adds all of this release's noise, also where sites share the rest."""
    return name == Profile.name or name.startswith(size_of(""))


def noise_shares(study: Study, sites: int) -> int:
    """Shares are sized for a quorum less one: a sum may have no more sites, and each of them knows its own share."""
    return max(1, study.federation.quorum_of(sites) - 1) if study.privacy.noise == "shared" else 1


def make_plan(study: Study, rounds: int | None = None, *, sites: int = 1, stored: tuple[Mechanism, ...] = ()) -> Plan:
    """Share the study's epsilon among everything that a run makes public.

    Only shared noise depends on the `sites` of the roster. A run keeps the mechanisms that were `stored` as it began.
    """
    rounds = study.training.rounds if rounds is None else rounds
    if not 1 <= rounds <= study.training.max_rounds:
        raise OverLimit(
            f"The study allows 1 to {study.training.max_rounds} rounds (training.max_rounds), not {rounds}."
        )
    privacy, private, mechanisms = study.privacy, not non_private_settings(study), stored or _mechanisms(study, rounds)
    releases = [*_noised(study, {m.name for m in mechanisms}), *disclosures(study), *relays(study)]
    labels = None
    if isinstance(study, VerticalStudy):
        labels = Mechanism(
            name=LABELS, patients=_sides(study)[0], pure_epsilon=privacy.epsilon and study.labels.epsilon
        )
    return Plan(
        rounds=rounds,
        delta=privacy.delta,
        mechanisms=mechanisms if private else tuple(replace(m, bounded=False) for m in mechanisms),
        releases=tuple(releases if private else papers("release").unbounded(study, releases)),
        labels=labels,
        aggregation={block: training.aggregation for block, training in study.blocks().items()},
        shares=noise_shares(study, sites),
        sites_per_patient=privacy.sites_per_patient,
        shared_noise=privacy.noise == "shared",
        test_ratio=study.split.test / (1 - study.split.test - study.split.validation),
    )


def _noised(study: Study, charged: Collection[str]) -> Iterator[Noised]:
    """Those that have a mechanism: a run that began under an earlier version may lack some."""
    change = "Each round's change to the model"
    for block in study.blocks():
        yield Noised(task="size", block=block, name=size_of(block), what=Count.what, reader="Everyone", query=Count())
        yield Noised(task="train", block=block, name=training_of(block), what=change, reader=_SUMMED)
    yield from (noised_statistic(query, block) for query in queries(study) if query.name in charged)


def noised_statistic(query: Query, block: str) -> Noised:
    return Noised(task=query.name, block=block, name=query.name, what=query.what, reader=_SUMMED, query=query)


def mechanism_of(query: Query, study: Study, patients: Span) -> Mechanism:
    return Mechanism(name=query.name, patients=patients, releases=query.releases(study))


def _sides(study: Study) -> tuple[Span, Span]:
    """The training patients and the test patients."""
    return ((study.split.test, 1.0), (0.0, study.split.test)) if study.split.by == "patient" else (EVERYONE, EVERYONE)


def _mechanisms(study: Study, rounds: int) -> tuple[Mechanism, ...]:
    privacy, (train, test) = study.privacy, _sides(study)
    parts = {PREDICTOR: 1.0}
    if isinstance(study, VerticalStudy):
        parts = dict.fromkeys(study.modalities, (1 - study.fusion.share) / len(study.modalities))
        parts[FUSION] = study.fusion.share

    # Each mechanism with its share of the precision, on the training side and on the test side.
    trained: dict[Mechanism, float] = {}
    tested: dict[Mechanism, float] = {}
    for query in queries(study):
        if not study.split.test and (query.test or isinstance(query, TestQuery)):
            continue
        share = query.share(study) * (_TEMPORAL_EVALUATION_SHARE if query.test and train == test else 1)
        (tested if query.test else trained)[mechanism_of(query, study, test if query.test else train)] = share
    for block, training in study.blocks().items():
        steps = Mechanism(
            name=training_of(block),
            patients=train,
            sample_rate=1.0 if training.local_epochs else training.sample_rate,
            steps=1 if training.local_epochs else training.local_steps,
            releases=training.rounds if block == FUSION and not study.joint else rounds,
        )
        trained[Mechanism(name=size_of(block), patients=train)] = privacy.size_share / len(parts)
        trained[steps] = (1 - privacy.size_share - privacy.calibration_share) * parts[block]

    budgets = [trained | tested] if train == test or not tested else [trained, tested]
    if isinstance(study, VerticalStudy):
        budgets = [with_roles(study, budget) for budget in budgets]
    target = privacy.epsilon, privacy.delta, privacy.sites_per_patient, privacy.noise == "shared"
    noised = [m for budget in budgets for m in calibrated(tuple(budget.items()), *target)]
    if privacy.epsilon and privacy.sigma:
        noised = [replace(m, noise=privacy.sigma) if m.name in map(training_of, parts) else m for m in noised]
    return tuple(noised)


def with_roles(study: VerticalStudy, shares: dict[Mechanism, float], own: float = 1.0) -> dict[Mechanism, float]:
    """With what one site's record does to each release. Without the label site's record, the whole patient is gone.

    Without another site's, the patient leaves that site's encoders, and stays in all that follows with other evidence.
    Those later releases give up as much of their share as keeps such a record no dearer than a whole patient.
    `own` is what the record does to the releases of its own modalities.
    """
    roles = sorted({role.holds for role in study.sites if LABELS not in role.holds})
    modality_of = {name(modality): modality for modality in study.modalities for name in (size_of, training_of)}
    later = {query.name: math.sqrt(2) if query.never_negative else 2.0 for query in queries(study)}
    later[size_of(FUSION)] = 1.0
    found = {}
    for m, share in shares.items():
        by_role = [own * (modality_of[m.name] in r) if m.name in modality_of else later.get(m.name, 2.0) for r in roles]
        found[replace(m, by_role=tuple(by_role))] = share
    kept = 1.0
    for role in range(len(roles)):
        encoders = sum(share * m.by_role[role] ** 2 for m, share in found.items() if m.name in modality_of)
        rest = sum(share * m.by_role[role] ** 2 for m, share in found.items() if m.name not in modality_of)
        kept = min(kept, (1 - encoders) / rest)
    return {m: share if m.name in modality_of else share * kept for m, share in found.items()}


@lru_cache(maxsize=64)
def calibrated(
    shares: tuple[tuple[Mechanism, float], ...], target: float | None, delta: float, sites: int, shared: bool
) -> list[Mechanism]:
    """The least noise, in proportion to the shares, that the accountant accepts."""
    if target is None:
        return [mechanism for mechanism, _ in shares]
    single = get_sigma_gaussian(target, delta) * math.sqrt(sites)

    def credited(m: Mechanism) -> float:
        return max(m.for_role(role).sample_rate for role in range(len(m.by_role) + 1))

    def at(point: int) -> list[Mechanism]:
        scale = _LATTICE**point
        return [replace(m, noise=scale * credited(m) * math.sqrt(m.steps * m.releases / s)) for m, s in shares]

    def fits(point: int) -> bool:
        return epsilon(at_sites(at(point), sites, shared=shared), GAUSSIAN_PART * delta) <= target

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
