"""All that `describe` releases about a block's patients: one vector a patient, with an L2 norm of at most 1.

An excluded patient adds 1 to the count of their reason. An included one adds a constant, their outcome, and their row
of Table 1. That row is scaled for a typical patient, since scaling for the worst would multiply the noise. A patient
whose row is longer than the `radius` is weighted down, and the weight that they lose is summed too, so that the
intervals can allow for it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedward.privacy.queries import Public, Query
from fedward.samples import Samples
from fedward.study.cohort import CLAMP, Feature, outside_criterion
from fedward.study.endpoint import CENSORED, COMPETING, EVENT
from fedward.study.schema import FUSION, PREDICTOR, Study, VerticalStudy

# A number counts as at most this many scales from its centre, as it does for the model.
LIMIT = CLAMP
EVENT_RATE = "event_rate"
NO_VALUE = "a required value is missing"
ONE_VISIT = "only the first visit could be used"
NO_OUTCOME = "the outcome is not known"
NO_INPUT = "no usable input"

# The weights of a variable's columns. A number's distance from its centre, in scales, has a weight of 1.
_SQUARE, _BEYOND, _BINARY, _LEVEL, _MISSING = 0.3, 2.0, 2.0, 1.5, 1.5
# The mean and the variance of the squared norm that a normal variable adds, and the deviations that the radius allows.
_NORMAL_MEAN, _NORMAL_VARIANCE, _DEVIATIONS = 1.2, 4.5, 4
# Above this ratio of patients to noise, some precision goes to a wider radius.
_AMPLE = 40
_INTERVALS = 4
# The variables that no column gives: the share of a patient's samples with the event, and whether they have a modality.
_RATE, _PRESENCE = Feature(kind="binary"), Feature(kind="binary", levels={"absent": (), "present": ()})


class Sums(NamedTuple):
    """The parts of a sum over patients, or of its noise, in patients."""

    excluded: np.ndarray
    included: np.ndarray
    outcomes: np.ndarray
    lost: np.ndarray
    # By variable: who lacks it; then for a number z, z squared less 1, and who is beyond the limit; or else for each
    # level, its indicator less an even share. Every patient has the weight that the radius left them.
    table: dict[str, np.ndarray]


class Description(Query):
    """`Samples.rows` has a row a patient: the place of their reason in `reasons` or -1, then each of the `variables`.

    A number is in scales from its centre, a level is its position, and a missing value is NaN.
    """

    what = "Counts of patients by reason for exclusion and by outcome, and sums of each variable, for Table 1"
    test = False
    by_patient = True
    scored = False

    def __init__(
        self, block: str, variables: dict[str, Feature], reasons: Sequence[str], *, labelled: Study | None
    ) -> None:
        self.name, self.block, self.variables, self.reasons = f"description/{block}", block, variables, list(reasons)
        # For time to event: the end of each interval of the life table, and the ways in which follow-up can end there.
        self.days = _life_table_days(labelled.horizons) if labelled else []
        self.ends = [EVENT, COMPETING] if labelled and labelled.endpoint.competing else [EVENT]
        self.cells = (len(self.ends) + 1) * len(self.days) + 1 if self.days else 2 * bool(labelled)
        parts = np.array([0.1, 0.3 if self.days else 0.15 * bool(labelled), 0.7 * bool(variables)])
        self._included, self._outcome, self._table = np.sqrt(parts / parts.sum())

    def share(self, study: Study) -> float:
        return 3 + len(self.variables)

    def length(self, public: Public) -> int:
        return len(self.reasons) + 2 + self.cells + sum(len(_weights(f)) for f in self.variables.values())

    def radius(self, patients: float = 0, noise: float = 1) -> float:
        """For a study of about so many `patients`, whose sum has this `noise`. Any radius keeps the bound."""
        numbers = sum(feature.kind == "number" for feature in self.variables.values())
        levels = sum(_longest(feature) for feature in self.variables.values() if feature.kind != "number")
        typical = levels + _NORMAL_MEAN * numbers + _DEVIATIONS * math.sqrt(_NORMAL_VARIANCE * numbers)
        return min(math.sqrt(typical) * max(1, patients / noise / _AMPLE) ** 0.25, self.longest()) or 1.0

    def longest(self) -> float:
        """At this radius nobody loses weight."""
        return math.sqrt(sum(map(_longest, self.variables.values())))

    def rows(self, samples: Samples, logits: np.ndarray, public: Public) -> np.ndarray:
        reason, values = samples.rows[:, 0], samples.rows[:, 1:].astype(float)
        radius = max(public.given[0], 1.0) if public.given else self.radius()
        columns = [
            _columns(f, column) * _weights(f) for f, column in zip(self.variables.values(), values.T, strict=True)
        ]
        table = np.hstack([np.zeros((len(samples), 0)), *columns]) / radius
        # This is the largest weight at which the row and the lost weight together have a norm of at most 1.
        weight = np.minimum(1, 2 / (1 + np.sum(table**2, axis=1, keepdims=True)))
        own = [
            np.full((len(samples), 1), self._included),
            self._outcome * self._outcomes(samples),
            self._table * np.hstack([1 - weight, weight * table]),
        ]
        excluded = reason[:, None] == np.arange(len(self.reasons))
        return np.hstack([excluded, np.where(reason[:, None] < 0, np.hstack(own), 0)])

    def example_samples(self, count: int, random: np.random.Generator) -> Samples:
        """Made-up patients for an audit: excluded, typical, extreme and with missing values."""
        values = random.choice([np.nan, 0, 1, -LIMIT, 1e6], (count, len(self.variables)))
        reason = np.where(random.random(count) < 0.8, -1, random.integers(len(self.reasons), size=count))
        ends = np.column_stack(
            [random.integers(2 * max(self.days, default=1), size=count), random.choice([CENSORED, *self.ends], count)]
        )
        keys, label = (
            pd.DataFrame({"patient_id": np.arange(count).astype(str)}),
            random.integers(2, size=count, dtype=np.int8),
        )
        rows = np.column_stack([reason, values]).astype(np.float32)
        return Samples(keys, rows, label, follow_up=ends.astype(np.float32) if self.days else None)

    def sums(self, total: np.ndarray, radius: float) -> Sums:
        """A sum of `rows`, with their weights taken out."""
        ends = np.cumsum([len(self.reasons), 1, self.cells, 1, *(len(_weights(f)) for f in self.variables.values())])
        excluded, included, outcomes, lost, *table = np.split(total, ends[:-1])
        by_variable = zip(self.variables.items(), table, strict=True)
        return Sums(
            excluded,
            included / self._included,
            outcomes / (self._outcome or 1),
            lost / self._table if radius < self.longest() else np.zeros(1),
            {name: part * radius / self._table / _weights(feature) for (name, feature), part in by_variable},
        )

    def _outcomes(self, samples: Samples) -> np.ndarray:
        """No event or event. In a life table: who was followed for 0, 1, ... intervals, then each of the `ends`.

        Someone censored within an interval is split between its start and its end, by the time that they were at risk.
        """
        if not self.days or samples.follow_up is None:
            return (samples.label[:, None] == np.arange(self.cells)).astype(float)
        days, why = samples.follow_up[:, 0].astype(float), samples.follow_up[:, 1]
        why, places = np.where(days > self.days[-1], CENSORED, why)[:, None], np.arange(len(self.days) + 1)
        followed = np.interp(days, [0, *self.days], places)[:, None]
        interval = np.searchsorted(self.days, days)[:, None] == places[:-1]
        censored = np.maximum(0, 1 - np.abs(followed - places)) * (why == CENSORED)
        return np.hstack([censored, *(interval & (why == end) for end in self.ends)])


def descriptions(study: Study) -> dict[str, Description]:
    """By block. In a vertical study each modality has its own, and the labels have the fusion's."""
    several = study.sample_key or getattr(study, "time_axis", "none") != "none"
    rate = {EVENT_RATE: _RATE} if several and not study.horizons else {}
    held = {
        name: {f"{name}.{column}": feature for column, feature in modality.features().items()}
        for name, modality in study.modalities.items()
    }
    if isinstance(study, VerticalStudy):
        found = [Description(name, variables, [NO_INPUT], labelled=None) for name, variables in held.items()]
        found.append(Description(FUSION, rate, [NO_OUTCOME], labelled=study))
    elif study.modalities:
        variables: dict[str, Feature] = {}
        for name, own in held.items():
            variables |= {name: _PRESENCE} | own
        found = [Description(PREDICTOR, variables | rate, [NO_OUTCOME, NO_INPUT], labelled=study)]
    else:
        dated = study.time_axis != "none"
        reasons = [NO_VALUE] if dated or any(feature.required for feature in study.features.values()) else []
        reasons += [ONE_VISIT] if study.index_visits == "later" else []
        reasons += [*map(outside_criterion, study.include), NO_OUTCOME]
        found = [Description(PREDICTOR, rate | study.features, reasons, labelled=study)]
    return {description.block: description for description in found}


