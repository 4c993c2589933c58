"""Tables of one row a patient, horizontal studies of modalities, expected directions and ratios."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from fedward.errors import FedwardError
from fedward.inputs.check import check_data
from fedward.inputs.visits.windows import read_windows
from fedward.privacy.adaptive_clip import widening
from fedward.privacy.plan import make_plan
from fedward.privacy.private_settings import non_private_settings
from fedward.privacy.queries import Public
from fedward.privacy.queries.ratios import QUERY, STEPS, Regression
from fedward.samples import Samples
from fedward.study.load import load_study, parse_study, template
from fedward.study.mapping import Mapping
from fedward.training.build import build
from fedward_deploy import api
from harness import Network, summary

TABLE = """
name: table
event_rate: 0.4
time_axis: none
endpoint: {label: ill}
features:
  age: {centre: 60, scale: 10, expect: raises}
  marker: {centre: 0, scale: 1, indicate_missing: true}
  smoking: {kind: category, levels: [never, former, current], expect: {never: lowers}}
ratios: [age, smoking]
training: {rounds: 8}
"""
MODALITIES = """
name: joined
kind: horizontal
event_rate: 0.5
modalities:
  clinic: {kind: table, numeric: {a: {centre: 0, scale: 1}}}
  trace: {kind: signal, end: 4, channels: {b: {centre: 0, scale: 1}}}
