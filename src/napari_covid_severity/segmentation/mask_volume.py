"""An immutable mask volume with copy-on-write slices."""

from collections.abc import Mapping
from threading import Lock

import numpy as np
from numpy.typing import NDArray

_merge_lock = Lock()  # threads that ask for the same volume must not each copy it


def make_read_only[T: np.generic](array: NDArray[T]) -> NDArray[T]:
    """Return a read-only view of `array`."""
    view = array.view()
    view.flags.writeable = False
    return view


class MaskVolume:
    """A uint8 volume whose edited versions share its unchanged slices.

    Args:
        array: Volume of shape (slice_count, rows, columns). The caller must not modify it later.
    """

    def __init__(self, array: NDArray[np.uint8]) -> None:
        # One attribute, so that other threads always read a matching base and overrides.
        self._state: tuple[NDArray, dict[int, NDArray]] = make_read_only(array), {}

    def __getitem__(self, index: int) -> NDArray[np.uint8]:
        base, overrides = self._state
        return overrides.get(range(len(base))[index], base[index])

    def __reduce__(self) -> tuple[type["MaskVolume"], tuple[NDArray[np.uint8]]]:
        return MaskVolume, (self.to_array(),)

    def replace_slices(self, planes: Mapping[int, NDArray[np.uint8]]) -> "MaskVolume":
        """Return a version with `planes`, by slice index. They must not be modified later."""
        base, overrides = self._state
        changed = {
            range(len(base))[index]: make_read_only(plane)
            for index, plane in planes.items()
            if not np.array_equal(plane, self[index])
        }
        if not changed:
            return self
        volume = MaskVolume(base)
        volume._state = base, overrides | changed
        return volume

    def to_array(self) -> NDArray[np.uint8]:
        """Return the read-only volume. The first call on an edited version copies it.

        The copy becomes this version's base, so the previous base is freed with the older versions.
        """
        if self._state[1]:
            with _merge_lock:
                base, overrides = self._state
                if overrides:
                    merged = np.zeros(base.shape, np.uint8)
                    for index in range(len(base)):
                        if (plane := self[index]).any():  # untouched zero pages take no memory
                            merged[index] = plane
                    self._state = make_read_only(merged), {}
        return self._state[0]
