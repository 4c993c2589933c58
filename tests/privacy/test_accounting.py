"""The plan's epsilon, against accountants that are fed independently."""

import math
from collections import Counter
from dataclasses import replace

import dp_accounting as dp
import pytest
from opacus.accountants import PRVAccountant, RDPAccountant

from fedward.errors import Refusal
from fedward.privacy import noise, statistics, step
from fedward.privacy.accounting import EVERYONE, Mechanism, epsilon
from fedward.privacy.plan import make_plan
from fedward.study.load import load_study
from harness import Network, summary


def independent(history, delta=1e-5):
    accountant = dp.pld.PLDAccountant(value_discretization_interval=2e-4)
    for multiplier, rate, steps in history:
        accountant.compose(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(multiplier)), steps)
    return accountant.get_epsilon(delta)


@pytest.mark.parametrize(
    ("preset", "overrides"),
    [
        ("ms", []),
        ("glaucoma", []),
        ("ms", ["split.by=time", "training.sample_rate=1"]),
        ("ms", ["privacy.epsilon=8", "privacy.delta=1e-7", "training.sample_rate=0.07", "training.local_steps=14"]),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
def test_the_plan_spends_the_study_s_epsilon_by_opacus_s_accountants_too(preset, overrides):
    study = load_study(preset, overrides)
    plan, target = make_plan(study), study.privacy.epsilon
    assert 0.99 * target < plan.epsilon() <= target
    for position in (0.0, 0.999):
        tight, loose = PRVAccountant(), RDPAccountant()
        # The dearest test patient of a vertical study is one whose record at one site is removed.
        by_role = study.kind == "vertical" and not position
        tight.history = loose.history = [
            (m.noise / (max(m.by_role) if by_role else 1), m.sample_rate, m.steps * m.releases)
            for m in plan.mechanisms
            if m.patients[0] <= position < m.patients[1]
        ]
        # Opacus adds its allowed error to its estimate.
        found = tight.get_epsilon(plan.delta, eps_error=0.02) - 0.02
        if study.kind == "vertical" and position:  # one site's record of a training patient can be a little dearer
            assert 0.98 * target < found <= target
        else:
            assert found == pytest.approx(target, rel=0.01)
        assert target < loose.get_epsilon(plan.delta) < 1.25 * target


@pytest.mark.parametrize("by", ["patient", "time"])
def test_reported_epsilon_is_that_of_the_noise_that_a_run_really_drew(tmp_path, monkeypatch, by):
    drawn = Counter()

    def watched(total, mechanism, *, sensitivity):
        drawn[mechanism.name, mechanism.noise, mechanism.sample_rate] += 1
        return noise.add_noise(total, mechanism, sensitivity=sensitivity)

    monkeypatch.setattr(step, "add_noise", watched)
    monkeypatch.setattr(statistics, "add_noise", watched)
    monkeypatch.setattr("fedward.privacy.advice._EPSILONS", ())  # with sampling, a plan for each takes seconds
    overrides = ["training.sample_rate=0.3", "training.local_steps=3", f"split.by={by}"]
    network = Network.ms(tmp_path, sites=1, patients=30, overrides=overrides)
    reported = summary(network.train(rounds=3))["privacy"]["epsilon"]

    assert sorted(drawn.values()) == [1, 1, 1, 1, 1, 2, 2, 9]
    training, test = (
        [(*key[1:], n) for key, n in drawn.items() if (key[0] in ("tested", "ranks", "bins")) == t]
        for t in (False, True)
    )
    expected = max(independent(training), independent(test)) if by == "patient" else independent(training + test)
    (site,) = network.sites.values()
    assert reported == pytest.approx(expected, rel=1e-3)
    assert site.ledger.spent("patients") == pytest.approx(expected, rel=1e-3)


def test_mechanisms_compose_wherever_one_patient_could_meet_them():
    low, high = (Mechanism(name="a", patients=span, noise=2.0) for span in ((0.0, 0.3), (0.3, 1.0)))
    once, twice = (pytest.approx(independent([(2.0, 1.0, n)]), rel=1e-3) for n in (1, 2))
    assert epsilon({"key": [low, high]}, 1e-5) == once
    assert epsilon({"key": [replace(low, patients=(0.0, 0.4)), high]}, 1e-5) == twice
    assert epsilon({"key": [low], "another key": [high]}, 1e-5) == twice


def test_a_long_chain_of_runs_under_different_splits_is_composed():
    run = [Mechanism(name="a", patients=span, noise=n) for span, n in (((0.0, 0.3), 9.0), ((0.3, 1.0), 8.0))]
    found = epsilon({str(number): run for number in range(40)}, 1e-5)
    assert found == pytest.approx(independent([(8.0, 1.0, 40)]), rel=1e-3)


def test_no_noise_is_unbounded_and_no_release_is_free():
    bare = Mechanism(name="a", patients=EVERYONE)
    assert epsilon({"": [bare]}, 1e-5) == make_plan(load_study("ms", ["privacy.epsilon=null"])).epsilon() == math.inf
    assert epsilon({"": [replace(bare, releases=0)]}, 1e-5) == epsilon({}, 1e-5) == 0


def test_randomised_labels_cost_about_their_epsilon_on_top_of_the_study_s():
    study = load_study("glaucoma")
    plan = make_plan(study)
    others, own = (epsilon({"": [*plan.mechanisms, *labels]}, plan.delta) for labels in ([], [plan.labels]))
    assert others == plan.epsilon()
    assert study.labels.epsilon + 0.8 * others < own <= study.labels.epsilon + others + 1e-3


def test_a_round_budget_is_within_the_study_s_maximum():
    study = load_study("ms")
    for rounds in (0, study.training.max_rounds + 1):
        with pytest.raises(Refusal, match="max_rounds"):
            make_plan(study, rounds)
