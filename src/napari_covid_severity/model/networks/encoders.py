"""The ImageNet encoders that the two papers compare, truncated before global pooling."""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class EncoderSpec(NamedTuple):
    """How to build an encoder and where its pretrained weights are."""

    architecture: str  # timm's name, where timm has it
    weights: str  # timm's tag for the ImageNet weights; empty if the hub has none
    input_size: int  # from McS-Net's table 4
    channels: int  # of the last feature map


ENCODERS = {
    "resnet18": EncoderSpec("resnet18", "tv_in1k", 224, 512),
    "resnet50": EncoderSpec("resnet50", "tv_in1k", 224, 2048),
    "resnet101": EncoderSpec("resnet101", "tv_in1k", 224, 2048),
    "darknet19": EncoderSpec("darknet19", "", 256, 1024),
    "darknet53": EncoderSpec("darknet53", "c2ns_in1k", 256, 1024),
    "densenet121": EncoderSpec("densenet121", "tv_in1k", 224, 1024),
    "densenet201": EncoderSpec("densenet201", "tv_in1k", 224, 1920),
    "vgg19": EncoderSpec("vgg19", "tv_in1k", 224, 512),
    "inceptionv3": EncoderSpec("inception_v3", "tv_in1k", 299, 2048),
    "squeezenet": EncoderSpec("squeezenet1_1", "", 227, 512),
    "googlenet": EncoderSpec("googlenet", "", 224, 1024),
    "xception": EncoderSpec("legacy_xception", "tf_in1k", 299, 2048),
    "mobilenetv2": EncoderSpec("mobilenetv2_100", "ra_in1k", 224, 1280),
}
# Output channels of each stage's layers, whose kernels alternate between 3 x 3 and 1 x 1.
_DARKNET19_STAGES = (
    (32,),
    (64,),
    (128, 64, 128),
    (256, 128, 256),
    (512, 256, 512, 256, 512),
    (1024, 512, 1024, 512, 1024),
)


def normalize_imagenet(images: Tensor) -> Tensor:
    """Standardize (N, 1 or 3, rows, columns) `images` in 0..255 to ImageNet's three channels."""
    mean, std = (
        torch.tensor(values, device=images.device).view(3, 1, 1)
        for values in ((123.7, 116.3, 103.5), (58.4, 57.1, 57.4))
    )
    return ((images - mean) / std).contiguous(memory_format=torch.channels_last)


def normalize_layer_name(name: str) -> str:
    """Return a form of `name` that is unaffected by timm's flattening or tracing of the model."""
    return name.removeprefix("graph_module.").replace(".", "_")


def create_feature_extractor(name: str) -> nn.Module:
    """Build the untrained encoder `name`, which outputs its last feature map.

    Its state-dict keys are those of the original architecture.
    """
    from torchvision import models

    match name:
        case "darknet19":
            return _create_darknet19()
        case "squeezenet":
            return _truncate_network(models.squeezenet1_1(), "classifier")
        case "googlenet":
            googlenet = models.googlenet(aux_logits=False, init_weights=False)
            return _truncate_network(googlenet, "avgpool")
    import timm

    network = timm.create_model(ENCODERS[name].architecture, num_classes=0, global_pool="")
    return _truncate_network(network, "pre_logits") if name == "vgg19" else network


def _truncate_network(network: nn.Module, first_dropped_layer: str) -> nn.Sequential:
    truncated = nn.Sequential()
    for name, layer in network.named_children():
        if name == first_dropped_layer:
            break
        truncated.add_module(name, layer)
    return truncated


def _create_darknet19() -> nn.Sequential:
    layers: list[nn.Module] = []
    channels = 3
    for stage in _DARKNET19_STAGES:
        for index, width in enumerate(stage):
            kernel_size = 1 if index % 2 else 3
            convolution = nn.Conv2d(channels, width, kernel_size, padding="same", bias=False)
            layers += [convolution, nn.BatchNorm2d(width), nn.LeakyReLU(0.1)]
            channels = width
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers[:-1])
