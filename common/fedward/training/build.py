"""The network of each block of a study."""

import torch

from fedward.plugins import found_in, papers
from fedward.study.modalities import KINDS, Modality
from fedward.study.schema import FUSION, HorizontalStudy, Study
from fedward.training.block import Block
from fedward.training.dual_stream import DualStream
from fedward.training.encoders import FeatureEncoder
from fedward.training.fusion import FusionAttention
from fedward.training.joined import Joined


def build(study: Study, block: str) -> Block:
    """A block at its starting weights, which follow from the study's public seed."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(study.seed)
        return _network(study, block).requires_grad_(False)


def _network(study: Study, block: str) -> Block:
    if isinstance(study, HorizontalStudy):
        if study.modalities:
            return Joined(study, [_encoder(modality) for modality in study.modalities.values()])
        return DualStream(study.inputs(), study.window, study.model)
    if study.joint:
        return papers("joint").network(study, block)
    if block == FUSION:
        return FusionAttention(len(study.modalities), study.fusion).sharpened()
    return _encoder(study.modalities[block])


def _encoder(modality: Modality) -> Block:
    network = found_in(KINDS, "network").get(modality.kind)
    return network(modality) if network else FeatureEncoder(modality.shape()[-1])
