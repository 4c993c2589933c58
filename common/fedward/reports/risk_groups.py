"""Figures from a noised table of risk groups by outcome, each as many draws that hold the noise and the sampling.

The first draw is the estimate. Counts are left negative where the noise makes them so, since cutting them off would
bias every sum.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit, ndtri

from fedward.privacy.queries.bins import MOST_PARTS, Layout, reasons
from fedward.privacy.working_model import WorkingModel
from fedward.reports import metrics
from fedward.reports.concordance import Concordance
from fedward.reports.outline import Outline

Draws = dict[str, np.ndarray]
DRAWS = 600
FALSE_RATES = np.array([0.02, 0.05, *np.arange(1, 10) / 10])

# Of the draws, at each end of an interval. It is below 2.5%, since the variances are themselves estimates.
_TAIL = 0.014
_GROUP_COUNTS = (40, 20, 10, 5, 3, 2)
# A group has this many patients, and noise of at most this part of its events.
_FEWEST = 20
_NOISIEST = 0.3
# How far the logits may be from the outline's shape: their mean and log deviation within a group, and over all.
_GROUP_ERRORS = (0.45, 0.3)
_SHAPE_ERRORS = (0.06, 0.08)
# How unequal the two outcomes' spreads may be, and how far the calibration slope from that of normal logits, in logs.
# Both grow with the gap between the outcomes.
_SPREADS_ERROR = 0.15
_SLOPE_ERROR = 0.1
# Those censored in an interval were at risk for about half of it.
_AT_RISK = (0.5, 0.2)
_SLOPE_PRIOR = 5.0


class Table(NamedTuple):
    """`events` are those that would be seen by the horizon if nobody were censored."""

    edges: np.ndarray
    # [draws, groups]
    mass: np.ndarray
    events: np.ndarray


def layout(outline: Outline, concordance: float, threshold: float, noise: float, levels: int = 1) -> Layout:
    """As many groups of equal size as the `noise` in a count allows, with an edge at the threshold."""
    study, rarer = outline.study, min(outline.rate.value, 1 - outline.rate.value)
    allowed = _NOISIEST * rarer * outline.mass.value / levels / max(noise * max(len(study.horizons), 1) ** 0.5, 1e-9)
    most = min(allowed, outline.patients.value / levels / _FEWEST)
    count = next((n for n in _GROUP_COUNTS if n * max(1, n / 10) <= most), 2)
    edges = outline.centre + outline.deviation * WorkingModel(outline.shares, concordance).quantiles(
        np.arange(1, count) / count
    )
    at = np.abs(edges - logit(threshold)).argmin()
    if abs(edges[at] - logit(threshold)) < 1.5 * outline.deviation / count:
        edges = np.delete(edges, at)
    return Layout(int(np.clip(allowed / count, 1, MOST_PARTS)), np.union1d(edges, [logit(threshold)]))


def tables(outline: Outline, laid: Layout, total: np.ndarray, noise: float, seed: int = 0) -> list[Table]:
    """One for each horizon, by Aalen and Johansen's estimator within each group. A yes/no outcome has one."""
    study, random = outline.study, np.random.default_rng(seed)
    counts = total.reshape(len(laid.edges) + 1, -1)
    # A count varies as if each patient's samples all fell in it. An empty one is not taken for a certain zero.
    unit = min(1, 1.5 * outline.weight.value)
    expected = counts.clip(min=0) / unit + 1 / counts.size**0.5
    sampled = random.standard_gamma(expected, (DRAWS, *counts.shape)) - expected
    draws = np.concatenate([counts[None], counts + unit * sampled + random.normal(0, noise, sampled.shape)])
    mass = draws.sum(axis=-1)
    if not study.horizons:
        return [Table(laid.edges, mass, draws[..., 1])]
    events, censored, *competing = np.split(draws[..., 1:], len(reasons(study)), axis=-1)
    leaving = events + censored + sum(competing)
    followed = _varied(random, *_AT_RISK).clip(0.05, 0.95)[:, None, None]
    at_risk = mass[..., None] - leaving.cumsum(axis=-1) + leaving - (1 - followed) * censored
    # Each interval's events stand for those of the censored too. Where nobody is left, that factor is unknown.
    spared = 1 - (events + sum(competing)) / np.maximum(at_risk, max(noise, unit))
    before = np.concatenate([np.ones_like(spared[..., :1]), spared.clip(0, 1.5).cumprod(axis=-1)[..., :-1]], axis=-1)
    by_interval = events * mass.clip(min=0)[..., None] * before / np.maximum(at_risk, max(noise, unit))
    unseen = (at_risk[0] < 3 * unit) * mass.clip(min=0)[..., None] * before * random.uniform(-0.5, 0.5, before.shape)
    unseen[0] = 0
    by_horizon = (by_interval + unseen).cumsum(axis=-1)[..., laid.parts - 1 :: laid.parts]
    return [Table(laid.edges, mass, own) for own in np.moveaxis(by_horizon, -1, 0)]


