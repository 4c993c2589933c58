"""The private test: which sums the server asks for, and what it makes of them. It reads nothing else.

Every figure is an estimate with a 95% interval that holds the noise and the sampling, or is None where they hide it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import expit

from fedward.privacy.plan import Plan
from fedward.privacy.queries import Query, bins, profile, ranks, spread, subgroups, tested
from fedward.privacy.queries.bins import Bins, Layout
from fedward.privacy.queries.ranks import Ranks
from fedward.privacy.statistics import counted_samples
from fedward.reports import concordance, metrics, risk_groups
from fedward.reports.answers import Answer, Answers, Ask, Estimate
from fedward.reports.concordance import Concordance
from fedward.reports.outline import FIRST_SCALE, TYPICAL_CONCORDANCE, Outline, outline_of
from fedward.reports.risk_groups import Draws, Table
from fedward.study.schema import Study

Figures = dict[str, Any]

TOO_FEW = "too few patients"
ABANDONED = "the test was abandoned, because its key holder was lost or its sites had no budget left"
ONLY_POOLED = "an earlier release began this run, and its budget buys only figures over all sites"
NONE_HELD_OUT = "no patient was held out, so test the model with `validate`"
# A share or a probability whose interval would be wider than this says nothing, and is left out.
WIDEST_INTERVAL = 0.8

# The range and the widest interval of each figure that is no probability.
_RANGES = {"observed_expected": (0, np.inf, 2.5), "calibration_slope": (-np.inf, np.inf, 3), "mcc": (-1, 1, 1)}
_BY_HORIZON = ("auroc", "brier", "event_rate", "mean_risk", "observed_expected", "calibration_slope")
_OF_ALL = (*_BY_HORIZON, "sensitivity", "specificity", "precision", "npv", "accuracy", "balanced_accuracy", "f1", "mcc")
_BY_SUBGROUP = ("auroc", "event_rate", "mean_risk", "observed_expected", "sensitivity", "specificity")
# Where noise matters, the first sums are amplified by up to this much, since a patient's mean is seldom at its bound.
_LARGEST_GAIN = 1.6


def conduct(study: Study, plan: Plan, ask: Ask, sizes: Sequence[float], guess: tuple[float, float]) -> Answers:
    """Each sum is set up from those before it. `guess` has a centre and a deviation of the model's logits."""
    answers, block, threshold = Answers(), list(study.blocks())[-1], study.flag_from()
    if not plan.has(Bins.name):  # nobody is held out
        return answers
    # Until a sum has come, the outline has only the sizes.
    nothing = Answers({"": Answer("", tested.QUERY.example(study), np.zeros(0), 0, tuple(sizes))})

    def noise(query: Query) -> float:
        return plan.noise_in_sum(query.name, len(sizes)) if plan.has(query.name) else 0

    def get(query: Query, given: tuple[float, ...] = (), step: int = 0) -> None:
        if plan.has(query.name) and (answer := ask(query, step, given)):
            answers[f"{query.name} {step}"] = answer

    def outline(concordance: float = TYPICAL_CONCORDANCE) -> Outline:
        return Outline.of(study, plan, answers or nothing, guess, concordance)

    limit = counted_samples(study, plan, bins.QUERY, block, sizes)
    gain = float(np.clip(100 * noise(profile.QUERY) / max(sum(sizes), 1), 1, min(limit ** (1 / 3), _LARGEST_GAIN)))
    get(spread.QUERY, (guess[0], FIRST_SCALE * guess[1], gain))
    known = outline()
    get(profile.QUERY, (known.centre, known.deviation, gain, known.rate.value))
    get(tested.QUERY)
    start = concordance.start(outline(), [])
    for step in range(ranks.STEPS):
        get(ranks.QUERY, concordance.next_step(known := outline(start), start, noise(ranks.QUERY)).given(), step)
        start = concordance.start(known, answers.of(Ranks))
    known = outline(start)
    get(bins.QUERY, risk_groups.layout(known, start, threshold, noise(bins.QUERY)).given())
    for step, levels in enumerate(study.subgroup_levels().values()):
        laid = risk_groups.layout(known, start, threshold, noise(subgroups.QUERY), len(levels) - 1)
        get(subgroups.QUERY, laid.given(), step)
    return answers


