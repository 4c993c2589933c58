"""The label site's part of the clinic's model: a fusion of the sites' evidence, fitted on true labels with no noise.

A sample's row has for each modality the evidence of the site's own encoder, then the published encoder's logit, and
then 1 if the site is the label site. Where a modality's sites are many and small, the published encoder knows more.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fedward.clinic.encoder import FOLDS, reliability, usual_quality
from fedward.samples import Samples
from fedward.study.schema import VerticalStudy
from fedward.training import ridge
from fedward.training.fusion import EVIDENCE, Attention
from fedward.training.hazard import Hazard

_QUALITY, _PUBLISHED, _OWN = slice(2, EVIDENCE), EVIDENCE, EVIDENCE + 1
# The prior on the weights of a site's encoder and of the published one. The latter has seen the training samples, so
# it is pulled below zero, and counts only if it adds much.
_PENALTY, _TOWARD = np.array([1.0, 4.0]), np.array([0.0, -1.0])
# Every modality keeps this weight, so that a sample is still ranked when it has only one that showed no use.
_LEAST_WEIGHT = np.array([0.01, 0.0])
# The spread of a modality whose evidence does not vary, for attention.
_LEAST_SPREAD = 1e-4


@dataclass(frozen=True)
class WeightedSum:
    """Of the modalities' logits. A missing one counts as that modality's mean, so presence alone predicts nothing."""

    centre: np.ndarray  # [modalities, the site's encoder and the published one]
    usual_quality: np.ndarray
    fitted: ridge.Fit
    # The standard deviation of what each modality adds to the logit.
    spread: np.ndarray

    @classmethod
    def fit(cls, study: VerticalStudy, training: Samples) -> Self:
        """No weight is negative: an encoder that learnt only noise is left out, not turned round."""
        rows, count = training.rows, len(study.modalities)
        present = rows[..., 0].sum(axis=0).clip(min=1)
        centre = (rows[..., :1] * rows[..., [1, _PUBLISHED]]).sum(axis=0, dtype=float) / present[:, None]
        usual = np.array([usual_quality(own[own[:, 0] > 0, _QUALITY]) for own in rows.swapaxes(0, 1)])
        x = _inputs(rows, centre, usual)
        penalty, toward, least = (np.tile(pair, count) for pair in (_PENALTY, _TOWARD, _LEAST_WEIGHT))
        fitted = ridge.fit(study, x, training, penalty=penalty, toward=toward, offset=x @ least, nonnegative=True)
        fitted = fitted._replace(weights=fitted.weights + least)
        added = (x * fitted.weights).reshape(len(x), count, 2).sum(axis=2)
        return cls(centre, usual, fitted, np.sqrt((added**2).sum(axis=0) / present).clip(min=_LEAST_SPREAD))

    def logits(self, rows: np.ndarray) -> np.ndarray:
        return self.fitted.logits(_inputs(rows, self.centre, self.usual_quality))

    def attention(self, rows: np.ndarray) -> np.ndarray:
        """Each modality's share of how far the logit can move, given the quality of its input."""
        reach = self.spread * rows[..., 0] * reliability(rows[..., _QUALITY], self.usual_quality)
        return reach / reach.sum(axis=1, keepdims=True).clip(min=1e-12)


class ClinicFusion(Attention):
    """All sites' evidence or, if cross-validation prefers that, the label site's own for the samples that have any.

    Its logits include the intercept.
    """

    def __init__(self, study: VerticalStudy, training: Samples) -> None:
        super().__init__()
        own = own_only(training)
        self.together = WeightedSum.fit(study, training)
        self.alone = WeightedSum.fit(study, own) if len(own) else None
        self.keeps_alone = bool(
            len(own) and _losses(study, own).sum() < _losses(study, training)[has_own(training.rows)].sum()
        )
        self.baseline = (self.alone if self.alone and self.keeps_alone else self.together).fitted.baseline

    def logits(self, samples: Samples) -> np.ndarray:
        found = self.together.logits(samples.rows)
        if self.alone and self.keeps_alone:
            return np.where(has_own(samples.rows), self.alone.logits(_own(samples.rows)), found)
        return found

    def weights_by_modality(self, rows: np.ndarray) -> np.ndarray:
        found = self.together.attention(rows)
        if self.alone and self.keeps_alone:
            return np.where(has_own(rows)[:, None], self.alone.attention(_own(rows)), found)
        return found


def rows_of(evidence: np.ndarray, published: np.ndarray, own: np.ndarray) -> np.ndarray:
    """From both models' evidence, [samples, modalities, EVIDENCE], and which of it is the label site's `own`."""
    return np.dstack([evidence, published[..., 1], own]).astype(np.float32) * (evidence[..., :1] > 0)


def as_published(samples: Samples) -> Samples:
    """What the published fusion reads."""
    return replace(samples, rows=samples.rows[..., [0, _PUBLISHED, *range(2, EVIDENCE)]])


def own_only(samples: Samples) -> Samples:
    """What the label site would have without its partners."""
    return replace(samples, rows=_own(samples.rows)).take(has_own(samples.rows))


def has_own(rows: np.ndarray) -> np.ndarray:
    return np.asarray(rows[..., _OWN].any(axis=1))


def _own(rows: np.ndarray) -> np.ndarray:
    return rows * rows[..., _OWN:] * (np.arange(rows.shape[2]) != _PUBLISHED)


def _inputs(rows: np.ndarray, centre: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """[samples, 2 * modalities]. A site has already scaled its own encoder's logit by the input's reliability."""
    x = rows[..., :1] * (rows[..., [1, _PUBLISHED]] - centre)
    x[..., 1] *= reliability(rows[..., _QUALITY], usual)
    return x.reshape(len(rows), centre.size)


def _losses(study: VerticalStudy, samples: Samples) -> np.ndarray:
    """Each sample's negative log-likelihood, under a fit without its patient."""
    fold, losses = samples.patients() % FOLDS, np.zeros(len(samples))
    for held in np.unique(fold):
        fusion, part = WeightedSum.fit(study, samples.take(fold != held)), samples.take(fold == held)
        losses[fold == held] = -Hazard(study, fusion.fitted.baseline).log_likelihood(fusion.logits(part.rows), part)
    return losses