def of_table(outline: Outline, table: Table, concordance: float, threshold: float, offset: float = 0) -> Draws:
    """Within a group, the logits follow the outline, and the events a logistic curve through all groups."""
    random, (logits, widths) = np.random.default_rng(1), _grid(outline, table.edges)
    member = np.eye(len(table.edges) + 1)[np.searchsorted(table.edges, logits)]
    model = WorkingModel(outline.shares, concordance)
    centre, deviation = _logits(outline, random, _GROUP_ERRORS)
    nodes = np.linspace(-6, 6, 121)
    shape = np.exp(-((nodes[:, None] * model.deviation - model.means) ** 2) / 2) @ model.shares
    density = widths * (np.interp((logits - centre) / deviation, nodes, shape) + 1e-4 * shape.max())
    density /= density @ member @ member.T
    standard, mass = logits - outline.centre, table.mass.clip(min=1e-3)

    level = logit((table.events.sum(axis=1) / mass.sum(axis=1)).clip(0.01, 0.99))
    slope = np.ones(len(mass))
    for _ in range(8):  # Fisher scoring, with a weak prior that keeps the slope finite
        fitted = expit(level[:, None] + slope[:, None] * standard)
        weight = density * (fitted * (1 - fitted) + 1e-9)
        information, residual = weight @ member, table.events - table.mass * (density * fitted @ member)
        place = weight * standard @ member / information
        h0, h1, h2 = ((mass * information * place**power).sum(axis=1) for power in range(3))
        h0, h2 = h0 + 1e-2, h2 + _SLOPE_PRIOR**-2
        g0, g1 = residual.sum(axis=1), (residual * place).sum(axis=1) + (1 - slope) * _SLOPE_PRIOR**-2
        step = np.array([h2 * g0 - h1 * g1, h0 * g1 - h1 * g0]) / (h0 * h2 - h1**2)
        step /= np.maximum(1, np.hypot(step[0], step[1] * outline.deviation) / 1.5)
        level, slope = level + step[0], slope + step[1]
    everyone = density * (table.mass @ member.T)
    events = everyone * fitted + weight * (residual / information @ member.T)
    risk = expit(logits + offset)
    found = _of_tallies(risk, np.stack([everyone - events, events], axis=1), logits >= logit(threshold))
    return found | {"calibration_slope": slope, "predicted": density * risk @ member}


