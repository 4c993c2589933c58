"""Fusion attention: how much to believe each modality, patient by patient.

The input is evidence, [samples, modalities, EVIDENCE]: 1 if the modality is present, its logit, and its quality.
In joint training, its embedding follows.
"""

from typing import Self

import numpy as np
import torch
from torch import Tensor

from fedward.samples import Samples
from fedward.study.modalities import QUALITY_INDICATORS
from fedward.study.schema import VerticalStudy
from fedward.study.vertical import Fusion
from fedward.training.block import Block, divergence, zero_linear

EVIDENCE = 2 + QUALITY_INDICATORS
LARGEST_LOGIT = 16.0
# Noise moves every weight alike, so an input's gain sets how far its effect can move. Quality and the overall scale
# must move far from the plain average; the gates' standing preference among modalities rarely needs to.
_QUALITY_GAIN = 5.0
_SCALE_GAIN = 4.0
_CONTEXT_GAIN = 0.4
# About three times as far from zero as noise can move a weight under the default `tolerated_noise`.
_QUALITY_START = -0.4


def evidence_width(study: VerticalStudy) -> int:
    return EVIDENCE + study.fusion.feature_width if study.joint else EVIDENCE


def sent_width(study: VerticalStudy) -> int:
    """The numbers in a sample's slot: one byte (see evidence.py) or, in joint training, the exact evidence."""
    return evidence_width(study) if study.joint else 1


def evidence(encoder: Block, samples: Samples) -> np.ndarray:
    """What an encoder makes of each sample: [samples, evidence_width]."""
    assert samples.quality is not None
    rows = np.column_stack(
        [np.ones(len(samples)), encoder.logits(samples), samples.quality, encoder.embeddings(samples)]
    )
    return np.where(np.isfinite(rows).all(axis=1, keepdims=True), rows.clip(-LARGEST_LOGIT, LARGEST_LOGIT), 0)


class Attention(Block):
    """A fusion that can say how much it rests on each modality."""

    def weights_by_modality(self, rows: np.ndarray) -> np.ndarray:
        """[samples, modalities]. A missing modality gets 0, and the rest sum to 1."""
        raise NotImplementedError


class FusionAttention(Attention):
    """Each head weighs the modalities that are present. Untrained, it is the plain average of their logits."""

    def __init__(self, modalities: int, settings: Fusion) -> None:
        super().__init__()
        self.settings = settings
        self.gate = zero_linear(modalities + QUALITY_INDICATORS + 1, settings.heads, bias=False)
        self.head = zero_linear(1 + modalities)

    def sharpened(self) -> Self:
        """Where training starts: the average, times the root of the number of modalities.

        Logits of independent modalities should be added, and those of identical ones averaged. This lies between,
        and a small study's noise leaves it little chance to find its own scale. Nor could it learn what poor quality
        means: from zero, noise turns its gates toward poor input as often as away. So they start against it.
        """
        self.gate.weight.data[:, :QUALITY_INDICATORS] = _QUALITY_START
        return self.scaled((self.head.in_features - 1) ** 0.5)

    def scaled(self, factor: float) -> Self:
        super().scaled(factor).head.weight.data[0, 0] += (factor - 1) / _SCALE_GAIN  # the average bypasses the head
        return self

    def attention(self, x: Tensor) -> Tensor:
        """[samples, modalities, heads]. A missing modality gets 0, and the rest sum to 1."""
        present, scores = x[..., :1] > 0, self.scores(x) / self.settings.temperature
        return scores.masked_fill(~present, torch.finfo(x.dtype).min).softmax(1) * present

    def scores(self, x: Tensor) -> Tensor:
        """The gates before they are normalised."""
        present = x[..., :1] > 0
        x = torch.where(present, x[..., :EVIDENCE], 0)
        logit = x[..., 1:2]
        consensus = logit.sum(1, keepdim=True) / present.sum(1, keepdim=True).clamp(min=1)
        which = torch.eye(x.shape[1], device=x.device).expand(x.shape[0], -1, -1)
        context = torch.cat([which, (logit - consensus).abs().tanh()], dim=2)
        tokens = torch.cat([_QUALITY_GAIN * (1 - x[..., 2:]) ** 2, _CONTEXT_GAIN * context], dim=2)
        return self.gate(tokens)

    def forward(self, x: Tensor) -> Tensor:
        weighted = self.attention(x) @ self._shares() * torch.where(x[..., 0] > 0, x[..., 1], 0)
        fused = weighted.sum(1, keepdim=True)
        gain = x.shape[1] if self.settings.modality_gain is None else self.settings.modality_gain
        return (fused + self.head(torch.cat([_SCALE_GAIN * fused, gain * weighted], dim=1)))[:, 0]

    def penalty(self, x: Tensor, logit: Tensor, intercept: float) -> Tensor | float:
        """The gates are penalised before the softmax. After it they sum to 1, and their L1 norm is a constant."""
        settings, present = self.settings, x[..., 0] > 0
        if not settings.kl_weight and not settings.sparsity_weight:
            return 0.0
        disagreement = divergence(logit[:, None], torch.where(present, x[..., 1], 0) + intercept)
        each = settings.kl_weight * disagreement + settings.sparsity_weight * self.scores(x).abs().mean(2)
        return (each * present).sum(1)

    @torch.no_grad()
    def weights_by_modality(self, rows: np.ndarray) -> np.ndarray:
        return (self.attention(self.tensor(rows)) @ self._shares()).cpu().numpy()

    def _shares(self) -> Tensor:
        """Unequal, or the heads would get the same gradient and never come apart."""
        shares = torch.linspace(1, 2, self.settings.heads, device=self.device())
        return shares / shares.sum()

    def augment(self, x: Tensor) -> Tensor:
        """Drop some modalities and corrupt others, so that the gates learn what poor quality means."""
        dropped, spoiled = torch.rand(2, *x.shape[:2], 1, device=x.device)
        x = torch.where(spoiled < self.settings.corrupt_rate, corrupt(x), x)
        kept = torch.where(dropped < self.settings.drop_rate, 0, x)
        return torch.where(kept[..., :1].sum(1, keepdim=True) > 0, kept, x)


def corrupt(x: Tensor) -> Tensor:
    """Evidence as ruined input gives it: a logit that says nothing, and at least one poor quality indicator."""
    quality, embedding = x[..., 2:EVIDENCE], x[..., EVIDENCE:]
    draw = torch.rand_like(quality)
    poor = (draw == draw.amin(-1, keepdim=True)) | (draw < 0.3)
    quality = torch.where(poor, quality * 0.6 * torch.rand_like(quality), quality)
    logit, shuffled = 1.5 * torch.randn_like(x[..., :1]), embedding.gather(-1, torch.rand_like(embedding).argsort(-1))
    return torch.cat([x[..., :1], logit, quality, shuffled], dim=-1) * x[..., :1]
