"""Tables whose columns have types: DataFrames, Parquet, Stata, SPSS and SAS. Each cell becomes text by itself."""

import datetime
import decimal
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedward.data import cells
from fedward.data.findings import Problems
from fedward.data.sheet import Sheet
from fedward.errors import FedwardError
from fedward.study.mapping import Mapping

PARQUET = (".parquet", ".pq")
# By suffix: pyreadstat's reader, the moment from which time is counted, and the seconds in a step of each date format.
_SAS_STEPS = {
    r"DATETIME|DATEAMPM|MDYAMPM|NLDATM|DT|(B|E|IS)8601D[TZN]": 1,
    r"DATE|DDMMYY|MMDDYY|YYMMDD|(B|E|IS)8601DA|WORDDAT|WEEKDAT|EURDF(DD|DE|WDX)|NLDATE": 86_400,
}
_SPSS = ("read_sav", "1582-10-14", {r"[AEJS]?DATE|YMDHMS": 1})
STATISTICAL: dict[str, tuple[str, str, dict[str, Any]]] = {
    ".dta": ("read_dta", "1960-01-01", {r"%-?t?d": 86_400, r"%-?t[cC]": 0.001}),
    ".sav": _SPSS,
    ".zsav": _SPSS,
    ".sas7bdat": ("read_sas7bdat", "1960-01-01", _SAS_STEPS),
    ".xpt": ("read_xport", "1960-01-01", _SAS_STEPS),
}


class Frame(NamedTuple):
    name: str
    table: pd.DataFrame


def typed_sheet(
    source: str, file: str, names: Sequence[object], problems: Problems, read: Callable[[list[int]], list[pa.Array]]
) -> Sheet:
    """`read` gives the text of the columns at some places. Rows are numbered as if under a header, from 2."""
    if len(names) > cells.MAX_COLUMNS:
        raise FedwardError(f"{source} has more than the limit of {cells.MAX_COLUMNS:,} columns.")

    def frame(places: Sequence[int]) -> pd.DataFrame:
        text = (pd.Series(pc.fill_null(column, ""), dtype="str").str.strip() for column in read(list(places)))
        found = pd.DataFrame(dict(zip(places, text, strict=True)))
        found.index += 2
        return found if (filled := (found != "").any(axis=1)).all() else found[filled]

    return Sheet(source, file, [str(name).strip() for name in names], frame, problems)


def open_frame(frame: Frame, mapping: Mapping, problems: Problems) -> Sheet:
    """A named index counts as columns."""
    name, table = frame
    levels = [level for level in table.index.names if level is not None and level not in table.columns]
    table = table.reset_index(levels) if levels else table
    cells.refuse_past_limits(name, len(table), table.size)
    names = [" ".join(map(str, each)) if isinstance(each, tuple) else each for each in table.columns]
    return typed_sheet(
        name, name, names, problems, lambda places: [_of_series(table.iloc[:, at], mapping) for at in places]
    )


def open_parquet(path: Path, mapping: Mapping, problems: Problems) -> Sheet:
    from pyarrow import parquet

    def guarded(step: Callable[[], Any]) -> Any:
        try:
            return step()
        except (pa.ArrowException, OSError) as error:
            raise FedwardError(f"{path} is not a Parquet file that can be read ({error}).") from None

    def read(places: list[int]) -> list[pa.Array]:
        # Read as dictionaries, a long text that many rows repeat is measured before it is copied.
        chosen = [names[at] for at in places]
        table = parquet.ParquetFile(path, read_dictionary=chosen).read(chosen)
        parts = (part for column in table.columns if pa.types.is_dictionary(column.type) for part in column.chunks)
        lengths = (pc.binary_length(of_arrow(part.dictionary, mapping)).take(part.indices) for part in parts)
        cells.refuse_past_limits(path, 0, 0, sum(pc.sum(each).as_py() or 0 for each in lengths))
        return [of_arrow(table[name], mapping) for name in chosen]

    about = guarded(lambda: parquet.read_metadata(path))
    size = sum(about.row_group(group).total_byte_size for group in range(about.num_row_groups))
    cells.refuse_past_limits(path, about.num_rows, about.num_rows * about.num_columns, size)
    names = about.schema.to_arrow_schema().names
    return typed_sheet(str(path), path.name, names, problems, lambda places: guarded(lambda: read(places)))


