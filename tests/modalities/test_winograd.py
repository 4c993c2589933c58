"""Winograd's convolution gives what torch's gives."""

import numpy as np
import pytest
import torch
from torch import nn

from fedward.inputs.winograd import Winograd, use_winograd


@pytest.mark.parametrize("seed", range(12))
def test_any_shape_of_batch(seed):
    pictures, given, made, height, width = np.random.default_rng(seed).integers(1, [6, 9, 9, 70, 70]).tolist()
    torch.manual_seed(seed)
    layer = nn.Conv2d(given, made, 3, padding=1, bias=bool(seed % 2)).requires_grad_(False)
    x = torch.randn(pictures, given, height, width)
    torch.testing.assert_close(Winograd(layer)(x), layer(x), rtol=0, atol=1e-4)


def test_only_plain_convolutions_are_replaced():
    odd = [{"stride": 2}, {"padding": 0}, {"dilation": 2}, {"groups": 2}, {"padding_mode": "reflect"}]
    model = nn.Sequential(*(nn.Conv2d(64, 64, 3, **{"padding": 1} | own) for own in [{}, *odd])).requires_grad_(False)
    use_winograd(model)
    assert [type(layer) for layer in model] == [Winograd, *[nn.Conv2d] * len(odd)]