def figures(study: Study, plan: Plan, answers: dict[str, Answer]) -> Figures:
    """`summary["test"]`. The answers may also be one site's parts of the sums. `study` has the model's threshold."""
    if not (answers := Answers(answers)):
        return without_figures(ABANDONED if plan.has(Bins.name) else NONE_HELD_OUT)
    outline, value = outline_of(study, plan, answers)
    threshold, several = study.flag_from(), len(outline.sizes) > 1
    found = without_figures(ABANDONED if plan.has(Ranks.name) else ONLY_POOLED) | _counts(outline, answers)
    within = concordance.within_sites(outline, answers.of(Ranks)) if answers.of(Ranks) else None
    headline = _concordance("c_index" if study.horizons else "auroc", within, found) if within else {}
    across = within and not study.horizons and (concordance.pooled(outline, within) if several else within)
    pooled = _concordance("auroc", across, found) if across else {}

    if answer := answers.one(Bins):
        tables = risk_groups.tables(outline, Layout.of(answer.public), answer.total, answer.noise)
        offsets = answer.public.hazard.offsets()
        by_horizon = [
            (table, risk_groups.of_table(outline, table, value, threshold, offset))
            for table, offset in zip(tables, offsets, strict=True)
        ]
        table, draws = by_horizon[-1]
        routes = [draws, risk_groups.of_ranks(outline, table, across, threshold)] if across else [draws]
        found |= {"threshold": threshold} | _estimates(routes, _OF_ALL)
        of_curve = min(routes, key=lambda route: np.ptp(risk_groups.ends(route["roc"]), axis=0).mean())
        found |= _calibration(table, draws) | _roc(of_curve["roc"]) | _estimates([of_curve], ["sensitivity_at_90"])
        if study.horizons:
            found["by_horizon"] = [
                {"horizon": days} | _estimates([own], _BY_HORIZON) | _calibration(table, own, offset)
                for days, (table, own), offset in zip(study.horizons, by_horizon, offsets, strict=True)
            ]
    if not study.horizons and (several or within):  # the table's AUROC is over all pairs
        of_table = {key: found.pop(key) for key in ("auroc", "auroc_interval") if key in found}
        widths = [np.ptp(own.get("auroc_interval", [0, 2])) for own in (of_table, pooled)]
        best = of_table if widths[0] <= widths[1] else pooled
        found |= {"auroc": None} | ({f"pooled_{key}": own for key, own in best.items()} if several else {})
    found |= headline
    if within or not several:
        found["note"] = TOO_FEW
    if found.get("c_index", found["auroc"]) is not None:
        del found["note"]
    if rows := [row for own in answers.of(subgroups.Subgroups) for row in _subgroups(outline, own, value, threshold)]:
        found["subgroups"] = rows
    return found


def without_figures(why: str) -> Figures:
    return {"exact": False, "auroc": None, "note": why}


def _counts(outline: Outline, answers: Answers) -> Figures:
    if not (answer := answers.one(tested.Tested)):
        return {}
    # What is known of the total besides this answer corrects each of its two counts by half.
    moved = (outline.patients.value - answer.total.sum()) / 2
    events = Estimate(answer.total[1] + moved, answer.noise**2 / 2 + outline.patients.variance / 4)
    found: Figures = {}
    for name, (value, variance) in {"patients": outline.patients, "events": events}.items():
        reach = 2.1 * variance**0.5 + 0.5
        found |= {name: max(float(value), 0), f"{name}_interval": [max(value - reach, 0), max(value, 0) + reach]}
    return found


