"""How the model settled, from each round's weights alone. They are public, so this costs no budget.

The size of an update says little, since most of it is noise. So each round's model scores the same made-up inputs.
"""

import numpy as np
import torch

from fedward.study.schema import FUSION, HorizontalStudy, Study
from fedward.training.block import Block
from fedward.training.fusion import evidence_width

_PROBES = 32


@torch.no_grad()
def record(arrays: dict[str, np.ndarray], study: Study, block: str, network: Block) -> None:
    """Add the block's present logits to a checkpoint's arrays. `network` is loaded with its weights."""
    model = network.load(arrays[block]).eval()
    logits = model(torch.tensor(probes(study, block, _PROBES), dtype=torch.float32)).numpy()
    arrays[f"{block}/probes"] = np.vstack([*arrays.get(f"{block}/probes", ()), logits])


def distances(arrays: dict[str, np.ndarray], study: Study) -> dict[str, list[float]]:
    """For each block and round: how far its logits are from the final ones, as a share of the size of those."""
    found = {}
    for block in study.blocks():
        logits = np.nan_to_num(arrays.get(f"{block}/probes", np.zeros((1, 1))).astype(float))
        if size := np.linalg.norm(logits[-1]):
            found[block] = (np.linalg.norm(logits - logits[-1], axis=1) / size).round(4).tolist()
    return found


def probes(study: Study, block: str, count: int) -> np.ndarray:
    """Made-up inputs, the same on every call."""
    random = np.random.default_rng(0)
    if isinstance(study, HorizontalStudy) and study.modalities:
        parts = [_features(random, own.shape(), count).reshape(count, -1) for own in study.modalities.values()]
        return np.hstack([*parts, np.ones((count, len(parts)))])
    if isinstance(study, HorizontalStudy):
        windows = random.normal(size=(count, study.window, len(study.inputs()) + 1))
        windows[..., -1] = 1
        return windows
    if block == FUSION:
        evidence = random.random((count, len(study.modalities), evidence_width(study)))
        evidence[..., 0], evidence[..., 1] = 1, random.normal(size=evidence.shape[:2])
        return evidence
    return _features(random, study.modalities[block].shape(), count)


def _features(random: np.random.Generator, shape: tuple[int, ...], count: int) -> np.ndarray:
    return random.normal(size=(count, *shape)) / np.sqrt(shape[-1])
