"""A study and a task make a plan. `join`, the ledger, the server and `fedward privacy` all get theirs here."""

import math
from collections.abc import Mapping
from dataclasses import replace

from fedward.errors import FedwardError
from fedward.privacy.accounting import EVERYONE, Mechanism
from fedward.privacy.description import descriptions
from fedward.privacy.disclosures import disclosures, relays
from fedward.privacy.plan import (
    Plan,
    calibrated,
    make_plan,
    mechanism_of,
    noise_shares,
    noised_statistic,
    size_of,
    with_roles,
)
from fedward.privacy.private_settings import non_private_settings
from fedward.privacy.queries import Query, TestQuery, queries
from fedward.privacy.queries.count import Count
from fedward.privacy.releases import Noised, Release
from fedward.study.schema import Study, VerticalStudy
from fedward.study.task import DESCRIBE, TASKS, TRAIN, VALIDATE, Task

WORDS = {
    TRAIN: "a model, and its test",
    DESCRIBE: "counts, exclusions, Table 1 and the event curve, over all sites",
    VALIDATE: "the test of a finished model that the coordinator chooses, over all sites and for each",
}
# The part of the budget that buys the sites' sizes, which set the scale of the encrypted sum.
_SIZE_SHARE = 0.03
# What a vertical validation discloses: the alignment, and evidence. No label leaves the label site.
_TO_SCORE = ("offer", "answer", "assign", "accept", "evidence")


def tasks_of(study: Study) -> tuple[Task, ...]:
    """A paper's recipe only trains."""
    return (TRAIN,) if non_private_settings(study) else TASKS


def check_task(study: Study, task: str) -> Task:
    for known in tasks_of(study):
        if task == known:
            return known
    if task in TASKS:
        raise FedwardError(f"{study.name} has settings with no bound on epsilon, so it can only train, not {task}.")
    raise FedwardError(f"The task is one of {', '.join(TASKS)}, not '{task}'.")


def task_at(study: Study, task: Task, site: str) -> Task:
    """A site that the split holds out validates the run's model."""
    return VALIDATE if task == TRAIN and site in study.split.test_sites else task


def plan_for(
    study: Study, task: Task, rounds: int | None = None, *, sites: int = 1, stored: tuple[Mechanism, ...] = ()
) -> Plan:
    """`sites` are those that take part in the task. A run keeps the mechanisms that were `stored` as it began."""
    if check_task(study, task) == TRAIN:
        return make_plan(study, rounds, sites=sites, stored=stored)
    privacy, last = study.privacy, list(study.blocks())[-1]
    releases: list[Release] = [
        Noised(
            task="size",
            block=block,
            name=size_of(block),
            what="The number of patients",
            reader="Everyone",
            query=Count(),
        )
        for block in study.blocks()
    ]
    target: float | None
    if task == DESCRIBE:
        target, shared = privacy.describe_epsilon, privacy.noise == "shared"
        asked: Mapping[Query, str] = {query: block for block, query in descriptions(study).items()}
    else:  # with its full noise, a site's own part can be shown
        target, shared = privacy.epsilon, False
        asked = {query: last for query in queries(study) if isinstance(query, TestQuery)}
    if not stored:
        shares = _shares(study, asked)
        if task == VALIDATE and isinstance(study, VerticalStudy):
            # A patient at two sites of a modality counts at the first, and without that record at the second.
            shares = with_roles(study, shares, own=math.sqrt(2))
        stored = tuple(calibrated(tuple(shares.items()), target, privacy.delta, privacy.sites_per_patient, shared))
    reader = "Everyone, summed over sites" if task == DESCRIBE else "Everyone, summed over sites and for each"
    releases += [replace(noised_statistic(q, block), reader=reader) for q, block in asked.items()]
    if task == VALIDATE:
        releases += [release for release in disclosures(study) if release.task in _TO_SCORE]
    unused = ("latest", "evidence_key") if task == DESCRIBE else ("latest",)
    releases += [relay for relay in relays(study) if relay.task not in unused]
    return Plan(
        task=task,
        rounds=0,
        delta=privacy.delta,
        mechanisms=stored,
        releases=tuple(releases),
        shares=noise_shares(study, sites) if shared else 1,
        sites_per_patient=privacy.sites_per_patient,
        shared_noise=shared,
    )


def _shares(study: Study, asked: Mapping[Query, str]) -> dict[Mechanism, float]:
    """Every release reads every patient. The shares sum to 1."""
    shares = {mechanism_of(query, study, EVERYONE): query.share(study) for query in asked}
    sizes = [Mechanism(name=size_of(block), patients=EVERYONE) for block in study.blocks()]
    whole = sum(shares.values()) / (1 - _SIZE_SHARE)
    return dict.fromkeys(sizes, _SIZE_SHARE / len(sizes)) | {m: share / whole for m, share in shares.items()}
