"""Mouse conventions shared by every image view."""

import numpy as np
from numpy.typing import NDArray
from qtpy.QtGui import QMouseEvent, QWheelEvent

DRAG_THRESHOLD_PX = 4  # Manhattan distance below which a press and release is a click
_ANGLE_PER_NOTCH, _ZOOM_PER_NOTCH = 120, 1.15


class WheelAccumulator:
    """Converts wheel events to whole slice steps. A touchpad sends fractions of a notch."""

    def __init__(self) -> None:
        self._remainder = 0.0

    def consume_steps(self, event: QWheelEvent) -> int:
        """Add the rotation of `event`, and return the whole steps so far (down is positive)."""
        total = self._remainder - event.angleDelta().y() / _ANGLE_PER_NOTCH
        self._remainder = total - int(total)
        return int(total)


def get_zoom_factor(event: QWheelEvent) -> float:
    """Return the factor by which `event` multiplies the zoom."""
    return _ZOOM_PER_NOTCH ** (event.angleDelta().y() / _ANGLE_PER_NOTCH)


def get_position(event: QMouseEvent | QWheelEvent) -> NDArray[np.float64]:
    """Return the (x, y) position of `event` in its widget, in pixels."""
    return np.array([event.position().x(), event.position().y()], float)
