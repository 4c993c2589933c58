"""The sites' side of a private test in one process: the real queries and clipping, with noise from a seed."""

import numpy as np

from fedward.privacy.plan import has_full_noise
from fedward.privacy.queries import Public
from fedward.privacy.statistics import clipped_sum, counted_samples
from fedward.reports.answers import Answer


def asking(study, plan, train, test, sizes, random):
    """For `noised.conduct`. `train` and `test` have each site's samples, whose rows are their logits."""
    block, kept = list(study.blocks())[-1], {}

    def ask(query, step, given):
        public, parts = Public(study, threshold=study.flag_from(), given=given, step=step), []
        limit, noise = counted_samples(study, plan, query, block, sizes), plan.noise_in_sum(query.name, 1)
        for site, samples in enumerate(test if query.in_study(study).test else train):
            rows = query.rows(samples, samples.rows, public._replace(own=kept.get((query.reads, site), ())))
            part = random.normal(clipped_sum(query, rows, samples.patients(), limit), noise)
            if has_full_noise(query.name):
                kept[query.name, site] = (*part, size := plan.size(block, sizes[site]))
                part = np.append(part, query.derived(part, size))
            parts.append(part)
        return Answer(query.name, public, np.sum(parts, axis=0), noise * len(parts) ** 0.5, tuple(sizes))

    return ask
