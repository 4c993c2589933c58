"""Numbers as people write them."""

import re

import numpy as np
import pandas as pd


def decimal_mark(values: pd.Series, usual: str | None) -> str | None:
    """The mark that a table's values use. `usual` settles values such as 1.234, which could be thousands."""
    marked = values[values.str.fullmatch(r"[^\w.,]?\d*[.,]\d+")]
    certain = marked[~marked.str.fullmatch(r"\D?[1-9]\d{0,2}[.,]\d{3}")]
    if len(certain):
        return "," if 2 * certain.str.contains(",").sum() > len(certain) else "."
    if marked.empty:
        return "."
    return None if marked.str.contains(",").any() else usual


def parse_numbers(values: pd.Series, decimal: str | None, thousands: str | None) -> np.ndarray:
    """float64, NaN where a value is not a finite number. With no decimal mark, only whole numbers are read."""
    values = values.str.replace("\u2212", "-")
    point = re.escape(decimal or "\n")
    if thousands:
        values = values.str.replace("[\u00a0\u202f]", " ", regex=True)
        grouped = values.str.fullmatch(rf"[+-]?[1-9][0-9]{{0,2}}([{thousands}][0-9]{{3}})+({point}[0-9]*)?")
        values = values.mask(grouped, values.str.replace(thousands, ""))
    valid = values.str.fullmatch(rf"[+-]?([0-9]+({point}[0-9]*)?|{point}[0-9]+)([eE][+-]?[0-9]{{1,3}})?")
    numbers = values.where(valid).str.replace(",", ".").astype("float64").to_numpy()
    return np.where(np.isfinite(numbers), numbers, np.nan)
