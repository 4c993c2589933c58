"""What the server does with the sites' mean update. It reads only noised values, so it costs no budget."""

import math
import random
from collections.abc import Callable, Sequence

import numpy as np

from fedward.study.training import Training

Arrays = dict[str, np.ndarray]


def start(arrays: Arrays, block: str, weights: np.ndarray) -> None:
    arrays |= {block: weights, f"{block}/velocity": np.zeros_like(weights), f"{block}/mean": weights.copy()}
    arrays[f"{block}/start"] = weights.copy()


def draw(sites: Sequence[str], participation: float, seed: str, lost: Callable[[str], bool]) -> list[str]:
    """The sites of one round, lost ones last. No privacy is claimed from the draw, so it may be repeatable."""
    drawn = sorted(random.Random(seed).sample(sites, len(sites)), key=lost)[: max(1, round(participation * len(sites)))]
    return [site for site in sites if site in drawn]


def apply(arrays: Arrays, block: str, update: np.ndarray, training: Training, *, round_: int, rounds: int) -> None:
    """FedAvg with momentum. After the last round the weights are the mean of the last rounds', which has less noise."""
    velocity = (training.momentum * arrays[f"{block}/velocity"] + update).astype(np.float32)
    weights, mean = arrays[block] + velocity, arrays[f"{block}/mean"]
    averaged = round_ - rounds + max(1, math.ceil(training.averaging * rounds))
    if averaged > 0:
        mean = mean + (weights - mean) / np.float32(averaged)
    arrays |= {block: mean if round_ == rounds else weights, f"{block}/velocity": velocity, f"{block}/mean": mean}


def pull(arrays: Arrays, block: str, precision: np.ndarray | float, step: float) -> np.ndarray | float:
    """A gradient step on a normal prior about the starting weights."""
    return np.minimum(step * precision, 1) * (arrays[f"{block}/start"] - arrays[block])


def damping(noise: float | np.ndarray, training: Training, rounds: int) -> float | np.ndarray:
    """The factor on every update, given the noise in the whole run's mean gradient, in clip bounds.

    Noise makes the weights a random walk. Steps are shortened so that it ends within `tolerated_noise` of where it
    would have, so one learning rate serves a study of any size, epsilon and round budget.
    """
    if training.tolerated_noise is None:
        return 1.0
    travel = training.learning_rate * (training.clip or 1) * training.local_steps * rounds / (1 - training.momentum)
    return 1 / np.hypot(1, travel * noise / training.tolerated_noise)
