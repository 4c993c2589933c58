"""How wide the private test's AUROC or concordance will be, before any data is read."""

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from fedward.privacy.plan import Plan, has_full_noise
from fedward.privacy.queries import Public, Query
from fedward.privacy.queries.bins import Bins
from fedward.privacy.queries.ranks import Ranks
from fedward.privacy.statistics import clipped_sum, counted_samples, has_one_sample
from fedward.reports import concordance, noised
from fedward.reports.answers import Answer
from fedward.reports.outline import outline_of, shares_an_outcome
from fedward.samples import Samples
from fedward.study.schema import Study

_MADE_UP = 2000
# The part of the variance of an outcome, and of a rank, that lies between sites.
_BETWEEN = 0.15
_WIDE = 0.3


def forecast(study: Study, plan: Plan, *, patients: int, sites: int) -> float | None:
    """The width of the 95% interval, for a model whose AUROC is about 0.7. None if there is no test.

    The sites are of one size, and differ in their event rates as much as hospitals do.
    The server's own code makes it, from the sums that made-up patients would give on average.
    """
    if not plan.has(Ranks.name):
        return None
    size, samples = patients / (1 + plan.test_ratio * (plan.task == "train")) / sites, _made_up(study)
    sizes, block = (size,) * sites, list(study.blocks())[-1]
    limit, patient = counted_samples(study, plan, Bins(), block, sizes), samples.patients()

    def ask(query: Query, step: int, given: tuple[float, ...]) -> Answer:
        public = Public(study, given=given, step=step)
        rows = query.rows(samples, samples.rows, public)
        read = size * (plan.test_ratio if query.in_study(study).test else 1)
        part = clipped_sum(query, rows, patient, limit) * read / _MADE_UP
        if has_full_noise(query.name):  # a site's products hold its noise, and its distance from the others
            apart = read * np.minimum(np.bincount(patient) / limit, 1).mean() * rows.std(axis=0) * _BETWEEN**0.5
            noises = np.diag(np.hypot(plan[query.name].noise, apart))
            part = np.append(part, sum(query.derived(noise, plan.size(block, size)) for noise in noises))
        return Answer(query.name, public, sites * part, plan.noise_in_sum(query.name, sites), sizes)

    answers = noised.conduct(study, plan, ask, sizes, (float(samples.rows.mean()), 0.8))
    low, high = concordance.within_sites(outline_of(study, plan, answers)[0], answers.of(Ranks)).interval()
    return high - low


def as_text(study: Study, width: float) -> str:
    line = (
        f"The 95% interval of the private {'C-index' if study.horizons else 'AUROC'} would be about {width:.2f} wide."
    )
    if width > _WIDE:
        return f"{line} That says little. More patients, fewer sites or a larger test share would help."
    return line


def _made_up(study: Study) -> Samples:
    """Their rows are their logits. For time to event, follow-up ends at any time until twice the last horizon."""
    random = np.random.default_rng(0)
    typical = 1 if has_one_sample(study) else min(study.privacy.samples_per_patient, 16)
    patient = np.arange(_MADE_UP).repeat(typical if study.modalities else random.integers(1, 2 * typical, _MADE_UP))
    logits = 1.12 * logit(study.event_rate) + 0.6 * random.normal(size=_MADE_UP)[patient]
    logits += 0.45 * random.normal(size=len(patient))
    chance = random.random(_MADE_UP)[patient] if shares_an_outcome(study) else random.random(len(patient))
    keys = pd.DataFrame({"patient_id": patient})
    if not study.horizons:
        return Samples(keys, logits, (chance < expit(logits)).astype(np.int8))
    times = np.column_stack([2 * random.random(len(patient)), np.exp(logit(chance) - logits)]) * study.horizons[-1]
    follow_up = np.column_stack([times.min(axis=1), times.argmin(axis=1)])
    label = (follow_up[:, 1] == 1) & (follow_up[:, 0] <= study.horizons[-1])
    return Samples(keys, logits, label.astype(np.int8), follow_up=follow_up)
