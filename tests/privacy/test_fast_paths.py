"""Each shortcut of the private step gives what the plain way gives, and keeps the bound."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from fedward.privacy import gradients, step, tables
from fedward.privacy.gradients import PatientGradients
from fedward.privacy.step import clipped_sum
from fedward.samples import Samples
from fedward.study.load import load_study
from fedward.study.training import Adversarial, Training
from fedward.training import block
from fedward.training.block import Block, zero_linear
from fedward.training.build import build
from fedward.training.objective import Objective

PLAIN, ADVERSARIAL = Objective(Training(), -1.0), Objective(Training(pgd=Adversarial(steps=3)), -1.0)
# The visits in each window of each patient. Some have only windows of one token, which skip attention.
PATIENTS = [[1], [2, 3], *[[4]] * 20, [5], [12], [2, 3, 4, 5, 6, 7], [*range(1, 13)] * 4, [3]]


@pytest.fixture(params=["ghost", "formed", "cheaper"])
def method(request, monkeypatch):
    if request.param != "cheaper":
        monkeypatch.setattr(gradients, "_ghost_is_cheaper", lambda *_: request.param == "ghost")


def network(*settings):
    model = build(
        load_study("ms", ["model.dropout=0", "model.deep_weight=1", "model.stream_pace=1", *settings]), "predictor"
    )
    return model.load(model.weights() + np.random.default_rng(0).normal(0, 0.05, model.size()))


def as_samples(patient, x, label):
    return Samples(pd.DataFrame({"patient_id": np.array(patient, str)}), np.float32(x), np.int8(label))


def cohort(model, patients=PATIENTS):
    random, lengths = np.random.default_rng(0), np.concatenate(patients)
    x = random.normal(size=(len(lengths), 12, len(model.continuous)))
    x[..., -1] = 1
    x[np.arange(12) < 12 - lengths[:, None]] = 0
    patient = np.arange(len(patients)).repeat([len(windows) for windows in patients])
    return as_samples(patient, x, random.integers(2, size=len(x)))


def tensors(samples):
    return torch.tensor(samples.inputs()), torch.tensor(samples.label), torch.tensor(samples.patients())


def by_autograd(model, samples):
    """A row a patient, each from their own backward pass."""
    (x, y, patient), parameters = tensors(samples), list(model.eval().requires_grad_().parameters())
    losses = (PLAIN.loss(model, x[patient == p].requires_grad_(), y[patient == p]) for p in patient.unique())
    found = [nn.utils.parameters_to_vector(torch.autograd.grad(loss, parameters)) for loss in losses]
    model.requires_grad_(False)
    return torch.stack(found).double()


def recorded(model, samples):
    x, y, patient = tensors(samples)
    return PatientGradients(model.train(), patient, partial(PLAIN.loss, model, x, y), int(patient.max()) + 1)


@pytest.mark.parametrize(
    "setting", ["stride=4", "stride=1", "streams=lstm", "streams=transformer", "join=concatenation"]
)
def test_lengths_and_weighted_sums_equal_those_of_plain_autograd(method, setting):
    model = network(f"model.{setting}")
    samples = cohort(model)
    plain, fast = by_autograd(model, samples), recorded(model, samples)
    ratio = fast.norms / plain.norm(dim=1)
    assert ratio.min() > 1 and ratio.max() < 1.002

    weights = torch.linspace(0.1, 1, len(plain))
    sums = {parameter: torch.zeros_like(parameter, dtype=torch.float64) for parameter in model.parameters()}
    fast.add_to(sums, weights)
    expected = (weights.double() @ plain).split([parameter.numel() for parameter in sums])
    for found, part in zip(sums.values(), expected, strict=True):
        assert (found.flatten() - part).norm() < 1e-4 * part.norm()


def test_chunks_tables_and_partial_sums_change_no_result(monkeypatch):
    model = network()
    whole = clipped_sum(model, cohort(model), PLAIN, clip=0.1)
    monkeypatch.setattr(step, "_CHUNK_SAMPLES", 30)
    monkeypatch.setattr(tables, "_EMPTY_PLACES", 0)
    monkeypatch.setattr(gradients, "_TERMS", 7)
    assert np.linalg.norm(clipped_sum(model, cohort(model), PLAIN, clip=0.1) - whole) < 1e-5 * np.linalg.norm(whole)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e38])
def test_a_patient_who_is_not_finite_adds_nothing_and_touches_no_other(method, value):
    model = network()
    samples = cohort(model, [[3, 9], [2], [1, 6, 12], [2, 7], [5]])
    samples.rows[4, -2, :-1] = value
    with_them, without = (clipped_sum(model, s, ADVERSARIAL, clip=0.1) for s in (samples, samples.without(["2"])))
    assert np.linalg.norm(with_them - without) < 1e-5 < 0.1 < np.linalg.norm(without)


@pytest.mark.parametrize("scale", [1e17, 1e20, 1e38])
@pytest.mark.parametrize("layer", ["key_value", "encoder.0.project", "backward.from_input"])
def test_under_weights_that_overflow_no_patient_decides_whether_the_others_count(layer, scale):
    """A server may send any finite weights. Only what windows of one token have no use for is made large."""
    model = network("model.memory_path=false")
    model.streams.get_submodule(layer).weight[: 128 if layer == "key_value" else 256].clamp_(-1, 1).mul_(scale)
    for others, added in ([15, [1]], [40, [12]]):
        samples = cohort(model, [[1]] * others + [added])
        samples.rows[..., :-1] *= 100
        both = [clipped_sum(model, s, PLAIN, clip=0.1) for s in (samples, samples.without([str(others)]))]
        assert np.linalg.norm(both[0] - both[1]) <= 0.1


class Undecided(Block):
    """Its logit is 0, so equal rows with opposite labels have opposite gradients, however large the rows."""

    def __init__(self):
        super().__init__()
        self.layer = zero_linear(64, 64)

    def forward(self, x):
        return self.layer(x) @ torch.linspace(0.1, 0.2, 64)


def cancelling(scale, gap, pairs):
    """Three ordinary patients, and among them one whose gradients cancel to within `gap` of their size."""
    random = np.random.default_rng(0)
    large = scale * random.normal(size=(pairs, 64))
    x = [random.normal(size=(2, 64)), large, large * (1 + gap * random.normal(size=large.shape))]
    patient, label = ["a", "b", *["large"] * 2 * pairs, "c"], [0, 1, *[0] * pairs, *[1] * pairs, 1]
    return as_samples(patient, np.concatenate([*x, random.normal(size=(1, 64))]), label)


@pytest.mark.parametrize("pairs", [1, 6, 150])
def test_the_bound_holds_for_a_patient_whose_large_gradients_nearly_cancel(method, pairs):
    model, objective, moves = Undecided().requires_grad_(False), Objective(Training(), 0.0), []
    for scale in (1, 1e4, 1e8, 1e15, 1e25):
        for gap in (0, 1e-7, 1e-5, 1e-3, 1):
            samples = cancelling(scale, gap, pairs)
            both = [clipped_sum(model, s, objective, clip=1) for s in (samples, samples.without(["large"]))]
            moves.append(np.linalg.norm(both[0] - both[1]))
    assert 0.99 < np.max(moves) <= 1


def test_a_patient_s_length_is_the_same_whether_or_not_gradients_are_formed(monkeypatch):
    """Other patients decide that, and must not change this one's weight."""
    model, lengths = Undecided().requires_grad_(False), []
    x, y, patient = tensors(cancelling(1e6, 1e-7, 6))
    for ghost in (True, False):
        monkeypatch.setattr(gradients, "_ghost_is_cheaper", lambda *_, ghost=ghost: ghost)
        loss = partial(Objective(Training(), 0.0).loss, model, x, y)
        lengths.append(PatientGradients(model, patient, loss, 4).norms)
    torch.testing.assert_close(*lengths, rtol=2e-3, atol=0)


