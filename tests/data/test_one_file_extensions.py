"""A new kind of modality, or a new outcome, is one file."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from fedward.errors import FedwardError
from fedward.inputs.visits.windows import read_windows
from fedward.plugins import found_in
from fedward.study.load import load_study, parse_study
from fedward.study.mapping import Mapping
from fedward.training.trained import Model
from harness import TABLES, Network, table_data

PAGE = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()
PEAK, ACTIVE_SCAN = re.findall(r"```python\n(# (?:inputs|outcomes)/.*?)```", PAGE, re.S)


@pytest.fixture
def add_file(tmp_path, monkeypatch):
    added = []

    def add(package, name, text):
        (folder := tmp_path / "added").mkdir()
        (folder / f"{name}.py").write_text(text)
        module = importlib.import_module(package)
        monkeypatch.setattr(module, "__path__", [*module.__path__, str(folder)])
        added.append(f"{package}.{name}")
        found_in.cache_clear()

    yield add
    found_in.cache_clear()
    for name in added:
        sys.modules.pop(name, None)


def test_a_new_kind_of_modality_trains(tmp_path, add_file):
    study, data = table_data(tmp_path)
    right = "{kind: table, numeric: {c: {centre: 0, scale: 1}}}"
    study.write_text(TABLES.replace(right, "{kind: peak, reading: {centre: 0, scale: 1}}"))
    pd.read_csv(data / "right.csv").rename(columns={"c": "reading"}).to_csv(data / "right.csv", index=False)
    with pytest.raises(FedwardError, match=r"modalities\.right: kind must be one of image, signal, table, text"):
        load_study(study)

    add_file("fedward.inputs.kinds", "peak", PEAK)
    no_noise = ["privacy.epsilon=null", "labels.epsilon=null", "training.learning_rate=1"]
    network = Network(tmp_path, study, data, overrides=no_noise, cap=float("inf"), allow_exact=True)
    model = Model.load(network.train() / "model")
    assert model.study == network.charter.study and model.study.modalities["right"].reading.scale == 1
    assert model.blocks["right"].head.weight.item() > 0


@pytest.mark.parametrize("package", ["fedward.outcomes", "fedward.diseases.ms.outcomes"])
def test_a_new_outcome_trains(tmp_path, add_file, package):
    with pytest.raises(FedwardError, match="'active_scan' is none of"):
        load_study("ms", ["endpoint=active_scan"])

    add_file(package, "active_scan", ACTIVE_SCAN)
    network = Network.ms(tmp_path, overrides=["endpoint=active_scan"])
    model = Model.load(network.train() / "model")
    assert model.study.label_rule() == "The label is 1 if the next visit's scan shows activity."
    assert model.last.head.weight.any()

    visits = pd.read_csv(tmp_path / "visits.csv").set_index(["patient_id", "visit_date"])
    following = visits.groupby("patient_id")["mri_activity"].shift(-1)
    windows = read_windows(model.study, tmp_path / "visits.csv", Mapping()).samples
    assert windows.label.any() and windows.label.tolist() == following[pd.MultiIndex.from_frame(windows.keys)].tolist()


def test_an_outcome_may_have_keys_of_its_own(add_file):
    own = "from fedward.study.endpoint import Endpoint\n"
    own += "class Own(Endpoint):\n    lesions: int\nActiveScan.settings = Own\n"
    add_file("fedward.outcomes", "active_scan", ACTIVE_SCAN + own)
    study = load_study("ms", ["endpoint={rule: active_scan, lesions: 2}"])
    assert parse_study(study.model_dump(mode="json"), "stored").endpoint.lesions == 2


def test_loading_a_study_imports_no_large_library():
    large = {"torch", "cv2", "timm", "transformers", "nltk", "pandas", "scipy"}
    code = "import sys; from fedward.study.load import *; list(map(load_study, presets())); print(*sys.modules)"
    loaded = set(
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    )
    assert "fedward.inputs.kinds.image" in loaded and not large & loaded
