"""What the default training of encoders and fusion must achieve."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from fedward.inputs.modalities import read_labels, read_modality
from fedward.inputs.reference import unit
from fedward.privacy.accounting import EVERYONE, Mechanism
from fedward.privacy.step import local_update
from fedward.samples import Samples
from fedward.study.load import load_study
from fedward.study.mapping import Mapping
from fedward.study.vertical import EncoderTraining, Fusion
from fedward.training.build import build
from fedward.training.encoders import FeatureEncoder
from fedward.training.fusion import FusionAttention
from fedward.training.objective import Objective
from fedward_server import fedavg

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_without_noise_an_encoder_converges_on_features_with_a_large_common_part():
    rng = np.random.default_rng(0)
    label = rng.integers(2, size=600).astype(np.int8)
    # The label shows in a weak direction, behind strong ones that partly mimic it.
    rows = rng.standard_normal((600, 16)) * np.geomspace(0.3, 0.03, 16) + np.outer(label - 0.5, np.full(16, 0.03))
    rows = unit(rows + np.eye(16)[0]).astype(np.float32)
    samples = Samples(pd.DataFrame({"patient_id": np.arange(600)}), rows, label)
    model, training, arrays = FeatureEncoder(16).requires_grad_(False), EncoderTraining(), {}
    fedavg.start(arrays, "images", model.weights())
    for round_ in range(1, training.rounds + 1):
        step = Objective(training, 0.0), Mechanism(name="", patients=EVERYONE)
        update = local_update(model.load(arrays["images"]), samples, *step, size=len(samples))
        fedavg.apply(arrays, "images", update, training, round_=round_, rounds=training.rounds)
    best = LogisticRegression(C=1e4, max_iter=1000).fit(rows, label).decision_function(rows)
    assert roc_auc_score(label, rows @ arrays["images"]) > roc_auc_score(label, best) - 0.02


def test_a_studys_fusion_starts_between_the_average_and_the_sum_of_logits():
    x = torch.rand(20, 3, 4)
    x[..., [0, 2, 3]] = 1  # present, and of clean quality
    torch.testing.assert_close(build(load_study("glaucoma"), "fusion")(x), x[..., 1].sum(1) / 3**0.5)


@pytest.mark.parametrize(("gain", "factor"), [(None, 3), (1, 1)])
def test_modality_gain_scales_what_one_modalitys_weight_adds(gain, factor):
    fusion, x = FusionAttention(3, Fusion(modality_gain=gain)).requires_grad_(False), torch.rand(20, 3, 4)
    x[..., 0] = 1
    fusion.head.weight[0, 1] = 1
    torch.testing.assert_close(fusion(x), x[..., 1].mean(1) + factor * x[:, 0, 1] / 3)


def test_acrima_is_labelled_by_file_names_that_the_image_sites_never_see(tmp_path):
    (tmp_path / "images").mkdir()
    for name in ("Im001_ACRIMA.jpg", "Im002_g_ACRIMA.JPG", "notes.txt"):
        (tmp_path / "images" / name).write_text(name)
    runpy.run_path(str(EXAMPLES / "prepare_acrima.py"))["main"](tmp_path, out := tmp_path / "out")
    study = load_study(EXAMPLES / "acrima.yaml")
    assert read_labels(study, out, Mapping()).frame["label"].tolist() == [0, 1]
    assert read_modality(study, "images", out, Mapping()).reader.paths == ["images/Im001.jpg", "images/Im002.jpg"]
    assert (out / "images/Im002.jpg").read_text() == "Im002_g_ACRIMA.JPG"
