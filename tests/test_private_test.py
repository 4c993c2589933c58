"""The private test's figures agree with the exact ones, and their intervals say how far they can be trusted."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from fedward.outcomes.follow_up import incidence
from fedward.privacy.plan import make_plan
from fedward.privacy.queries import queries
from fedward.reports import metrics, noised, survival
from fedward.reports.figures import headline
from fedward.reports.forecast import forecast
from fedward.samples import Samples
from fedward.study.load import load_study, parse_study
from sites_in_process import asking

TIMED = {"time": "days", "status": "status", "competing": [2], "horizons": [365, 1000]}


def study_of(**keys):
    given = {"name": "s", "event_rate": 0.3, "time_axis": "none", "features": {"x": {"centre": 0, "scale": 1}}}
    return parse_study(given | {"endpoint": {"label": "ill"}} | keys, "study")


def site(random, count, level=-1.0, *, slope=1.0, shift=0.0, follow=0):
    """The model's logits are off by `shift`, and the true ones have this `slope` in them."""
    spread = random.gamma(4, 0.5, count) - 2
    keys, groups = pd.DataFrame({"patient_id": range(count)}), random.integers(2, size=(count, 1), dtype=np.int8)
    true, logits = level + slope * spread * (1 - 0.8 * groups[:, 0]), level + spread + shift
    if not follow:
        return Samples(keys, logits, (random.random(count) < expit(true)).astype(np.int8), subgroups=groups)
    event = 1000 * np.exp(random.logistic(size=count) - true)
    days = np.column_stack([random.uniform(1, follow, count), event, random.exponential(4000, count)]).round()
    follow_up = np.column_stack([days.min(axis=1), days.argmin(axis=1)])
    return Samples(
        keys, logits, ((follow_up[:, 1] == 1) & (follow_up[:, 0] <= 1000)).astype(np.int8), follow_up=follow_up
    )


def private(study, sites, random):
    """The figures, and the sites' test samples."""
    plan, cuts = make_plan(study, sites=len(sites)), [np.arange(len(own)) < 0.3 * len(own) for own in sites]
    train, test = ([own.take(cut == side) for own, cut in zip(sites, cuts, strict=True)] for side in (False, True))
    sizes = random.normal([len(own) for own in train], plan["size/predictor"].noise).tolist()
    answers = noised.conduct(study, plan, asking(study, plan, train, test, sizes, random), sizes, (0.0, 1.0))
    return json.loads(json.dumps(noised.figures(study, plan, answers), allow_nan=False)), test


def joined(parts, name):
    return np.concatenate([getattr(part, name) for part in parts])


def within(parts):
    weights = [len(part) * part.label.var() for part in parts]
    return np.average([roc_auc_score(part.label, part.rows) for part in parts], weights=weights)


def assert_covers(found, name, target, width):
    low, high = found[f"{name}_interval"]
    assert low < target < high and high - low < width, name


@pytest.mark.parametrize("noise", ["local", "shared"])
def test_a_large_study_gets_every_figure_and_a_miscoded_site_does_not_flatter_it(noise):
    random, study = np.random.default_rng(0), study_of(privacy={"noise": noise}, subgroups={"sex": {}})
    sites = [site(random, 9000, -1.5), site(random, 9000), site(random, 6000), site(random, 6000, 0.5, shift=2)]
    found, test = private(study, sites, random)
    logits, label = joined(test, "rows"), joined(test, "label")
    exact = metrics.measure(metrics.Scores(label, logits, np.ones(len(label))), 0.3)
    assert exact["auroc"] > within(test) + 0.05
    assert_covers(found, "auroc", within(test), 0.04)
    assert_covers(found, "pooled_auroc", exact["auroc"], 0.06)
    for name in ("sensitivity", "specificity", "brier", "observed_expected", "calibration_slope", "sensitivity_at_90"):
        assert_covers(found, name, exact[name], 0.15)
    assert_covers(found, "patients", 9000, 120)
    assert_covers(found, "events", label.sum(), 90)
    assert found["calibration"]["share"] == pytest.approx([0.1] * 10, abs=0.08)

    no, yes, unknown = found["subgroups"]
    for level, row in enumerate((no, yes)):
        own = joined(test, "subgroups")[:, 0] == level
        assert_covers(row, "auroc", roc_auc_score(label[own], logits[own]), 0.12)
    assert (unknown["group"], unknown["auroc"], unknown["share_interval"][0]) == ("unknown", None, 0)


