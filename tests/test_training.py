"""What a whole run computes, through the real handlers."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit
from sklearn.metrics import roc_auc_score

from fedward.errors import FedwardError
from fedward.inputs.visits.windows import read_windows
from fedward.privacy.split import in_test
from fedward.privacy.step import clipped_sum
from fedward.samples import Samples
from fedward.training.build import build
from fedward.training.objective import Objective
from fedward.training.trained import Model
from fedward_deploy.partition import FEWEST_PATIENTS, dirichlet
from harness import Network, summary, table_data
from operators import train_until

PLAIN = ["privacy.epsilon=null", "training.sample_rate=1", "model.dropout=0", "recalibrate=false"]
PLAIN += ["training.adaptive_clip=false"]


def split(network):
    """Each site's training and test windows."""
    for name, site in network.sites.items():
        samples = read_windows(network.study, *network.shards[name], allow_empty=True).samples
        test = in_test(samples, network.study.split, bytes.fromhex(site.identity.split_key))
        yield samples.take(~test), samples.take(test)


def test_without_noise_a_federated_round_is_the_pooled_step_and_exact_metrics_are_pooled(tmp_path):
    network = Network.ms(tmp_path, overrides=PLAIN, patients=300, cap=np.inf, allow_exact=True)
    results, study = network.train(rounds=1), network.study
    train, test = zip(*split(network), strict=True)
    start, objective = build(study, "predictor"), Objective(study.training, logit(study.event_rate))
    total = sum(clipped_sum(start, part, objective, clip=study.training.clip) for part in train)
    patients = sum(part.keys["patient_id"].nunique() for part in train)
    model = Model.load(results / "model")
    expected = start.weights() - study.training.learning_rate * total / patients
    np.testing.assert_allclose(model.last.weights(), expected, atol=1e-5)

    label, logits = np.concatenate([p.label for p in test]), np.concatenate([model.last.logits(p) for p in test])
    found = summary(results)
    assert found["test"]["pooled_auroc"] == pytest.approx(roc_auc_score(label, logits), abs=3e-3)
    assert found["cohort"]["training"]["patients"] == patients
    assert found["cohort"]["test"]["events"] == label.sum()
    assert found["privacy"]["epsilon"] is None


def test_a_site_with_no_window_takes_part(tmp_path):
    network = Network.ms(tmp_path, allow_exact=True)
    data = network.shards["site-01"][0]
    data.write_text("\n".join(data.read_text().splitlines()[:2]))
    network.join("site-01")
    found = summary(network.train())
    assert (found["sites"], found["rounds_completed"]) == (3, 2)


def test_exact_results_need_every_sites_consent(tmp_path):
    network = Network.ms(tmp_path, allow_exact=True)
    network.join("site-02", allow_exact=False)
    assert not summary(network.train())["test"]["exact"]


def test_a_temporal_split_tests_each_patients_last_windows(tmp_path):
    network = Network.ms(tmp_path, overrides=["split.by=time"])
    for train, test in split(network):
        last, first = (
            train.keys.groupby("patient_id")["visit_date"].max(),
            test.keys.groupby("patient_id")["visit_date"].min(),
        )
        assert (last[first.index] < first).all()
    assert summary(network.train())["privacy"]["epsilon"] <= 3


def test_too_small_an_overlap_stops_the_run_with_a_hint_before_any_budget_is_spent(tmp_path):
    network = Network.tables(tmp_path)
    path = network.shards["site-02"][0] / "left.csv"
    clean = path.read_text()
    path.write_text(clean.replace("patient-000", "patient-").replace("patient-00", "patient-"))
    network.join("site-02")
    with pytest.raises(FedwardError, match=r"too few patients with site-02.*leading zeros"):
        network.train()
    assert [site.ledger.spent("patients") for site in network.sites.values()] == [0, 0, 0]
    path.write_text(clean)
    network.join("site-02")
    assert summary(network.train())["sites"] == 3


def test_an_input_dated_after_its_label_reaches_no_model_though_another_site_holds_the_date(tmp_path):
    study, data = table_data(tmp_path)
    pd.read_csv(data / "labels.csv").assign(date="2021-06-01").to_csv(data / "labels.csv", index=False)
    left = pd.read_csv(data / "left.csv")
    late = left["eye"] == "OD"
    left.assign(date=np.where(late, "2021-06-02", "2021-06-01")).to_csv(data / "left.csv", index=False)
    train_until(network := Network(tmp_path, study, data), "residuals")
    fusion = Samples.load(next(tmp_path.glob("site-03/work/**/fusion.samples")))
    assert set(fusion.keys["sample"][fusion.rows[:, 0, 0] > 0]) == {"OS"}

    left.assign(date="2021-06-02").to_csv(data / "left.csv", index=False)
    network = Network(tmp_path / "all-late", study, data)
    with pytest.raises(FedwardError, match="usable left for too few"):
        network.train()


def test_a_damaged_model_gets_a_message(tmp_path):
    folder = Network.ms(tmp_path).train() / "model"
    (folder / "weights.safetensors").write_bytes((folder / "weights.safetensors").read_bytes()[:-9])
    with pytest.raises(FedwardError, match="damaged"):
        Model.load(folder)


@pytest.mark.parametrize("seed", range(20))
def test_every_simulated_site_gets_its_fewest_patients(seed):
    random = np.random.default_rng(seed)
    sites = dirichlet(random.random(100 + 20 * seed) < 0.3, 10, 0.5, random)
    assert np.bincount(sites, minlength=10).min() >= FEWEST_PATIENTS
