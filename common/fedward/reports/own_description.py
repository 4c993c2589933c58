"""A site's exact figures beside the pooled ones of `describe`, and where they differ. All of it stays at the site."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedward.files import write_atomic
from fedward.privacy.description import LIMIT, Description, levels_of
from fedward.privacy.queries import Public
from fedward.reports.description import (
    EVENTS,
    PATIENTS,
    WINSORISED,
    Row,
    estimates,
    in_units,
    names_of,
    part_of,
    spread_in_units,
)
from fedward.reports.description_page import page_of
from fedward.samples import Samples
from fedward.study.cohort import Feature
from fedward.study.schema import Study

# By part and step; by variable, level and statistic; or by kind of event and day.
Figures = dict[tuple[Any, ...], float | None]

# A remark needs this many standard errors beyond the pooled interval, and this gap to the other sites.
_SURE, _SCALES, _SHARE, _SPREAD_RATIO = 3, 1.0, 0.25, 3
# It is also made for a level that nobody has where this many were due, and for this share beyond the limits.
_DUE, _FAR = 7, 0.02
_FEWEST = 10
# Two units of one quantity seldom differ by less.
_UNIT_RATIO = 1.5


def write_own_description(
    folder: Path, study: Study, summary: dict[str, Any], site: str, held: Mapping[Description, Samples]
) -> list[str]:
    """Returns the remarks."""
    own: Figures = {}
    remarks: list[str] = []
    for query, patients in held.items():
        own |= exact(study, query, patients)
        remarks += differences(query, patients, summary["table1"])
    listed = [{"key": list(key), "value": value} for key, value in own.items()]
    write_atomic(folder / "summary.json", json.dumps(summary, indent=1))
    write_atomic(
        folder / "site.json", json.dumps({"site": site, "remarks": remarks, "exact": listed}, indent=1), secret=True
    )
    write_atomic(folder / "report.html", page_of(study, summary, site=site, own=own, remarks=remarks), secret=True)
    return remarks


def exact(study: Study, query: Description, patients: Samples) -> Figures:
    """The counts and curves of a sum with no noise, and each variable's figures with no limit on its values."""
    radius = query.longest() or 1.0
    total = query.rows(patients, np.zeros(len(patients)), Public(study, given=(radius,))).sum(axis=0)
    found = estimates(query, total, 0, radius)
    own: Figures = {(row["part"], row["step"]): row["value"] for row in found["flow"]}
    own |= {(row["variable"], row["level"], row["statistic"]): row["value"] for row in found["table1"]}
    own |= {(c["of"], day): value for c in found["curves"] for day, value in zip(c["days"], c["value"], strict=True)}
    for name, feature, values in _variables(query, patients):
        if not len(known := values[~np.isnan(values)]):
            own = {key: value for key, value in own.items() if key[0] != name or key[-1] == "missing"}
        elif feature.kind == "number":
            mean, spread = names_of(feature)
            own[name, "", mean] = in_units(feature, float(known.mean()))
            own[name, "", spread] = spread_in_units(feature, float(known.std()))
    return own


def differences(query: Description, patients: Samples, table1: list[Row]) -> Iterator[str]:
    pooled = {(row["variable"], row["level"], row["statistic"].removeprefix(WINSORISED)): row for row in table1}
    included = patients.rows[:, 0] < 0
    if included.sum() < _FEWEST:
        yield f"Only {included.sum()} of this site's {len(patients):,} patients are included, too few to compare."
        return
    # The pooled figures hold this site's too, so its gap to the others is larger by this factor.
    everyone = pooled[PATIENTS, part_of(query), "count"]["high"]
    factor = 1 / max(1 - included.sum() / max(everyone, 1), 0.25)
    if query.cells and not query.days:
        yield from _of_share(
            "The outcome is yes", patients.label[included], pooled[EVENTS, "yes", "share"], factor, binary=True
        )
    for name, feature, values in _variables(query, patients):
        if missing := pooled.get((name, "", "missing")):
            yield from _of_share(f"{name} is missing", np.isnan(values), missing, factor, only_more=True)
        if len(known := values[~np.isnan(values)]) < _FEWEST:
            continue
        if feature.kind == "number":
            yield from _of_number(name, feature, known, [pooled[name, "", key] for key in names_of(feature)], factor)
            continue
        for at, level in enumerate(levels_of(feature)):
            has = known if feature.kind == "binary" else known == at
            yield from _of_share(
                f"{name} is {level}", has, pooled[name, level, "share"], factor, binary=feature.kind == "binary"
            )


def _variables(query: Description, patients: Samples) -> Iterator[tuple[str, Feature, np.ndarray]]:
    values = patients.rows[patients.rows[:, 0] < 0, 1:].astype(float)
    return ((*variable, column) for variable, column in zip(query.variables.items(), values.T, strict=True))


def _of_share(
    what: str, has: np.ndarray, pooled: Row, factor: float, *, binary: bool = False, only_more: bool = False
) -> Iterator[str]:
    share = float(has.mean())
    if pooled["value"] is None or (only_more and share < pooled["value"]):
        return
    nearest = min(max(share, pooled["low"]), pooled["high"])
    sure = abs(share - nearest) > _SURE * math.sqrt(max(nearest * (1 - nearest), 0.01) / len(has))
    others = share + factor * (pooled["value"] - share)
    seen = f"{what} for {share:.0%} here, and for {_at_all_sites(pooled, '.0%')}."
    if share in (0, 1) and not only_more and abs(share - nearest) * len(has) > _DUE:
        yield f"{seen} This site may have another code for it, or not record it."
    elif sure and abs(share - others) > _SHARE:
        swapped = binary and abs(1 - share - others) < abs(share - others) / 2 - 0.1
        yield f"{seen} The two codes may be swapped." if swapped else seen


def _of_number(name: str, feature: Feature, z: np.ndarray, pooled: list[Row], factor: float) -> Iterator[str]:
    (mean, spread), own, within = pooled, in_units(feature, float(z.mean())), z.clip(-LIMIT, LIMIT)
    if (far := np.mean(np.abs(z) > LIMIT)) > _FAR:
        limits = " to ".join(f"{in_units(feature, end):.3g}" for end in (-LIMIT, LIMIT))
        yield f"{name} is outside {limits} for {far:.0%} here. It may have another unit, or a code for no value."
    if mean["value"] is None:
        return
    low, middle, high = (_in_scales(feature, mean[key]) for key in ("low", "value", "high"))
    sure = max(low - within.mean(), within.mean() - high) > _SURE * within.std() / math.sqrt(len(z))
    if sure and abs(within.mean() - middle) * factor > _SCALES:
        statistic = names_of(feature)[0].replace("_", " ")
        seen = f"{name} has a {statistic} of {own:.3g} here, and {_at_all_sites(mean, '.3g')}."
        near = abs(mean["value"]) / _UNIT_RATIO < abs(own) < abs(mean["value"]) * _UNIT_RATIO
        yield seen if near else f"{seen} It may have another unit."
    elif spread["value"] is not None and spread_in_units(feature, _SPREAD_RATIO * float(z.std())) < spread["low"]:
        yield f"{name} varies far less here than at all sites. It may have another unit, or be filled in."


def _at_all_sites(row: Row, form: str) -> str:
    return f"{row['value']:{form}} at all sites ({row['low']:{form}} to {row['high']:{form}})"


def _in_scales(feature: Feature, value: float) -> float:
    if feature.log:
        return math.log(max(value + feature.offset, 1e-30) / (feature.centre + feature.offset)) / feature.scale
    return (value - feature.centre) / feature.scale
