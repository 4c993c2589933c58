"""`make test-gpu`: the first GPU that works, or FEDWARD_DEVICE, against the CPU. With no GPU both sides are the CPU."""

import os
from contextlib import ExitStack

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn.utils import parameters_to_vector

from fedward import diseases
from fedward.inputs.assets import fetch_assets
from fedward.inputs.modalities import read_labels, read_modality
from fedward.inputs.visits.windows import read_windows
from fedward.privacy import gradients
from fedward.privacy.step import clipped_sum
from fedward.samples import Samples
from fedward.status.live import read_status
from fedward.study.load import load_study
from fedward.study.mapping import Mapping
from fedward.study.modalities import Modalities
from fedward.study.training import Adversarial, Training
from fedward.training.build import build
from fedward.training.device import backbones_on, choose_device
from fedward.training.fusion import evidence_width
from fedward.training.objective import Objective
from harness import Network, ms_data, summary
from operators import running, until

DEVICE = choose_device(os.environ.get("FEDWARD_DEVICE") or "auto")
PLAIN, ADVERSARIAL = Objective(Training(), -1.0), Objective(Training(pgd=Adversarial(steps=3)), -1.0)
PATIENTS = 12
on_device = pytest.mark.parametrize("device", [DEVICE], ids=["NO GPU, so cpu" if DEVICE == "cpu" else DEVICE])


@pytest.fixture(params=["ghost", "formed"])
def clipping(request, monkeypatch):
    monkeypatch.setattr(gradients, "_ghost_is_cheaper", lambda *_: request.param == "ghost")


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    samples = read_windows(load_study("ms"), ms_data(tmp_path_factory.mktemp("ms"), 30), Mapping()).samples
    return samples.take(samples.patients() < PATIENTS)


@pytest.fixture(scope="module")
def eyes(tmp_path_factory):
    diseases.synthesise("glaucoma", data := tmp_path_factory.mktemp("glaucoma") / "data", patients=60, seed=0)
    return data


def case(block, windows, device, *settings):
    """A network away from its starting weights, at which most gradients are zero, and samples for it."""
    random = np.random.default_rng(0)
    if block == "predictor":
        study, samples = load_study("ms", ["model.deep_weight=1", "model.stream_pace=1", *settings]), windows
    else:
        study, keys = load_study("glaucoma"), pd.DataFrame({"patient_id": np.arange(PATIENTS).repeat(2).astype(str)})
        shape = (3, evidence_width(study)) if block == "fusion" else study.modalities[block].shape()
        samples = Samples(keys, random.random((len(keys), *shape), np.float32), np.int8(keys.index % 3 == 0))
    model = build(study, block)
    return model.load(model.weights() + random.normal(0, 0.05, model.size())).to(device), samples


def each_patient(samples):
    return [samples.take(samples.patients() == patient) for patient in range(PATIENTS)]


def by_autograd(model, samples):
    loss = PLAIN.loss(model.eval().requires_grad_(), torch.tensor(samples.inputs()), torch.tensor(samples.label))
    return parameters_to_vector(torch.autograd.grad(loss, list(model.parameters()))).double().numpy()


@on_device
@pytest.mark.parametrize("block", ["predictor", "images", "signals"])
def test_patients_gradients_and_their_clipped_sum_are_those_of_autograd_on_the_cpu(device, block, clipping, windows):
    (model, samples), (plain, _) = (case(block, windows, where, "model.dropout=0") for where in (device, "cpu"))
    expected = np.stack([by_autograd(plain, own) for own in each_patient(samples)])
    norms = np.linalg.norm(expected, axis=1)
    found = np.stack([clipped_sum(model, own, PLAIN, clip=1e9) for own in each_patient(samples)])
    assert (np.linalg.norm(found - expected, axis=1) < 1e-3 * norms).all()
    clip = float(np.median(norms))
    total = np.minimum(1, clip / norms) @ expected
    # The margins for rounding clip a little more than is needed.
    assert np.linalg.norm(clipped_sum(model, samples, PLAIN, clip=clip) - total) < 0.02 * clip * PATIENTS**0.5


@on_device
@pytest.mark.parametrize("block", ["predictor", "images", "signals", "fusion"])
def test_no_patient_passes_the_clip_bound(device, block, clipping, windows):
    """With dropout and PGD, and with TF32 switched on, as many GPU images have it."""
    (model, samples), clip, norms = case(block, windows, device), 1e-3, []
    for own, scale in zip(each_patient(samples), [1, 1, 1e3, 1e15] * 3, strict=True):
        rows = own.rows.copy()
        rows[..., 0] *= scale
        torch.set_float32_matmul_precision("high")
        wild = Samples(own.keys, rows, own.label, own.window)
        norms.append(
            np.linalg.norm(clipped_sum(model, wild, ADVERSARIAL if block == "predictor" else PLAIN, clip=clip))
        )
    assert 0.9 * clip < max(norms) <= clip


@on_device
@pytest.mark.parametrize(
    ("name", "spec"),
    [
        ("images", {"kind": "image"}),
        ("images", {"kind": "image", "precision": "float32"}),
        ("notes", {"kind": "text", "encoder": "sentence"}),
    ],
    ids=["pictures", "pictures in float32", "sentences"],
)
def test_features_are_the_cpus(device, name, spec, eyes, tmp_path):
    def features(where, **changes):
        study = Modalities.parse(
            {"sample_key": load_study("glaucoma").sample_key, "modalities": {name: spec | changes}}, name
        )
        fetch_assets(study, assets := tmp_path / f"{where}{len(changes)}")
        with backbones_on(where):
            wanted = read_labels(study, eyes, Mapping()).frame.head(24)
            return read_modality(study, name, eyes, Mapping()).samples(wanted, assets, None)[0].rows

    if device != "cpu":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
    found = features(device)
    assert device == "cpu" or torch.cuda.max_memory_allocated(device) > before + 2**24, "The backbone ran on the CPU."
    expected = features("cpu", **({"precision": "float32"} if name == "images" else {}))
    between_patients = np.linalg.norm(expected - expected.mean(axis=0), axis=1).mean()
    assert np.linalg.norm(found - expected, axis=1).mean() < 0.15 * between_patients


@on_device
@pytest.mark.parametrize("study", ["ms", "glaucoma"])
def test_sites_on_the_device_and_on_the_cpu_train_together(device, study, eyes, tmp_path):
    if study == "ms":
        network = Network(tmp_path, study, ms_data(tmp_path), sites=2, overrides=["model.deep_patients=0"])
    else:
        sites = "sites=[{holds: [notes, signals]}, {holds: [images, labels]}]"
        small = [sites, "alignment.max_patients=100", "alignment.max_samples=100", "fusion.training.rounds=2"]
        network = Network(tmp_path, study, eyes, overrides=small)
    with ExitStack() as stack:
        for site, where in zip(network.sites.values(), ("cpu", device), strict=True):
            stack.enter_context(running("fedward-client", site.path, "--device", where))
            assert until(lambda site=site: read_status(site.path))["device"] == where
        server = stack.enter_context(running("fedward-server", network.server.path, study, "--rounds", 2))
        output = server.communicate(timeout=300)[0]
    assert server.returncode == 0 and "Going on without" not in output, output
    (results,) = network.server.runs(study).iterdir()
    assert (summary(results)["rounds_completed"], summary(results)["sites"]) == (2, 2)
