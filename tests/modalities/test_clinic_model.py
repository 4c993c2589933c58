"""The clinic's model: it stays at the sites, nothing public depends on it, and it is no worse than going alone."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from fedward.clinic import encoder
from fedward.clinic.fusion import ClinicFusion, own_only, rows_of
from fedward.clinic.model import ClinicModel
from fedward.clinic.threshold import Target
from fedward.files import read_record
from fedward.privacy import noise
from fedward.privacy.plan import make_plan
from fedward.samples import Samples
from fedward.study.load import load_study
from fedward.training.build import build
from fedward.training.encoders import FeatureEncoder
from fedward.training.evidence import decode, encode
from fedward.training.trained import Model
from fedward_client.service import Responder
from fedward_client.storage.patient_files import withdraw
from fedward_proto.payloads_pb2 import Request
from fedward_server.checkpoint import new_id
from fedward_server.tasks.vertical import screen
from harness import TABLES, DirectGrid, Network, summary, table_data
from operators import join, site

LABEL_SITE, HOLDER = "site-03", "site-01"
STUDY = load_study("examples/kim2017.yaml", ["event_rate=0.4"])


def screened(network):
    """The risks of every labelled sample, with its row of the labels table, and the screening's notes."""
    labels, coordinator, name = network.shards[LABEL_SITE][0] / "labels.csv", network.coordinator(), new_id()
    site(network, LABEL_SITE, "queue", labels)
    screen(coordinator.federation, coordinator.state.sites, coordinator.state.members, name, None)
    path = network.sites[LABEL_SITE].results("tables", coordinator.state.id) / "screenings" / f"{name}.csv"
    return pd.read_csv(path).merge(pd.read_csv(labels)), path.with_suffix(".txt").read_text()


def own_results(network, name, file):
    return max(network.sites[name].path.glob(f"runs/*/*/{file}"), key=lambda path: path.stat().st_mtime_ns)


def kept(network, name, file):
    (path,) = network.sites[name].path.glob(f"clinic/tables/*/{file}")
    return path


class Troubled(DirectGrid):
    """Sites restart before each step of the evidence. At one, patients withdraw and the request then comes again."""

    def answer(self, name, content):
        task, folder = Request.FromString(content).task, self.responders[name].folder
        if task in ("evidence", "clinic_evidence", "fuse", "finish"):
            self.responders[name] = Responder(folder, "tables")
        reply = super().answer(name, content)
        if (name, task) == (HOLDER, "clinic_evidence"):
            (path,) = folder.path.glob("work/**/*.given.parquet")
            withdraw(folder, (first := pd.read_parquet(path))["patient_id"][:10])
            reply = Responder(folder, "tables")(content)
            self.given = first, pd.read_parquet(path)
        return reply


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """At an epsilon that leaves the published model little, and with the default policy but for screenings."""
    network = Network.tables(tmp_path_factory.mktemp("clinic"), overrides=["privacy.epsilon=0.05"], screenings=20)
    network.train(grid := Troubled(network))
    network.given, network.first_screening = grid.given, screened(network)
    return network


def test_asked_again_after_a_withdrawal_a_site_gives_no_second_model(trained):
    first, second = trained.given
    pd.testing.assert_frame_equal(second, first[10:].reset_index(drop=True))


def test_a_study_that_does_without_it_has_no_such_release():
    for wanted in (True, False):
        plan = make_plan(STUDY.model_copy(update={"clinic_model": wanted}))
        assert any(release.task == "clinic_evidence" for release in plan.releases) == wanted


def test_screening_uses_a_model_that_the_noise_has_not_spoilt(trained):
    risks, notes = trained.first_screening
    assert roc_auc_score(risks["label"], risks["risk"]) > 0.86  # the true model's is 0.91
    assert risks["risk"].mean() == pytest.approx(risks["label"].mean(), abs=0.05)
    assert "clinic's model" in notes and "95% interval" in notes


def test_only_the_label_sites_own_report_has_its_figures(trained):
    found = json.loads(own_results(trained, LABEL_SITE, "site.json").read_text())["clinic"]
    low, high = found["test"]["auroc_interval"]
    assert low < found["test"]["auroc"] < high and found["alone"]["difference"] > 0
    assert found["published"]["clinic"] == pytest.approx(found["test"]["auroc"])
    assert "This site alone" in own_results(trained, LABEL_SITE, "report.html").read_text()
    for page in (own_results(trained, HOLDER, "report.html"), *trained.server.path.glob("runs/*/*/report.html")):
        assert 'id="clinic"' not in page.read_text()


