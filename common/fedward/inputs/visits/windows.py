"""A horizontal site's data, from its files to windows."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedward.data.findings import Findings
from fedward.errors import FedwardError
from fedward.inputs import subgroups
from fedward.inputs.visits import features as inputs
from fedward.inputs.visits.files import VisitSource, suggest_mapping
from fedward.inputs.visits.reading import read_visits
from fedward.inputs.visits.sites import first_values, patient_column, write_shards
from fedward.location import Data
from fedward.outcomes.follow_up import cautions, counts
from fedward.outcomes.rule import Columns, Visits
from fedward.samples import UNLABELLED, Samples
from fedward.study.cohort import PATIENT, TIME, Cohort, outside_criterion
from fedward.study.mapping import Mapping, write_mapping

__all__ = [
    "Windows",
    "first_values",
    "patient_column",
    "read_windows",
    "suggest_mapping",
    "write_mapping",
    "write_shards",
]


@dataclass(frozen=True)
class Windows:
    samples: Samples
    findings: Findings
    # The mapping with the date order and decimal mark written in.
    mapping: Mapping
    # patient_id, visit_date and reason, for every visit that is not a window.
    unscored: pd.DataFrame
    visits: Visits
    # The features that a column of the site's gives.
    measured: list[str]
    # For each visit: every feature's own value, and whether the inclusion criteria are met.
    observed: Columns
    included: np.ndarray
    # Each window's visit.
    index: np.ndarray


def read_windows(
    study: Cohort, data: Data, mapping: Mapping, *, labelled: bool = True, allow_empty: bool = False
) -> Windows:
    """Every eligible window with its label or, if not `labelled`, every visit that can be scored."""
    source, findings = VisitSource(study, data, mapping, labelled=labelled), Findings()
    rule, (visits, tables) = source.rule, read_visits(source, findings)
    line, settled = visits.line, source.settled(tables)
    given = {*source.timed, *(column for table in tables.values() for column in table.headers)}
    measured = [name for name in study.features if name in given]
    del tables

    own = inputs.observed(study, visits)
    values = {name: inputs.filled(study.features[name], given, line) for name, given in own.items()}
    required = [name for name, feature in study.features.items() if feature.required and name not in rule.features]
    exclusions = rule.unscorable(visits) | {f"no {name} at this visit": np.isnan(own[name]) for name in required}
    outside = _outside_criteria(study, values)
    others = {"later": {"the patient's first visit": line.first}, "first": {"not the first visit": ~line.first}}
    exclusions |= others.get(study.index_visits, {}) | outside
    outcome = rule.outcome(visits) if labelled else None
    exclusions |= outcome.exclusions if outcome else {}
    reason = np.select([*exclusions.values(), np.zeros(len(line), bool)], range(len(exclusions) + 1), -1)
    kept = reason < 0
    index = np.flatnonzero(kept)

    findings.exclusions = {why: count for n, why in enumerate(exclusions) if (count := int(np.sum(reason == n)))}
    findings.counts = {
        "Patients": len(visits.ids),
        "Visits": len(line),
        "Windows": len(index),
        "Patients with a window": len(np.unique(line.patient[index])),
    }
    if study.time_axis == "none":
        findings.counts = {"Patients": len(visits.ids), "Patients used": len(index)}
    follow_up = outcome.follow_up[index] if outcome and outcome.follow_up is not None else None
    if follow_up is not None:
        findings.counts |= counts(follow_up, study.horizons)
        findings.notes += cautions(follow_up, study.horizons)
    elif outcome:
        findings.counts |= {"Events": int(outcome.event[kept].sum()), "Event rate": _share(outcome.event[kept])}
        for name, happened in outcome.rates.items():
            findings.counts[f"{name} in kept windows"] = _share(happened[kept])
            findings.counts[f"{name} in excluded windows"] = _share(happened[~kept])
    if gaps := [f"{name} {_share(np.isnan(own[name]))}" for name in own if np.isnan(visits.values.get(name, 0)).any()]:
        lacking = "Patients with no value" if study.time_axis == "none" else "Visits with no value of their own"
        findings.notes.append(f"{lacking}: {', '.join(gaps)}.")
    if labelled and not allow_empty and not len(index):
        reasons = "".join(f"\n  {count:,}: {why}" for why, count in findings.exclusions.items())
        among = "patient among its {:,}" if study.time_axis == "none" else "window among its {:,} visit(s)"
        raise FedwardError(f"{data} has no eligible {among.format(len(line))}.{reasons}")

    keys = _keys(study, visits)
    label = outcome.event[index] if outcome else np.full(len(index), UNLABELLED)
    nothing = np.full(len(line), np.nan)
    grouping = {
        key: inputs.filled(kind, visits.values.get(key, nothing), line) for key, kind in source.grouping.items()
    }
    groups = subgroups.places(study, values | grouping) if labelled else None
    samples = Samples(
        keys=keys[kept].reset_index(drop=True),
        rows=inputs.scaled(study, values),
        label=label.astype(np.int8),
        window=line.windows(index, study.window),
        follow_up=follow_up,
        subgroups=None if groups is None else groups[index],
    )
    unscored = keys[~kept].reset_index(drop=True).assign(reason=pd.array(list(exclusions), "str").take(reason[~kept]))
    included = ~np.any([np.zeros(len(line), bool), *outside.values()], axis=0)
    return Windows(samples, findings, settled, unscored, visits, measured, own, included, index)


def _outside_criteria(study: Cohort, values: Columns) -> Columns:
    outside = {}
    for name, criterion in study.include.items():
        if criterion.one_of:
            levels = list(study.features[name].levels)
            inside = np.isin(values[name], [levels.index(level) for level in criterion.one_of])
        else:
            inside = values[name] >= (-np.inf if criterion.min is None else criterion.min)
            inside &= values[name] <= (np.inf if criterion.max is None else criterion.max)
        outside[outside_criterion(name)] = ~inside
    return outside


def _keys(study: Cohort, visits: Visits) -> pd.DataFrame:
    if study.time_axis == "none":
        return pd.DataFrame({PATIENT: visits.ids.take(visits.line.patient)})
    which, days = pd.factorize(visits.line.day)
    written = (days.astype("datetime64[D]") if study.time_axis == "date" else days).astype(str)
    return pd.DataFrame({PATIENT: visits.ids.take(visits.line.patient), TIME: pd.array(written, "str").take(which)})


def _share(happened: np.ndarray) -> str:
    return f"{happened.mean():.1%}" if len(happened) else "none"
