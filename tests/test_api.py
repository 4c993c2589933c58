"""The Python API, and the explanations that it and `fedward predict` give."""

import csv
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit
from typer.testing import CliRunner

from fedward.inputs.check import check_data
from fedward.reports.figures import headline
from fedward.study.load import load_study
from fedward.study.mapping import Mapping
from fedward.training.build import build
from fedward.training.trained import Model
from fedward_deploy import api, network
from fedward_deploy.cli import app
from fedward_deploy.partition import Layout, partition
from fedward_server.folder import ServerFolder
from harness import SMALL_MS, ms_data, summary, table_data


def model_of(study, spread=0.1):
    """A model with random weights: explanations must hold for any."""
    random, blocks = np.random.default_rng(0), {name: build(study, name) for name in study.blocks()}
    for block in blocks.values():
        block.load(block.weights() + random.normal(0, spread, block.size()))
    return Model(study, blocks, float(logit(study.event_rate)), "a-run", {}, Path(), {})


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return ms_data(tmp_path_factory.mktemp("api"), 40)


@pytest.fixture
def visits(path):
    return pd.read_csv(path)


@pytest.fixture(scope="module")
def model():
    return model_of(load_study("ms", [*SMALL_MS, "model.deep_weight=1"]))


def assert_adds_up(found, keys):
    totals = found.explanation.groupby(keys, sort=False)["contribution"].sum()
    assert list(totals.index) == list(found.risks.set_index(keys).index)
    np.testing.assert_allclose(totals, logit(found.risks["risk"]), atol=2e-4)


def test_settings_keep_their_python_types():
    study = api.load_study("ms", {"privacy.epsilon": None, "privacy.delta": 1e-6, "title": "no: 1"})
    assert (study.privacy.epsilon, study.privacy.delta, study.title) == (None, 1e-6, "no: 1")


def test_a_dataframe_gets_the_risks_that_its_file_gets_whatever_its_types_order_and_headers(model, path, visits):
    expected = api.predict(model, path).risks
    typed = visits.assign(visit_date=pd.to_datetime(visits["visit_date"]), relapse=visits["relapse"].astype("boolean"))
    typed = typed.sample(frac=1, random_state=0).rename(columns={"edss": "score"}).set_index("patient_id")
    mapping = {"columns": {"edss": "score"}, "separator": ";", "decimal": ",", "date_order": "dmy", "header_rows": 2}
    assert len(expected) > 100
    pd.testing.assert_frame_equal(api.predict(model, typed, mapping=mapping).risks, expected)


def test_bad_input_is_refused_with_its_cause(model, visits):
    with pytest.raises(api.FedwardError, match=r"^visits, row 3, column 'edss': '11"):
        api.predict(model, visits.assign(edss=visits["edss"].mask(visits.index == 1, 11)))
    with pytest.raises(api.FedwardError, match="no column 'edss'"):
        api.predict(model, visits.drop(columns="edss"))
    with pytest.raises(api.FedwardError, match="prevalence is between"):
        api.predict(model, visits, prevalence=20)
    with pytest.raises(api.FedwardError, match="plain name"):
        api.predict(model, {"../visits": visits})


def test_contributions_of_visits_and_features_add_up_to_the_logit(model, visits):
    found = api.predict(model, visits, prevalence=0.05, explain=True)
    assert_adds_up(found, ["patient_id", "visit_date"])
    parts = found.explanation.set_index("part")
    dated = parts.drop(["baseline", "remainder"])
    assert parts.loc["remainder", "contribution"].abs().mean() < 0.02 * logit(found.risks["risk"]).std()
    np.testing.assert_allclose(dated.filter(like="from_").sum(axis=1), dated["contribution"], atol=1e-4)
    for (patient, day), rows in dated.groupby(["patient_id", "visit_date"]):
        before = visits.loc[(visits["patient_id"] == patient) & (visits["visit_date"] <= day), "visit_date"]
        assert list(rows.index) == sorted(before)[-model.study.window :]


def test_a_model_that_reads_one_feature_of_one_visit_is_explained_by_that_alone(visits):
    model = model_of(load_study("ms", ["model.deep_weight=0"]), spread=0)
    model.last.head.weight.zero_()
    model.last.head.weight[0, [column.name for column in model.study.inputs()].index("sex")] = 2
    rows = api.predict(model, visits, explain=True).explanation.dropna()
    sex = rows["patient_id"].map(visits.groupby("patient_id")["sex"].first())
    expected = 2 * ((sex == "M") - 0.3) * (rows["part"] == rows["visit_date"])
    np.testing.assert_allclose(rows[["contribution", "from_sex"]].T, [expected, expected], atol=1e-5)


