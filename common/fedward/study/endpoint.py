"""What a study predicts: a yes or no, or the time to an event."""

from itertools import combinations
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, model_validator

from fedward.plugins import found_in
from fedward.study.mapping import Text
from fedward.study.settings import Settings

EVENT_TIME, LABEL = "event_time", "label"
# The rules that read their outcome from columns, and so need no visits.
COLUMN_RULES = (EVENT_TIME, LABEL)
# Why follow-up ended.
CENSORED, EVENT, COMPETING = 0, 1, 2
Days = Annotated[int, Field(ge=1, le=36_500)]


class Endpoint(Settings):
    """A label rule by name. The other keys are those of the column rules; every stored study has them."""

    rule: str = EVENT_TIME
    # A yes/no column.
    label: str | None = None
    # The columns that say when follow-up ended, on the visits' time axis, and why.
    time: str | None = None
    status: str | None = None
    event: tuple[Text, ...] = Field(("1", "yes", "true"), min_length=1)
    censored: tuple[Text, ...] = ("0", "no", "false")
    # Events after which the event cannot happen, such as death from another cause.
    competing: tuple[Text, ...] = ()
    horizon: Days | None = None
    horizons: tuple[Days, ...] = Field((), max_length=8)
    event_name: str = "the event"

    def columns(self) -> list[str]:
        return [column for column in (self.label, self.time, self.status) if column]

    def check(self) -> None:
        """Raise ValueError unless the keys suit the rule."""
        if self.columns() or self.competing or self.horizon or self.horizons:
            raise ValueError(f"the rule '{self.rule}' takes no label, time, status, competing or horizon")

    @model_validator(mode="after")
    def _complete(self) -> Self:
        self.check()
        for first, second in combinations(("event", "censored", "competing"), 2):
            if both := set(getattr(self, first)) & set(getattr(self, second)):
                raise ValueError(f"'{min(both)}' is under both {first} and {second}")
        if self.horizon and self.horizons:
            raise ValueError("give horizon or horizons, and not both")
        if list(self.horizons) != sorted(set(self.horizons)):
            raise ValueError("horizons must rise, each in days")
        return self


def rules() -> dict[str, Any]:
    """Every `fedward.outcomes.rule.Rule` class, by its name in a study file."""
    folders = sorted(Path(__file__).parents[1].glob("diseases/*/outcomes"))
    packages = [*(f"fedward.diseases.{folder.parent.name}.outcomes" for folder in folders), "fedward.outcomes"]
    return {name: rule for at in packages for found in found_in(at, "RULES").values() for name, rule in found.items()}


def _of_its_rule(given: Any) -> Any:
    given = {"rule": given} if isinstance(given, str) else given
    if not isinstance(given, dict):
        return given
    if (name := str(given.get("rule", LABEL if LABEL in given else EVENT_TIME))) not in rules():
        raise ValueError(f"'{name}' is none of {', '.join(rules())}")
    return rules()[name].settings.model_validate(given | {"rule": name})


class Labelled(Settings):
    endpoint: Annotated[SerializeAsAny[Endpoint], BeforeValidator(_of_its_rule)]

    @property
    def horizons(self) -> tuple[int, ...]:
        """In days. A yes/no outcome has none."""
        return (self.endpoint.horizon,) if self.endpoint.horizon else self.endpoint.horizons

    def wording(self) -> dict[str, Any]:
        """What a rule's words may name."""
        *earlier, last = map(str, self.horizons or [""])
        return dict(self.endpoint) | {"horizons": f"{', '.join(earlier)} and {last}" if earlier else last}

    def label_rule(self) -> str:
        return rules()[self.endpoint.rule].in_words(self)

    @model_validator(mode="before")
    @classmethod
    def _modalities_have_a_label_column(cls, given: Any) -> Any:
        return {"endpoint": {LABEL: LABEL}} | given if isinstance(given, dict) and given.get("modalities") else given
