"""The part of a study that says which modalities exist and how each is read.

Every number here is public, so one patient's features never depend on another patient. Paths to backbones, word
vectors and references are opened only by the coordinator, at enrolment: a site validates a study without them.
"""

import math
from collections import Counter
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, model_validator

from fedward.plugins import found_in
from fedward.study.cohort import Feature
from fedward.study.endpoint import COLUMN_RULES
from fedward.study.settings import Name, Settings
from fedward.study.subgroups import Subgrouped

QUALITY_INDICATORS = 2
MAX_SAMPLE_BYTES = 32
KINDS = "fedward.inputs.kinds"
_KEY_COLUMNS = {"patient_id", "date", "label", "time", "text", "path"}


class Measurement(Settings):
    """A numeric column: a typical value, a typical spread, and the range outside which a value is an error."""

    centre: float
    scale: float = Field(gt=0)
    min: float | None = None
    max: float | None = None

    def feature(self) -> Feature:
        limits = -math.inf if self.min is None else self.min, math.inf if self.max is None else self.max
        return Feature.model_construct(centre=self.centre, scale=self.scale, range=limits)

    @model_validator(mode="after")
    def _centre_in_range(self) -> Self:
        if (self.min is not None and self.centre < self.min) or (self.max is not None and self.centre > self.max):
            raise ValueError("centre must lie between min and max")
        return self


class Modality(Settings):
    """The settings of one kind of modality."""

    if TYPE_CHECKING:  # each kind declares it, since the order of the stored keys follows the declarations
        kind: str

    def features(self) -> dict[str, Feature]:
        """The columns that are read as numbers or categories."""
        return {}

    def columns(self) -> list[str]:
        """Every column that its table needs besides the keys."""
        return list(self.features())

    def shape(self) -> tuple[int, ...]:
        """Of one sample's input to the network."""
        return (sum(len(feature.inputs(name)) for name, feature in self.features().items()),)


def _of_its_kind(given: Any) -> Any:
    if not isinstance(given, dict):
        return given
    kinds = found_in(KINDS, "SETTINGS")
    if (kind := str(given.get("kind"))) not in kinds:
        raise ValueError(f"kind must be one of {', '.join(kinds)}")
    return kinds[kind].model_validate(given)


AnyModality = Annotated[SerializeAsAny[Modality], BeforeValidator(_of_its_kind)]


class Modalities(Subgrouped):
    modalities: dict[Name, AnyModality] = Field(default_factory=dict, max_length=16)
    # A column that tells a patient's samples apart, such as `eye`.
    sample_key: Name | None = None

    def spans(self) -> dict[str, slice]:
        """Where each modality lies in a horizontal study's row. After them all comes a 1 for each that is present."""
        ends = list(accumulate(math.prod(modality.shape()) for modality in self.modalities.values()))
        return {name: slice(*span) for name, span in zip(self.modalities, pairwise([0, *ends]), strict=True)}

    def row_width(self) -> int:
        return sum(math.prod(modality.shape()) + 1 for modality in self.modalities.values())

    @model_validator(mode="after")
    def _columns_are_free(self) -> Self:
        if self.modalities and self.endpoint.rule not in COLUMN_RULES:
            raise ValueError("endpoint: with modalities it is a label, or a time and a status, in the labels table")
        if self.sample_key in {*_KEY_COLUMNS, *self.endpoint.columns()}:
            raise ValueError(f"sample_key: the column '{self.sample_key}' has another meaning")
        for name, modality in self.modalities.items():
            columns = ["patient_id", "date", self.sample_key, *modality.columns()]
            if taken := [column for column, count in Counter(columns).items() if count > 1]:
                raise ValueError(f"modalities.{name}: the column '{taken[0]}' is a key, so it cannot be an input")
        return self
