"""A site's export as `describe` reads it: one row for every patient, the excluded too. See privacy/description.py.

A patient is described at their first eligible visit, or by their first sample.
"""

import numpy as np
import pandas as pd

from fedward.inputs import columns
from fedward.inputs.modalities import FOLLOW_UP, ModalityData, find_table, read_labels, read_modality
from fedward.inputs.visits.features import filled
from fedward.inputs.visits.windows import read_windows
from fedward.location import Data
from fedward.privacy.description import EVENT_RATE, NO_INPUT, NO_OUTCOME, NO_VALUE, ONE_VISIT, Description
from fedward.samples import Samples
from fedward.study.mapping import Mapping
from fedward.study.schema import HorizontalStudy, Study, VerticalStudy

PATIENT = "patient_id"


def read_patients(study: Study, query: Description, data: Data, mapping: Mapping) -> Samples:
    if isinstance(study, HorizontalStudy) and not study.modalities:
        return _of_visits(study, query, data, mapping)
    if isinstance(study, VerticalStudy) and query.block in study.modalities:
        modality = read_modality(study, query.block, data, mapping)
        values = _first_inputs(modality, None)
        unlabelled = pd.DataFrame({PATIENT: values.index, "label": 0})
        return _samples(query, pd.Series(NO_INPUT, modality.patients), unlabelled, values)
    labels = read_labels(study, data, mapping)
    reasons, labelled = pd.Series(NO_OUTCOME, labels.rows[PATIENT].unique()), labels.frame
    values = pd.DataFrame(index=labelled[PATIENT].unique())
    if isinstance(study, HorizontalStudy):
        reasons[values.index] = NO_INPUT
        for name in study.modalities:
            values[name] = False
            if find_table(data, name, mapping):
                inputs = _first_inputs(read_modality(study, name, data, mapping), labelled)
                values = values.join(inputs).assign(**{name: values.index.isin(inputs.index)})
        labelled = labelled[labelled[PATIENT].map(values[list(study.modalities)].any(axis=1)).astype(bool)]
    return _samples(query, reasons, labelled, values)


def _of_visits(study: HorizontalStudy, query: Description, data: Data, mapping: Mapping) -> Samples:
    """A patient with no eligible visit has the reason of the visit that passed most checks."""
    windows = read_windows(study, data, mapping, allow_empty=True)
    samples, unscored = windows.samples, windows.unscored[windows.unscored["reason"] != "not the first visit"]
    steps = {reason: query.reasons.index(_public_reason(reason, query)) for reason in unscored["reason"].unique()}
    furthest = unscored["reason"].map(steps).groupby(unscored[PATIENT]).max().map(query.reasons.__getitem__)
    labelled = samples.keys.assign(label=samples.label)
    if samples.follow_up is not None:
        labelled[FOLLOW_UP] = samples.follow_up
    first, line = ~labelled[PATIENT].duplicated().to_numpy(), windows.visits.line
    values = {name: filled(f, windows.observed[name], line)[windows.index[first]] for name, f in study.features.items()}
    return _samples(
        query, furthest.reindex(windows.visits.ids), labelled, pd.DataFrame(values, labelled[PATIENT][first])
    )


def _public_reason(reason: str, query: Description) -> str:
    """The reader's reasons depend on a site's columns. Those that are counted follow from the study."""
    if reason in query.reasons:
        return reason
    if reason.endswith(" at this visit"):
        return NO_VALUE
    return ONE_VISIT if reason == "the patient's first visit" else NO_OUTCOME


def _first_inputs(modality: ModalityData, labelled: pd.DataFrame | None) -> pd.DataFrame:
    """By patient, the values in their earliest usable row: if given, of those that serve a `labelled` sample."""
    reader = modality.reader
    values = pd.DataFrame(index=reader.keys.index)
    for name, feature in reader.spec.features().items():
        given = reader.measured.given[name]
        values[f"{reader.name}.{name}"] = np.where(columns.outside(feature, given), np.nan, given)
    usable = ~np.any([np.zeros(len(values), bool), *reader.unusable().values()], axis=0)
    if labelled is not None:
        usable &= values.index.isin(modality.pairs(labelled)[0]["row"])
    rows = pd.concat([reader.keys, values], axis=1)
    # A row's hash settles a tie: the order of the file should not, and its values would favour the low ones.
    rows = rows.assign(time=reader.times, tie=pd.util.hash_pandas_object(rows, index=False))[usable]
    return rows.sort_values(["date", "sample", "time", "tie"]).drop_duplicates(PATIENT).set_index(PATIENT)[[*values]]


def _samples(query: Description, reasons: pd.Series, labelled: pd.DataFrame, values: pd.DataFrame) -> Samples:
    """`reasons` has every patient, and counts for those who have no `labelled` sample. `values` are by patient."""
    ids, by_patient = reasons.index, labelled.groupby(PATIENT)["label"]
    first = labelled.drop_duplicates(PATIENT).set_index(PATIENT).reindex(ids)
    rows = [np.where(first["label"].notna(), -1, pd.Index(query.reasons).get_indexer(reasons))]
    for name, feature in query.variables.items():
        column = values.get(name, by_patient.mean() if name == EVENT_RATE else pd.Series())
        given = column.reindex(ids).to_numpy(float)
        rows.append(columns.scaled(feature, given, clamp=columns.MAX_CLAMP)[0] if feature.kind == "number" else given)
    label = (first["label"] if query.days else by_patient.max().reindex(ids)).fillna(0).to_numpy(np.int8)
    follow_up = first[FOLLOW_UP].fillna(0).to_numpy(np.float32) if query.days else None
    keys = pd.DataFrame({PATIENT: pd.array(ids, "str")})
    return Samples(keys, np.column_stack(rows).astype(np.float32), label, follow_up=follow_up)
