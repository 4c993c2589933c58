"""The epsilons that the papers' own accounting gives. None of them is a guarantee."""

import logging
import math
from typing import Any

from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent, get_epsilon_gaussian
from dp_accounting.rdp import RdpAccountant

from fedward.study.schema import Study


def renyi_epsilon(sigma: float, sample_rate: float, steps: int, delta: float) -> float:
    logging.getLogger("absl").setLevel(logging.ERROR)  # it warns of each order that it has to leave out
    event = PoissonSampledDpEvent(sample_rate, GaussianDpEvent(sigma))
    return float(RdpAccountant().compose(event, steps).get_epsilon(delta))


def nominal_figures(study: Study, rounds: int) -> list[dict[str, Any]]:
    """First as the paper counts, then for all that a site really releases."""
    privacy, training = study.privacy, study.training
    if privacy.epsilon is None or privacy.sigma is None:
        return []
    if privacy.noise_on == "update":
        once = math.sqrt(2 * math.log(1.25 / privacy.delta)) / privacy.sigma
        composed = float(get_epsilon_gaussian(privacy.sigma / math.sqrt(rounds), privacy.delta))
        return [
            {"epsilon": once, "steps": 1, "counts": "one release, as the paper does, if the sensitivity were 1"},
            {"epsilon": composed, "steps": rounds, "counts": "all of one site's releases, if the sensitivity were 1"},
        ]
    if not (training.local_epochs and privacy.site_samples):
        return []
    rate = min(training.batch_size / privacy.site_samples, 1)
    taken = rounds * training.local_epochs * math.ceil(1 / rate)
    counted = {"one step a round, as the paper does": rounds, "the steps really taken before any augmentation": taken}
    return [
        {
            "epsilon": renyi_epsilon(privacy.sigma, rate, steps, privacy.delta),
            "steps": steps,
            "counts": f"{what}, for one sample at a site of {privacy.site_samples}",
        }
        for what, steps in counted.items()
    ]
