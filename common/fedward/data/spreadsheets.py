"""Tables that people lay out, as CSV files or workbooks: finding the header, and reading the rows under it."""

import csv
from collections.abc import Callable, Collection, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice, zip_longest
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from fedward.data import cells, workbooks
from fedward.data.cells import MAX_COLUMNS, Rows
from fedward.data.findings import Problems
from fedward.data.headers import fold
from fedward.data.sheet import Sheet
from fedward.errors import FedwardError
from fedward.study.mapping import Mapping

HEADER_WITHIN_ROWS = 50
_BATCH_CELLS = 200_000


@dataclass(frozen=True)
class Header:
    """`reading` is the sheet or the separator; `names` ends at the last named column; data starts after row `end`."""

    reading: str
    rows: Callable[[], Rows]
    names: list[str]
    end: int

    def holds(self, keys: Collection[str]) -> int:
        return len({fold(name) for name in self.names}.intersection(keys))


def open_spreadsheet(
    path: Path, mapping: Mapping, required: Sequence[str], optional: Sequence[str], problems: Problems
) -> Sheet:
    """The header is the row, and the sheet or separator, with the most wanted names. `csv.Sniffer` would only guess."""
    workbook = path.suffix.lower() in workbooks.SUFFIXES
    shaping = [*mapping.rows, *([mapping.long.name, mapping.long.value] if mapping.long else [])]
    needed = {fold(mapping.columns.get(name, name)) for name in required} | set(map(fold, shaping))
    wanted = needed | {fold(mapping.columns.get(name, name)) for name in optional}
    found = [
        header
        for reading, rows in (workbooks if workbook else cells).readings(path, mapping).items()
        if (header := _header(path, reading, rows, wanted, mapping.header_rows))
    ]
    if not found:
        raise FedwardError(f"{path} is empty, or its first {HEADER_WITHIN_ROWS} rows hold no header that can be read.")
    best = max(found, key=lambda header: (header.holds(needed), header.holds(wanted), len(header.names)))
    decisive = set(map(fold, best.names)) & (needed or wanted)
    complete = [header.reading for header in found if header.holds(decisive) == len(decisive)]
    if workbook and len(complete) > 1 and (decisive or not needed):
        sheets = ", ".join(complete)
        raise FedwardError(f"{path}: the sheets {sheets} could each be the table. Set `sheet` in the mapping.")
    source, separator = (f"{path}, sheet '{best.reading}'", None) if workbook else (str(path), best.reading)
    read = partial(_body, source, best, workbook, problems)
    return Sheet(source, path.name, best.names, read, problems, separator=separator, workbook=workbook)


def _header(path: Path, reading: str, rows: Callable[[], Rows], wanted: set[str], depth: int) -> Header | None:
    top: list[list[str]] = []
    # Under the wrong separator, quotation marks look misplaced. Under the right one, the full read reports them.
    with closing(rows()) as source, suppress(csv.Error):
        for row in islice(source, HEADER_WITHIN_ROWS):
            top.append([cell.strip() for cell in row[:MAX_COLUMNS]])
            if any(row[MAX_COLUMNS:]):
                raise FedwardError(f"{path}, row {len(top)}: more than the limit of {MAX_COLUMNS:,} columns.")
    filled = [sum(map(bool, row)) for row in top]
    if not any(filled):
        return None
    headers = [Header(reading, rows, _joined(top[at : at + depth]), at + depth) for at in range(len(top))]
    # With no known name to go by, the header is the first row that is too full to be a title.
    most = max(filled)
    ranks = [(bool(n), header.holds(wanted), 2 * n > most) for n, header in zip(filled, headers, strict=True)]
    return headers[ranks.index(max(ranks))]


def _joined(rows: list[list[str]]) -> list[str]:
    """One name a column. In a header of several rows, a group's name reaches over the blank cells to its right."""
    names, group = [], ""
    for first, *below in zip_longest(*rows, fillvalue=""):
        group = first or group
        names.append(" ".join(filter(None, [group, *below])) if any(below) else first)
    while names and not names[-1]:
        names.pop()
    return names


def _body(source: str, header: Header, workbook: bool, problems: Problems, places: Sequence[int]) -> pd.DataFrame:
    """The rows under the header, less empty ones and repeats of the header."""
    width, number = len(header.names), header.end
    numbers: list[int] = []
    ragged: dict[int, int] = {}
    columns: dict[int, list[pa.Array]] = {at: [] for at in places}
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
                for at, parts in columns.items():
                    parts.append(pa.array([row[at] for row in kept], pa.large_string()))
    except csv.Error as error:
        raise FedwardError(str(error)) from None
    lines = (f"{source}, row {row}: {count} cell(s), where the header has {width}." for row, count in ragged.items())
    problems.add_many(lines, len(ragged))
    text = {
        column: pd.Series(pa.chunked_array(parts, pa.large_string()), dtype="str").str.strip().array
        for column, parts in columns.items()
    }
    return pd.DataFrame(text, index=np.array(numbers, np.int64))
