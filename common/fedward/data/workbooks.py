"""From a workbook to rows of text, within the limits on size."""

import re
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterable
from functools import partial
from itertools import accumulate, chain, repeat
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError, fromstring, iterparse

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, CellError

from fedward.data import cells
from fedward.data.cells import Rows
from fedward.errors import FedwardError
from fedward.study.mapping import Mapping

SUFFIXES = (".xlsx", ".xlsm", ".xls")
MAX_WORKBOOK_CELLS = 30_000_000
# What stands in the cell of a formula that no spreadsheet has worked out.
UNCALCULATED = "#UNCALCULATED!"

_FILLED_CELL = re.compile(rb"""[<:]c\s[^<>]*?\br=["']([A-Z]{1,3})(\d+)[^<>]*(?<!/)>""")
_FORMULA_TAGS = (b"f>", b"<f ", b":f ")
_SHORTEST_REFERENCE = len('<c t="s"><v>0</v></c>')
# Row -> columns, both counted from 0.
_Places = dict[int, list[int]]


def readings(path: Path, mapping: Mapping) -> dict[str, Callable[[], Rows]]:
    """Each sheet's rows, by its name."""
    try:
        if zipped := zipfile.is_zipfile(path):
            _refuse_oversized(path)
        with CalamineWorkbook.from_path(path) as book:
            if mapping.sheet is not None and mapping.sheet not in book.sheet_names:
                raise FedwardError(f"{path} has no sheet '{mapping.sheet}'. Its sheets: {', '.join(book.sheet_names)}.")
            names = [name for name in book.sheet_names if mapping.sheet in (None, name)]
            sheets = {name: book.get_sheet_by_name(name, load_merged_cells=False) for name in names}
        formulas, decimal = _uncalculated(path) if zipped else {}, mapping.stated_decimal or "."
    except (CalamineError, zipfile.BadZipFile, zlib.error, ParseError, ValueError, KeyError) as error:
        raise FedwardError(f"{path} is not a workbook that can be opened ({error}). Save it again.") from None
    return {name: partial(_rows, sheet, formulas.get(name, {}), decimal) for name, sheet in sheets.items()}


def _rows(sheet: CalamineSheet, formulas: _Places, decimal: str) -> Rows:
    """Calamine's rows begin at row 1, and hold only the columns from the first to the last that has a value."""
    if not sheet.start or not sheet.end:
        return
    blank: list[Any] = [""] * sheet.width
    after = repeat(blank, max(max(formulas, default=0) - sheet.end[0], 0))
    rows: Iterable[list[Any]] = sheet.iter_rows(preserve_errors=True)
    for number, row in enumerate(chain(rows, after)):
        text = [
            c if isinstance(c, str) else cells.as_text(c.value if isinstance(c, CellError) else c, decimal, ".15g")
            for c in row
        ]
        for column in formulas.get(number, ()):
            if 0 <= column - sheet.start[1] < len(text):
                text[column - sheet.start[1]] = UNCALCULATED
        yield text


def _uncalculated(path: Path) -> dict[str, _Places]:
    """Each sheet's formulas that have no result. Calamine shows them as blank, or as the 0 that some programs write."""
    from openpyxl.utils import coordinate_to_tuple  # slow to import

    found: dict[str, _Places] = {}
    with zipfile.ZipFile(path) as archive:
        book = fromstring(archive.read("xl/workbook.xml"))
        parts = {
            link.get("Id"): link.get("Target", "") for link in fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        }
        never_opened = any(each.get("fullCalcOnLoad") in ("1", "true") for each in book.iterfind("{*}calcPr"))
        for sheet in book.iterfind("{*}sheets/{*}sheet"):
            target = next(parts[value] for key, value in sheet.items() if key.endswith("}id"))
            part = target[1:] if target.startswith("/") else f"xl/{target}"
            if not any(tag in chunk for chunk in cells.chunks(archive.open(part)) for tag in _FORMULA_TAGS):
                continue
            for cell in _elements(archive, part, "c"):
                result = cell.findtext("{*}v")
                lacking = result is None or (not result and cell.get("t") != "str") or (result == "0" and never_opened)
                if lacking and cell.find("{*}f") is not None:
                    row, column = coordinate_to_tuple(cell.get("r", ""))
                    found.setdefault(sheet.get("name", ""), {}).setdefault(row - 1, []).append(column - 1)
    return found


def _elements(archive: zipfile.ZipFile, name: str, tag: str) -> Generator[Element, None, None]:
    with archive.open(name) as file:
        for _, element in iterparse(file):
            if (found := element.tag.rpartition("}")[2]) == tag:
                yield element
            if found in (tag, "row"):
                element.clear()


def _refuse_oversized(path: Path) -> None:
    """Calamine unpacks a sheet whole and fills the rectangle around its cells, so measure both first.

    It has no limit of its own. An XML parser in place of the pattern would make a workbook half again as slow to read.
    """
    from openpyxl.utils import column_index_from_string  # slow to import

    with zipfile.ZipFile(path) as archive:
        if sum(part.file_size for part in archive.infolist()) > cells.MAX_BYTES or _shared_text_is_oversized(archive):
            raise FedwardError(f"{path} unpacks to more than the limit of {cells.MAX_BYTES >> 20:,} MB for a table.")
        spanned = 0
        for name in archive.namelist():
            columns, rows, tail = {b"A"}, 0, b""
            for chunk in cells.chunks(archive.open(name)) if name.endswith(".xml") else ():
                filled = _FILLED_CELL.findall(tail + chunk)
                columns.update(column for column, _ in filled)
                rows = max([rows, *map(int, {row for _, row in filled})])
                tail = chunk[-200:]
            spanned += rows * max(column_index_from_string(column.decode()) for column in columns)
            if spanned > MAX_WORKBOOK_CELLS:
                raise FedwardError(f"{path} spans more than the limit of {MAX_WORKBOOK_CELLS:,} cells for a workbook.")


def _shared_text_is_oversized(archive: zipfile.ZipFile) -> bool:
    """A workbook stores a repeated text once, and calamine copies it into every cell that refers to it."""
    tables = [name for name in archive.namelist() if name.lower().endswith("sharedstrings.xml")]
    lengths = [sum(map(len, text.itertext())) for name in tables for text in _elements(archive, name, "si")]
    sheets = [part for part in archive.infolist() if re.search(r"(?i:sheet).*\.xml$", part.filename)]
    if max(lengths, default=0) * sum(part.file_size for part in sheets) <= cells.MAX_BYTES * _SHORTEST_REFERENCE:
        return False
    shared = (cell for part in sheets for cell in _elements(archive, part.filename, "c") if cell.get("t") == "s")
    places = (int("".join(cell.itertext()) or 0) for cell in shared)
    return any(total > cells.MAX_BYTES for total in accumulate(lengths[at] for at in places if 0 <= at < len(lengths)))
