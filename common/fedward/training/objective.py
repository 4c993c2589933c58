"""The training loss: cross-entropy or focal, corrected for randomised labels, with adversarial copies."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedward.samples import Samples
from fedward.study.endpoint import COMPETING, EVENT
from fedward.study.training import Training
from fedward.training.block import Block
from fedward.training.hazard import Hazard


@dataclass(frozen=True)
class Objective:
    training: Training
    intercept: float
    flip_rate: float = 0.0
    # For samples that have follow-up.
    hazard: Hazard | None = None
    # The loss is divided by this, which widens the clip.
    widening: float = 1.0

    def targets(self, samples: Samples, rows: np.ndarray) -> np.ndarray:
        """Labels or, for time to event, `Hazard.targets`."""
        if self.hazard and samples.follow_up is not None:
            return self.hazard.targets(samples.follow_up[rows]).astype(np.float32)
        return samples.label[rows]

    def batch(self, model: Block, samples: Samples, rows: np.ndarray) -> tuple[Tensor, Callable[[], Tensor]]:
        """Of the batch that is made of `rows`: which of them each of its own rows came from, and its summed loss."""
        y = model.tensor(self.targets(samples, rows))
        source, x, weight = self.rows(model, model.tensor(samples.inputs(rows)), y)
        return source, partial(self.loss, model, x, y[source], weight)

    def loss(
        self,
        model: Block,
        x: Tensor,
        y: Tensor,
        weight: Tensor | float = 1.0,
        extra: Callable[[Tensor], Tensor | float] = lambda _: 0.0,
    ) -> Tensor:
        """The weighted sum of the rows' losses. `extra` adds to each, given its logit."""
        logit = model(x) + self.intercept
        penalty = weight * (model.penalty(x, logit, self.intercept) + extra(logit))
        log_p = _timed(logit, *y.T) if y.dim() > 1 else functional.logsigmoid(logit * (2 * y - 1))
        if self.flip_rate:  # the chance of the label that was seen, after its flip
            log_p = torch.log(self.flip_rate + (1 - 2 * self.flip_rate) * log_p.exp())
        if self.training.loss == "focal":
            alpha = self.training.focal_alpha
            miss = (-log_p.expm1()).clamp(min=math.ulp(1.0))
            weight = weight * torch.where(_events(y), alpha, 1 - alpha) * miss**self.training.focal_gamma
        return (penalty - weight * log_p).sum() / self.widening

    def rows(self, model: Block, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The rows to train on: the sample that each came from, its input and its weight in the loss."""
        pgd, source, clean = self.training.pgd, torch.arange(len(x), device=x.device), model.augment(x)
        if not pgd.steps:
            return source, clean, clean.new_ones(len(x))
        weight = clean.new_tensor([1 - pgd.weight, pgd.weight]).repeat_interleave(len(x))
        return source.repeat(2), torch.cat([clean, self.attack(model, clean, y)]), weight

    def attack(self, model: Block, x: Tensor, y: Tensor) -> Tensor:
        """Projected gradient descent within a box around each row's continuous inputs.

        Each loss falls as the logit moves toward the label, so the logit's gradient has the sign that is needed.
        """
        pgd = self.training.pgd
        step = pgd.step_size * model.movable(x)
        away = 1 - 2 * _events(y).to(x.dtype)
        shift = torch.zeros_like(x)
        network = model.eval().prepared_for(x)
        for _ in range(pgd.steps):
            moved = (x + shift).requires_grad_()
            (gradient,) = torch.autograd.grad(network(moved), moved, away)
            shift = shift.addcmul_(step, gradient.sign()).clamp_(-pgd.radius, pgd.radius)
        return x + shift


def _events(y: Tensor) -> Tensor:
    return (y[:, 0] if y.dim() > 1 else y) == EVENT


def _timed(logit: Tensor, status: Tensor, offset: Tensor, competing: Tensor) -> Tensor:
    """The log-likelihood of `fedward.training.hazard`, less the terms that the logit has no part in."""
    free, free_at_last = functional.logsigmoid(-logit - offset), functional.logsigmoid(-logit)
    censored = free + torch.log1p(-competing * (free_at_last - free).exp())
    event = free + functional.logsigmoid(logit + offset)
    return torch.where(status == EVENT, event, torch.where(status == COMPETING, free_at_last, censored))
