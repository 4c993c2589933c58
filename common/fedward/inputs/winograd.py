"""3 x 3 convolutions in a quarter of the multiplications: Winograd's F(4 x 4, 3 x 3) (Lavin and Gray, 2016).

With AVX2, a direct convolution already runs at the processor's peak, and torch has no other kind for a CPU.
"""

import torch
from torch import Tensor, nn

# For the points 0, 1, -1, 2, -2 and infinity: what is applied to a row of a tile, of a kernel, and of their product.
_TILE = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_KERNEL = torch.tensor([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_PRODUCT = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
_OF_TILE, _OF_KERNEL, _OF_PRODUCT = (
    torch.kron(rows, rows) for rows in (torch.as_tensor(own).float() for own in (_TILE, _KERNEL, _PRODUCT))
)
# The product at the point (1, 1) goes into every output once, so it takes the bias.
_EVERY_OUTPUT = 7
# Pictures are taken in groups of about this many pixels, whose tiles stay in the processor's cache.
_PIXELS = 56 * 56
# With fewer channels, the transforms cost more than they save.
_FEWEST_CHANNELS = 64


class Winograd(nn.Module):
    """A frozen convolution. It is fastest on a batch whose channels are last in memory."""

    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__()
        self.kernels = (_OF_KERNEL @ layer.weight.permute(2, 3, 1, 0).reshape(9, -1)).view(36, layer.in_channels, -1)
        self.bias = 0.0 if layer.bias is None else layer.bias

    def forward(self, x: Tensor) -> Tensor:
        (pictures, channels, height, width), group = x.shape, max(1, _PIXELS // x[0, 0].numel())
        down, across = -(-height // 4), -(-width // 4)
        output = x.new_empty(pictures, down, 4, across, 4, self.kernels.shape[2])
        for given, found in zip(x.permute(0, 2, 3, 1).split(group), output.split(group), strict=True):
            padded = nn.functional.pad(given, (0, 0, 1, 4 * across + 1 - width, 1, 4 * down + 1 - height))
            tiles = padded.unfold(1, 6, 4).unfold(2, 6, 4).permute(4, 5, 0, 1, 2, 3).reshape(36, -1)
            product = (_OF_TILE @ tiles).view(36, -1, channels).bmm(self.kernels)
            product[_EVERY_OUTPUT] += self.bias
            found.permute(2, 4, 0, 1, 3, 5)[:] = (_OF_PRODUCT @ product.flatten(1)).view(
                4, 4, len(given), down, across, -1
            )
        return output.view(pictures, 4 * down, 4 * across, -1)[:, :height, :width].permute(0, 3, 1, 2)


def use_winograd(model: nn.Module) -> None:
    """In place of each plain 3 x 3 convolution that keeps a picture's size."""
    for name, layer in list(model.named_modules()):
        if type(layer) is nn.Conv2d and min(layer.in_channels, layer.out_channels) >= _FEWEST_CHANNELS:
            shape = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups, layer.padding_mode
            if shape == ((3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros"):
                model.set_submodule(name, Winograd(layer))
