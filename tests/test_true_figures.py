"""Figures that could mislead: each is right, or says that it cannot be given."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit

from fedward.privacy import plan as plans
from fedward.privacy.queries import queries
from fedward.reports import bootstrap, metrics, noised
from fedward.reports.exact import Results
from fedward.reports.metrics import Scores
from fedward.reports.report import by_site
from fedward.reports.summary import summarise
from fedward.samples import Samples
from fedward.study.load import load_study
from fedward.training.block import Block
from fedward.training.trained import Model
from fedward_client.run import SiteRun
from fedward_deploy import api
from fedward_proto.payloads_pb2 import Request
from harness import DirectGrid, Network, ms_data, summary, table_data
from test_report import own, words

LINEAR = ["model.deep_weight=0", "training.pgd.steps=0"]
SHARED = {"sites": 5, "allow_shared_noise": True}


class Losing(DirectGrid):
    """Loses each site from the first request that `when` picks."""

    def __init__(self, network, when):
        super().__init__(network)
        self.when = when

    def answer(self, site, content):
        if self.when(site, Request.FromString(content)):
            self.down.add(site)
            return None
        return super().answer(site, content)


class Given(Block):
    """Its inputs are its logits."""

    def logits(self, samples):
        return samples.rows


def scored(logits, label, patient=None):
    keys = pd.DataFrame({"patient_id": np.arange(len(label)) if patient is None else patient})
    return Samples(keys, np.asarray(logits, float), np.asarray(label, np.int8))


def pooled(*sites, study=None):
    """The coordinator's exact figures."""
    study = study or load_study("ms")
    total = sum(Results.of(study, Given(), 0, site, site, seed=n).pack().round() for n, site in enumerate(sites))
    return summarise(study, Results.unpack(study, total), study.flag_from())["test"]


@pytest.fixture(scope="module", params=[0.08, 0.4])
def guessed(request, tmp_path_factory):
    """A run on default policies whose study has a wrong event rate and a threshold of its own, and other patients."""
    root = tmp_path_factory.mktemp("guessed")
    network = Network.ms(root, patients=3000, overrides=[*LINEAR, f"event_rate={request.param}", "threshold=0.25"])
    return network, network.train(rounds=10), ms_data(tmp_path_factory.mktemp("others"), 2000)


def test_a_prevalence_shifts_risks_from_the_models_own_base_rate(guessed):
    network, folder, data = guessed
    model, visits = Model.load(folder), pd.read_csv(data)
    found = api.predict(model, data, prevalence=0.17)
    assert found.risks["risk"].mean() == pytest.approx(0.17, abs=0.06)
    assert f"base rate of {model.base_rate.rate:.3g} (95% interval" in found.notes[-1]
    assert Model.load(network.sites["site-02"].results("ms", folder.name)).base_rate == model.base_rate
    one = visits[visits["patient_id"] == found.risks["patient_id"][0]]
    alone = api.predict(model, one, prevalence=0.17).risks
    np.testing.assert_allclose(alone["risk"], found.risks["risk"][: len(alone)], atol=2e-6)


def test_a_model_with_no_stored_base_rate_shifts_from_made_up_patients_and_says_so(guessed, tmp_path):
    _, folder, data = guessed
    Model.load(folder).save(tmp_path)
    fields = json.loads((tmp_path / "model.json").read_text())
    del fields["base_rate"], fields["calibrated"], fields["coarse_evidence"]
    (tmp_path / "model.json").write_text(json.dumps(fields | {"version": 2}))
    found = api.predict(Model.load(tmp_path), data, prevalence=0.17)
    assert 0.08 < found.risks["risk"].mean() < 0.25  # from the guesses it would be 0.32 and 0.06
    assert "made-up patients" in found.notes[-1]


def test_the_default_report_flags_at_the_models_threshold(guessed):
    _, folder, data = guessed
    test, exact = summary(folder)["test"], api.evaluate(Model.load(folder), data)["test"]
    assert (test["exact"], test["threshold"]) == (False, 0.25)
    assert test["specificity"] == pytest.approx(exact["specificity"], abs=0.12)
    assert "Flagging risks of 0.25 or more" in words(folder)


def test_a_run_that_an_earlier_release_began_finishes_with_pooled_figures(tmp_path, monkeypatch):
    """Its budget for the test is all in one table of risks."""
    monkeypatch.setattr(plans, "queries", lambda study: [q for q in queries(study) if q.name in ("residuals", "bins")])
    folder = Network.ms(tmp_path, patients=2500, overrides=LINEAR).train()
    test = summary(folder)["test"]
    assert (test["auroc"], test["note"]) == (None, noised.ONLY_POOLED)
    assert test["pooled_auroc_interval"][0] < test["pooled_auroc"] and 0 < test["specificity"] < 1


