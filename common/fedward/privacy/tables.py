"""A layer's positions, regrouped into tables of one row a patient."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

# With more empty places than this, a second table costs less.
_EMPTY_PLACES = 64


class Tables:
    """`owner` is each position's patient. Neighbours with like numbers of positions share a table."""

    def __init__(self, owner: Tensor, patients: int) -> None:
        self.owner, self.patients = owner, patients
        counts = np.bincount(of_position := owner.cpu().numpy(), minlength=patients)
        self.shapes = _shapes(counts.tolist())
        rows, widths = np.transpose(self.shapes)
        self.rows = [slice(*ends) for ends in pairwise([0, *rows.cumsum().tolist()])]
        width = widths.repeat(rows)
        used = np.arange(width.sum()) < np.repeat(width.cumsum() - width + counts, width)
        source = np.zeros(len(used), int)
        source[used] = of_position.argsort(kind="stable")
        cuts = (rows * widths).cumsum()[:-1]
        self._sources = [torch.as_tensor(part, device=owner.device) for part in np.split(source, cuts)]
        self._empty = [torch.as_tensor(np.flatnonzero(~part), device=owner.device) for part in np.split(used, cuts)]

    def sums(self, x: Tensor) -> Tensor:
        """From [positions, width] to [patients, width]."""
        return x.new_zeros(self.patients, x.shape[1]).index_add_(0, self.owner, x)

    def of(self, x: Tensor) -> list[Tensor]:
        """From [positions, width] to tables of [patients, places, width], with zeros in the empty places."""
        parts = zip(self._sources, self._empty, self.shapes, strict=True)
        return [x.index_select(0, at).index_fill_(0, empty, 0).view(*shape, x.shape[1]) for at, empty, shape in parts]


def _shapes(counts: Sequence[int]) -> list[tuple[int, int]]:
    """The rows and width of each table."""
    shapes, rows, width, used = [], 0, 0, 0
    for count in counts:
        if (rows + 1) * max(width, count) - (used + count) > _EMPTY_PLACES:
            shapes.append((rows, width))
            rows = width = used = 0
        rows, width, used = rows + 1, max(width, count), used + count
    return [*shapes, (rows, width)]
