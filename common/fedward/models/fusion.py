"""Fusion attention: how much to believe each modality, patient by patient.

The input is evidence, [samples, modalities, EVIDENCE]: 1 if the modality is present, its logit, and its quality.
"""

import numpy as np
import torch
from torch import Tensor

from fedward.data.samples import Samples
from fedward.models.block import Block, zero_linear
from fedward.study.modalities import QUALITY_INDICATORS
from fedward.study.schema import Fusion

EVIDENCE = 2 + QUALITY_INDICATORS
LARGEST_LOGIT = 16.0
# Noise moves every weight alike, so an input's gain sets how far its effect can move. Quality and the overall scale
# must move far from the plain average; a standing preference among modalities rarely needs to.
_QUALITY_GAIN = 5.0
_SCALE_GAIN = 4.0
_CONTEXT_GAIN = 0.4


def evidence(encoder: Block, samples: Samples) -> np.ndarray:
    """What a site tells the label site about each sample: [samples, EVIDENCE]."""
    assert samples.quality is not None
    rows = np.column_stack([np.ones(len(samples)), encoder.logits(samples), samples.quality])
    return np.where(np.isfinite(rows).all(axis=1, keepdims=True), rows.clip(-LARGEST_LOGIT, LARGEST_LOGIT), 0)


class FusionAttention(Block):
    """Each head weighs the modalities that are present. Untrained, it is the plain average of their logits."""

    def __init__(self, modalities: int, settings: Fusion) -> None:
        super().__init__()
        self.settings = settings
        self.gate = zero_linear(modalities + QUALITY_INDICATORS + 1, settings.heads, bias=False)
        self.head = zero_linear(1 + modalities)

    def attention(self, x: Tensor) -> Tensor:
        """[samples, modalities, heads]. A missing modality gets 0, and the rest sum to 1."""
        present = x[..., :1] > 0
        x = torch.where(present, x, 0)
        logit = x[..., 1:2]
        consensus = logit.sum(1, keepdim=True) / present.sum(1, keepdim=True).clamp(min=1)
        which = torch.eye(x.shape[1], device=x.device).expand(len(x), -1, -1)
        context = torch.cat([which, (logit - consensus).abs().tanh()], dim=2)
        tokens = torch.cat([_QUALITY_GAIN * (1 - x[..., 2:]) ** 2, _CONTEXT_GAIN * context], dim=2)
        scores = self.gate(tokens) / self.settings.temperature
        return scores.masked_fill(~present, torch.finfo(x.dtype).min).softmax(1) * present

    def forward(self, x: Tensor) -> Tensor:
        weighted = self.attention(x) @ self._shares() * torch.where(x[..., 0] > 0, x[..., 1], 0)
        fused = weighted.sum(1, keepdim=True)
        return (fused + self.head(torch.cat([_SCALE_GAIN * fused, weighted], dim=1)))[:, 0]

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
    quality = x[..., 2:]
    draw = torch.rand_like(quality)
    poor = (draw == draw.amin(-1, keepdim=True)) | (draw < 0.3)
    quality = torch.where(poor, quality * 0.6 * torch.rand_like(quality), quality)
    return torch.cat([x[..., :1], 1.5 * torch.randn_like(x[..., :1]), quality], dim=-1) * x[..., :1]
