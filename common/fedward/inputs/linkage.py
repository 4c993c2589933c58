"""Linkage in one place: what `check` says of a site's match keys, and tables of several hospitals in one folder."""

import csv
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from fedward.crypto.alignment import in_turn
from fedward.data.codes import is_in
from fedward.data.findings import Findings, some
from fedward.data.table import read_table
from fedward.errors import FedwardError
from fedward.inputs.identities import ID, Identities, all_values, key_name, match_keys, of_table
from fedward.inputs.modalities import find_table, read_modality
from fedward.inputs.modality_source import PATIENTS, QUEUE
from fedward.location import Data
from fedward.samples import Samples
from fedward.study.mapping import Mapping
from fedward.study.modalities import Modalities
from fedward.study.schema import LABELS, VerticalStudy

# A key that this part of a site's patients share will also be shared by chance with another site's.
_WEAK = 0.02


def inspect(study: VerticalStudy, identities: Identities, held: dict[str, list[str]], *, site: bool) -> Findings:
    """`held` has the patients of each table. A `site` has one set of ids, and links its own tables by them."""
    findings = Findings()
    if site:
        _refuse_other_ids(identities, list(held))
    for part in held:
        if part != LABELS and LABELS in held and (site or not any(map(identities.carried_by, (part, PATIENTS)))):
            continue
        rows, patients = identities.of(part), set(held[part])
        keys = match_keys(study.alignment, rows)
        linkable = patients & set().union(*keys)
        findings.counts[f"{part}: patients with a usable key"] = len(linkable)
        findings.notes += _unlinkable(patients - linkable, part)
        for key, usable in zip(study.alignment.match_on, keys, strict=True):
            values = all_values(rows, key)
            shared = len(patients & set(values.loc[values["value"].duplicated(keep=False), ID]))
            findings.counts[f"{part}: with their own {key_name(key)}"] = len(patients & set(usable))
            if shared > max(_WEAK * len(patients), 10):
                findings.notes.append(
                    f"{shared / len(patients):.0%} of {part}'s patients share {key_name(key)} with another. Unless "
                    "they are registered twice, that key will link strangers: ask the coordinator to add a column."
                )
        if part != LABELS and LABELS in held and (linked := other_ids(identities, LABELS, part)) is not None:
            findings.counts[f"{part}: patients linked to the labels"] = len(linked)
    findings.notes += identities.notes
    for file, columns in identities.columns_read.items():
        findings.add_columns(file, columns)
    return findings


def other_ids(identities: Identities, part: str, other: str) -> dict[str, str] | None:
    """The id in `other` of each patient of `part` who is linked, or None if the two tables use the same ids.

    They do unless each has its own source of match columns, and most of those whom the keys link have two ids.
    """
    if sum(map(identities.carried_by, (part, other, PATIENTS))) < 2:
        return None
    rows = identities.of(part), identities.of(other)
    ids = [each[ID].unique().tolist() for each in rows]
    mine, theirs = (
        [list(map(key.get, own)) for key in match_keys(identities.alignment, each)]
        for own, each in zip(ids, rows, strict=True)
    )
    linked = {ids[0][link.mine]: ids[1][link.theirs] for link in in_turn(mine, theirs)}
    return None if 2 * sum(one == two for one, two in linked.items()) > len(linked) else linked


def ids_in(study: Modalities, name: str, data: Data, mapping: Mapping) -> dict[str, str] | None:
    """For data in one place: a modality's id for each patient of the labels, or None if it has the labels' ids."""
    if not isinstance(study, VerticalStudy) or not study.alignment.match_on:
        return None
    identities = Identities(study, data, mapping)
    if not find_table(data, LABELS, mapping):
        first = next(other for other in study.modalities if find_table(data, other, mapping))
        if first != name and other_ids(identities, first, name) is not None:
            raise FedwardError(
                f"{first} and {name} have different ids. List the patients to score, with their match columns, in a "
                f"table named {LABELS}. It needs no label."
            )
        return None
    return other_ids(identities, LABELS, name)


