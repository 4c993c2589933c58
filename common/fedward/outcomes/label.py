"""A yes/no column that holds the label."""

from typing import TYPE_CHECKING

import numpy as np

from fedward.outcomes.rule import VISITS, Columns, Outcome, Rule, Visits
from fedward.study.endpoint import LABEL, Endpoint

if TYPE_CHECKING:
    from fedward.data.table import Table


class LabelEndpoint(Endpoint):
    def check(self) -> None:
        if not self.label or self.time or self.status or self.horizon or self.horizons or self.competing:
            raise ValueError("give a label column alone, or time, status and horizons")
        if any(getattr(self, key) != Endpoint.model_fields[key].default for key in ("event", "censored")):
            raise ValueError("a label is yes or no. A site gives its own codes under `codes` in its mapping")


class Label(Rule):
    settings = LabelEndpoint
    words = "The label is 1 where the column {label} says yes."

    def columns(self) -> list[str]:
        return self.study.endpoint.columns() if self.labelled else []

    def parse(self, tables: dict[str, "Table"], notes: list[str]) -> Columns:
        tables[VISITS].require(self.columns())
        return {column: tables[VISITS].yes_no(column) for column in self.columns()}

    def outcome(self, visits: Visits) -> Outcome:
        label = visits.values[self.columns()[0]]
        return Outcome(label == 1, {"the label is blank": np.isnan(label)})


RULES = {LABEL: Label}
