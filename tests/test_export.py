"""coefficients.csv and the ONNX file give the risks of `predict`."""

import json
import re

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
import yaml
from scipy.special import expit
from typer.testing import CliRunner

from fedward.errors import FedwardError
from fedward.export.networks import whole
from fedward_deploy import api
from fedward_deploy.cli import app
from harness import SMALL_MS, ms_data, table_data
from made_up import TIMED, YES_NO, random_model, registry

SIGNAL = {"kind": "signal", "end": 24, "channels": {"pressure": {"centre": 16, "scale": 4}}}


@pytest.fixture(scope="module")
def visits(tmp_path_factory):
    return ms_data(tmp_path_factory.mktemp("visits"), 25)


def modalities(folder, *, horizontal, signal=False):
    path, data = table_data(folder, 60)
    study = yaml.safe_load(path.read_text())
    if signal:
        study["modalities"]["series"], random = SIGNAL, np.random.default_rng(0)
        study["sites"][0]["holds"].append("series")
        rows = pd.read_csv(data / "left.csv")[["patient_id", "eye"]][::2].merge(
            pd.Series(range(24), name="time"), "cross"
        )
        rows.assign(pressure=random.normal(16, 4, len(rows))).to_csv(data / "series.csv", index=False)
    if horizontal:
        study = {key: study[key] for key in ("name", "event_rate", "sample_key", "modalities")} | {"kind": "horizontal"}
    path.write_text(yaml.safe_dump(study))
    return path, data


def by_hand(coefficients, value_of):
    """The logit without the intercept, as the documentation tells a reader to work it out."""
    terms = coefficients[~coefficients.index.str.startswith("intercept")].itertuples()
    return sum(row.coefficient * value_of(row, lambda v, row=row: prepared(v, row)) for row in terms)


def prepared(values, row):
    return values.astype(float).fillna(row.if_missing).clip(row.lowest, row.highest)


def term_of(table, term):
    if logged := re.fullmatch(r"log\((\w+)(?: \+ (.+))?\)", term):
        return np.log(table[logged[1]] + float(logged[2] or 0))
    if term.endswith(" missing"):
        return table[term.removesuffix(" missing")].isna()
    name, _, level = term.partition("=")
    return (table[name] == level).astype(float).mask(table[name].isna()) if level else table[name]


def saved_coefficients(model, folder):
    model.save(folder / "model")
    return pd.read_csv(folder / "model" / "coefficients.csv", index_col="term")


@pytest.mark.parametrize("endpoint", [YES_NO, TIMED])
def test_coefficients_give_the_risks_from_the_table_as_it_is(tmp_path, endpoint):
    study, data = registry(tmp_path, endpoint)
    model, table = random_model(study), pd.read_csv(data)
    coefficients, risks = saved_coefficients(model, tmp_path), api.predict(model, data).risks
    logits = by_hand(coefficients, lambda row, prepare: prepare(term_of(table, row.Index)))
    columns = list(risks.filter(like="risk"))
    assert len(columns) == (3 if endpoint == TIMED else 1)
    for column in columns:
        intercept = coefficients.loc[column.replace("risk", "intercept"), "coefficient"]
        np.testing.assert_allclose(expit(intercept + logits), risks[column], atol=1e-5, rtol=0)


def test_coefficients_give_the_risks_of_windows(tmp_path, visits):
    model = random_model("ms", "model.deep_weight=0", "window=4")
    (given, lengths), coefficients = api.export_inputs(model, visits).values(), saved_coefficients(model, tmp_path)
    table = pd.DataFrame(given.reshape(-1, given.shape[2]), columns=list(model.study.features))
    real, window = (np.arange(4, 0, -1) <= lengths[:, None]).ravel(), np.arange(len(table)) // 4
    for name, feature in model.study.features.items():
        if feature.levels:
            table[name] = table[name].map(dict(enumerate(feature.levels)))

    def value_of(row, prepare):
        mean = re.fullmatch(r"mean\((.*)\)", row.Index)
        values = prepare(term_of(table, mean[1] if mean else row.Index)).where(real).groupby(window)
        return values.mean() if mean else values.last()

    assert coefficients.index.str.startswith("mean(").any()
    found = expit(coefficients.loc["intercept", "coefficient"] + by_hand(coefficients, value_of))
    np.testing.assert_allclose(found, api.predict(model, visits).risks["risk"], atol=1e-5, rtol=0)


