"""Each table of a page as CSV. They are read from the page itself, so the two cannot differ.

A cell that is one `<data>` element gives its full value, and the ends of its interval go into two more columns.
"""

from html.parser import HTMLParser
from pathlib import Path
from typing import Any

import pandas as pd

from fedward.data.table import write_csv

FOLDER = "report-tables"
_EMPTY = "\N{EN DASH}"


class _Tables(HTMLParser):
    """For each table with an id, its rows. A cell has its `text`, and the attributes of any `<data>`."""

    def __init__(self) -> None:
        super().__init__()
        self.found: dict[str, list[list[dict[str, Any]]]] = {}
        self._rows: list[list[dict[str, Any]]] = []
        self._cell: dict[str, Any] = {"text": ""}

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "table":
            self._rows = []
            if name := dict(attrs).get("id"):
                self.found[name] = self._rows
        elif tag == "tr":
            self._rows.append([])
        elif tag in ("td", "th"):
            self._cell = {"text": ""}
            self._rows[-1].append(self._cell)
        elif tag == "data" and not self._cell["text"].strip():
            self._cell.update(attrs)

    def handle_endtag(self, tag: str) -> None:
        if tag in ("td", "th"):
            self._cell = {"text": ""}

    def handle_data(self, data: str) -> None:
        self._cell["text"] += data


def tables_of(page: str) -> dict[str, pd.DataFrame]:
    (parser := _Tables()).feed(page)
    return {name: _frame(*rows) for name, rows in parser.found.items()}


def write_tables(folder: Path, page: str, *, secret: bool) -> None:
    (folder := folder / FOLDER).mkdir(0o700 if secret else 0o777, parents=True, exist_ok=True)
    for stale in folder.glob("*.csv"):
        stale.unlink()
    for name, frame in tables_of(page).items():
        write_csv(frame, folder / f"{name}.csv")


def _frame(header: list[dict[str, Any]], *rows: list[dict[str, Any]]) -> pd.DataFrame:
    columns: dict[str, list[Any]] = {}
    for title, *cells in zip(header, *(row + [{"text": ""}] * (len(header) - len(row)) for row in rows), strict=False):
        name = _words(title) or ""
        columns[name] = [float(cell["value"]) if "value" in cell else _words(cell) for cell in cells]
        if any("data-low" in cell for cell in cells):
            for end in ("low", "high"):
                columns[f"{name} {end}"] = [float(cell.get(f"data-{end}", "nan")) for cell in cells]
    return pd.DataFrame(columns).convert_dtypes()


def _words(cell: dict[str, Any]) -> str | None:
    text = " ".join(cell["text"].split())
    return None if text in ("", _EMPTY) else text
