"""ProxiWGANP: a conditional Wasserstein GAN with a gradient penalty, whose windows are kept near real ones.

It trains on a site's raw windows, with no noise. A window is [visits, features + 1], as the predictor reads it.
"""

import math

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from fedward.data.samples import Samples
from fedward.models.dual_stream import EncoderLayer
from fedward.study.schema import Augmentation, Network


class Conditional(nn.Module):
    """A Transformer from one vector a visit to another, given the window's class. Padding comes out as zero."""

    def __init__(self, inputs: int, outputs: int, window: int, network: Network) -> None:
        super().__init__()
        self.enter, self.leave = nn.Linear(inputs, network.width), nn.Linear(network.width, outputs)
        self.label, self.position = nn.Embedding(2, network.width), nn.Embedding(window, network.width)
        self.layers = nn.ModuleList(
            EncoderLayer(network.model_copy(update={"dropout": 0})) for _ in range(network.layers)
        )

    def forward(self, x: Tensor, real: Tensor, y: Tensor) -> Tensor:
        tokens = self.enter(x) + self.label(y)[:, None] + self.position.weight
        for layer in self.layers:
            tokens = layer(tokens, real.log())
        return self.leave(tokens) * real[..., None]


class ProxiWGANP:
    """A synthetic window takes its class and its number of visits from a real one."""

    def __init__(self, windows: Tensor, label: Tensor, settings: Augmentation, network: Network) -> None:
        self.x, self.real, self.y, self.settings = windows[..., :-1], windows[..., -1], label.long(), settings
        _, visits, features = self.x.shape
        self.generator = Conditional(features, features, visits, network).to(windows.device)
        self.critic = Conditional(features, 1, visits, network).to(windows.device)

    def fit(self) -> None:
        """An epoch is one pass of the critic over the real windows."""
        settings = self.settings
        for_generator, for_critic = (
            torch.optim.Adam(network.parameters(), settings.learning_rate, betas=(0.5, 0.9))
            for network in (self.generator, self.critic)
        )
        batches = (b for _ in range(settings.epochs) for b in torch.randperm(len(self.x)).split(settings.batch_size))
        for step, rows in enumerate(batches, 1):
            _descend(for_critic, self.critic_loss(rows))
            if step % settings.critic_steps == 0:
                _descend(for_generator, self.generator_loss(rows))

    def generate(self, rows: Tensor) -> Tensor:
        return self.generator(torch.randn_like(self.x[rows]), self.real[rows], self.y[rows])

    def critic_loss(self, rows: Tensor) -> Tensor:
        with torch.no_grad():
            true, made = self.x[rows], self.generate(rows)
        between = torch.lerp(true, made, torch.rand_like(true[:, :1, :1])).requires_grad_()
        (slope,) = torch.autograd.grad(self._score(between, rows).sum(), between, create_graph=True)
        penalty = (slope.flatten(1).norm(dim=1) - 1).square()
        return (self._score(made, rows) - self._score(true, rows) + self.settings.gradient_penalty * penalty).mean()

    def generator_loss(self, rows: Tensor) -> Tensor:
        made = self.generate(rows)
        return (self.proximity(made, rows) - self._score(made, rows)).mean()

    def proximity(self, made: Tensor, rows: Tensor) -> Tensor:
        """The squared distance to the nearest real window of the same class, where that distance is above tau."""
        distances = torch.cdist(made.detach().flatten(1), self.x.flatten(1))
        nearest = distances.masked_fill(self.y[rows, None] != self.y, math.inf).argmin(1)
        squared = (made - self.x[nearest]).square().sum((1, 2))
        return squared * (squared > (math.inf if self.settings.tau is None else self.settings.tau**2))

    def _score(self, x: Tensor, rows: Tensor) -> Tensor:
        return self.critic(x, self.real[rows], self.y[rows]).sum((1, 2)) / self.real[rows].sum(1)


def augmented(samples: Samples, settings: Augmentation, network: Network, device: str = "cpu") -> Samples:
    """The samples, and after them synthetic events up to the minority ratio."""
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
    return Samples(
        keys=pd.concat([samples.keys, keys], ignore_index=True),
        rows=np.concatenate([samples.rows, rows]),
        label=np.concatenate([samples.label, np.ones(count, np.int8)]),
        window=np.concatenate([samples.window, np.where(samples.window[like.numpy()] >= 0, places, -1)]),
    )


def _descend(optimiser: torch.optim.Optimizer, loss: Tensor) -> None:
    optimiser.zero_grad()
    loss.backward(inputs=optimiser.param_groups[0]["params"])
    optimiser.step()
