"""The risk from which the clinic's model flags. It follows from the label site's own labels."""

from typing import ClassVar, Literal

import numpy as np
from pydantic import Field

from fedward.study.settings import Settings


class Target(Settings):
    """The sensitivity or the specificity that a label site asks for."""

    METRICS: ClassVar = ("sensitivity", "specificity")

    metric: Literal["sensitivity", "specificity"] = "sensitivity"
    value: float = Field(0.9, gt=0, lt=1)

    def __str__(self) -> str:
        return f"a {self.metric} of {self.value:g}"

    def threshold(self, risks: np.ndarray, label: np.ndarray, weight: np.ndarray) -> float | None:
        """The order statistic at which new patients meet the target on average. None without such an outcome.

        Of n samples, the k-th from the end leaves k / (n + 1) of new ones beyond it. `weight` is for censoring.
        """
        sign = 1 if self.metric == "sensitivity" else -1
        if not (chosen := (label == (sign > 0)) & (weight > 0)).any():
            return None
        order = np.argsort(sign * risks[chosen])
        ranked, weight = risks[chosen][order], weight[chosen][order]
        allowed = np.sum(weight.cumsum() <= (1 - self.value) * (weight.sum() + weight.mean()) + 1e-9)
        # A risk at the threshold is flagged, so for specificity the threshold lies just above that sample's.
        return float(np.clip(ranked[max(allowed, 1) - 1] * (1 - sign * 1e-9), 1e-12, 1 - 1e-12))
