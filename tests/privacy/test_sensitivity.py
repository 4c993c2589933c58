"""One patient moves what a site computes by no more than the bound that its noise is sized for."""

import numpy as np
import pandas as pd
import pytest
import torch

from fedward.audit.patients import free_values, random_inputs
from fedward.privacy import statistics
from fedward.privacy.accounting import EVERYONE, Mechanism
from fedward.privacy.plan import has_full_noise
from fedward.privacy.queries import queries
from fedward.privacy.queries.count import Count
from fedward.privacy.split import in_test
from fedward.privacy.step import clipped_sum
from fedward.samples import Samples
from fedward.study.load import load_study
from fedward.study.schema import Split
from fedward.study.training import Adversarial, Training
from fedward.training.build import build
from fedward.training.objective import Objective

STILL = ["model.dropout=0", "model.width=16", "model.feed_forward=16"]
STILL_FUSION = ["fusion.drop_rate=0", "fusion.corrupt_rate=0"]
BLOCKS = {
    "dual stream": ("ms", STILL, "predictor"),
    "linear": ("ms", ["model.deep_weight=0"], "predictor"),
    "features": ("glaucoma", [], "images"),
    "signal": ("glaucoma", [], "signals"),
    "fusion": ("glaucoma", STILL_FUSION, "fusion"),
}
OBJECTIVES = {
    "plain": Objective(Training(), -1.0),
    "adversarial": Objective(Training(pgd=Adversarial(steps=2)), -1.0),
    "focal, flipped labels": Objective(Training(loss="focal"), -1.0, flip_rate=0.1),
}
NO_NOISE = Mechanism(name="statistic", patients=EVERYONE)


class Case:
    """A block with random weights, and patients for it."""

    def __init__(self, preset, overrides, block):
        self.random, self.study, self.block = np.random.default_rng(0), load_study(preset, overrides), block
        model = build(self.study, block)
        self.model = model.load(model.weights() + self.random.normal(0, 0.1, model.size()))

    def samples(self, counts, last_scale=1.0):
        free, patient = free_values(self.study, self.block), np.arange(len(counts)).repeat(counts)
        if self.study.kind == "horizontal":
            free = free.repeat(self.study.window, 0)
        x = random_inputs(free, len(patient), self.random)
        if self.block == "fusion":
            x[..., 0] = self.random.random(x.shape[:2]) < 0.8
            x[..., 2:] = self.random.random(x[..., 2:].shape)
        with np.errstate(over="ignore"):
            x[patient == len(counts) - 1] *= np.where(free, last_scale, 1)
        if self.study.kind == "horizontal":
            x[np.arange(self.study.window) < self.random.integers(self.study.window, size=(len(x), 1))] = 0
        label = self.random.integers(2, size=len(x), dtype=np.int8)
        return Samples(pd.DataFrame({"patient_id": patient.astype(str)}), x, label)


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("block", BLOCKS)
def test_one_patient_moves_the_clipped_sum_by_at_most_the_bound(block, objective):
    case, clip, moves = Case(*BLOCKS[block]), 0.01, []
    for count, scale in [(1, 1), (400, 1), (3, 1e4), (3, 1e18), (3, 1e38), (3, np.inf), (3, np.nan), (2, 1e-30)]:
        samples = case.samples([1, 2, 3, 3, 7, count], scale)
        both = [clipped_sum(case.model, s, OBJECTIVES[objective], clip=clip) for s in (samples, samples.without(["5"]))]
        moves.append(np.linalg.norm(both[0] - both[1]))
    assert 0.99 * clip < np.max(moves) <= clip  # np.max keeps a NaN


def test_the_bound_holds_in_single_precision_on_the_full_network_with_dropout():
    case = Case("ms", [], "predictor")
    for scale in (1, 5, 1e3):
        total = clipped_sum(case.model, case.samples([6], scale), OBJECTIVES["adversarial"], clip=1e-3)
        assert 0.999e-3 < np.linalg.norm(total) <= 1e-3


@pytest.mark.parametrize("clip", [1e9, 0.05])
@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("block", BLOCKS)
def test_gradients_equal_a_plain_autograd_loop_over_patients(block, objective, clip):
    case, objective = Case(*BLOCKS[block]), OBJECTIVES[objective]
    samples, model, pgd = case.samples([1, 30, 2, 2, 40]), case.model, objective.training.pgd
    found, expected = clipped_sum(model, samples, objective, clip=clip), 0
    for patient in range(5):
        own = samples.take(samples.patients() == patient)
        x, y = torch.tensor(own.inputs()), torch.tensor(own.label)
        moved = objective.attack(model.requires_grad_(False), x, y)
        model.train().requires_grad_()
        weight = pgd.weight if pgd.steps else 0
        loss = (1 - weight) * objective.loss(model, x, y) + weight * objective.loss(model, moved, y)
        parts = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
        gradient = torch.cat([part.flatten() for part in parts]).double().numpy()
        expected += gradient * min(1, clip / np.linalg.norm(gradient))
    assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize("per_patient", [1, 4])
@pytest.mark.parametrize("logit", [0, -50, 50, np.inf, np.nan])
@pytest.mark.parametrize("count", [1, 4, 500])
def test_one_patient_moves_each_statistic_by_at_most_one(count, logit, per_patient):
    ids, study = ["a", "a", "b", *["z"] * count], load_study("ms", ["subgroups={sex: {}}"])
    samples = Samples(pd.DataFrame({"patient_id": ids}), np.zeros((len(ids), 1)), np.ones(len(ids), np.int8))
    logits = np.array([0.3, -2, 1, *[logit] * count])
    for query in (Count(), *queries(study)):
        whole, without = (
            statistics.noised_sum(query, s, logits[: len(s)], query.example(study), NO_NOISE, per_patient=per_patient)
            for s in (samples, samples.without(["z"]))
        )
        assert np.linalg.norm(whole - without) <= 1 + 1e-12


def test_under_shared_noise_a_site_computes_only_from_answers_with_its_full_noise():
    for query in queries(load_study("ms")):
        assert has_full_noise(query.reads) or not query.reads
        assert has_full_noise(query.name) or not len(query.derived(np.ones(3), 9))


@pytest.mark.parametrize("by", ["patient", "time"])
def test_a_patient_s_split_depends_on_no_other_patient(by):
    ids = np.arange(300).repeat(np.arange(300) % 9 + 1).astype(str)
    samples, split = Samples(pd.DataFrame({"patient_id": ids}), ids, ids), Split(by=by, test=0.3)
    kept, test = ids.astype(int) % 2 == 0, in_test(samples, split, b"key")
    assert 0.15 < test.mean() < 0.45
    assert np.array_equal(in_test(samples.take(kept), split, b"key"), test[kept])
    if by == "patient":
        assert pd.Series(test).groupby(ids).nunique().max() == 1
        assert not np.array_equal(test, in_test(samples, split, b"another key"))
