"""The groups of patients for whom a study reports its test results apart."""

from itertools import pairwise
from typing import Self

from pydantic import Field, model_validator

from fedward.study.endpoint import Labelled
from fedward.study.mapping import Text
from fedward.study.settings import Name, Settings

UNKNOWN = "unknown"
MOST_LEVELS = 12
_KEY_COLUMNS = {"patient_id", "visit_date", "date", "sample", "label", "days", "status"}


class Subgroup(Settings):
    """A number with `cuts`, or a category with `levels`. With neither, it is a yes/no column or a feature's levels."""

    # Each starts a band.
    cuts: tuple[float, ...] = Field((), max_length=MOST_LEVELS - 1)
    # Each level with its other spellings.
    levels: dict[Text, tuple[Text, ...]] = Field(default_factory=dict, max_length=MOST_LEVELS)

    def names(self) -> list[str]:
        if not self.cuts:
            return list(self.levels) or ["no", "yes"]
        between = [f"{low:g} to under {high:g}" for low, high in pairwise(self.cuts)]
        return [f"under {self.cuts[0]:g}", *between, f"{self.cuts[-1]:g} or more"]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.cuts and self.levels:
            raise ValueError("give cuts or levels, and not both")
        if list(self.cuts) != sorted(set(self.cuts)):
            raise ValueError("cuts must rise")
        if len(self.levels) == 1:
            raise ValueError("give two or more levels")
        spellings = [name for level, names in self.levels.items() for name in {n.lower() for n in (level, *names)}]
        if twice := {name for name in spellings if spellings.count(name) > 1}:
            raise ValueError(f"levels: '{min(twice)}' belongs to two levels")
        return self


class Subgrouped(Labelled):
    # By a feature, or by another column of the table that has the outcome.
    subgroups: dict[Name, Subgroup] = Field(default_factory=dict, max_length=4)

    def feature_levels(self) -> dict[str, list[str] | None]:
        """The levels of each of the study's features. A number has None."""
        return {}

    def subgroup_levels(self) -> dict[str, list[str]]:
        """`Samples.subgroups` has places in these lists."""
        features = self.feature_levels()
        named = {name: features.get(name) or subgroup.names() for name, subgroup in self.subgroups.items()}
        return {name: [*(level for level in own if level.lower() != UNKNOWN), UNKNOWN] for name, own in named.items()}

    @model_validator(mode="after")
    def _subgroups_fit_their_columns(self) -> Self:
        features = self.feature_levels()
        for name, subgroup in self.subgroups.items():
            if name in {*_KEY_COLUMNS, *self.endpoint.columns()}:
                raise ValueError(f"subgroups: '{name}' is an id, a time or the outcome")
            if name in features and features[name] is None and not subgroup.cuts:
                raise ValueError(f"subgroups.{name}: this feature is a number, so give its cuts")
            if name in features and features[name] is not None and (subgroup.cuts or subgroup.levels):
                raise ValueError(f"subgroups.{name}: this feature has its own levels, so write `{name}: {{}}`")
            if len(features.get(name) or ()) > MOST_LEVELS:
                raise ValueError(f"subgroups.{name}: this feature has more than {MOST_LEVELS} levels")
        return self
