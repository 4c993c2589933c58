"""Read a site's data as a run would, and say what is in it."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from fedward.data.findings import Findings, Problems
from fedward.errors import FedwardError
from fedward.inputs import departures, leakage, linkage, patients, variables
from fedward.inputs.departures import Departure
from fedward.inputs.identities import Identities
from fedward.inputs.joined import absent
from fedward.inputs.modalities import find_table, read_labels, read_modality
from fedward.inputs.variables import Variable
from fedward.inputs.visits.windows import read_windows
from fedward.location import Data
from fedward.outcomes import follow_up
from fedward.samples import Samples
from fedward.study.mapping import Mapping
from fedward.study.schema import LABELS, Study, VerticalStudy


@dataclass(frozen=True)
class Checked:
    """`mapping` has every decision about a whole column written in, so that later rows cannot change one."""

    findings: dict[str, Findings]
    mapping: Mapping
    labels: pd.DataFrame | None
    # A horizontal study's windows.
    windows: Samples | None
    # By patient id, for every patient of the export: `rows`, and the digests `dates` and `values` (see patients.py).
    patients: pd.DataFrame
    departures: list[Departure]
    variables: list[Variable]

    @property
    def columns(self) -> dict[str, list[str]]:
        """For each file, every column that is read."""
        merged = Findings()
        for found in self.findings.values():
            for file, columns in found.columns.items():
                merged.add_columns(file, columns)
        return merged.columns

    def __str__(self) -> str:
        lines = [describe(self.findings)]
        if self.variables:
            lines += ["Beside the study", *departures.table(self.variables)]
        if self.departures:
            lines += ["Departures", *(f"  {found.name}: {found.text}" for found in self.departures)]
        return "\n".join(lines)


def check_data(
    study: Study,
    data: Data,
    mapping: Mapping,
    *,
    parts: Sequence[str] = (),
    allow_empty: bool = False,
    quick: bool = False,
) -> Checked:
    """`parts` are the tables that a vertical site must have. By default, those that it has are checked.

    A `quick` check decodes no photograph and does not look for leakage.
    """
    if isinstance(study, VerticalStudy):
        return _check_modalities(study, data, mapping, parts, quick)
    if study.modalities:
        held = [name for name in study.modalities if find_table(data, name, mapping)]
        if not held:
            raise FedwardError(f"{data} has none of {', '.join(f'{name}.csv' for name in study.modalities)}.")
        checked = _check_modalities(study, data, mapping, [LABELS, *held], quick)
        checked.findings.update({name: absent(data, name) for name in study.modalities if name not in held})
        return checked
    windows = read_windows(study, data, mapping, allow_empty=allow_empty)
    if not quick:
        windows.findings.notes += leakage.in_windows(study, windows)
    samples, known = windows.samples, patients.of_visits(windows.visits, windows.measured)
    labels, compared = samples.keys.assign(label=samples.label), variables.of_windows(study, windows)
    if samples.follow_up is not None:
        labels[["days", "status"]] = samples.follow_up.astype(int)
    findings = {"visits": windows.findings}
    return Checked(findings, windows.mapping, labels, samples, known, departures.find(compared), compared)


def _check_modalities(study: Study, data: Data, mapping: Mapping, parts: Sequence[str], quick: bool) -> Checked:
    known, is_site = [LABELS, *study.modalities], bool(parts)
    if not (parts := parts or [part for part in known if find_table(data, part, mapping)]):
        raise FedwardError(f"{data} has none of {', '.join(f'{part}.csv' for part in known)}.")
    findings, labels, problems = {}, None, Problems()
    keys, modalities, compared = [], {}, []
    alignment = study.alignment if isinstance(study, VerticalStudy) else None
    for part in parts:
        try:
            if part == LABELS:
                read = read_labels(study, data, mapping)
                findings[part], mapping, labels = read.findings, read.mapping, read.frame
                keys.append(read.rows)
                patient, timed = pd.factorize(labels["patient_id"])[0], follow_up.of_labels(labels)
                compared.append(variables.event_rate(study, patient, labels["label"].to_numpy(), timed))
                if timed is not None:
                    findings[part].counts |= follow_up.counts(timed, study.horizons)
                    findings[part].notes += follow_up.cautions(timed, study.horizons)
                if alignment and len(labels) > alignment.max_samples:
                    problems.add(f"{data}: {len(labels):,} labels are more than the study's alignment.max_samples.")
            else:
                modalities[part] = modality = read_modality(study, part, data, mapping)
                findings[part], mapping = modality.inspect(quick=quick), modality.mapping
                keys.append(modality.reader.keys)
                compared += variables.of_reader(modality.reader)
            if alignment and int(findings[part].counts["patients"]) > alignment.max_patients:
                problems.add(f"{data}: {part} has more patients than the study's alignment.max_patients.")
        except FedwardError as error:
            problems.add(str(error))
    problems.raise_any()
    if labels is not None and not quick:
        for part, modality in modalities.items():
            findings[part].notes += leakage.in_modality(modality, labels)
    if isinstance(study, VerticalStudy) and study.alignment.match_on:
        ids = {} if labels is None else {LABELS: labels["patient_id"].unique().tolist()}
        ids |= {name: modality.patients for name, modality in modalities.items()}
        identities = Identities(study, data, mapping)
        findings["linkage"] = linkage.inspect(study, identities, ids, site=is_site)
        mapping = identities.mapping
    held = patients.of_tables(keys, [modality.reader for modality in modalities.values()])
    return Checked(findings, mapping, labels, None, held, departures.find(compared), compared)


def describe(findings: dict[str, Findings]) -> str:
    lines = []
    for name, found in findings.items():
        lines.append(name.capitalize())
        width = max(map(len, found.counts), default=0)
        lines += [f"  {label:<{width}}  {value:>7}" for label, value in found.counts.items()]
        lines += [f"  Columns read from {file}: {', '.join(columns)}" for file, columns in found.columns.items()]
        if found.exclusions:
            lines += ["  Left out:", *(f"  {count:>7}  {reason}" for reason, count in found.exclusions.items())]
        lines += [f"  {note}" for note in found.notes]
    return "\n".join(lines)
