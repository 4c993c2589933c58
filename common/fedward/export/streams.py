"""The two streams on padded windows. Training skips the padding with NumPy's indices, which ONNX cannot hold."""

import torch
from torch import Tensor, nn

from fedward.training.dual_stream import Streams
from fedward.training.packing import Padded

# What padding adds to the LSTM's input gate. It shuts the gate, so the state stays at zero until the first visit.
_SHUT = -1e4


class PaddedStreams(nn.Module):
    """It stands in for `streams` in a network that only predicts, and gives the same vector."""

    def __init__(self, streams: Streams) -> None:
        super().__init__()
        self.streams, self.memory = streams, streams.memory
        self.lstm = None if streams.used == "transformer" else _stock_lstm(streams)

    def prepare(self, real: Tensor) -> Tensor:
        return real

    def forward(self, x: Tensor, real: Tensor) -> Tensor:
        streams, visits, parts = self.streams, x.shape[1], []
        share = (real / real.sum(1, keepdim=True))[..., None]
        if self.lstm:
            states = self.lstm(torch.cat([x, 1 - real[..., None]], dim=2))[0]
            if not streams.crossed:
                parts.append((states * share).sum(1))
        if streams.used != "lstm":
            strided = slice((visits - 1) % streams.stride, None, streams.stride)
            layout = Padded(real[:, strided])
            tokens = streams.embed(x[:, strided]) + streams.positions.flip(0)[strided]
            for layer in streams.encoder:
                tokens = layer(tokens, layout)
            weights = (layout.real / layout.real.sum(1, keepdim=True))[..., None]
            if streams.crossed:
                key, tokens = streams.key_value(tokens).chunk(2, dim=2)
                scores = streams.query(key) @ states.mT * key.shape[2] ** -0.5 + layout.hidden
                weights = scores.softmax(1) @ share
            parts.append((tokens * weights).sum(1))
        if self.memory:
            parts.append(states[:, -1, : self.memory])
        return torch.cat(parts, dim=1)


def _stock_lstm(streams: Streams) -> nn.LSTM:
    """Its last input is 1 at padding."""
    inputs, hidden = streams.onward.from_input.in_features, streams.onward.from_state.in_features
    padding = torch.tensor([_SHUT, 0, 0, 0]).repeat_interleave(hidden)[:, None]
    weights = {}
    for end, own in {"l0": streams.onward, "l0_reverse": streams.backward}.items():
        weights[f"weight_ih_{end}"] = torch.cat([own.from_input.weight, padding], dim=1)
        weights[f"weight_hh_{end}"] = own.from_state.weight
        weights[f"bias_ih_{end}"], weights[f"bias_hh_{end}"] = own.from_input.bias, torch.zeros(4 * hidden)
    lstm = nn.LSTM(inputs + 1, hidden, batch_first=True, bidirectional=True)
    lstm.load_state_dict(weights)
    return lstm
