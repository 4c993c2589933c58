"""What every source hands over: a header, and columns of text on demand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import pandas as pd

from fedward.data.findings import Problems


@dataclass(frozen=True)
class Sheet:
    """`read` gives the columns at some places as trimmed text, indexed by the row numbers that a spreadsheet shows."""

    # How messages name it: in full, and in a list of files.
    source: str
    file: str
    names: list[str]
    read: Callable[[Sequence[int]], pd.DataFrame]
    problems: Problems
    notes: list[str] = field(default_factory=list)
    separator: str | None = None
    workbook: bool = False
    # By place: value labels; the site's headers for a column that was made of several; the unit that its rows state.
    labels: dict[int, dict[str, str]] = field(default_factory=dict)
    shown: dict[int, str] = field(default_factory=dict)
    units: dict[int, str] = field(default_factory=dict)
    # The places of a long table's measurements.
    measurements: range = range(0)