def open_statistical(path: Path, mapping: Mapping, problems: Problems) -> Sheet:
    """Cells hold the codes. A value that the file declares missing is blank."""
    import pyreadstat

    reader, start, steps = STATISTICAL[path.suffix.lower()]
    encoding = None if mapping.encoding == "utf-8" else mapping.encoding  # the file states its own

    def load(**options: Any) -> tuple[pd.DataFrame, Any]:
        try:
            return getattr(pyreadstat, reader)(str(path), encoding=encoding, **options)
        except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
            advice = "Export it again or, if its text is the cause, state its `encoding` in the mapping."
            raise FedwardError(f"{path} cannot be read as a {path.suffix} file ({error}). {advice}") from None

    def column(values: pd.Series, name: str) -> pa.Array:
        layout = about.original_variable_types.get(name) or ""
        step = next((step for pattern, step in steps.items() if re.match(pattern, layout)), None)
        if about.readstat_variable_types[name] == "string":
            return _of_series(values, mapping)
        numbers = values.to_numpy(np.float32 if about.readstat_variable_types[name] == "float" else np.float64)
        if step:
            seconds = np.floor(numbers.astype(np.float64) * step).clip(-3e11, 3e11)
            return of_arrow(pa.array(np.datetime64(start, "s") + seconds.astype("timedelta64[s]")), mapping)
        return of_arrow(pa.array(numbers, from_pandas=True), mapping)

    def read(places: list[int]) -> list[pa.Array]:
        chosen = [about.column_names[at] for at in places]
        table = load(usecols=chosen, disable_datetime_conversion=True)[0]
        cells.refuse_past_limits(path, len(table), table.size)
        return [column(table[name], name) for name in chosen]

    about = load(metadataonly=True)[1]
    rows = about.number_rows or 0
    cells.refuse_past_limits(path, rows, rows * about.number_columns)
    sheet = typed_sheet(str(path), path.name, about.column_names, problems, read)
    for at, name in enumerate(about.column_names):
        if labels := about.variable_value_labels.get(name):
            sheet.labels[at] = {cells.as_text(code, "."): label.strip() for code, label in labels.items()}
    return sheet


def of_arrow(column: pa.Array | pa.ChunkedArray, mapping: Mapping) -> pa.Array:
    """Each value as text, which is the shortest that gives a float back. A time keeps its own zone's date."""
    kind = column.type
    if pa.types.is_dictionary(kind):
        return of_arrow(column.cast(kind.value_type), mapping)
    if pa.types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType) or pa.types.is_duration(kind):
        return of_objects(column.to_pandas().tolist(), mapping)
    if pa.types.is_timestamp(kind) and kind.tz:
        column = pc.local_timestamp(column)
    if not pa.types.is_floating(kind) and not pa.types.is_decimal(kind):
        return column.cast(pa.large_string())
    distinct = pc.unique(column)
    text = pc.replace_substring(distinct.cast(pa.large_string()), ".", mapping.stated_decimal or ".")
    if pa.types.is_floating(kind):
        # A whole number, such as an id, is written out if the type holds it exactly, and otherwise has an exponent.
        values = distinct.to_numpy(zero_copy_only=False)
        exact = np.abs(values) <= 2.0 ** (np.finfo(values.dtype).nmant + 1)
        whole, text = exact & (values == np.rint(values)), pd.Series(text, dtype="str")
        text[whole], rounded = values[whole].astype(np.int64).astype(str), ~exact & np.isfinite(values)
        text[rounded] = [f"{value:e}".replace(".", mapping.stated_decimal or ".") for value in values[rounded]]
        text = pa.array(text, pa.large_string())
    return text.take(pc.index_in(column, distinct))


def of_objects(values: Sequence[Any], mapping: Mapping) -> pa.Array:
    """Python's own values. Where their types differ, none is converted to another's."""
    kinds, mark = set(map(type, values)) - {type(None)}, mapping.stated_decimal or "."
    if kinds in ({str}, {float}, {datetime.date}):
        return of_arrow(pa.array(values), mapping)

    def text(value: Any) -> str | None:
        if value is None or value is pd.NA or value is pd.NaT:
            return None
        if isinstance(value, decimal.Decimal):
            return f"{value:f}".replace(".", mark)
        return value.decode(errors="replace") if isinstance(value, bytes) else cells.as_text(value, mark)

    if kinds in ({int}, {bool}, {bytes}):  # not decimals, which are equal where their text differs: 1.1, 1.10
        known = {value: text(value) for value in set(values)}
        return pa.array(list(map(known.__getitem__, values)), pa.large_string())
    return pa.array(list(map(text, values)), pa.large_string())


def _of_series(values: pd.Series, mapping: Mapping) -> pa.Array:
    if values.dtype == object or isinstance(values.dtype, pd.SparseDtype | pd.PeriodDtype | pd.IntervalDtype):
        return of_objects(values.tolist(), mapping)
    if isinstance(values.dtype, pd.CategoricalDtype):
        codes = values.cat.codes.to_numpy()
        return _of_series(values.cat.categories.to_series(), mapping).take(pa.array(codes, mask=codes < 0))
    return of_arrow(pa.array(values, from_pandas=True), mapping)
