"""Numeric and categorical columns, scaled by the study's clinical values; quality from completeness and range."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedward.data.modalities.reader import Features, Measured, Reader
from fedward.study.modalities import TableModality


class TableReader(Reader):
    spec: TableModality

    @staticmethod
    def columns(spec: TableModality) -> list[str]:
        return [*spec.numeric, *spec.categorical]

    def parse(self) -> None:
        self.measured = Measured.parse(self.table, self.spec.numeric)
        parts = [np.clip(self.measured.values, -self.spec.clamp, self.spec.clamp)]
        for name, levels in self.spec.categorical.items():
            found = self.table.categories(name, dict.fromkeys(levels, ()))
            centred = np.eye(len(levels)) - 1 / len(levels)
            parts.append(np.where(found[:, None] < 0, np.nan, centred[found] / np.linalg.norm(centred[0])))
        self.values = np.hstack(parts)
        widths = [1] * len(self.spec.numeric) + [len(levels) for levels in self.spec.categorical.values()]
        self.column_starts = np.cumsum(widths) - widths

    def problems(self) -> dict[int, str]:
        empty = np.flatnonzero(np.isnan(self.values).all(axis=1))
        return dict.fromkeys(empty.tolist(), "the row has no values") | self.measured.problems(self.spec.numeric)

    def features(self, groups: Sequence[np.ndarray], assets: Path, cache: Path | None) -> Features:
        days = self.keys["date"].rank(method="dense").fillna(0).to_numpy()
        return Features([self._sample(group, days[group, None]) for group in groups], self.problems())

    def _sample(self, group: np.ndarray, days: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """Each column's newest value, or the mean of those of one date. A missing value becomes the centre."""
        values = self.values[group]
        if not (known := ~np.isnan(values)).any():
            return None
        newest = known & (days == np.where(known, days, 0).max(axis=0))
        row = np.where(newest, values, 0).sum(axis=0) / np.maximum(newest.sum(axis=0), 1)
        present, outside = known[:, self.column_starts], self.measured.out_of_range[group].sum()
        # One impossible value casts doubt on its neighbours, so it costs more than a blank.
        quality = [present.any(axis=0).mean(), (present.sum() / (present.sum() + outside)) ** 2]
        return row / np.sqrt(len(self.column_starts)), np.array(quality)
