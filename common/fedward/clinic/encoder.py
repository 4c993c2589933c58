"""A site's part of the clinic's model: its encoder, refitted on its own training samples with no noise."""

from dataclasses import dataclass

import numpy as np
from scipy.special import logit

from fedward.samples import Samples
from fedward.study.schema import VerticalStudy
from fedward.training import ridge
from fedward.training.block import Block
from fedward.training.evidence import QUALITIES, coarse_quality

FOLDS = 10
# The prior. The logit is this multiple of the published one, give or take as much again, plus a linear function of the
# features with this standard deviation. Choosing it by the data did worse: randomised labels say too little about it.
_PUBLISHED = 0.5
_SPREAD = 2.5
# A site's event rate is shrunk toward the study's by this many patients.
_RATE_PATIENTS = 20


@dataclass(frozen=True)
class Encoder:
    """A linear function of what the published encoder's head reads, and of its logit."""

    centre: np.ndarray
    weights: np.ndarray
    # The log odds ratio of the site's event rate to the study's.
    shift: float
    usual_quality: float

    def logits(self, published: Block, samples: Samples) -> np.ndarray:
        linear = (_features(published, samples) - self.centre) @ self.weights
        return reliability(_quality(samples), self.usual_quality) * linear + self.shift


def fit(study: VerticalStudy, published: Block, training: Samples, flip_rate: float) -> tuple[Encoder, np.ndarray]:
    """The encoder, and each training sample's logit from a fit without that patient's labels.

    Samples with no label count toward the centre and the scale.
    """
    x, quality, labelled = _features(published, training), _quality(training), training.label >= 0
    as_published = np.append(np.zeros(x.shape[1] - 1), 1)
    if not labelled.any():
        unchanged = Encoder(0 * as_published, as_published, 0.0, usual_quality(quality))
        return unchanged, unchanged.logits(published, training)
    usual = usual_quality(quality)
    trust = reliability(quality, usual)
    centre = np.average(x, axis=0, weights=trust)
    design = trust[:, None] * (x - centre)
    spread = np.sqrt(design[:, :-1].var(axis=0).sum())
    scale = np.append(np.full(x.shape[1] - 1, _SPREAD / max(spread, 1e-3)), _PUBLISHED)

    def weights(rows: np.ndarray) -> np.ndarray:
        given = study, design[rows] * scale, training.take(rows)
        return scale * ridge.fit(*given, penalty=1, toward=as_published, flip_rate=flip_rate).weights

    shift, fold = _shift(study, training.take(labelled), flip_rate), training.patients() % FOLDS
    cross_fitted = np.full(len(training), shift)
    for held in np.unique(fold):
        cross_fitted[fold == held] += design[fold == held] @ weights(labelled & (fold != held))
    return Encoder(centre, weights(labelled), shift, usual), cross_fitted


def usual_quality(quality: np.ndarray) -> float:
    return float(np.median(coarse_quality(quality).prod(axis=-1))) if len(quality) else QUALITIES[-1] ** 2


def reliability(quality: np.ndarray, usual: float | np.ndarray) -> np.ndarray:
    """From 0 to 1: how far an input is believed. It is relative, since a camera may score low on all its pictures."""
    return np.minimum(coarse_quality(quality).prod(axis=-1) / usual, 1) ** 2


def _shift(study: VerticalStudy, labelled: Samples, flip_rate: float) -> float:
    rate = np.clip((labelled.label.mean() - flip_rate) / (1 - 2 * flip_rate), 0, 1)
    patients = labelled.keys["patient_id"].nunique() * (1 - 2 * flip_rate) ** 2
    shrunk = np.average([rate, study.event_rate], weights=[patients, _RATE_PATIENTS])
    return float(logit(shrunk) - logit(study.event_rate))


def _features(published: Block, samples: Samples) -> np.ndarray:
    read = [np.zeros((0, published.head.in_features))]
    with published.head.register_forward_hook(lambda _, given, __: read.append(given[0].cpu().numpy())):
        logits = published.logits(samples)
    return np.nan_to_num(np.column_stack([np.concatenate(read), logits]), posinf=0, neginf=0)


def _quality(samples: Samples) -> np.ndarray:
    assert samples.quality is not None
    return samples.quality