@pytest.mark.parametrize("noise", ["local", "shared"])
def test_a_feature_that_one_site_has_swapped_does_not_raise_the_auroc(tmp_path, noise):
    overrides, options = [*LINEAR, f"privacy.noise={noise}"], SHARED if noise == "shared" else {}
    network = Network.ms(tmp_path, patients=6000, overrides=overrides, allow_exact=True, **options)
    path = sorted((shard[0] for shard in network.shards.values()), key=lambda path: path.stat().st_size)[-2]
    visits = pd.read_csv(path)
    visits.assign(relapse=1 - visits["relapse"]).to_csv(path, index=False)
    network.join(path.parents[1].name, allow_exact=True, allow_shared_noise=True)  # its operator confirms it
    folder = network.train(rounds=10)
    found, rows = summary(folder), by_site(site.results("ms", folder.name) for site in network.sites.values())
    rows = [row for row in rows if row["auroc"] is not None]
    weights = [row["events"] * (1 - row["events"] / row["samples"]) for row in rows]
    within = np.average([row["auroc"] for row in rows], weights=weights)
    assert found["test"]["auroc"] == pytest.approx(within, abs=2e-3)
    private = found["noised_test"]
    assert private["auroc"] == pytest.approx(within, abs=0.06) and private["auroc"] < private["pooled_auroc"]
    assert found["test"]["pooled_auroc"] > within + 0.05
    assert "at the same site" in words(folder)


def test_sites_that_differ_only_in_their_level_have_an_auroc_of_one_half():
    random = np.random.default_rng(0)
    sites = [scored(random.normal(level, 0.5, 2000), random.random(2000) < expit(level)) for level in (-2, 2)]
    test = pooled(*sites)
    assert test["auroc_interval"][0] < 0.5 < test["auroc_interval"][1] < 0.56
    assert test["pooled_auroc"] > 0.85
    apart = pooled(scored(np.zeros(50), np.zeros(50)), scored(np.ones(50), np.ones(50)))
    assert (apart["auroc"], apart["pooled_auroc"]) == (None, 1)


@pytest.mark.parametrize("threshold", [0.2, 0.999, 0.001])
def test_no_interval_has_zero_width_at_perfect_separation(threshold):
    label = np.arange(60) % 2
    site, study = scored(6 * label - 4, label), load_study("ms", [f"threshold={threshold}"])
    for test in (
        bootstrap.intervals(Scores(label, site.rows, np.ones(60)), np.arange(60), threshold),
        pooled(site, study=study),
    ):
        widths = {key: np.ptp(value) for key, value in test.items() if key.endswith("_interval")}
        assert min(width for key, width in widths.items() if not key.startswith(("brier", "ece"))) > 0.02
        assert test["auroc_interval"] == pytest.approx([0.025 ** (1 / 30), 1], abs=0.02)


@pytest.mark.parametrize("without", [1, 20])
def test_no_auroc_rests_on_one_patient_without_the_event(without):
    label, patient = np.repeat([0, 1], [without, 40]), np.repeat(np.arange(41), [without, *[1] * 40])
    site = scored(label + np.linspace(0, 1, len(label)), label, patient)
    test = pooled(site)
    assert test["auroc"] is None and "pooled_auroc" not in test and test["note"] == metrics.FEW_OUTCOMES


def test_the_label_site_and_evaluate_flag_a_modality_that_gives_the_label_away(tmp_path):
    study, data = table_data(tmp_path)
    labels = pd.read_csv(data / "labels.csv")
    labels.assign(c=2 * labels["label"] - 1).drop(columns="label").to_csv(data / "right.csv", index=False)
    pd.read_csv(data / "left.csv").merge(labels).query("label == 1").to_csv(data / "left.csv", index=False)
    network = Network(tmp_path, study, data)
    folder = network.train()
    site = network.sites["site-03"].results("tables", folder.name)
    for found in (own(site), api.evaluate(Model.load(folder), data)):
        assert [(row["modality"], row["by"]) for row in found["leakage"]] == [
            ("left", "presence"),
            ("right", "evidence"),
        ]
    assert "Likely leakage" in words(site) and "leakage" not in summary(folder)
    assert not re.search(r"\(([\d.]+) to \1\)", words(site))


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    network = Network.tables(tmp_path_factory.mktemp("tables"), allow_exact=True, overrides=["threshold=0.55"])
    folder = network.train()
    return network, folder, network.sites["site-03"].results("tables", folder.name)


