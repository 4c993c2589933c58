"""Linear layers that are applied in an unusual way, and whose per-patient gradients can still be read off."""

from torch import Tensor, nn


class Transposed(nn.Linear):
    """A square layer that multiplies from the other side: `k . (W q)` is `(k W) . q`, which is cheaper for few k."""

    def __init__(self, width: int) -> None:
        super().__init__(width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.weight


class Feedback(nn.Linear):
    """Weights that a recurrence applies itself, step by step."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)

    def forward(self, x: Tensor, added_to: Tensor) -> Tensor:  # type: ignore[override]
        """Computes nothing. It tells hooks that its product with `x` went into a sum, whose gradient it shares."""
        return added_to
