"""A linear model as an equation in the units of a site's table: the logit is the sum of coefficient times term."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from fedward.study.cohort import CLAMP, Feature
from fedward.study.schema import HorizontalStudy, Study
from fedward.training.block import Block
from fedward.training.dual_stream import DualStream
from fedward.training.encoders import FeatureEncoder
from fedward.training.joined import Joined

FILE = "coefficients.csv"
INTERCEPT = "intercept"
_COLUMNS = ["term", "coefficient", "if_missing", "lowest", "highest"]


class Term(NamedTuple):
    """One input of a model. It is (value - centre) / scale, with the value at most `reach` from the centre.

    An unknown value is at the centre. The value comes from the feature in `column`: as it is, the logarithm of it plus
    `offset`, 1 if it is at this `level` and otherwise 0, or 1 if it is `missing`.
    """

    name: str
    column: int = 0
    centre: float = 0.0
    scale: float = 1.0
    reach: float = math.inf
    offset: float | None = None
    level: int | None = None
    missing: bool = False


def terms(features: Mapping[str, Feature], clamp: float = CLAMP) -> Iterator[Term]:
    """In the order of `Feature.inputs`."""
    for column, (name, feature) in enumerate(features.items()):
        term = Term(name, column, feature.centre, feature.scale, clamp * feature.scale)
        if feature.kind == "category":
            shares = feature.shares or dict.fromkeys(feature.levels, 1 / len(feature.levels))
            for place, level in enumerate(feature.levels):
                yield term._replace(name=f"{name}={level}", centre=shares.get(level, 0.0), level=place)
        elif feature.kind == "binary":
            yield term._replace(name=f"{name}={list(feature.levels)[1]}" if feature.levels else name, level=1)
        elif feature.log:
            inner = f"{name} + {feature.offset:.15g}" if feature.offset else name
            yield term._replace(
                name=f"log({inner})", centre=math.log(feature.centre + feature.offset), offset=feature.offset
            )
        else:
            yield term
        if feature.indicate_missing:
            yield Term(f"{name} missing", column, missing=True)


def coefficients(study: Study, block: Block, intercepts: np.ndarray) -> pd.DataFrame | None:
    """From the last block, and the intercept at each horizon. None if the model is not linear in public terms."""
    if not isinstance(study, HorizontalStudy) or study.standardise != "study":
        return None
    if isinstance(block, DualStream) and not block.streams:
        constant, weighted = _of_visits(study, block.eval())
    elif isinstance(block, Joined) and all(type(encoder) is FeatureEncoder for encoder in block.encoders):
        constant, weighted = _of_modalities(study, block.eval())
    else:
        return None
    constant -= sum(weight * term.centre / term.scale for term, weight in weighted)
    names = [f"{INTERCEPT}_{days}" for days in study.endpoint.horizons]
    starts = [(INTERCEPT, intercepts[-1]), *zip(names, intercepts, strict=False)]
    rows = [(name, constant + value, math.nan, math.nan, math.nan) for name, value in starts]
    rows += [(term.name, weight / term.scale, term.centre, *_limits(term)) for term, weight in weighted]
    return pd.DataFrame(rows, columns=_COLUMNS)


def _limits(term: Term) -> tuple[float, float]:
    low, high = term.centre - term.reach, term.centre + term.reach
    if term.level is not None or term.missing:
        return max(low, 0), min(high, 1)
    return (low, high) if math.isfinite(term.reach) else (math.nan, math.nan)


def _of_visits(study: HorizontalStudy, block: Block) -> tuple[float, list[tuple[Term, float]]]:
    """In a window of two visits, the earlier one has half of the mean's weight."""
    own = list(terms(study.features))
    x = np.zeros((min(study.window, 2), len(own) + 1), np.float32)
    x[:, -1] = 1
    constant, slopes = _at(block, x)
    earlier = slopes[:-1, :-1].sum(axis=0)
    weighted = list(zip(own, slopes[-1, :-1] - earlier, strict=True))
    for term, column, weight in zip(own, study.inputs(), 2 * earlier, strict=True):
        if column.averaged and study.window > 1:
            weighted.append((term._replace(name=f"mean({term.name})"), weight))
    return constant, weighted


def _of_modalities(study: HorizontalStudy, block: Block) -> tuple[float, list[tuple[Term, float]]]:
    x, weighted = np.zeros(study.row_width(), np.float32), []
    constant = _at(block, x)[0]
    for flag, (name, span) in enumerate(study.spans().items(), len(x) - len(study.modalities)):
        alone, slopes = _at(block, (np.arange(len(x)) == flag).astype(np.float32))
        weighted.append((Term(f"{name} present", missing=True), alone - constant))
        own = modality_terms(study, name) or [Term(f"[{place}]") for place in range(span.stop - span.start)]
        for term, weight in zip(own, slopes[span], strict=True):
            weighted.append((term._replace(name=f"{name}: {term.name}"), weight))
    return constant, weighted


def modality_terms(study: Study, name: str) -> list[Term]:
    """Of a table, whose features are divided by the root of their number. Other kinds have none."""
    modality = study.modalities[name]
    if modality.kind != "table":
        return []
    features = modality.features()
    own = terms(features, vars(modality)["clamp"])
    return [term._replace(scale=term.scale * math.sqrt(len(features))) for term in own]


def _at(block: Block, x: np.ndarray) -> tuple[float, np.ndarray]:
    """The logit of one sample, and its gradient."""
    with torch.enable_grad():
        logit = block((given := block.tensor(x).requires_grad_())[None])[0]
        return logit.item(), torch.autograd.grad(logit, given)[0].cpu().numpy().astype(float)
