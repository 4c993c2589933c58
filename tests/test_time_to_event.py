"""Time to event: the labels, the likelihood, and risks that are right under censoring and competing events."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit

from fedward.errors import FedwardError
from fedward.inputs.visits.windows import read_windows
from fedward.outcomes.follow_up import event_by, incidence
from fedward.samples import Samples
from fedward.study.load import load_study, parse_study
from fedward.study.mapping import Mapping
from fedward.training import ridge
from fedward.training.build import build
from fedward.training.hazard import Hazard
from fedward.training.objective import Objective
from fedward_deploy import api
from harness import Network, summary

HORIZONS = [300, 700, 1500]
STUDY = f"""
name: timed
event_rate: 0.15
time_axis: none
endpoint: {{time: days, status: why, event: [died], censored: [alive], competing: [other], horizons: {HORIZONS}}}
features: {{x: {{centre: 0, scale: 1}}, z: {{centre: 0, scale: 1}}}}
"""


def cohort(count, seed):
    """Cause-specific hazards that rise with time, and heavy censoring. `true_days` and `true_why` have no censoring."""
    random = np.random.default_rng(seed)
    x, z = random.normal(size=(2, count))
    event = 1600 * (random.exponential(size=count) / np.exp(0.9 * x)) ** (1 / 1.5)
    other, lost = random.exponential(2500, count) * np.exp(-0.4 * z), random.uniform(0, 2200, count)
    ends = np.ceil([lost, event, other])
    why = np.array(["alive", "died", "other"])
    columns = {"days": ends.min(axis=0), "why": why[ends.argmin(axis=0)]}
    columns |= {"true_days": ends[1:].min(axis=0), "true_why": why[1 + ends[1:].argmin(axis=0)]}
    return pd.DataFrame({"patient_id": [f"p{n:05}" for n in range(count)], "x": x, "z": z} | columns)


def true_risks(table):
    return [np.mean((table["true_why"] == "died") & (table["true_days"] <= days)) for days in HORIZONS]


@pytest.fixture
def files(tmp_path):
    (tmp_path / "study.yaml").write_text(STUDY)
    cohort(3000, 0).to_csv(tmp_path / "patients.csv", index=False)
    return tmp_path / "study.yaml", tmp_path / "patients.csv"


def read(files):
    return (study := load_study(files[0])), read_windows(study, files[1], Mapping())


def test_check_gives_the_risk_that_censoring_hides(files):
    _, windows = read(files)
    found = [incidence(windows.samples.follow_up, days) for days in HORIZONS]
    assert found == pytest.approx(true_risks(cohort(3000, 0)), abs=0.02)
    assert windows.findings.counts["Risk by day 1500"] == f"{found[-1]:.1%}"
    assert windows.samples.label.mean() < found[-1] - 0.1


def test_the_incidence_is_kaplan_and_meiers_with_ties():
    follow_up = np.array([[1, 1], [2, 0], [2, 1], [3, 0], [4, 1], [9, 0]], float)
    assert incidence(follow_up, 4) == pytest.approx(1 - 5 / 6 * 4 / 5 * 1 / 2)


def test_the_derivatives_and_the_training_loss_are_the_likelihoods(files):
    study, windows = read(files)
    samples, random = windows.samples.take(np.arange(200)), np.random.default_rng(0)
    hazard, logits, h = Hazard(study, random.normal(size=len(Hazard(study).baseline))), random.normal(size=200), 1e-4
    found, (below, at, above) = (
        hazard.derivatives(logits, samples),
        (hazard.log_likelihood(logits + shift, samples) for shift in (-h, 0, h)),
    )
    assert found.score == pytest.approx((above - below) / (2 * h), abs=1e-6)
    assert found.curvature == pytest.approx((2 * at - above - below) / h**2, abs=1e-4)
    assert np.abs(found.score).max() <= 1
    for place, step in enumerate(np.eye(len(hazard.baseline))):
        baseline, shift = hazard.with_rates(np.exp(h * step))
        change = (Hazard(study, baseline).log_likelihood(logits + shift, samples) - at) / h
        assert (found.observed - found.expected)[:, place] == pytest.approx(change, abs=1e-3)

    model = build(study, "predictor").load(np.array([0.7, -0.3, 0.1])).requires_grad_()
    _, loss = Objective(study.training, -1.0, hazard=hazard).batch(model, samples, np.arange(200))
    score = hazard.derivatives(model.logits(samples) - 1, samples).score.sum()
    assert -torch.autograd.grad(loss(), model.head.bias)[0].item() == pytest.approx(score, abs=1e-3)


def test_a_ridge_fit_finds_the_risks(files):
    study, windows = read(files)
    fit = ridge.fit(study, windows.samples.rows, windows.samples, penalty=1)
    risks = Hazard(study, fit.baseline).risks(fit.logits(windows.samples.rows))
    assert risks.mean(axis=0) == pytest.approx(true_risks(cohort(3000, 0)), abs=0.025)


def test_a_private_run_gives_true_risks_that_never_fall_with_time(files, tmp_path):
    """The stated rate is a third of the true one, and every site is on its default policy."""
    network = Network(tmp_path, *files, sites=2, overrides=["training.rounds=8"])
    model, fresh = api.load_model(folder := network.train()), cohort(4000, 1)
    found = api.predict(model, fresh[["patient_id", "x", "z"]], explain=True)
    risks = found.risks[[f"risk_{days}" for days in HORIZONS]].to_numpy()
    assert list(found.risks) == ["patient_id", "risk_300", "risk_700", "risk_1500", "risk", "flag"]
    assert risks.mean(axis=0) == pytest.approx(true_risks(fresh), abs=0.07)
    assert (np.diff(risks) >= 0).all() and (risks[:, -1] == found.risks["risk"]).all()
    logits = found.explanation.groupby("patient_id")["contribution"].sum()
    assert expit(logits.to_numpy()) == pytest.approx(risks[:, -1], abs=1e-4)
    assert set(found.explanation["part"]) == {"baseline", "x", "z", "remainder"}
    site = next(iter(network.sites.values())).results("timed", folder.name)
    assert api.load_model(site).baseline == model.baseline
    for test in summary(folder)["test"], api.evaluate(model, fresh)["test"]:
        assert test["c_index"] == pytest.approx(0.72, abs=0.12)


def test_times_in_years_are_pointed_out_and_can_be_mapped(files):
    study, windows = read(files)
    table = pd.read_csv(files[1])
    table.assign(days=table["days"] / 365.25).to_csv(files[1], index=False)
    assert any("months or years" in note for note in read(files)[1].findings.notes)
    mapped = read_windows(study, files[1], Mapping(units={"days": "years"})).samples
    assert np.array_equal(mapped.follow_up, windows.samples.follow_up)


def test_confirmed_worsening_has_a_day_and_is_censored_where_it_could_not_be_confirmed(tmp_path):
    scores = {"rises": [2, 2, 2, 3, 3, 3], "recovers": [2, 2, 3, 2, 2, 2], "late": [2, 2, 2, 2, 2, 3]}
    rows = [(name, 200 * n, edss, 0) for name, own in scores.items() for n, edss in enumerate(own)]
    pd.DataFrame(rows, columns=["patient_id", "visit_date", "edss", "relapse"]).to_csv(tmp_path / "v.csv", index=False)

    def first(confirm_days):
        endpoint = f"endpoint={{rule: edss, horizons: [730, 1825], confirm_days: {confirm_days}}}"
        study = load_study("ms", [endpoint, "time_axis=day", "index_visits=first"])
        samples = read_windows(study, tmp_path / "v.csv", Mapping()).samples
        return dict(zip(samples.keys["patient_id"], samples.follow_up.tolist(), strict=True))

    assert first(180) == {"rises": [600, 1], "recovers": [800, 0], "late": [800, 0]}
    assert first(450) == {"rises": [400, 0], "recovers": [400, 0], "late": [400, 0]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"horizons": [700, 300]}, "must rise"),
        ({"horizon": 300}, "not both"),
        ({"competing": [1]}, "under both event and competing"),
        ({"label": "y"}, "label column alone"),
        ({"horizons": []}, "needs time, status and horizons"),
    ],
)
def test_a_bad_endpoint_is_named(change, message):
    endpoint = {"time": "t", "status": "s", "horizons": [300]} | change
    fields = {"name": "a", "event_rate": 0.2, "features": {"x": {"kind": "binary"}}, "endpoint": endpoint}
    with pytest.raises(FedwardError, match=message):
        parse_study(fields, "study.yaml")


def test_samples_keep_their_follow_up_on_the_disk(files, tmp_path):
    samples = read(files)[1].samples.without({"p00000"})
    samples.save(tmp_path / "kept")
    assert np.array_equal(event_by(Samples.load(tmp_path / "kept").follow_up, 1500), samples.label)
