"""The private step: sample patients, clip each one's gradient, add noise, scale. Every block trains through it."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from fedward.data.samples import Samples
from fedward.models.block import Block
from fedward.models.objective import Objective
from fedward.privacy.accounting import Mechanism
from fedward.privacy.gradients import patient_gradients
from fedward.privacy.noise import add_noise, refresh_torch, sample_patients

# These bound memory and change no result.
_CHUNK_SAMPLES = 384
_CHUNK_GRADIENT_VALUES = 12_000_000
# Clipping aims this much short of the bound, to cover rounding in single precision.
_ROUNDING = 1e-4


def local_update(
    model: Block, samples: Samples, objective: Objective, mechanism: Mechanism, *, size: float
) -> np.ndarray:
    """Take the mechanism's steps of DP-SGD and return the change in the weights.

    `size` is the site's noised size: dividing by the true one would leak it. An empty batch still gets its noise.
    """
    refresh_torch()
    training = objective.training
    start = model.weights()
    change = np.zeros(len(start))
    patient = samples.patients()
    for step in range(mechanism.steps):
        if step:
            model.load(start + change)
        drawn = sample_patients(patient.max(initial=-1) + 1, mechanism)
        total = clipped_sum(model, samples.take(drawn[patient]), objective, clip=training.clip)
        noised = add_noise(total, mechanism, bound=training.clip)
        change -= training.learning_rate / (mechanism.sample_rate * size) * noised
    return change


def clipped_sum(model: Block, samples: Samples, objective: Objective, *, clip: float) -> np.ndarray:
    """The sum of patients' gradients, each of length at most `clip`, whatever that patient's data.

    All of a patient's samples and adversarial copies share one gradient. One that is not finite counts as zero.
    """
    total = torch.zeros(model.size(), dtype=torch.float64, device=model.device())
    for rows, patient in _chunks(samples.patients(), max(1, _CHUNK_GRADIENT_VALUES // model.size())):
        x, y, owner = (model.tensor(part) for part in (samples.inputs(rows), samples.label[rows], patient))
        batches = [
            (owner[source], partial(objective.loss, model, inputs, y[source], weight))
            for source, inputs, weight in objective.batches(model, x, y)
        ]
        gradients = patient_gradients(model.train(), batches, int(patient[-1]) + 1)
        norm = torch.stack([gradient.norm(dim=1) for gradient in gradients]).norm(dim=0)
        finite = norm.isfinite()
        if not finite.all():
            norm, gradients = norm[finite], [gradient[finite] for gradient in gradients]
        factor = (clip * (1 - _ROUNDING) / norm).clamp(max=1)
        total += torch.cat([factor @ gradient for gradient in gradients])
    return total.cpu().numpy()


def _chunks(patient: np.ndarray, most_patients: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Rows of whole patients with like numbers of samples, and each row's patient, numbered from 0 in the chunk."""
    counts = np.bincount(patient)
    rows = np.lexsort((patient, counts[patient]))
    counts = np.sort(counts)
    first = row = 0
    while first < len(counts):
        ahead = counts[first : first + most_patients]
        taken = ahead[: max(1, np.count_nonzero(ahead * np.arange(1, len(ahead) + 1) <= _CHUNK_SAMPLES))]
        yield rows[row : row + taken.sum()], np.repeat(np.arange(len(taken)), taken)
        first, row = first + len(taken), row + taken.sum()
