"""The one reader for every table. Cells stay text until a column is asked for as ids, numbers, dates or codes.

    table = read_table(path, mapping, required=["patient_id", "label"], optional=["date"])
    ids, label = table.ids("patient_id"), table.yes_no("label", required=True)
    table.problems.raise_any()

A parser records each bad cell in `problems`, and returns it as missing. An absent column is all missing.
"""

import csv
import datetime
import re
from collections import abc
from collections.abc import Iterable, Sequence
from contextlib import closing
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fedward.data import cells
from fedward.data.dates import date_order, needs_order, parse_dates
from fedward.data.findings import Problems
from fedward.data.headers import Header, find_header, fold, suggest
from fedward.data.numbers import decimal_mark, parse_numbers
from fedward.errors import FedwardError
from fedward.files import write_atomic
from fedward.study.mapping import DateOrder, Mapping

_DASHES = ("-", "--", "\u2013", "\u2014")
MISSING = ("", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "\\n", ".", "/", "?", *_DASHES)
_YES_NO = {"0": ("0.0", "0,0", "no", "n", "false", "f"), "1": ("1.0", "1,0", "yes", "y", "true", "t")}
_EARLIEST = np.datetime64("1880-01-01")
_BATCH_CELLS = 200_000


class Table:
    """`frame` is trimmed text, indexed by the row number that a spreadsheet shows for the file.

    Wanted columns carry the study's names, and `headers` gives the site's. Any other column keeps its header.
    """

    def __init__(self, path: Path, header: Header, mapping: Mapping, wanted: Sequence[str], problems: Problems) -> None:
        """Match the wanted columns to the header. `read_table` then reads the rows."""
        self.file, self.mapping, self.problems = path.name, mapping, problems
        self.separator = None if path.suffix.lower() in cells.WORKBOOKS else header.reading
        self.source = str(path) if self.separator else f"{path}, sheet '{header.reading}'"
        names = [name or f"column {at + 1}" for at, name in enumerate(header.names)]
        keys, found = [fold(name) for name in names], {}
        for column in dict.fromkeys(wanted):
            places = [at for at, key in enumerate(keys) if key == fold(mapping.columns.get(column, column))]
            if len(places) > 1:
                first, second = places[:2]
                problems.add(f"{self.source}: columns {first + 1} and {second + 1} are both named '{names[first]}'.")
            if places:
                found[column] = places[0]
        self.headers = {column: names[at] for column, at in found.items()}
        self.frame, self.places = pd.DataFrame(columns=list(found)), dict(found)
        for at, name in enumerate(names):
            if at not in found.values():
                self.places[f"{name} (column {at + 1})" if name in self.places or name in mapping.columns else name] = (
                    at
                )
        unused = [name for at, name in enumerate(names) if at not in found.values()]
        self.suggestions = suggest((column for column in wanted if column not in found), unused)

    def __len__(self) -> int:
        return len(self.frame)

    def __contains__(self, column: str) -> bool:
        return column in self.frame

    def columns_read(self) -> list[str]:
        """The site's header for each column that was asked for, and the study's name for it where that differs."""
        return [header if header == name else f"{header} ({name})" for name, header in self.headers.items()]

    def decided(self) -> dict[str, Any]:
        """What was worked out from the whole table. Kept in a mapping, no row changes how another is read."""
        return {"decimal": self._decimal, "date_order": self._date_order}

    def settled(self) -> Mapping:
        """The mapping for a copy of these cells: what they mean, without how the file was laid out."""
        return Mapping(**self.mapping.model_dump(include={"codes", "missing", "units", "thousands"}), **self.decided())

    def flag(self, bad: np.ndarray, column: str, cause: str) -> None:
        """Record a problem at each row where `bad` is true. `cause` follows the cell's text: "is not a number"."""
        shown = self.frame[column][np.asarray(bad)] if column in self else pd.Series()
        lines = (f"{self.cell(row, column)}: {_quoted(value)} {cause}." for row, value in shown.items())
        self.problems.add_many(lines, len(shown))

    def cell(self, row: object, column: str) -> str:
        return f"{self.source}, row {row}, column '{self.headers.get(column, column)}'"

    def require(self, columns: Iterable[str]) -> None:
        """Record a problem for each of these columns that the table lacks."""
        absent = [column for column in columns if column not in self]
        for column in absent:
            mapped = f" (the mapping's name for {column})" if column in self.mapping.columns else ""
            header = self.mapping.columns.get(column, column)
            self.problems.add(f"{self.source}: there is no column '{header}'{mapped}.")
        if "patient_id" in absent and "patient_id" not in self.mapping.columns:
            self.problems.add("If the table has no ids, add a column patient_id whose values stay with the patients.")
        if absent:
            others = [column for column in self.places if column not in self.headers]
            spare = ", ".join(map(_quoted, others[:40])) or "none"
            self.problems.add(f"Its other headers: {spare}. {self.advice()}")

    def advice(self) -> str:
        pairs = ", ".join(f"{name}: {header}" for name, header in self.suggestions.items())
        advice = "A file given as --mapping can name your columns."
        return f"{advice} Perhaps `columns: {{{pairs}}}`." if pairs else advice

    def ids(self, column: str) -> pd.Series:
        """Text as written: 007 is not 7. Ids that differ only in spaces or case are a problem."""
        ids = self.frame[column].str.normalize("NFC").reset_index(drop=True)
        codes, distinct = pd.factorize(ids)
        lower = distinct.str.lower()
        self.flag(lower.isin(MISSING)[codes], column, "is not an id")
        rounded = lower.str.fullmatch(r"\d([.,]\d+)?e\+\d+")
        self.flag(rounded[codes], column, "is an id that a spreadsheet has rounded. Export the column as text")
        alike = pd.factorize(lower.str.replace("[\\s\u00a0\u200b]", "", regex=True))[0]
        first_alike, rows = np.unique(alike, return_index=True)[1][alike], np.unique(codes, return_index=True)[1]
        twins = np.flatnonzero(first_alike != np.arange(len(distinct)))
        lines = (
            f"{self.cell(self.frame.index[rows[twin]], column)}: {_quoted(distinct[twin])} differs only in spaces or "
            f"case from {_quoted(distinct[first_alike[twin]])} in row {self.frame.index[rows[first_alike[twin]]]}."
            for twin in twins
        )
        self.problems.add_many(lines, len(twins))
        return ids

    def text(self, column: str, *, required: bool = False) -> pd.Series:
        """Text after the mapping's codes, with "" for a missing value."""
        codes, values = self._distinct(column, required)
        return values.take(codes).reset_index(drop=True)

    def numbers(
        self,
        column: str,
        *,
        required: bool = False,
        low: float = -np.inf,
        high: float = np.inf,
        units: abc.Mapping[str, float] | None = None,
    ) -> np.ndarray:
        """float64 in the study's unit, NaN where missing. `units` gives the factor for each unit a mapping may name."""
        codes, values = self._distinct(column, required)
        decimal = self._decimal
        numbers = parse_numbers(values, decimal, self.mapping.thousands)
        bad = np.isnan(numbers) & (values != "").to_numpy()
        marked = values.str.fullmatch(r"[+-]?\d[\d., ']*\d").to_numpy(bool)
        cause = (
            f"is not a number with '{decimal}' as its decimal mark" if decimal else "could be a fraction or thousands"
        )
        self.flag((bad & marked)[codes], column, f"{cause}. Set `decimal`, and `thousands` if used, in the mapping")
        cause = "is not a number. If it means no value, list it under `missing` in the mapping"
        self.flag((bad & ~marked)[codes], column, cause)

        unit, units = self.mapping.units.get(column, 1.0), units or {}
        if isinstance(unit, str) and unit not in units:
            known = f"{', '.join(units)} or " if units else ""
            self.problems.add(f"{self.source}: the mapping's unit for {column} is '{unit}'. Give {known}a factor.")
        numbers = numbers * (units.get(unit, np.nan) if isinstance(unit, str) else unit)
        outside = (numbers < low) | (numbers > high)
        fix = f"If it means no value, put `codes: {{{column}: {{THE_CODE: null}}}}` in the mapping"
        fix += f"; if the unit differs, `units: {{{column}: UNIT}}` with one of {', '.join(units)}" if units else ""
        self.flag(outside[codes], column, f"is outside {low:g} to {high:g}. {fix}")
        return np.where(outside, np.nan, numbers)[codes]

    def yes_no(self, column: str, *, required: bool = False) -> np.ndarray:
        """float64: 1, 0, or NaN where missing."""
        return self.categories(column, _YES_NO, required=required)

    def categories(self, column: str, levels: abc.Mapping[str, Iterable[str]], *, required: bool = False) -> np.ndarray:
        """Each row's position in `levels` (a level -> its other spellings), or NaN where missing."""
        codes, values = self._distinct(column, required)
        known = {_spelling(name): at for at, (level, names) in enumerate(levels.items()) for name in (*names, level)}
        found = np.array([known.get(_spelling(value), np.nan) for value in values], np.float64)
        unknown = np.isnan(found) & (values != "").to_numpy()
        first = ~pd.Series(codes).duplicated().to_numpy()
        fix = f"Say what it means in the mapping: `codes: {{{column}: {{THE_CODE: {list(levels)[-1]}}}}}`"
        self.flag(unknown[codes] & first, column, f"is none of {', '.join(levels)}. {fix}")
        return found[codes]

    def dates(self, column: str, *, required: bool = False) -> np.ndarray:
        """datetime64[D], NaT where missing. A date in the future is a problem."""
        codes, values = self._distinct(column, required)
        order = self._date_order
        dates = parse_dates(values, order)
        bad = np.isnat(dates) & (values != "").to_numpy()
        unordered = bad & needs_order(values) & (order in (None, "ymd"))
        cause = "could be read in more than one order. Set `date_order: dmy` or `date_order: mdy` in the mapping"
        self.flag(unordered[codes], column, cause)
        read_as = f" in the order {order}" if order in ("dmy", "mdy") else ", written like 2020-12-31"
        self.flag((bad & ~unordered)[codes], column, f"is not a date that exists{read_as}")
        if self.separator is None and _half_converted(values, dates):
            cause = "is text among real dates, so Excel may have swapped day and month in those. Export the dates again"
            self.flag(needs_order(values)[codes], column, cause)
        future, early = dates > np.datetime64(datetime.date.today()), dates < _EARLIEST
        self.flag(future[codes], column, "is in the future")
        self.flag(early[codes], column, f"is before {_EARLIEST}")
        return np.where(future | early, np.datetime64("NaT", "D"), dates)[codes]

    def _distinct(self, column: str, required: bool) -> tuple[np.ndarray, pd.Series]:
        """Each row's position among the column's distinct values, and those values after the mapping's codes."""
        if column not in self:
            return np.zeros(len(self), np.intp), pd.Series([""], dtype="str")
        codes, distinct = pd.factorize(self.frame[column])
        values = pd.Series(distinct, dtype="str")
        meanings = dict.fromkeys([*MISSING, *self.mapping.missing]) | self.mapping.codes.get(column, {})
        written = values.str.lower().str.removesuffix(".0").str.removesuffix(",0")
        meant = written.map({_code(code): meaning or "" for code, meaning in meanings.items()})
        values = values.mask(meant.notna(), meant.astype("str"))
        if required:
            self.flag((values == "").to_numpy()[codes], column, "leaves out a value that is needed")
        return codes, values

    @cached_property
    def _short_values(self) -> pd.Series:
        columns = [column for column in self.frame if not column.endswith("_id")]
        values = pd.concat([pd.Series([], dtype="str"), *(self._distinct(column, False)[1] for column in columns)])
        return values[values.str.len() <= 40]

    @cached_property
    def _decimal(self) -> str | None:
        implied = {".": ",", ",": "."}.get(self.mapping.thousands or "")
        return (
            self.mapping.decimal or implied or decimal_mark(self._short_values, None if self.separator == ";" else ".")
        )

    @cached_property
    def _date_order(self) -> DateOrder | None:
        return self.mapping.date_order or date_order(self._short_values)


