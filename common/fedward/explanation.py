"""What drove each risk. The contributions of a risk's rows add up to its logit, at the last horizon.

They describe the model, not the disease: a large contribution is no evidence of a cause.
"""

import itertools
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import torch

from fedward.inputs.joined import Inputs
from fedward.prediction import as_written, offset
from fedward.samples import Samples
from fedward.study.cohort import TIME, Cohort
from fedward.study.schema import VerticalStudy
from fedward.training.block import Block
from fedward.training.trained import Model

BASELINE = "baseline"
REMAINDER = "remainder"
# The points along the line of the integrated gradients.
_STEPS = 8
_BATCH = 512
# With more than five modalities, this many orders are drawn in place of all of them.
_ORDERS = 120


def explain(model: Model, inputs: Inputs, *, prevalence: float | None = None) -> pd.DataFrame:
    """For each risk, a row for each `part`: the baseline, then each visit of its window, modality or feature."""
    study, samples = model.study, inputs.samples
    if isinstance(study, VerticalStudy):
        owner = np.arange(len(study.modalities))[:, None]
        baseline, parts = _by_modality(model.last, list(study.modalities), samples, owner, samples.rows[..., 0])
    elif count := len(study.modalities):
        widths = [span.stop - span.start for span in study.spans().values()]
        owner = np.append(np.repeat(range(count), widths), range(count))
        baseline, parts = _by_modality(model.last, list(study.modalities), samples, owner, samples.rows[:, -count:])
    else:
        baseline, parts = _by_visit(model.last, study, inputs)
    start = pd.DataFrame({"part": BASELINE, "contribution": baseline + offset(model, prevalence)})
    table = pd.concat([start, parts]).sort_index(kind="stable")
    keys = samples.keys.iloc[table.index].reset_index(drop=True)
    return as_written(model, keys.join(table.reset_index(drop=True))).round(6)


def _by_visit(block: Block, study: Cohort, inputs: Inputs) -> tuple[np.ndarray, pd.DataFrame]:
    """Integrated gradients, from as many visits with every feature at the study's centre."""
    samples = inputs.samples
    assert samples.window is not None
    widths = [len(feature.inputs(name)) for name, feature in study.features.items()]

    def of_batch(network: Block, start: int) -> np.ndarray:
        found = _integrate(network, network.tensor(samples.inputs(slice(start, start + _BATCH))))
        return np.add.reduceat(found, np.cumsum(widths) - widths, axis=2)

    nothing = np.zeros((0, samples.window.shape[1], len(widths)), np.float32)
    shares = np.concatenate([nothing, *block.eval().each(of_batch, range(0, len(samples), _BATCH), "Explaining")])
    baseline = block.logits(replace(samples, rows=np.zeros_like(samples.rows)))
    sample, place = np.nonzero(samples.window >= 0)
    missed = block.logits(samples) - baseline - shares.sum(axis=(1, 2), dtype=float)
    remainder = pd.DataFrame({"part": REMAINDER, "contribution": missed})
    if study.time_axis == "none":
        parts = {"part": np.tile(list(study.features), len(samples)), "contribution": shares.ravel().astype(float)}
        return baseline, pd.concat([pd.DataFrame(parts, sample.repeat(len(widths))), remainder])
    visits = pd.DataFrame(shares[sample, place], sample, [f"from_{name}" for name in study.features], float)
    visits.insert(0, "contribution", visits.sum(axis=1))
    visits.insert(0, "part", _dates(inputs)[samples.window[sample, place]])
    return baseline, pd.concat([visits, remainder])


def _integrate(block: Block, x: torch.Tensor) -> np.ndarray:
    """Gauss-Legendre quadrature along the line from the centre. The last column marks real visits, and stays."""
    network, features, total = block.prepared_for(x), x[..., :-1], torch.zeros_like(x[..., :-1])
    for node, weight in zip(*np.polynomial.legendre.leggauss(_STEPS), strict=True):
        point = (features * float(node + 1) / 2).requires_grad_()
        total += float(weight) / 2 * torch.autograd.grad(network(torch.cat([point, x[..., -1:]], 2)).sum(), point)[0]
    return (total * features).cpu().numpy()


def _dates(inputs: Inputs) -> np.ndarray:
    """The date of each row. Every visit is either scored or listed as unscored, and both keep the rows' order."""
    assert inputs.samples.window is not None
    scored = np.isin(np.arange(len(inputs.samples.rows)), inputs.samples.window[:, -1])
    dates = np.empty(len(scored), object)
    dates[scored], dates[~scored] = inputs.samples.keys[TIME], inputs.unscored[TIME]
    return dates


def _by_modality(
    block: Block, names: list[str], samples: Samples, owner: np.ndarray, present: np.ndarray
) -> tuple[np.ndarray, pd.DataFrame]:
    """Shapley values: what a modality adds to the logit, averaged over the orders in which they could arrive.

    `owner` is the modality of each value in a row, and `present` is [samples, modalities].
    """

    @cache
    def logits(kept: frozenset[int]) -> np.ndarray:
        return block.logits(replace(samples, rows=samples.rows * np.isin(owner, list(kept))))

    orders = list(itertools.islice(itertools.permutations(range(len(names))), _ORDERS + 1))
    if len(orders) > _ORDERS:
        orders = np.random.default_rng(0).permuted([range(len(names))] * _ORDERS, axis=1).tolist()
    shares = np.zeros((len(samples), len(names)))
    for order in orders:
        for place, modality in enumerate(order):
            shares[:, modality] += logits(frozenset(order[: place + 1])) - logits(frozenset(order[:place]))
    sample, which = np.nonzero(present > 0)
    parts = {"part": np.array(names)[which], "contribution": shares[sample, which] / len(orders)}
    return logits(frozenset()), pd.DataFrame(parts, sample)
