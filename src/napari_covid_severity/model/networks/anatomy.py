"""Two small networks of chest anatomy, which serve every model and run as ONNX."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..shape import GRID_SHAPE, INPUT_CHANNELS
from ..view_classifier import View

_DETAIL_CHANNELS = 6


class ShapeOutput(NamedTuple):
    """Logits of `ShapeNetwork`."""

    masks: Tensor  # (N, 2, *GRID_SHAPE): lung and effusion
    lobes: Tensor  # (N, 5, *GRID_SHAPE / 2)


def _create_convolution(input_count: int, output_count: int, stride: int = 1) -> nn.Conv3d:
    kernel_size = 4 if stride == 2 else 3  # an even size keeps the coarser grid centred
    return nn.Conv3d(input_count, output_count, kernel_size, stride, padding=1)


class ShapeNetwork(nn.Module):
    """A 3-D U-Net from `shape.INPUT_CHANNELS` to whole lungs, effusion and lobes.

    It has no normalization layers, so its ONNX file holds the parameters unchanged, and training
    can continue from that file.
    """

    coordinates: Tensor

    def __init__(self) -> None:
        super().__init__()
        widths, input_count = (24, 40, 56, 64), len(INPUT_CHANNELS)
        axes = [torch.linspace(-1, 1, length // 2) for length in GRID_SHAPE]
        coordinates = torch.stack(torch.meshgrid(*axes, indexing="ij"))[None]
        self.register_buffer("coordinates", coordinates, persistent=False)
        self.stem = _create_convolution(input_count, widths[0] - 3, stride=2)
        self.entry = _create_convolution(widths[0], widths[0])
        pairs = list(pairwise(widths))
        self.downsample = nn.ModuleList(_create_convolution(a, b, stride=2) for a, b in pairs)
        self.encode = nn.ModuleList(_create_convolution(b, b) for _, b in pairs)
        self.project = nn.ModuleList(nn.Conv3d(b, a, 1) for a, b in pairs[::-1])
        self.decode = nn.ModuleList(_create_convolution(a, a) for a, _ in pairs[::-1])
        self.lobes = nn.Conv3d(widths[0], 5, 1)
        # At full resolution: two logits, and hidden channels that let the input gate them.
        self.upsample = nn.ConvTranspose3d(widths[0], 2 + _DETAIL_CHANNELS, 2, stride=2)
        self.skip = nn.Conv3d(input_count, 2 + _DETAIL_CHANNELS, 1)
        self.detail = nn.Conv3d(_DETAIL_CHANNELS, 2, 1)

    def forward(self, volumes: Tensor) -> ShapeOutput:
        """Predict from `volumes`, of shape (N, len(INPUT_CHANNELS), *GRID_SHAPE), in 0..1."""
        coordinates = self.coordinates.expand(volumes.shape[0], -1, -1, -1, -1)
        levels = [self.entry(torch.cat([self.stem(volumes).relu(), coordinates], 1)).relu()]
        for downsample, encode in zip(self.downsample, self.encode, strict=True):
            levels.append(encode(downsample(levels[-1]).relu()).relu())
        features = levels.pop()
        for project, decode in zip(self.project, self.decode, strict=True):
            features = functional.interpolate(project(features), scale_factor=2) + levels.pop()
            features = decode(features).relu()
        fine = self.upsample(features) + 4 * self.skip(volumes)
        lobes = 2 * self.lobes(features)
        return ShapeOutput(fine[:, :2] + self.detail(fine[:, 2:].relu()), lobes)


class ViewNetwork(nn.Sequential):
    """Maps (N, 1, 64, 64) thumbnails, in 0..1, to the logit of each `View`."""

    def __init__(self) -> None:
        layers: list[nn.Module] = []
        for input_count, output_count, stride in (
            *((1, 16, 2), (16, 32, 2), (32, 32, 1)),
            *((32, 64, 2), (64, 64, 1), (64, 64, 2)),
        ):
            convolution = nn.Conv2d(input_count, output_count, 3, stride, padding=1, bias=False)
            layers += [convolution, nn.BatchNorm2d(output_count), nn.ReLU(inplace=True)]
        super().__init__(*layers, nn.Flatten(), nn.Dropout(0.2), nn.Linear(64 * 16, len(View)))
