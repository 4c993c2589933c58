"""Each patient's gradient, from one backward pass and Opacus's per-layer samplers.

Opacus treats a row of the batch as the unit of privacy. Here the unit is a patient, who has any number of samples
and adversarial copies. So the tape keeps each layer's inputs and output gradients, regroups them into one row a
patient, and hands those rows to the sampler that Opacus has registered for the layer.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial

import torch
from opacus.grad_sample.grad_sample_module import GradSampleHooks
from torch import Tensor, nn

# Their samplers add over every position between the first and last dimension, which is what regrouping relies on.
_LAYERS = (nn.Linear, nn.LayerNorm)


def patient_gradients(
    model: nn.Module, batches: Iterable[tuple[Tensor, Callable[[], Tensor]]], patients: int
) -> list[Tensor]:
    """One tensor [patients, size] for each parameter, in the model's order.

    A batch is the patient of each row, and a function that runs the model on those rows and returns a summed loss.
    Every layer must keep rows as its first dimension, and no row may affect another.
    """
    layers = [module for module in model.modules() if next(module.parameters(recurse=False), None) is not None]
    if unknown := [layer for layer in layers if type(layer) not in _LAYERS]:
        raise TypeError(f"No per-patient gradient is known for {type(unknown[0]).__name__}.")
    calls: list[tuple[nn.Module, Tensor, Tensor, Tensor]] = []

    def record(owner: Tensor, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if len(output) != len(owner):
            raise ValueError(f"{layer} does not keep rows as its first dimension.")
        calls.append((layer, owner, inputs[0].detach(), output.requires_grad_()))

    losses = []
    for owner, loss in batches:
        hooks = [layer.register_forward_hook(partial(record, owner)) for layer in layers]
        try:
            losses.append(loss())
        finally:
            for hook in hooks:
                hook.remove()
    backprops = torch.autograd.grad(losses, [output for *_, output in calls], materialize_grads=True)

    by_layer = defaultdict(list)
    for (layer, owner, activation, _), backprop in zip(calls, backprops, strict=True):
        by_layer[layer].append((owner, activation, backprop))
    found: dict[Tensor, Tensor] = {}
    layouts: dict[tuple[tuple[int, int], ...], tuple[Tensor, int]] = {}
    for layer, records in by_layer.items():
        owners, activations, gradients = zip(*records, strict=True)
        repeats = [activation.shape[1:-1].numel() for activation in activations]
        key = tuple(zip(map(id, owners), repeats, strict=True))
        if key not in layouts:
            layouts[key] = _layout(torch.cat(list(map(torch.repeat_interleave, owners, repeats))), patients)
        regroup = partial(_regroup, *layouts[key], patients)
        layer.requires_grad_(True)  # the samplers skip frozen parameters
        found |= GradSampleHooks.GRAD_SAMPLERS[type(layer)](layer, [regroup(activations)], regroup(gradients))
        layer.requires_grad_(False)
    return [found[p].flatten(1) if p in found else p.new_zeros(patients, p.numel()) for p in model.parameters()]


def _layout(owner: Tensor, patients: int) -> tuple[Tensor, int]:
    """Where each position goes in a table of one row a patient, and that table's width."""
    counts = torch.bincount(owner, minlength=patients)
    width = int(counts.max())
    ordered, order = owner.sort(stable=True)
    place = torch.empty_like(owner)
    place[order] = (
        ordered * width + torch.arange(len(owner), device=owner.device) - (counts.cumsum(0) - counts)[ordered]
    )
    return place, width


def _regroup(place: Tensor, width: int, patients: int, parts: tuple[Tensor, ...]) -> Tensor:
    flat = torch.cat([part.flatten(0, -2) for part in parts]) if len(parts) > 1 else parts[0].flatten(0, -2)
    return flat.new_zeros(patients * width, flat.shape[1]).index_copy_(0, place, flat).view(patients, width, -1)
