"""Dividing a horizontal site's tables among simulated sites."""

from pathlib import Path

import numpy as np
import pandas as pd

from fedward.data.codes import is_in
from fedward.data.findings import Problems
from fedward.data.table import Table
from fedward.files import write_atomic
from fedward.inputs.visits.files import PATIENTS, VisitSource
from fedward.location import Data
from fedward.outcomes.rule import VISITS, read_days
from fedward.study.cohort import PATIENT, TIME, Cohort
from fedward.study.mapping import Mapping


def patient_column(study: Cohort, data: Data, mapping: Mapping, column: str) -> dict[str, str]:
    """Each patient's value in a column of the table of patients, or else at the first visit that has one."""
    source = VisitSource(study, data, mapping, labelled=False)
    if PATIENTS in source.names and column in (table := source.table(PATIENTS, [PATIENT], [column])):
        return first_values(table, column)
    table = source.table(source.main, [PATIENT, *source.times(source.main)], [column])
    return first_values(table, column, read_days(table, TIME, study) if source.dated else 0)


def first_values(table: Table, column: str, day: np.ndarray | int = 0) -> dict[str, str]:
    table.require([column])
    ids, value = table.ids(PATIENT), table.text(column)
    stated = pd.DataFrame({"id": ids, "day": day, "value": value})[value != ""].sort_values(["day", "value"])
    unstated = (~is_in(ids, stated["id"]) & ~ids.duplicated()).to_numpy()
    table.flag(unstated, column, "and no other row gives this patient's value")
    table.problems.raise_any()
    return stated.groupby("id")["value"].first().to_dict()


def write_shards(
    study: Cohort, data: Data, mapping: Mapping, sites: dict[str, str], folders: dict[str, Path]
) -> dict[str, tuple[Path, Mapping]]:
    """Write each site's own patients into its folder. Returns what `read_windows` needs there, by site."""
    entries, source = {}, VisitSource(study, data, mapping, labelled=True)
    for name, table in source.with_features(source.tables(Problems()), []).items():
        site = table.ids(PATIENT).map(sites).to_numpy()
        table.problems.raise_any()
        for own, folder in folders.items():
            write_atomic(folder / f"{name}.csv", table.frame[site == own].to_csv(index=False), secret=True)
        columns = {column: column for column in table.headers}
        entries[name] = table.settled().model_copy(update={"file": f"{name}.csv", "columns": columns})
    years, days = ({c: span[:2] for c, span in source.timed.items() if span.in_days == each} for each in (False, True))
    shared = Mapping(tables=entries, years_between=years, days_between=days)
    return {site: (folder / f"{VISITS}.csv", shared) for site, folder in folders.items()}