training: {rounds: 8}
"""


def table(count, seed):
    """The marker is measured more often in the ill."""
    random = np.random.default_rng(seed)
    age, smoking = random.normal(60, 10, count), random.choice(["never", "former", "current"], count)
    ill = random.random(count) < expit(0.06 * (age - 60) + 0.9 * (smoking == "current") - 0.7)
    marker = np.where(random.random(count) < 0.6 - 0.4 * ill, np.nan, random.normal(size=count))
    ids = [f"p{n:05}" for n in range(count)]
    return pd.DataFrame({"patient_id": ids, "age": age, "marker": marker, "smoking": smoking, "ill": ill * 1})


def test_a_table_of_one_row_a_patient_trains_predicts_and_gives_odds_ratios(tmp_path):
    (tmp_path / "study.yaml").write_text(TABLE)
    table(4000, 0).to_csv(tmp_path / "patients.csv", index=False)
    folder = Network(tmp_path, tmp_path / "study.yaml", tmp_path / "patients.csv", sites=2).train()
    fresh = table(2000, 1)
    risks = api.predict(api.load_model(folder), fresh.drop(columns="ill")).risks
    assert list(risks) == ["patient_id", "risk", "flag"]
    assert roc_auc_score(fresh["ill"], risks["risk"]) > 0.75  # age and smoking alone give 0.69
    found = summary(folder)["ratios"]
    assert [(row["term"], row["per"]) for row in found["terms"]] == [
        ("age", "per 10"),
        ("smoking=former", "against never"),
        ("smoking=current", "against never"),
    ]
    for row, true in zip(found["terms"], [0.6, 0, 0.9], strict=True):
        half_width = np.log(row["high"] / row["ratio"])
        assert half_width < 0.4 and abs(np.log(row["ratio"]) - true) < 2.2 * half_width


def test_a_small_study_is_told_that_it_gets_no_ratios(tmp_path):
    (tmp_path / "study.yaml").write_text(TABLE)
    table(30, 0).to_csv(tmp_path / "patients.csv", index=False)
    settings = ["training.rounds=1", "privacy.epsilon=0.3"]
    network = Network(tmp_path, tmp_path / "study.yaml", tmp_path / "patients.csv", sites=2, overrides=settings)
    found = summary(network.train())["ratios"]
    assert "too small" in found["note"] and not found["terms"]


@pytest.mark.parametrize("endpoint", [{"label": "y"}, {"time": "t", "status": "s", "horizon": 100}])
def test_no_row_of_the_ratios_needs_clipping(endpoint):
    features = {name: {"centre": 0, "scale": 1} for name in "abc"}
    fields = {"name": "a", "event_rate": 0.2, "time_axis": "none", "features": features, "ratios": list(features)}
    study, random, count = parse_study(fields | {"endpoint": endpoint}, ""), np.random.default_rng(0), 2000
    follow_up = np.column_stack([random.uniform(0, 150, count), random.integers(3, size=count)])
    rows, label = random.normal(size=(count, 3)) * random.uniform(0, 3, (count, 1)), random.integers(2, size=count)
    samples = Samples(pd.DataFrame(index=range(count)), rows, label, np.arange(count)[:, None], follow_up=follow_up)
    for step in range(STEPS):
        given = tuple(random.normal(size=Regression(study).size))
        norms = np.linalg.norm(QUERY.rows(samples, None, Public(study, given=given, step=step)), axis=1)
        assert 0.5 < norms.max() <= 1 + 1e-9


def test_sites_with_their_own_labels_train_on_the_modalities_that_each_has(tmp_path):
    random, count, data = np.random.default_rng(0), 600, tmp_path / "data"
    data.mkdir()
    rows = pd.DataFrame({"patient_id": [f"p{n:04}" for n in range(count)], "label": random.integers(2, size=count)})
    rows[["a", "b"]] = random.normal(size=(count, 2)) + 1.6 * (rows[["label"]].to_numpy() - 0.5)
    rows[["patient_id", "label"]].to_csv(data / "labels.csv", index=False)
    rows[["patient_id", "a"]][10:].to_csv(data / "clinic.csv", index=False)
    rows[["patient_id", "b"]][5:].assign(time=1).to_csv(data / "trace.csv", index=False)
    (tmp_path / "study.yaml").write_text(MODALITIES)
    network = Network(tmp_path, tmp_path / "study.yaml", data, sites=2)
    lacking = network.shards["site-01"][0]
    (lacking / "trace.csv").unlink()
    network.shards["site-01"] = lacking, Mapping()
    network.join("site-01")
    assert "no table for trace" in str(check_data(network.study, lacking, Mapping()))

    model = api.load_model(network.train())
    found = api.predict(model, data, explain=True)
    assert len(found.unscored) == 5 and list(found.risks["modalities"].unique()) == ["trace", "clinic+trace"]
    assert roc_auc_score(rows["label"][5:], found.risks["risk"]) > 0.8
    logits = found.explanation.groupby("patient_id")["contribution"].sum().to_numpy()
    assert expit(logits) == pytest.approx(found.risks["risk"], abs=1e-4)
    assert api.evaluate(model, data, tmp_path / "evaluated")["test"]["auroc"] > 0.8


def test_a_study_says_which_visits_get_a_risk(tmp_path):
    rows = {"patient_id": ["a", "a", "b"], "visit_date": [0, 100, 0], "edss": 2, "relapse": 0}
    pd.DataFrame(rows).to_csv(tmp_path / "visits.csv", index=False)
    for visits, expected in {"later": ["a100"], "all": ["a0", "a100", "b0"], "first": ["a0", "b0"]}.items():
        study = load_study("ms", ["time_axis=day", f"index_visits={visits}"])
        keys = read_windows(study, tmp_path / "visits.csv", Mapping(), labelled=False).samples.keys
        assert list(keys["patient_id"] + keys["visit_date"]) == expected


def test_training_starts_from_the_expected_directions(tmp_path):
    (tmp_path / "study.yaml").write_text(TABLE)
    study = load_study(tmp_path / "study.yaml")
    assert build(study, "predictor").weights() == pytest.approx([0.2, 0, 0, -0.2, 0, 0, 0])


def test_the_clip_widens_with_the_studys_size_unless_it_is_stated():
    def factor(patients, *settings):
        study = load_study("ms", settings)
        return widening(study, make_plan(study), "predictor", [patients / 10] * 10)

    assert 1 <= factor(50) < factor(500) < factor(5000) < factor(10**6) == factor(10**7)
    assert factor(5000, "training.clip=0.5") == 1


@pytest.mark.parametrize("kind", ["table", "survival", "visits", "modalities", "vertical"])
def test_a_template_is_a_private_study_with_or_without_its_optional_lines(kind, tmp_path):
    text = template(kind)
    for key in ("", "include", "subgroups", "ratios"):
        (tmp_path / "study.yaml").write_text(text := text.replace(f"# {key}:", f"{key}:"))
        assert not non_private_settings(study := load_study(tmp_path / "study.yaml"))
    assert make_plan(study).epsilon() == pytest.approx(3, abs=0.02)


@pytest.mark.parametrize(
    ("text", "setting", "message"),
    [
        (TABLE, "window=3", "takes no window"),
        (TABLE, "endpoint=edss", "needs dated visits"),
        (TABLE, "split.by=time", "needs dated visits"),
        (TABLE, "ratios=[weight]", "'weight' is not a feature"),
        (TABLE, "features.smoking.expect=raises", "by level"),
        (TABLE, "features.ill={kind: binary}", "cannot be a feature"),
        (MODALITIES, "features.a={kind: binary}", "features or modalities"),
        (MODALITIES, "endpoint=edss", "endpoint: "),
    ],
    ids=lambda value: value[:24].strip(),
)
def test_a_key_that_does_not_suit_the_study_is_named(text, setting, message, tmp_path):
    (tmp_path / "study.yaml").write_text(text)
    with pytest.raises(FedwardError, match=message):
        load_study(tmp_path / "study.yaml", [setting])
