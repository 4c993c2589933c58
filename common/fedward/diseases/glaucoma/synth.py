"""A synthetic referral clinic: labels, notes, optic disc photographs and day-long pressure curves.

Glaucoma shows in three ways that agree only in part: symptoms and field loss, cupping, and pressure. Each modality
sees one of them, and each overlaps with health. No real patient is behind any value.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from fedward.diseases.glaucoma.discs import draw_disc
from fedward.diseases.glaucoma.notes import write_note
from fedward.progress import track

DEFAULT_PATIENTS = 3000
DEMO_PATIENTS = 2000
DATA_NAME = "data"

_PREVALENCE = 0.35
_ABSENT = 0.04  # of patients, from each modality
_UNLABELLED = 0.03
_POOR = 0.04  # of each modality's inputs
_REFERENCE_PATIENTS = 400


def write(out: Path, *, patients: int, seed: int) -> None:
    """Write a vertical data folder."""
    (out / "images").mkdir(parents=True, exist_ok=True)
    labels, notes, images, curves = [], [], [], []
    for number in track(range(patients), "Drawing the cohort"):
        rng = np.random.default_rng([seed, number, 1])
        patient = f"P{number + 1:06d}"
        severity = _severity(rng)
        has_note, has_image, has_curve = rng.random(3) >= _ABSENT
        poor_note, poor_image, poor_curve = rng.random(3) < _POOR
        if rng.random() >= _UNLABELLED:
            labels.append((patient, int(severity > 0)))
        if has_note:
            notes.append((patient, write_note(rng, severity, poor=poor_note)))
        if has_image:
            images.append((patient, f"images/{patient}.jpg"))
            Image.fromarray(draw_disc(rng, severity, poor=poor_image)).save(out / images[-1][1], quality=88)
        if has_curve:
            curves += [(patient, *reading) for reading in _pressure_curve(rng, severity, poor=poor_curve).round(2)]
    for name, rows, columns in [
        ("labels", labels, ["label"]),
        ("notes", notes, ["text"]),
        ("images", images, ["path"]),
        ("signals", curves, ["time", "iop", "pulse_amplitude"]),
    ]:
        pd.DataFrame(rows, columns=["patient_id", *columns]).to_csv(out / f"{name}.csv", index=False)


def write_reference(out: Path) -> None:
    """Write unlabelled notes and photographs, from random streams that no cohort uses."""
    for number in range(_REFERENCE_PATIENTS):
        rng = np.random.default_rng([0, number, 2])
        severity = _severity(rng)
        (out / f"{number}.txt").write_text(write_note(rng, severity, poor=False), encoding="utf-8")
        Image.fromarray(draw_disc(rng, severity, poor=False)).save(out / f"{number}.jpg", quality=88)


def _severity(rng: np.random.Generator) -> float:
    """0 without glaucoma; otherwise up to 1, and more often early than advanced."""
    return 0.05 + 0.95 * rng.beta(1.6, 2.4) if rng.random() < _PREVALENCE else 0.0


def _pressure_curve(rng: np.random.Generator, severity: float, *, poor: bool) -> np.ndarray:
    """Rows of hour, pressure and pulse amplitude: unevenly timed, often cut short, and with a gap."""
    # A third of glaucoma is at normal pressure, and some healthy eyes are hypertensive.
    raised = rng.random() < (0.67 if severity else 0.1)
    level = rng.normal(22 + 4 * severity, 3) if raised else rng.normal(16.5 if severity else 15.5, 2.5)
    swing = rng.gamma(6, (2.8 if severity else 1.9) / 6)
    hours = np.arange(0.2, 24, 0.75) + rng.uniform(-0.2, 0.2, 32)
    gap = rng.uniform(0, 24)
    hours = hours[(hours < rng.uniform(17, 32)) & (np.abs(hours - gap) > rng.uniform(0, 2))]
    pressure = level + swing * np.cos((hours - rng.normal(6, 2.5)) * np.pi / 12)
    pulse = rng.normal(2.7 if severity else 3.0, 0.8) + 0.08 * (pressure - 16)
    noise = rng.normal(0, [[1.3], [0.35]], (2, len(hours))) * (5 if poor else 1)
    return np.column_stack([hours, np.maximum(pressure + noise[0], 3), np.maximum(pulse + noise[1], 0.2)])
