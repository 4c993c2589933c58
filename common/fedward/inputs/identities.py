"""Who a patient is, for sites that share no id: the columns of `alignment.match_on`, normalised, as match keys.

Two sites must make the same key of the same person, so a change here needs a new `_VERSION`.
"""

import hashlib
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from fedward.data.table import Table
from fedward.errors import FedwardError
from fedward.inputs.modality_source import PATIENTS, ModalitySource
from fedward.location import Data
from fedward.study.mapping import Mapping
from fedward.study.schema import VerticalStudy
from fedward.study.vertical import Alignment

ID = "patient_id"
_VERSION = 1
_DATE_COLUMN = re.compile(r"(^|[_.-])(date|dob|born)($|[_.-])|birth_?(date|day)|dateofbirth", re.IGNORECASE)
# Beyond this part, impossible dates are a format that is misread.
_TYPING_ERRORS = 0.1
_SEXES = {"male": "m", "man": "m", "female": "f", "woman": "f", "w": "f"}
_NOT_KNOWN = {"unknown", "unk", "notknown", "none", "missing", "anonymous", "xx", "xxx"}
# Accents go, and so do the letters that Unicode does not split into a letter and an accent.
_PLAIN = dict.fromkeys(range(0x300, 0x370)) | str.maketrans(
    {"\xf8": "o", "\xe6": "ae", "\u0153": "oe", "\u0142": "l", "\u0111": "d", "\xf0": "d", "\xfe": "th", "\u0131": "i"}
)


def normalised(text: str) -> str:
    """Without case, accents, spaces, punctuation or a number's leading zeros. An umlaut may be spelt with an e."""
    plain = unicodedata.normalize("NFKD", re.sub(r"^(\d+)\.0$", r"\1", text).casefold()).translate(_PLAIN)
    plain = "".join(c for c in plain if unicodedata.category(c)[0] in "LMN" and c not in "\u02bb\u02bc")
    if plain.isdigit():  # all nines, like all zeros, stands for a number that is not known
        return "" if re.fullmatch("9{5,}", plain) else plain.lstrip("0")
    return "" if plain in _NOT_KNOWN else re.sub("(?<=[aou])e+", "", plain) if plain.isalpha() else plain


def of_table(alignment: Alignment, table: Table) -> pd.DataFrame:
    """The distinct rows of patient_id and those match columns that the table has, with "" for no value."""
    rows = pd.DataFrame({ID: table.ids(ID)})
    for column in (column for column in alignment.columns() if column in table):
        if _DATE_COLUMN.search(column):
            dates = table.dates(column, long_ago=True, lenient=True)
            filled = ~table.missing[column]
            if (impossible := np.isnat(dates) & filled).sum() > max(_TYPING_ERRORS * filled.sum(), 2):
                cause = "is one of many that are no date. Give the `date_format` or `date_order` in the mapping"
                table.flag(impossible, column, cause)
            rows[column] = np.where(np.isnat(dates), "", np.datetime_as_string(dates))
        else:
            written = table.text(column)
            plain = {text: normalised(text) for text in written.unique()}
            rows[column] = written.map(plain).replace(_SEXES if column.lower() in ("sex", "gender") else {})
    table.problems.raise_any()
    return rows.drop_duplicates()


class Identities:
    """The match columns of a folder's tables. Those that a table lacks come from the table of patients."""

    def __init__(self, study: VerticalStudy, data: Data, mapping: Mapping) -> None:
        self.alignment, self._source = study.alignment, ModalitySource(study, data, mapping)
        self._read: dict[str, pd.DataFrame] = {}
        # For each file, the columns that were read.
        self.columns_read: dict[str, list[str]] = {}
        self.notes: list[str] = []
        # With each table's date order written in, so that later rows cannot change it.
        self.mapping = mapping

    def own(self, part: str) -> pd.DataFrame:
        """What one table has, as `of_table` gives it."""
        if part not in self._read:
            self._read[part] = pd.DataFrame({ID: pd.Series([], dtype="str")})
            if (found := self._source.find(part)) and not (isinstance(found, Path) and found.is_dir()):
                table = self._source.table(part, [ID], self.alignment.columns())
                self._read[part], self.columns_read[table.file] = of_table(self.alignment, table), table.columns_read()
                self.notes += table.notes
                if order := table.decided()["date_order"]:
                    self.mapping = self.mapping.with_entry(part, {"date_order": order})
        return self._read[part]

    def carried_by(self, part: str) -> bool:
        """Whether a table has any of the columns itself. It may then have another hospital's ids."""
        return len(self.own(part).columns) > 1

    def of(self, part: str) -> pd.DataFrame:
        """Every column. A table of patients is taken whole: anyone in it may share a key with a patient of `part`."""
        rows = self.own(part)
        if lacking := [column for column in self.alignment.columns() if column not in rows]:
            if absent := [column for column in lacking if column not in self.own(PATIENTS)]:
                raise FedwardError(
                    f"The study links patients by {', '.join(absent)}, which neither the table of {part} nor a table "
                    f"named {PATIENTS} has in {self._source.data}. A file given as --mapping can name your columns."
                )
            rows = rows.merge(self.own(PATIENTS)[[ID, *lacking]], on=ID, how="outer")
        return rows.fillna("").astype("str")


def key_name(key: Sequence[str]) -> str:
    return " + ".join(key)


def all_values(rows: pd.DataFrame, key: Sequence[str]) -> pd.DataFrame:
    """Each patient_id with each `value` that it has for a key. A key with a blank column has none."""
    whole = rows.loc[(rows[list(key)] != "").all(axis=1), [*dict.fromkeys([ID, *key])]].drop_duplicates()
    texts = ("\0".join([str(_VERSION), *key, *cells]) for cells in whole[list(key)].itertuples(index=False))
    values = pd.array([hashlib.sha256(text.encode()).hexdigest()[:32] for text in texts], "str")
    return pd.DataFrame({ID: whole[ID].array, "value": values})


def match_keys(alignment: Alignment, rows: pd.DataFrame) -> list[dict[str, str]]:
    """For each key, its value by patient. One that two patients share is left out, and so are two of one patient."""
    found = []
    for key in alignment.match_on:
        values = all_values(rows, key)
        alone = values[~values["value"].duplicated(keep=False) & ~values[ID].duplicated(keep=False)]
        found.append(dict(zip(alone[ID], alone["value"], strict=True)))
    return found
