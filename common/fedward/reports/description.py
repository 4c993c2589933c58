"""From the noised sums of `describe` to the flow of patients, Table 1 and the event curve.

An interval is for the figure that the sites' own patients have. It comes from drawing the noise again, around the sums.
Where patients were weighted down, it reaches as far as their values could have taken the figure.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy.optimize import isotonic_regression

from fedward.privacy.description import LIMIT, Description, Sums, can_be_missing, even_share, levels_of
from fedward.study.cohort import Feature
from fedward.study.schema import FUSION, LABELS, PREDICTOR

Row = dict[str, Any]
PATIENTS, EVENTS, INCLUDED, IN_EXPORT = "patients", "outcome", "included", "in the export"
WINSORISED = "winsorised_"

_DRAWS = 4000
# The percent of draws beyond each end of a 95% interval. It leaves a margin for the error in so many draws.
_TAIL = 2.0
# In deviations of the noise: from here on, values beyond the limit are taken to exist.
_SURE = 4


def estimates(query: Description, total: np.ndarray, noise: float, radius: float) -> dict[str, list[Row]]:
    """`flow`, `table1` and `curves` of one block, from a sum whose every value has this deviation of `noise`."""
    sums, deviations = query.sums(total, radius), query.sums(np.full(len(total), noise), radius)
    random = np.random.default_rng(0)

    def drawn(values: np.ndarray, deviation: np.ndarray) -> np.ndarray:
        """[values, draws]. The first draw has no noise."""
        normal = random.standard_normal((len(values), _DRAWS if noise else 1))
        normal[:, 0] = 0
        return values[:, None] + deviation[:, None] * normal

    excluded = drawn(sums.excluded, deviations.excluded)
    included, cells = _agreeing(
        drawn(sums.included, deviations.included)[0],
        drawn(sums.outcomes, deviations.outcomes),
        query.sums(np.ones(len(total)), radius),
    )
    part = part_of(query)
    steps = {IN_EXPORT: included + excluded.sum(axis=0), **dict(zip(query.reasons, excluded, strict=True))}
    steps[INCLUDED] = included
    flow: list[Row] = [{"part": part, "step": step} | _count(count) for step, count in steps.items()]
    flow[0]["value"] = min(sum(row["value"] for row in flow[1:]), flow[0]["high"])  # so that the flow adds up

    table = [_row(PATIENTS, part, "count") | _count(included)]
    if query.cells:
        events = cells[len(query.days) + 1 :][: len(query.days)].sum(axis=0) if query.days else cells[1]
        table.append(_row(EVENTS, "yes", "count") | _count(events))
        table.append(_row(EVENTS, "yes", "share") | _mean(events, included, np.zeros(1), 0, 1))
    lost = drawn(sums.lost, deviations.lost)[0]
    weight, lost = included - lost, lost - min(lost[0], 0)
    for name, feature in query.variables.items():
        table += _variable(name, feature, drawn(sums.table[name], deviations.table[name]), weight, lost)
    curves = [{"part": part} | curve for curve in _curves(query, cells, random if noise else None)]
    return {"flow": flow, "table1": table, "curves": curves}


def part_of(query: Description) -> str:
    """In a vertical study: the modality, or the labels."""
    return {PREDICTOR: "", FUSION: LABELS}.get(query.block, query.block)


def in_units(feature: Feature, z: float) -> float:
    """The value that is `z` scales from the centre."""
    if feature.log:
        return (feature.centre + feature.offset) * math.exp(min(z * feature.scale, 100)) - feature.offset
    return feature.centre + z * feature.scale


def spread_in_units(feature: Feature, z: float) -> float:
    return math.exp(min(z * feature.scale, 100)) if feature.log else z * feature.scale


def names_of(feature: Feature) -> tuple[str, str]:
    """Of a number's two statistics."""
    return ("geometric_mean", "geometric_sd") if feature.log else ("mean", "sd")


def _variable(name: str, feature: Feature, sums: np.ndarray, weight: np.ndarray, lost: np.ndarray) -> Iterator[Row]:
    missing, *own = sums
    known = weight - missing
    if feature.kind == "number":
        yield from _number(name, feature, np.array(own), known, lost)
    else:
        if feature.kind == "category":  # the columns sum to 0 but for the noise
            own -= np.mean(own, axis=0)
        for level, centred in zip(levels_of(feature), own, strict=True):
            yield _row(name, level, "share") | _mean(centred + even_share(feature) * known, known, lost, 0, 1)
    if can_be_missing(feature):
        yield _row(name, "", "missing") | _mean(missing, weight, lost, 0, 1)


