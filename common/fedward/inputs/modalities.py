"""A vertical data folder: its labels, and each modality's table as samples."""

import csv
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from fedward.data.codes import is_in
from fedward.data.findings import Findings
from fedward.data.origins import Origin
from fedward.data.source import Source
from fedward.data.table import Table, read_table
from fedward.data.timeline import MAX_DAY
from fedward.errors import FedwardError
from fedward.inputs import subgroups
from fedward.inputs.modality_source import QUEUE, ModalitySource, check_keys
from fedward.inputs.reader import Reader
from fedward.location import Data
from fedward.outcomes.event_time import read_status
from fedward.outcomes.rule import TIME_UNITS
from fedward.plugins import found_in
from fedward.samples import UNLABELLED, Samples
from fedward.study.endpoint import EVENT
from fedward.study.mapping import Mapping
from fedward.study.modalities import KINDS, MAX_SAMPLE_BYTES, QUALITY_INDICATORS, Modalities
from fedward.study.schema import LABELS

KEYS = ["patient_id", "sample"]
FOLLOW_UP = ["days", "status"]
# Inputs listed for each reason. All are counted.
MAX_LISTED = 1000
# More rows than this with one reason are summed up in one note.
SHOWN_IN_FULL = 3


@dataclass(frozen=True)
class Labels:
    """`frame` has patient_id, sample, label and date: a row a sample, sorted. `mapping` is as in ModalityData."""

    frame: pd.DataFrame
    findings: Findings
    mapping: Mapping
    # The keys of every row, with a label or not.
    rows: pd.DataFrame


class ModalityData:
    """One modality's table. `mapping` is the given one, with this table's date order and decimal mark written in."""

    def __init__(self, reader: Reader, mapping: Mapping, by_sample: bool) -> None:
        self.reader, self.mapping = reader, mapping
        self._joined_on = KEYS if by_sample else ["patient_id"]
        self._repeated = reader.table.frame.duplicated().to_numpy()
        self.keys = reader.keys[KEYS].drop_duplicates().sort_values(KEYS, ignore_index=True)
        self.patients: list[str] = self.keys["patient_id"].unique().tolist()

    def inspect(self, *, quick: bool = False) -> Findings:
        """Counts, and a note for each input that cannot be used. Unless `quick`, every photograph is decoded."""
        findings = Findings({"rows": len(self.reader.keys), "patients": len(self.patients)})
        if self._joined_on == KEYS:
            findings.counts["samples"] = len(self.keys)
        findings.add_columns(self.reader.table.file, self.reader.table.columns_read())
        problems = {} if quick and self.reader.slow_to_check else self.reader.problems()
        self._report(findings, problems, {"the row is repeated": self._repeated.sum()})
        return findings

    def pairs(self, wanted: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, int]]:
        """Each `row` of the table with the `position` in `wanted` that it serves, and how many rows serve none."""
        inputs = self.reader.keys[~self._repeated].reset_index(names="row")
        pairs = wanted[[*self._joined_on, "date"]].reset_index(drop=True).reset_index(names="position")
        pairs = pairs.merge(inputs, on=self._joined_on, suffixes=("_label", ""))
        label_date = pd.to_datetime(pairs["date_label"])
        late = pairs["date"] > label_date
        undated = pairs["date"].isna() & label_date.notna() & ("date" in self.reader.table)
        unmatched = is_in(inputs["patient_id"], wanted["patient_id"]) & ~inputs["row"].isin(pairs["row"])
        dropped = {
            "the patient is wanted, but not under this sample key": unmatched.sum(),
            "the input is dated after its label": pairs["row"][late].nunique(),
            "the input has no date, so it may be later than its label": pairs["row"][undated].nunique(),
        }
        return pairs[~late & ~undated], dropped

    def samples(self, wanted: pd.DataFrame, assets: Path, cache: Path | None) -> tuple[Samples, Findings]:
        """Features of those rows of `wanted` (patient_id, sample, date, label) that have usable input, in order."""
        wanted = wanted.reset_index(drop=True)
        kept, dropped = self.pairs(wanted)
        groups = kept.groupby("position").indices
        rows = kept["row"].to_numpy()
        features, problems = self.reader.features([rows[group] for group in groups.values()], assets, cache)
        found = {position: pair for position, pair in zip(groups, features, strict=True) if pair is not None}
        chosen = wanted.iloc[list(found)]
        samples = Samples(
            keys=chosen[KEYS].reset_index(drop=True),
            rows=np.array([row for row, _ in found.values()], np.float32).reshape(-1, *self.reader.spec.shape()),
            label=chosen["label"].to_numpy(np.int8),
            quality=np.array([q for _, q in found.values()], np.float32).reshape(-1, QUALITY_INDICATORS).clip(0, 1),
        )
        if set(FOLLOW_UP) <= set(wanted):
            samples = replace(samples, follow_up=chosen[FOLLOW_UP].to_numpy(np.float32))
        findings = Findings({"samples wanted": len(wanted), "samples with input": len(samples)})
        self._report(findings, {row: problems[row] for row in problems.keys() & rows.tolist()}, dropped)
        return samples, findings

    def _report(self, findings: Findings, problems: dict[int, str], dropped: dict[str, int]) -> None:
        reasons = Counter(problems.values())
        findings.exclusions |= {reason: int(n) for reason, n in dropped.items() if n} | reasons
        table, patients = self.reader.table, self.reader.keys["patient_id"]
        numbers, listed = table.frame.index, Counter[str]()
        findings.notes += table.notes
        for row, reason in sorted(problems.items()):
            listed[reason] += 1
            if listed[reason] > MAX_LISTED:
                continue
            where = f"{table.source}, row {numbers[row]}, patient {patients.iat[row]}"
            findings.details.append(line := f"{where}: {self.reader.explain(row, reason)}.")
            if reasons[reason] <= SHOWN_IN_FULL:
                findings.notes.append(line)
            elif listed[reason] == 1:
                findings.notes.append(
                    f"{line} The same in {reasons[reason] - 1:,} more rows; `fedward check --all` lists them."
                )


