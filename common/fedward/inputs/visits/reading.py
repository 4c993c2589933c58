"""From a site's tables to one checked row for each patient and day."""

import numpy as np
import pandas as pd

from fedward.data.findings import Findings, Problems
from fedward.data.spans import dates_of
from fedward.data.table import Table
from fedward.data.timeline import Timeline, at
from fedward.inputs import columns
from fedward.inputs.visits import episodes
from fedward.inputs.visits.files import INSTRUMENT, PATIENTS, START, STOP, TREATMENTS, VisitSource
from fedward.outcomes.rule import VISITS, Columns, Visits, read_days
from fedward.study.cohort import PATIENT, TIME, Feature

_STAND_INS = (99, 999, 9999)


def read_visits(source: VisitSource, findings: Findings) -> tuple[Visits, dict[str, Table]]:
    """Raises one error that lists every problem in every table."""
    problems = Problems()
    tables = source.with_features(source.tables(problems), findings.notes)
    reading = _Reading(source, tables, findings.notes)
    for name, table in tables.items():
        findings.add_columns(table.file, table.columns_read())
        if name == VISITS:
            reading.read_main(table)
        elif name == PATIENTS or not source.dated:
            reading.read_patients(name, table)
        elif name == TREATMENTS or START in table:
            reading.read_episodes(table)
        else:
            reading.read_dated(name, table)
    reading.spread_over_visits()
    reading.work_out_spans()
    problems.raise_any()
    findings.notes += dict.fromkeys(note for table in tables.values() for note in table.notes)
    reading.visits.values |= source.rule.derive(reading.visits)
    return reading.visits, tables


