"""What follows from a study's size: its model, its calibration, its intervals and the advice before it."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from typer.testing import CliRunner

from fedward import prediction
from fedward.crypto import sums
from fedward.inputs.visits.windows import read_windows
from fedward.privacy import statistics
from fedward.privacy.accounting import EVERYONE, Mechanism
from fedward.privacy.advice import advice
from fedward.privacy.plan import make_plan
from fedward.privacy.queries import Public
from fedward.privacy.queries.bins import Bins
from fedward.privacy.queries.residuals import Residuals
from fedward.reports import calibration
from fedward.samples import Samples
from fedward.study.load import load_study
from fedward.study.mapping import Mapping
from fedward.training.build import build
from fedward.training.deep_path import with_deep_path
from fedward.training.trained import Model
from fedward_deploy.cli import app
from harness import SMALL_MS, Network, ms_data, summary


@pytest.mark.parametrize(("needs", "deep"), [(1000, False), (5, True)])
def test_the_deep_path_is_trained_only_when_the_study_is_worth_enough_patients(tmp_path, needs, deep):
    network = Network.ms(tmp_path, overrides=[f"model.deep_patients={needs}"], allow_exact=True)
    results = network.train()
    assert summary(results)["deep_path"] == deep
    assert ("a logistic regression on" in (results / "report.html").read_text()) != deep
    for folder in (results, network.sites["site-01"].results("ms", results.name)):
        assert (Model.load(folder).last.streams is not None) == deep


@pytest.mark.parametrize("topology", ["star", "ring"])
def test_a_small_study_packs_three_values_a_number_and_opens_the_sum_of_its_updates(tmp_path, monkeypatch, topology):
    network = Network.ms(tmp_path, overrides=["model.width=32", "training.rounds=1", f"federation.topology={topology}"])
    encrypt, decrypt, parts, totals = sums.encrypt, sums.decrypt, [], []
    monkeypatch.setattr(sums, "encrypt", lambda values, *rest: parts.append(values) or encrypt(values, *rest))
    monkeypatch.setattr(sums, "decrypt", lambda total, key: totals.append((total, key)) or decrypt(total, key))
    network.train()
    ((total, key),) = [each for each in totals if each[0].packing.digits == 3]
    plain = np.sum([part for part in parts if len(part) == total.length], axis=0)
    assert 0 < (decrypt(total, key) - plain).var() < 0.01 * plain.var()


def test_a_later_run_adds_the_deep_path_to_a_linear_model(tmp_path):
    network = Network.ms(tmp_path, overrides=["model.deep_patients=1000"])
    first = Model.load(network.train())
    samples = read_windows(network.study, tmp_path / "visits.csv", Mapping()).samples
    grown = build(network.study, "predictor").load(with_deep_path(network.study, first.last.weights()))
    assert np.ptp(first.last.logits(samples)) > 0
    np.testing.assert_allclose(grown.logits(samples), first.last.logits(samples), atol=1e-5)

    network.enrol(load_study("ms", SMALL_MS))
    assert summary(network.train(new_run=True, start_from="last"))["deep_path"]


@pytest.mark.parametrize("stated", [0.05, 0.45])
def test_risks_are_calibrated_on_other_patients_when_the_stated_event_rate_is_wrong(tmp_path, stated):
    overrides = [f"event_rate={stated}", "model.deep_weight=0", "training.pgd.steps=0"]
    network = Network.ms(tmp_path, patients=3000, overrides=overrides)
    model = Model.load(network.train(rounds=10))
    samples = read_windows(network.study, ms_data(tmp_path, 5000), Mapping()).samples
    risk = prediction.risks(model, samples)["risk"].to_numpy()
    assert np.abs(np.bincount((10 * risk).astype(int), risk - samples.label)).sum() / len(risk) < 0.04
    assert roc_auc_score(samples.label, risk) > 0.64


@pytest.mark.parametrize(("shift", "factor"), [(0, 1), (0.8, 1), (-0.5, 0.5), (0.3, 2)])
def test_two_corrections_without_noise_come_near_the_pooled_fit(shift, factor):
    random = np.random.default_rng(0)
    logits = random.normal(0, 1 / factor, 20_000)
    label = (random.random(len(logits)) < expit(factor * logits + shift - 1.4)).astype(np.int8)
    samples = Samples(pd.DataFrame({"patient_id": np.arange(len(label))}), logits, label)
    slope, intercept, covariance, silent = (
        1.0,
        -1.4,
        calibration.PRIOR_COVARIANCE,
        Mechanism(name="", patients=EVERYONE),
    )
    for _ in range(2):
        residuals = statistics.noised_sum(
            Residuals(), samples, slope * logits, Public(load_study("ms"), intercept), silent, per_patient=16
        )
        found = calibration.correction(residuals / len(label), 0, covariance)
        slope, intercept, covariance = slope * found.factor, intercept + found.shift, found.covariance
    pooled = LogisticRegression(C=1e6).fit(logits[:, None], label)
    assert (slope, intercept) == pytest.approx((pooled.coef_[0, 0], pooled.intercept_[0]), rel=0.1)


def test_a_correction_that_is_all_noise_changes_little():
    draws = np.random.default_rng(0).normal([0, 0, 0.2, 0, 0.1], 50, (200, 5))
    found = [calibration.correction(draw, 50, calibration.PRIOR_COVARIANCE) for draw in draws]
    assert np.std([each.shift for each in found]) < 0.35 and np.std(np.log([each.factor for each in found])) < 0.35


@pytest.mark.parametrize("study", ["ms", "glaucoma", "glaucoma-paper"])
def test_a_scaled_block_gives_scaled_logits(study):
    study, random = load_study(study), np.random.default_rng(0)
    model = build(study, list(study.blocks())[-1])
    model.load(model.weights() + random.normal(0, 0.1, model.size()))
    shape = (12, len(study.inputs()) + 1) if study.kind == "horizontal" else (3, 4 + 128 * study.joint)
    samples = Samples(
        pd.DataFrame(index=range(9)), random.uniform(0.5, 1, (9, *shape)).astype("f").round(), np.zeros(9)
    )
    before = model.logits(samples)
    np.testing.assert_allclose(model.scaled(1.7).logits(samples), 1.7 * before, atol=1e-4)


def test_more_of_a_patients_samples_count_as_the_study_grows():
    study = load_study("ms")
    limits = [
        statistics.counted_samples(study, make_plan(study), Bins(), "predictor", [n] * 10) for n in (5, 500, 10**8)
    ]
    assert limits[0] == 4 < limits[1] < limits[2] == 64


@pytest.mark.parametrize(("name", "overrides"), [("ms", ["privacy.epsilon=1"]), ("glaucoma", [])])
def test_what_is_said_to_help_a_small_study_does(name, overrides):
    found = advice(load_study(name, overrides), None, patients=500, sites=10)
    assert found["too_small"] and found["worth"] < found["training_patients"] / 4
    patients, epsilon = int(found["would_help"][0].split()[1].replace(",", "")), found["would_help"][1].split()[-1]
    assert not advice(load_study(name, overrides), None, patients=patients, sites=10)["too_small"]
    assert advice(load_study(name, overrides), None, patients=int(0.8 * patients), sites=10)["too_small"]
    assert not advice(load_study(name, [f"privacy.epsilon={epsilon}"]), None, patients=500, sites=10)["too_small"]
    assert any("shared" in line for line in found["would_help"]) == (name == "ms")


def test_the_privacy_command_warns_only_of_a_study_that_is_too_small():
    def privacy(*arguments):
        return CliRunner().invoke(app, ["privacy", "ms", *arguments], catch_exceptions=False).stdout

    assert "too small" in privacy("--patients=100") and "too small" in privacy("--patients=1")
    assert "too small" not in privacy() + privacy("--set=privacy.epsilon=null")
    forecast = json.loads(privacy("--patients=5000", "--json"))["forecast"]
    assert (forecast["too_small"], forecast["deep_path"]) == (False, True)
