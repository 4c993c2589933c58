"""A lower bound on what each noised statistic of a plan gives away, by the test of canaries.py."""

from dataclasses import replace

import numpy as np
import pandas as pd

from fedward.audit.canaries import bound_from_scores, group_size
from fedward.privacy import statistics
from fedward.privacy.accounting import Mechanism
from fedward.privacy.queries import Query
from fedward.samples import Samples
from fedward.study.schema import Study

# The canary is the one of so many made-up patients who moves the sum most.
_CANDIDATES = 16
# Its samples are alike, so only weighting and clipping by patient hold it to the bound.
_SAMPLES_EACH = 6


def statistic_bound(
    study: Study,
    query: Query,
    mechanism: Mechanism,
    random: np.random.Generator,
    *,
    sites: int,
    trials: int,
    error: float,
) -> float:
    """A lower bound on mu in one release. `sites` sites draw the noise, and the canaries are at the first."""
    public, candidates = query.example(study), _candidates(study, query, random)
    logits = random.choice([-30, -3, 0, 3, 30], _CANDIDATES) * float(query.scored)

    def answers(candidate: int, count: int, drawn: Mechanism, draws: int = 1) -> np.ndarray:
        patient = np.arange(count).repeat(_SAMPLES_EACH)
        samples = candidates.take(np.full(len(patient), candidate))
        samples = replace(samples, keys=pd.DataFrame({"patient_id": patient.astype(str)}))
        total = statistics.bounded_sum(query, samples, np.full(len(patient), logits[candidate]), public, per_patient=1)
        return np.array([statistics.noised(total, drawn) for _ in range(draws)])

    quiet = replace(mechanism, noise=0.0)
    moves = np.vstack([answers(candidate, 1, quiet) for candidate in range(_CANDIDATES)])
    canary = int(np.linalg.norm(moves, axis=1).argmax())

    def scores(count: int, draws: int) -> np.ndarray:
        held = [count, *[0] * (sites - 1)]
        return np.sum([answers(canary, own, mechanism, draws) for own in held], axis=0) @ moves[canary]

    return bound_from_scores(scores, group_size(mechanism, sites), trials=trials, error=error)


def _candidates(study: Study, query: Query, random: np.random.Generator) -> Samples:
    """Patients of one sample each, with every outcome, and inputs both typical and far out of range."""
    if own := getattr(query, "example_samples", None):
        return own(_CANDIDATES, random)
    label, follow_up = random.integers(2, size=_CANDIDATES, dtype=np.int8), None
    if study.horizons:
        days = study.horizons[-1] * random.choice([0.01, 0.5, 0.99, 3], _CANDIDATES)
        status = random.integers(3 if study.endpoint.competing else 2, size=_CANDIDATES)
        follow_up, label = (
            np.column_stack([days, status]),
            ((status == 1) & (days <= study.horizons[-1])).astype(np.int8),
        )
    width = len(study.inputs()) if study.kind == "horizontal" else 0
    rows = random.normal(size=(_CANDIDATES, width)) * random.choice([1, 30], (_CANDIDATES, 1))
    keys = pd.DataFrame({"patient_id": np.arange(_CANDIDATES).astype(str)})
    return Samples(keys, rows.astype(np.float32), label, np.arange(_CANDIDATES)[:, None], follow_up=follow_up)
