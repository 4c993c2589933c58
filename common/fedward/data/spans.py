"""Ages and durations, worked out from two dates."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedward.study.mapping import Mapping


class Span(NamedTuple):
    start: str
    end: str
    in_days: bool = False
    # A span that the mapping states replaces any column of its name. A usual one only stands in for an absent column.
    stated: bool = False

    def between(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        """From day numbers. Years are the calendar's, so an age is whole on a birthday."""
        return end - start if self.in_days else np.round(_year(end) - _year(start), 6)


def spans(columns: Iterable[str], mapping: Mapping, now: str) -> dict[str, Span]:
    """Those of `columns` that dates can give. `now` is the column with each row's own date."""
    known = {
        "age": Span("birth_date", now),
        "age_at_onset": Span("birth_date", "onset_date"),
        "age_at_diagnosis": Span("birth_date", "diagnosis_date"),
        "disease_duration": Span("onset_date", now),
    }
    known |= {column: Span(*dates, stated=True) for column, dates in mapping.years_between.items()}
    known |= {column: Span(*dates, in_days=True, stated=True) for column, dates in mapping.days_between.items()}
    return {column: known[column] for column in columns if column in known}


def dates_of(found: dict[str, Span]) -> list[str]:
    return list(dict.fromkeys(date for span in found.values() for date in (span.start, span.end)))


def _year(days: np.ndarray) -> np.ndarray:
    dates = pd.DatetimeIndex(days.astype("datetime64[D]"))
    return (dates.year + (dates.month - 1 + (dates.day - 1) / 31) / 12).to_numpy(np.float64)
