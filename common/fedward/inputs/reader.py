"""The interface of every kind of modality."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fedward.inputs import columns
from fedward.study.cohort import Feature

if TYPE_CHECKING:
    import pandas as pd

    from fedward.data.table import Table

# A sample's input to the network and its quality indicators, or None if it has no usable input.
Sample = tuple[np.ndarray, np.ndarray] | None
# The samples, and the reason for each row that was left out.
Features = tuple[list[Sample], dict[int, str]]


class Unusable(Exception):
    """One input cannot be used, so it counts as missing. The text is a reason that names no patient or file."""


class Measured(NamedTuple):
    """A modality's numbers and categories. A value out of range counts as missing."""

    # [rows, inputs], centred and scaled, with NaN where missing.
    values: np.ndarray
    # [rows, columns]
    out_of_range: np.ndarray
    # Each column in the study's unit, in range or not.
    given: dict[str, np.ndarray]

    @classmethod
    def read(cls, table: "Table", features: dict[str, Feature], clamp: float) -> "Measured":
        """`clamp` is for numbers."""
        given, values, outside = {}, [np.empty((len(table), 0))], [np.empty((len(table), 0), bool)]
        for name, feature in features.items():
            given[name] = columns.read(table, name, feature, out_of_range="keep")
            outside.append(columns.outside(feature, given[name]))
            limit = columns.MAX_CLAMP if feature.levels else min(clamp, columns.MAX_CLAMP)
            values += columns.scaled(feature, np.where(outside[-1], np.nan, given[name]), clamp=limit)
        return cls(np.column_stack(values), np.column_stack(outside), given)


class Reader:
    """One modality's parsed table. Rows are numbered from 0; `keys` holds their patient_id, sample and date."""

    # In scales from the centre.
    clamp = columns.MAX_CLAMP
    # Whether `problems` takes too long for a quick check.
    slow_to_check = False
    # Each row's free text, if the kind has any.
    notes: Sequence[str] = ()
    # The study's, if it has one.
    sample_key: str | None = None

    def __init__(self, name: str, spec: Any, table: "Table", keys: "pd.DataFrame", folder: Path) -> None:
        self.name, self.spec, self.table, self.keys, self.folder = name, spec, table, keys, folder
        # What orders the rows of one date.
        self.times = np.zeros(len(table))
        self.parse()
        self.measured = Measured.read(table, spec.features(), self.clamp)

    def parse(self) -> None:
        """Parse the columns that are not among `spec.features()`. A bad cell goes to the table's problems."""

    def sample(self, rows: np.ndarray) -> Sample:
        """The result must depend on these rows alone."""
        raise NotImplementedError

    def features(self, groups: Sequence[np.ndarray], assets: Path, cache: Path | None) -> Features:
        """`groups` holds each sample's rows. A kind that works on many samples at once overrides this."""
        return [self.sample(rows) for rows in groups], self.problems()

    def unusable(self) -> dict[str, np.ndarray]:
        """By reason, the rows that cannot be used at all. Of a row's reasons, the last is given."""
        return {"the row has no values": np.isnan(self.measured.values).all(axis=1)} if self.measured.given else {}

    def problems(self) -> dict[int, str]:
        """The reason for each row that is unusable, whole or in part. No backbone is loaded."""
        found = {int(row): reason for reason, rows in self.unusable().items() for row in np.flatnonzero(rows)}
        names = list(self.measured.given)
        for row, column in np.argwhere(self.measured.out_of_range).tolist():
            found[row] = f"{names[column]} is outside the study's range, so that value is left out"
        return found

    def explain(self, row: int, reason: str) -> str:
        """A row's problem, as the site is told it."""
        return reason

    def excerpt(self, row: int) -> bytes:
        """For a kind with no measured column: bytes by which a renamed patient's row is recognised."""
        return b""

    def shard(self, rows: np.ndarray, folder: Path) -> "pd.DataFrame":
        """These rows, for a simulated site. Any file that they name is put in its folder."""
        return self.table.frame.iloc[rows]