def _number(name: str, feature: Feature, sums: np.ndarray, known: np.ndarray, lost: np.ndarray) -> Iterator[Row]:
    z, squares, beyond = sums
    with np.errstate(all="ignore"):
        mean = z / known
        variance = (squares + known) / known - mean**2
        least = variance * known / (known + lost)
        most = (variance * known + lost * (LIMIT + np.abs(mean)) ** 2) / (known + lost)
    spread = _interval(variance, least, most, np.minimum(known, known + lost) > 0, 0, LIMIT**2)
    figures = (
        _converted(_mean(z, known, lost, -LIMIT, LIMIT), lambda z: np.clip(in_units(feature, z), *feature.limits())),
        _converted(spread, lambda variance: spread_in_units(feature, math.sqrt(variance))),
    )
    cut = beyond[0] > _SURE * beyond.std()
    for statistic, figure in zip(names_of(feature), figures, strict=True):
        yield _row(name, "", WINSORISED + statistic if cut else statistic) | figure


def _agreeing(included: np.ndarray, cells: np.ndarray, deviations: Sums) -> tuple[np.ndarray, np.ndarray]:
    """The outcomes must add up to the included patients. Least squares makes them, and both gain precision."""
    of_count, of_cells = deviations.included[0] ** 2, deviations.outcomes[:, None] ** 2
    gap = (included - cells.sum(axis=0)) / (of_count + of_cells.sum()) if len(cells) else 0
    return included - gap * of_count, cells + gap * of_cells


def _curves(query: Description, cells: np.ndarray, random: np.random.Generator | None) -> Iterator[Row]:
    """Aalen-Johansen on the life table: the cumulative incidence of the event, and of a competing one.

    With `random`, the band also holds sampling error, as a Poisson bootstrap would give it.
    """
    if not (count := len(query.days)):
        return
    if random:
        cells = cells + np.sqrt(cells[:, :1].clip(min=0)) * random.standard_normal(cells.shape) * (
            np.arange(_DRAWS) > 0
        )
    followed, ended = cells[1 : count + 1], cells[count + 1 :].reshape(len(query.ends), count, -1)
    at_risk = np.cumsum((followed + ended.sum(axis=0))[::-1], axis=0)[::-1]
    usable = np.logical_and.accumulate(at_risk > 0)
    hazards = ended / np.where(usable, at_risk, np.inf)
    free = np.cumprod(np.vstack([np.ones(cells.shape[1]), 1 - hazards.sum(axis=0)[:-1]]), axis=0)
    for name, risks in zip((EVENTS, "competing event"), np.cumsum(free * hazards, axis=1), strict=False):
        points = [_interval(risk, risk, risk, known, 0, 1) for risk, known in zip(risks, usable, strict=True)]
        yield {"of": name, "days": query.days} | _rising(points)


def _rising(points: list[Row]) -> Row:
    """Noise can make a cumulative risk fall. Isotonic regression mends that, and trusts the narrower intervals more."""
    value, low, high = (np.array([point[key] for point in points], float) for key in ("value", "low", "high"))
    if (known := ~np.isnan(value)).any():
        value[known] = isotonic_regression(value[known], weights=(high - low + 1e-9)[known] ** -2).x
    low, high = np.fmin(np.maximum.accumulate(low), value), np.maximum.accumulate(np.fmax(high, value))
    return {
        "value": [v if k else None for v, k in zip(value.tolist(), known, strict=True)],
        "low": low.tolist(),
        "high": high.tolist(),
    }


def _count(draws: np.ndarray) -> Row:
    found = _interval(draws, draws, draws, np.ones(len(draws), bool), 0, math.inf)
    low, high = round(found["low"], 6), round(found["high"], 6)
    return {"value": round(found["value"]), "low": math.floor(low), "high": math.ceil(high)}


def _mean(total: np.ndarray, weight: np.ndarray, lost: np.ndarray, least: float, most: float) -> Row:
    """Of values from `least` to `most`. The `lost` weight may belong to any of them."""
    with np.errstate(all="ignore"):
        low, high = ((total + lost * end) / (weight + lost) for end in (least, most))
        return _interval(total / weight, low, high, np.minimum(weight, weight + lost) > 0, least, most)


def _interval(
    middle: np.ndarray, low: np.ndarray, high: np.ndarray, usable: np.ndarray, least: float, most: float
) -> Row:
    """A draw that is not `usable`, as it leaves nobody to average over, allows any value. If many are, there is none.

    An estimate that the noise took past an end of its range is moved there, with its interval. Cutting the interval
    instead could leave a point, which would look certain.
    """
    ends = np.percentile(np.where(usable, low, least), _TAIL), np.percentile(np.where(usable, high, most), 100 - _TAIL)
    if 100 * usable.mean() < 100 - _TAIL:
        return {"value": None, "low": float(least), "high": float(most)}
    value = float(np.clip(middle[0], least, most))
    moved = value - middle[0]
    start, end = np.clip([ends[0] + min(moved, 0), ends[1] + max(moved, 0)], least, most).tolist()
    return {"value": value, "low": min(start, value), "high": max(end, value)}


def _converted(figure: Row, convert: Callable[[float], float]) -> Row:
    return {key: None if value is None else float(convert(value)) for key, value in figure.items()}


def _row(variable: str, level: str, statistic: str) -> Row:
    return {"variable": variable, "level": level, "statistic": statistic}
