"""Work that is spread over cores gives what one core gives."""

import os
import subprocess
import sys
import threading

import numpy as np
import pandas as pd
import pytest
import torch

from fedward.clinic import encoder
from fedward.cores import cores, in_parallel
from fedward.crypto.alignment import BlindList
from fedward.errors import Refusal
from fedward.inputs.visits.windows import read_windows
from fedward.reports import own_model
from fedward.samples import Samples
from fedward.study.load import load_study
from fedward.study.mapping import Mapping
from fedward.training import block
from fedward.training.encoders import FeatureEncoder
from harness import ms_data


@pytest.fixture(autouse=True)
def three_cores(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")


@pytest.mark.parametrize("asked", ["", "0"])
def test_a_process_has_the_cores_that_it_may_run_on_unless_it_is_told_a_number(asked):
    script = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); import fedward.cores as c; "
    environment = os.environ | {"OMP_NUM_THREADS": asked}
    found = subprocess.run([sys.executable, "-c", script + "print(c.cores())"], env=environment, capture_output=True)
    assert (found.stdout, cores()) == (b"1\n", 3)


def test_items_are_worked_on_together_and_come_back_in_order():
    together, before, read = threading.Barrier(3, timeout=60), torch.get_num_threads(), []

    def work(item):
        together.wait()
        return item, torch.get_num_threads()

    found = in_parallel(work, (read.append(item) or item for item in range(60)), most=8)
    assert next(found) == (0, 1) and len(read) <= 7
    assert list(found) == [(item, 1) for item in range(1, 60)] and torch.get_num_threads() == before


@pytest.mark.parametrize("most", [1, 3])
def test_work_that_runs_out_of_an_iterator_fails_and_drops_no_items(most):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(in_parallel(lambda _: next(iter([])), range(5), most=most))


def test_alignment_finds_the_same_patients_and_refuses_a_bad_point(monkeypatch):
    ids = [f"P{number}" for number in range(600)]
    label_site, other = BlindList.of(ids[:400], 500), BlindList.of(ids[200:], 500)
    offer = label_site.offer()
    assert label_site.shared(other.answer(offer)).keys() == set(ids[200:400])
    with pytest.raises(Refusal, match="malformed"):
        other.answer(offer[:-32] + bytes(32))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert label_site.offer() == offer


def test_what_a_head_reads_stays_with_its_own_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(block, "_SCORING_BATCH", 7)
    rows = np.random.default_rng(0).normal(size=(700, 4)).astype(np.float32)
    samples = Samples(pd.DataFrame({"patient_id": np.arange(700).astype(str)}), rows, np.zeros(700, np.int8))
    windows, found = read_windows(study := load_study("ms"), ms_data(tmp_path), Mapping()).samples, []
    for count in "31":
        monkeypatch.setenv("OMP_NUM_THREADS", count)
        found.append([encoder._features(FeatureEncoder(4), samples), own_model._linear_inputs(study, windows)[0]])
    assert all(map(np.array_equal, *found))


def test_work_that_outlasts_its_process_ends_with_no_error():
    script = """
import itertools, os, threading, time
from fedward.cores import in_parallel

def attend():
    try:
        for _ in in_parallel(time.sleep, itertools.repeat(0.001), most=2):
            begun.set()
    except BaseException as error:
        print(type(error).__name__, flush=True)

begun = threading.Event()
threading.Thread(target=attend).start()
begun.wait()
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60).stdout == b"SystemExit\n"
