"""The one reader for every table. Cells stay text until a column is asked for as ids, numbers, dates or codes.

    table = read_table(path, mapping, required=["patient_id", "label"], optional=["date"])
    ids, label = table.ids("patient_id"), table.yes_no("label", required=True)
    table.problems.raise_any()

A parser records each bad cell in `problems`, and returns it as missing. An absent column is all missing.
"""

import copy
from collections import abc
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from fedward.data import dates as calendar
from fedward.data.codes import DASHES, MISSING, MISSING_LABEL, among, look_up, near_misses, spelling
from fedward.data.findings import Problems, quoted, some
from fedward.data.headers import fold, match, suggest
from fedward.data.numbers import decimal_mark, parse_numbers
from fedward.data.origins import Origin, open_sheet
from fedward.data.sheet import Sheet
from fedward.data.workbooks import UNCALCULATED
from fedward.files import write_atomic
from fedward.study.cohort import PATIENT
from fedward.study.mapping import DateOrder, Mapping

_YES_NO = {"0": ("no", "n", "false", "f"), "1": ("yes", "y", "true", "t")}
_MISSING_IN_ANY_CASE = [mark.lower() for mark in MISSING]
_EARLIEST = np.datetime64("1880-01-01")
_TOTALS = (
    r"(?i)(.* )?(sub-?|grand )?totals?\b\W*(n\W*\d+\W*|\d+ \w+\W*|patients)?|(gesamt\w*|summe|totaal|totale)\W*"
    r"|(sum|mean|average|median|overall|all patients)\W*(n\W*\d+\W*|sd\W*)?|n ?= ?\d+"
)


class _Distinct(NamedTuple):
    """A column's distinct cells. `rows` has each row's place among them."""

    rows: np.ndarray
    written: pd.Series
    # After the mapping's codes, with "" for a missing value.
    values: pd.Series
    # Which of them the mapping says anything about.
    named: np.ndarray


