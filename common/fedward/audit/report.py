"""The audit of a study, as data and in words."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.special import logit

from fedward.audit import attacks
from fedward.audit.canaries import shift_bound
from fedward.audit.patients import free_values
from fedward.audit.statistics import statistic_bound
from fedward.errors import FedwardError
from fedward.privacy.accounting import Mechanism, epsilon
from fedward.privacy.plan import Plan, has_full_noise, training_of
from fedward.privacy.private_settings import non_private_settings
from fedward.privacy.releases import Noised
from fedward.privacy.statement import bounded
from fedward.study.schema import FUSION, Study
from fedward.training.block import Block
from fedward.training.build import build
from fedward.training.hazard import Hazard
from fedward.training.objective import Objective

# A trial of a statistic is cheap, so it has this many times as many.
_STATISTIC_TRIALS = 3


def audit(study: Study, plan: Plan, *, trials: int, confidence: float, seed: int = 0, sites: int = 1) -> dict[str, Any]:
    """`seed` makes the patients. It reaches no noise, so two audits differ a little."""
    if settings := non_private_settings(study):
        raise FedwardError(f"{study.name} has no bound on epsilon, so there is no claim to audit: see {min(settings)}.")
    measure = partial(shift_bounds, study, trials=trials, confidence=confidence, seed=seed, sites=sites)
    quiet = replace(plan, mechanisms=tuple(replace(m, noise=0.0) for m in plan.mechanisms))
    shifts, claimed = measure(plan), plan.epsilon()
    releases = [
        {"name": name, "claimed": 1 / plan[name].noise if plan[name].noise else None, "lower_bound": shift}
        for name, shift in shifts.items()
    ]
    bound = epsilon_from(plan, shifts)
    found: dict[str, Any] = {
        "task": plan.task,
        "claimed": bounded(claimed),
        "lower_bound": bound,
        "lower_bound_without_noise": epsilon_from(plan, measure(quiet)),
        "releases": releases,
        "passed": bound <= claimed and all(shift * plan[name].noise <= 1 for name, shift in shifts.items()),
        "delta": plan.delta,
        "confidence": confidence,
        "trials": trials,
    }
    trained = [block for block in study.blocks() if plan.has(training_of(block))]
    for attack, blocks in ((attacks.membership, trained), (attacks.inversion, [b for b in trained if b != FUSION])):
        found[attack.__name__] = {
            block: {
                name: attack(*_target(study, chosen, block), np.random.default_rng(seed))
                for name, chosen in (("private", plan), ("without_noise", quiet))
            }
            for block in blocks
        }
    return found


def lower_bound(study: Study, plan: Plan, **options: Any) -> float:
    return epsilon_from(plan, shift_bounds(study, plan, **options))


def epsilon_from(plan: Plan, shifts: dict[str, float]) -> float:
    """The accountant's epsilon for the plan, if each release had the most noise that the canaries allow."""
    measured = [replace(plan[name], noise=1 / shift, by_role=()) for name, shift in shifts.items() if shift]
    return epsilon({"": measured}, plan.delta)


def shift_bounds(
    study: Study, plan: Plan, *, trials: int, confidence: float, seed: int = 0, sites: int = 1
) -> dict[str, float]:
    """For every noised release, a lower bound on the shift that one patient causes, in deviations of its noise.

    Under shared noise the attacker is the key holder, in the smallest sum that a roster of `sites` allows.
    """
    unknown = max(1, study.federation.quorum_of(sites) - 1) if plan.shared_noise else 1
    noised, random, found = [r for r in plan.releases if isinstance(r, Noised)], np.random.default_rng(seed), {}
    for release in sorted(noised, key=lambda release: release.query is not None):
        alone, mechanism = has_full_noise(release.name), plan[release.name]
        own, drawing = (mechanism, 1) if alone else (plan.share_of(mechanism), unknown)
        error = (1 - confidence) / 2 / sum(bool(other.query) == bool(release.query) for other in noised)
        if release.query:
            count = _STATISTIC_TRIALS * trials
            shift = statistic_bound(study, release.query, own, random, sites=drawing, trials=count, error=error)
        else:
            model, objective, _, free = _target(study, plan, release.block)
            shift = shift_bound(model, objective, own, free, random, sites=drawing, trials=trials, error=error)
        found[release.name] = shift
    return found


def _target(study: Study, plan: Plan, block: str) -> tuple[Block, Objective, Mechanism, np.ndarray]:
    objective = Objective(study.blocks()[block], float(logit(study.event_rate)), hazard=Hazard(study))
    return build(study, block), objective, plan[training_of(block)], free_values(study, block)


def as_text(found: dict[str, Any]) -> str:
    claimed = "unbounded" if found["claimed"] is None else f"{found['claimed']:.2f}"
    lines = [
        f"Epsilon at delta {found['delta']:g}, on made-up patients ({found['trials']} trials a test)",
        f"  claimed                     {claimed:>9}",
        f"  lower bound                 {found['lower_bound']:>9.2f}   with {found['confidence'] * 100:g}% confidence",
        f"  lower bound without noise   {found['lower_bound_without_noise']:>9.2f}   the control",
    ]
    title = "One patient's shift, in standard deviations"
    lines += ["", f"{title:<46}{'claimed':>8}{'at least':>10}"]
    lines += [f"  {r['name']:<44}{r['claimed'] or math.inf:>8.3f}{r['lower_bound']:>10.3f}" for r in found["releases"]]
    titles = {
        "membership": "Membership inference: AUROC, chance is 0.5",
        "inversion": "Gradient inversion: cosine, chance is 0",
    }
    for attack, title in ((attack, title) for attack, title in titles.items() if found[attack]):
        lines += ["", f"{title:<46}{'private':>8}{'no noise':>10}"]
        lines += [f"  {b:<44}{r['private']:>8.2f}{r['without_noise']:>10.2f}" for b, r in found[attack].items()]
    verdict = "stays under the claim." if found["passed"] else "is ABOVE the claim. Do not train on patients with this."
    return "\n".join([*lines, "", f"The bound {verdict}"])
