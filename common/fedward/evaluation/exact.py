"""Exact test results. They are outside epsilon, so they leave a site only if that site allows it.

They travel as one vector that can be summed: a fine histogram of logits by class for each view, some totals, and
bootstrap replicates of four risk bands.
"""

import itertools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch

from fedward.data.samples import Samples
from fedward.evaluation import bootstrap
from fedward.evaluation.metrics import Scores
from fedward.models.block import Block
from fedward.models.fusion import FusionAttention, corrupt
from fedward.study.schema import Study, VerticalStudy

ALL = "all"
COHORT = ("patients", "samples", "events")
# Scores closer than this many logits count as tied.
RESOLUTION = 1 / 512
_REACH = 12
_BINS = int(2 * _REACH / RESOLUTION)
# Totals of attention weights are sent in whole parts of this size.
_ATTENTION_UNIT = 1 / 128


class View(NamedTuple):
    """The test set with only some modalities, perhaps one of them corrupted, under attention or a plain average."""

    kept: tuple[str, ...]
    corrupted: str | None = None
    averaged: bool = False


def views(study: Study) -> list[View]:
    """The first is the test set as it is."""
    if not isinstance(study, VerticalStudy):
        return [View(())]
    names = tuple(study.modalities)
    sizes = range(len(names), 0, -1) if len(names) <= 4 else (len(names), len(names) - 1, 1)
    masked = [View(kept) for size in sizes for kept in itertools.combinations(names, size)]
    spoiled = [View(names, name, averaged) for name in names for averaged in (False, True)]
    return [*masked, View(names, averaged=True), *spoiled]


@dataclass(frozen=True)
class Results:
    scores: dict[View, Scores]
    attention: np.ndarray  # [views, modalities]: the sum over samples
    cohort: np.ndarray  # [training and test, COHORT]
    replicates: np.ndarray  # bootstrap.POOLED

    @property
    def whole(self) -> Scores:
        return next(iter(self.scores.values()))

    @classmethod
    def of(
        cls, study: Study, model: Block, intercept: float, train: Samples, test: Samples, *, seed: int | None = None
    ) -> Self:
        """Results that are to be pooled need a secret `seed` for their replicates."""
        scores, attention = {}, []
        for view in views(study):
            shown = _show(view, _modalities(study), test)
            scorer = model
            if isinstance(model, FusionAttention):
                scorer = FusionAttention(len(_modalities(study)), model.settings) if view.averaged else model
                attention.append(scorer.weights_by_modality(shown.rows).sum(axis=0))
            scores[view] = Scores(shown.label, scorer.logits(shown) + intercept, np.ones(len(shown)))
        cohort = [[part.keys["patient_id"].nunique(), len(part), part.label.sum()] for part in (train, test)]
        replicates = np.zeros(bootstrap.POOLED)
        if seed is not None:
            replicates = bootstrap.band_replicates(scores[views(study)[0]], test.patients(), study.event_rate, seed)
        return cls(scores, np.reshape(attention, (len(scores), len(_modalities(study)))), np.array(cohort), replicates)

    def pack(self) -> np.ndarray:
        histograms = []
        for label, logit, count in self.scores.values():
            cell = np.clip((np.nan_to_num(logit) + _REACH) / RESOLUTION, 0, _BINS - 1).astype(int)
            histograms.append(np.bincount(cell + _BINS * label.astype(int), count, 2 * _BINS))
        totals = self.attention / _ATTENTION_UNIT, self.cohort, self.replicates
        return np.concatenate([*histograms, *(total.ravel() for total in totals)])

    @staticmethod
    def packed_length(study: Study) -> int:
        return sum(map(math.prod, _shapes(study)))

    @classmethod
    def unpack(cls, study: Study, vector: np.ndarray) -> Self:
        shapes = _shapes(study)
        parts = np.split(vector, np.cumsum([math.prod(shape) for shape in shapes[:-1]]))
        histograms, attention, cohort, replicates = map(np.reshape, parts, shapes)
        scores = {}
        for view, histogram in zip(views(study), histograms, strict=True):
            label, cell = np.nonzero(histogram > 0)
            scores[view] = Scores(label, (cell + 0.5) * RESOLUTION - _REACH, histogram[label, cell])
        return cls(scores, attention * _ATTENTION_UNIT, cohort, replicates)


def _shapes(study: Study) -> list[tuple[int, ...]]:
    count = len(views(study))
    return [(count, 2, _BINS), (count, len(_modalities(study))), (2, len(COHORT)), bootstrap.POOLED]


def _modalities(study: Study) -> list[str]:
    return list(study.modalities) if isinstance(study, VerticalStudy) else []


def _show(view: View, modalities: list[str], samples: Samples) -> Samples:
    if not modalities or (view.kept == tuple(modalities) and not view.corrupted):
        return samples
    rows = samples.rows * np.isin(modalities, view.kept)[:, None]
    if view.corrupted:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # attention and the average meet the same corruption
            which = modalities.index(view.corrupted)
            rows[:, which] = corrupt(torch.tensor(rows[:, which])).numpy()
    return replace(samples, rows=rows).take(rows[..., 0].any(axis=1))