def test_contributions_of_modalities_add_up_and_a_missing_one_has_none(tmp_path):
    study, data = table_data(tmp_path, 40)
    model, tables = model_of(api.load_study(study), 0.5), {p.stem: pd.read_csv(p) for p in data.glob("*.csv")}
    found = api.predict(model, tables, explain=True)
    assert_adds_up(found, ["patient_id", "eye"])
    pd.testing.assert_frame_equal(found.risks, api.predict(model, data).risks)
    explained = found.explanation.query("part == 'right'")["patient_id"]
    assert set(explained) == set(tables["right"]["patient_id"]) & set(tables["labels"]["patient_id"])
    with pytest.raises(api.FedwardError, match="dict of DataFrames"):
        api.predict(model, tables["left"])


def test_a_table_with_nothing_to_score_gives_empty_results(model, visits):
    found = api.predict(model, visits.head(1), explain=True)
    assert (len(found.risks), len(found.explanation), len(found.unscored)) == (0, 0, 1)


def test_flags_and_metrics_follow_the_models_threshold(model, visits, monkeypatch):
    monkeypatch.setattr(Model, "threshold", 0.3)
    risks, found = api.predict(model, visits).risks, api.evaluate(model, visits)
    assert list(risks["flag"]) == list(risks["risk"] >= 0.3)
    assert found["threshold"] == 0.3
    assert found["test"]["sensitivity"] < api.evaluate(replace(model, intercept=1), visits)["test"]["sensitivity"]


def test_an_id_that_looks_like_a_formula_stays_text_in_every_csv(model, visits, tmp_path):
    visits["patient_id"] = visits["patient_id"].replace(visits["patient_id"].mode()[0], "=1+1")
    visits.to_csv(data := tmp_path / "visits.csv", index=False)
    model.save(tmp_path / "model")
    for arguments in (
        ["predict", tmp_path / "model", "--data", data, "--out", tmp_path / "out/risks.csv", "--explain"],
        ["check", "ms", "--data", data, "--labels-out", tmp_path / "out/labels.csv"],
    ):
        assert CliRunner().invoke(app, list(map(str, arguments))).exit_code == 0
    written = {path.name: list(csv.reader(path.read_text().splitlines())) for path in tmp_path.glob("out/*")}
    assert written.keys() == {"risks.csv", "risks.explained.csv", "risks.unscored.csv", "labels.csv"}
    for rows in written.values():
        assert {cell for row in rows for cell in row if "=" in cell} == {"'=1+1"}
    assert "=1+1" in set(api.predict(model, visits).risks["patient_id"])


def test_the_example_trains_on_a_dataframe_and_its_report_ranks_the_sites(tmp_path, capsys):
    runpy.run_path(Path(__file__).parents[1] / "examples" / "python_api.py")["main"](tmp_path, 2)
    found = summary(tmp_path)
    assert f"{found['test']['auroc']:.3f}" in capsys.readouterr().out
    assert sum(site["samples"] for site in found["by_site"]) == found["cohort"]["test"]["samples"]
    assert found["by_site"][0]["rank"] == 1
    assert "<h2>Sites</h2>" in (tmp_path / "report.html").read_text()
    assert "by_site" not in summary(next(tmp_path.glob("server/runs/ms/*")))


def test_the_headline_says_which_auroc_it_is():
    alone = {"exact": True, "auroc": 0.7, "auroc_interval": [0.6509, 0.7501]}
    assert headline({"test": alone}) == "Test AUROC 0.700, 95% interval 0.650 to 0.751 (exact)."
    assert headline({"test": alone | {"pooled_auroc": 0.8}, "synthetic": True}) == (
        "Test AUROC within sites 0.700, 95% interval 0.650 to 0.751; pooled 0.800 (exact, synthetic data)."
    )
    few = {"exact": False, "auroc": None, "note": "too few patients", "pooled_auroc": 0.8}
    assert headline({"test": few}) == "Test AUROC within sites: too few patients; pooled 0.800 (a noised estimate)."


@pytest.mark.parametrize(
    ("miscoded", "site_column", "told"),
    [("", None, []), ("AB", None, ["The data"]), ("B", "ward", ["site-02-B"])],
    ids=["skewed by the partition", "miscoded everywhere", "miscoded at one site"],
)
def test_a_simulation_warns_of_a_miscoding_but_not_of_its_own_partition(
    miscoded, site_column, told, tmp_path, monkeypatch
):
    visits, study = pd.read_csv(data := ms_data(tmp_path, 400)), load_study("ms", SMALL_MS)
    visits["ward"] = np.where(pd.factorize(visits["patient_id"])[0] % 2, "A", "B")
    visits.loc[visits["ward"].isin(list(miscoded)), "t2_lesion_volume"] /= 1000
    visits.to_csv(data, index=False)
    layout, warned = Layout(sites=3, alpha=0.05, site_column=site_column), []
    shards = partition(study, data, Mapping(), tmp_path / "sites", layout)
    assert any(check_data(study, *shard, quick=True).departures for shard in shards.values())
    monkeypatch.setattr(network.log, "warning", lambda _, *values: warned.append(values))
    server = ServerFolder.create(tmp_path / "server", "127.0.0.1:1")
    network.enrol(server, study, shards, tmp_path / "sites", (data, Mapping()), layout)
    assert [name for name, _ in warned] == told
    assert all("t2_lesion_volume" in text for _, text in warned)
