"""A whole model as one network, from the inputs that the ONNX file takes to risks. Each has made-up inputs to trace."""

import copy
import math

import numpy as np
import torch
from torch import Tensor, nn

from fedward.errors import FedwardError
from fedward.export.streams import PaddedStreams
from fedward.study.modalities import QUALITY_INDICATORS
from fedward.study.schema import HorizontalStudy, VerticalStudy
from fedward.training.dual_stream import DualStream
from fedward.training.equation import terms
from fedward.training.evidence import LOGITS, QUALITIES
from fedward.training.fusion import LARGEST_LOGIT
from fedward.training.trained import Model

FEATURES, VISITS = "features", "visits"


def quality_of(modality: str) -> str:
    return f"{modality}.quality"


class Whole(nn.Module):
    """It takes the inputs in the order of `made_up`, and gives a risk for each of `outputs`."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.study, self.blocks = model.study, nn.ModuleList(copy.deepcopy(list(model.blocks.values()))).cpu()
        offsets = (model.intercept + model.hazard.offsets()).tolist()
        named = zip(model.study.endpoint.horizons, offsets, strict=False)
        self.outputs = {"risk": offsets[-1]} | {f"risk_{days}": offset for days, offset in named}

    def forward(self, *given: Tensor) -> tuple[Tensor, ...]:
        logit = self.logit(*given)
        return tuple((logit + offset).sigmoid() for offset in self.outputs.values())

    def logit(self, *given: Tensor) -> Tensor:
        raise NotImplementedError

    def made_up(self, count: int, random: np.random.Generator) -> dict[str, np.ndarray]:
        raise NotImplementedError


class OfTable(Whole):
    """It scales the features itself, so they come in the units of the table."""

    study: HorizontalStudy

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        if isinstance(block := self.blocks[0], DualStream) and block.streams:
            block.add_module("streams", PaddedStreams(block.streams))
        own = list(terms(self.study.features))
        self.column, self.missing = torch.tensor([t.column for t in own]), torch.tensor([t.missing for t in own])
        self.centre, self.scale, self.reach, self.offset, self.level = (
            torch.tensor(np.array([getattr(term, key) for term in own], np.float32))
            for key in ("centre", "scale", "reach", "offset", "level")
        )

    def logit(self, *given: Tensor) -> Tensor:
        raw = given[0].index_select(-1, self.column)
        value = torch.where(self.offset.isnan(), raw, (raw + self.offset).clamp(min=1e-30).log())
        value = torch.where(self.level.isnan(), value, (raw == self.level).float())
        x = torch.minimum(torch.maximum(value - self.centre, -self.reach), self.reach) / self.scale
        x = torch.where(self.missing, raw.isnan().float(), torch.where(raw.isnan(), 0, x))
        if self.study.time_axis == "none":
            x, real = x[:, None], torch.ones_like(x[:, :1])
        else:
            real = (torch.arange(self.study.window, 0, -1) <= given[1][:, None]).float()
        return self.blocks[0](torch.cat([x, real[..., None]], dim=2))

    def made_up(self, count: int, random: np.random.Generator) -> dict[str, np.ndarray]:
        shape = (count,) if self.study.time_axis == "none" else (count, self.study.window)
        columns: list[np.ndarray] = []
        for feature in self.study.features.values():
            spread = feature.scale * random.normal(size=shape)
            if feature.kind != "number":
                columns.append(random.integers(len(feature.levels) or 2, size=shape))
            else:
                columns.append(feature.centre * np.exp(spread) if feature.log else feature.centre + spread)
        values = np.stack(columns, axis=-1)
        found = {FEATURES: np.where(random.random(values.shape) < 0.1, np.nan, values).astype(np.float32)}
        return found if len(shape) == 1 else found | {VISITS: random.integers(self.study.window, size=count) + 1}


class SideBySide(Whole):
    """A horizontal study's modalities."""

    def logit(self, *given: Tensor) -> Tensor:
        features, present = zip(*map(_known, given), strict=True)
        return self.blocks[0](torch.cat([*(own.flatten(1) for own in features), *present], dim=1))

    def made_up(self, count: int, random: np.random.Generator) -> dict[str, np.ndarray]:
        found = {}
        for place, (name, modality) in enumerate(self.study.modalities.items()):
            shape = modality.shape()
            found[name] = (random.normal(size=(count, *shape)) / math.sqrt(shape[-1])).astype(np.float32)
            if len(shape) > 1:
                found[name][..., -1] = 1
            found[name][place + 1 :: len(self.study.modalities) + 1] = np.nan
        return found


class Fused(SideBySide):
    """A vertical study's encoders, the public scale of their evidence, and the fusion."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.coarse = model.coarse_evidence

    def logit(self, *given: Tensor) -> Tensor:
        evidence, count = [], len(self.study.modalities)
        for encoder, own, quality in zip(list(self.blocks)[:-1], given[:count], given[count:], strict=True):
            features, present = _known(own)
            logit = encoder(features)[:, None].clamp(-LARGEST_LOGIT, LARGEST_LOGIT)
            if self.coarse:
                logit, quality = _nearest(LOGITS, logit), _nearest(QUALITIES, quality)
            evidence.append(torch.where(present > 0, torch.cat([present, logit, quality], dim=1), 0))
        return self.blocks[-1](torch.stack(evidence, dim=1))

    def made_up(self, count: int, random: np.random.Generator) -> dict[str, np.ndarray]:
        shape = count, QUALITY_INDICATORS
        quality = {quality_of(name): random.random(shape, np.float32) for name in self.study.modalities}
        return super().made_up(count, random) | quality


def whole(model: Model) -> Whole:
    study = model.study
    if study.joint:
        raise FedwardError("A model with fusion.mode: joint cannot be exported.")
    if isinstance(study, VerticalStudy):
        kind: type[Whole] = Fused
    elif study.standardise == "site":
        raise FedwardError("A model with standardise: site cannot be exported: its risks depend on the other rows.")
    else:
        kind = SideBySide if study.modalities else OfTable
    return kind(model).eval().requires_grad_(False)


def _known(features: Tensor) -> tuple[Tensor, Tensor]:
    """With zeros for NaN, and [samples, 1]: 1 for a sample that has no NaN."""
    unknown = features.isnan()
    return torch.where(unknown, 0, features), 1 - unknown.flatten(1).float().amax(1, keepdim=True)


def _nearest(levels: np.ndarray, values: Tensor) -> Tensor:
    edges = torch.tensor(((levels[1:] + levels[:-1]) / 2).tolist())
    return torch.tensor(levels.tolist())[(values[..., None] > edges).sum(-1)]