def read_table(
    path: Path,
    mapping: Mapping,
    *,
    required: Sequence[str] = (),
    optional: Sequence[str] = (),
    problems: Problems | None = None,
    keep_others: bool = True,
) -> Table:
    """Read a CSV file or a workbook. Raises if it cannot be read as a table or lacks a required column."""
    header = find_header(path, mapping, required, optional)
    table = Table(path, header, mapping, [*required, *optional], problems or Problems())
    if not set(required) <= set(table.headers):
        table.require(required)
        table.problems.raise_any()
    table.frame = _body(table, header, table.places if keep_others else {c: table.places[c] for c in table.headers})
    return table


def _body(table: Table, header: Header, places: dict[str, int]) -> pd.DataFrame:
    """The rows under the header, less empty ones and repeats of the header."""
    width, number, source, workbook = len(header.names), header.end, table.source, table.separator is None
    numbers: list[int] = []
    ragged: dict[int, int] = {}
    columns: dict[str, list[pa.Array]] = {column: [] for column in places}
    try:
        with closing(header.rows()) as rows:
            body = islice(rows, header.end, None)
            while batch := list(islice(body, max(1, _BATCH_CELLS // width))):
                kept = []
                for number, row in enumerate(batch, number + 1):  # noqa: B020
                    if not "".join(row).strip() or row == header.names:
                        continue
                    if not workbook and len(row) != width and (len(row) < width or "".join(row[width:]).strip()):
                        ragged[number] = len(row)
                    else:
                        kept.append(row)
                        numbers.append(number)
                cells.refuse_past_limits(source, number, number * width)
                for column, at in places.items():
                    columns[column].append(pa.array([row[at] for row in kept], pa.large_string()))
    except csv.Error as error:
        raise FedwardError(str(error)) from None
    lines = (f"{source}, row {row}: {count} cell(s), where the header has {width}." for row, count in ragged.items())
    table.problems.add_many(lines, len(ragged))
    text = {
        column: pd.Series(pa.chunked_array(parts, pa.large_string()), dtype="str").str.strip().array
        for column, parts in columns.items()
    }
    return pd.DataFrame(text, index=np.array(numbers, np.int64))


def _half_converted(values: pd.Series, dates: np.ndarray) -> bool:
    """Excel under another country's settings makes dates of the values that fit its order, and leaves the rest."""
    text, day = needs_order(values), pd.DatetimeIndex(dates).day.to_numpy()
    return bool(text.any() and (day[text] > 12).all() and (day[~text] <= 12).any() and not (day[~text] > 12).any())


def _code(text: str) -> str:
    return text.strip().lower().removesuffix(".0").removesuffix(",0")


def _spelling(text: str) -> str:
    """A level's name without trademark signs or the spaces and hyphens within it."""
    return re.sub(r"[\u00ae\u2122]|(?<=[a-z])[\s_-]+(?=\w)", "", _code(text))


def _quoted(value: str) -> str:
    return repr(value if len(value) <= 60 else value[:57] + "...") if value else "an empty cell"


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    """Write a table for people. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    safe = frame.copy()
    for column in frame.select_dtypes(exclude=["number", "bool", "datetime"]):
        text = frame[column].astype("str")
        formula = text.str.match(r"\s*[=+\-@]|[\t\r]") & ~text.str.fullmatch(r"-\d+(\.\d+)?")
        safe[column] = text.mask(formula, "'" + text)
    write_atomic(path, safe.to_csv(index=False, lineterminator="\n"))
