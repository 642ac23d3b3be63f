"""The slice network of model format 1, which computes the embedding in a head on the backbone."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .severity import DecoderBlock, create_backbone, extract_backbone_features

EMBEDDING_SIZE = 1024
FEATURE_CHANNELS = 16
# In map pixels. Keeps a tiny lesion in a tiny lung area from giving a large fraction.
_LUNG_AREA_OFFSET = 2.0


class EmbeddingOutput(NamedTuple):
    """The output for a batch of N slices."""

    logits: Tensor  # (N, 3, 112, 112): lung, lesion given lung, left side given lung
    embedding: Tensor  # (N, 1024)
    evidence: Tensor  # (N, 16, 28, 28): the feature maps that are pooled into the embedding
    slopes: Tensor  # (N, 16): derivative of each pooled channel with respect to its map's pixels


class EmbeddingHead(nn.Module):
    """Pools lesion features and appearance over the lung.

    Each channel saturates at a different fraction of the lung, so that the embedding responds both
    to a first faint opacity and to the step from 50% to 75% involvement.
    """

    saturation: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.evidence = nn.Identity()  # target layer for Grad-CAM
        self.register_buffer("saturation", torch.logspace(-2.4, 0.4, FEATURE_CHANNELS))
        self.from_evidence = nn.Linear(FEATURE_CHANNELS, EMBEDDING_SIZE, bias=False)
        self.from_appearance = nn.Linear(256 + 512, EMBEDDING_SIZE, bias=False)
        self.dropout = nn.Dropout(0.3)

    def forward(
        self, feature_maps: Tensor, lung: Tensor, layer3: Tensor, layer4: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        feature_maps = self.evidence(feature_maps)
        area = lung.sum((2, 3)) + _LUNG_AREA_OFFSET
        unsaturated = torch.exp(-feature_maps.sum((2, 3)) / area / self.saturation)
        lung_mean = (layer3 * functional.avg_pool2d(lung, 2)).sum((2, 3)) * 4 / area
        appearance = self.dropout(torch.cat([lung_mean, layer4.mean((2, 3))], 1)) / 64
        embedding = self.from_evidence(1 - unsaturated) + self.from_appearance(appearance)
        return embedding / EMBEDDING_SIZE**0.5, feature_maps, unsaturated / area / self.saturation


class Format1Network(nn.Module):
    """Takes (N, 2, 224, 224) slices from `preprocess_slice`, in 0..255."""

    def __init__(self) -> None:
        super().__init__()
        self.trunk = create_backbone()
        self.to_14 = DecoderBlock(512, 256, 96)
        self.to_28 = DecoderBlock(96, 128, 64)
        self.to_56 = DecoderBlock(64, 64, 32)
        self.to_112 = DecoderBlock(32, 64, 16)
        self.masks = nn.Conv2d(16, 3, 1)
        self.gates = nn.Conv2d(64, FEATURE_CHANNELS, 1)
        self.head = EmbeddingHead()

    def forward(self, images: Tensor) -> EmbeddingOutput:
        stem, layer1, layer2, layer3, layer4 = extract_backbone_features(self.trunk, images)
        features = self.to_28(self.to_14(layer4, layer3), layer2)
        logits = self.masks(self.to_112(self.to_56(features, layer1), stem)).float().contiguous()
        gates = self.gates(features).float()
        with torch.autocast(images.device.type, enabled=False):
            lung = logits[:, :1].detach().sigmoid()
            lesion = functional.avg_pool2d(lung * logits[:, 1:2].sigmoid(), 4)
            head_outputs = self.head(
                lesion * gates.sigmoid(),
                functional.avg_pool2d(lung, 4),
                layer3.float(),
                layer4.float(),
            )
        return EmbeddingOutput(logits, *head_outputs)