def test_the_bound_holds_where_the_squares_of_a_gradient_underflow(method):
    """The input is large enough for the product to count, though the output's gradient has no square."""
    model, owner = Undecided().requires_grad_(False), torch.arange(1)
    found = PatientGradients(model, owner, lambda: 1e-24 * model.layer(torch.full((1, 64), 1e18)).sum(), 1)
    assert 64e-6 <= found.norms < torch.inf


def test_a_row_s_attack_depends_on_no_other_row():
    model = network()
    x, y, _ = tensors(cohort(model, [[1, 12, 2, 5, 3, 9]]))
    spoiled = x.clone()
    spoiled[1::2, :, :-1] = torch.nan
    assert torch.equal(ADVERSARIAL.attack(model, spoiled, y)[::2], ADVERSARIAL.attack(model, x, y)[::2])


def test_a_layer_with_no_known_sampler_or_with_other_rows_is_refused():
    model, owner = Undecided().requires_grad_(False), torch.arange(2)
    with pytest.raises(ValueError, match="does not keep rows"):
        PatientGradients(model, owner, lambda: model(torch.ones(3, 64)).sum(), 2)
    model.norm = nn.BatchNorm1d(64)
    with pytest.raises(TypeError, match="BatchNorm1d"):
        PatientGradients(model, owner, None, 2)


def test_several_cores_give_the_sum_and_the_scores_of_one(monkeypatch):
    monkeypatch.setattr(step, "_CHUNK_SAMPLES", 4)
    monkeypatch.setattr(block, "_SCORING_BATCH", 4)
    samples, found = cohort(model := network()), []
    for cores in "13":
        monkeypatch.setenv("OMP_NUM_THREADS", cores)
        found.append(np.append(clipped_sum(model, samples, ADVERSARIAL, clip=0.5), model.logits(samples)))
    assert np.abs(found[0]).max() > 0.1 and np.allclose(*found, rtol=0, atol=1e-5)