class Table:
    """`frame` is trimmed text, indexed by the row number that a spreadsheet shows for the file.

    Wanted columns carry the study's names, and `headers` gives the site's. Any other column keeps its header.
    """

    def __init__(self, sheet: Sheet, mapping: Mapping, wanted: Sequence[str], spare: Collection[str] = ()) -> None:
        """Match the wanted columns to the header; `load` then reads the rows. The `spare` get no suggestion."""
        self.file, self.source, self.problems, self.notes = sheet.file, sheet.source, sheet.problems, sheet.notes
        self._sheet: Sheet = sheet
        names = [name or f"column {at + 1}" for at, name in enumerate(sheet.names)]
        header_of = {column: mapping.columns.get(column, column) for column in (*wanted, *spare)}
        matched, found = match(header_of.values(), names), {}
        for column, header in header_of.items():
            if len(places := matched[header]) > 1:
                first, second = places[:2]
                self.problems.add(
                    f"{self.source}: columns {first + 1} and {second + 1} are both named '{names[first]}'."
                )
            if places:
                found[column] = places[0]
        self.headers = {column: sheet.shown.get(at, names[at]) for column, at in found.items()}
        self.frame, self.places = pd.DataFrame(columns=list(found)), dict(found)
        self.unused = [name for at, name in enumerate(names) if at not in found.values()]
        for at, name in enumerate(names):
            if at not in found.values():
                taken = name in self.places or name in mapping.columns
                self.places[f"{name} (column {at + 1})" if taken else name] = at
        self.suggestions = suggest((column for column in dict.fromkeys(wanted) if column not in found), self.unused)
        labels = {column: sheet.labels[at] for column, at in found.items() if sheet.labels.get(at)}
        self.mapping = mapping.model_copy(update={"labels": labels | mapping.labels})
        # For each column that was parsed: the rows that have no value, and those where the mapping says so.
        self.missing: dict[str, np.ndarray] = {}
        self.named_missing: dict[str, np.ndarray] = {}
        self._dashes: set[str] = set()

    def load(self, required: Sequence[str] = (), *, keep_others: bool = False) -> Self:
        """Raises if the table lacks a required column."""
        if not set(required) <= set(self.headers):
            self.require(required)
            self.problems.raise_any()
        places = self.places if keep_others else {column: self.places[column] for column in self.headers}
        read = self._sheet.read(list(dict.fromkeys(places.values())))
        self.frame = pd.DataFrame({column: read[at] for column, at in places.items()}, index=read.index)
        if PATIENT in self.headers:
            if labels := self.mapping.labels.get(PATIENT):  # Stata's `encode` numbers the ids afresh in each export
                self.frame[PATIENT] = self.frame[PATIENT].map(labels).fillna(self.frame[PATIENT]).astype("str")
                self.mapping.labels.pop(PATIENT)
            self._drop_totals()
        return self

    def __len__(self) -> int:
        return len(self.frame)

    def __contains__(self, column: str) -> bool:
        return column in self.frame

    def part(self, columns: Iterable[str], rows: np.ndarray | slice = slice(None)) -> Self:
        """Some columns and rows, which are read as they are in the whole."""
        part, kept = copy.copy(self), set(columns)
        part.headers = {column: header for column, header in self.headers.items() if column in kept}
        part.frame, part.missing, part.named_missing = self.frame.loc[rows, list(part.headers)], {}, {}
        if len(self):
            part._decimal, part._date_order = self._decimal, self._date_order
        return part

    def columns_read(self) -> list[str]:
        """The site's header for each column that was asked for, and the study's name for it where that differs."""
        return [header if header == name else f"{header} ({name})" for name, header in self.headers.items()]

    def decided(self) -> dict[str, Any]:
        """What was worked out from the whole table. Kept in a mapping, no row changes how another is read."""
        found: dict[str, Any] = {"decimal": self._decimal, "date_order": self._date_order}
        found["missing"] = (*self.mapping.missing, *sorted(self._dashes))
        if (long := self.mapping.long) and not long.names:
            places = (self.places.get(column) for column in self.headers)
            names = [self._sheet.names[at] for at in places if at is not None and at in self._sheet.measurements]
            found["long"] = long.model_copy(update={"names": {name: name for name in names}})
        return found

    def settled(self) -> Mapping:
        """The mapping for a copy of these cells: what they mean, without how the file was laid out."""
        fields = (
            self.mapping.model_dump(include={"thousands", "date_format", "pictures"}) | self.decided() | {"long": None}
        )
        for key, given in self.mapping.by_column().items():
            if key in ("codes", "labels", "units", "date_format", "otherwise"):
                fields[key] = {column: value for column, value in given.items() if column in self}
        return Mapping(**fields)

    def flag(self, bad: np.ndarray, column: str, cause: str) -> None:
        """Record a problem at each row where `bad` is true. `cause` follows the cell's text: "is not a number"."""
        if column not in self or not np.any(bad):
            return
        shown = self.frame[column][np.asarray(bad)]
        lines = (f"{self.cell(row, column)}: {quoted(value)} {cause}." for row, value in shown.items())
        self.problems.add_many(lines, len(shown))

    def note(self, text: str) -> None:
        if (line := f"{self.source}: {text}") not in self.notes:
            self.notes.append(line)

    def cell(self, row: object, column: str) -> str:
        return f"{self.source}, row {row}, column '{self.headers.get(column, column)}'"

    def require(self, columns: Iterable[str]) -> None:
        """Record a problem for each of these columns that the table lacks."""
        absent = [column for column in columns if column not in self]
        for column in absent:
            mapped = f" (the mapping's name for {column})" if column in self.mapping.columns else ""
            header = self.mapping.columns.get(column, column)
            self.problems.add(f"{self.source}: there is no column '{header}'{mapped}.")
        if PATIENT in absent and PATIENT not in self.mapping.columns:
            self.problems.add("If the table has no ids, add a column patient_id whose values stay with the patients.")
        if absent:
            self.problems.add(f"Its other headers: {some(self.unused, 40)}. {self.advice()}")

    def advice(self) -> str:
        pairs = ", ".join(f"{name}: {header}" for name, header in self.suggestions.items())
        advice = "A file given as --mapping can name your columns."
        return f"{advice} Perhaps `columns: {{{pairs}}}`." if pairs else advice

    def ids(self, column: str) -> pd.Series:
        """Text as written: 007 is not 7. Ids that differ only in spaces or case are a problem."""
        self._takes_no(column, "codes", "units", "date_format")
        rows, written = self._written(column)
        codes, distinct = pd.factorize(written.str.normalize("NFC"))
        codes, lower = codes[rows], distinct.str.lower()
        self.flag(distinct.isin(MISSING)[codes], column, "is not an id")
        rounded = lower.str.fullmatch(r"\d([.,]\d+)?e\+\d+")
        self.flag(rounded[codes], column, "is an id that a spreadsheet has rounded. Export the column as text")
        alike = pd.factorize(lower.str.replace("[\\s\u00a0\u200b]", "", regex=True))[0]
        first_alike, rows = np.unique(alike, return_index=True)[1][alike], np.unique(codes, return_index=True)[1]
        twins = np.flatnonzero(first_alike != np.arange(len(distinct)))
        lines = (
            f"{self.cell(self.frame.index[rows[twin]], column)}: {quoted(distinct[twin])} differs only in spaces or "
            f"case from {quoted(distinct[first_alike[twin]])} in row {self.frame.index[rows[first_alike[twin]]]}."
            for twin in twins
        )
        self.problems.add_many(lines, len(twins))
        return pd.Series(distinct.take(codes), name=column)

    def compare(self, column: str, given: pd.Series, known: pd.Series, what: str) -> None:
        """Record a problem for each id or key in `given` that is one of `known` but for how it is written."""
        twins = near_misses(given.drop_duplicates(), known)
        lines = (
            f"{self.cell(self.frame.index[row], column)}: {quoted(given[row])} differs from {what} only in zeros, "
            f"spaces, punctuation or case: {quoted(twin)}. Write them alike."
            for row, twin in twins.items()
        )
        self.problems.add_many(lines, len(twins))

    def text(self, column: str, *, required: bool = False) -> pd.Series:
        """Text after the mapping's codes, with "" for a missing value."""
        self._takes_no(column, "units", "date_format")
        found = self._distinct(column, required, lambda text: np.ones(len(text), bool))
        return found.values.take(found.rows).reset_index(drop=True)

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

        def parse(text: pd.Series, either_mark: np.ndarray | bool = True) -> np.ndarray:
            numbers = parse_numbers(text, self._decimal, self.mapping.thousands).copy()
            if (again := np.isnan(numbers) & either_mark).any():
                numbers[again] = parse_numbers(text[again].str.replace(",", "."), ".", None)
            return numbers

        self._takes_no(column, "date_format")
        codes, written, values, _ = self._distinct(column, required, lambda text: ~np.isnan(parse(text)), any_case=True)
        decimal, numbers = self._decimal, parse(values, ((values != written) & (values != "")).to_numpy())
        bad = np.isnan(numbers) & (values != "").to_numpy()
        marked = values.str.fullmatch(r"[+-]?\d[\d., ']*\d").to_numpy(bool)
        cause = (
            f"is not a number with '{decimal}' as its decimal mark" if decimal else "could be a fraction or thousands"
        )
        self.flag((bad & marked)[codes], column, f"{cause}. Set `decimal`, and `thousands` if used, in the mapping")
        cause = "is not a number. If it means no value, list it under `missing` in the mapping"
        self.flag((bad & ~marked)[codes], column, cause)

        units = units or {}
        numbers = numbers * self._factor(column, units)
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
        known = {name: at for at, (level, names) in enumerate(levels.items()) for name in (*names, level)}

        def place(text: pd.Series) -> np.ndarray:
            found = look_up(text, known, self._decimal, spelling)
            return np.array([found.get(at, np.nan) for at in text.index], np.float64)

        self._takes_no(column, "units", "date_format")
        codes, written, values, named = self._distinct(
            column, required, lambda text: ~np.isnan(place(text)), any_case=levels is _YES_NO, levels=True
        )
        found, first = place(values), ~pd.Series(codes).duplicated().to_numpy()
        unknown = np.isnan(found) & (values != "").to_numpy()
        fix = f"Say what it means in the mapping: `codes: {{{column}: {{THE_CODE: {list(levels)[-1]}}}}}`"
        self.flag(unknown[codes] & first, column, f"is none of {', '.join(levels)}. {fix}")

        dash = written.isin(DASHES).to_numpy() & (values == "").to_numpy() & ~named
        no = next((known[name] for name in ("no", "none", "negative", "absent", "0") if name in known), None)
        signed = any("+" in name for name in (*known, *self.mapping.codes.get(column, ())))
        if signed or (no is not None and no not in found and not np.isnan(found).all()):
            fix = f"put `codes: {{{column}: {{'-': {list(levels)[no or 0]}}}}}`, or null there, in the mapping"
            self.flag(dash[codes] & first, column, f"could be a value, or mean that there is none. To say which, {fix}")
        elif dash.any():
            self._dashes.update(written[dash])
            if no is not None:
                self.note(f"{dash[codes].sum():,} dash(es) in {column} are read as missing, not as {list(levels)[no]}.")
        return found[codes]

    def dates(
        self,
        column: str,
        *,
        required: bool = False,
        long_ago: bool = False,
        future: bool = False,
        lenient: bool = False,
    ) -> np.ndarray:
        """datetime64[D], NaT where missing or a placeholder. A date `long_ago` is a birth or an onset.

        If `lenient`, an impossible date is noted and missing. One that could be read in two ways is still a problem.
        """
        order, layout = self._date_order, self.mapping.date_format
        layout = layout.get(column) if isinstance(layout, dict) else layout

        def parse(text: pd.Series) -> np.ndarray:
            if layout:
                return calendar.parse_formatted(text, layout, long_ago=long_ago)
            return calendar.parse_dates(text, order, long_ago=long_ago)

        self._takes_no(column, "units")
        codes, _, values, named = self._distinct(column, False, lambda text: ~np.isnat(parse(text)), any_case=True)
        dates, meanings = parse(values), dict.fromkeys(self.mapping.missing) | self.mapping.codes.get(column, {})
        # A mapping names a date however it is written.
        marked = dates[:0]
        if marks := [mark for mark in meanings if len(mark) > 5]:
            text = pd.Series(marks, dtype="str")
            marked = np.where(np.isnat(parse(text)), calendar.parse_dates(text, "iso"), parse(text))
        absent = np.isin(dates, marked[np.array([meanings[mark] is None for mark in marks], bool)])
        named, placeholder = named | np.isin(dates, marked), calendar.is_placeholder(values, dates)
        missing = absent | placeholder | (values == "").to_numpy()
        self.missing[column], self.named_missing[column] = missing[codes], (named & missing)[codes]
        dates[missing] = calendar.NO_DATE
        if required:
            self.flag(missing[codes], column, "leaves out a value that is needed")
        elif (found := placeholder & ~named).any():
            self.note(f"{found[codes].sum():,} placeholder(s) in {column} are read as no date: {some(values[found])}.")
        if not long_ago and not lenient:
            fix = "If it means no date, list it under `missing` in the mapping. If it is real, code it as itself"
            self.flag((np.isin(dates, calendar.DOUBTFUL) & ~named)[codes], column, f"is a program's day 0. {fix}")

        bad, ordered = np.isnat(dates) & ~missing, calendar.needs_order(values)
        unordered = bad & ordered & (order == "iso" and not layout)
        cause = "could be read in more than one order. Set `date_order` in the mapping to dmy, mdy or ymd"
        self.flag(unordered[codes], column, cause)
        read_as = f" in the order {order}" if order != "iso" else ", written like 2020-12-31"
        read_as = f" in the format {layout}" if layout else f"{read_as}. A mapping can give a `date_format`"
        late, early = (dates > calendar.today()) & (not future), dates < _EARLIEST
        if not lenient:
            self.flag((bad & ~unordered)[codes], column, f"is not a date that exists{read_as}")
            self.flag(late[codes], column, "is in the future")
            self.flag(early[codes], column, f"is before {_EARLIEST}")
        elif (found := bad | late | early).any():
            self.note(f"{found[codes].sum():,} cell(s) in {column} are no possible date, and are read as missing.")
        if self._sheet.workbook and calendar.half_converted(ordered & ~missing, dates):
            cause = "is text among real dates, so Excel may have swapped day and month in those. Export the dates again"
            self.flag(ordered[codes], column, cause)
        return np.where(late | early, calendar.NO_DATE, dates)[codes]

    def days(self, column: str, *, long_ago: bool = False, future: bool = False) -> np.ndarray:
        """Dates as days from 1970, NaN where missing."""
        return (self.dates(column, long_ago=long_ago, future=future) - np.datetime64(0, "D")) / np.timedelta64(1, "D")

    def put(self, column: str, header: str, numbers: np.ndarray) -> None:
        """Add a column that was worked out from others."""
        text = pd.Series(numbers).map("{:.6f}".format, na_action="ignore").fillna("").astype("str")
        self.frame[column], self.headers[column] = text.str.replace(".", self._decimal or ".").array, header

    def _written(self, column: str) -> tuple[np.ndarray, pd.Series]:
        if column not in self:
            return np.zeros(len(self), np.intp), pd.Series([""], dtype="str")
        rows, distinct = pd.factorize(self.frame[column])
        if (formula := distinct == UNCALCULATED).any():
            cause = "is a formula with no stored result. Open the workbook in a spreadsheet program, and save it"
            self.flag(formula[rows], column, cause)
        return rows, pd.Series(distinct, dtype="str")

    def _distinct(
        self,
        column: str,
        required: bool,
        readable: Callable[[pd.Series], np.ndarray],
        *,
        any_case: bool = False,
        levels: bool = False,
    ) -> _Distinct:
        """The column's `codes` decide first. Then no mark of a missing value overrules one of the `levels`.

        A value label stands for its code if it is `readable` as this kind of value.
        """
        rows, written = self._written(column)
        decimal, stated = self._decimal, self.mapping.codes.get(column, {})
        meant, named = look_up(written, stated, decimal), np.zeros(len(written), bool)
        changed = dict.fromkeys(np.flatnonzero(written == UNCALCULATED).tolist(), "")

        def mark_missing(text: pd.Series, usual: pd.Series) -> None:
            listed = among(text, self.mapping.missing, decimal)
            gone = np.flatnonzero(listed | usual.to_numpy())
            gone = gone[~readable(text.iloc[gone])] if levels and len(gone) else gone
            changed.update(dict.fromkeys(text.index[gone], ""))
            named[text.index[gone]] |= listed[gone]

        mark_missing(written, written.str.lower().isin(_MISSING_IN_ANY_CASE) if any_case else written.isin(MISSING))
        if labelled := look_up(written, self.mapping.labels.get(column, {}), decimal):
            labels = pd.Series(labelled, dtype="str")
            meant = look_up(labels, stated, decimal) | meant
            mark_missing(labels, labels.isin(MISSING) | labels.str.fullmatch(MISSING_LABEL))
            labels = labels.drop([*meant, *changed], errors="ignore")
            changed |= labels[used := readable(labels)].to_dict()
            if pairs := [f"{written[at]} = {label}" for at, label in labels[~used].items()]:
                self.note(f"in {column}, the codes are read and not their labels: {some(sorted(pairs))}.")
        changed |= {at: meaning or "" for at, meaning in meant.items()}
        named[list(meant)], values = True, written
        if changed:
            text = written.to_numpy(object)
            text[list(changed)] = list(changed.values())
            values = pd.Series(text, dtype="str")
        self.missing[column] = (values == "").to_numpy()[rows]
        self.named_missing[column] = self.missing[column] & named[rows]
        if required:
            self.flag(self.missing[column], column, "leaves out a value that is needed")
        return _Distinct(rows, written, values, named)

    def _factor(self, column: str, units: abc.Mapping[str, float]) -> float:
        unit, in_rows = self.mapping.units.get(column), self._sheet.units.get(self.places.get(column, -1), "")
        known = {fold(name): (name, factor) for name, factor in units.items()}
        if unit is None:
            name, factor = known.get(fold(in_rows), ("", 1))
            if factor != 1:
                self.problems.add(
                    f"{self.source}: {column} is in {name}. Put `units: {{{column}: {name}}}` in the mapping."
                )
            return 1
        if isinstance(unit, str) and unit not in units:
            names = f"{', '.join(units)} or " if units else ""
            self.problems.add(f"{self.source}: the mapping's unit for {column} is '{unit}'. Give {names}a factor.")
        return units.get(unit, np.nan) if isinstance(unit, str) else unit

    def _takes_no(self, column: str, *keys: str) -> None:
        for key in keys:
            if column in self and column in self.mapping.by_column().get(key, ()):
                self.problems.add(f"{self.source}: the mapping gives `{key}` for {column}, which takes none.")

    def _drop_totals(self) -> None:
        """A row with a date is a patient's, whatever its id."""
        rows, ids = pd.factorize(self.frame[PATIENT])
        totals = ids.str.fullmatch(_TOTALS)[rows]
        for column in (column for column in self.headers if column.endswith("date") and totals.any()):
            totals &= ~self.frame[column].str.contains(r"\d\W\w+\W\d|\d{5}|\d[A-Za-z]{3}\d").to_numpy(bool)
        if totals.any():
            first = f"row {self.frame.index[totals][0]}, {quoted(ids[rows[totals][0]])}"
            self.note(f"left out {totals.sum():,} row(s) of totals, such as {first}.")
            self.frame = self.frame[~totals]

    @cached_property
    def _short_values(self) -> pd.Series:
        """The cells that can show how numbers and dates are written: no id, and no code."""
        found = [pd.Series([], dtype="str")]
        for column in (column for column in self.frame if not column.endswith("_id")):
            values = pd.Series(self.frame[column].unique(), dtype="str")
            coded = [*self.mapping.missing, *self.mapping.codes.get(column, ())]
            found.append(values[(values.str.len() <= 40) & ~values.isin(coded)])
        return pd.concat(found, ignore_index=True)

    @cached_property
    def _decimal(self) -> str | None:
        usual = None if self._sheet.separator == ";" else "."
        return self.mapping.stated_decimal or decimal_mark(self._short_values, usual)

    @cached_property
    def _date_order(self) -> DateOrder:
        return self.mapping.date_order or calendar.date_order(self._short_values)


def read_table(
    origin: Origin,
    mapping: Mapping,
    *,
    required: Sequence[str] = (),
    optional: Sequence[str] = (),
    problems: Problems | None = None,
    keep_others: bool = True,
) -> Table:
    """One table as it stands. Raises if it cannot be read as a table or lacks a required column."""
    sheet = open_sheet(origin, mapping, required, optional, problems or Problems())
    return Table(sheet, mapping, [*required, *optional]).load(required, keep_others=keep_others)


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    """Write a table for people. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    safe = frame.copy()
    for column in frame.select_dtypes(exclude=["number", "bool", "datetime"]):
        text = frame[column].astype("str")
        formula = text.str.match(r"\s*[=+\-@]|[\t\r]") & ~text.str.fullmatch(r"-\d+(\.\d+)?")
        safe[column] = text.mask(formula, "'" + text)
    write_atomic(path, safe.to_csv(index=False, lineterminator="\n"))
