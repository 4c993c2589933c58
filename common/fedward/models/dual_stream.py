"""A BiLSTM and a strided Transformer joined by cross-attention, beside a direct linear path.

The input is [windows, visits, features + 1]. Windows are padded on the left, and the last column marks real visits.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fedward.models.block import Block, zero_linear
from fedward.models.layers import Feedback, Transposed
from fedward.models.packing import Packed, Padded
from fedward.study.schema import Network

# With fewer windows than this, running the padding costs less than a second pass.
_SMALLEST_GROUP = 16
# Up to this many tokens a window, broadcasting beats matrix products.
_FEW_TOKENS = 4
# What the LSTM's state starts as: a visit times the first, and changes times the second, to stay where tanh is nearly
# straight. The third brings the changes back to about the size of the linear path's inputs.
_VISIT_SCALE, _CHANGE_SCALE, _MEMORY_GAIN = 0.25, 0.5, 3.0
_OPEN_GATE = 4.0


class Recurrence(nn.Module):
    """One direction of an LSTM, from linear layers so that each patient's gradient can be read off them."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.from_input = nn.Linear(inputs, 4 * hidden)
        self.from_state = Feedback(hidden, 4 * hidden)

    def forward(self, x: Tensor) -> Tensor:
        """On torch's own kernel, which shows hooks nothing."""
        start, bias = x.new_zeros(1, len(x), self.from_state.in_features), self.from_input.bias
        weights = [self.from_input.weight, self.from_state.weight, bias, torch.zeros_like(bias)]
        return torch.lstm(x, (start, start), weights, True, 1, 0.0, x.requires_grad, False, True)[0]

    @torch.no_grad()
    def remember_changes(self) -> None:
        """Start with a state that holds the last visit, its change from the one before, and then earlier changes.

        A random LSTM blurs the order of visits, and noised steps are too few to sharpen it. A state too narrow for a
        visit and its change stays random.
        """
        features, hidden = self.from_input.in_features, self.from_state.in_features
        if (used := hidden - hidden % features) < 2 * features:
            return
        from_input, from_state = (layer.weight.zero_().chunk(4)[2] for layer in (self.from_input, self.from_state))
        self.from_input.bias.view(4, -1)[:] = _OPEN_GATE * torch.tensor([[1], [-1], [0], [1]])
        from_input[:features].fill_diagonal_(_VISIT_SCALE)
        from_input[features : 2 * features].fill_diagonal_(_CHANGE_SCALE)
        passed = torch.tensor(_OPEN_GATE).sigmoid().item() ** 2  # by the gates, on the way in and out
        from_state[features:used, : used - features].fill_diagonal_(1)
        from_state[features : 2 * features, :features].fill_diagonal_(-_CHANGE_SCALE / _VISIT_SCALE / passed)


