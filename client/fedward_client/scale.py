"""A site's part of a weighted mean: its weight, its share of the noise, and the fixed-point scale of the encrypted sum.

All of it follows from the plan and the noised sizes, so every site works out the same scale.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from fedward.crypto import sums
from fedward.errors import Refusal
from fedward.privacy.accounting import Mechanism
from fedward.privacy.plan import size_of
from fedward.privacy.queries import Query
from fedward.privacy.statistics import counted_samples
from fedward_client.run import SiteRun
from fedward_proto.payloads_pb2 import Request

# The scale has headroom for this many standard deviations of noise.
_TAIL = 12
# It has headroom for this many times the test patients that a site's training size suggests.
_TEST_HEADROOM = 8
# Where a site's training size does not bound its sum, it has headroom for this many times as much.
_LARGEST_RATIO = 256
_LARGEST_SIZE = 1e12
# Values are packed when rounding then adds at most this part to the variance of the noise in the mean.
_ROUNDING = 0.01


@dataclass(frozen=True)
class Scale:
    factor: float  # on the site's sum over patients
    share_of: Callable[[Mechanism], Mechanism]
    exponent: int
    packing: sums.Packing
    headroom: float | None  # this site's part of it
    # For a statistic: the largest value that fits, and how many of a patient's samples count in full.
    largest: float = math.inf
    per_patient: float = 1.0

    @classmethod
    def of_update(cls, run: SiteRun, request: Request, name: str, length: int) -> Self:
        training, mechanism = run.study.blocks()[request.block], run.plan()[name]
        sensitivity = training.learning_rate * (training.clip or 1) * mechanism.steps / mechanism.sample_rate
        if not mechanism.bounded or training.optimiser != "sgd":  # the clip does not bound the steps
            return cls._of(run, request, name, length, max(sensitivity, 1), None)
        return cls._of(run, request, name, length, sensitivity, None if training.weight_decay else 1)

    @classmethod
    def of_statistic(cls, run: SiteRun, request: Request, query: Query, length: int) -> Self:
        plan, split = run.plan(), run.study.split
        ratio = _TEST_HEADROOM / (1 - split.test - split.validation) if query.test else 1
        scale = cls._of(run, request, query.name, length, 1, ratio)
        counted = counted_samples(run.study, plan, query, request.block, sorted(request.sizes.values()))
        return replace(
            scale,
            largest=ratio * plan.size(request.block, request.sizes[run.identity.name]),
            per_patient=1 if query.by_patient else counted,
        )

    @classmethod
    def _of(
        cls, run: SiteRun, request: Request, name: str, length: int, sensitivity: float, ratio: float | None
    ) -> Self:
        """The sum's patients are at most `ratio` times the site's training patients. None is no bound."""
        plan, by_site = run.plan().for_task(request.task), dict(sorted(request.sizes.items()))
        if run.identity.name not in by_site or not all(abs(size) < _LARGEST_SIZE for size in by_site.values()):
            raise Refusal("The list of sizes is malformed.")
        sizes, noise = list(by_site.values()), plan[name].noise
        if plan.shares > 1 and len(sizes) <= plan.shares:
            raise Refusal("Shared noise needs a quorum of the approved roster.")
        factors, place = plan.per_patient(request.block, sizes), list(by_site).index(run.identity.name)
        patients = np.maximum(sizes, 0) + _TAIL * (1 + plan[size_of(request.block)].noise)
        largest = sensitivity * ((ratio * factors * patients if ratio else _LARGEST_RATIO) + _TAIL * noise * factors)
        may_pack = length > sums.SLOTS and plan.shares == 1
        packed = _packing(largest, place, sensitivity * noise * plan.noise_factor(factors) if may_pack else 0)
        share_of = partial(plan.share_of, step=2.0 ** packed[0] / (sensitivity * factors[place]), length=length)
        return cls(factors[place], share_of, *packed)


def _packing(largest: np.ndarray, place: int, noise: float) -> tuple[int, sums.Packing, float | None]:
    """The exponent and the tightest packing that `noise` in the sum allows, and one site's part of the headroom.

    Each site has headroom for its own `largest` value and two steps more, for rounding.
    """
    for digits in range(sums.MOST_DIGITS, 1, -1):
        packing = sums.Packing(len(largest), digits)
        if (steps := packing.headroom - 2 * len(largest)) > 0:
            exponent = math.ceil(math.log2(largest.sum() / steps))
            if len(largest) * 4.0**exponent / 12 <= _ROUNDING * noise**2:
                return exponent, packing, (largest[place] / largest.sum() * steps + 2) / packing.headroom
    return sums.grid_for(largest.max()), sums.UNPACKED, None
