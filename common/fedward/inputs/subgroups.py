"""Each sample's place among the levels of the study's subgroups."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from fedward.inputs import columns
from fedward.study.cohort import Feature
from fedward.study.subgroups import Subgrouped

if TYPE_CHECKING:
    from fedward.data.table import Table

# Before a subgroup's name, in the columns of `Labels.frame`.
_PREFIX = "subgroup:"


def own_columns(study: Subgrouped) -> dict[str, Feature]:
    """How to read the subgroups that are no features."""
    features = study.feature_levels()
    return {
        name: Feature.model_construct(
            kind="number" if subgroup.cuts else "category" if subgroup.levels else "binary", levels=subgroup.levels
        )
        for name, subgroup in study.subgroups.items()
        if name not in features
    }


def places(study: Subgrouped, values: Mapping[str, np.ndarray]) -> np.ndarray | None:
    """For `Samples.subgroups`, from each column as `columns.read` gives it. No value is the last level, unknown."""
    found = []
    for name, levels in study.subgroup_levels().items():
        subgroup, given = study.subgroups[name], values[name]
        stated = study.feature_levels().get(name) or subgroup.names()
        place = np.array([levels.index(level) if level in levels else len(levels) - 1 for level in stated])
        index = np.searchsorted(subgroup.cuts, given, side="right") if subgroup.cuts else np.nan_to_num(given)
        found.append(np.where(np.isnan(given), len(levels) - 1, place[index.astype(int)]))
    return np.column_stack(found).astype(np.int8) if found else None


def absent(names: list[str]) -> list[str]:
    """A note for `check`."""
    return [f"No column for the subgroup {name}: every patient counts as unknown there." for name in names]


def in_labels(study: Subgrouped, table: "Table") -> dict[str, np.ndarray]:
    """Further columns for `Labels.frame`."""
    values = {
        name: columns.read(table, name, feature, out_of_range="refuse")
        if name in table
        else np.full(len(table), np.nan)
        for name, feature in own_columns(study).items()
    }
    found = places(study, values)
    return {} if found is None else {_PREFIX + name: own for name, own in zip(values, found.T, strict=True)}


def of_labels(labels: pd.DataFrame) -> np.ndarray | None:
    named = [column for column in labels if str(column).startswith(_PREFIX)]
    return labels[named].to_numpy(np.int8) if named else None
