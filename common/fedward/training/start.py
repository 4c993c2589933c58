"""A linear model's weights under another study's scales and inputs, for training to start from."""

import numpy as np

from fedward.study.schema import PREDICTOR, HorizontalStudy
from fedward.training.block import Block
from fedward.training.build import build


def linear_start(study: HorizontalStudy, trained: HorizontalStudy, model: Block) -> np.ndarray:
    """Each input keeps its effect for one unit. Both studies have the same features, and no deep path.

    Where `study` reads no window mean, the mean's weight goes to the index visit. An input that `trained` lacks,
    such as a missing-value indicator, starts at 0.
    """
    start = build(study, PREDICTOR)
    effects = {
        term: weight / scale for (term, scale), weight in zip(_terms(trained), model.head.weight[0], strict=True)
    }
    terms = _terms(study)
    for name, averaged in effects.keys() - {term for term, _ in terms}:
        if averaged:
            effects[name, False] = effects[name, False] + effects[name, True]
    for place, (term, scale) in enumerate(terms):
        start.head.weight[0, place] = effects.get(term, 0.0) * scale
    start.head.bias.copy_(model.head.bias)
    return start.weights()


def _terms(study: HorizontalStudy) -> list[tuple[tuple[str, bool], float]]:
    """For each weight: its input and whether it is the window mean, and the input's scale."""
    scales = {
        column.name: 1.0 if column.name == f"{name} missing" else feature.scale
        for name, feature in study.features.items()
        for column in feature.inputs(name)
    }
    terms = [(c.name, False) for c in study.inputs()] + [(c.name, True) for c in study.inputs() if c.averaged]
    return [(term, scales[term[0]]) for term in terms]
