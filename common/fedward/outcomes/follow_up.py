"""Censored follow-up: [samples, 2], the days until it ended and why."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from fedward.outcomes.rule import Columns, Outcome
from fedward.study.endpoint import CENSORED, COMPETING, EVENT

if TYPE_CHECKING:
    import pandas as pd


def of_labels(labels: "pd.DataFrame") -> np.ndarray | None:
    """From a labels table, which has it only for time to event."""
    return labels[["days", "status"]].to_numpy(np.float32) if "days" in labels else None


def timed(days: np.ndarray, status: np.ndarray, horizons: Sequence[int], exclusions: Columns) -> Outcome:
    follow_up = np.column_stack([days, status]).astype(np.float32)
    return Outcome(event_by(follow_up, horizons[-1]), exclusions, follow_up=follow_up)


def event_by(follow_up: np.ndarray, horizon: float) -> np.ndarray:
    return (follow_up[:, 1] == EVENT) & (follow_up[:, 0] <= horizon)


def censoring_weights(follow_up: np.ndarray, horizon: float) -> np.ndarray:
    """Inverse probabilities of staying uncensored, and 0 for a sample that was censored before the horizon.

    The weighted share of `event_by` is Aalen and Johansen's estimate of the risk, which without competing events is
    Kaplan and Meier's. Each weight depends on the other patients, so none may go into a query.
    """
    days, censored = np.minimum(follow_up[:, 0], horizon), (follow_up[:, 1] == CENSORED) & (follow_up[:, 0] < horizon)
    _, place, ending = np.unique(days, return_inverse=True, return_counts=True)
    lost, later = np.bincount(place, censored, len(ending)), len(days) - ending.cumsum()
    staying = np.cumprod(1 - lost / np.maximum(later + lost, 1))  # on one day, events come before censoring
    return np.where(censored, 0, 1 / np.append(1, staying)[place])


def incidence(follow_up: np.ndarray, horizon: float) -> float:
    """The risk of the event by the horizon."""
    return float(censoring_weights(follow_up, horizon) @ event_by(follow_up, horizon) / max(len(follow_up), 1))


def counts(follow_up: np.ndarray, horizons: Sequence[int]) -> dict[str, int | str]:
    """For `check`."""
    days, status = follow_up.T
    found: dict[str, int | str] = {"Events": int(event_by(follow_up, horizons[-1]).sum())}
    if competing := int(np.sum((status == COMPETING) & (days <= horizons[-1]))):
        found["Competing events"] = competing
    found[f"Censored before day {horizons[-1]}"] = int(np.sum((status == CENSORED) & (days < horizons[-1])))
    followed = [horizon for horizon in horizons if days.max(initial=0) >= horizon or (status != CENSORED).all()]
    return found | {f"Risk by day {horizon}": f"{incidence(follow_up, horizon):.1%}" for horizon in followed}


def cautions(follow_up: np.ndarray, horizons: Sequence[int]) -> list[str]:
    if not len(follow_up) or (longest := follow_up[:, 0].max()) >= horizons[-1]:
        return []
    return [
        f"The longest follow-up is {longest:,.0f} days, so this site says nothing of the risk by day {horizons[-1]}. "
        "If its times are in months or years, say so under `units` in the mapping."
    ]
