"""From visits to a model's inputs. Each row comes from its own visit and the patient's earlier ones."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from fedward.data.timeline import Timeline, at
from fedward.inputs import columns
from fedward.outcomes.rule import Columns, Visits
from fedward.study.cohort import CLAMP, Cohort, Feature

_DAYS_A_YEAR = 365.25


def observed(study: Cohort, visits: Visits) -> Columns:
    """Each feature at each visit, NaN where the visit has no value of its own."""
    line, absent = visits.line, np.full(len(visits.line), np.nan)
    values = {}
    for name, feature in study.features.items():
        if feature.derive == "interval":
            values[name] = line.day - line.previous(line.day)
        elif feature.derive == "change":
            source = visits.values.get(str(feature.of), absent)
            values[name] = source - line.previous(at(source, line.latest(~np.isnan(source))))
        else:
            values[name] = visits.values.get(name, absent)
    return values


def filled(feature: Feature, values: np.ndarray, line: Timeline) -> np.ndarray:
    if feature.derive or feature.fill == "centre":
        return values
    latest = line.latest(~np.isnan(values))
    return at(values, latest) + ((line.day - line.day[latest]) / _DAYS_A_YEAR if feature.fill == "years" else 0)


def scaled(study: Cohort, values: Columns) -> np.ndarray:
    """float32 [visits, inputs]. What is still unknown becomes 0, the centre."""
    rows = np.empty((len(next(iter(values.values()))), len(study.inputs())), np.float32)
    scaled = (_inputs(feature, values[name]) for name, feature in study.features.items())
    for place, column in enumerate(chain.from_iterable(scaled)):
        rows[:, place] = np.nan_to_num(column)
    return rows


def _inputs(feature: Feature, values: np.ndarray) -> Iterator[np.ndarray]:
    yield from columns.scaled(feature, values, clamp=CLAMP)
    if feature.indicate_missing:
        yield np.isnan(values)