def test_the_label_site_chooses_the_threshold_and_the_choice_stays(trained):
    risks, notes = trained.first_screening
    assert "sensitivity of 0.9 " in notes and risks.query("label == 1")["flag"].mean() == pytest.approx(0.9, abs=0.07)
    site(trained, LABEL_SITE, "queue", labels := trained.shards[LABEL_SITE][0] / "labels.csv", "--specificity", 0.95)
    again, notes = screened(trained)
    assert "specificity of 0.95" in notes and again.query("label == 0")["flag"].mean() == pytest.approx(0.05, abs=0.05)
    assert again["risk"].equals(risks["risk"])
    assert "such as 0.9" in site(trained, LABEL_SITE, "queue", labels, "--sensitivity", 90, ok=False)
    both = "--sensitivity", 0.9, "--specificity", 0.9
    assert "Choose one" in site(trained, LABEL_SITE, "queue", labels, *both, ok=False)


def test_join_names_its_evidence_and_the_ledger_records_it(trained):
    assert "Evidence for the clinic's model" in join(trained, HOLDER)
    patient = Samples.load(kept(trained, HOLDER, "left.samples")).keys["patient_id"][0]
    told = site(trained, HOLDER, "ledger", "--patient", patient)
    assert f"to {LABEL_SITE}: the clinic's evidence for left at {HOLDER}: 2 sample(s), in training" in told
    assert "Evidence from 2 model(s)" in site(trained, HOLDER, "ledger")
    assert len(np.unique(Samples.load(kept(trained, LABEL_SITE, "fusion.samples")).rows[:, 0, 1])) <= 27


def test_a_withdrawal_reaches_the_encoders_and_the_fusion(trained):
    before, _ = trained.first_screening
    held = Samples.load(kept(trained, HOLDER, "left.samples"))
    gone = held.keys["patient_id"].unique()[:20].tolist()

    def changed():
        after = screened(trained)[0].merge(before, on=["patient_id", "eye"])
        return (after["risk_x"] != after["risk_y"]).mean()

    site(trained, HOLDER, "exclude", *gone)
    assert not list(trained.sites[HOLDER].path.glob("clinic/**/*.encoder"))
    assert 0.05 < changed() < 0.6  # only where this site gives the evidence
    published = Model.load(own_results(trained, HOLDER, "model")).blocks["left"]
    never_had_them, _ = encoder.fit(trained.study, published, held.without(gone), expit(-2))
    stored = read_record("encoder", kept(trained, HOLDER, "left.encoder"))
    np.testing.assert_allclose(stored["weights"], never_had_them.weights, atol=1e-4)

    site(trained, LABEL_SITE, "exclude", *gone)
    assert changed() > 0.95
    for name, block in [(HOLDER, "left"), (LABEL_SITE, "right"), (LABEL_SITE, "fusion")]:
        assert not Samples.load(kept(trained, name, f"{block}.samples")).keys["patient_id"].isin(gone).any()


def test_a_site_that_lost_its_part_says_so(trained, tmp_path, caplog):
    shutil.move(folder := trained.sites[HOLDER].path / "clinic", tmp_path / "clinic")
    risks, notes = screened(trained)
    shutil.move(tmp_path / "clinic", folder)
    assert "no longer has its part" in caplog.text and "INCOMPLETE" in notes and risks["unanswered"].notna().any()


def test_nothing_public_depends_on_it(tmp_path, monkeypatch):
    """With the noise held fixed, a run whose site encoders are turned round publishes the same, bit for bit."""
    monkeypatch.setattr(noise, "secrets", type("Fixed", (), {"randbits": lambda _: 1}))
    network = Network.tables(tmp_path, runs=2, cap=50)

    def run(**options):
        results = network.train(grid := DirectGrid(network), **options)
        public = {key: value for key, value in summary(results).items() if key != "run"}
        asked = [(name, Request.FromString(request)) for name, request, _ in grid.traffic]
        sent = [(name, request.task, request.weights, request.intercept) for name, request in asked]
        evidence = Samples.load(kept(network, LABEL_SITE, "fusion.samples")).rows[..., 1]
        return (public, (results / "model" / "weights.safetensors").read_bytes(), sent), evidence

    def turned(*given, fit=encoder.fit):
        fitted, logits = fit(*given)
        return replace(fitted, weights=-fitted.weights), -logits

    public, evidence = run()
    monkeypatch.setattr(encoder, "fit", turned)
    again, other_evidence = run(new_run=True)
    assert np.corrcoef(evidence.ravel(), other_evidence.ravel())[0, 1] < -0.9
    assert again == public


