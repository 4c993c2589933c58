"""The interface of every label rule. Loading a study loads the rules, so none imports pandas at its top."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from fedward.data.timeline import MAX_DAY, Timeline
from fedward.study.cohort import Cohort
from fedward.study.endpoint import Endpoint, Labelled

if TYPE_CHECKING:
    import pandas as pd

    from fedward.data.table import Table

VISITS = "visits"
Columns = dict[str, np.ndarray]
# The units that a site's mapping may name for a time.
TIME_UNITS = {"days": 1, "weeks": 7, "months": 30.4375, "years": 365.25}


@dataclass
class Visits:
    """One row a patient and day. A column is float64 with NaN where missing; a level is its position."""

    ids: "pd.Index"
    line: Timeline
    values: Columns
    # The dates in each of the rule's event tables that the site has.
    events: dict[str, Timeline] = field(default_factory=dict)


@dataclass
class Outcome:
    """For each visit: whether the event followed, the reasons to leave it out, and other events whose rate is shown."""

    event: np.ndarray
    exclusions: Columns
    rates: Columns = field(default_factory=dict)
    # For time to event, as `Samples.follow_up`.
    follow_up: np.ndarray | None = None


def read_days(table: "Table", column: str, study: Cohort, *, required: bool = False) -> np.ndarray:
    """Whole days on the study's time axis, NaN where missing."""
    if study.time_axis != "date":
        low = 0 if study.time_axis == "none" else -MAX_DAY
        return np.rint(table.numbers(column, required=required, low=low, high=MAX_DAY, units=TIME_UNITS))
    return (table.dates(column, required=required) - np.datetime64("1970-01-01")) / np.timedelta64(1, "D")


class Rule:
    """A way to label visits. Whatever it gives for a patient depends on that patient's rows alone."""

    # The rule in plain words, for the report. `{key}` stands for that key of the endpoint.
    words: ClassVar[str]
    # A subclass, if the rule has keys of its own in the study file.
    settings: ClassVar[type[Endpoint]] = Endpoint
    # Further tables that a data folder may hold, each with its date column. Those in `events` hold only dates.
    tables: ClassVar[dict[str, str]] = {}
    events: ClassVar[tuple[str, ...]] = ()
    # Features that this rule reads or works out itself.
    features: ClassVar[tuple[str, ...]] = ()

    def __init__(self, study: Cohort, *, labelled: bool) -> None:
        self.study, self.labelled = study, labelled

    @classmethod
    def in_words(cls, study: Labelled) -> str:
        return cls.words.format_map(study.wording())

    def columns(self) -> list[str]:
        """The visit table's columns that `parse` may read."""
        return []

    def parse(self, tables: dict[str, "Table"], notes: list[str]) -> Columns:
        """Those columns, a value for each row of `tables[VISITS]`."""
        return {}

    def derive(self, visits: Visits) -> Columns:
        """Features, each from its visit and earlier ones."""
        return {}

    def unscorable(self, visits: Visits) -> Columns:
        """Reasons why a visit gets no score, whatever follows it."""
        return {}

    def outcome(self, visits: Visits) -> Outcome:
        raise NotImplementedError
