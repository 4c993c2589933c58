"""Numeric and categorical columns, scaled by the study's clinical values; quality from completeness and range."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from fedward.inputs.reader import Features, Reader
from fedward.study.cohort import Feature
from fedward.study.mapping import Text
from fedward.study.modalities import Measurement, Modality
from fedward.study.settings import Name

Levels = Annotated[tuple[Text, ...], Field(min_length=2, max_length=256)]


class TableModality(Modality):
    kind: Literal["table"] = "table"
    numeric: dict[Name, Measurement] = Field({}, max_length=1024)
    categorical: dict[Name, Levels] = Field({}, max_length=256)
    clamp: float = Field(3.0, gt=0)

    def features(self) -> dict[str, Feature]:
        features = {name: column.feature() for name, column in self.numeric.items()}
        for name, levels in self.categorical.items():
            # This scale gives a category's centred indicators an L2 norm of 1.
            scale = float(np.linalg.norm(np.eye(len(levels))[0] - 1 / len(levels)))
            features[name] = Feature.model_construct(kind="category", levels=dict.fromkeys(levels, ()), scale=scale)
        return features

    @model_validator(mode="after")
    def _columns_are_distinct(self) -> Self:
        if not self.numeric and not self.categorical:
            raise ValueError("a table needs numeric or categorical columns")
        if both := set(self.numeric) & set(self.categorical):
            raise ValueError(f"'{min(both)}' is both numeric and categorical")
        for name, categories in self.categorical.items():
            if len({category.casefold() for category in categories}) < len(categories):
                raise ValueError(f"'{name}' lists a category twice")
        return self


class TableReader(Reader):
    spec: TableModality

    def parse(self) -> None:
        self.clamp = self.spec.clamp

    def features(self, groups: Sequence[np.ndarray], assets: Path, cache: Path | None) -> Features:
        """Each column's newest value, or the mean of those of one date. A missing value becomes the centre."""
        rows = np.concatenate([np.zeros(0, int), *groups])
        owner = np.arange(len(groups)).repeat([len(group) for group in groups])

        def by_sample(combine: np.ufunc, values: np.ndarray) -> np.ndarray:
            combine.at(combined := np.zeros((len(groups), *values.shape[1:])), owner, values.astype(float))
            return combined

        values, days = (
            self.measured.values[rows],
            self.keys["date"].rank(method="dense").fillna(0).to_numpy()[rows, None],
        )
        known = ~np.isnan(values)
        newest = known & (days == by_sample(np.maximum, np.where(known, days, 0))[owner])
        means = by_sample(np.add, np.where(newest, values, 0)) / np.maximum(by_sample(np.add, newest), 1)
        widths = [len(feature.inputs(name)) for name, feature in self.spec.features().items()]
        present = by_sample(np.add, known[:, np.cumsum(widths) - widths])
        count, outside = present.sum(axis=1), by_sample(np.add, self.measured.out_of_range[rows].sum(axis=1))
        # One impossible value makes the row's others suspect, so it costs more than a blank.
        quality = np.column_stack([(present > 0).mean(axis=1), (count / np.maximum(count + outside, 1)) ** 2])
        samples = zip(means / np.sqrt(len(widths)), quality, strict=True)
        return [sample if any_ else None for sample, any_ in zip(samples, count, strict=True)], self.problems()


SETTINGS, READER = TableModality, TableReader
