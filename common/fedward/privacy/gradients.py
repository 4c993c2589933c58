"""The length of each patient's gradient, and a weighted sum of those gradients, from one backward pass.

Opacus treats a row of the batch as the unit of privacy. Here the unit is a patient, who has any number of samples
and adversarial copies. So each layer's inputs and output gradients are regrouped into one row a patient, and those
rows go to a sampler that Opacus has registered for the layer.

A linear layer's gradient is a sum of outer products, one for each position (a sample, visit or token). Where patients
have few positions it is never formed: Gram matrices give its length, and one matrix product gives the weighted sum.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
from opacus.grad_sample import GradSampleHooksFastGradientClipping as Opacus
from torch import Tensor, nn
from torch.linalg import vector_norm

from fedward.models.layers import Feedback, Transposed
from fedward.privacy.tape import Batch, Call, record

# Their samplers add over every position between the first and last dimension, which is what regrouping relies on.
_SAMPLED_AS = {nn.Linear: nn.Linear, Feedback: nn.Linear, Transposed: nn.Linear, nn.LayerNorm: nn.LayerNorm}
# A sum in single precision has at most this many terms. It is then wrong by at most `_SLACK` times the sum of their
# lengths, in any order of addition; the 256 covers the weighting, and Gram matrices in double precision.
_TERMS = 1024
_SLACK = (_TERMS + 256) * 2.0**-24
# With more empty places than this, a second table costs less.
_EMPTY_PLACES = 128


class PatientGradients:
    """`lengths` bounds the length of each patient's gradient as `add_to` computes it, rounding included.

    Outer products that nearly cancel have a short sum, but leave rounding errors in proportion to their own lengths.
    So each length has a margin in proportion to those. Every linear layer adds to it, whether its gradients are formed
    or not: that choice depends on the other patients, and a patient's weight must not. As in any floating-point sum,
    one patient can still change how the others' terms are rounded.
    """

    def __init__(self, model: nn.Module, batches: Iterable[Batch], patients: int) -> None:
        layers = [module for module in model.modules() if _parameters(module)]
        if unknown := [layer for layer in layers if type(layer) not in _SAMPLED_AS]:
            raise TypeError(f"No per-patient gradient is known for {type(unknown[0]).__name__}.")
        self._formed: dict[Tensor, Tensor] = {}
        self._factored: dict[Tensor, Call] = {}
        self._norms: list[Tensor] = []
        self._terms: list[Tensor] = []
        layouts: dict[tuple[tuple[int, int], ...], _Layout] = {}
        tape = record(layers, batches)
        while tape:  # each layer's record is freed as soon as it has been read
            layer, calls = tape.popitem()
            key = tuple((id(call.owner), call.activation.shape[1:-1].numel()) for call in calls)
            layouts[key] = layouts.get(key) or _Layout(calls, patients)
            self._read(layer, calls, layouts[key])
        norms = self._norms + [vector_norm(gradient, dim=1) for gradient in self._formed.values()]
        margin = _SLACK * vector_norm(torch.stack(self._terms), dim=0)
        self.lengths = vector_norm(torch.stack(norms), dim=0).to(margin.dtype) + margin

    def _read(self, layer: nn.Module, calls: Sequence[Call], layout: "_Layout") -> None:
        activation, backprop = _join([call.activation for call in calls]), _join([call.backprop for call in calls])
        if isinstance(layer, Transposed):
            activation, backprop = backprop, activation
        kind, wanted = _SAMPLED_AS[type(layer)], _parameters(layer)
        tables = list(zip(layout.tables(activation), layout.tables(backprop), strict=True))
        if isinstance(layer, nn.Linear):
            each = (vector_norm(activation, dim=1) + (layer.bias is not None)) * vector_norm(backprop, dim=1)
            self._terms.append(_cat([table.sum(1) for table in layout.tables(each)]))
            if layout.gram_is_cheaper(layer):
                weight, *wanted = wanted
                precise = ((activations, backprops.double()) for activations, backprops in tables)
                self._norms += _sample(Opacus.NORM_SAMPLERS[kind], layer, [weight], precise)
                self._factored[weight] = Call(layout.owner, activation[:-1], backprop[:-1])
        formed = _sample(Opacus.GRAD_SAMPLERS[kind], layer, wanted, tables)
        self._formed |= {parameter: gradient.flatten(1) for parameter, gradient in zip(wanted, formed, strict=True)}

    def add_to(self, sums: dict[Tensor, Tensor], weights: Tensor) -> None:
        """Add each patient's gradient, times their weight, to each parameter's sum, if its length is finite."""
        finite = self.lengths.isfinite()
        everyone = bool(finite.all())
        for parameter, gradient in self._formed.items():
            part = weights @ gradient if everyone else weights[finite] @ gradient[finite]
            sums[parameter] += part.view_as(parameter)
        for parameter, call in self._factored.items():
            owner, activation, backprop = call if everyone else (each[finite[call.owner]] for each in call)
            for start in range(0, len(owner), _TERMS):
                some = slice(start, start + _TERMS)
                sums[parameter] += (backprop[some] * weights[owner[some], None]).T @ activation[some]


class _Layout:
    """How a layer's positions make tables of one row a patient. Neighbours with like numbers of them share a table."""

    def __init__(self, calls: Sequence[Call], patients: int) -> None:
        self.owner = torch.cat([c.owner.repeat_interleave(c.activation.shape[1:-1].numel()) for c in calls])
        counts = torch.bincount(self.owner, minlength=patients)
        self._shapes = _shapes(counts.tolist())
        used = torch.arange(max(width for _, width in self._shapes), device=counts.device) < counts[:, None]
        source = torch.full_like(used, len(self.owner), dtype=torch.long)
        bands = source.masked_scatter_(used, self.owner.argsort(stable=True)).split([rows for rows, _ in self._shapes])
        self._sources = [band[:, :width].flatten() for band, (_, width) in zip(bands, self._shapes, strict=True)]

    def tables(self, joined: Tensor) -> list[Tensor]:
        pairs = zip(self._sources, self._shapes, strict=True)
        return [joined.index_select(0, source).view(*shape, *joined.shape[1:]) for source, shape in pairs]

    def gram_is_cheaper(self, layer: nn.Linear) -> bool:
        gram = 2 * sum(rows * width**2 for rows, width in self._shapes) * (layer.in_features + layer.out_features)
        return gram < sum(rows * width for rows, width in self._shapes) * layer.in_features * layer.out_features


