"""The noised sums of a private test, as the server gets them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fedward.privacy.queries import Public, Query


class Answer(NamedTuple):
    """A query's plain sum over the sites that answered, the standard deviation of its noise, and their noised sizes."""

    name: str
    public: Public
    total: np.ndarray
    noise: float
    sizes: tuple[float, ...]


class Answers(dict[str, Answer]):
    """By the query's name and step. A step that was abandoned, or that the plan lacks, is absent."""

    def of(self, query: type[Query]) -> list[Answer]:
        return [answer for answer in self.values() if answer.name == query.name]

    def one(self, query: type[Query]) -> Answer | None:
        return next(iter(self.of(query)), None)


# Asks the sites for a step of a query, given some numbers. None if there is no answer.
Ask = Callable[[Query, int, tuple[float, ...]], Answer | None]


class Estimate(NamedTuple):
    value: float
    variance: float

    def with_others(self, *others: "Estimate") -> "Estimate":
        """The mean by precision, of independent estimates."""
        values, variances = np.transpose([self, *others])
        precisions = 1 / (variances + 1e-18)
        return Estimate(float(values @ precisions / precisions.sum()), float(1 / precisions.sum()))
