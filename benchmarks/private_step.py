"""One private step of the MS model, beside stock Opacus and beside a step without privacy.

The Opacus peer has the same layers with `DPLSTM` for the LSTM, and uses hooks: ghost clipping refuses a layer that
runs twice. Its PGD runs with hooks off and asks only for the input's gradient. It clips per patient too, by adding
each patient's per-window gradients. Its noise is torch's, which is not cryptographic.
"""

import tempfile
import warnings
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
from opacus import GradSampleModule
from opacus.layers import DPLSTM
from opacus.optimizers import DPOptimizer
from torch import nn

from fedward import diseases
from fedward.data.horizontal import read_windows
from fedward.models.build import build
from fedward.models.objective import Objective
from fedward.privacy.accounting import EVERYONE, Mechanism
from fedward.privacy.step import local_update
from fedward.study.load import load_study
from fedward.study.mapping import Mapping

warnings.filterwarnings("ignore", "Full backward hook")


class Layer(nn.Module):
    def __init__(self, kind, ours):
        super().__init__()
        self.lstm = kind(ours.from_input.in_features, ours.from_state.in_features, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0]


def peer_model(study, lstm):
    model = build(study, "predictor").requires_grad_()
    model.streams.onward, model.streams.backward = (
        Layer(lstm, model.streams.onward),
        Layer(lstm, model.streams.backward),
    )
    return model


def batch(study, size):
    """Small: 16 patients with a window each, the paper's batch. Large: 64 patients with all their windows."""
    with tempfile.TemporaryDirectory() as folder:
        diseases.synthesise("ms", Path(folder, "visits.csv"), patients=100, seed=7)
        samples = read_windows(study, Path(folder, "visits.csv"), Mapping()).samples
    patient = samples.patients()
    if size == "large":
        return samples.take(patient < 64)
    return samples.take(np.searchsorted(patient, np.arange(16), side="right") - 1)


def our_step(study, samples):
    model, mechanism = build(study, "predictor"), Mechanism(name="", patients=EVERYONE, noise=1.0)
    return partial(local_update, model, samples, Objective(study.training, 0.0), mechanism, size=len(samples))


@contextmanager
def with_pgd(size):
    study = load_study("ms")
    samples, objective, pgd = batch(study, size), Objective(study.training, 0.0), study.training.pgd
    model, patient = peer_model(study, DPLSTM), torch.tensor(samples.patients())
    wrapped, patients = GradSampleModule(model, loss_reduction="sum"), int(patient.max()) + 1
    optimiser = DPOptimizer(
        torch.optim.SGD(model.parameters(), lr=0.001), noise_multiplier=1, max_grad_norm=1, expected_batch_size=patients
    )

    def peer():
        x, y = torch.tensor(samples.inputs()), torch.tensor(samples.label)
        wrapped.disable_hooks()
        moved = objective.attack(model, x, y)
        wrapped.enable_hooks()
        optimiser.zero_grad(set_to_none=True)
        (objective.loss(model.train(), x, y, 1 - pgd.weight) + objective.loss(model, moved, y, pgd.weight)).backward()
        if patients < len(x):
            for p in model.parameters():
                p.grad_sample = p.new_zeros(patients, *p.shape).index_add_(0, patient, p.grad_sample)
        optimiser.step()

    yield our_step(study, samples), peer


@contextmanager
def without_pgd(size):
    study = load_study("ms", ["training.pgd.steps=0"])
    samples, objective, model = batch(study, size), Objective(study.training, 0.0), peer_model(study, nn.LSTM)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.001)

    def peer():
        optimiser.zero_grad()
        objective.loss(model, torch.tensor(samples.inputs()), torch.tensor(samples.label)).backward()
        optimiser.step()

    yield our_step(study, samples), peer


ROWS = {"private_step": with_pgd, "private_step_no_pgd": without_pgd}