class _Reading:
    """The visits, as one table after another adds to them."""

    def __init__(self, source: VisitSource, tables: dict[str, Table], notes: list[str]) -> None:
        self.source, self.tables, self.notes, self.study = source, tables, notes, source.rule.study
        self.visits = Visits(pd.Index([]), Timeline(np.empty(0), np.empty(0)), {})
        # What is known of a patient with no date: a value for each of `visits.ids`.
        self.constant: Columns = {}
        outcome = self.study.endpoint.columns()
        beside = (
            PATIENTS in tables and outcome and all(c in tables[PATIENTS] and c not in tables[VISITS] for c in outcome)
        )
        # The table with the rule's own columns.
        self.labelling = PATIENTS if beside else VISITS

    def read_main(self, table: Table) -> None:
        ids, values = table.ids(PATIENT), self._values(VISITS, table)
        day = read_days(table, TIME, self.study) if self.source.dated else np.zeros(len(table))
        dated = ~np.isnan(day)
        codes, distinct = pd.factorize(ids, sort=True)
        seen = np.bincount(codes[dated], minlength=len(distinct)) > 0
        patient, self.visits.ids = np.where(seen, seen.cumsum() - 1, -1)[codes], distinct[seen]
        self.visits.line, self.visits.values = self._one_row_a_day(table, patient, day, values)
        if not dated.all():
            self._read_undated(table, patient, ~dated, values)

    def _read_undated(self, table: Table, patient: np.ndarray, undated: np.ndarray, values: Columns) -> None:
        """A row with no date is about the patient, as REDCap's first is, unless it has a value that is a visit's."""
        undated = undated & ~self._named_missing(table, TIME)
        of_a_visit, repeating = np.zeros(len(table), bool), (table.text(INSTRUMENT) != "").to_numpy()
        for column, given in values.items():
            known, at_visits = undated & ~np.isnan(given), self.visits.values[column]
            if column in self.study.endpoint.columns():
                known &= self.study.endpoint.label == column
            if self._is_constant(column) and not np.isnan(at_visits).all():
                by_patient = pd.Series(at_visits).groupby(self.visits.line.patient)
                known &= (given != at(by_patient.min().to_numpy(), patient)) | (
                    given != at(by_patient.max().to_numpy(), patient)
                )
                known &= patient >= 0
            elif self._is_constant(column):
                known &= repeating
            of_a_visit |= known
        self._refuse_undated(table, TIME, of_a_visit)
        if (rows := undated & ~of_a_visit).any():
            table.note(f"{rows.sum():,} row(s) with no date are no visits, such as row {table.frame.index[rows][0]}.")
            constant = {column: given for column, given in values.items() if self._is_constant(column)}
            self._add_constant(table, np.where(rows, patient, -1), constant)

    def read_patients(self, name: str, table: Table) -> None:
        patient, values = self._among(table), self._values(name, table)
        if len(table) and len(self.visits.ids) and (patient < 0).all():
            table.problems.add(f"{table.source} has none of the ids in {self.tables[VISITS].source}.")
        dated = {c for other in self.tables.values() if other is not table and self.source.dated for c in other.headers}
        for column in (column for column in table.headers if column in self.study.features):
            # Such a value is often the latest one, which earlier visits must not see.
            if column in dated or not self._is_constant(column):
                why = "a table with dates has it" if column in dated else "it changes, and this table has no dates"
                table.note(f"{column} is not read, since {why}.")
                values.pop(column, None)
        if self.source.dated and (read := [column for column in values if column in self.study.features]):
            table.note(f"every visit gets its patient's {', '.join(read)}. That is right only for what never changes.")
        self._add_constant(table, patient, values)

    def read_dated(self, name: str, table: Table) -> None:
        time = next((time for time in self.source.times(name) if time in table), self.source.times(name)[0])
        table.require([time])
        patient, day, values = self._among(table), read_days(table, time, self.study), self._values(name, table)
        self._refuse_undated(table, time, np.isnan(day) & ~self._named_missing(table, time))
        line, values = self._one_row_a_day(table, patient, day, values)
        if name in self.source.rule.events:
            self.visits.events[name] = line
        for column, given in values.items():
            known = ~np.isnan(given)
            begin, end = line.take(known).span(self.visits.line, last=0)
            fresh = end > np.where(self.visits.line.first, begin, np.roll(end, 1))
            self._fill(column, at(given[known], np.where(fresh, end - 1, -1)))

    def read_episodes(self, table: Table) -> None:
        table.require([START, STOP])
        features = {name: self.study.features[name] for name in self.source.measured if name in table}
        otherwise = episodes.outside_episodes(table, features)
        values = {name: _feature(table, name, features[name]) for name in otherwise}
        patient, start = self._among(table), read_days(table, START, self.study)
        stop = table.days(STOP, future=True) if self.study.time_axis == "date" else read_days(table, STOP, self.study)
        self._refuse_undated(table, START, np.isnan(start) & ~self._named_missing(table, START))
        table.flag(stop < start, STOP, "is before the episode's start")
        for column, given in values.items():
            unknown = table.missing[column] & ~table.named_missing[column]
            table.flag(unknown & ~np.isnan(start), column, "does not say what the episode is")
            if named := table.named_missing[column].sum():
                table.note(f"left out {named:,} episode(s) whose {column} the mapping names as missing.")
            rows = episodes.at_visits(
                table, np.where(np.isnan(given), -1, patient), start, stop, column, given, self.visits.line
            )
            self._fill(column, np.where(rows < 0, otherwise[column], at(given, rows)))
        if never := len(self.visits.ids) - len(np.unique(patient[patient >= 0])):
            table.note(f"{never:,} patient(s) have no episode, and are read as never having had one.")

    def spread_over_visits(self) -> None:
        """A patient's value holds until a visit has its own."""
        line = self.visits.line
        for column, given in self.constant.items():
            own = self.visits.values.get(column, np.full(len(line), np.nan))
            self._fill(column, np.where(line.latest(~np.isnan(own)) < 0, given[line.patient], np.nan))

    def work_out_spans(self) -> None:
        line, values, days = self.visits.line, self.visits.values, {TIME: self.visits.line.day.astype(float)}
        for date in set(dates_of(self.source.timed)) - {TIME}:
            given = values.pop(date, np.full(len(line), np.nan))
            days[date] = at(given, line.latest(~np.isnan(given)))
        for column, span in self.source.timed.items():
            start, end, feature = days[span.start], days[span.end], self.study.features[column]
            if self.study.time_axis == "date":
                found = span.between(start, end)
            else:
                found = (end - start) / (1 if span.in_days else 365.25)
            found *= feature.units.get("days" if span.in_days else "years", 1)
            # What lies after a visit was not known at it.
            if (later := np.fmax(start, end) > line.day).any():
                self.notes.append(f"{later.sum():,} visit(s) are before a date that gives {column}, so they have none.")
            values[column] = np.where(later, np.nan, found)
            outside = np.flatnonzero(columns.outside(feature, values[column]) | (values[column] < 0))
            whose, first = np.unique(line.patient[outside], return_index=True)
            lines = (
                f"Patient {self.visits.ids[patient]}: {span.start} to {span.end} gives {column} {found[row]:.1f}, "
                "which is outside the study's range."
                for patient, row in zip(whose, outside[first], strict=True)
            )
            self.tables[VISITS].problems.add_many(lines, len(whose))

    def _is_constant(self, column: str) -> bool:
        """Whether a value with no date can stand for every visit."""
        if not self.source.dated or column in (*dates_of(self.source.timed), *self.source.grouping):
            return True
        if column in self.source.measured:
            return self.study.features[column].fill != "years"
        return column in self.study.endpoint.columns()

    def _values(self, name: str, table: Table) -> Columns:
        """Each feature, date of a span and column of the rule that the table has."""
        values = {c: _feature(table, c, self.study.features[c]) for c in self.source.measured if c in table.headers}
        values |= {c: _feature(table, c, kind) for c, kind in self.source.grouping.items() if c in table.headers}
        for date in (date for date in dates_of(self.source.timed) if date in table and date != TIME):
            on_calendar = self.study.time_axis == "date"
            values[date] = table.days(date, long_ago=True) if on_calendar else read_days(table, date, self.study)
        if name == self.labelling:
            values |= self.source.rule.parse(self.tables | {VISITS: table}, self.notes)
        return values

    def _add_constant(self, table: Table, patient: np.ndarray, values: Columns) -> None:
        line, values = self._one_row_a_day(table, patient, np.zeros(len(table)), values, dated=False)
        for column, given in values.items():
            known = self.constant.setdefault(column, np.full(len(self.visits.ids), np.nan))
            known[line.patient] = np.where(np.isnan(known[line.patient]), given, known[line.patient])

    def _fill(self, column: str, given: np.ndarray) -> None:
        """For the visits that have no value of their own."""
        own = self.visits.values.get(column, given)
        self.visits.values[column] = np.where(np.isnan(own), given, own)

    def _named_missing(self, table: Table, time: str) -> np.ndarray:
        if (named := table.named_missing[time]).any():
            first = table.frame.index[named][0]
            table.note(f"left out {named.sum():,} row(s) whose date the mapping names as missing, such as row {first}.")
        return named

    def _refuse_undated(self, table: Table, time: str, rows: np.ndarray) -> None:
        """A cell that is not even a placeholder has its own problem already."""
        fix = f"To leave such rows out, put `codes: {{{time}: {{'THE_CELL': null}}}}` in the mapping"
        table.flag(rows & table.missing[time], time, f"is no date, and the row needs one. {fix}")

    def _among(self, table: Table) -> np.ndarray:
        """Each row's patient among those with visits, or -1."""
        given = table.ids(PATIENT)
        patient = self.visits.ids.get_indexer(given)
        if (patient < 0).any():
            table.compare(PATIENT, given, self.visits.ids.to_series(), "an id in the visit table")
            row = table.frame.index[np.argmin(patient)]
            table.note(f"left out {np.sum(patient < 0):,} row(s) of patients with no visit, such as row {row}.")
        return patient

    def _one_row_a_day(
        self, table: Table, patient: np.ndarray, day: np.ndarray, values: Columns, *, dated: bool = True
    ) -> tuple[Timeline, Columns]:
        return _merged(table, patient, day, values, "patient and day" if dated and self.source.dated else "patient")


def _feature(table: Table, column: str, feature: Feature) -> np.ndarray:
    values = columns.read(table, column, feature, out_of_range="refuse")
    if (top := np.fmax.reduce(values, initial=0)) in _STAND_INS:
        table.notes.append(
            f"{table.cell(table.frame.index[np.argmax(values == top)], column)}: the highest value is {top:g}, and "
            f"it is read as measured. If it means no value, map it: `codes: {{{column}: {{{top:g}: null}}}}`."
        )
    return values


def _merged(table: Table, patient: np.ndarray, day: np.ndarray, values: Columns, same: str) -> tuple[Timeline, Columns]:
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
            f"{table.cell(numbers[row], column)}: differs from row {numbers[before[row]]}, of the same {same}."
            for row in clashes
        )
        table.problems.add_many(lines, len(clashes))
        merged[column] = at(given, latest)[np.roll(opens, -1)]
    if not table.mapping.long:
        first = numbers[np.argmin(opens)]
        table.note(f"merged {np.sum(~opens):,} row(s) into another of the same {same}, such as row {first}.")
    return line.take(opens), merged