def find_table(folder: Data, name: str, mapping: Mapping) -> Origin | None:
    """What holds `labels` or a modality's table, if the data has it."""
    source = Source(folder, mapping)
    return source.find(name) or source.subfolder(name)


def read_labels(study: Modalities, folder: Data, mapping: Mapping, *, labelled: bool = True) -> Labels:
    """Unless `labelled`, no label is read; a folder with no labels table then gives the samples of its modalities."""
    if not labelled and not find_table(folder, LABELS, mapping):
        return _all_samples(study, folder, mapping)
    return _labels(study, _labels_table(study, folder, mapping, labelled), mapping, labelled)


def read_queue(study: Modalities, path: Path, mapping: Mapping) -> pd.DataFrame:
    """Samples to screen, as `Labels.frame`. The file is read as the labels table is, unless `tables` has a `queue`."""
    settings = mapping.for_table(QUEUE if QUEUE in mapping.tables else LABELS)
    table = read_table(path, settings, required=_label_columns(study, False), optional=["date"], keep_others=False)
    return _labels(study, table, mapping, False).frame


def read_modality(study: Modalities, name: str, folder: Data, mapping: Mapping) -> ModalityData:
    spec, source = study.modalities[name], ModalitySource(study, folder, mapping)
    table = source.table(name, ["patient_id", *spec.columns()], [*_sample_column(study), "date"])
    reader = found_in(KINDS, "READER")[spec.kind](name, spec, table, _keys(study, table), source.folder or Path())
    reader.sample_key = study.sample_key
    source.compare(name, table, reader.keys)
    table.problems.raise_any()
    return ModalityData(reader, mapping.with_entry(name, table.decided()), study.sample_key in table.headers)


def write_shards(
    study: Modalities,
    folder: Data,
    mapping: Mapping,
    holdings: dict[str, dict[str, set[str]]],
    folders: dict[str, Path],
) -> dict[str, Mapping]:
    """Give each site's folder its own parts (`labels` or a modality) of its own patients, and return its mapping."""
    mappings: dict[str, dict[str, Mapping]] = {site: {} for site in holdings}
    for site in holdings:
        folders[site].mkdir(parents=True, exist_ok=True)
    for part in sorted({part for parts in holdings.values() for part in parts}):
        reader = None if part == LABELS else read_modality(study, part, folder, mapping).reader
        table = reader.table if reader else _labels_table(study, folder, mapping, True)
        if not reader:
            _labels(study, table, mapping, True)  # which settles what a dash means
        patients = table.ids("patient_id")
        for site in (site for site, parts in holdings.items() if part in parts):
            rows = np.random.default_rng().permutation(np.flatnonzero(patients.isin(holdings[site][part])))
            shard = reader.shard(rows, folders[site]) if reader else table.frame.iloc[rows]
            # Cells are copied as they are: write_csv would put an apostrophe before a note that starts with a dash.
            shard.to_csv(folders[site] / f"{part}.csv", index=False, quoting=csv.QUOTE_ALL)
            mappings[site][part] = table.settled()
    return {site: Mapping(tables=tables) for site, tables in mappings.items()}


