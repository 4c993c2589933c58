"""The sites' side of a private test in one process, for patients who are made up."""

from collections.abc import Sequence

import numpy as np

from fedward.privacy.noise import secure_generator
from fedward.privacy.plan import Plan, has_full_noise
from fedward.privacy.queries import Public, Query
from fedward.privacy.statistics import clipped_sum, counted_samples
from fedward.reports.answers import Answer, Ask
from fedward.samples import Samples
from fedward.study.schema import Study


def asking(
    study: Study,
    plan: Plan,
    train: Sequence[Samples],
    test: Sequence[Samples],
    sizes: Sequence[float],
    *,
    random: np.random.Generator | None = None,
    times: float = 1,
) -> Ask:
    """`train` and `test` have each site's samples, whose rows are their logits. Each patient counts so many `times`."""
    block, generator = list(study.blocks())[-1], random or secure_generator()
    kept: dict[tuple[str, int], tuple[float, ...]] = {}

    def ask(query: Query, step: int, given: tuple[float, ...]) -> Answer:
        public, parts = Public(study, threshold=study.flag_from(), given=given, step=step), []
        limit, noise = counted_samples(study, plan, query, block, sizes), plan.noise_in_sum(query.name, 1)
        for site, samples in enumerate(test if query.in_study(study).test else train):
            rows = query.rows(samples, samples.rows, public._replace(own=kept.get((query.reads, site), ())))
            part = generator.normal(times * clipped_sum(query, rows, samples.patients(), limit), noise)
            if has_full_noise(query.name):
                kept[query.name, site] = (*part, size := plan.size(block, sizes[site]))
                part = np.append(part, query.derived(part, size))
            parts.append(part)
        return Answer(query.name, public, np.sum(parts, axis=0), noise * len(parts) ** 0.5, tuple(sizes))

    return ask
