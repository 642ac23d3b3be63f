"""The slice network: a ResNet18 backbone with heads for the masks and the texture maps."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models import ResNet, resnet18

from ..embedding import EARLY_TEXTURE_COUNT, TRAINED_TEXTURE_COUNT


class SeverityOutput(NamedTuple):
    """The output for a batch of N slices of S x S pixels."""

    logits: Tensor  # (N, mask_count, S, S)
    textures: Tensor  # (N, 16, S / 4, S / 4), pooled under the lesion mask into the embedding


def create_backbone() -> ResNet:
    """Build an untrained ResNet18 with two input channels and no classifier."""
    backbone = resnet18()
    backbone.conv1 = nn.Conv2d(2, 64, 7, stride=2, padding=3, bias=False)
    del backbone.fc
    return backbone


def extract_backbone_features(backbone: ResNet, images: Tensor) -> list[Tensor]:
    """Return the feature maps of `backbone` at strides 2 to 32, for `images` in 0..255."""
    features = [backbone.relu(backbone.bn1(backbone.conv1(images.float() / 64 - 2)))]
    features.append(backbone.layer1(backbone.maxpool(features[0])))
    for layer in (backbone.layer2, backbone.layer3, backbone.layer4):
        features.append(layer(features[-1]))
    return features


class DecoderBlock(nn.Module):
    """Upsamples by 2 and adds a skip connection.

    Args:
        in_channels: Channels of the coarser input.
        skip_channels: Channels of the skip connection.
        out_channels: Channels of the output.
    """

    def __init__(self, in_channels: int, skip_channels: int, out_channels: int) -> None:
        super().__init__()
        self.coarse = nn.Conv2d(in_channels, out_channels, 1)
        self.skip = nn.Conv2d(skip_channels, out_channels, 1)
        self.blend = nn.Sequential(
            nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(inplace=True),
        )

    def forward(self, coarse: Tensor, skip: Tensor) -> Tensor:
        return self.blend(
            functional.interpolate(self.coarse(coarse), scale_factor=2) + self.skip(skip)
        )


class SeverityNetwork(nn.Module):
    """Takes (N, 2, S, S) slices from `preprocess_slice`, in 0..255.

    Args:
        mask_count: How many of these logits it predicts: lung; lesion given lung; left side given
            lung; consolidation given lesion; effusion; pleural air.
    """

    def __init__(self, mask_count: int) -> None:
        super().__init__()
        self.trunk = create_backbone()
        self.to_16th = DecoderBlock(512, 256, 128)
        self.to_8th = DecoderBlock(128, 128, 64)
        self.to_quarter = DecoderBlock(64, 64, 48)
        self.to_half = DecoderBlock(48, 64, 24)
        self.masks = nn.Conv2d(24, 4 * mask_count, 1)  # pixel-shuffled to twice the resolution
        self.textures = nn.Conv2d(48, TRAINED_TEXTURE_COUNT, 1)
        # Set after training to the principal components of layer1, so that the embedding also has
        # dimensions for appearances that no training label described.
        self.early_textures = nn.Conv2d(64, EARLY_TEXTURE_COUNT, 1).requires_grad_(False)

    def forward(self, images: Tensor) -> SeverityOutput:
        return self.decode(extract_backbone_features(self.trunk, images))

    def decode(self, features: list[Tensor]) -> SeverityOutput:
        """Run the decoder and heads on `features` from `extract_backbone_features`."""
        stem, layer1, layer2, layer3, layer4 = features
        quarter = self.to_quarter(self.to_8th(self.to_16th(layer4, layer3), layer2), layer1)
        logits = functional.pixel_shuffle(self.masks(self.to_half(quarter, stem)).float(), 2)
        textures = torch.cat([self.textures(quarter), self.early_textures(layer1.detach())], 1)
        return SeverityOutput(logits.contiguous(), textures.float())
