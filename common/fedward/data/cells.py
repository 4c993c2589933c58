"""From a CSV file, compressed or not, to rows of text; and the limits on the size of any table."""

import bz2
import csv
import datetime
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from fedward.errors import FedwardError
from fedward.study.mapping import Mapping

MAX_BYTES = 2**30
MAX_ROWS = 5_000_000
MAX_COLUMNS = 2_000
MAX_CELLS = 100_000_000
MAX_LINE_CHARACTERS = 1_000_000

SEPARATORS = ",;\t|"
_CHUNK = 2**22
csv.field_size_limit(MAX_LINE_CHARACTERS)

Rows = Generator[list[str], None, None]


def _only_member(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
        if len(names) != 1:
            raise FedwardError(f"{path} holds {len(names)} files. Unpack it, or zip each table by itself.")
        return archive.open(names[0])


COMPRESSED: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": partial(pa.input_stream, compression="zstd"),
    ".zip": _only_member,
}


def readings(path: Path, mapping: Mapping) -> dict[str, Callable[[], Rows]]:
    """The file's rows under each possible separator."""
    unpack, unpacked = COMPRESSED.get(path.suffix.lower()), []
    counts, size = dict.fromkeys("\n\r" + SEPARATORS, 0), 0
    try:
        for chunk in chunks(unpack(path) if unpack else path.open("rb")):
            counts, size = {mark: n + chunk.count(mark.encode()) for mark, n in counts.items()}, size + len(chunk)
            refuse_past_limits(path, max(counts["\n"], counts["\r"]), max(counts.values()), size)
            unpacked += [chunk] if unpack else []
    except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        if not unpack:
            raise
        raise FedwardError(f"{path} cannot be unpacked ({error}). Export it again.") from None
    content = b"".join(unpacked) if unpack else None
    return {mark: partial(_rows, path, content, mapping, mark) for mark in mapping.separator or SEPARATORS}


def refuse_past_limits(source: object, rows: int, cells: int, size: int = 0) -> None:
    if rows > MAX_ROWS or cells > MAX_CELLS:
        raise FedwardError(f"{source} has more than the limit of {MAX_ROWS:,} rows or {MAX_CELLS:,} cells.")
    if size > MAX_BYTES:
        raise FedwardError(f"{source} is larger than the limit of {MAX_BYTES >> 20:,} MB for a table, unpacked.")


def chunks(file: IO[bytes]) -> Generator[bytes, None, None]:
    with file:
        while chunk := file.read(_CHUNK):
            yield chunk


def as_text(cell: object, decimal: str, precision: str = "") -> str:
    """A typed cell as a CSV file would hold it. An id too long for a float gets an exponent, and is then refused."""
    if isinstance(cell, float):
        return f"{cell:{precision}}".removesuffix(".0").replace(".", decimal)
    if isinstance(cell, datetime.date):
        return cell.isoformat()
    return str(cell)


def _rows(path: Path, unpacked: bytes | None, mapping: Mapping, separator: str) -> Rows:
    number, lines = 0, _lines(path, unpacked, mapping.encoding)
    try:
        for row in csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True):
            number += 1
            yield row
    except csv.Error as error:
        raise csv.Error(f"{path}, row {number + 1}: a quotation mark is misplaced or never closed ({error}).") from None


def _lines(path: Path, unpacked: bytes | None, encoding: str) -> Generator[str, None, None]:
    advice = "Save it as CSV in UTF-8 or as .xlsx, or state its `encoding` in the mapping, such as cp1252 or utf-16."
    try:
        content: IO[bytes] = path.open("rb") if unpacked is None else io.BytesIO(unpacked)
        with io.TextIOWrapper(content, encoding=encoding, newline="") as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_LINE_CHARACTERS), ""), 1):
                if len(line) == MAX_LINE_CHARACTERS:
                    raise FedwardError(f"{path}, line {number}: over the limit of {MAX_LINE_CHARACTERS:,} characters.")
                if "\0" in line:
                    raise FedwardError(f"{path}, line {number}: a zero byte, so this is not {encoding} text. {advice}")
                yield line.removeprefix("\ufeff")
    except UnicodeError:
        raise FedwardError(f"{path} is not {encoding} text. {advice}") from None
