"""A horizontal site's files: the visit table, and tables on their own dates beside it."""

from collections.abc import Sequence
from pathlib import Path

from fedward.data.cells import WORKBOOKS
from fedward.data.findings import Problems
from fedward.data.source import Source
from fedward.data.table import Table
from fedward.errors import FedwardError
from fedward.inputs import subgroups
from fedward.outcomes.rule import VISITS, Rule
from fedward.study.cohort import PATIENT, TIME, Cohort
from fedward.study.endpoint import rules
from fedward.study.mapping import Mapping


class VisitSource(Source):
    """`data` is the visit table, or a folder in which each table is named for what it holds."""

    suffixes = (".csv", ".tsv", *WORKBOOKS)

    def __init__(self, study: Cohort, data: Path, mapping: Mapping, *, labelled: bool) -> None:
        super().__init__(data, mapping.model_copy(update={"columns": study.columns | mapping.columns}))
        rule: Rule = rules()[study.endpoint.rule](study, labelled=labelled)
        self.rule, features = rule, study.features
        # The features that are read from a column as they stand.
        self.measured = [name for name in features if not features[name].derive and name not in rule.features]
        self.grouping = subgroups.own_columns(study) if labelled else {}
        self.dated = study.time_axis != "none"
        if not self.dated and data.is_dir() and not super().find(VISITS) and (path := super().find("patients")):
            entry = mapping.entry("patients").model_copy(update={"file": path.name})
            mapping = mapping.model_copy(update={"tables": {VISITS: entry}})
            self.mapping = self.mapping.model_copy(update={"tables": mapping.tables})
        if not (visits := super().find(VISITS) if data.is_dir() else data):
            raise FedwardError(f"{data} holds no visits.csv or visits.xlsx. Give the visit table's own path as --data.")
        self.files = {VISITS: visits}
        for name in dict.fromkeys([*rule.tables, *(name for name in mapping.tables if name != VISITS)]):
            stated = mapping.entry(name)
            if data.is_dir() and (path := super().find(name)):
                self.files[name] = path
            elif stated.file:
                self.files[name] = data.parent / stated.file
            elif stated.sheet and visits.suffix.lower() in WORKBOOKS:
                self.files[name] = visits
            elif name in mapping.tables:
                advice = f"Give its `file`, or its `sheet` in {visits}."
                raise FedwardError(f"The mapping's table '{name}' was not found. {advice}")

    def find(self, name: str) -> Path | None:
        return self.files.get(name)

    def settings(self, name: str) -> Mapping:
        """The top level's `sheet` is the visit table's alone."""
        own = {} if name == VISITS else {"sheet": self.mapping.entry(name).sheet}
        return super().settings(name).model_copy(update=own)

    def times(self, name: str) -> Sequence[str]:
        """Names for a table's date column, the preferred one first."""
        if not self.dated:
            return []
        return [TIME] if name == VISITS else [self.rule.tables.get(name, f"{name}_date"), "date"]

    def columns(self, name: str) -> list[str]:
        own = [*self.rule.columns(), *self.grouping] if name == VISITS else []
        return [PATIENT, *self.times(name), *own, *([] if name in self.rule.events else self.measured)]

    def tables(self, problems: Problems) -> dict[str, Table]:
        required = {name: [PATIENT] for name in self.files} | {VISITS: [PATIENT, *self.times(VISITS)]}
        return {name: self.table(name, required[name], self.columns(name), problems) for name in self.files}
