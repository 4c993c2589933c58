"""The papers' local training: passes over shuffled batches, clipping by sample or not at all, and late noise."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedward.privacy.accounting import Mechanism
from fedward.privacy.noise import add_noise, refresh_torch, sample_patients, secure_generator
from fedward.privacy.step import clipped_sum
from fedward.samples import Samples
from fedward.study.training import Training
from fedward.training.block import Block, divergence
from fedward.training.descent import Descent
from fedward.training.objective import Objective

# The column of a sample's keys that holds the fusion's logit for it, in joint training.
FUSED = "fused"


@dataclass(frozen=True)
class Distillation(Objective):
    """An encoder's logit is also pulled toward the fused one, where a sample has that."""

    kl_weight: float = 0.0

    def batch(self, model: Block, samples: Samples, rows: np.ndarray) -> tuple[Tensor, Callable[[], Tensor]]:
        if FUSED not in samples.keys:
            return super().batch(model, samples, rows)
        y = model.tensor(self.targets(samples, rows))
        source, x, weight = self.rows(model, model.tensor(samples.inputs(rows)), y)
        fused = model.tensor(samples.keys[FUSED].to_numpy(np.float32)[rows])[source]

        def pull(logit: Tensor) -> Tensor:
            return self.kl_weight * fused.isfinite() * divergence(fused.nan_to_num(), logit)

        return source, lambda: self.loss(model, x, y[source], weight, pull)


def local_update(
    model: Block,
    samples: Samples,
    objective: Objective,
    mechanism: Mechanism,
    *,
    size: float,
    progress: float = 0.0,
    noise_on: str = "step",
) -> np.ndarray:
    refresh_torch()
    training = objective.training
    descent, sensitivity = Descent(model, training, progress), training.clip or 1.0
    for batch, divisor in _batches(as_units(samples, training), training, mechanism, size):
        if training.clip is None:
            before, total = descent.start(), _plain_sum(descent.model(), batch, objective)
            descent.change[:] = model.weights() - before  # running statistics move in the forward pass
        else:
            total = clipped_sum(descent.model(), batch, objective, clip=training.clip)
        descent.step((add_noise(total, mechanism, sensitivity=sensitivity) if noise_on == "step" else total) / divisor)
    if noise_on == "step":
        return descent.change
    return descent.rate * add_noise(descent.change / descent.rate, mechanism, sensitivity=sensitivity)


def as_units(samples: Samples, training: Training) -> Samples:
    """With `clip_per: sample`, each sample is clipped and counted as if it were a patient."""
    if training.clip_per == "patient":
        return samples
    return replace(samples, keys=samples.keys.assign(patient_id=np.arange(len(samples))))


def _batches(
    samples: Samples, training: Training, mechanism: Mechanism, size: float
) -> Iterator[tuple[Samples, float]]:
    """Each step's batch, and what its summed gradient is divided by."""
    if training.local_epochs is None:
        for _ in range(mechanism.steps):
            yield sample_patients(samples, mechanism), mechanism.sample_rate * size
    elif len(samples):
        for _ in range(training.local_epochs):
            order = secure_generator().permutation(len(samples))
            for rows in np.array_split(order, math.ceil(len(samples) / training.batch_size)):
                yield samples.take(np.sort(rows)), len(rows)


def _plain_sum(model: Block, samples: Samples, objective: Objective) -> np.ndarray:
    """The summed gradient with no clipping. Rows may mix."""
    if not len(samples):
        return np.zeros(model.size())
    _, loss = objective.batch(model, samples, np.arange(len(samples)))
    parameters = list(model.train().requires_grad_(True).parameters())
    try:
        gradients = torch.autograd.grad(loss(), parameters, materialize_grads=True)
    finally:
        model.requires_grad_(False)
    return torch.cat([gradient.flatten() for gradient in gradients]).nan_to_num(0, 0, 0).cpu().double().numpy()
