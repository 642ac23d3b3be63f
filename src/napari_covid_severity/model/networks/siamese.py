"""McS-Net's sub-network, alone and paired with a mask network for grading scans."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..preprocessing import INPUT_SIZE
from .encoders import ENCODERS, create_feature_extractor, normalize_imagenet
from .format1 import EMBEDDING_SIZE, EmbeddingOutput
from .severity import SeverityNetwork

# Each slice's feature maps are kept for Grad-CAM: 400 kB at this size and 2,048 channels.
POOLED_MAP_SIZE = 7


def adaptive_average_pool(maps: Tensor, size: int) -> Tensor:
    """Pool square `maps` to `size`. On MPS, torch's own version needs sizes that divide evenly."""
    if maps.shape[-1] == size:
        return maps
    weights = functional.adaptive_avg_pool1d(torch.eye(maps.shape[-1]), size).to(maps)
    return (weights.T @ maps @ weights).float()


class _LinearHead(nn.Module):
    """Projects the pooled feature maps. It has no bias, which would cancel in every distance."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.evidence = nn.Identity()  # target layer for Grad-CAM
        self.from_evidence = nn.Linear(channels, EMBEDDING_SIZE, bias=False)
        nn.init.kaiming_normal_(self.from_evidence.weight, nonlinearity="relu")

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        feature_maps = self.evidence(adaptive_average_pool(features.float(), POOLED_MAP_SIZE))
        pooled = feature_maps.mean((2, 3))
        # The scaling puts the initial distances near 1, which suits the margin and the softmax.
        embedding = self.from_evidence(pooled).float() / EMBEDDING_SIZE**0.5
        return embedding, feature_maps, pooled.new_full(pooled.shape, POOLED_MAP_SIZE**-2)


class SubNetwork(nn.Module):
    """Embeds (N, 2, 224, 224) preprocessed slices, using only their equalised channel.

    Args:
        encoder: Key of `ENCODERS`.
    """

    def __init__(self, encoder: str) -> None:
        super().__init__()
        self.input_size = ENCODERS[encoder].input_size
        self.encoder = create_feature_extractor(encoder)
        self.head = _LinearHead(ENCODERS[encoder].channels)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.extract_features(images))[0]

    def extract_features(self, images: Tensor) -> Tensor:
        """Return the encoder's last feature map for `images`."""
        resized = functional.interpolate(images[:, :1].float(), self.input_size, mode="bilinear")
        return self.encoder(normalize_imagenet(resized))


class PairedNetwork(nn.Module):
    """Takes the logits from `mask_network` and the embedding from `embedder`."""

    def __init__(self, mask_network: nn.Module, embedder: SubNetwork) -> None:
        super().__init__()
        self.masks, self.encoder, self.head = mask_network, embedder.encoder, embedder.head
        self._extract_features = embedder.extract_features

    def forward(self, images: Tensor) -> EmbeddingOutput:
        mask_input = images
        if isinstance(self.masks, SeverityNetwork):
            mask_input = functional.interpolate(images.float(), INPUT_SIZE, mode="bilinear")
        logits = self.masks(mask_input).logits
        return EmbeddingOutput(logits, *self.head(self._extract_features(images)))
