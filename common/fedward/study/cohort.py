"""The part of a horizontal study that turns a visit table into labelled windows."""

import math
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, TypeAdapter, field_validator, model_validator

from fedward.study.endpoint import COLUMN_RULES
from fedward.study.mapping import Text
from fedward.study.settings import Settings
from fedward.study.subgroups import Subgrouped

PATIENT = "patient_id"
TIME = "visit_date"
# No input lies more than this many scales from its centre.
CLAMP = 5.0
# Beside a simulated site's visits under `deal_by: window`: the keys of the windows in its partition.
DEALT_WINDOWS = "dealt-windows.parquet"

MOST_RATIOS = 16
Direction = Literal["raises", "lowers"]
_CODES = TypeAdapter(list[Text])
_SIGNS = {"raises": 1, "lowers": -1, None: 0}


class Input(NamedTuple):
    """One input of the model. Adversarial training (PGD) perturbs only the continuous ones."""

    name: str
    continuous: bool
    # 1 if it is expected to raise the risk, -1 to lower it.
    sign: int = 0
    # Whether the linear path also reads its mean over the window.
    averaged: bool = True


class Feature(Settings):
    """One column of a table, or one worked out from it. Its centre and scale are public, never from data."""

    kind: Literal["number", "binary", "category"] = "number"
    # A typical value. For a binary feature, the typical share of yes, or of the second level.
    centre: float = 0.0
    # A typical distance from the centre. With `log`, in natural-log units.
    scale: float = Field(1.0, gt=0)
    # Use log(value + offset).
    log: bool = False
    offset: float = Field(0.0, ge=0)
    # Values outside are refused as errors.
    range: tuple[float, float] | None = None
    # Units that a site's mapping may name, each with the factor that gives the study's unit.
    units: dict[str, float] = Field(default_factory=dict)
    # Each level with its other spellings, and each level's typical share.
    levels: dict[Text, tuple[Text, ...]] = Field(default_factory=dict, max_length=64)
    shares: dict[Text, Annotated[float, Field(ge=0, le=1)]] = Field(default_factory=dict)
    # The column must exist, and a visit with no value of its own in it is not scored.
    required: bool = False
    # What a visit without a value gets: the last one, the last one plus the years since, or the centre.
    fill: Literal["last", "years", "centre"] = "last"
    # Not read, but worked out: days since the previous visit, or the change in the feature `of`.
    derive: Literal["interval", "change"] | None = None
    of: str | None = None
    # Add an input that is 1 where the value is still unknown after `fill`.
    indicate_missing: bool = False
    # What published studies say that a higher value, a yes or each level does to the risk. Training starts there.
    expect: Direction | dict[Text, Direction] | None = None
    # Whether the linear path reads its mean over the window, beside its value at the index visit.
    window_mean: bool = True

    @field_validator("levels", mode="before")
    @classmethod
    def _levels_may_be_a_list(cls, given: Any) -> Any:
        return dict.fromkeys(_CODES.validate_python(given), ()) if isinstance(given, list) else given

    def inputs(self, name: str) -> list[Input]:
        """The model's inputs from this column. A category has one for each level. The indicator comes last."""
        by_level = self.expect if isinstance(self.expect, dict) else {}
        expected = {f"{name}={level}": by_level.get(level) for level in self.levels}
        if self.kind != "category":
            expected = {name: None if isinstance(self.expect, dict) else self.expect}
        found = [Input(key, self.kind == "number", _SIGNS[way], self.window_mean) for key, way in expected.items()]
        return [*found, Input(f"{name} missing", False, averaged=False)] if self.indicate_missing else found

    def limits(self) -> tuple[float, float]:
        return self.range or (0 if self.log else -math.inf, math.inf)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        allowed = {"number": (0,), "binary": (0, 2), "category": range(2, 65)}[self.kind]
        if len(self.levels) not in allowed:
            raise ValueError("a category needs two or more levels, a binary feature two or none, and a number none")
        if unknown := set(self.shares) - set(self.levels):
            raise ValueError(f"shares: '{min(unknown)}' is not one of the levels")
        if self.expect and isinstance(self.expect, dict) != (self.kind == "category"):
            raise ValueError("expect: a category gives raises or lowers by level, and any other feature gives one")
        if isinstance(self.expect, dict) and (unknown := set(self.expect) - set(self.levels)):
            raise ValueError(f"expect: '{min(unknown)}' is not one of the levels")
        spellings = [name for level, names in self.levels.items() for name in {n.lower() for n in (level, *names)}]
        if twice := {name for name in spellings if spellings.count(name) > 1}:
            raise ValueError(f"levels: '{min(twice)}' belongs to two levels")
        if self.kind != "number" and (self.log or self.derive or self.range or self.units or self.fill == "years"):
            raise ValueError("log, derive, range, units and `fill: years` are for numbers")
        if self.kind == "number" and not {"centre", "scale"} <= self.model_fields_set:
            raise ValueError("a number needs a centre and a scale, from clinical knowledge and not from the data")
        if self.log and self.centre + self.offset <= 0:
            raise ValueError("with log, centre + offset must be above 0")
        if self.range and not self.range[0] <= self.centre <= self.range[1]:
            raise ValueError("the centre must lie within the range")
        if (self.derive == "change") != (self.of is not None):
            raise ValueError("`derive: change` and `of` go together")
        return self