def _sample_column(study: Modalities) -> list[str]:
    return [study.sample_key] if study.sample_key else []


def _keys(study: Modalities, table: Table) -> pd.DataFrame:
    sample = pd.Series("", range(len(table)), "str")
    if study.sample_key and study.sample_key in table:
        sample = table.text(study.sample_key, required=True)
        too_long = np.array([len(key.encode()) > MAX_SAMPLE_BYTES for key in sample], bool)
        table.flag(too_long, study.sample_key, f"is longer than the limit of {MAX_SAMPLE_BYTES} bytes")
    dates = table.dates("date").astype("datetime64[s]")
    keys = pd.DataFrame({"patient_id": table.ids("patient_id"), "sample": sample, "date": dates})
    check_keys(table, keys, study.sample_key)
    return keys


def _label_columns(study: Modalities, labelled: bool) -> list[str]:
    keys = ["patient_id", *_sample_column(study)]
    return [*keys, *study.endpoint.columns()] if labelled else keys


def _labels_table(study: Modalities, folder: Data, mapping: Mapping, labelled: bool) -> Table:
    source = ModalitySource(study, folder, mapping)
    return source.table(LABELS, _label_columns(study, labelled), ["date", *study.subgroups])


def _outcome(study: Modalities, table: Table) -> dict[str, np.ndarray]:
    """The label, which is NaN where the outcome is blank, and any follow-up."""
    if not study.horizons:
        return {"label": table.yes_no(str(study.endpoint.label))}
    days = np.rint(table.numbers(str(study.endpoint.time), low=0, high=MAX_DAY, units=TIME_UNITS))
    status = read_status(table, study.endpoint)
    label = np.where(np.isnan(days + status), np.nan, (status == EVENT) & (days <= study.horizons[-1]))
    return {"label": label, "days": days, "status": status}


def _labels(study: Modalities, table: Table, mapping: Mapping, labelled: bool) -> Labels:
    rows = _keys(study, table)
    groups = subgroups.in_labels(study, table) if labelled else {}
    frame = rows.assign(**_outcome(study, table), **groups) if labelled else rows.assign(label=UNLABELLED)
    blank, repeated = frame["label"].isna(), frame.duplicated()
    frame = frame[~blank & ~repeated]
    clashing = np.isin(np.arange(len(table)), frame.index[frame.duplicated(KEYS, keep=False)])
    advice = "Keep one row for each " + (study.sample_key or "patient, or give the study a sample_key")
    table.flag(clashing, "patient_id", f"has another row with a different label, date or subgroup. {advice}")
    table.problems.raise_any()
    frame = frame.astype({"label": np.int8}).sort_values(KEYS, ignore_index=True)
    frame = frame[[*KEYS, "label", "date", *(column for column in FOLLOW_UP if column in frame), *groups]]
    findings = Findings({"patients": frame["patient_id"].nunique(), "samples": len(frame)})
    if labelled:
        findings.counts["positive samples"] = int(frame["label"].sum())
        findings.notes += subgroups.absent([name for name in study.subgroups if name not in table])
    dropped = {"the label is blank": blank.sum(), "the row is repeated": (repeated & ~blank).sum()}
    findings.exclusions = {reason: int(count) for reason, count in dropped.items() if count}
    findings.add_columns(table.file, table.columns_read())
    findings.notes += table.notes
    return Labels(frame, findings, mapping.with_entry(LABELS, table.decided()), rows)


def _all_samples(study: Modalities, folder: Data, mapping: Mapping) -> Labels:
    names = [name for name in study.modalities if find_table(folder, name, mapping)]
    if not names:
        raise FedwardError(f"{folder} has no table for any of {', '.join(study.modalities)}.")
    keys = pd.concat([read_modality(study, name, folder, mapping).keys for name in names]).drop_duplicates()
    keys = keys[(keys["sample"] != "") | ~keys["patient_id"].duplicated(keep=False)]
    frame = keys.sort_values(KEYS, ignore_index=True).assign(label=np.int8(UNLABELLED), date=np.datetime64("NaT", "s"))
    return Labels(frame, Findings({"patients": frame["patient_id"].nunique(), "samples": len(frame)}), mapping, frame)
