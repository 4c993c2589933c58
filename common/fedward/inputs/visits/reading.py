"""From a site's tables to one checked row for each patient and day."""

import numpy as np
import pandas as pd

from fedward.data.findings import Findings, Problems
from fedward.data.table import Table
from fedward.data.timeline import Timeline, at
from fedward.inputs import columns, subgroups
from fedward.inputs.visits.files import VisitSource
from fedward.outcomes.rule import VISITS, Columns, Visits, read_days
from fedward.study.cohort import PATIENT, Feature

_STAND_INS = (99, 999, 9999)


def read_visits(source: VisitSource, findings: Findings) -> tuple[Visits, dict[str, Table]]:
    """Raises one error that lists every problem in every table."""
    rule, study, notes, problems = source.rule, source.rule.study, findings.notes, Problems()
    tables = source.tables(problems)
    _check_columns(source, tables, notes)
    visits = Visits(pd.Index([]), Timeline(np.empty(0), np.empty(0)), {})
    for name, table in tables.items():
        times = [time for time in source.times(name) if time in table] or source.times(name)
        table.require(times[:1])
        findings.add_columns(table.file, table.columns_read())
        if name == VISITS:
            patient, visits.ids = pd.factorize(table.ids(PATIENT), sort=True)
        else:
            patient = _among(visits.ids, table, notes)
        day = read_days(table, times[0], study, required=True) if times else np.zeros(len(table))
        read = [column for column in source.measured if column in table.headers]
        values = {column: _feature(table, column, study.features[column], notes) for column in read}
        if name == VISITS:
            values |= {key: _feature(table, key, own, notes) for key, own in source.grouping.items() if key in table}
            notes += subgroups.absent([key for key in source.grouping if key not in table])
            values |= rule.parse(tables, notes)
            visits.line, visits.values = _one_row_a_day(table, patient, day, values, notes)
        elif name in rule.events:
            visits.events[name] = _one_row_a_day(table, patient, day, {}, notes)[0]
        else:
            _attach(visits, *_one_row_a_day(table, patient, day, values, notes))
    problems.raise_any()
    visits.values |= rule.derive(visits)
    return visits, tables


def _check_columns(source: VisitSource, tables: dict[str, Table], notes: list[str]) -> None:
    study, table = source.rule.study, tables[VISITS]
    absent = [name for name in source.measured if not any(name in other.headers for other in tables.values())]
    named = {name for other in tables.values() for name in other.mapping.columns} - set(study.columns)
    table.require(name for name in absent if study.features[name].required or name in {*study.include, *named})
    if absent:
        notes.append(f"No column for {', '.join(absent)}: every visit gets the study's typical value. {table.advice()}")
    for name, other in tables.items():
        if name not in (VISITS, *source.rule.events) and not set(other.headers) & set(study.features):
            other.problems.add(f"{other.source} has no column of this study's features. {other.advice()}")
    known = {study.endpoint.time, study.endpoint.status}.union(*map(source.columns, tables))
    mappings = [other.mapping for other in tables.values()]
    stated = {name for mapping in mappings for name in (*mapping.columns, *mapping.codes, *mapping.units)}
    if unused := sorted(stated - known):
        notes.append(f"The mapping names {', '.join(unused)}, which this study does not read. Check the spelling.")


def _feature(table: Table, column: str, feature: Feature, notes: list[str]) -> np.ndarray:
    values = columns.read(table, column, feature, out_of_range="refuse")
    if (top := np.fmax.reduce(values, initial=0)) in _STAND_INS:
        notes.append(
            f"{table.cell(table.frame.index[np.argmax(values == top)], column)}: the highest value is {top:g}, and "
            f"it is read as measured. If it means no value, map it: `codes: {{{column}: {{{top:g}: null}}}}`."
        )
    return values


def _among(ids: pd.Index, table: Table, notes: list[str]) -> np.ndarray:
    """Each row's patient among those with visits, or -1."""
    given = table.ids(PATIENT)
    patient = ids.get_indexer(given)
    if (patient < 0).any():
        near = _loosely(given).isin(_loosely(ids.to_series())).to_numpy()
        table.flag((patient < 0) & near, PATIENT, "differs from an id in the visit table only in zeros, spaces or case")
        row = table.frame.index[np.argmin(patient)]
        notes.append(
            f"{table.source}: left out {np.sum(patient < 0):,} row(s) of patients with no visit, such as row {row}."
        )
    return patient


def _loosely(ids: pd.Series) -> pd.Series:
    return ids.str.lower().str.replace(r"\s|^0+|\.0$", "", regex=True)


def _one_row_a_day(
    table: Table, patient: np.ndarray, day: np.ndarray, values: Columns, notes: list[str]
) -> tuple[Timeline, Columns]:
    """Sort the rows. Those of one patient and day become one, unless they give different values for a column."""
    usable = np.flatnonzero((patient >= 0) & ~np.isnan(day))
    line = Timeline(patient[usable], day[usable].astype(np.int64))
    order = np.argsort(line.key, kind="stable")
    rows, line = usable[order], line.take(order)
    opens = np.diff(line.key, prepend=line.key[:1] - 1) != 0
    if opens.all():
        return line, {column: given[rows] for column, given in values.items()}

    numbers = table.frame.index[rows]
    days = Timeline(np.cumsum(opens), line.day)
    merged = {}
    for column, given in values.items():
        given = given[rows]
        latest = days.latest(~np.isnan(given))
        before = np.where(opens, -1, np.roll(latest, 1))
        clashes = np.flatnonzero(np.abs(given - at(given, before)) > 0)
        lines = (
            f"{table.cell(numbers[row], column)}: differs from row {numbers[before[row]]}, of the same patient and day."
            for row in clashes
        )
        table.problems.add_many(lines, len(clashes))
        merged[column] = at(given, latest)[np.roll(opens, -1)]
    notes.append(
        f"{table.source}: merged {np.sum(~opens):,} row(s) into another of the same patient and day, "
        f"such as row {numbers[np.argmin(opens)]}."
    )
    return line.take(opens), merged


def _attach(visits: Visits, line: Timeline, values: Columns) -> None:
    """Give each visit that has no value of its own the last one measured since the previous visit."""
    for column, given in values.items():
        known = ~np.isnan(given)
        begin, end = line.take(known).span(visits.line, last=0)
        fresh = end > np.where(visits.line.first, begin, np.roll(end, 1))
        own = visits.values.get(column, np.full(len(visits.line), np.nan))
        visits.values[column] = np.where(np.isnan(own), at(given[known], np.where(fresh, end - 1, -1)), own)
