"""A clip that follows from public values: the samples that a patient has, and how far the sum is above its noise.

A narrow clip weighs all patients alike, whatever they have to teach, which is a bias. A wide one needs more noise.
"""

import math
from collections.abc import Sequence

from fedward.privacy.plan import Plan
from fedward.study.schema import Study

# For one sample a patient, the clip is twice `training.clip` where the noise in the whole run's mean gradient is this
# part of the clip. It grows as the root of the sum's precision, up to the widest.
_TYPICAL_NOISE = 1 / 200
_WIDEST = 6


def widening(study: Study, plan: Plan, block: str, sizes: Sequence[float]) -> float:
    """The factor on `training.clip`. Gradients are divided by it, so the bound on one patient stays `training.clip`."""
    if not study.blocks()[block].adaptive_clip:
        return 1.0
    noise = plan.noise_factor(plan.per_patient(block, sizes)) * plan.run_noise(block)
    for_one = min(2 * math.sqrt(_TYPICAL_NOISE / noise), _WIDEST) if noise else _WIDEST
    return max(1.0, for_one * math.sqrt(min(study.privacy.samples_per_patient, 4)))
