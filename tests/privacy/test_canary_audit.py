"""The audit's bound stays under the claim, and passes it when a bug is planted in the private step."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import ndtr
from typer.testing import CliRunner

from fedward.audit import report
from fedward.audit.canaries import mu_from_mistakes
from fedward.privacy import noise, step
from fedward.privacy.plan import make_plan
from fedward.study.load import load_study
from fedward_deploy.cli import app
from harness import TABLES

SETTINGS = ["model.deep_weight=0", "training.pgd.steps=1", "training.rounds=10", "training.sample_rate=0.5"]
SETTINGS += ["privacy.epsilon=3", "privacy.size_share=0.03", "privacy.calibration_share=0.1", "training.clip=1"]
STUDY = load_study("ms", SETTINGS)
WIDE = "".join(f"x{n}: {{centre: 0, scale: 1}}, " for n in range(150))


def clip_each_window(monkeypatch):
    real = step.clipped_sum

    def planted(model, samples, objective, *, clip):
        alone = replace(samples, keys=samples.keys.assign(patient_id=range(len(samples))))
        return real(model, alone, objective, clip=clip)

    monkeypatch.setattr(step, "clipped_sum", planted)


def halve_the_noise(monkeypatch):
    monkeypatch.setattr(step, "add_noise", lambda total, m, *, bound: noise.add_noise(total, m, bound=bound / 2))


def reuse_the_seed(monkeypatch):
    monkeypatch.setattr(noise, "secure_generator", lambda: np.random.default_rng(1))


def test_the_bound_is_under_the_claim_and_not_far_under():
    assert 0.8 < report.lower_bound(STUDY, make_plan(STUDY), trials=200, confidence=0.99) < 3


@pytest.mark.parametrize("plant", [clip_each_window, halve_the_noise, reuse_the_seed])
def test_a_planted_bug_takes_the_bound_over_the_claim(monkeypatch, plant):
    plant(monkeypatch)
    assert report.lower_bound(STUDY, make_plan(STUDY), trials=200, confidence=0.99) > 3


@pytest.mark.parametrize("mu", [0, 1, 3])
def test_the_bound_on_a_known_shift_holds_with_its_confidence(mu):
    mistakes = np.random.default_rng(0).binomial(100, ndtr(-mu / 2), (300, 2))
    bounds = np.array([mu_from_mistakes(*pair, trials=100, error=0.05) for pair in mistakes])
    assert np.mean(bounds > mu) <= 0.05
    assert bounds.mean() >= 0.4 * mu
    assert mu_from_mistakes(100, 0, trials=100, error=0.05) == 0


def test_the_command_audits_every_block_of_a_study_file(tmp_path):
    (path := tmp_path / "study.yaml").write_text(TABLES.replace("a: {centre: 0, scale: 1}, ", WIDE))
    done = CliRunner().invoke(app, ["audit", str(path), "--trials", "20", "--confidence", "0.9999", "--json"])
    found = json.loads(done.stdout)
    assert done.exit_code == 0
    assert found["lower_bound"] <= found["claimed"] < found["lower_bound_without_noise"]
    assert list(found["membership"]) == ["left", "right", "fusion"]
    assert found["membership"]["left"]["without_noise"] > max(0.8, found["membership"]["left"]["private"])
    assert found["inversion"]["left"]["without_noise"] > 0.9 > 0.5 > found["inversion"]["left"]["private"]
    assert "stays under the claim" in report.as_text(found)


def test_the_command_fails_when_the_claim_is_broken(monkeypatch):
    reuse_the_seed(monkeypatch)
    done = CliRunner().invoke(app, ["audit", "ms", "--trials", "20", *(f"--set={each}" for each in SETTINGS)])
    assert (done.exit_code, "ABOVE the claim" in done.stdout) == (1, True)


def test_a_run_never_imports_the_audit():
    modules = "fedward_deploy.cli, fedward_deploy.simulate, fedward_client.service, fedward_server.runs"
    code = f"import sys, {modules}; sys.exit('fedward.audit' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