def test_sound_modalities_are_not_flagged(tables):
    assert own(tables[2])["leakage"] == [] and "Likely leakage" not in words(tables[2])


def test_the_table_of_sites_and_the_table_of_modalities_agree(tables):
    _, folder, site = tables
    rows, views = {row["site"]: row for row in by_site([site])}, summary(folder)["views"]
    (right,) = (view for view in views if view["kept"] == ["right"])
    for key in ("accuracy", "f1", "sensitivity"):
        assert (rows["site-03"][key], rows["site-03: right"][key]) == pytest.approx((views[0][key], right[key]))


def test_pooling_moves_no_score_across_the_threshold():
    logits, label = logit(0.2) + np.linspace(-1e-3, 1e-3, 41), np.arange(41) >= 20
    assert pooled(scored(logits, label))["accuracy"] == 1


def test_each_risk_names_the_modalities_that_it_rests_on(tables):
    network, folder, _ = tables
    risks = api.predict(Model.load(folder), network.root / "data").risks
    assert risks.columns[-1] == "modalities" and set(risks["modalities"]) == {"left", "right", "left+right"}
    assert list(risks["modalities"] == "left") == list(risks["attention_right"] == 0)


def test_only_sites_that_trained_are_credited(tmp_path):
    network = Network.ms(tmp_path, sites=5, overrides=LINEAR)
    lost_from = {"site-04": 2, "site-05": 1}
    folder = network.train(Losing(network, lambda site, r: r.task == "train" and r.round == lost_from.get(site)))
    found = summary(folder)
    assert (found["sites"], found["site_names"]) == (4, list(network.sites)[:4])
    assert found["absent_sites"] == ["site-05"]
    assert "site-04 trained in 1 of 2 rounds. On the roster, but in no round: site-05." in words(folder)


@pytest.mark.parametrize("lost", [[0], [0, 1], [0, 1, 2]])
def test_a_model_that_lost_its_calibration_steps_says_so_everywhere(tmp_path, lost):
    overrides = [*LINEAR, "privacy.noise=shared", "event_rate=0.08"]
    network = Network.ms(tmp_path, patients=3000, overrides=overrides, **SHARED)

    def the_holder(_, request):
        if request.task == "decrypt":
            grid.down.clear()
        return "residuals" in request.sums and request.step in lost

    folder = network.train(grid := Losing(network, the_holder))
    model, calibrated = Model.load(folder), len(lost) <= 2
    found = api.predict(model, tmp_path / "visits.csv")
    if calibrated:
        assert found.risks["risk"].mean() == pytest.approx(0.17, abs=0.07)
    assert summary(folder)["calibrated"] is model.calibrated is calibrated
    assert any("not calibrated" in note for note in found.notes) != calibrated
    assert words(folder).count("not calibrated") == (0 if calibrated else 2)


def test_a_patient_with_thousands_of_visits_has_a_bounded_number_scored(tmp_path, monkeypatch):
    network, samples, logits, most = Network.ms(tmp_path, overrides=LINEAR), SiteRun.samples, Block.logits, {}

    def crowded(run, *given, **options):
        found = samples(run, *given, **options)
        if task[0] in ("residuals", "bins") and len(found):
            return found.take(np.append(np.zeros(5000, int), np.arange(len(found))))
        return found

    def counted(block, given):
        most[task[0]] = max(most.get(task[0], 0), np.bincount(given.patients()).max(initial=0))
        return logits(block, given)

    task = [""]
    monkeypatch.setattr(SiteRun, "samples", crowded)
    monkeypatch.setattr(Block, "logits", counted)
    network.train(Losing(network, lambda _, request: task.insert(0, request.task)))
    assert (most["residuals"], most["bins"]) == (64, 64)


def test_youdens_threshold_reaches_the_noised_and_the_exact_figures(tmp_path):
    overrides = [*LINEAR, "threshold=youden", "split.validation=0.15"]
    network = Network.ms(tmp_path, patients=2500, overrides=overrides, allow_exact=True, cap=np.inf)
    folder = network.train()
    found, sites = summary(folder), [own(site.results("ms", folder.name)) for site in network.sites.values()]
    assert found["noised_test"]["threshold"] == Model.load(folder).threshold != 0.2
    assert found["noised_test"]["specificity"] == pytest.approx(found["test"]["specificity"], abs=0.12)
    known = [site["test"]["confusion"]["fp"] for site in sites if "confusion" in site["test"]]
    small = sum(site["cohort"]["test"]["samples"] for site in sites if "confusion" not in site["test"])
    assert sum(known) <= found["test"]["confusion"]["fp"] <= sum(known) + small