def _concordance(name: str, found: Concordance, counts: Figures) -> Figures:
    value = float(np.clip(found.value, 0, 1))
    events = counts.get("events_interval", [0, np.inf])[1]
    if 3.92 * found.variance(0.5) ** 0.5 > WIDEST_INTERVAL or events < metrics.FEWEST_OUTCOMES:
        return {name: None}
    return {name: value, f"{name}_interval": metrics.at_least_exact(found.interval(), value, events)}


def _estimates(routes: Sequence[Draws], names: Sequence[str]) -> Figures:
    """Each figure by the route that gives it most precisely."""
    found: Figures = {}
    for name in names:
        least, most, widest = _RANGES.get(name, (0, 1, WIDEST_INTERVAL))
        draws = min((route[name] for route in routes if name in route), key=lambda own: np.ptp(risk_groups.ends(own)))
        found[name] = None
        if np.ptp(ends := risk_groups.ends(draws)) <= widest and np.isfinite(draws[0]):
            value, reach = float(np.clip(draws[0], least, most)), np.abs(ends - draws[0])
            found |= {name: value, f"{name}_interval": (value + reach * [-1, 1]).clip(least, most).tolist()}
    return found


def _calibration(table: Table, draws: Draws, offset: float = 0) -> Figures:
    """More than ten groups are joined into tenths."""
    shares = table.mass[0].clip(min=0) / table.mass[0].clip(min=1e-9).sum()
    tenth = (
        ((shares.cumsum() - shares / 2) * 10).astype(int).clip(max=9) if len(shares) > 10 else np.arange(len(shares))
    )
    member = (tenth[:, None] == np.unique(tenth)).astype(float)
    mass = table.mass @ member
    observed = np.where(mass > 0, table.events @ member / np.where(mass > 0, mass, 1), np.nan)
    ends = risk_groups.ends(observed)
    if np.ptp(ends, axis=0).min() > WIDEST_INTERVAL:
        return {}
    value = np.nan_to_num(observed[0], nan=0.5).clip(0, 1)
    low, high = (value + np.nan_to_num(np.abs(ends - observed[0]), nan=1) * [[-1], [1]]).clip(0, 1)
    weights = shares + 1e-9
    predicted = (draws["predicted"][0] * weights) @ member / (weights @ member)
    found = {"predicted": predicted, "observed": value, "low": low, "high": high, "share": shares @ member}
    found["from"] = np.append(0, expit(table.edges + offset))[member.argmax(axis=0)]
    return {"calibration": {key: part.round(4).tolist() for key, part in found.items()}}


def _roc(draws: np.ndarray) -> Figures:
    if np.ptp(ends := risk_groups.ends(draws), axis=0).mean() > WIDEST_INTERVAL or not np.isfinite(draws[0]).all():
        return {}
    value = np.maximum.accumulate(draws[0].clip(0, 1))
    low, high = (value + np.abs(ends - draws[0]) * [[-1], [1]]).clip(0, 1)
    curves = {"fpr": risk_groups.FALSE_RATES, "tpr": value, "low": low, "high": high}
    return {"roc": {key: [0.0, *part.round(4).tolist(), 1.0] for key, part in curves.items()}}


def _subgroups(outline: Outline, answer: Answer, concordance: float, threshold: float) -> list[Figures]:
    name, levels = list(outline.study.subgroup_levels().items())[answer.public.step]
    tables = [
        risk_groups.tables(outline, Layout.of(answer.public), total, answer.noise, seed)[-1]
        for seed, total in enumerate(answer.total.reshape(len(levels), -1))
    ]
    whole, rows = sum(table.mass.sum(axis=1) for table in tables), []
    for level, table in zip(levels, tables, strict=True):
        draws = risk_groups.of_table(outline, table, concordance, threshold) | {"share": table.mass.sum(axis=1) / whole}
        rows.append({"by": name, "group": level} | _estimates([draws], ["share", *_BY_SUBGROUP]))
    return rows
