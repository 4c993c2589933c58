"""The noised statistics of a run: a site's size, its residuals and its score bins. One patient adds at most 1."""

import numpy as np
from scipy.special import expit, logit

from fedward.data.samples import Samples
from fedward.privacy.accounting import Mechanism
from fedward.privacy.noise import add_noise

# Three times p(1 - p) is as much as fits beside y - p in a vector of length 1.
SLOPE_GAIN = 3.0
# Edges of the score bins, as logits around the study's event rate. Few bins, since each one gets the whole noise.
BIN_EDGES = np.array([-0.75, 0.0, 0.75])
BIN_COUNT = len(BIN_EDGES) + 1


def noised_size(samples: Samples, mechanism: Mechanism) -> np.ndarray:
    return add_noise(np.array([samples.keys["patient_id"].nunique()]), mechanism, bound=1)


def noised_residuals(samples: Samples, logits: np.ndarray, mechanism: Mechanism, *, per_patient: int) -> np.ndarray:
    """The slope and curvature of the likelihood in the intercept."""
    risk = expit(logits)
    rows = np.column_stack([samples.label - risk, SLOPE_GAIN * risk * (1 - risk)])
    return add_noise(bounded_sum(rows, samples.patients(), per_patient), mechanism, bound=1)


def noised_bins(
    samples: Samples, logits: np.ndarray, mechanism: Mechanism, *, per_patient: int, event_rate: float
) -> np.ndarray:
    """Samples in each score bin: first those without the event, then those with it."""
    cell = samples.label * BIN_COUNT + np.searchsorted(BIN_EDGES + logit(event_rate), logits, side="right")
    return add_noise(bounded_sum(np.eye(2 * BIN_COUNT)[cell], samples.patients(), per_patient), mechanism, bound=1)


def bounded_sum(rows: np.ndarray, patient: np.ndarray, per_patient: int) -> np.ndarray:
    """Sum rows so that no patient adds a vector longer than 1.

    A patient's weight depends on their number of rows and not on their outcome, so rates stay unbiased. Rows are no
    longer than 1 as they come; the clip makes sure.
    """
    counts = np.bincount(patient)
    totals = np.zeros((len(counts), rows.shape[1]))
    np.add.at(totals, patient, rows / np.maximum(counts, per_patient)[patient, None])
    totals = totals[np.isfinite(totals).all(axis=1)]
    return (totals / np.maximum(np.linalg.norm(totals, axis=1, keepdims=True), 1)).sum(axis=0)
