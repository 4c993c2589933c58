"""Each kind of thing that can hold a table, and how it is opened."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

from fedward.data import cells, typed, workbooks
from fedward.data.findings import Problems
from fedward.data.sheet import Sheet
from fedward.data.spreadsheets import open_spreadsheet
from fedward.data.sql import SQLITE, Query, open_query
from fedward.data.typed import Frame
from fedward.errors import FedwardError
from fedward.study.mapping import Mapping

Origin: TypeAlias = Path | Frame | Query
# How the name of a table's file may end. A file with any other ending is read as CSV if it is named outright.
SUFFIXES = (
    *(text + packed for text in (".csv", ".tsv") for packed in ("", *cells.COMPRESSED)),
    *workbooks.SUFFIXES,
    *typed.PARQUET,
    *typed.STATISTICAL,
)
_UNREAD = {
    **dict.fromkeys((".rds", ".rdata", ".rda", ".feather", ".arrow", ".por", ".ods", ".xlsb"), "Export it as CSV."),
    **dict.fromkeys(SQLITE, "Give each of its tables a `query` in the mapping."),
}


def open_sheet(
    origin: Origin, mapping: Mapping, required: Sequence[str], optional: Sequence[str], problems: Problems
) -> Sheet:
    if isinstance(origin, Frame):
        return typed.open_frame(origin, mapping, problems)
    if isinstance(origin, Query):
        return open_query(origin, mapping, problems)
    if not origin.is_file():
        raise FedwardError(f"{origin} {'is not a file' if origin.exists() else 'does not exist'}.")
    cells.refuse_past_limits(origin, 0, 0, origin.stat().st_size)
    suffix = origin.suffix.lower()
    if suffix in _UNREAD:
        raise FedwardError(f"{origin} is not read as a table. {_UNREAD[suffix]}")
    if suffix in cells.COMPRESSED and Path(origin.stem).suffix.lower() in set(SUFFIXES) - {".csv", ".tsv"}:
        raise FedwardError(f"{origin} must be unpacked first. Only a CSV file is read compressed.")
    if suffix in typed.PARQUET:
        return typed.open_parquet(origin, mapping, problems)
    if suffix in typed.STATISTICAL:
        return typed.open_statistical(origin, mapping, problems)
    return open_spreadsheet(origin, mapping, required, optional, problems)