def can_be_missing(feature: Feature) -> bool:
    return feature is not _RATE and feature is not _PRESENCE


def levels_of(feature: Feature) -> list[str]:
    """Those that are counted. A binary variable has its second only."""
    return list(feature.levels) if feature.kind == "category" else list(feature.levels or ["no", "yes"])[1:]


def even_share(feature: Feature) -> float:
    return 1 / (len(feature.levels) or 2)


def _columns(feature: Feature, values: np.ndarray) -> np.ndarray:
    if feature.kind == "number":
        z = values.clip(-LIMIT, LIMIT)
        known = np.column_stack([z, z**2 - 1, np.abs(values) > LIMIT])
    elif feature.kind == "binary":
        known = values[:, None].clip(0, 1) - even_share(feature)
    else:
        known = (values[:, None] == np.arange(len(feature.levels))) - even_share(feature)
    missing = np.isnan(values)[:, None]
    return np.hstack([missing, np.where(missing, 0, known)])


def _weights(feature: Feature) -> np.ndarray:
    own = {"number": [1, _SQUARE, _BEYOND], "binary": [_BINARY], "category": [_LEVEL] * len(feature.levels)}
    return np.array([_MISSING, *own[feature.kind]])


def _longest(feature: Feature) -> float:
    """The largest squared norm of a variable's columns."""
    extremes = np.array([np.nan, 0, math.inf if feature.kind == "number" else 1])
    return float(np.sum((_columns(feature, extremes) * _weights(feature)) ** 2, axis=1).max())


def _life_table_days(horizons: Sequence[int]) -> list[int]:
    """The horizons and, if they are few, even steps between them. Each interval adds noise to the curve."""
    if not horizons or len(horizons) >= _INTERVALS:
        return list(horizons)
    step = horizons[-1] / _INTERVALS
    between = [round(step * n) for n in range(1, _INTERVALS) if min(abs(step * n - day) for day in horizons) > step / 2]
    return sorted({*horizons, *between} - {0})
