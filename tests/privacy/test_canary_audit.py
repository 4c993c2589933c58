"""The audit's bound stays under the claim, and passes it when a bug is planted in the private step."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import ndtr
from typer.testing import CliRunner

from fedward.audit import attacks, report
from fedward.audit.canaries import mu_from_mistakes
from fedward.audit.patients import as_patients, random_inputs
from fedward.errors import FedwardError
from fedward.privacy import noise, statistics, step
from fedward.privacy.plan import make_plan
from fedward.privacy.releases import Noised
from fedward.privacy.tasks import plan_for
from fedward.study.load import load_study, presets
from fedward.training.build import build
from fedward.training.objective import Objective
from fedward_deploy.cli import app
from harness import TABLES

SETTINGS = ["model.deep_weight=0", "training.pgd.steps=1", "training.rounds=10", "training.sample_rate=0.5"]
SETTINGS += ["privacy.epsilon=3", "privacy.size_share=0.03", "privacy.calibration_share=0.1", "training.clip=1"]
STUDY = load_study("ms", SETTINGS)
UNPACKED = "".join(f"x{n}: {{centre: 0, scale: 1}}, " for n in range(150))


def clip_each_window(monkeypatch):
    real = step.clipped_sum

    def planted(model, samples, objective, *, clip):
        alone = replace(samples, keys=samples.keys.assign(patient_id=range(len(samples))))
        return real(model, alone, objective, clip=clip)

    monkeypatch.setattr(step, "clipped_sum", planted)


def halve_the_noise(monkeypatch):
    monkeypatch.setattr(
        step, "add_noise", lambda total, m, *, sensitivity: noise.add_noise(total, m, sensitivity=sensitivity / 2)
    )


def reuse_the_seed(monkeypatch):
    monkeypatch.setattr(noise, "secure_generator", lambda: np.random.default_rng(1))


def test_the_bound_is_under_the_claim_and_not_far_under():
    assert 0.8 < report.lower_bound(STUDY, make_plan(STUDY), trials=200, confidence=0.99) < 3


@pytest.mark.parametrize("plant", [clip_each_window, halve_the_noise, reuse_the_seed])
def test_a_planted_bug_takes_the_bound_over_the_claim(monkeypatch, plant):
    plant(monkeypatch)
    assert report.lower_bound(STUDY, make_plan(STUDY), trials=200, confidence=0.99) > 3


@pytest.mark.parametrize(
    ("name", "task", "settings"),
    [
        ("examples/heart.yaml", "train", ["ratios=[age, sex]", "subgroups={sex: {}}"]),
        ("examples/tcga_brca.yaml", "train", []),
        ("examples/acrima-sites.yaml", "train", []),
        ("examples/tcga_brca.yaml", "validate", []),
        ("examples/heart.yaml", "describe", []),
        ("examples/kim2017.yaml", "describe", []),
    ],
)
def test_every_noised_release_is_measured(name, task, settings):
    study = load_study(name, settings)
    plan = plan_for(study, task, 2)
    quiet = replace(plan, mechanisms=tuple(replace(m, noise=0.0) for m in plan.mechanisms))
    shifts = report.shift_bounds(study, quiet, trials=8, confidence=0.5)
    assert shifts.keys() == {release.name for release in plan.releases if isinstance(release, Noised)}
    assert min(shifts.values()) > 0


def leave_patients_unclipped(monkeypatch):
    monkeypatch.setattr(statistics, "clipped_sum", lambda query, rows, *_: rows.sum(axis=0))


def halve_the_noise_of_statistics(monkeypatch):
    monkeypatch.setattr(statistics, "add_noise", lambda total, m, **_: noise.add_noise(total, m, sensitivity=0.5))


@pytest.mark.parametrize("plant", [None, leave_patients_unclipped, halve_the_noise_of_statistics])
def test_a_bug_in_the_statistics_fails_the_audit_of_a_validation(monkeypatch, plant):
    if plant:
        plant(monkeypatch)
    done = CliRunner().invoke(app, ["audit", "ms", "--task=validate", "--confidence=0.9999", "--trials=150"])
    assert (done.exit_code, "ABOVE the claim" in done.stdout) == (int(bool(plant)), bool(plant))


@pytest.mark.parametrize("mu", [0, 1, 3])
def test_the_bound_on_a_known_shift_holds_with_its_confidence(mu):
    mistakes = np.random.default_rng(0).binomial(100, ndtr(-mu / 2), (300, 2))
    bounds = np.array([mu_from_mistakes(*pair, trials=100, error=0.05) for pair in mistakes])
    assert np.mean(bounds > mu) <= 0.05
    assert bounds.mean() >= 0.4 * mu
    assert mu_from_mistakes(100, 0, trials=100, error=0.05) == 0


def test_the_command_audits_every_block_of_a_study_file(tmp_path):
    (path := tmp_path / "study.yaml").write_text(TABLES.replace("a: {centre: 0, scale: 1}, ", UNPACKED))
    done = CliRunner().invoke(app, ["audit", str(path), "--trials", "20", "--confidence", "0.9999", "--json"])
    found = json.loads(done.stdout)
    assert done.exit_code == 0
    assert found["lower_bound"] <= found["claimed"] < found["lower_bound_without_noise"]
    assert list(found["membership"]) == ["left", "right", "fusion"]
    assert found["membership"]["left"]["without_noise"] > max(0.8, found["membership"]["left"]["private"])
    assert found["inversion"]["left"]["without_noise"] > 0.9 > 0.5 > found["inversion"]["left"]["private"]
    assert "stays under the claim" in report.as_text(found)


@pytest.mark.parametrize("preset", presets())
def test_every_shipped_preset_is_audited_or_refused_in_words(preset, monkeypatch):
    """At its full size, in one round. The searches are cut short, and the canaries have their own tests."""
    monkeypatch.setattr(attacks, "VICTIMS", 1)
    monkeypatch.setattr(attacks, "MOST_STEPS", 2)
    monkeypatch.setattr(report, "shift_bounds", lambda *_, **__: {})
    done = CliRunner().invoke(app, ["audit", preset, "--rounds", "1", "--json"])
    if preset.endswith("-paper"):
        assert isinstance(done.exception, FedwardError) and "no claim to audit" in str(done.exception)
    else:
        assert done.exception is None
        assert next(iter(json.loads(done.stdout)["inversion"].values()))["without_noise"] > 0.9


def deep(*settings):
    """The `ms` network as if part-way through training, when every layer has a gradient, and a window of 5 visits."""
    study, random = load_study("ms", ["model.dropout=0", "training.pgd.steps=0", *settings]), np.random.default_rng(0)
    model = build(study, "predictor")
    model.load(model.weights() + random.normal(0, 0.05, model.size()))
    free = np.tile(np.arange(len(study.inputs()) + 1) < len(study.inputs()), (5, 1))
    return model, Objective(study.training, 0.0), random_inputs(free, 1, random), free


def test_the_attacker_expects_the_update_that_a_site_sends():
    model, objective, x, _ = deep()
    mechanism = replace(make_plan(STUDY)["training/predictor"], noise=0.0, sample_rate=1.0, steps=1)
    sent = step.local_update(model, as_patients(x, np.ones(1)), objective, mechanism, size=1)
    expected = attacks.gradient(model.requires_grad_().eval(), objective, torch.tensor(x)).detach().numpy()
    assert np.linalg.norm(sent / np.linalg.norm(sent) + expected / np.linalg.norm(expected)) < 1e-3


def test_the_gradients_own_slope_on_the_deep_path_agrees_with_finite_differences():
    model, objective, x, free = deep("model.streams=lstm")
    model.requires_grad_().eval().double()
    x, random = torch.tensor(x).double().requires_grad_(), np.random.default_rng(1)
    seen, direction = torch.tensor(random.normal(size=model.size())), torch.tensor(random.normal(size=x.shape) * free)
    (slope,) = torch.autograd.grad(attacks.gradient(model, objective, x) @ seen, x)
    above, below = ((attacks.gradient(model, objective, x + h * direction) @ seen).item() for h in (1e-7, -1e-7))
    assert (slope * direction).sum().item() == pytest.approx((above - below) / 2e-7, rel=1e-5)


def test_the_command_fails_when_the_claim_is_broken(monkeypatch):
    reuse_the_seed(monkeypatch)
    done = CliRunner().invoke(app, ["audit", "ms", "--trials", "20", *(f"--set={each}" for each in SETTINGS)])
    assert (done.exit_code, "ABOVE the claim" in done.stdout) == (1, True)


def test_a_run_never_imports_the_audit():
    modules = "fedward_deploy.cli, fedward_deploy.simulate, fedward_client.service, fedward_server.runs"
    code = f"import sys, {modules}; sys.exit('fedward.audit' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
