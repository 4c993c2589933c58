"""Matching cells to codes, levels and the marks of a missing value."""

import re
import unicodedata
from collections import abc
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

DASHES = ("-", "--", "\u2013", "\u2014")
# Only as programs write them, since NAT is a drug, Na an ion and Nan a name.
MISSING = (
    *("", "NA", "na", "N/A", "n/a", "N/a", "N.A.", "n.a.", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "\\N"),
    *("#NULL!", ".", "/", "?", *DASHES),
)
# A value label that says that its code is no value.
MISSING_LABEL = r"(?i)missing|unknown|refused|don.t know|not (known|done|available|applicable|recorded|assessed)"
_NUMBER, _THOUSANDS = (
    re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]{1,3})?"),
    re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}"),
)
_FILLING, _MANY = "[^a-z1-9]", 1000


def look_up(
    values: pd.Series, meanings: abc.Mapping[str, Any], decimal: str | None, loosely: Callable[[str], str] | None = None
) -> dict[int, Any]:
    """The meaning of each value that has one, by the value's index.

    A value matches as it was typed; failing that in any case, or `loosely`; failing that as a number. Codes that
    differ in meaning and only in such a way, as 1.1 and 1.10 can, match as typed alone.
    """
    if not meanings:
        return {}
    if len(values) > _MANY and not loosely:  # a first sieve: a match is alike in its letters and digits, zeros aside
        skeletons = [re.sub(_FILLING, "", unicodedata.normalize("NFC", code).lower()) for code in meanings]
        values = values[
            values.str.normalize("NFC").str.lower().str.replace(_FILLING, "", regex=True).isin(skeletons)
            | values.str.contains("[0-9][eE]")
        ]

    def forms(text: str, mark: str | None) -> list[tuple[str, object]]:
        found = {"typed": text, "loose": (loosely or str.lower)(unicodedata.normalize("NFC", text))}
        return [*found.items(), *([] if (number := by_value(text, mark)) is None else [("number", number)])]

    known: dict[tuple[str, object], set[Any]] = {}
    for code, meaning in meanings.items():
        for form in forms(code.strip(), "."):
            known.setdefault(form, set()).add(meaning)
    certain = {form: each.pop() for form, each in known.items() if len(each) == 1}
    found: dict[int, Any] = {}
    for place, value in zip(values.index, values.tolist(), strict=True):
        for form in forms(value, decimal):
            if form in certain:
                found.setdefault(place, certain[form])
    return found


def among(values: pd.Series, codes: Iterable[str], decimal: str | None) -> np.ndarray:
    return np.isin(values.index, list(look_up(values, dict.fromkeys(codes, True), decimal)))


def by_value(text: str, decimal: str | None) -> Decimal | None:
    """The exact number, however many zeros it is written with. 1.000 is one only if the decimal mark is a point."""
    text = text.replace("\u2212", "-")
    if not _NUMBER.fullmatch(text) or (_THOUSANDS.fullmatch(text) and text[-4] != decimal):
        return None
    return Decimal(text.replace(",", "."))


def spelling(text: str) -> str:
    """A level's name without its case, trademark signs, or the spaces and hyphens within it."""
    return re.sub(r"[\u00ae\u2122]|(?<=[a-z])[\s_-]+(?=\w)", "", text.lower())


def loose_ids(ids: pd.Series) -> pd.Series:
    """What is left of ids or sample keys that programs and people have written in different ways."""
    whole = ids.str.lower().str.replace(r"[.,]0+$", "", regex=True)
    spaced = whole.str.replace(r"(^|\D)0+(\d)", r"\1\2", regex=True).str.replace(r"[\s_./'-]+", " ", regex=True)
    return spaced.str.replace(r"(^|\D) ", r"\1", regex=True).str.replace(r" (\D|$)", r"\1", regex=True)


def is_in(given: pd.Series, known: pd.Series) -> pd.Series:
    """`given.isin(known)`, for many ids. With text, pandas goes through `known` in Python."""
    return given.astype(object).isin(known.astype(object))


def near_misses(given: pd.Series, known: pd.Series) -> pd.Series:
    """For each of `given` that is not `known`, but differs from one only in how it is written, that one."""
    strangers = given[~is_in(given, known)]
    if strangers.empty:
        return strangers
    known = known.drop_duplicates()
    twins = pd.Series(known.array, loose_ids(known).array)
    return loose_ids(strangers).map(twins[~twins.index.duplicated()]).dropna()
