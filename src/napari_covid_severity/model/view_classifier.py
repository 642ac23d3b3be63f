"""Classify the plane and rotation of a chest image, independently of the slice network."""

from collections.abc import Iterable
from concurrent.futures import Executor
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from .preprocessing import crop_and_window, find_body_box
from .runtime.backends import run_anatomy_network

VIEW_NETWORK_FILE = "views.onnx"
THUMBNAIL_SIZE = 64


class View(IntEnum):
    """The first four are axial, each rotated 90 degrees anticlockwise from the previous one."""

    BACK_DOWN = 0
    BACK_RIGHT = 1
    BACK_UP = 2
    BACK_LEFT = 3
    FROM_FRONT_OR_SIDE = 4
    NO_LUNGS = 5


def predict_view_probabilities(images: Iterable[NDArray], executor: Executor) -> NDArray:
    """Return probabilities of shape (N, len(View)), from logits averaged over four rotations.

    Args:
        images: N 2-D images in HU, of any sizes.
        executor: Where to run the network.
    """
    thumbnails = np.stack([crop_and_window(hu, find_body_box(hu), THUMBNAIL_SIZE) for hu in images])
    rotated = np.concatenate([np.rot90(thumbnails, turns, (1, 2)) for turns in range(4)])
    (logits,) = run_anatomy_network(VIEW_NETWORK_FILE, rotated[:, None] / np.float32(255), executor)
    logits = logits.reshape(4, len(thumbnails), len(View))
    for turns in range(4):
        logits[turns, :, :4] = np.roll(logits[turns, :, :4], -turns, axis=1)
    scores = np.exp(logits.mean(axis=0))
    return scores / scores.sum(axis=1, keepdims=True)
