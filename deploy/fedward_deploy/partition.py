"""Partition one data set among simulated sites."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd

from fedward.data.source import Source
from fedward.errors import FedwardError
from fedward.inputs import linkage
from fedward.inputs import modalities as vertical
from fedward.inputs.visits import windows as horizontal
from fedward.location import Data
from fedward.plugins import papers
from fedward.study.mapping import Mapping
from fedward.study.schema import LABELS, Study, VerticalStudy
from fedward.study.vertical import Role

DEFAULT_SITES = 10
FEWEST_PATIENTS = 10

Shard = tuple[Path, Mapping]
Shards = dict[str, Shard]


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How patients are partitioned among sites, and what those allow. The seed reaches no noise and no split."""

    sites: int | None = None
    alpha: float = 0.5
    site_column: str | None = None
    seed: int = 0
    # `default` sites have the cap of real ones, and refuse exact results.
    policy: str = "open"
    # In an experiment: the split key of every site.
    experiment_key: str | None = None


def partition(study: Study, data: Data, mapping: Mapping, out: Path, layout: Layout) -> Shards:
    """Write each site's part of the data to out/SITE/data."""
    if isinstance(study, VerticalStudy):
        return _by_modality(study, data, mapping, out, layout)
    if study.modalities:
        return _by_patient(study, data, mapping, out, layout)
    windows = horizontal.read_windows(study, data, mapping)
    keys, label = windows.samples.keys, windows.samples.label
    if layout.site_column:
        site_of = _named(horizontal.patient_column(study, data, windows.mapping, layout.site_column))
    elif study.deal_by == "window":
        sites = _by_outcome(label, layout, f"{data} has {len(label)} eligible window(s)")
        return cast(Shards, papers("shards").by_window(study, data, windows, sites, out))
    else:
        site_of = _dealt(keys.assign(label=label), layout, data, "an eligible window", windows.visits.ids)
    folders = {site: out / site / "data" for site in sorted(set(site_of.values()))}
    return horizontal.write_shards(study, data, windows.mapping, site_of, folders)


def _by_patient(study: Study, data: Data, mapping: Mapping, out: Path, layout: Layout) -> Shards:
    """Each site gets its patients' labels, and the table of each modality that any of them has."""
    labels = vertical.read_labels(study, data, mapping)
    if layout.site_column:
        table = Source(data, mapping).table(LABELS, ["patient_id"], [layout.site_column])
        site_of = _named(horizontal.first_values(table, layout.site_column))
    else:
        site_of = _dealt(labels.frame, layout, data, "a label", labels.rows["patient_id"])
    held = {LABELS: set(site_of)}
    for name in study.modalities:
        if vertical.find_table(data, name, mapping):
            held[name] = set(vertical.read_modality(study, name, data, mapping).patients)
    holdings = {}
    for site in sorted(set(site_of.values())):
        own = {patient for patient in site_of if site_of[patient] == site}
        holdings[site] = {part: own for part, patients in held.items() if own & patients}
    folders = {site: out / site / "data" for site in holdings}
    mappings = vertical.write_shards(study, data, mapping, holdings, folders)
    return {site: (folders[site], mappings[site]) for site in holdings}


def _named(given: dict[str, str]) -> dict[str, str]:
    """Each patient's site, from their value in the site column."""
    values = sorted(set(given.values()))
    plain = map(as_name, values)
    names = [f"{name}-{text}".rstrip("-") for name, text in zip(_site_names(len(values)), plain, strict=True)]
    return {patient: names[values.index(value)] for patient, value in given.items()}


def as_name(value: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "-", value).strip("-")[:40]


def _dealt(labels: pd.DataFrame, layout: Layout, data: Data, having: str, everyone: Iterable[str]) -> dict[str, str]:
    """Those of `everyone` with no label go to the sites in turn, so that `describe` counts their exclusion."""
    ever = labels.groupby("patient_id")["label"].max()
    sites = _by_outcome(ever.to_numpy(), layout, f"{data} has {len(ever)} patient(s) with {having}")
    excluded = zip(sorted(set(everyone) - set(ever.index)), cycle(sites.tolist()), strict=False)
    return dict(zip(ever.index, sites.tolist(), strict=True)) | dict(excluded)


def dirichlet(classes: np.ndarray, sites: int, alpha: float, random: np.random.Generator) -> np.ndarray:
    """Each patient's site. Every site gets FEWEST_PATIENTS, and each class of the rest is shared out unevenly."""
    order = random.permutation(len(classes))
    site = np.empty(len(classes), int)
    floor, rest = np.split(order, [sites * FEWEST_PATIENTS])
    site[floor] = np.arange(len(floor)) % sites
    for value in np.unique(classes):
        own = rest[classes[rest] == value]
        site[own] = random.choice(sites, len(own), p=random.dirichlet(np.full(sites, alpha)))
    return site


def _by_outcome(classes: np.ndarray, layout: Layout, held: str) -> np.ndarray:
    """The name of each one's site. `held` says how many there are, in case that is too few."""
    sites = layout.sites or DEFAULT_SITES
    if len(classes) < sites * FEWEST_PATIENTS:
        raise FedwardError(f"{held}, and {sites} site(s) need {FEWEST_PATIENTS} each. Use fewer --sites.")
    return np.array(_site_names(sites))[dirichlet(classes, sites, layout.alpha, np.random.default_rng(layout.seed))]


def _by_modality(study: VerticalStudy, data: Data, mapping: Mapping, out: Path, layout: Layout) -> Shards:
    """Each modality's patients are shuffled and shared evenly among its sites, so no two modalities divide alike."""
    random, names = np.random.default_rng(layout.seed), _site_names(len(study.sites))
    roles = {role.name or name: role.holds for name, role in zip(names, study.sites, strict=True)}
    holdings: dict[str, dict[str, set[str]]] = {site: {} for site in roles}
    for part in (LABELS, *study.modalities):
        if part == LABELS:
            patients = vertical.read_labels(study, data, mapping).frame["patient_id"].unique().tolist()
        else:
            patients = vertical.read_modality(study, part, data, mapping).patients
        holders = [site for site, holds in roles.items() if part in holds]
        for site, own in zip(holders, np.array_split(random.permutation(patients), len(holders)), strict=True):
            holdings[site][part] = set(own.tolist())
    folders = {site: out / site / "data" for site in roles}
    mappings = vertical.write_shards(study, data, mapping, holdings, folders)
    if study.alignment.match_on:
        linkage.write_shards(study, data, mapping, holdings, folders)
    return {site: (folders[site], mappings[site]) for site in roles}


def with_sites(study: Study, sites: int | None) -> Study:
    """A vertical study for another number of sites. With too few for a part each, they hold several."""
    if not isinstance(study, VerticalStudy) or sites in (None, len(study.sites)):
        return study
    if sites is None or sites < 2:
        raise FedwardError("A vertical study needs at least 2 sites.")
    names = list(study.modalities)
    if sites > len(names):
        holds = [*([name] for name in sorted((names * sites)[: sites - 1], key=names.index)), [LABELS]]
    else:
        holds = [names[site::sites] for site in range(sites)]
        holds[-1].append(LABELS)
    return study.model_copy(update={"sites": tuple(Role(holds=tuple(parts)) for parts in holds)})


def _site_names(count: int) -> list[str]:
    return [f"site-{number:0{max(2, len(str(count)))}}" for number in range(1, count + 1)]
