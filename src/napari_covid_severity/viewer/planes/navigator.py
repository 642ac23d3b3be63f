"""Navigation to notable slices, and window/level adjustment."""

import numpy as np

from ...rendering.display import WINDOWS
from ...results.review import find_worst_slice, list_review_items
from ..session.display import ResultDisplay
from .crosshair import Crosshair

PAGING_KEYS = {"Up": -1, "Down": 1, "PgUp": -10, "PgDown": 10, "Home": -(10**6), "End": 10**6}
_HU_PER_PIXEL = 4


class Navigator:
    """Moves `crosshair` to notable slices of the result in `display`, and sets the CT window."""

    def __init__(self, display: ResultDisplay, crosshair: Crosshair) -> None:
        self._display, self._crosshair = display, crosshair
        self._visited_slices: set[int] = set()
        display.detaching.connect(self._clear_visited)

    def _clear_visited(self) -> None:
        self._visited_slices.clear()

    def go_to_worst_slice(self) -> None:
        """Go to the slice with the most lesion."""
        result = self._display.result
        if result and (index := find_worst_slice(result)) is not None:
            self._crosshair.go_to_slice(index)

    def go_to_next_review_item(self) -> None:
        """Go to the highest-ranked review item not yet visited, wrapping around."""
        items = list_review_items(self._display.result) if self._display.result else []
        if indices := [item.slice_index for item in items]:
            if self._visited_slices.issuperset(indices):
                self._visited_slices.clear()
            index = next(index for index in indices if index not in self._visited_slices)
            self._visited_slices.add(index)
            self._crosshair.go_to_slice(index)

    def go_to_next_warning(self) -> None:
        """Go to the first slice of the next quality warning, wrapping around."""
        warnings = self._display.result.concerns if self._display.result else []
        if indices := list(dict.fromkeys(item.slices[0] for item in warnings if item.slices)):
            current = self._crosshair.slice_index
            position = indices.index(current) + 1 if current in indices else 0
            self._crosshair.go_to_slice(indices[position % len(indices)])

    def set_window(self, name: str) -> None:
        """Apply the window preset `name`, a key of `WINDOWS`."""
        if layer := self._crosshair.layer:
            layer.contrast_limits = WINDOWS[name]

    def cycle_window(self) -> None:
        """Apply the next window preset."""
        if layer := self._crosshair.layer:
            layer.contrast_limits = get_next_window(tuple(layer.contrast_limits))


def get_next_window(window: tuple[float, ...]) -> tuple[float, float]:
    """Return the preset after `window`, or the first preset if `window` is not one."""
    presets = list(WINDOWS.values())
    index = next((i for i, preset in enumerate(presets) if preset == window), -1)
    return presets[(index + 1) % len(presets)]


def adjust_window(window: tuple[float, float], dx: float, dy: float) -> tuple[float, float]:
    """Return the window limits in HU after a mouse drag.

    Args:
        window: Lower and upper limits in HU before the drag.
        dx: Pixels dragged to the right, which increases the width.
        dy: Pixels dragged down, which increases the level.
    """
    low, high = window
    level = np.clip((low + high) / 2 + dy * _HU_PER_PIXEL, -1200, 1500)
    width = np.clip(high - low + dx * _HU_PER_PIXEL, 10, 4000)
    return level - width / 2, level + width / 2
