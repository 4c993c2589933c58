"""Drawn photographs of the optic disc. Cup sizes overlap between classes, and cameras and eyes vary."""

import cv2
import numpy as np

_SIZE = 224
_Y, _X = np.mgrid[-1 : 1 : _SIZE * 1j, -1 : 1 : _SIZE * 1j].astype(np.float32)


def draw_disc(rng: np.random.Generator, severity: float, *, poor: bool) -> np.ndarray:
    """An RGB picture. A poor one is out of focus or badly exposed."""
    centre = rng.normal(0, 0.05, 2)
    radius = float(np.clip(rng.normal(0.5, 0.04), 0.35, 0.65))
    # Large healthy discs have large cups. Glaucoma widens the cup, mostly upwards and downwards, and pales the rim.
    cupping = rng.normal(0.58 + 0.25 * severity, 0.1) if severity else rng.normal(0.42, 0.12)
    cupping = float(np.clip(cupping + 0.6 * (radius - 0.5), 0.1, 0.95))
    upright = rng.normal(1.08 if severity else 0.98, 0.06)
    pallor = float(np.clip(rng.normal(0.15 + 0.3 * severity, 0.12), 0, 1))

    picture = np.empty((_SIZE, _SIZE, 3), np.float32)
    picture[:] = np.array([175, 78, 42]) * rng.normal(1, 0.07) * rng.normal(1, 0.04, 3)
    picture *= 1 + 0.04 * _mottle(rng, 10) + 0.02 * _mottle(rng, 40)
    if rng.random() < (0.5 if severity else 0.2):  # atrophy beside the disc
        beside = centre + np.array([rng.choice([-0.09, 0.09]), 0])
        _paint(picture, 0.5 * _oval(beside, radius * 1.08, radius * 1.1, 0.05), np.array([200, 140, 90]))
    _paint(picture, _oval(centre, radius * 0.94, radius, 0.05), np.array([232, 135 + 50 * pallor, 75 + 55 * pallor]))
    cup = _oval(centre + rng.normal(0, 0.015, 2), radius * cupping * 0.94 / upright, radius * cupping, 0.12)
    _paint(picture, rng.uniform(0.7, 1) * cup, np.array([252, 222, 165]))
    _paint(picture, 0.75 * _vessels(rng, centre), np.array([135, 32, 26]))

    picture *= ((1 - rng.uniform(0.05, 0.2) * (_X**2 + _Y**2)) * rng.normal(0.95, 0.05))[..., None]
    blur = rng.uniform(0.5, 1)
    if poor:
        blur, exposure = [(rng.uniform(4, 8), 1.0), (blur, 0.18), (blur, 3.0)][rng.integers(3)]
        picture *= exposure
    grain = 1.5 * rng.standard_normal((_SIZE, _SIZE, 1), np.float32)
    return np.clip(cv2.GaussianBlur(picture, (0, 0), blur) + grain, 0, 255).astype(np.uint8)


def _paint(picture: np.ndarray, cover: np.ndarray, colour: np.ndarray) -> None:
    picture += cover[..., None] * (colour.astype(np.float32) - picture)


def _oval(centre: np.ndarray, width: float, height: float, softness: float) -> np.ndarray:
    distance = np.hypot((_X - float(centre[0])) / width, (_Y - float(centre[1])) / height)
    return 0.5 + 0.5 * np.tanh((1 - distance) / softness)


def _mottle(rng: np.random.Generator, cells: int) -> np.ndarray:
    coarse = rng.standard_normal((cells, cells), np.float32)
    return cv2.resize(coarse, (_SIZE, _SIZE), interpolation=cv2.INTER_CUBIC)[..., None]


def _vessels(rng: np.random.Generator, centre: np.ndarray) -> np.ndarray:
    """Four arcades, each a vein and an artery, and a few fine branches."""
    cover = np.zeros((_SIZE, _SIZE), np.uint8)
    arcades = np.pi * np.array([0.35, 0.65, 1.35, 1.65])
    for angles, width in [(arcades, 3), (arcades, 2), (rng.uniform(0, 2 * np.pi, 4), 1)]:
        for angle in angles:
            heading = rng.normal(angle, 0.2) + np.cumsum(rng.normal(rng.normal(0, 0.02), 0.1, 28))
            path = centre + np.cumsum(0.05 * np.column_stack([np.cos(heading), np.sin(heading)]), axis=0)
            cv2.polylines(cover, [((path + 1) * _SIZE / 2).astype(np.int32)], False, (255,), width, cv2.LINE_AA)
    return cover.astype(np.float32) / 255
