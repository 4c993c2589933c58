"""A horizontal site's tables: the visits, and beside them patients, episodes and tables on their own dates."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedward.data import workbooks
from fedward.data.codes import MISSING
from fedward.data.findings import Problems
from fedward.data.origins import Origin
from fedward.data.source import Source
from fedward.data.spans import Span, dates_of, spans
from fedward.data.table import Table
from fedward.errors import FedwardError
from fedward.inputs import subgroups
from fedward.inputs.visits import episodes
from fedward.location import Data, Frames
from fedward.outcomes.rule import VISITS, Rule
from fedward.study.cohort import PATIENT, TIME, Cohort
from fedward.study.endpoint import rules
from fedward.study.mapping import Mapping

PATIENTS, TREATMENTS = "patients", "treatments"
START, STOP = "start_date", "stop_date"
# REDCap exports every form into one table. This column names a row's form if that repeats, and is otherwise blank.
INSTRUMENT = "redcap_repeat_instrument"


class VisitSource(Source):
    """`data` is the visit table, or holds tables that are named for what they hold."""

    main: str = VISITS
    now = TIME

    def __init__(self, study: Cohort, data: Data, mapping: Mapping, *, labelled: bool) -> None:
        super().__init__(data, mapping)
        rule: Rule = rules()[study.endpoint.rule](study, labelled=labelled)
        self.rule, self.dated, features = rule, study.time_axis != "none", study.features
        # The features that are read from a column as they stand.
        self.measured = [name for name in features if not features[name].derive and name not in rule.features]
        self.grouping = subgroups.own_columns(study) if labelled else {}
        if not self.dated and (
            PATIENTS in mapping.tables and not mapping.entry(PATIENTS).file
            if self._is_file()
            else not self.find(VISITS) and self.find(PATIENTS)
        ):
            self.main = PATIENTS
        if not self.find(self.main):
            advice = " Give the table's own path as --data." if isinstance(data, Path) and data.is_dir() else ""
            raise FedwardError(f"{self.lacks(VISITS if self.dated else PATIENTS)}{advice}")
        usual = [*rule.tables, PATIENTS, *([TREATMENTS] if self.dated else [])]
        names = list(dict.fromkeys([self.main, *usual, *mapping.tables]))
        # The tables that the site has, the main one first.
        self.names = [name for name in names if self.find(name)]
        if lost := [name for name in mapping.tables if name not in self.names]:
            advice = "Give its `file`, its `sheet` or `rows` in the visit table's file, or its `query`."
            raise FedwardError(f"The mapping's table '{lost[0]}' was not found. {advice}")
        if unknown := [name for name in data.tables if name not in names] if isinstance(data, Frames) else []:
            raise FedwardError(
                f"The study reads no table '{unknown[0]}'. To add it, name it under `tables` in the mapping."
            )
        # The features that dates can give.
        self.timed: dict[str, Span] = {}
        for name in self.names:
            found = spans(self.measured, self.settings(name), TIME)
            self.timed |= {column: span for column, span in found.items() if span.stated or column not in self.timed}
        outcome = rules()[study.endpoint.rule](study, labelled=True).columns()
        known = {name: [*self.columns(name), *self.spare(name)] for name in names}
        for name in (self.main, PATIENTS):
            known[name] += [*outcome, *subgroups.own_columns(study)]
        self.expect({name: [*columns, *dates_of(self.spans(name, columns))] for name, columns in known.items()})

    def _is_file(self) -> bool:
        return isinstance(self.data, Path) and not self.data.is_dir() and not self.database

    def find(self, name: str) -> Origin | None:
        """A table can also be another sheet, or other rows, of the visit table's file."""
        if name == self.main and isinstance(self.data, Path) and self._is_file() and not self.settings(name).query:
            return self.data  # whatever `file` an earlier export had
        if (found := super().find(name)) or name == self.main:
            return found
        entry, visits = self.mapping.entry(name), self.find(self.main)
        in_workbook = entry.sheet and isinstance(visits, Path) and visits.suffix.lower() in workbooks.SUFFIXES
        return visits if in_workbook or entry.rows else None

    def settings(self, name: str) -> Mapping:
        """The study's own headers are the defaults. The top level's `sheet` is the visit table's alone."""
        settings, entry = super().settings(name), self.mapping.entry(name)
        own = {} if name == self.main or (entry.rows and not entry.file and not entry.sheet) else {"sheet": entry.sheet}
        return settings.model_copy(update={"columns": self.rule.study.columns | settings.columns, **own})

    def spans(self, name: str, columns: Sequence[str]) -> dict[str, Span]:
        """With visits, the two dates may be in different tables, so a span is worked out when all have been read."""
        return {} if self.dated else super().spans(name, columns)

    def times(self, name: str) -> Sequence[str]:
        """Names for a table's date column, the preferred one first."""
        if not self.dated or name == PATIENTS:
            return []
        if name == TREATMENTS:
            return [START]
        return [TIME] if name == VISITS else [self.rule.tables.get(name, f"{name}_date"), "date"]

    def columns(self, name: str) -> list[str]:
        own = [*self.rule.columns(), *self.grouping] if name in (VISITS, PATIENTS) else []
        stop = [STOP] if name == TREATMENTS else []
        return [PATIENT, *self.times(name), *stop, *own, *([] if name in self.rule.events else self.measured)]

    def spare(self, name: str) -> list[str]:
        """The columns that are of use only in some exports."""
        if not self.dated or name in self.rule.events:
            return []
        dates = [date for date in dates_of(self.timed) if date != TIME]
        if name == VISITS:
            return [*dates, INSTRUMENT, *self.rule.tables.values(), START, STOP]
        return dates if name == PATIENTS else [START, STOP]

    def tables(self, problems: Problems) -> dict[str, Table]:
        """By name, with the main table first and called `visits`. Each has only the columns that will be read."""
        tables = {}
        for name in self.names:
            required = [PATIENT, *(self.times(name) if name == VISITS else [])]
            table = self.table(name, required, self.columns(name), problems, self.spare(name))
            tables[VISITS if name == self.main else name] = table
        if INSTRUMENT in tables[VISITS]:
            tables |= self._instruments(tables)
        given = {column for table in tables.values() for column in table.headers}
        for column, span in list(self.timed.items()):
            if not self.dated or not (span.stated or (column not in given and {span.start, span.end} <= given)):
                del self.timed[column]
        for name, table in tables.items():
            kept = [column for column in self.columns(name) if column not in self.timed] + dates_of(self.timed)
            if name != VISITS and not any(time in table for time in self.times(name)):
                kept += [START, STOP]
            tables[name] = table.part([*kept, INSTRUMENT])
        return tables

    def _instruments(self, tables: dict[str, Table]) -> dict[str, Table]:
        """REDCap's forms with dates of their own become tables of their own."""
        whole, found = tables[VISITS], {}
        visit, taken = ~whole.frame[TIME].isin(MISSING).to_numpy(), np.zeros(len(whole), bool)
        features = {name: self.rule.study.features[name] for name in self.measured if name in whole}
        treated = STOP in whole and (whole.mapping.otherwise or episodes.with_none(features))
        for name, time in (self.rule.tables | ({TREATMENTS: START} if treated else {})).items():
            if name not in tables and time in whole:
                rows = ~whole.frame[time].isin(MISSING).to_numpy() & (~visit | (name in self.rule.events))
                found[name], taken = whole.part(self.columns(name), rows), taken | rows
        # The forms that the mapping makes tables of are no visits either.
        for name in (name for name in self.names[1:] if name in tables and tables[name].source == whole.source):
            taken |= whole.frame.index.isin(tables[name].frame.index) & bool(self.mapping.entry(name).rows)
        return {VISITS: whole.part(whole.headers, visit | ~taken), **found}

    def with_features(self, tables: dict[str, Table], notes: list[str]) -> dict[str, Table]:
        """Check that the features are there. A table with none is an error, unless it merely lies in the folder."""
        study, table = self.rule.study, tables[VISITS]
        given = {*self.timed, *(column for other in tables.values() for column in other.headers)}
        absent = [name for name in self.measured if name not in given]
        table.require(name for name in absent if study.features[name].required or name in study.include)
        table.require(date for date in dates_of(self.timed) if date not in given)
        if absent:
            notes.append(
                f"No column for {', '.join(absent)}: every visit gets the study's typical value. {table.advice()}"
            )
        notes += subgroups.absent([name for name in self.grouping if name not in given])
        useful, kept = {*study.features, *self.grouping, *self.rule.columns(), *dates_of(self.timed)}, {}
        for name, other in tables.items():
            lacking = f"{other.source} has no column of this study's features"
            if name in (VISITS, *self.rule.events) or useful & set(other.headers):
                kept[name] = other
            elif name == PATIENTS and not self.rule.labelled:  # it may hold the outcome alone
                continue
            elif name in self.mapping.tables or (name in self.names and name in self.rule.tables):
                other.problems.add(f"{lacking}. {other.advice()}")
            elif name in self.names:
                notes.append(f"{lacking}, so it is not read. {other.advice()}")
        return kept

    def settled(self, tables: dict[str, Table]) -> Mapping:
        """The mapping, with what was decided about each whole table written in."""
        mapping = self.mapping.model_copy(update=tables[VISITS].decided())
        for name in self.names[1:]:
            if name in tables:
                mapping = mapping.with_entry(name, tables[name].decided())
        own = self.main in mapping.tables
        return mapping.with_entry(self.main, tables[VISITS].decided()) if own else mapping


def suggest_mapping(study: Cohort, data: Data, mapping: Mapping) -> Mapping:
    """`mapping`, plus the likeliest header for each column that was not found. A person should read it before use."""
    source = VisitSource(study, data, mapping, labelled=True)
    tables = {name: source.header(name, [], source.columns(name), spare=source.spare(name)) for name in source.names}
    given = {column for table in tables.values() for column in table.headers}
    given |= {column for column, span in source.timed.items() if {span.start, span.end} <= given}
    for name, table in tables.items():
        times = source.times(name)
        spare = {*(times if any(time in table for time in times) else times[1:]), *(given & set(study.features))}
        found = {column: header for column, header in table.suggestions.items() if column not in spare}
        if name == source.main and len(tables) == 1:
            mapping = mapping.model_copy(update={"columns": mapping.columns | found})
        elif found:
            mapping = mapping.with_entry(name, {"columns": mapping.entry(name).columns | found})
    return mapping
