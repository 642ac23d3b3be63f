"""Conversion from arrays to Qt images."""

import numpy as np
from numpy.typing import NDArray
from qtpy.QtGui import QImage


def to_qimage(image: NDArray[np.uint8]) -> QImage:
    """Return a copy of `image`, of shape (rows, columns) for grey or (rows, columns, 3) for RGB."""
    formats = QImage.Format
    pixel_format = formats.Format_Grayscale8 if image.ndim == 2 else formats.Format_RGB888
    (height, width), pixels = image.shape[:2], image.tobytes()
    return QImage(pixels, width, height, len(pixels) // height, pixel_format).copy()
