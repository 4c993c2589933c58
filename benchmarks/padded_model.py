"""The MS model as Opacus needs it: a row a window in every layer, padding included, and a stock LSTM.

It has our model's layers and weights, and is checked to give the same logits. Its attack needs no hooks, so there its
Transformer skips the padding.
"""

import numpy as np
import torch

from fedward.training.block import Block
from fedward.training.build import build
from fedward.training.packing import Packed, Padded


def our_model(study):
    """Away from the starting weights, at which the head is zero and most gradients with it."""
    model = build(study, "predictor")
    return model.load(model.weights() + np.random.default_rng(0).normal(0, 0.02, model.size()))


def peer_model(study, samples, lstm):
    ours, x = our_model(study).eval(), torch.tensor(samples.inputs())
    model = PaddedModel(ours, lstm).eval()
    with torch.no_grad():
        torch.testing.assert_close(model(x), ours(x))
    return model.train().requires_grad_()


class PaddedModel(Block):
    def __init__(self, ours, lstm):
        super().__init__()
        streams, self.network, self.gains, self.movable = ours.streams, ours.network, ours.gains, ours.movable
        self.onward, self.backward = stock_lstm(lstm, streams.onward), stock_lstm(lstm, streams.backward)
        self.dropout, self.embed, self.encoder = streams.dropout, streams.embed, streams.encoder
        self.query, self.key_value, self.head = streams.query, streams.key_value, ours.head
        self.positions, self.averaged = streams.positions.flip(0), ours.averaged

    def forward(self, x):
        real = x[..., -1].detach()
        x = torch.where(real[..., None] > 0, x[..., :-1], 0)
        deep = self.gains * self.streams(x, real)
        deep = deep.detach().lerp(deep, self.network.stream_pace) if self.training else deep
        means = x.sum(1).index_select(1, self.averaged) / real.sum(1, keepdim=True)
        return self.head(torch.cat([x[:, -1], means, deep], dim=1))[:, 0]

    def streams(self, x, real):
        visits, length, steps = x.shape[1], real.sum(1, keepdim=True), torch.arange(x.shape[1])
        onward = reorder(self.onward(reorder(x, (steps - length.long()) % visits))[0], (steps + length.long()) % visits)
        states = self.dropout(torch.cat([onward, self.backward(x.flip(1))[0].flip(1)], dim=2))
        strided = slice((visits - 1) % self.network.stride, None, self.network.stride)
        layout = (Padded if self.training else Packed)(real[:, strided])
        tokens = layout.pack(self.embed(x[:, strided].contiguous()) + self.positions[strided])
        for layer in self.encoder:
            tokens = layer(tokens, layout)
        key, value = layout.spread(self.key_value(tokens)).chunk(2, dim=2)
        scores = torch.baddbmm(layout.hidden, self.query(key), states.mT, alpha=key.shape[2] ** -0.5)
        attention = scores.softmax(1).bmm((real / length)[..., None])
        return torch.cat([(attention * value).sum(1), states[:, -1, : onward.shape[2]]], dim=1)


def stock_lstm(kind, ours):
    lstm = kind(ours.from_input.in_features, ours.from_state.in_features, batch_first=True)
    weights = {"weight_ih_l0": ours.from_input.weight, "weight_hh_l0": ours.from_state.weight}
    lstm.load_state_dict(weights | {"bias_ih_l0": ours.from_input.bias, "bias_hh_l0": 0 * ours.from_input.bias})
    return lstm


def reorder(x, order):
    rows = order + x.shape[1] * torch.arange(len(x))[:, None]
    return x.flatten(0, 1).index_select(0, rows.flatten()).view(x.shape)
