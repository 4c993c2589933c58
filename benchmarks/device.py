"""The work that a GPU takes over at a site, timed on the CPU and on the first GPU that works, or FEDWARD_DEVICE.

    python benchmarks/device.py

Times are medians of 3 turns after one to warm up, with one CPU thread. The last row is worked out from the two before
it: one site's computing in a whole `ms-paper` run, with no network or encryption.
"""

import os
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

from fedward import diseases
from fedward.inputs.assets import fetch_assets
from fedward.inputs.modalities import read_labels, read_modality
from fedward.inputs.visits.windows import read_windows
from fedward.papers import proxiwganp
from fedward.papers import step as papers_step
from fedward.privacy import step
from fedward.privacy.accounting import EVERYONE, Mechanism
from fedward.progress import clock
from fedward.study.load import load_study
from fedward.study.mapping import Mapping
from fedward.study.modalities import Modalities
from fedward.training.device import backbones_on, choose_device
from fedward.training.objective import Objective
from padded_model import our_model

MECHANISM = Mechanism(name="", patients=EVERYONE, noise=1.0)
IMAGES = Modalities.parse({"modalities": {"images": {"kind": "image"}}}, "device")
GAN_EPOCHS, PHOTOGRAPHS = 5, 64


def seconds(action):
    """Each action ends with its result on the CPU, so the GPU has finished."""
    turns = []
    for _ in range(4):
        start = time.perf_counter()
        action()
        turns.append(time.perf_counter() - start)
    return statistics.median(turns[1:])


def update(local_update, study, samples, device):
    model, objective = our_model(study).to(device), Objective(study.training, 0.0)
    return seconds(partial(local_update, model, samples, objective, MECHANISM, size=len(samples)))


def features(folder, device):
    wanted = read_labels(IMAGES, folder / "eyes", Mapping(), labelled=False).frame
    data = read_modality(IMAGES, "images", folder / "eyes", Mapping())
    with backbones_on(device):
        return seconds(partial(data.samples, wanted, folder / "assets", None))


def rows(folder, device):
    ms, paper = load_study("ms", ["training.pgd.steps=8"]), load_study("ms-paper", ["training.local_epochs=1"])
    windows = read_windows(ms, folder / "visits.csv", Mapping()).samples
    for patients in (16, 64):
        some = windows.take(windows.patients() < patients)
        yield f"A private step with PGD, {patients} patients", update(step.local_update, ms, some, device)
    yield f"Photographs of {PHOTOGRAPHS} patients, with loading the backbone", features(folder, device)

    own = read_windows(paper, folder / "visits.csv", Mapping()).samples.take(np.arange(paper.privacy.site_samples))
    short = paper.augmentation.model_copy(update={"epochs": GAN_EPOCHS})
    augment = partial(proxiwganp.augmented, own, short, paper.model, device)
    yield f"ms-paper: {GAN_EPOCHS} epochs of the GAN, {len(own)} windows", (gan := seconds(augment))
    yield "ms-paper: one local epoch", (epoch := update(papers_step.local_update, paper, augment(), device))
    whole = load_study("ms-paper").training
    a_round = gan * paper.augmentation.epochs / GAN_EPOCHS + epoch * whole.local_epochs
    yield f"ms-paper: {whole.rounds} rounds at one site, extrapolated", a_round * whole.rounds


def main():
    torch.set_num_threads(1)
    device = choose_device(os.environ.get("FEDWARD_DEVICE") or "auto")
    devices = list(dict.fromkeys(["cpu", device]))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        diseases.synthesise("ms", folder / "visits.csv", patients=100, seed=7)
        diseases.synthesise("glaucoma", folder / "eyes", patients=PHOTOGRAPHS, seed=7)
        fetch_assets(IMAGES, folder / "assets")
        print(f"{'':<56}" + "".join(f"{name:>12}" for name in devices))
        for row in zip(*(rows(folder, name) for name in devices), strict=True):
            times = (clock(taken) if taken > 100 else f"{taken:.3f} s" for _, taken in row)
            print(f"{row[0][0]:<56}" + "".join(f"{each:>12}" for each in times), flush=True)
    if device == "cpu":
        print("NO GPU WAS USED: all of this ran on the CPU, and shows nothing about a GPU.")
    else:
        print(f"{device} is {torch.cuda.get_device_name(device)}, with torch {torch.__version__}.")


if __name__ == "__main__":
    main()