class Criterion(Settings):
    """What a feature must be at the index visit. An unknown value fails."""

    min: float | None = None
    max: float | None = None
    one_of: tuple[Text, ...] = ()


def outside_criterion(feature: str) -> str:
    """The reason for an exclusion, in `check` and in a description."""
    return f"{feature} is unknown or outside the inclusion criteria"


class Cohort(Subgrouped):
    window: int = Field(12, ge=1, le=64)
    # Headers for this study's columns, where they differ from the names. A site's mapping overrides them.
    columns: dict[str, Text] = Field(default_factory=dict)
    # Whether visit_date and the other times are calendar dates or day numbers. `none` is one row a patient.
    time_axis: Literal["date", "day", "none"] = "date"
    # The visits that get a risk: each but a patient's first, all, or only the first.
    index_visits: Literal["later", "all", "first"] = "later"
    features: dict[str, Feature] = Field(default_factory=dict, max_length=256)
    include: dict[str, Criterion] = Field(default_factory=dict)
    # The features whose odds or hazard ratios are fitted, each adjusted for the others.
    ratios: tuple[str, ...] = ()

    def inputs(self) -> list[Input]:
        """The columns of `Samples.rows`, in order."""
        found = [column for name, feature in self.features.items() for column in feature.inputs(name)]
        return [column._replace(averaged=False) for column in found] if self.time_axis == "none" else found

    def feature_levels(self) -> dict[str, list[str] | None]:
        return {
            name: None if f.kind == "number" else [*(f.levels or ("no", "yes"))] for name, f in self.features.items()
        }

    @model_validator(mode="after")
    def _ratios_are_of_a_few_features(self) -> Self:
        if unknown := set(self.ratios) - set(self.features):
            raise ValueError(f"ratios: '{min(unknown)}' is not a feature of this study")
        if len(set(self.ratios)) < len(self.ratios):
            raise ValueError("ratios: a feature is listed twice")
        if sum(max(1, len(self.features[name].levels) - 1) for name in self.ratios) > MOST_RATIOS:
            raise ValueError(f"ratios: more than {MOST_RATIOS} would drown in noise. Each level but the first is one")
        return self

    @model_validator(mode="after")
    def _one_row_has_no_history(self) -> Self:
        if self.time_axis != "none":
            return self
        if self.endpoint.rule not in COLUMN_RULES:
            raise ValueError(f"endpoint: the rule '{self.endpoint.rule}' needs dated visits, and time_axis is none")
        if (self.window, self.index_visits) != (1, "all"):
            raise ValueError("time_axis: none has one row a patient, so it takes no window or index_visits")
        if derived := [name for name, feature in self.features.items() if feature.derive]:
            raise ValueError(f"features.{derived[0]}: derive needs dated visits, and time_axis is none")
        return self

    @model_validator(mode="after")
    def _names_fit(self) -> Self:
        if barred := {PATIENT, TIME, *self.endpoint.columns()} & set(self.features):
            raise ValueError(f"features: '{barred.pop()}' is an id, a time or the outcome, and cannot be a feature")
        for name, feature in self.features.items():
            source = self.features.get(feature.of or "")
            if feature.of and (source is None or source.kind != "number" or source.derive):
                raise ValueError(f"features.{name}: '{feature.of}' is not a number that this study reads")
        for name, criterion in self.include.items():
            if name not in self.features:
                raise ValueError(f"include: '{name}' is not a feature of this study")
            levels, bounded = self.features[name].levels, (criterion.min, criterion.max) != (None, None)
            if bounded == bool(levels) or bool(criterion.one_of) != bool(levels) or set(criterion.one_of) - set(levels):
                needed = f"one_of, from {', '.join(levels)}" if levels else "min or max"
                raise ValueError(f"include.{name}: give {needed}")
        return self
