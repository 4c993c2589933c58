"""ProxiWGANP: a conditional Wasserstein GAN with a gradient penalty, whose windows are kept near real ones.

It trains on a site's raw windows, with no noise. A window is [visits, features + 1], as the predictor reads it.
"""

import math
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from fedward.samples import Samples
from fedward.study.schema import Augmentation, Network
from fedward.training.dual_stream import EncoderLayer
from fedward.training.packing import Packed

# The places in a row of attention scores: one vector register of floats.
_SHELF = 16
# The paper gives no weight for the proximity term. Its pull must stay below the critic's, whose slope is 1: a new
# generator's windows are all nearest to the same real one, and a stronger pull makes them all copies of that.
_PROXIMITY_WEIGHT = 0.03


class Layout:
    """A batch without its padding. For attention, short windows share a shelf, on which each sees only itself."""

    def __init__(self, real: Tensor, device: torch.device) -> None:
        lengths, places, filled = real.numpy().sum(1, dtype=int), max(_SHELF, real.shape[1]), [0]
        for length in lengths.tolist():
            if filled[-1] + length > places:
                filled.append(0)
            filled[-1] += length
        used = np.arange(places, 0, -1) <= np.array(filled)[:, None]
        window = np.full(used.shape, -1)
        window[used] = np.arange(len(lengths)).repeat(lengths)
        hidden = np.where(window[:, :, None] == window[:, None], np.float32(0), np.float32(-np.inf))
        self.windows, self.shelves = Packed(real, device), Packed(torch.from_numpy(used), device)
        self.shelves.hidden = torch.from_numpy(hidden).to(device, non_blocking=True)


class Conditional(nn.Module):
    """A Transformer from one vector a visit to another, given the window's class. Padding comes out as zero."""

    def __init__(self, inputs: int, outputs: int, window: int, network: Network) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(inputs, network.width), nn.Linear(network.width, outputs)
        self.label, self.position = nn.Embedding(2, network.width), nn.Embedding(window, network.width)
        self.layers = nn.ModuleList(
            EncoderLayer(network.model_copy(update={"dropout": 0})) for _ in range(network.layers)
        )

    def forward(self, x: Tensor, layout: Layout, y: Tensor) -> Tensor:
        tokens = layout.windows.pack(self.embed(x) + self.label(y)[:, None] + self.position.weight)
        for layer in self.layers:
            tokens = layer(tokens, layout.shelves)
        return layout.windows.spread(self.head(tokens)) * layout.windows.real[..., None]


class Batch(NamedTuple):
    x: Tensor
    layout: Layout
    y: Tensor


class ProxiWGANP:
    """A synthetic window takes its class and its number of visits from a real one.

    `rows` pick real windows. They and the windows' lengths stay on the CPU, so that no step waits for a GPU.
    """

    def __init__(self, windows: Tensor, label: Tensor, settings: Augmentation, network: Network) -> None:
        self.x, self.real, self.y = windows[..., :-1].contiguous(), windows[..., -1].cpu(), label.long()
        _, visits, features = self.x.shape
        self.settings = settings
        self.generator = Conditional(features, features, visits, network).to(windows.device)
        self.critic = Conditional(features, 1, visits, network).to(windows.device)
        self.for_generator, self.for_critic = (
            torch.optim.Adam(network.parameters(), settings.learning_rate, betas=(0.5, 0.9), fused=True)
            for network in (self.generator, self.critic)
        )

    def fit(self) -> None:
        """An epoch is one pass of the critic over the real windows."""
        settings = self.settings
        batches = (b for _ in range(settings.epochs) for b in torch.randperm(len(self.x)).split(settings.batch_size))
        while turn := list(islice(batches, settings.critic_steps)):
            self.step(turn)

    def step(self, turn: list[Tensor]) -> None:
        """A step of the critic on each batch of rows, and after a full turn one of the generator on the last."""
        with torch.no_grad():
            synthetic = self.generate(torch.cat(turn)).split([len(rows) for rows in turn])
        for rows, made in zip(turn, synthetic, strict=True):
            _descend(self.for_critic, self.critic_loss(rows, made))
        if len(turn) == self.settings.critic_steps:
            _descend(self.for_generator, self.generator_loss(rows, self.generate(rows)))

    def generate(self, rows: Tensor) -> Tensor:
        true = self._batch(rows)
        return self.generator(torch.randn_like(true.x), true.layout, true.y)

    def critic_loss(self, rows: Tensor, made: Tensor) -> Tensor:
        true = self._batch(rows)
        between = torch.lerp(true.x, made, torch.rand_like(made[:, :1, :1])).requires_grad_()
        (slope,) = torch.autograd.grad(self._score(between, true).sum(), between, create_graph=True)
        penalty = (slope.flatten(1).norm(dim=1) - 1).square()
        of_made, of_true = self._score(torch.cat([made, true.x]), self._batch(rows.repeat(2))).chunk(2)
        return (of_made - of_true + self.settings.gradient_penalty * penalty).mean()

    def generator_loss(self, rows: Tensor, made: Tensor) -> Tensor:
        true = self._batch(rows)
        return (_PROXIMITY_WEIGHT * self.proximity(made, true.y) - self._score(made, true)).mean()

    def proximity(self, made: Tensor, y: Tensor) -> Tensor:
        """The squared distance to the nearest real window of the same class, where that distance is above tau."""
        distances = torch.cdist(made.detach().flatten(1), self.x.flatten(1))
        nearest = distances.masked_fill(y[:, None] != self.y, math.inf).argmin(1)
        squared = (made - self.x[nearest]).square().sum((1, 2))
        return squared * (squared > (math.inf if self.settings.tau is None else self.settings.tau**2))

    def _batch(self, rows: Tensor) -> Batch:
        real, chosen = self.real[rows], rows.to(self.x.device, non_blocking=True)
        return Batch(self.x[chosen], Layout(real, self.x.device), self.y[chosen])

    def _score(self, x: Tensor, like: Batch) -> Tensor:
        return self.critic(x, like.layout, like.y).sum((1, 2)) / like.layout.windows.real.sum(1)


def augmented(samples: Samples, settings: Augmentation, network: Network, device: str = "cpu") -> Samples:
    """The samples, and after them synthetic events up to the minority ratio. Each has a real event's follow-up."""
    assert samples.window is not None
    events = np.flatnonzero(samples.label == 1)
    count = math.ceil((settings.minority_ratio * len(samples) - len(events)) / (1 - settings.minority_ratio))
    if count <= 0 or not len(events):
        return samples
    windows, label = (torch.tensor(part, device=device) for part in (samples.inputs(), samples.label))
    gan = ProxiWGANP(windows, label, settings, network)
    gan.fit()
    like = torch.tensor(events)[torch.randint(len(events), [count])]
    with torch.no_grad():
        rows = gan.generate(like).flatten(0, 1).cpu().numpy()
    places = len(samples.rows) + np.arange(len(rows), dtype=np.int32).reshape(count, -1)
    keys = pd.DataFrame({"patient_id": [f"\0synthetic-{number}" for number in range(count)]})
    return replace(
        samples.take(np.append(np.arange(len(samples)), like.numpy())),
        keys=pd.concat([samples.keys, keys], ignore_index=True),
        rows=np.concatenate([samples.rows, rows]),
        window=np.concatenate([samples.window, np.where(samples.window[like.numpy()] >= 0, places, -1)]),
    )


def _descend(optimiser: torch.optim.Optimizer, loss: Tensor) -> None:
    optimiser.zero_grad()
    loss.backward(inputs=optimiser.param_groups[0]["params"])
    optimiser.step()
