"""Experiments on time to event, on one row a patient, and on modalities that each site holds for its own patients."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from executables import cli
from fedward.errors import FedwardError
from fedward.papers import baselines, comparisons
from fedward.papers.experiment import Experiment
from fedward.study.load import parse_study
from fedward.study.mapping import Mapping

HORIZON = 1000
ENDPOINT = {"time": "days", "status": "status", "horizon": HORIZON}
NUMBER = {"centre": 0, "scale": 1}
ONE_ROW = {"name": "timed", "event_rate": 0.5, "time_axis": "none", "endpoint": ENDPOINT, "features": {"x": NUMBER}}


def cohort(count, seed=0):
    """The risk by the horizon is expit(2x), and most patients leave before it. `truth` is what would have been seen."""
    random = np.random.default_rng(seed)
    x, leaving = random.normal(size=count), random.exponential(HORIZON * 0.7, count)
    onset = HORIZON * np.exp(random.logistic(size=count) - 2 * x)
    days, status = np.ceil(np.minimum(onset, leaving)), (onset <= leaving).astype(int)
    table = pd.DataFrame({"patient_id": np.arange(count), "x": x, "days": days, "status": status})
    return table.assign(truth=onset <= HORIZON, label=status * (days <= HORIZON), row=np.arange(count))


@pytest.mark.parametrize("method", ["logistic_regression", "xgboost"])
def test_a_baseline_finds_the_true_risk_under_heavy_censoring(method):
    table, study = cohort(4000), parse_study(ONE_ROW, "a test")
    risk = expit(baselines.fit_and_score(study, method, table[["x"]].to_numpy(), table, table, 0))
    assert table["label"].mean() < 0.4
    assert baselines.event_rate(study, table) == pytest.approx(0.5, abs=0.03)
    assert risk.mean() == pytest.approx(0.5, abs=0.03) and np.abs(risk - expit(2 * table["x"])).mean() < 0.06


def test_metrics_under_censoring_are_those_of_the_outcomes_that_were_not_seen():
    table = cohort(4000).assign(seed=0, threshold=0.5, epsilon=1.0)
    arms = {"true": 2 * table["x"], "noisy": 2 * table["x"] + np.random.default_rng(1).normal(0, 2, len(table))}
    scores = pd.concat(comparisons.weighted(table.assign(arm=arm, logit=arms[arm]), [HORIZON]) for arm in arms)
    runs = comparisons.by_run(scores)
    assert runs["auroc"].tolist() == pytest.approx([roc_auc_score(table["truth"], z) for z in arms.values()], abs=0.02)
    assert runs["brier"][0] == pytest.approx(np.mean((table["truth"] - expit(arms["true"])) ** 2), abs=0.01)
    assert runs["ece"][0] < 0.04
    (row,) = comparisons.differences(scores, runs).itertuples()
    assert row.auroc_difference == pytest.approx(runs["auroc"].diff()[1], abs=1e-4)
    assert row.c_index_difference == pytest.approx(runs["c_index"].diff()[1])
    assert row.c_index_low < row.c_index_difference < row.c_index_high < 0


def test_one_row_a_patient_gives_a_baseline_each_input_once(tmp_path):
    cohort(50).to_csv(tmp_path / "table.csv", index=False)
    keys, parts = baselines.flat_features(parse_study(ONE_ROW, "a test"), tmp_path / "table.csv", Mapping(), tmp_path)
    assert parts["predictor"].shape == (len(keys), 1) == (50, 1)


def test_named_sites_take_no_partition():
    with pytest.raises(FedwardError, match="names the sites"):
        Experiment.parse({"title": "", "study": "ms", "site_column": "s", "arms": {"a": {"grid": {"alpha": [1]}}}}, "")


def test_an_experiment_on_modalities_and_time_to_event_at_named_sites_one_of_which_lacks_a_modality(tmp_path):
    table = cohort(600).assign(site=["north", "south"] * 300, y=np.random.default_rng(1).normal(size=600))
    (data := tmp_path / "data").mkdir()
    table[["patient_id", "site", "days", "status"]].to_csv(data / "labels.csv", index=False)
    table[["patient_id", "x"]].to_csv(data / "left.csv", index=False)
    table.loc[table["site"] == "north", ["patient_id", "y"]].to_csv(data / "right.csv", index=False)
    modalities = {
        name: {"kind": "table", "numeric": {key: NUMBER}} for name, key in {"left": "x", "right": "y"}.items()
    }
    study = {"name": "timed", "kind": "horizontal", "event_rate": 0.5, "endpoint": ENDPOINT, "modalities": modalities}
    arms = {
        "all": {"set": {"training.rounds": 3, "privacy.epsilon": None}},
        "m": {"baseline": "logistic_regression", "train_on": "each_modality"},
        "s": {"baseline": "mlp", "train_on": "each_site"},
    }
    experiment = {"title": "t", "study": "study.yaml", "site_column": "site", "seeds": [0], "arms": arms}
    for name, fields in {"study": study, "experiment": experiment}.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps(fields))
    cli("fedward", "experiment", tmp_path / "experiment.yaml", "--data", data, "--out", tmp_path / "out")
    found = pd.read_csv(tmp_path / "out" / "arms.csv", index_col="arm")["c_index"]
    assert found.index.tolist() == ["all", "m: left", "m: right", "s: site-01-north", "s: site-02-south"]
    assert found.drop("m: right").min() > max(0.65, found["m: right"])
