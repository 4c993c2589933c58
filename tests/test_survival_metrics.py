"""Exact time-to-event metrics, against scikit-survival and against outcomes that were never censored."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sksurv import metrics as reference
from sksurv.nonparametric import cumulative_incidence_competing_risks
from sksurv.util import Surv

from fedward.reports import survival
from fedward.reports.exact import Results
from fedward.reports.summary import NOT_FOLLOWED, summarise
from fedward.samples import Samples
from fedward.study.load import load_study
from fedward.training.block import Block
from fedward.training.hazard import Hazard
from made_up import TIMED, registry


class Given(Block):
    """Its inputs are its logits."""

    def logits(self, samples):
        return samples.rows


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return load_study(registry(tmp_path_factory.mktemp("timed"), TIMED)[0])


def site(patients, *, seed=0, followed=2500, competing=1e12):
    """A seed gives the same patients and events, however long they are followed."""
    random = np.random.default_rng(seed)
    logits = random.normal(-0.5, 1.2, patients)
    ends = [followed * random.random(patients), 1000 * np.exp(random.logistic(-logits))]
    ends.append(random.exponential(competing, patients))
    follow_up = np.column_stack([np.min(ends, axis=0), np.argmin(ends, axis=0)])
    label = ((follow_up[:, 1] == 1) & (follow_up[:, 0] <= 1000)).astype(np.int8)
    return Samples(pd.DataFrame({"patient_id": range(patients)}), logits, label, follow_up=follow_up)


def figures(study, *sites):
    """Of one site as it reports them itself, and of several through the rounded sum."""
    results = Results.of(study, Given(), 0, sites[0], sites[0])
    if len(sites) > 1:
        parts = (Results.of(study, Given(), 0, own, own, seed=n).pack().round() for n, own in enumerate(sites))
        results = Results.unpack(study, sum(parts))
    return summarise(study, results, study.flag_from(), Hazard(study).baseline)["test"]


def test_concordance_auroc_and_brier_score_agree_with_scikit_survival(study):
    samples = site(300)
    (days, status), found = samples.follow_up.T, figures(study, samples)
    outcome, risks = Surv.from_arrays(status == 1, days), Hazard(study).risks(samples.rows)
    assert found["c_index"] == pytest.approx(reference.concordance_index_censored(status == 1, days, samples.rows)[0])
    rows = pd.DataFrame(found["by_horizon"])
    np.testing.assert_allclose(
        rows["auroc"], reference.cumulative_dynamic_auc(outcome, outcome, risks, study.horizons)[0]
    )
    np.testing.assert_allclose(rows["brier"], reference.brier_score(outcome, outcome, 1 - risks, study.horizons)[1])


@pytest.mark.parametrize("seed", range(5))
def test_tied_days_and_scores_and_competing_events_agree_with_scikit_survival(seed):
    samples = site(120, seed=seed, competing=2000)
    follow_up, score = np.ceil(samples.follow_up / [100, 1]), samples.rows.round(seed % 2)
    days, status = follow_up.T
    found = survival.concordance(survival.concordance_sums(follow_up, score, np.arange(120) // 2))[0]
    never = np.where(status == 2, 1e9, days)
    assert found == pytest.approx(reference.concordance_index_censored(status == 1, never, score)[0])
    times, incidence = cumulative_incidence_competing_risks(status.astype(int), days)
    label, weight = survival.at_horizon(follow_up, 10)
    assert np.average(label, weights=weight) == pytest.approx(incidence[1, times <= 10][-1])


def test_sites_that_censor_differently_pool_to_the_figures_of_full_follow_up(study):
    short = figures(study, *(site(1200, seed=n, followed=days, competing=3000) for n, days in enumerate([1300, 4000])))
    full = figures(study, *(site(1200, seed=n, followed=1e12, competing=3000) for n in range(2)))
    for censored, known in zip(short["by_horizon"], full["by_horizon"], strict=True):
        assert censored["known"] < 0.9 * known["known"] and not censored["left_out"]
        for key in ("auroc", "pooled_auroc", "brier", "event_rate", "observed_expected", "calibration_slope"):
            low, high = censored[f"{key}_interval"]
            assert low < known[key] < high and high - low < 0.35 * known[key], key


def test_pooling_keeps_each_sites_concordance(study):
    one = site(40, competing=3000)
    own, twice = figures(study, one), figures(study, one, one)
    assert twice["c_index"] == pytest.approx(own["c_index"], abs=1e-5)
    assert 0.6 < np.ptp(twice["c_index_interval"]) / np.ptp(own["c_index_interval"]) < 0.75


def test_a_site_with_no_follow_up_until_a_horizon_is_left_out_of_it_and_counted(study):
    long, brief = site(300), site(200, seed=1, followed=800)
    early, late = figures(study, long, brief)["by_horizon"]
    assert (early["left_out"], late["left_out"]) == (0, 200)
    assert late["event_rate"] == pytest.approx(figures(study, long)["event_rate"], abs=1e-3)
    alone = figures(study, brief)
    assert (alone["auroc"], alone["note"]) == (None, NOT_FOLLOWED)
    assert alone["c_index"] > 0.6 and alone["by_horizon"][0]["mean_risk"] < expit(brief.rows).mean()
