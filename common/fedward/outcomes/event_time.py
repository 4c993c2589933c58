"""The time to an event, from columns that say when follow-up ended and why."""

from typing import TYPE_CHECKING

import numpy as np

from fedward.outcomes.follow_up import timed
from fedward.outcomes.rule import VISITS, Columns, Outcome, Rule, Visits, read_days
from fedward.study.cohort import PATIENT
from fedward.study.endpoint import CENSORED, COMPETING, EVENT, EVENT_TIME, Endpoint, Labelled

if TYPE_CHECKING:
    from fedward.data.table import Table


class TimedEndpoint(Endpoint):
    def check(self) -> None:
        if not (self.time and self.status and (self.horizon or self.horizons)):
            raise ValueError("an event-time endpoint needs time, status and horizons (in days)")
        if self.label or self.time == self.status:
            raise ValueError("an event-time endpoint has two columns, time and status, and no label")


def read_status(table: "Table", endpoint: Endpoint) -> np.ndarray:
    """CENSORED, EVENT or COMPETING for each row, and NaN where it is blank."""
    kinds = {EVENT: endpoint.event, CENSORED: endpoint.censored, COMPETING: endpoint.competing}
    meaning = {code: kind for kind, codes in kinds.items() for code in codes}
    places = table.categories(str(endpoint.status), dict.fromkeys(meaning, ()))
    return np.array([*meaning.values(), np.nan])[np.nan_to_num(places, nan=-1).astype(int)]


class EventTime(Rule):
    settings = TimedEndpoint
    words = (
        "The risk is that of {event_name} within {horizons} days. Follow-up that ends sooner without it is censored."
    )

    @classmethod
    def in_words(cls, study: Labelled) -> str:
        codes = ", ".join(study.endpoint.competing)
        competing = f" The status {codes} is a competing event, after which the event cannot happen." if codes else ""
        return super().in_words(study) + competing

    def columns(self) -> list[str]:
        return self.study.endpoint.columns() if self.labelled else []

    def parse(self, tables: dict[str, "Table"], notes: list[str]) -> Columns:
        if not self.labelled:
            return {}
        table, (time, status) = tables[VISITS], self.columns()
        table.require([time, status])
        values = {time: read_days(table, time, self.study), status: read_status(table, self.study.endpoint)}
        for column, given in values.items():
            stated = table.frame.assign(given=given).groupby(PATIENT)["given"].transform("first").to_numpy()
            table.flag((given != stated) & ~np.isnan(given), column, "differs from an earlier row of this patient")
            values[column] = stated
        return values

    def outcome(self, visits: Visits) -> Outcome:
        end, status = (visits.values[column] for column in self.columns())
        left = end - visits.line.day
        exclusions = {"the outcome is not recorded": np.isnan(end) | np.isnan(status)}
        if self.study.time_axis == "none":  # an event on the day of entry counts
            exclusions["no follow-up"] = (left == 0) & (status == CENSORED)
        else:
            exclusions["on or after the end of follow-up"] = left <= 0
        return timed(left, status, self.study.horizons, exclusions)


RULES = {EVENT_TIME: EventTime}
