"""This site's part of a weighted mean: its share of the noise, its weight, and the grid of the encrypted sum."""

import math
from collections.abc import Callable

import numpy as np

from fedward.crypto import sums
from fedward.errors import Refusal
from fedward.privacy.accounting import Mechanism
from fedward.privacy.plan import size_of
from fedward_client.run import SiteRun
from fedward_proto.payloads_pb2 import Reply, Request

# The grid holds this many standard deviations of noise.
_TAIL = 12
# Where a site's training size does not bound its sum, the grid holds this many times as much.
_LARGEST_RATIO = 256
_LARGEST_SIZE = 1e12
# The narrow grid is used when its step is at most this part of the noise in the mean.
_NARROW_STEP = 0.1


def sizes_in(run: SiteRun, request: Request) -> dict[str, float]:
    if run.identity.name not in request.sizes or not all(abs(size) < _LARGEST_SIZE for size in request.sizes.values()):
        raise Refusal("The list of sizes is malformed.")
    return dict(sorted(request.sizes.items()))


def send_part(
    run: SiteRun,
    request: Request,
    name: str,
    draw: Callable[[Mechanism], np.ndarray],
    *,
    length: int,
    reach: float = 1.0,
    divided_by: float = 1.0,
    within_size: bool = False,
) -> Reply:
    """Charge for `draw`, then weight and encrypt it. Every site works out the same grid from the same public sizes.

    `draw` gives a noised sum over patients, `divided_by` a number. A patient adds up to `reach` to that sum. It is
    `within_size` if nothing but the site's training patients adds to it.
    """
    plan, by_site = run.plan(), sizes_in(run, request)
    sizes, noise = list(by_site.values()), plan[name].noise
    if plan.shares > 1 and len(sizes) <= plan.shares:
        raise Refusal("Shared noise needs a quorum of the approved roster.")
    factors = plan.per_patient(request.block, sizes)
    own = factors[list(by_site).index(run.identity.name)]
    patients = np.maximum(sizes, 1) + _TAIL * plan[size_of(request.block)].noise
    bound = reach * (((factors * patients).max() if within_size else _LARGEST_RATIO) + _TAIL * noise * factors.max())
    narrow = len(sizes) if length > sums.SLOTS and plan.shares == 1 else None
    if narrow and 2.0 ** sums.grid_for(bound, narrow) > _NARROW_STEP * reach * noise * plan.noise_factor(factors):
        narrow = None
    exponent, encrypt = sums.grid_for(bound, narrow), run.encryptor(request)
    rounding = 2.0**exponent * math.sqrt(length) / (reach * own)
    drawn = run.release(name, request, lambda charged: draw(plan.share_of(charged, rounding=rounding)))
    return encrypt(drawn * (divided_by * own), exponent, narrow)
