"""Noise, sampling and randomised response. No seed reaches them, so each limit is at least 5.5 standard errors wide."""

import random
import secrets
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from scipy import stats

from fedward.audit.patients import as_patients
from fedward.privacy import noise, statistics, step
from fedward.privacy.accounting import EVERYONE, Mechanism
from fedward.privacy.queries import Public
from fedward.privacy.queries.bins import Bins
from fedward.privacy.queries.count import Count
from fedward.privacy.queries.residuals import Residuals
from fedward.study.load import load_study
from fedward.study.training import Training
from fedward.training.encoders import FeatureEncoder
from fedward.training.objective import Objective

MECHANISM = Mechanism(name="any", patients=EVERYONE, noise=3.0, sample_rate=0.25)
OBJECTIVE = Objective(Training(clip=0.5, learning_rate=0.2), 0.0)


def patients(count, width):
    return as_patients(np.full((count, width), 100, np.float32), np.ones(count))


def update(count, mechanism=MECHANISM, width=40_000):
    model = FeatureEncoder(width).requires_grad_(False)
    return step.local_update(model, patients(count, width), OBJECTIVE, mechanism, size=7)


@pytest.mark.parametrize(("count", "steps"), [(0, 1), (0, 4), (3, 1)])
def test_an_update_has_the_planned_noise_even_from_an_empty_batch(count, steps):
    scale = 0.2 / (0.25 * 7) * 3.0 * 0.5 * steps**0.5
    values = update(count, replace(MECHANISM, steps=steps)) / scale
    assert values.std() == pytest.approx(1, abs=0.025)
    assert stats.kstest(values - values.mean(), "norm").pvalue > 1e-7


@pytest.mark.parametrize("count", [0, 5])
def test_each_statistic_has_the_planned_noise(count):
    samples, logits = patients(count, 1), np.zeros(count)
    for query in (Count(), Residuals(), Bins()):
        draw = partial(
            statistics.noised_sum, query, samples, logits, Public(load_study("ms")), MECHANISM, per_patient=4
        )
        assert np.std([draw() for _ in range(600)], axis=0) == pytest.approx(3, rel=0.18)


def test_no_seed_reaches_noise_sampling_or_dropout():
    def seeded():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        return (
            update(0),
            np.isin(
                range(40_000), noise.sample_patients(patients(40_000, 1), MECHANISM).keys["patient_id"].astype(int)
            ),
            torch.rand(40_000),
        )

    for first, second in zip(seeded(), seeded(), strict=True):
        assert abs(stats.pearsonr(np.asarray(first, float), np.asarray(second, float)).statistic) < 0.03


def test_dropout_is_not_drawn_from_a_seed_that_could_be_searched_for():
    noise.refresh_torch()
    seed, drawn = torch.initial_seed(), torch.rand(2000)
    torch.manual_seed(seed)
    assert (drawn == torch.rand(2000)).sum() < 3
    assert stats.kstest(drawn, "uniform").pvalue > 1e-7


def test_the_whole_state_of_the_torch_generator_comes_from_the_secure_one(monkeypatch):
    monkeypatch.setattr(noise, "secure_generator", lambda: np.random.default_rng(0))
    noise.refresh_torch()
    words = np.random.default_rng(0).integers(256, size=624 * 8, dtype=np.uint8).view(np.uint64).astype(np.uint32)
    twister = np.random.MT19937()
    twister.state = {"bit_generator": "MT19937", "state": {"key": words, "pos": 624}}
    assert torch.rand(2000).tolist() == (twister.random_raw(2000) % 2**24 / 2**24).tolist()


def test_the_generator_is_aes_under_all_128_bits_of_a_system_key(monkeypatch):
    key = bytes(range(200, 216))
    monkeypatch.setattr(secrets, "randbits", lambda bits: int.from_bytes(key[: bits // 8], "little"))
    counters = b"".join(n.to_bytes(16, "little") for n in range(100))
    expected = Cipher(algorithms.AES(key), modes.ECB()).encryptor().update(counters)
    assert noise.secure_generator().bit_generator.random_raw(200).tobytes() == expected


def test_a_step_samples_whole_patients_independently_at_the_planned_rate(monkeypatch):
    batches = []
    monkeypatch.setattr(step, "clipped_sum", lambda _, s, *__, **___: batches.append(s.patients()) or 0.0)
    samples = as_patients(np.zeros((400, 1), np.float32), np.ones(400), samples_each=3)
    step.local_update(
        FeatureEncoder(1).requires_grad_(False), samples, OBJECTIVE, replace(MECHANISM, steps=400), size=1
    )
    assert all(set(np.bincount(batch)) == {3} for batch in batches)
    sizes = np.array([len(batch) / 3 for batch in batches])
    assert sizes.mean() == pytest.approx(100, abs=2.6)
    assert sizes.std() == pytest.approx(75**0.5, rel=0.22)


@pytest.mark.parametrize("per_patient", [1, 2])
def test_a_patient_s_labels_share_the_label_epsilon(per_patient):
    patient = np.arange(30_000).repeat(3)
    label = np.tile(np.array([0, 1, 1], np.int8), 30_000)
    mechanism = Mechanism(name="labels", patients=EVERYONE, pure_epsilon=2.0)
    told = noise.randomise_labels(label, patient, mechanism, per_patient=per_patient)
    assert set(np.bincount(patient, told >= 0)) == {per_patient}
    for true in (0, 1):
        assert np.mean(told[label == true] >= 0) == pytest.approx(per_patient / 3, abs=0.017)
        flipped = np.mean(told[(label == true) & (told >= 0)] != true)
        assert per_patient * np.log((1 - flipped) / flipped) == pytest.approx(2, abs=0.19)
