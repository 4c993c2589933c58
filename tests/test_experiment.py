from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from executables import cli
from fedward.errors import FedwardError
from fedward.papers import comparisons
from fedward.papers.experiment import Experiment
from harness import table_data

SHIPPED = sorted((Path(__file__).parents[1] / "examples" / "experiments").glob("*.yaml"))
SMALL = """
title: <script>
study: ms
synthetic: ms
patients: 120
sites: 2
seeds: [0, 1]
set: {model.deep_weight: 0, training.rounds: 2, training.pgd.steps: 0}
arms:
  =private: {}
  pooled: {baseline: logistic_regression}
  boosted: {baseline: xgboost}
  alone: {baseline: random_forest, train_on: each_site}
  alpha: {grid: {alpha: [5]}}
"""


@pytest.mark.parametrize("reduced", [False, True])
@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_every_arm_of_a_shipped_experiment_is_a_valid_study(path, reduced):
    experiment = Experiment.read(path, reduced=reduced)
    studies = {experiment.study_of(arm, 0).model_dump_json() for arm in experiment.expanded().values()}
    assert len(studies) > 1


def test_a_baseline_cannot_be_the_reference(tmp_path):
    (tmp_path / "e.yaml").write_text("title: t\nstudy: ms\narms: {a: {baseline: mlp}}")
    with pytest.raises(FedwardError, match="first arm"):
        Experiment.read(tmp_path / "e.yaml")


def test_arms_share_their_test_patients_and_a_second_call_runs_only_what_is_missing(tmp_path):
    (file := tmp_path / "e.yaml").write_text(SMALL)
    cli("fedward", "experiment", file, "--out", out := tmp_path / "out")
    runs = pd.read_csv(out / "runs.csv")
    assert runs["arm"].unique().tolist() == [
        *["'=private", "pooled", "boosted", "alone: size rank 1", "alone: size rank 2", "alpha 5"]
    ]
    assert (runs.groupby("seed")["samples"].nunique() == 1).all()
    assert (pd.read_csv(out / "differences.csv")["shared_samples"] == runs["samples"].sum() / 6).all()
    assert "<script" not in (out / "report.html").read_text()

    lost, *kept = sorted(out.glob("cells/*/scores.parquet"))
    before = [path.read_bytes() for path in kept]
    lost.unlink()
    assert cli("fedward", "experiment", file, "--out", out).count("Enrolling") == 1
    assert [path.read_bytes() for path in kept] == before


def test_a_vertical_experiment_sets_each_site_and_modality_beside_the_federation(tmp_path):
    _, data = table_data(tmp_path)
    arms = "{all: {}, m: {baseline: mlp, train_on: each_modality}, s: {baseline: xgboost, train_on: each_site}}"
    (tmp_path / "e.yaml").write_text(f"title: t\nstudy: tables.yaml\nseeds: [0]\narms: {arms}")
    cli("fedward", "experiment", tmp_path / "e.yaml", "--data", data, "--out", tmp_path / "out")
    table = pd.read_csv(tmp_path / "out" / "arms.csv")
    assert table["arm"].tolist() == [
        "all",
        "m: left",
        "m: right",
        "s: site-01, left",
        "s: site-02, left",
        "s: site-03, right",
    ]
    assert (table["auroc"] > 0.55).all()


def test_comparisons_agree_with_scikit_learn_and_scipy():
    random, frames = np.random.default_rng(0), []
    base = pd.DataFrame(
        {"patient_id": np.arange(400) // 2, "sample": np.arange(400), "label": random.integers(0, 2, 400)}
    )
    for seed in range(3):
        for arm, signal in {"weak": 0.5, "strong": 2.0}.items():
            logit = (signal * base["label"] + random.normal(size=400)).round(1)
            frames.append(base.assign(arm=arm, seed=seed, logit=logit, threshold=0.5, epsilon=1.0))
    scores = comparisons.weighted(pd.concat(frames), ())
    runs = comparisons.by_run(scores)
    weak, strong = np.reshape([roc_auc_score(frame["label"], frame["logit"]) for frame in frames], (3, 2)).T
    (row,) = comparisons.differences(scores, runs).itertuples()
    assert row.auroc_difference == pytest.approx((strong - weak).mean(), abs=1e-5)
    assert 0 < row.low < row.auroc_difference < row.high
    assert row.paired_t_p == pytest.approx(stats.ttest_rel(strong, weak).pvalue)
    assert row.tukey_p == pytest.approx(stats.tukey_hsd(weak, strong).pvalue[0, 1])
    assert comparisons.anova(runs)["p"][0] == pytest.approx(stats.f_oneway(weak, strong).pvalue)
