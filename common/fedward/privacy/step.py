"""The private step: sample patients, clip each one's gradient, add noise, scale. Every block trains through it."""

from collections.abc import Iterator
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from fedward.privacy.accounting import Mechanism
from fedward.privacy.gradients import PatientGradients, full_precision
from fedward.privacy.noise import add_noise, at_most, refresh_torch, sample_patients
from fedward.samples import Samples
from fedward.training.block import Block
from fedward.training.descent import Descent
from fedward.training.objective import Objective

# A patient with more samples brings a random choice of this many to each step.
SAMPLES_A_STEP = 32
# This bounds memory and changes no result.
_CHUNK_SAMPLES = 384
# Clipping aims this much short of the bound, to cover rounding in single precision.
_ROUNDING = 1e-4


def local_update(
    model: Block, samples: Samples, objective: Objective, mechanism: Mechanism, *, size: float, progress: float = 0.0
) -> np.ndarray:
    """Take the mechanism's steps of DP-SGD (Abadi et al., 2016), and return the change in the weights.

    `size` is the site's noised size: dividing by the true one would leak it. An empty batch still gets its noise.
    """
    refresh_torch()
    descent, clip = Descent(model, objective.training, progress), objective.training.clip
    assert clip is not None
    for _ in range(mechanism.steps):
        batch = at_most(sample_patients(samples, mechanism), SAMPLES_A_STEP)
        total = clipped_sum(descent.model(), batch, objective, clip=clip)
        noised = add_noise(total, mechanism, sensitivity=clip)
        noised /= mechanism.sample_rate * size
        descent.step(noised)
    return descent.change


def clipped_sum(model: Block, samples: Samples, objective: Objective, *, clip: float) -> np.ndarray:
    """The sum of patients' gradients, each with an L2 norm of at most `clip`, whatever that patient's data.

    All of a patient's samples and adversarial copies share one gradient. One that is not finite counts as zero.
    """

    def of_chunk(network: Block, chunk: tuple[np.ndarray, np.ndarray]) -> Tensor:
        (rows, patient), parameters = chunk, list[Tensor](network.parameters())
        sizes = [parameter.numel() for parameter in parameters]
        total = parameters[0].new_zeros(sum(sizes), dtype=torch.float64)
        sums = {own: part.view_as(own) for own, part in zip(parameters, total.split(sizes), strict=True)}
        source, loss = objective.batch(network, samples, rows)
        gradients = PatientGradients(network.train(), network.tensor(patient)[source], loss, int(patient[-1]) + 1)
        gradients.add_to(sums, (clip * (1 - _ROUNDING) / gradients.norms).clamp(max=1))
        return total

    if not len(samples):
        return np.zeros(model.size())
    with full_precision(model.device()):
        return reduce(Tensor.add_, model.each(of_chunk, list(_chunks(samples.patients())), "Training")).cpu().numpy()


def _chunks(patient: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Rows of whole patients with like numbers of samples, and each row's patient, numbered from 0 in the chunk."""
    counts = np.bincount(patient)
    rows = np.lexsort((patient, counts[patient]))
    counts = np.sort(counts)
    first = row = 0
    while first < len(counts):
        ahead = counts[first : first + _CHUNK_SAMPLES]
        taken = ahead[: max(1, np.count_nonzero(ahead.cumsum() <= _CHUNK_SAMPLES))]
        yield rows[row : row + taken.sum()], np.repeat(np.arange(len(taken)), taken)
        first, row = first + len(taken), row + taken.sum()
