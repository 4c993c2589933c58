"""Matching cells to codes, levels and the marks of a missing value."""

import re
from collections import abc
from collections.abc import Callable, Iterable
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


def look_up(
    values: pd.Series, meanings: abc.Mapping[str, Any], decimal: str | None, loosely: Callable[[str], str] | None = None
) -> pd.Series:
    """The meaning of each value that has one, under the value's index.

    A value matches as it was typed; failing that in any case, or `loosely`; failing that as a number. Codes that
    differ in meaning and only in such a way, as 1.1 and 1.10 can, match as typed alone.
    """
    codes = pd.Series([code.strip() for code in meanings], dtype="str")
    values = values[values.str.len() <= 40 + max(map(len, meanings), default=0)] if meanings else values[:0]
    forms: list[Callable[[pd.Series, str | None], pd.Series]] = [
        lambda text, _: text,
        lambda text, _: text.map(loosely) if loosely else text.str.normalize("NFC").str.lower(),
        by_value,
    ]
    found = [pd.Series([], dtype=object)]
    for form in forms:
        known: dict[str, set[Any]] = {}
        for code, meaning in zip(form(codes, "."), meanings.values(), strict=True):
            if isinstance(code, str):
                known.setdefault(code, set()).add(meaning)
        if len(values) and (certain := {code: each.pop() for code, each in known.items() if len(each) == 1}):
            written = form(values, decimal)
            hits = written.isin(list(certain))
            found.append(pd.Series([certain[code] for code in written[hits]], values.index[hits], dtype=object))
            values = values[~hits]
    return pd.concat(found)


def among(values: pd.Series, codes: Iterable[str], decimal: str | None) -> np.ndarray:
    return values.index.isin(look_up(values, dict.fromkeys(codes, True), decimal).index)


def by_value(values: pd.Series, decimal: str | None) -> pd.Series:
    """A number with no needless sign or zero, and NA for other text. As text, a long code keeps every digit."""
    values = values.str.replace("\u2212", "-")
    could_be_thousands = values.str.fullmatch(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
    number = values.str.fullmatch(r"[+-]?(\d+[.,]?\d*|[.,]\d+)")
    number &= ~could_be_thousands | values.str.contains(decimal or "\n", regex=False)
    plain = values.where(number).str.replace(",", ".").str.replace(r"^\+?(-?)0*", r"\1", regex=True)
    return plain.str.replace(r"(\.\d*[1-9])0+$|\.0*$", r"\1", regex=True).str.replace(r"^-?$", "0", regex=True)


def spelling(text: str) -> str:
    """A level's name without its case, trademark signs, or the spaces and hyphens within it."""
    return re.sub(r"[\u00ae\u2122]|(?<=[a-z])[\s_-]+(?=\w)", "", text.lower())


def loose_ids(ids: pd.Series) -> pd.Series:
    """What is left of ids or sample keys that programs and people have written in different ways."""
    whole = ids.str.lower().str.replace(r"[.,]0+$", "", regex=True)
    spaced = whole.str.replace(r"(^|\D)0+(\d)", r"\1\2", regex=True).str.replace(r"[\s_./'-]+", " ", regex=True)
    return spaced.str.replace(r"(^|\D) ", r"\1", regex=True).str.replace(r" (\D|$)", r"\1", regex=True)


def near_misses(given: pd.Series, known: pd.Series) -> pd.Series:
    """For each of `given` that is not `known`, but differs from one only in how it is written, that one."""
    strangers = given[~given.isin(known)]
    if strangers.empty:
        return strangers
    known = known.drop_duplicates()
    twins = pd.Series(known.array, loose_ids(known).array)
    return loose_ids(strangers).map(twins[~twins.index.duplicated()]).dropna()