def test_coefficients_give_the_risks_of_tables_side_by_side(tmp_path):
    study, data = modalities(tmp_path, horizontal=True)
    model = random_model(study, spread=1)
    coefficients, table = saved_coefficients(model, tmp_path), api.predict(model, data).risks
    for name in ("left", "right"):
        table = table.merge(pd.read_csv(data / f"{name}.csv").assign(**{f"{name} present": 1}), how="left")
    logits = by_hand(coefficients, lambda row, prepare: prepare(table[row.Index.split(": ")[-1]]))
    found = expit(coefficients.loc["intercept", "coefficient"] + logits)
    np.testing.assert_allclose(found, table["risk"], atol=1e-5, rtol=0)


def test_a_report_on_modalities_side_by_side_has_their_equation_and_subgroups(tmp_path):
    study, data = modalities(tmp_path, horizontal=True)
    found = api.evaluate(random_model(study), data, tmp_path / "report")
    assert {("left", "present"), ("left", "missing")} <= {(row["by"], row["group"]) for row in found["subgroups"]}
    assert found["own_model"]["ranking"]["own"] > 0.7
    assert "left: a" in pd.read_csv(tmp_path / "report/report-tables/equation.csv")["Term"].tolist()


def test_a_model_that_is_not_linear_has_no_coefficients(tmp_path):
    random_model("ms", *SMALL_MS).save(tmp_path / "deep")
    random_model(modalities(tmp_path, horizontal=True, signal=True)[0]).save(tmp_path / "signal")
    assert not list(tmp_path.glob("*/coefficients.csv"))


@pytest.mark.parametrize(
    "setting",
    [
        "model.streams=lstm",
        "model.streams=transformer",
        "model.join=concatenation",
        "model.linear_path=false",
        "model.memory_path=false",
        "model.stride=1",
        "window=1",
        "window=7",
    ],
)
def test_the_network_that_is_exported_is_the_model_under_each_setting(visits, setting):
    model = random_model("ms", *SMALL_MS, "model.deep_weight=1", setting)
    (found,) = whole(model)(*map(torch.tensor, api.export_inputs(model, visits).values()))
    np.testing.assert_allclose(found, api.predict(model, visits).risks["risk"], atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", ["dual-stream", "time to event", "side by side", "vertical"])
def test_the_onnx_file_gives_the_risks_of_predict(tmp_path, visits, kind):
    if kind == "dual-stream":
        model, data = random_model("ms", *SMALL_MS, "model.layers=1", "model.deep_weight=1"), visits
    else:
        made = (
            registry(tmp_path, TIMED)
            if "time" in kind
            else modalities(tmp_path, horizontal="side" in kind, signal=True)
        )
        model, data = random_model(made[0]), made[1]
    model.save(tmp_path / "model")
    path, risks = tmp_path / "model.onnx", api.predict(model, data).risks
    done = CliRunner().invoke(app, map(str, ["export", tmp_path / "model", "--out", path, "--data", data]))
    assert done.exit_code == 0, done.exception
    session, given = onnxruntime.InferenceSession(path), dict(np.load(tmp_path / "model.inputs.npz"))
    names = [output.name for output in session.get_outputs()]
    assert sorted(names) == sorted(risks.filter(like="risk")) and risks["risk"].std() > 0.01
    np.testing.assert_allclose(np.transpose(session.run(None, given)), risks[names], atol=1e-5, rtol=0)
    card = session.get_modelmeta().custom_metadata_map
    assert json.loads(card["inputs"]).keys() == given.keys() and float(card["threshold"]) == model.threshold
    assert "not a medical device" in card["intended_use"] and b".py" not in path.read_bytes()


def test_a_model_whose_risks_depend_on_other_rows_is_refused(tmp_path):
    with pytest.raises(FedwardError, match="standardise: site"):
        api.export(random_model("ms-paper", *SMALL_MS), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
