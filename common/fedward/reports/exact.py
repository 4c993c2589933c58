"""Exact test results. They are outside epsilon, so they leave a site only if that site allows it.

They travel as one vector that can be summed: a `Tested` for each view, earlier horizon and subgroup, and some totals.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch

from fedward.reports import survival
from fedward.reports.tested import COARSE, COUNTS, FINE, UNIT, Tested
from fedward.samples import Samples
from fedward.study.schema import Study, VerticalStudy
from fedward.training.block import Block
from fedward.training.fusion import FusionAttention, corrupt

# The sums of the C-index are sent as whole numbers, and then what is left as multiples of this.
_FRACTION = 2.0**-20


class View(NamedTuple):
    """The test set with only some modalities, perhaps one of them corrupted, under attention or a plain average."""

    kept: tuple[str, ...]
    corrupted: str | None = None
    averaged: bool = False


class Horizon(NamedTuple):
    days: int


class Group(NamedTuple):
    by: str
    group: str


Part = View | Horizon | Group


def views(study: Study) -> list[View]:
    """The first is the test set as it is."""
    if not (names := tuple(_fused(study))):
        return [View(())]
    sizes = range(len(names), 0, -1) if len(names) <= 4 else (len(names), len(names) - 1, 1)
    masked = [View(kept) for size in sizes for kept in itertools.combinations(names, size)]
    spoiled = [View(names, name, averaged) for name in names for averaged in (False, True)]
    return [*masked, View(names, averaged=True), *spoiled]


def parts(study: Study) -> list[Part]:
    """Views and subgroups are judged by the last horizon."""
    groups = [Group(name, level) for name, levels in study.subgroup_levels().items() for level in levels]
    return [*views(study), *map(Horizon, study.horizons[:-1]), *groups]


@dataclass(frozen=True)
class Results:
    study: Study
    tested: dict[Part, Tested]
    training: np.ndarray  # COUNTS
    attention: np.ndarray  # [views, modalities]: the sum over samples
    concordance: np.ndarray  # survival.concordance_sums

    @property
    def whole(self) -> Tested:
        return next(iter(self.tested.values()))

    @classmethod
    def of(
        cls,
        study: Study,
        model: Block,
        intercept: float,
        train: Samples,
        test: Samples,
        *,
        seed: int | None = None,
        logits: np.ndarray | None = None,
    ) -> Self:
        """Results that are to be pooled need a secret `seed` for their replicates. `logits` saves scoring `test`."""
        logits = model.logits(test) + intercept if logits is None else logits
        tested: dict[Part, Tested] = {}
        attention = []
        last, rate, whole = max(study.horizons, default=None), study.event_rate, views(study)[0]
        for part in parts(study):
            if isinstance(part, Horizon):
                tested[part] = Tested.of(test, logits, part.days, rate, seed)
            elif isinstance(part, Group):
                chosen = _in_group(study, part, test)
                tested[part] = Tested.of(test.take(chosen), logits[chosen], last, rate, seed)
            else:
                shown, scorer = show(part, _fused(study), test), model
                if isinstance(model, FusionAttention):
                    scorer = FusionAttention(len(study.modalities), model.settings) if part.averaged else model
                    attention.append(scorer.weights_by_modality(shown.rows).sum(axis=0))
                own = logits if part == whole else scorer.logits(shown) + intercept
                tested[part] = Tested.of(shown, own, last, rate, seed if part == whole else None)
        concordance = np.zeros(survival.CONCORDANCE_SUMS)
        if test.follow_up is not None:
            concordance = survival.concordance_sums(test.follow_up, logits, test.patients())
        training = np.array([train.keys["patient_id"].nunique(), len(train), train.label.sum()])
        weights = np.reshape(attention, (len(views(study)), len(_fused(study))))
        return cls(study, tested, training, weights, concordance)

    def pack(self) -> np.ndarray:
        threshold, unit = self.study.flag_from(), _unit(self.study)
        packed = [tested.pack(threshold, _resolution(part), unit) for part, tested in self.tested.items()]
        fraction, whole = np.modf(self.concordance)
        return np.concatenate([*packed, self.training, self.attention.ravel() / UNIT, whole, fraction / _FRACTION])

    @staticmethod
    def packed_length(study: Study) -> int:
        return sum(_lengths(study))

    @classmethod
    def unpack(cls, study: Study, vector: np.ndarray) -> Self:
        *packed, training, attention, whole, fraction = np.split(vector, np.cumsum(_lengths(study)[:-1]))
        tested = {
            part: Tested.unpack(own, study.flag_from(), _resolution(part), _unit(study))
            for part, own in zip(parts(study), packed, strict=True)
        }
        weights = attention.reshape(len(views(study)), len(_fused(study))) * UNIT
        return cls(study, tested, training, weights, whole + fraction * _FRACTION)


def _fused(study: Study) -> list[str]:
    return list(study.modalities) if isinstance(study, VerticalStudy) else []


def _in_group(study: Study, group: Group, samples: Samples) -> np.ndarray:
    levels = study.subgroup_levels()
    if samples.subgroups is None:
        return np.full(len(samples), group.group == levels[group.by][-1])
    return samples.subgroups[:, list(levels).index(group.by)] == levels[group.by].index(group.group)


def _resolution(part: Part) -> float:
    return COARSE if isinstance(part, Group) else FINE


def _unit(study: Study) -> float:
    return UNIT if study.horizons else 1


def _lengths(study: Study) -> list[int]:
    totals = [len(COUNTS), len(views(study)) * len(_fused(study)), *[survival.CONCORDANCE_SUMS] * 2]
    return [Tested.packed_length(_resolution(part)) for part in parts(study)] + totals


def show(view: View, modalities: Sequence[str], samples: Samples) -> Samples:
    if not modalities or (view.kept == tuple(modalities) and not view.corrupted):
        return samples
    rows = samples.rows * np.isin(modalities, view.kept)[:, None]
    if view.corrupted:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # attention and the average meet the same corruption
            which = modalities.index(view.corrupted)
            rows[:, which] = corrupt(torch.tensor(rows[:, which])).numpy()
    return replace(samples, rows=rows).take(rows[..., 0].any(axis=1))