def test_under_censoring_its_risks_are_right_at_each_horizon_and_follow_up_stays_at_the_label_site(tmp_path):
    study, data = table_data(tmp_path, patients=400)
    study.write_text(TABLES + "endpoint: {time: days, status: died, horizons: [300, 1000]}\n")
    random, rows = np.random.default_rng(1), pd.read_csv(data / "left.csv").merge(pd.read_csv(data / "right.csv"))
    odds = np.exp(rows["a"] + rows["c"])  # by day 1000, and in proportion to time
    event, lost = 1000 * np.exp(random.logistic(size=len(rows))) / odds, random.uniform(1, 1300, len(rows))
    rows = rows.assign(days=np.ceil(np.minimum(event, lost)), died=(event <= lost).astype(int), odds=odds)
    rows[["patient_id", "eye", "days", "died"]].to_csv(data / "labels.csv", index=False)
    network = Network(tmp_path, study, data)
    network.train()
    risks = screened(network)[0].merge(rows)
    assert risks["died"].mean() < (risks["odds"] / (1 + risks["odds"])).mean() - 0.08  # censoring hides many
    for days in (300, 1000):
        true = 1 / (1 + 1000 / days / risks["odds"])
        assert risks[f"risk_{days}"].mean() == pytest.approx(true.mean(), abs=0.06)
        assert risks[f"risk_{days}"].corr(true) > 0.8
    assert Samples.load(kept(network, HOLDER, "left.samples")).follow_up is None
    assert Samples.load(kept(network, LABEL_SITE, "right.samples")).follow_up is not None
    assert json.loads(own_results(network, LABEL_SITE, "site.json").read_text())["clinic"]["published"]["clinic"] > 0.6


def made_up(random, count, strengths, own=(0, 0, 0)):
    """The fusion's rows, where each modality's logit has this distance between the outcomes."""
    label = (random.random(count) < 0.4).astype(np.int8)
    logits = random.normal(size=(count, 3)) + np.outer(label - 0.5, strengths)
    rows = np.dstack([np.ones((count, 3)), logits, np.ones((count, 3, 2))])
    rows = decode(encode(rows.reshape(-1, 4))).reshape(rows.shape)
    keys = pd.DataFrame({"patient_id": np.arange(count), "test": np.arange(count) % 3 == 0})
    return Samples(keys, rows_of(rows, 0 * rows, np.tile(own, (count, 1))), label)


def test_useless_partners_cost_the_label_site_next_to_nothing_and_useful_ones_are_kept():
    random, lost, kept_alone = np.random.default_rng(0), [], []
    for strengths in [(1, 0, 0)] * 10 + [(1, 1.5, 0)] * 3:
        training, test = (made_up(random, count, strengths, own=(1, 0, 0)) for count in (100, 2000))
        fusion = ClinicFusion(STUDY, training)
        alone, together = own_only(test).rows[:, 0, 1], fusion.logits(test)
        lost.append(roc_auc_score(test.label, alone) - roc_auc_score(test.label, together))
        kept_alone.append(fusion.keeps_alone)
    assert np.mean(lost[:10]) < 0.01 and sum(kept_alone[:10]) > 5
    assert max(lost[10:]) < -0.08 and not any(kept_alone[10:])


def test_cross_fitting_keeps_noise_from_looking_useful():
    random = np.random.default_rng(0)
    rows, label = random.normal(size=(200, 300)).astype(np.float32), (random.random(200) < 0.4).astype(np.int8)
    samples = Samples(pd.DataFrame({"patient_id": np.arange(400) // 2}), rows.repeat(2, 0), label.repeat(2))
    samples, published = replace(samples, quality=np.ones((400, 2))), FeatureEncoder(300).requires_grad_(False)
    fitted, cross_fitted = encoder.fit(STUDY, published, samples, 0)
    assert roc_auc_score(samples.label, fitted.logits(published, samples)) > 0.95
    assert roc_auc_score(samples.label, cross_fitted) < 0.6


def test_attention_moves_away_from_poor_input_in_both_models():
    clean = made_up(np.random.default_rng(0), 200, (1, 1, 1))
    for fusion, width in [(ClinicFusion(STUDY, clean), 6), (build(STUDY, "fusion"), 4)]:
        for modality in range(3):
            before = clean.rows[..., :width]
            (after := before.copy())[:, modality, 2] = 0.25
            moved = fusion.weights_by_modality(after) / fusion.weights_by_modality(before)
            assert moved[:, modality].max() < 0.25


@pytest.mark.parametrize("metric", Target.METRICS)
def test_new_patients_meet_the_target_on_average(metric):
    random, met = np.random.default_rng(0), []
    for risks in random.random((2000, 29)):
        threshold = Target(metric=metric).threshold(risks, np.full(29, metric == "sensitivity"), np.ones(29))
        met.append(1 - threshold if metric == "sensitivity" else threshold)
    assert np.mean(met) == pytest.approx(0.9, abs=0.005)


@pytest.mark.parametrize("count", [0, 2, 40])
def test_a_label_site_with_no_events_gets_a_model_that_says_so(count):
    evidence = made_up(np.random.default_rng(0), count, (0, 0, 0), own=(1, 0, 0))
    published = Model(STUDY, {"fusion": build(STUDY, "fusion")}, 0, "", {}, None, {})
    model = ClinicModel(published, replace(evidence, label=0 * evidence.label))
    assert "too few outcomes" in model.in_words()[0] and "too few test" in model.in_words()[1]
    assert json.loads(json.dumps(model.figures(), allow_nan=False))["test"]["auroc"] is None
