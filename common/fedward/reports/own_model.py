"""Is the shared model better than one that a site could make alone? The figures are exact, and stay at the site."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, stdtrit
from torch import nn

from fedward.reports import survival
from fedward.reports.metrics import enough, patients_by_outcome
from fedward.samples import Samples
from fedward.study.schema import PREDICTOR, HorizontalStudy
from fedward.training import ridge
from fedward.training.block import Block
from fedward.training.build import build
from fedward.training.hazard import Hazard

FOLDS = 5
TOO_FEW_TO_FIT = f"a model of its own needs {FOLDS} patients with the event and {FOLDS} without"
TOO_FEW_TO_COMPARE = "too few of the test patients have one of the outcomes"
# The ridge penalties that are tried, as the standard deviation that each expects of the logits.
_SPREADS = (0.25, 0.5, 1, 2, 4, 8, 16)


def compare(study: HorizontalStudy, samples: Samples, shared: np.ndarray, judged: np.ndarray) -> dict[str, Any]:
    """The `shared` logits beside those of a ridge regression that is cross-validated on all of `samples`.

    Both are scored on the `judged` samples. The intervals are for these two fitted models, over new patients.
    """
    patient = samples.patients()
    if patients_by_outcome(samples.label, patient).min() < FOLDS:
        return {"note": TOO_FEW_TO_FIT}
    part = samples.take(judged)
    if not enough(np.bincount(part.label, minlength=2), patients_by_outcome(part.label, part.patients())):
        return {"note": TOO_FEW_TO_COMPARE}
    logits = {"shared": shared[judged], "own": cross_validated(study, samples)[judged]}
    found = {"patients": part.keys["patient_id"].nunique(), "fitted_on": int(patient.max()) + 1}
    return found | {"ranking": ranking(part, logits), "brier": _brier(study, part, logits)}


def cross_validated(study: HorizontalStudy, samples: Samples) -> np.ndarray:
    """Each sample's logit from a fit that did not see its patient.

    The same folds choose the penalty, and the fit starts from the study's public directions. Both favour the site.
    """
    (x, start), patient = _linear_inputs(study, samples), samples.patients()
    x, sizes = x - x.mean(axis=0), np.bincount(patient)
    order = np.lexsort([np.random.default_rng(0).random(len(sizes)), np.bincount(patient, samples.label) / sizes])
    fold = (order.argsort() % FOLDS)[patient]
    best, most = np.zeros(len(x)), -np.inf
    for spread in _SPREADS:
        logits, likelihood = np.zeros(len(x)), 0.0
        for held in (fold == number for number in range(FOLDS)):
            penalty = max(x.var(axis=0).sum(), 1e-6) / spread**2
            fit = ridge.fit(study, x[~held], samples.take(~held), penalty=penalty, toward=start)
            logits[held] = fit.logits(x[held])
            likelihood += Hazard(study, fit.baseline).log_likelihood(logits[held], samples.take(held)).sum()
        if likelihood <= most:
            break
        best, most = logits, likelihood
    return best


def _linear_inputs(study: HorizontalStudy, samples: Samples) -> tuple[np.ndarray, np.ndarray]:
    """What the output layers of the study's untrained linear model read, and their weights."""
    linear = study.model.model_copy(update={"deep_weight": 0.0, "linear_path": True})
    block = build(study.model_copy(update={"model": linear}), PREDICTOR)
    read: dict[nn.Module, list[np.ndarray]] = {part.head: [] for part in block.modules() if isinstance(part, Block)}
    for head in read:
        head.register_forward_pre_hook(lambda layer, given: read[layer].append(given[0].cpu().numpy()))
    block.logits(samples)
    weights = [head.get_parameter("weight")[0].cpu().numpy() for head in read]
    return np.hstack([np.concatenate(batches) for batches in read.values()]).astype(float), np.concatenate(weights)


def ranking(samples: Samples, logits: dict[str, np.ndarray]) -> dict[str, Any] | None:
    """The C-index of two sets of logits, by their names, and the paired `difference` of the first less the second.

    For a yes/no outcome it is the AUROC: every event comes before every other end of follow-up.
    """
    follow_up, patient = samples.follow_up, samples.patients()
    if follow_up is None:
        follow_up = np.column_stack([1 - samples.label, samples.label])
    found: dict[str, Any] = {}
    for name, own in logits.items():
        if (measured := survival.concordance(survival.concordance_sums(follow_up, own, patient))) is None:
            return None
        found[name], found[f"{name}_interval"] = measured
    (ahead, pairs), (behind, _) = (survival.pairs_by_patient(follow_up, own, patient) for own in logits.values())
    first, second = (found[name] for name in logits)
    difference, rarer = first - second, max(patients_by_outcome(samples.label, patient).min(), 2)
    error = np.linalg.norm(ahead - behind - 2 * difference * pairs) / pairs.sum()
    # Two models that rank these patients alike may still differ on the next one with the rarer outcome.
    return found | _estimate("difference", difference, np.hypot(error, 0.5 / rarer), rarer)


def _brier(study: HorizontalStudy, samples: Samples, logits: dict[str, np.ndarray]) -> dict[str, Any] | None:
    label, weight = samples.label, np.ones(len(samples))
    if samples.follow_up is not None:
        label, weight = survival.at_horizon(samples.follow_up, study.horizons[-1])
    if not weight.any():
        return None
    losses = pd.DataFrame({name: (label - expit(own)) ** 2 for name, own in logits.items()})
    losses["difference"] = losses["shared"] - losses["own"]
    patient, found = samples.patients(), dict[str, Any]()
    for name, loss in losses.items():
        mean = np.average(loss, weights=weight)
        error = np.linalg.norm(np.bincount(patient, weight * (loss - mean))) / weight.sum()
        found |= _estimate(str(name), mean, error, patients_by_outcome(label, patient).min())
    return found


def _estimate(name: str, value: float, error: float, patients: int) -> dict[str, Any]:
    return {name: float(value), f"{name}_interval": (value + stdtrit(patients - 1, [0.025, 0.975]) * error).tolist()}
