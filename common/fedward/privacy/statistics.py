"""A query's noised sum. One patient adds a vector with an L2 norm of at most 1, whatever the query gives."""

import math
from collections.abc import Sequence

import numpy as np

from fedward.privacy.accounting import Mechanism
from fedward.privacy.noise import add_noise, secure_generator
from fedward.privacy.plan import BINS, Plan
from fedward.privacy.queries import Public, Query, TestQuery
from fedward.samples import Samples
from fedward.study.schema import Study

# The standard deviation of what one patient adds to one value, and the largest factor on `samples_per_patient`.
_SPREAD = 0.4
_LARGEST_FACTOR = 16


def counted_samples(study: Study, plan: Plan, query: Query, block: str, sizes: Sequence[float]) -> float:
    """How many of a patient's samples count in full. All of the test's queries count the same.

    Weighting patients down biases a statistic, and a higher limit adds noise to it. So the limit rises slowly once the
    noise is below the sampling error. Any limit keeps the bound on one patient.
    """
    if has_one_sample(study):
        return 1
    name, patients = (BINS, plan.test_ratio) if isinstance(query, TestQuery) else (query.name, 1)
    plan = plan.for_task(name)
    sampling = _SPREAD * math.sqrt(patients / plan.unweighted(block, sizes))
    noise = plan[name].noise * plan.noise_factor(plan.per_patient(block, sizes))
    factor = math.sqrt(sampling / noise) if noise else math.inf
    return study.privacy.samples_per_patient * min(max(1, factor), _LARGEST_FACTOR)


def has_one_sample(study: Study) -> bool:
    if study.kind == "vertical" or study.modalities:
        return not study.sample_key
    return study.time_axis == "none" or study.index_visits == "first"


def noised_sum(
    query: Query, samples: Samples, logits: np.ndarray, public: Public, mechanism: Mechanism, *, per_patient: float
) -> np.ndarray:
    return noised(bounded_sum(query, samples, logits, public, per_patient=per_patient), mechanism)


def noised(total: np.ndarray, mechanism: Mechanism) -> np.ndarray:
    return add_noise(total.copy(), mechanism, sensitivity=1)


def bounded_sum(
    query: Query, samples: Samples, logits: np.ndarray, public: Public, *, per_patient: float
) -> np.ndarray:
    """A patient with more than `per_patient` samples is weighted down to that many."""
    patient = samples.patients()
    # Clipping bounds nothing if a row depends on other patients. So the query sees the patients in two random parts
    # as well, and must give the same.
    part = (secure_generator().random(len(samples)) < 0.5)[patient]
    with np.errstate(invalid="ignore"):  # a patient who is not finite is left out below
        rows, *parts = (  # `without` drops the visits that only other patients' windows use
            query.rows(samples.take(own).without(()), logits[own], public) for own in (part | ~part, part, ~part)
        )
    if rows.shape != (len(samples), query.length(public)) or not all(
        np.allclose(rows[own], found, rtol=1e-9, atol=0, equal_nan=True)
        for own, found in zip((part, ~part), parts, strict=True)
    ):
        raise ValueError(f"The query {query.name} must give each sample a row of its length, from that patient alone.")
    return clipped_sum(query, rows, patient, per_patient)


def clipped_sum(query: Query, rows: np.ndarray, patient: np.ndarray, per_patient: float) -> np.ndarray:
    """A patient's weight depends on their number of rows and not on their outcome, so rates stay unbiased unless
    the clip acts. It never does on rows with an L2 norm of at most 1."""
    counts = np.bincount(patient)
    totals = np.zeros((len(counts), rows.shape[1]))
    np.add.at(totals, patient, rows / np.maximum(counts, max(per_patient, query.fewest))[patient, None])
    with np.errstate(invalid="ignore"):  # each patient is taken alone, so none can change what another adds
        totals = np.array([query.of_patient(total) for total in totals]).reshape(totals.shape)
    totals = totals[np.isfinite(totals).all(axis=1)]
    if query.never_negative:
        totals = totals.clip(min=0)
    return (totals / np.maximum(np.linalg.norm(totals, axis=1, keepdims=True), 1)).sum(axis=0)