def _unrolled(directions: Sequence[Recurrence], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """The same states as each direction's own, with the gates in view of hooks. All directions step together."""
    driven = [direction.from_input(x) for direction, x in zip(directions, inputs, strict=True)]
    weights = torch.stack([direction.from_state.weight for direction in directions]).mT
    states = [cell := weights.new_zeros(len(driven), len(driven[0]), weights.shape[1])]
    for step, gates in enumerate(torch.stack(driven).unbind(2)):
        enter, forget, candidate, leave = (torch.baddbmm(gates, states[-1], weights) if step else gates).chunk(4, dim=2)
        cell = torch.addcmul(forget.sigmoid() * cell, enter.sigmoid(), candidate.contiguous().tanh())
        states.append(leave.sigmoid() * cell.tanh())
    history = torch.stack(states, dim=2)
    for direction, before, gates in zip(directions, history[:, :, :-1], driven, strict=True):
        direction.from_state(before, gates)
    return history[:, :, 1:].unbind()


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
        mixed = layout.pack(_attend(layout.spread(self.project(tokens)), layout.hidden, self.heads))
        tokens = self.first_norm(tokens + self.dropout(self.merge(mixed)))
        return self.second_norm(tokens + self.dropout(self.contract(self.expand(tokens).relu())))


def _attend(projected: Tensor, hidden: Tensor, heads: int) -> Tensor:
    """Self-attention, from each token's query, key and value side by side."""
    windows, tokens, _ = projected.shape
    if tokens == 1:
        return projected.chunk(3, dim=2)[2]
    scale = (projected.shape[2] / (3 * heads)) ** -0.5
    if tokens <= _FEW_TOKENS:
        query, key, value = projected.view(windows, tokens, 1, 3, heads, -1).unbind(3)
        scores = torch.add(hidden[..., None], (key * query.transpose(1, 2)).sum(4), alpha=scale)
        return (scores.softmax(1)[..., None] * value).sum(1).flatten(2)
    query, key, value = projected.view(windows, tokens, 3, heads, -1).permute(2, 0, 3, 1, 4).flatten(1, 2).unbind()
    scores = torch.baddbmm(hidden.repeat_interleave(heads, 0), key, query.mT, alpha=scale)
    return scores.softmax(1).mT.bmm(value).unflatten(0, (windows, heads)).transpose(1, 2).flatten(2)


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
        angle = torch.arange(window - 1, -1, -1)[:, None] * 10_000 ** (-torch.arange(0, width, 2) / width)
        self.register_buffer("positions", torch.stack([angle.sin(), angle.cos()], dim=2).flatten(1), persistent=False)

    def forward(self, x: Tensor, real: Tensor) -> Tensor:
        strided = slice((x.shape[1] - 1) % self.stride, None, self.stride)  # always keeps the index visit
        states = self._states(x, real) if self.used != "transformer" else x
        memory = [states[:, -1, : self.memory]] if self.memory else []
        if self.used == "lstm":
            return torch.cat([_mean(states, real), *memory], dim=1)
        layout = (Packed if self._unwatched(x) and x.shape[1] > self.stride else Padded)(real[:, strided])
        tokens = layout.pack(self.embed(x[:, strided].contiguous()) + self.positions[-x.shape[1] :][strided])
        for layer in self.encoder:
            tokens = layer(tokens, layout)
        if not self.crossed:
            parts = [_mean(states, real)] if self.used == "both" else []
            return torch.cat([*parts, _mean(layout.spread(tokens), layout.real), *memory], dim=1)
        key, value = layout.spread(self.key_value(tokens)).chunk(2, dim=2)
        if layout.real.shape[1] > 1:
            scores = torch.baddbmm(layout.hidden, self.query(key), states.mT, alpha=key.shape[2] ** -0.5)
            value = _mean(scores.softmax(1).mT, real)[..., None] * value
        return torch.cat([value.sum(1), *memory], dim=1)

    def _unwatched(self, x: Tensor) -> bool:
        """Whether the CPU's shortcuts are open. In training they are not: hooks need each layer, and a row a window."""
        return not self.training and x.is_cpu

    def _states(self, x: Tensor, real: Tensor) -> Tensor:
        """Each direction reads the real visits first, so padding reaches no state that is used."""
        visits, length = x.shape[1], real.sum(1, keepdim=True).long()
        steps = torch.arange(visits, device=x.device)
        onward, backward = self.recur(_reorder(x, (steps - length) % visits), x.flip(1))
        return self.dropout(torch.cat([_reorder(onward, (steps + length) % visits), backward.flip(1)], dim=2))

    def recur(self, onward: Tensor, backward: Tensor) -> Sequence[Tensor]:
        if self._unwatched(onward):
            return self.onward(onward), self.backward(backward)
        return _unrolled([self.onward, self.backward], [onward, backward])


class DualStream(Block):
    continuous: Tensor
    gains: Tensor

    def __init__(self, continuous: Sequence[bool], window: int, network: Network) -> None:
        super().__init__()
        features = len(continuous)
        self.network = network
        self.streams = Streams(features, window, network) if network.deep_weight else None
        self.head = zero_linear(2 * features * network.linear_path + (self.streams.width if self.streams else 0))
        self.register_buffer("continuous", torch.tensor([*continuous, False]), persistent=False)
        if self.streams:
            gains = torch.full([self.streams.width], float(network.deep_weight))
            gains[len(gains) - self.streams.memory :] = _MEMORY_GAIN
            self.register_buffer("gains", gains, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        real = x[..., -1].detach()
        x = torch.where(real[..., None] > 0, x[..., :-1], 0)
        parts = [x[:, -1], x.sum(1) / real.sum(1, keepdim=True)] if self.network.linear_path else []
        if self.streams:
            deep = self.gains * self.streams(x, real)
            # The same value with a shorter gradient, which leaves most of a patient's clip bound to the output layer.
            parts.append(deep.detach().lerp(deep, self.network.stream_pace) if self.training else deep)
        return self.head(torch.cat(parts, dim=1))[:, 0]

    def paces(self) -> np.ndarray | float:
        if not self.streams:
            return 1.0
        own = sum(parameter.numel() for parameter in self.head.parameters())
        return np.repeat([self.network.stream_pace, 1], [self.size() - own, own])

    def groups(self, x: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Windows with the same number of Transformer tokens, without the padding that all of them share."""
        length, order = x[..., -1].sum(1).nan_to_num().clamp(1, x.shape[1]).long().sort()
        start = 0
        for end in ((length - 1) // self.network.stride).unique_consecutive(return_counts=True)[1].cumsum(0).tolist():
            if end == len(x) or (self.streams and min(end - start, len(x) - end) >= _SMALLEST_GROUP):
                yield order[start:end], x[order[start:end], -int(length[end - 1]) :]
                start = end

    def movable(self, x: Tensor) -> Tensor:
        return x[..., -1:] * self.continuous


def _mean(x: Tensor, real: Tensor) -> Tensor:
    return (x * (real / real.sum(1, keepdim=True))[..., None]).sum(1)


def _reorder(x: Tensor, order: Tensor) -> Tensor:
    rows = order + x.shape[1] * torch.arange(len(x), device=x.device)[:, None]
    return x.flatten(0, 1).index_select(0, rows.flatten()).view(x.shape)
