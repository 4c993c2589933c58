"""The experiment file: arms to compare, over seeds."""

import itertools
import json
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from fedward.study.load import load_study, presets
from fedward.study.schema import Study
from fedward.study.settings import Settings, read_yaml

Method = Literal["logistic_regression", "random_forest", "xgboost", "mlp"]
# The one key of a grid that is no study setting: the Dirichlet concentration with which patients are partitioned.
ALPHA = "alpha"
MAX_ARMS = 200


class Arm(Settings):
    """A federated run, or a `baseline` without privacy on the first arm's splits."""

    set: dict[str, Any] = Field({})
    grid: dict[str, list[Any]] = Field({})
    # Take the model, training and privacy from this preset, and the cohort and its split from the experiment's study.
    recipe: str | None = None
    baseline: Method | None = None
    train_on: Literal["pooled", "each_site", "each_modality"] = "pooled"

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.baseline and (self.set or self.grid or self.recipe):
            raise ValueError("a baseline takes no set, grid or recipe")
        if not self.baseline and self.train_on != "pooled":
            raise ValueError("train_on needs a baseline")
        if not all(self.grid.values()):
            raise ValueError("each key of a grid needs at least one value")
        return self


class Scale(Settings):
    seeds: tuple[int, ...] = Field((0, 1, 2, 3, 4), min_length=1, max_length=100)
    sites: int | None = Field(None, ge=1)
    # Of the synthetic cohort.
    patients: int | None = Field(None, ge=1)
    set: dict[str, Any] = Field({})


class Experiment(Scale):
    title: str
    study: str
    # The generator to use when no data is given.
    synthetic: str | None = None
    variant: str = Field("", pattern=r"^[a-z]*$")
    # The column that names each patient's site, in place of a Dirichlet partition.
    site_column: str | None = None
    arms: dict[str, Arm] = Field(min_length=1)
    # What `--reduced` changes. Its `set` is added to the experiment's.
    reduced: Scale = Scale(seeds=(0,))

    @model_validator(mode="after")
    def _comparable(self) -> Self:
        if next(iter(self.arms.values())).baseline:
            raise ValueError("the first arm is the reference, and must be a federated run")
        if len(set(self.seeds)) < len(self.seeds) or min(self.seeds) < 0:
            raise ValueError("seeds must be distinct, and at least 0")
        dealt = any(ALPHA in arm.set | arm.grid | self.set for arm in self.arms.values())
        if self.site_column and (self.sites or dealt):
            raise ValueError(f"site_column names the sites, so it takes no sites or {ALPHA}")
        return self

    @classmethod
    def read(cls, path: Path, *, reduced: bool = False) -> Self:
        fields = read_yaml(path)
        full = cls.parse(fields, path)
        if reduced:
            fields |= full.reduced.model_dump(exclude_none=True) | {"set": full.set | full.reduced.set}
        return cls.parse(
            fields | {"study": full.study if full.study in presets() else str(path.parent / full.study)}, path
        )

    def expanded(self) -> dict[str, Arm]:
        """With an arm for each point of each grid."""
        arms = {}
        for name, arm in self.arms.items():
            for values in itertools.islice(itertools.product(*arm.grid.values()), MAX_ARMS + 1):
                label = ", ".join(value if isinstance(value, str) else json.dumps(value) for value in values)
                point = dict(zip(arm.grid, values, strict=True))
                arms[f"{name} {label}".strip()] = arm.model_copy(update={"set": arm.set | point, "grid": {}})
        return arms

    def study_of(self, arm: Arm, seed: int) -> Study:
        changes = self.set | arm.set | {"seed": seed}
        overrides = [f"{key}={json.dumps(value)}" for key, value in changes.items() if key != ALPHA]
        return load_study(self.study, overrides, recipe=arm.recipe)
