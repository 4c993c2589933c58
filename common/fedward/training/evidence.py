"""Evidence as it leaves a site: one byte for a sample, modality and model, on a public scale.

The label site knows the encoder, so an exact logit would give it the inputs. A byte tells it only a band of them.
"""

import itertools

import numpy as np

from fedward.study.modalities import QUALITY_INDICATORS

# Steps are finest near 0, where the logits of an encoder that was trained under noise lie.
LOGITS = 0.35 * np.sinh(0.29 * np.arange(-13, 14))
QUALITIES = np.array([0.25, 0.7, 0.95])
# The byte of a sample with no evidence, and of one that the site's bounds withhold.
ABSENT, WITHHELD = 0, 255

# Each byte's row: 1 if there is evidence, the logit, and the quality indicators.
_ROWS = np.zeros((256, 2 + QUALITY_INDICATORS))
_levels = [[1, *values] for values in itertools.product(LOGITS, *[QUALITIES] * QUALITY_INDICATORS)]
_ROWS[1 : 1 + len(_levels)] = _levels


def encode(rows: np.ndarray) -> np.ndarray:
    """From exact evidence, [samples, EVIDENCE], to a byte each."""
    places = [_nearest(LOGITS, rows[:, 1]), *(_nearest(QUALITIES, quality) for quality in rows[:, 2:].T)]
    codes = 1 + np.ravel_multi_index(places, (len(LOGITS), *[len(QUALITIES)] * QUALITY_INDICATORS))
    return np.where(rows[:, 0] > 0, codes, ABSENT).astype(np.uint8)


def decode(codes: np.ndarray) -> np.ndarray:
    return _ROWS[codes]


def coarse_quality(quality: np.ndarray) -> np.ndarray:
    """Quality indicators as the label site gets them."""
    return QUALITIES[_nearest(QUALITIES, quality)]


def _nearest(levels: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.searchsorted((levels[1:] + levels[:-1]) / 2, values)
