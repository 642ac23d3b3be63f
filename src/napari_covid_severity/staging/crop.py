"""The lung crop of a slice, which is the input of every staging feature."""

from typing import NamedTuple, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from ..model.preprocessing import IMAGENET_SIZE, apply_lung_window, resize_image
from ..results.result import Result


class LungCrop(NamedTuple):
    """The lungs' bounding box at 224 x 224 pixels, so that the field of view has no effect."""

    grey: NDArray  # uint8, in the lung window
    lungs: NDArray[np.bool_]
    lesions: NDArray[np.bool_]

    @classmethod
    def from_result(cls, result: Result, index: int) -> Self:
        """Crop slice `index` of `result`. The slice must contain lung."""
        lungs, lesions = result.predictions.get_masks(index)
        x, y, width, height = cv2.boundingRect(lungs)
        box = np.s_[y : y + height, x : x + width]
        images = apply_lung_window(result.scan.hu[index][box]), lungs[box] > 0, lesions[box] > 0
        grey, lung, lesion = (
            resize_image(image.astype(np.float32), IMAGENET_SIZE, IMAGENET_SIZE) for image in images
        )
        return cls(cv2.convertScaleAbs(grey), lung > 0.5, (lung > 0.5) & (lesion > 0.5))

    def to_rgb(self) -> NDArray[np.uint8]:
        """Return shape (3, 224, 224), with lesions in red and green and the lungs in blue."""
        return self.grey * np.stack([self.lesions, self.lesions, self.lungs])
