"""What the private step needs from a network."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from functools import cache
from threading import get_ident
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from fedward.cores import Item, Result, in_parallel
from fedward.progress import track
from fedward.samples import Samples

_SCORING_BATCH = 1024
# More would wait for the interpreter. Further cores go to each operation.
_MOST_THREADS = 4


class Block(nn.Module):
    """A separately trained network. It gives each row a logit relative to the intercept, and rows never mix.

    Its parameters stay frozen: gradients come from `fedward.privacy.gradients`, and updates arrive through `load`.
    """

    head: nn.Linear

    def prepared_for(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        """The network, for many inputs with the padding of `x`. Only its latest pass has a gradient."""
        return self

    def movable(self, x: Tensor) -> Tensor:
        """1 where an adversary may move the input."""
        return torch.ones_like(x)

    def augment(self, x: Tensor) -> Tensor:
        """Random changes to training inputs, row by row."""
        return x

    def penalty(self, x: Tensor, logit: Tensor, intercept: float) -> Tensor | float:
        """What each row adds to the loss, given its logit with the intercept."""
        return 0.0

    def embeddings(self, samples: Samples) -> np.ndarray:
        """What an encoder tells the fusion beside its logit: nothing, unless they train jointly."""
        return np.zeros((len(samples), 0))

    def rate_multipliers(self) -> np.ndarray | float:
        """Each weight's learning-rate multiplier, which also scales its `training.tolerated_noise`."""
        return 1.0

    def scaled(self, factor: float) -> Self:
        """With every logit multiplied by `factor`."""
        for parameter in self.head.parameters():
            parameter.data *= factor
        return self

    def prior_precision(self) -> np.ndarray | float:
        """Of each weight's prior about its start. 0 is no prior."""
        return 0.0

    def level(self) -> float:
        """A constant in every logit, which `shifted` can take out."""
        return 0.0

    def shifted(self, by: float) -> Self:
        if by:
            self.head.bias.data += by
        return self

    def size(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    def device(self) -> torch.device:
        return next(self.parameters()).device

    def tensor(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, device=self.device())

    def weights(self) -> np.ndarray:
        return nn.utils.parameters_to_vector(self.parameters()).cpu().numpy()

    def load(self, weights: np.ndarray) -> "Block":
        nn.utils.vector_to_parameters(self.tensor(weights).float(), self.parameters())
        return self

    def logits(self, samples: Samples) -> np.ndarray:
        @torch.no_grad()
        def score(network: Block, start: int) -> np.ndarray:
            return network(self.tensor(samples.inputs(slice(start, start + _SCORING_BATCH)))).cpu().numpy()

        return np.concatenate(
            [np.zeros(0), *self.eval().each(score, range(0, len(samples), _SCORING_BATCH), "Scoring")]
        )

    def each(self, work: Callable[["Block", Item], Result], items: Sequence[Item], what: str) -> Iterator[Result]:
        """`work` on each item, on all of a CPU's cores. Each further thread gives it a copy of this network.

        A network with hooks keeps to the caller's thread, since they expect their own layers and the items in order.
        """
        most = min(len(items), _MOST_THREADS) if self.device().type == "cpu" else 1
        if most > 1 and any(layer._forward_hooks or layer._forward_pre_hooks for layer in self.modules()):
            most = 1
        caller, copy_for = get_ident(), cache(lambda _thread: deepcopy(self))

        def on_this_thread(item: Item) -> Result:
            return work(self if get_ident() == caller else copy_for(get_ident()), item)

        return in_parallel(on_this_thread, track(items, what), most=most)


def divergence(p: Tensor, q: Tensor) -> Tensor:
    """KL(p || q) between two risks, each given as a logit."""
    return p.sigmoid() * (p - q) + nn.functional.softplus(q) - nn.functional.softplus(p)


def zero_linear(inputs: int, outputs: int = 1, *, bias: bool = True) -> nn.Linear:
    """A linear layer that starts at zero."""
    layer = nn.Linear(inputs, outputs, bias=bias)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
