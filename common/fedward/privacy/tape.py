"""What each layer was given and the gradient of what it gave back, from one backward pass."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

# The patient of each row, and a function that runs the model on those rows and returns a summed loss.
Batch = tuple[Tensor, Callable[[], Tensor]]


class Call(NamedTuple):
    owner: Tensor
    activation: Tensor
    backprop: Tensor


def record(layers: Sequence[nn.Module], batches: Iterable[Batch]) -> dict[nn.Module, list[Call]]:
    """Each layer's calls. Every layer must keep rows as its first dimension, and no row may affect another."""
    calls: list[tuple[nn.Module, Tensor, Tensor, Tensor]] = []
    owners, losses = list[Tensor](), []

    def note(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if output.shape[0] != owners[-1].shape[0]:
            raise ValueError(f"{layer} does not keep rows as its first dimension.")
        calls.append((layer, owners[-1], inputs[0].detach(), output.requires_grad_()))

    hooks = [layer.register_forward_hook(note) for layer in layers]
    try:
        for owner, loss in batches:
            owners.append(owner)
            losses.append(loss())
    finally:
        for hook in hooks:
            hook.remove()
    backprops = torch.autograd.grad(losses, [output for *_, output in calls], materialize_grads=True)
    found = defaultdict(list)
    for (layer, owner, activation, _), backprop in zip(calls, backprops, strict=True):
        found[layer].append(Call(owner, activation, backprop.detach()))
    return found
