"""Each labelled sample knows its subgroups, and what is not stated is a level of its own."""

import pandas as pd
import pytest

from fedward.errors import FedwardError
from fedward.inputs import subgroups
from fedward.inputs.modalities import read_labels
from fedward.inputs.visits.windows import read_windows
from fedward.study.load import load_study, parse_study
from fedward.study.mapping import Mapping
from harness import TABLES, Network, summary, table_data

STUDY = {
    "name": "groups",
    "event_rate": 0.3,
    "time_axis": "none",
    "endpoint": {"label": "ill"},
    "features": {"age": {"centre": 50, "scale": 10}, "sex": {"kind": "binary", "levels": {"F": [], "M": ["male"]}}},
}
GROUPS = {"sex": {}, "age": {"cuts": [40, 60]}, "payer": {"levels": {"Unknown": [], "state": ["nhs"], "own": []}}}


def named(study, places):
    levels = study.subgroup_levels().values()
    return [[own[place] for own, place in zip(levels, row, strict=True)] for row in places]


def test_features_and_other_columns_give_subgroups(tmp_path):
    (path := tmp_path / "patients.csv").write_text(
        "patient_id,ill,age,sex,payer\na,1,40,male,NHS\nb,0,39.9,,Unknown\nc,0,,F,own\nd,1,60,F,\n"
    )
    study = parse_study(STUDY | {"subgroups": GROUPS | {"smoker": {}}}, "study")
    found = read_windows(study, path, Mapping())
    assert named(study, found.samples.subgroups) == [
        ["M", "40 to under 60", "state", "unknown"],
        ["unknown", "under 40", "unknown", "unknown"],
        ["F", "unknown", "own", "unknown"],
        ["F", "60 or more", "unknown", "unknown"],
    ]
    assert any("No column for the subgroup smoker" in note for note in found.findings.notes)
    assert read_windows(study, path, Mapping(), labelled=False).samples.subgroups is None


def test_a_labels_table_gives_subgroups(tmp_path):
    (tmp_path / "study.yaml").write_text(TABLES + "subgroups: {age: {cuts: [50]}, diabetes: {}}")
    rows = {"patient_id": ["b", "a"], "eye": "OD", "label": [0, 1], "age": [71, None], "diabetes": ["no", "yes"]}
    pd.DataFrame(rows).to_csv(tmp_path / "labels.csv", index=False)
    study = load_study(tmp_path / "study.yaml")
    places = subgroups.of_labels(read_labels(study, tmp_path, Mapping()).frame)
    assert named(study, places) == [["unknown", "yes"], ["50 or more", "no"]]


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"age": {}}, "give its cuts"),
        ({"sex": {"cuts": [1]}}, "has its own levels"),
        ({"ill": {}}, "the outcome"),
        ({"age": {"cuts": [60, 40]}}, "must rise"),
    ],
)
def test_a_subgroup_that_does_not_fit_is_refused(groups, message):
    with pytest.raises(FedwardError, match=message):
        parse_study(STUDY | {"subgroups": groups}, "study")


def test_a_vertical_run_gives_private_figures_by_subgroup(tmp_path):
    study, data = table_data(tmp_path)
    labels = pd.read_csv(data / "labels.csv")
    labels.assign(old=labels["label"].where(labels["eye"] == "OD")).to_csv(data / "labels.csv", index=False)
    overrides = ["subgroups={old: {}}", "privacy.epsilon=50"]
    test = summary(Network(tmp_path, study, data, overrides=overrides, cap=200).train())["test"]
    shares = {row["group"]: row["share"] for row in test["subgroups"]}
    assert not test["exact"] and list(shares) == ["no", "yes", "unknown"]
    assert shares["unknown"] == pytest.approx(0.5, abs=0.12)