def _shapes(counts: Sequence[int]) -> list[tuple[int, int]]:
    """The rows and width of each table."""
    shapes, rows, width, used = [], 0, 0, 0
    for count in counts:
        if (rows + 1) * max(width, count) - (used + count) > _EMPTY_PLACES:
            shapes.append((rows, width))
            rows = width = used = 0
        rows, width, used = rows + 1, max(width, count), used + count
    return [*shapes, (rows, width)]


def _cat(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def _join(parts: Sequence[Tensor]) -> Tensor:
    """A row a position, then a row of zeros for the empty places of a table."""
    return torch.cat([*(part.flatten(0, -2) for part in parts), parts[0].new_zeros(1, parts[0].shape[-1])])


def _parameters(layer: nn.Module) -> list[Tensor]:
    return [parameter for parameter in layer._parameters.values() if parameter is not None]


def _sample(
    sampler: Callable, layer: nn.Module, wanted: Sequence[Tensor], tables: Iterable[tuple[Tensor, Tensor]]
) -> list[Tensor]:
    for parameter in wanted:
        parameter.requires_grad_(True)  # the samplers skip frozen parameters
    try:
        found = [sampler(layer, [activations], backprops) for activations, backprops in tables]
    finally:
        for parameter in wanted:
            parameter.requires_grad_(False)
    return [_cat([each[parameter] for each in found]) for parameter in wanted]
