"""A BiLSTM and a strided Transformer joined by cross-attention, beside a direct linear path.

The input is [windows, visits, features + 1]. Windows are padded on the left, and the last column marks real visits.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fedward.study.cohort import Input
from fedward.study.schema import Network
from fedward.training.block import Block, zero_linear
from fedward.training.layers import Transposed, positions_of
from fedward.training.packing import Padded
from fedward.training.recurrence import Recurrence, Unrolled
from fedward.training.windows import Tokens, Visits, locate

# It brings the changes in the LSTM's starting state back to about the size of the linear path's inputs.
_MEMORY_GAIN = 3.0
# The starting weight of an input whose direction the study expects, in log odds a scale.
_EXPECTED = 0.2
# The linear path's weights are expected within about as much of their start.
_PRIOR_PRECISION = 30


class EncoderLayer(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.heads = network.heads
        self.project = nn.Linear(network.width, 3 * network.width)
        self.merge = nn.Linear(network.width, network.width)
        self.expand = nn.Linear(network.width, network.feed_forward)
        self.contract = nn.Linear(network.feed_forward, network.width)
        self.first_norm = nn.LayerNorm(network.width)
        self.second_norm = nn.LayerNorm(network.width)
        self.dropout = nn.Dropout(network.dropout)

    def forward(self, tokens: Tensor, layout: Padded) -> Tensor:
        mixed = layout.attend(self.project(tokens), self.heads)
        tokens = self.first_norm(tokens + self.dropout(self.merge(mixed)))
        return self.second_norm(tokens + self.dropout(self.contract(self.expand(tokens).relu())))


class Prepared(NamedTuple):
    """What follows from a batch's padding and the weights alone."""

    visits: Visits
    tokens: Tokens
    lstm: Unrolled | None


class Streams(nn.Module):
    """From a window to one vector."""

    positions: Tensor

    def __init__(self, features: int, window: int, network: Network) -> None:
        super().__init__()
        width = network.width
        self.stride, self.used = network.stride, network.streams
        self.crossed = network.streams == "both" and network.join == "cross_attention"
        self.memory = width // 2 if network.memory_path and network.streams != "transformer" else 0
        self.width = 2 * width if network.streams == "both" and not self.crossed else width
        self.width += self.memory
        if self.used != "transformer":
            self.onward = Recurrence(features, width // 2)
            self.backward = Recurrence(features, width // 2)
            self.dropout = nn.Dropout(network.dropout)
        if self.memory:
            self.onward.remember_changes()
        if self.used != "lstm":
            self.embed = nn.Linear(features, width)
            self.encoder = nn.ModuleList(EncoderLayer(network) for _ in range(network.layers))
        if self.crossed:
            self.query = Transposed(width)
            self.key_value = nn.Linear(width, 2 * width, bias=False)
        # Positions count back from the index visit, so padding moves none of them.
        angle = torch.arange(window)[:, None] * 10_000 ** (-torch.arange(0, width, 2) / width)
        self.register_buffer("positions", torch.stack([angle.sin(), angle.cos()], dim=2).flatten(1), persistent=False)

    def prepare(self, real: Tensor) -> Prepared:
        visits, tokens = locate(real, self.stride)
        lstm = None if self.used == "transformer" else Unrolled([self.onward, self.backward], visits)
        return Prepared(visits, tokens, lstm)

    def forward(self, x: Tensor, prepared: Prepared) -> Tensor:
        (visits, tokens, lstm), flat, parts = prepared, x.flatten(0, 1), []
        if lstm:
            with positions_of(visits.window):
                states = self.dropout(lstm(flat.index_select(0, visits.places).view(2, -1, x.shape[2])))
            if not self.crossed:
                parts.append(_sum(torch.cat(states.unbind(), dim=1) * visits.share, visits.window, len(x)))
        if self.used != "lstm":
            with positions_of(tokens.window):
                found = self.embed(flat.index_select(0, tokens.places)) + self.positions.index_select(0, tokens.back)
                for layer in self.encoder:
                    found = layer(found, tokens)
                found = self._attended(found, tokens, states, visits) if self.crossed else found * tokens.share
            parts.append(_sum(found, tokens.window, len(x)))
        if self.memory:
            parts.append(states.flatten(0, 1).index_select(0, visits.final))
        return torch.cat(parts, dim=1)

    def _attended(self, encoded: Tensor, tokens: Tokens, states: Tensor, visits: Visits) -> Tensor:
        """Each token's value, times the mean attention that its window's states give it."""
        key, value = self.key_value(encoded).chunk(2, dim=1)
        keys = tokens.spread(self.query(key))
        scores = torch.add(tokens.hidden.mT, visits.spread(states).bmm(keys.mT), alpha=key.shape[1] ** -0.5)
        attention = tokens.pack(scores.softmax(2).mT.bmm(visits.spread_share))
        return value * nn.functional.pad(attention, (0, 0, 0, tokens.alone), value=1)


class DualStream(Block):
    continuous: Tensor
    averaged: Tensor
    gains: Tensor

    def __init__(self, inputs: Sequence[Input], window: int, network: Network) -> None:
        super().__init__()
        features, continuous = len(inputs), [column.continuous for column in inputs]
        averaged = [place for place, column in enumerate(inputs) if column.averaged]
        self.network = network
        self.streams = Streams(features, window, network) if network.deep_weight else None
        linear_width = features + len(averaged) if network.linear_path else 0
        self.head = zero_linear(linear_width + (self.streams.width if self.streams else 0))
        if network.linear_path:
            self.head.weight.data[0, :features] = _EXPECTED * torch.tensor([column.sign for column in inputs])
        self.register_buffer("averaged", torch.tensor(averaged, dtype=torch.long), persistent=False)
        self.register_buffer("continuous", torch.tensor([*continuous, False]), persistent=False)
        if self.streams:
            gains = torch.full([self.streams.width], float(network.deep_weight))
            gains[len(gains) - self.streams.memory :] = _MEMORY_GAIN
            self.register_buffer("gains", gains, persistent=False)

    def forward(self, x: Tensor, prepared: Prepared | None = None) -> Tensor:
        real = x[..., -1].detach()
        x = torch.where(real[..., None] > 0, x[..., :-1], 0)
        parts = []
        if self.network.linear_path:
            parts = [x[:, -1], x.sum(1).index_select(1, self.averaged) / real.sum(1, keepdim=True)]
        if self.streams:
            deep = self.gains * self.streams(x, prepared or self.streams.prepare(real))
            # The gradient is scaled by `stream_pace`, which leaves most of a patient's clip bound to the output layer.
            parts.append(deep.detach().lerp(deep, self.network.stream_pace) if self.training else deep)
        return self.head(torch.cat(parts, dim=1))[:, 0]

    def prior_precision(self) -> np.ndarray:
        deep, precision = self.streams.width if self.streams else 0, np.zeros(self.size())
        precision[-1 - self.head.in_features : -1 - deep] = _PRIOR_PRECISION
        return precision

    def level(self) -> float:
        return float(self.head.bias)

    def rate_multipliers(self) -> np.ndarray | float:
        if not self.streams:
            return 1.0
        own = sum(parameter.numel() for parameter in self.head.parameters())
        return np.repeat([self.network.stream_pace, 1], [self.size() - own, own])

    def prepared_for(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        return partial(self, prepared=self.streams.prepare(x[..., -1])) if self.streams else self

    def movable(self, x: Tensor) -> Tensor:
        return x[..., -1:] * self.continuous


def _sum(x: Tensor, window: Tensor, windows: int) -> Tensor:
    return x.new_zeros(windows, x.shape[1]).index_add_(0, window, x)
