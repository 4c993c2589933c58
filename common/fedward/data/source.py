"""Where a site's tables are. A reader asks for a table by name, and does not see what holds it or its shape."""

import difflib
import hashlib
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from fedward.data import shapes, workbooks
from fedward.data.findings import Problems, some
from fedward.data.headers import fold
from fedward.data.origins import SUFFIXES, Origin, open_sheet
from fedward.data.sheet import Sheet
from fedward.data.spans import Span, dates_of, spans
from fedward.data.sql import SQLITE, Query
from fedward.data.table import Table, read_table
from fedward.data.typed import Frame
from fedward.errors import FedwardError
from fedward.files import file_digest
from fedward.location import Data, Database, Frames
from fedward.study.cohort import PATIENT
from fedward.study.mapping import SHAPE_KEYS, Mapping


class Source:
    """A folder of files that are named for their tables, a database with a query for each, or DataFrames."""

    # The table that the top level's `sheet` and shape describe.
    main: str | None = None
    # The column with a row's own date, up to which an age is counted.
    now = "date"

    def __init__(self, data: Data, mapping: Mapping, sample_key: str | None = None) -> None:
        self.data, self.mapping, self.sample_key = data, mapping, sample_key
        self.known: dict[str, list[str]] = {}
        self._found: dict[str, Collection[str]] = {}

    @property
    def folder(self) -> Path | None:
        """Where the paths in a mapping or a table start."""
        if not isinstance(self.data, Path):
            return None
        return self.data if self.data.is_dir() else self.data.parent

    @property
    def database(self) -> Database | Path | None:
        if isinstance(self.data, Path):
            return self.data if self.data.suffix.lower() in SQLITE else None
        return self.data if isinstance(self.data, Database) else None

    def find(self, name: str) -> Origin | None:
        if isinstance(self.data, Frames):
            return Frame(name, self.data.tables[name]) if name in self.data.tables else None
        file, query = self.mapping.entry(name).file, self.settings(name).query
        if file and not self.folder:
            raise FedwardError(f"The mapping gives {name} a `file`, but {self.data} is a database. Give a `query`.")
        path = self.folder / file if self.folder and file else None
        if query:
            if not (database := path or self.database):
                raise FedwardError(f"The mapping gives {name} a `query`, but {self.data} is no database.")
            return Query(name, database, query)
        if path or self.database:
            return path
        if not isinstance(self.data, Path) or not self.data.is_dir():
            if self.main:
                return None
            raise FedwardError(f"{self.data} is not a folder. A study of modalities reads a folder of tables.")
        names = {f"{name.lower()}{suffix}" for suffix in SUFFIXES}
        found = sorted(path for path in self.data.iterdir() if path.name.lower() in names)
        if len(found) > 1:
            both = f"{found[0].name} and {found[1].name}"
            raise FedwardError(f"{self.data} holds both {both}. Keep one, or set `tables.{name}.file`.")
        return found[0] if found else None

    def subfolder(self, name: str) -> Path | None:
        return self.folder / name if self.folder and (self.folder / name).is_dir() else None

    def lacks(self, name: str) -> FedwardError:
        if self.database:
            return FedwardError(f"To read {name} from {self.data}, give `tables.{name}.query` in the mapping.")
        if isinstance(self.data, Frames):
            return FedwardError(f"The data has no table '{name}', only {some(self.data.tables)}.")
        return FedwardError(f"{self.data} has no {name}.csv, {name}.xlsx or other table of that name.")

    def settings(self, name: str) -> Mapping:
        return self.mapping.for_table(name, main=name == self.main)

    def spans(self, name: str, columns: Sequence[str]) -> dict[str, Span]:
        """The columns that `table` works out from two dates in the same row."""
        return spans(columns, self.settings(name), self.now)

    def open(
        self, name: str, settings: Mapping, required: Sequence[str], optional: Sequence[str], problems: Problems
    ) -> Sheet:
        if not (origin := self.find(name)):
            raise self.lacks(name)
        return open_sheet(origin, settings, required, optional, problems)

    def header(
        self,
        name: str,
        required: Sequence[str],
        optional: Sequence[str],
        problems: Problems | None = None,
        spare: Sequence[str] = (),
    ) -> Table:
        """The table in its plain shape, before its rows are loaded."""
        settings, wanted = self.settings(name), [*required, *optional]
        sheet = self.open(name, settings, required, optional, problems or Problems())
        if settings.rows:
            sheet = shapes.filtered(sheet, settings.rows)
        if settings.long:
            sheet = shapes.widened(sheet, settings.long)
        if self.sample_key:
            sheet = shapes.stacked(
                sheet,
                settings,
                self.sample_key,
                [c for c in dict.fromkeys([*wanted, *self.known.get(name, ())]) if c not in (PATIENT, self.sample_key)],
            )
        return Table(sheet, settings, wanted, spare)

    def table(
        self,
        name: str,
        required: Sequence[str],
        optional: Sequence[str],
        problems: Problems | None = None,
        spare: Sequence[str] = (),
    ) -> Table:
        """`spare` columns are read if they are there, and no header is suggested for them."""
        wanted = [*required, *optional]
        possible = self.spans(name, wanted)
        table = self.header(name, required, optional, problems, [*spare, *dates_of(possible)])
        derived = {
            column: span
            for column, span in possible.items()
            if span.stated or (column not in table and span.start in table and span.end in table)
        }
        self._found[name] = {*table.headers, *derived}
        if self.known:
            self._check_keys(name, table, wanted, [*spare, *dates_of(possible)])
        table.load([*(column for column in required if column not in derived), *dates_of(derived)])
        for column, span in derived.items():
            start, end = (table.days(date, long_ago=date != self.now and not span.in_days) for date in span[:2])
            table.put(column, f"{table.headers[span.start]} to {table.headers[span.end]}", span.between(start, end))
        return table.part([*wanted, *spare]) if possible else table

    def expect(self, known: dict[str, list[str]]) -> None:
        """Take the columns that each of the study's tables can have. A mapping's key that matches none is an error."""
        self.known = known
        problems, everywhere = Problems(), [column for columns in self.known.values() for column in columns]
        top = [key for key in ("file", *(() if self.main else SHAPE_KEYS)) if getattr(self.mapping, key)]
        for key in top:
            problems.add(f"The mapping's `{key}` describes one table. Put it under `tables.NAME`.")
        for name, entry in {"": self.mapping, **self.mapping.tables}.items():
            if name and name not in self.known:
                problems.add(f"The mapping's table '{name}' is not one of this study's. {_nearest(name, self.known)}")
                continue
            own, prefix = (self.known[name], f"tables.{name}.") if name else (everywhere, "")
            named = entry.by_column() | {f"samples.{key}": v for key, v in entry.samples.items() if isinstance(v, dict)}
            for key, columns in named.items():
                for column in (column for column in columns if column not in own):
                    what = f"The mapping's `{prefix}{key}` names '{column}', which this study does not read"
                    problems.add(f"{what}{' there' if column in everywhere else ''}. {_nearest(column, own)}")
            headers = {fold(self.settings(name or str(self.main)).columns.get(column, column)) for column in own}
            for column in entry.long.names.values() if entry.long else ():
                if fold(column) not in headers:
                    what = f"The mapping's `{prefix}long.names` names '{column}', which this study does not read."
                    problems.add(f"{what} {_nearest(column, own)}")
            if entry.samples and not self.sample_key:
                problems.add(f"The mapping has `{prefix}samples`, but the study has no sample_key.")
        problems.raise_any()

    def _check_keys(self, name: str, table: Table, wanted: Sequence[str], spare: Sequence[str]) -> None:
        """What the mapping says of a column must reach one: in its entry's table or, from the top level, in any."""
        entry, origin = self.mapping.entry(name), self.find(name)
        sheet = entry.sheet or (name == self.main and self.mapping.sheet)
        if sheet and isinstance(origin, Path) and origin.suffix.lower() not in workbooks.SUFFIXES:
            table.problems.add(f"{table.source} is no workbook, but the mapping gives it a `sheet`.")
        absent = []
        for column in (column for column in dict.fromkeys([*wanted, *spare]) if column not in self._found[name]):
            own, inherited = (
                [key for key, given in each.by_column().items() if column in given and not key.endswith("_between")]
                for each in (entry, self.mapping)
            )
            if not own and "columns" in inherited and column in wanted and fold(column) in map(fold, table.unused):
                table.problems.add(
                    f"{table.source} has a column {column}, but the mapping says '{self.mapping.columns[column]}'. "
                    "If that holds for another table alone, put it under `tables.NAME.columns`."
                )
            elif own or (inherited and not any(self._has(other, column) for other in self.known if other != name)):
                absent.append(column)
                if "columns" not in (keys := own or inherited):
                    table.problems.add(f"{table.source}: the mapping gives `{keys[0]}` for {column}.")
        table.require(absent)

    def _has(self, name: str, column: str) -> bool:
        if column not in self.known[name]:
            return False
        if name not in self._found:
            try:
                self._found[name] = self.header(name, [PATIENT], self.known[name]).headers if self.find(name) else ()
            except FedwardError:  # the table's own reading says why
                return True
        return column in self._found[name]


def _nearest(name: str, known: Collection[str]) -> str:
    by_fold = {fold(each): each for each in known}
    close = difflib.get_close_matches(fold(name), by_fold, n=1)
    return f"Did you mean '{by_fold[close[0]]}'?" if close else f"It reads {some(by_fold.values(), 30)}."


def digests(data: Data, mapping: Mapping) -> list[str]:
    """What tells one state of the data from another."""
    if isinstance(data, Path):
        return [file_digest(path) for path in (sorted(data.iterdir()) if data.is_dir() else [data]) if path.is_file()]
    origins: list[Frame | Query]
    if isinstance(data, Frames):
        origins = [Frame(*each) for each in sorted(data.tables.items())]
    else:
        origins = [
            Query(name, data, each.query) for name, each in {"": mapping, **mapping.tables}.items() if each.query
        ]
    found = []
    for origin in origins:
        frame = read_table(origin, Mapping()).frame
        rows = np.sort(pd.util.hash_pandas_object(frame, index=False).to_numpy())  # a query's rows come in any order
        found.append(hashlib.sha256(repr([origin.name, *frame]).encode() + rows.tobytes()).hexdigest())
    return found