def of_ranks(outline: Outline, table: Table, auroc: Concordance, threshold: float) -> Draws:
    """As if each outcome's logits were about normal. In a small study this is more precise than the table."""
    random, (logits, widths) = np.random.default_rng(2), _grid(outline, logit([threshold]))
    rate = table.events.sum(axis=1) / table.mass.sum(axis=1).clip(min=1e-3)
    share = rate.clip(0.01, 0.99)[:, None]
    value = np.clip(auroc.value, 0.01, 0.99)
    gap = 2**0.5 * ndtri(_varied(random, value, 1.1 * auroc.variance(value) ** 0.5).clip(0.002, 0.998))[:, None]
    centre, deviation = _logits(outline, random, _SHAPE_ERRORS)
    within = deviation / np.sqrt(1 + gap**2 * share * (1 - share))
    unequal = np.exp(_varied(random, 0, _SPREADS_ERROR * np.hypot(1, gap[0, 0] / 2)))[:, None]
    counts = []
    for outcome, part in ((0, 1 - share), (1, share)):
        standard = (logits - centre - within * gap * (outcome - share)) / (within * unequal ** (outcome - share))
        density = widths * np.exp(-(standard**2) / 2) + 1e-12
        counts.append(part * density / density.sum(axis=1, keepdims=True))
    found = _of_tallies(expit(logits), np.stack(counts, axis=1), logits >= logit(threshold))
    slope = (gap / within)[:, 0] * np.exp(_varied(random, 0, _SLOPE_ERROR * np.hypot(1, abs(gap[0, 0]) ** 1.3)))
    del found["auroc"], found["event_rate"]
    return found | {"calibration_slope": slope, "observed_expected": rate / found["mean_risk"]}


def mean_risk(outline: Outline, concordance: float) -> np.ndarray:
    """From the outline alone."""
    centre, deviation = _logits(outline, np.random.default_rng(3), _SHAPE_ERRORS)
    shape = WorkingModel(outline.shares, concordance).quantiles((np.arange(48) + 0.5) / 48)
    return expit(centre + deviation * shape).mean(axis=1)


def ends(draws: np.ndarray) -> np.ndarray:
    """Of the 95% interval. A draw with no value could lie at either end."""
    low, high = (np.sort(np.where(np.isnan(draws[1:]), end, draws[1:]), axis=0) for end in (-1e9, 1e9))
    return np.array([low[int(_TAIL * DRAWS)], high[-1 - int(_TAIL * DRAWS)]])


@np.errstate(divide="ignore", invalid="ignore")  # `ends` takes a draw with no value for what it is
def _of_tallies(risk: np.ndarray, counts: np.ndarray, flags: np.ndarray) -> Draws:
    """`counts` is [draws, without and with the event, risks]."""
    (without, events), totals = counts.swapaxes(0, 1), counts.sum(axis=-1)
    whole, expected = totals.sum(axis=1), (without + events) @ risk
    false, true = (counts[..., ::-1].cumsum(axis=-1) / totals[..., None]).swapaxes(0, 1)
    false = np.maximum.accumulate(false, axis=1)
    roc = np.array([np.interp(FALSE_RATES, *curve) for curve in zip(false, true, strict=True)])
    return metrics.of_confusion(**metrics.confusion(counts, flags)) | {
        "auroc": metrics.auroc(counts),
        "brier": (without @ risk**2 + events @ (1 - risk) ** 2) / whole,
        "event_rate": totals[:, 1] / whole,
        "mean_risk": expected / whole,
        "observed_expected": totals[:, 1] / expected,
        "sensitivity_at_90": roc[:, FALSE_RATES.tolist().index(0.1)],
        "roc": roc,
    }


def _grid(outline: Outline, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The middles and widths of narrow cells of logits, of which none crosses an edge."""
    even = outline.centre + outline.deviation * np.linspace(-4.5, 4.5, 46)
    beyond = outline.deviation / 4
    cuts = np.unique([*even, *edges, np.min(edges, initial=even[0]) - beyond, np.max(edges, initial=even[-1]) + beyond])
    return (cuts[1:] + cuts[:-1]) / 2, np.diff(cuts)


def _logits(
    outline: Outline, random: np.random.Generator, errors: tuple[float, float]
) -> tuple[np.ndarray, np.ndarray]:
    """Draws of the logits' mean and deviation, each [draws, 1]."""
    covariance = outline.covariance + np.diag(np.multiply(errors, [outline.deviation, 1]) ** 2)
    moved = np.vstack([np.zeros(2), random.multivariate_normal(np.zeros(2), covariance, DRAWS)])
    return outline.centre + moved[:, :1], outline.deviation * np.exp(moved[:, 1:])


def _varied(random: np.random.Generator, value: float, error: float | np.ndarray) -> np.ndarray:
    return np.append(value, random.normal(value, error, DRAWS))
