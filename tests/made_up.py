"""Made-up tables of one row a patient, and models at random weights."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

from fedward.privacy.plan import make_plan
from fedward.privacy.statement import statement
from fedward.study.load import load_study
from fedward.training.build import build
from fedward.training.hazard import Hazard
from fedward.training.trained import Model

YES_NO = "{label: disease}"
TIMED = "{time: days, status: status, event: [1], censored: [0], competing: [2], horizons: [365, 1000]}"
STUDY = """
name: registry
event_rate: 0.3
time_axis: none
endpoint: %s
features:
  age: {centre: 60, scale: 10, indicate_missing: true}
  marker: {centre: 2, scale: 0.3, log: true, offset: 0.5}
  sex: {kind: binary, centre: 0.4, scale: 0.1, levels: {F: [], M: []}}
  stage: {kind: category, levels: [I, II, III], shares: {I: 0.5, II: 0.3, III: 0.2}}
subgroups: {sex: {}}
training: {rounds: 3}
"""


def registry(folder, endpoint=YES_NO, patients=400, seed=0):
    """A study file and its table. Some values are missing, and some are beyond the clamp."""
    random = np.random.default_rng(seed)
    table = pd.DataFrame({"patient_id": [f"patient-{n:05}" for n in range(patients)]})
    table["age"], table["marker"] = random.normal(60, 10, patients), random.lognormal(0.7, 0.8, patients)
    table["sex"], table["stage"] = random.choice(["F", "M"], patients), random.choice(["I", "II", "III"], patients)
    logits = (table["age"] - 60) / 10 + (table["stage"] == "III") - 1.2
    table["disease"] = (random.random(patients) < expit(logits)).astype(int)
    ends = [
        random.uniform(0, 2500, patients),
        1000 * np.exp(random.logistic(-logits)),
        random.exponential(5e3, patients),
    ]
    table["days"], table["status"] = np.ceil(np.min(ends, axis=0)), np.argmin(ends, axis=0)
    for column in ("age", "marker", "sex", "stage"):
        table.loc[random.random(patients) < 0.05, column] = None
    table.to_csv(folder / "registry.csv", index=False)
    (folder / "registry.yaml").write_text(STUDY % endpoint)
    return folder / "registry.yaml", folder / "registry.csv"


def random_model(study, *overrides, spread=0.2):
    study, random = load_study(study, overrides), np.random.default_rng(0)
    blocks = {name: build(study, name) for name in study.blocks()}
    for block in blocks.values():
        block.load(block.weights() + random.normal(0, spread, block.size()))
    baseline = tuple(random.normal(0, 0.5, len(Hazard(study).baseline)))
    return Model(study, blocks, -0.7, "a-run", statement(study, make_plan(study)), Path(), {}, baseline=baseline)
