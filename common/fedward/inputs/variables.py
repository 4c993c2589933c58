"""A site's variables, each with what the study expects of it."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from fedward.inputs.reader import Reader
from fedward.inputs.visits.windows import Windows
from fedward.outcomes.follow_up import censoring_weights
from fedward.study.cohort import Feature
from fedward.study.endpoint import rules
from fedward.study.schema import HorizontalStudy, Study

EVENT_RATE = "event_rate"
# A larger site is judged on about this many of its patients, evenly spaced.
_ENOUGH_PATIENTS = 5000


@dataclass
class Variable:
    """The known values of one column. A level is its position."""

    name: str
    patient: np.ndarray
    values: np.ndarray
    # A number's centre and scale; or each level's share, which is None where the study states none.
    expected: Feature | dict[str, float | None]
    # The columns that it is worked out from, if it is not read as it stands.
    follows: tuple[str, ...] | None = None
    # Whether every row weighs the same in a share. Otherwise every patient does.
    pooled: bool = False
    # The study's range, for a column whose values outside it are not refused.
    limits: tuple[float, float] = (-np.inf, np.inf)
    weights: np.ndarray = field(init=False)

    def __post_init__(self) -> None:
        known = ~np.isnan(self.values)
        self.patient, self.values = self.patient[known], self.values[known]
        self.weights = np.ones(len(self.values)) if self.pooled else 1 / np.bincount(self.patient)[self.patient]

    @cached_property
    def patients(self) -> float:
        """Kish's effective sample size, if each patient's rows are all alike."""
        totals = np.bincount(self.patient, self.weights)
        return float(totals.sum() ** 2 / np.sum(totals**2))

    @cached_property
    def percentiles(self) -> list[float]:
        """The 5th, 50th and 95th."""
        return np.percentile(self.values, [5, 50, 95], method="nearest").tolist()

    def share(self, rows: np.ndarray) -> float:
        return float(self.weights[rows].sum() / self.weights.sum())


def of_windows(study: HorizontalStudy, windows: Windows) -> list[Variable]:
    """The features at the visits that meet the inclusion criteria, or at all if none does, and the event rate."""
    patient, rule = windows.visits.line.patient, rules()[study.endpoint.rule]
    chosen = patient % max(len(windows.visits.ids) // _ENOUGH_PATIENTS, 1) == 0
    rows = np.flatnonzero(chosen & windows.included if windows.included.any() else chosen)
    variables = []
    for name, feature in study.features.items():
        follows: tuple[str, ...] | None = None
        if feature.derive:
            follows = (feature.of,) if feature.of else ()
        elif name not in windows.measured:
            follows = rule.features
        variables.append(Variable(name, patient[rows], windows.observed[name][rows], _expected(feature), follows))
    samples = windows.samples
    return [*variables, event_rate(study, patient[windows.index], samples.label, samples.follow_up, rule.features)]


def event_rate(
    study: Study, patient: np.ndarray, label: np.ndarray, follow_up: np.ndarray | None, follows: tuple[str, ...] = ()
) -> Variable:
    """For time to event, it is the risk by the last horizon, as those who were followed that long stand for all."""
    weights = np.ones(len(label)) if follow_up is None else censoring_weights(follow_up, study.horizons[-1])
    shares: dict[str, float | None] = {"no": 1 - study.event_rate, "yes": study.event_rate}
    found = Variable(EVENT_RATE, patient, np.where(weights > 0, label, np.nan), shares, follows, pooled=True)
    found.weights = weights[weights > 0]
    return found


def of_reader(reader: Reader) -> list[Variable]:
    patient, given = pd.factorize(reader.keys["patient_id"])[0], reader.measured.given
    return [
        Variable(f"{reader.name}.{name}", patient, given[name], _expected(feature), limits=feature.limits())
        for name, feature in reader.spec.features().items()
    ]


def _expected(feature: Feature) -> Feature | dict[str, float | None]:
    if feature.kind == "number":
        return feature
    levels = list(feature.levels) or ["no", "yes"]
    if feature.kind == "binary" and 0 < feature.centre < 1:
        return dict(zip(levels, [1 - feature.centre, feature.centre], strict=True))
    return {level: feature.shares.get(level) for level in levels}
