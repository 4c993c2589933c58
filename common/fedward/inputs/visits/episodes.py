"""Episodes with a start and a stop, such as treatments: which one holds at each visit."""

import numpy as np
import pandas as pd

from fedward.data.table import Table, read_table
from fedward.data.timeline import Timeline, at
from fedward.data.typed import Frame
from fedward.inputs import columns
from fedward.study.cohort import Feature
from fedward.study.mapping import Mapping

_NONE = "none"


def with_none(features: dict[str, Feature]) -> list[str]:
    """The features that can say that no episode holds."""
    return [name for name, feature in features.items() if _NONE in feature.levels]


def outside_episodes(table: Table, features: dict[str, Feature]) -> dict[str, float]:
    """The columns that the episodes give, each with its value where none holds."""
    if not (stated := table.mapping.otherwise):
        usual = with_none(features)
        if len(usual) != 1:
            example = f"`otherwise: {{{next(iter(usual or features), 'COLUMN')}: VALUE}}`"
            table.problems.add(f"{table.source}: say in the mapping what holds outside every episode, as {example}.")
            return {}
        stated = {usual[0]: _NONE}
    if others := [name for name in features if name not in stated and (table.frame[name] != "").any()]:
        table.note(f"{', '.join(others)} is not read, since the mapping's `otherwise` does not name it.")
    row = read_table(Frame("The mapping's `otherwise`", pd.DataFrame([stated])), Mapping(), problems=table.problems)
    return {
        name: columns.read(row, name, features[name], out_of_range="refuse")[0] for name in stated if name in features
    }


def at_visits(
    table: Table,
    patient: np.ndarray,
    start: np.ndarray,
    stop: np.ndarray,
    column: str,
    given: np.ndarray,
    visits: Timeline,
) -> np.ndarray:
    """Each visit's row of the table, or -1. An episode holds from its start through its stop.

    Where several hold, the one that began last counts. One with no stop ends when the patient's next begins.
    """
    usable = np.flatnonzero((patient >= 0) & ~np.isnan(start))
    line = Timeline(patient[usable], start[usable].astype(np.int64))
    order = np.lexsort([np.nan_to_num(stop[usable], nan=np.inf), line.key])
    rows, line = usable[order], line.take(order)
    together = np.diff(line.key, prepend=line.key[:1] - 1) == 0
    clash = np.zeros(len(table), bool)
    clash[rows] = together & (given[rows] != np.roll(given[rows], 1))
    table.flag(clash, column, "starts on the same day as another episode of this patient. Keep one")

    following, end = line.span(line, first=1)
    until = np.where(following < end, at(line.day, np.where(following < end, following, -1)) - 1, np.inf)
    until = np.where(np.isnan(stop[rows]), until, stop[rows])
    reach = pd.Series(until).groupby(line.patient).cummax().to_numpy()
    begin, end = line.span(visits, last=0)
    latest = np.where(begin < end, end - 1, -1)
    latest[~(at(reach, latest) >= visits.day)] = -1
    over = np.flatnonzero(at(until, latest) < visits.day)
    while len(over):  # an earlier episode still holds
        latest[over] -= 1
        over = over[until[latest[over]] < visits.day[over]]
    return np.append(rows, -1)[latest]