@pytest.mark.parametrize("slope", [0, 1.5])
def test_small_studies_have_no_bias_and_intervals_that_cover_and_are_as_wide_as_forecast(slope):
    random, study, levels = np.random.default_rng(1), study_of(), (-2, -1, -1, 0)
    target = within([site(random, 20_000, level, slope=slope) for level in levels])
    runs = [private(study, [site(random, 400, level, slope=slope) for level in levels], random)[0] for _ in range(25)]
    low, high = np.transpose([run["auroc_interval"] for run in runs])
    assert np.mean([run["auroc"] for run in runs]) == pytest.approx(target, abs=0.02)
    assert np.mean((low < target) & (target < high)) >= 0.88
    assert forecast(study, make_plan(study), patients=1600, sites=4) == pytest.approx(np.mean(high - low), rel=0.25)
    for run in runs:
        assert (
            len(run["calibration"]["observed"]) < 10
            and min(np.subtract(*map(run["calibration"].get, ("high", "low")))) > 0.05
        )


def test_time_to_event_is_right_under_censoring_and_competing_events():
    random, study = np.random.default_rng(2), study_of(endpoint=TIMED)
    found, test = private(
        study, [site(random, 15_000, -1.5, follow=3000), site(random, 15_000, 0, follow=1400)], random
    )
    lead, pairs, *_ = sum(survival.concordance_sums(part.follow_up, part.rows, part.patients()) for part in test)
    assert_covers(found, "c_index", 0.5 + lead / pairs / 2, 0.05)
    assert headline({"test": found}).startswith("Test C-index")
    follow_up = joined(test, "follow_up")
    assert joined(test, "label").mean() < found["event_rate_interval"][0]  # which is what ignoring censoring gives
    for row in found["by_horizon"]:
        label, weight = survival.at_horizon(follow_up, row["horizon"])
        assert_covers(row, "event_rate", incidence(follow_up, row["horizon"]), 0.05)
        assert_covers(row, "auroc", roc_auc_score(label, joined(test, "rows"), sample_weight=weight), 0.08)


def test_a_study_that_holds_nobody_out_asks_for_nothing_and_points_to_validate():
    study = load_study("ms", ["split.test=0"])
    plan = make_plan(study)
    assert not [query for query in queries(study) if query.plain and plan.has(query.name)]
    assert "validate" in noised.figures(study, plan, noised.conduct(study, plan, None, [100], (0, 1)))["note"]


@pytest.mark.parametrize("epsilon", [0.1, 3, None])
@pytest.mark.parametrize("kind", ["nobody", "no events", "one score", "separated", "timed"])
def test_odd_data_gives_intervals_or_no_figure_and_never_certainty(kind, epsilon):
    random = np.random.default_rng(3)
    study = study_of(privacy={"epsilon": epsilon}, **({"endpoint": TIMED} if kind == "timed" else {}))
    own = site(random, 0 if kind == "nobody" else 100, follow=200 if kind == "timed" else 0)
    changes = {"no events": {"label": 0 * own.label}, "one score": {"rows": 0 * own.rows}}
    own = replace(own, **(changes | {"separated": {"rows": 60.0 * own.label - 30}}).get(kind, {}))
    found, _ = private(study, [own, own], random)
    for name, value in found.items():
        if isinstance(value, float) and name != "threshold":
            low, high = found[f"{name}_interval"]
            assert low <= value <= high and low < high, name
    assert ("note" in found) == (found.get("c_index", found["auroc"]) is None)
    if kind in ("nobody", "no events") and epsilon is None:
        assert found["note"] == noised.TOO_FEW