def translated(keys: pd.DataFrame, linked: dict[str, str] | None) -> pd.DataFrame:
    """Under the other ids. Someone who is not linked gets "", which is nobody's id."""
    return keys if linked is None else keys.assign(**{ID: keys[ID].map(linked).fillna("").astype("str")})


def samples(
    study: Modalities, name: str, wanted: pd.DataFrame, data: Data, mapping: Mapping, assets: Path, cache: Path | None
) -> tuple[Samples, Findings]:
    """A modality's samples, under the ids of the labels."""
    linked = ids_in(study, name, data, mapping)
    found, findings = read_modality(study, name, data, mapping).samples(translated(wanted, linked), assets, cache)
    if linked is None:
        return found, findings
    patients = set(wanted[ID])
    findings.notes.append(
        f"{name} has its own ids. The match keys link {len(patients & set(linked)):,} of {len(patients):,} patient(s)."
    )
    return replace(found, keys=translated(found.keys, {theirs: mine for mine, theirs in linked.items()})), findings


def with_queued_keys(
    study: VerticalStudy, queue: pd.DataFrame, path: Path, data: Data, mapping: Mapping
) -> tuple[pd.DataFrame, list[str]]:
    """The queue with a column for each key, and notes. Its file says who a patient is, or else the export."""
    alignment = study.alignment
    known = Identities(study, data, mapping).of(LABELS)
    settings = mapping.for_table(QUEUE if QUEUE in mapping.tables else LABELS)
    table = read_table(path, settings, required=[ID], optional=alignment.columns(), keep_others=False)
    if len((given := of_table(alignment, table)).columns) > 1:
        given = given[(given.drop(columns=ID) != "").any(axis=1)]
        rest = known[[ID, *known.columns.difference(given.columns)]]
        known = pd.concat([known[~is_in(known[ID], given[ID])], given.merge(rest, on=ID, how="left").fillna("")])
    keys = zip(alignment.match_on, match_keys(alignment, known), strict=True)
    columns = pd.DataFrame({_column(key): queue[ID].map(values).astype("str") for key, values in keys})
    return queue.join(columns), [
        *table.notes,
        *_unlinkable(set(queue.loc[columns.isna().all(axis=1), ID]), "the queue"),
    ]


def queued_keys(study: VerticalStudy, queue: pd.DataFrame) -> list[dict[str, str]]:
    columns = queue.set_index(ID).reindex(columns=list(map(_column, study.alignment.match_on)))
    return [values.dropna().to_dict() for _, values in columns.items()]


def write_shards(
    study: VerticalStudy,
    data: Data,
    mapping: Mapping,
    holdings: dict[str, dict[str, set[str]]],
    folders: dict[str, Path],
) -> None:
    """Give each simulated site a table of its own patients' match columns."""
    identities = Identities(study, data, mapping)
    for site, parts in holdings.items():
        _refuse_other_ids(identities, list(parts))
        tables = [identities.of(part) for part in ([LABELS] if LABELS in parts else parts)]
        own = pd.concat(tables).drop_duplicates()
        own = own[own[ID].isin(set().union(*parts.values()))]
        own.to_csv(folders[site] / f"{PATIENTS}.csv", index=False, quoting=csv.QUOTE_ALL)


def _refuse_other_ids(identities: Identities, parts: Sequence[str]) -> None:
    first, *others = sorted(parts, key=lambda part: part != LABELS)
    for other in others:
        if other_ids(identities, first, other):
            raise FedwardError(
                f"One site holds {first} and {other}, but the same people have other ids in the two tables. Export "
                "both under one set of ids, or give each table to a site of its own."
            )


def _unlinkable(patients: set[str], part: str) -> list[str]:
    if not patients:
        return []
    return [
        f"{len(patients):,} patient(s) of {part} cannot be linked ({some(sorted(patients))}): each of their keys has a "
        "blank, has two values, or is also another patient's."
    ]


def _column(key: Sequence[str]) -> str:
    return f"key: {key_name(key)}"
