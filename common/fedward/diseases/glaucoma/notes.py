"""Synthetic referral notes. Any finding can appear in either class, and no note names a diagnosis."""

from typing import NamedTuple

import numpy as np


class _Finding(NamedTuple):
    healthy: float  # how often it is present without glaucoma,
    early: float  # in the earliest glaucoma,
    advanced: float  # and in the most advanced
    recorded: float  # how often a note mentions it, present or not
    present: tuple[str, ...]
    absent: tuple[str, ...]


_FINDINGS = (
    _Finding(
        *(0.14, 0.45, 0.95, 0.85),
        ("Arcuate defect on field testing", "Perimetry shows a nasal step", "Repeatable scotoma in the upper field"),
        ("Fields full", "No defect on field testing", "Perimetry within normal limits"),
    ),
    _Finding(
        *(0.08, 0.15, 0.75, 0.6),
        ("Bumps into door frames", "Reports loss of side vision", "Misses steps and kerbs"),
        ("Denies loss of side vision", "Gets about without difficulty", "No trips or falls"),
    ),
    _Finding(
        *(0.15, 0.4, 0.4, 0.65),
        ("Mother used pressure-lowering drops", "A brother had drainage surgery", "Father lost his sight in old age"),
        ("No family history of eye disease", "Family history unremarkable"),
    ),
    _Finding(
        *(0.03, 0.12, 0.55, 0.55),
        ("Relative afferent pupillary defect", "One pupil reacts sluggishly"),
        ("Pupils equal and reactive", "No afferent pupillary defect"),
    ),
    _Finding(
        *(0.2, 0.3, 0.6, 0.45),
        ("Slow to adapt in dim light", "Has given up driving at night", "Troubled by glare and haloes"),
        ("Drives at night without trouble", "No glare or haloes"),
    ),
    _Finding(
        *(0.06, 0.22, 0.28, 0.45),
        ("Flaky deposits on the lens capsule", "Heavy pigment in the angle", "Narrow angles on gonioscopy"),
        ("Anterior chamber deep and quiet", "Angles wide open"),
    ),
)
_OPENINGS = ("{}-year-old {} referred by the optician", "Aged {}, {}, seen in clinic today", "New patient, {}, {}")
_ASIDES = (
    "Type 2 diabetes on metformin",
    "Takes amlodipine for blood pressure",
    "Gritty eyes, uses lubricants",
    "Early lens opacities",
    "Wears reading glasses",
    "Occasional floaters",
    "Former smoker",
    "Allergic to penicillin",
    "Attended with a relative",
    "Mild blepharitis",
    "Asthma, uses an inhaler",
    "Headaches after screen work",
)


def write_note(rng: np.random.Generator, severity: float, *, poor: bool) -> str:
    """A note with slips of the keyboard. A poor one breaks off after a few words."""
    age = int(np.clip(rng.normal(67 if severity else 61, 11), 30, 95))
    sentences = [str(aside) for aside in rng.choice(_ASIDES, rng.integers(1, 4), replace=False)]
    for finding in _FINDINGS:
        chance = finding.early + severity * (finding.advanced - finding.early) if severity else finding.healthy
        if rng.random() < finding.recorded:
            sentences.append(str(rng.choice(finding.present if rng.random() < chance else finding.absent)))
    rng.shuffle(sentences)
    opening = rng.choice(_OPENINGS).format(age, rng.choice(["woman", "man"]))
    words = [_mistype(rng, word) for word in (". ".join([opening, *sentences]) + ".").split()]
    return " ".join(words[: rng.integers(3, 9)] if poor else words)


def _mistype(rng: np.random.Generator, word: str) -> str:
    if len(word) < 5 or rng.random() > 0.03:
        return word
    lost = rng.integers(1, len(word) - 1)
    return word[:lost] + word[lost + 1 :]
