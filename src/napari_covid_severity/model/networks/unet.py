"""The E2.5D U-Net."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import cast

import timm
import torch
from timm.models import FeatureInfo
from torch import Tensor, nn
from torch.nn import functional

from .encoders import ENCODERS, normalize_imagenet, normalize_layer_name

_DECODER_WIDTHS = (96, 64, 32, 16)


class WeightTransfer(nn.Module):
    """Squeeze-and-excitation that scales each of `channels` by 0..2, initially by 1."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.squeeze = nn.Linear(channels, max(8, channels // 8))
        self.weigh = nn.Linear(self.squeeze.out_features, channels)
        for parameter in self.weigh.parameters():
            nn.init.zeros_(parameter)

    def forward(self, maps: Tensor) -> Tensor:
        weights = 2 * self.weigh(self.squeeze(maps.mean((2, 3))).relu()).sigmoid()
        return maps * weights[..., None, None]


def _create_decoder_block(in_channels: int, out_channels: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for channels in (in_channels, out_channels):
        convolution = nn.Conv2d(channels, out_channels, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, WeightTransfer(out_channels))


class UNet(nn.Module):
    """Maps (N, 1, rows, columns) images in 0..255 to logits of lung, and of lesion given lung.

    Args:
        encoder: Key of `ENCODERS`.
        initialize_encoder: Called with the encoder while it still has its original state-dict
            keys, to load pretrained weights.
    """

    def __init__(
        self, encoder: str, initialize_encoder: Callable[[nn.Module], None] | None = None
    ) -> None:
        super().__init__()
        create_encoder = partial(timm.create_model, ENCODERS[encoder].architecture)
        if encoder == "xception":  # timm's default hooks would read each block before weighting
            self.encoder = create_encoder(features_only=True, feature_cls="fx")
        else:
            self.encoder = create_encoder(features_only=True)
        if initialize_encoder:
            initialize_encoder(self.encoder)
        stages = cast("FeatureInfo", self.encoder.feature_info)
        paths = {normalize_layer_name(path): path for path, _ in self.encoder.named_modules()}
        for name, channels in zip(stages.module_name(), stages.channels(), strict=True):
            path = paths[normalize_layer_name(name)]
            block, transfer = self.encoder.get_submodule(path), WeightTransfer(channels)
            weighted_block = nn.Sequential(OrderedDict(block=block, transfer=transfer))
            self.encoder.set_submodule(path, weighted_block)
        *skip_widths, deepest_width = stages.channels()
        self.bridge = nn.Conv2d(deepest_width, _DECODER_WIDTHS[0], 1)
        input_widths = (_DECODER_WIDTHS[0], *_DECODER_WIDTHS[:-1])
        widths = zip(input_widths, skip_widths[::-1], _DECODER_WIDTHS, strict=True)
        self.decoder = nn.ModuleList(
            _create_decoder_block(coarse + skip, width) for coarse, skip, width in widths
        )
        self.masks = nn.Conv2d(_DECODER_WIDTHS[-1], 2, 1)

    def forward(self, images: Tensor) -> Tensor:
        *skips, maps = self.encoder(normalize_imagenet(images))
        maps = self.bridge(maps)
        for block, skip in zip(self.decoder, skips[::-1], strict=True):
            maps = block(torch.cat([functional.interpolate(maps, skip.shape[2:]), skip], 1))
        logits = self.masks(maps).float().contiguous()
        return functional.interpolate(logits, images.shape[2:], mode="bilinear")
