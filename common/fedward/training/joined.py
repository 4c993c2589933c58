"""A horizontal study's model of several modalities: the sum of the logits of those that a sample has."""

from collections.abc import Iterator, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from fedward.study.modalities import Modalities
from fedward.training.block import Block, zero_linear

# The input of the bias, and of each modality's own. A larger one would take the clip bound from the features.
_BIAS = 0.2


class Joined(Block):
    """Its rows are laid out as `Modalities.spans` says."""

    def __init__(self, study: Modalities, encoders: Sequence[Block]) -> None:
        super().__init__()
        self.spans, self.shapes = list(study.spans().values()), [own.shape() for own in study.modalities.values()]
        self.encoders = nn.ModuleList(encoders)
        self.head = zero_linear(len(encoders) + 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        bias = self.head(_BIAS * nn.functional.pad(self._present(x), (0, 1), value=1))[:, 0]
        return bias + self.evidence(x).sum(dim=1)

    def evidence(self, x: Tensor) -> Tensor:
        """[samples, modalities]: each one's logit, or 0 where it is missing."""
        return torch.stack([encoder(part) for encoder, part in self._parts(x)], dim=1) * self._present(x)

    def movable(self, x: Tensor) -> Tensor:
        parts = [encoder.movable(part).flatten(1) for encoder, part in self._parts(x)]
        return nn.functional.pad(torch.cat(parts, dim=1), (0, len(parts)))

    def scaled(self, factor: float) -> Self:
        for encoder in self._encoders():
            encoder.scaled(factor)
        return super().scaled(factor)

    def _encoders(self) -> list[Block]:
        return [encoder for encoder in self.encoders if isinstance(encoder, Block)]

    def _parts(self, x: Tensor) -> Iterator[tuple[Block, Tensor]]:
        for encoder, span, shape in zip(self._encoders(), self.spans, self.shapes, strict=True):
            yield encoder, x[:, span].unflatten(1, shape)

    def _present(self, x: Tensor) -> Tensor:
        return x[:, -len(self.spans) :].detach()
