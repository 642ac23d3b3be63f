"""The view state that the two viewports of a comparison share."""

from typing import TypedDict, Unpack

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray
from psygnal import Signal

from ...export.figures.change_map import draw_change_overlay
from ...followup.comparison import FollowUp
from ...rendering.display import apply_window
from ...scan import Scan
from ..planes.crosshair import get_in_plane_axes

PRIOR, CURRENT = 0, 1  # the sides: the first and the last scan of a follow-up
_FIELD_OF_VIEW = 1.15  # relative to the lungs' extent, to include the chest wall
_ZOOM_RANGE = 0.4, 12.0


class _Settings(TypedDict, total=False):
    plane: int
    window: tuple[float, float]
    shows_change: bool
    shows_corners: bool


class LinkedView:
    """Plane, window, zoom and pan of both sides, with a crosshair on the same anatomy in each.

    In every method, `side` is `PRIOR` or `CURRENT`, and `size` is the viewport's (width, height)
    in pixels.

    Args:
        scan: The scan in which the crosshair stays fixed when the other scan is replaced.
        voxel: Initial crosshair position in `scan`, of shape (3,).
        window: Initial lower and upper display limits, in HU.
    """

    changed = Signal()

    def __init__(self, scan: Scan, voxel: ArrayLike, window: tuple[float, float]) -> None:
        self.follow_up: FollowUp | None = None
        self.plane, self.window, self.zoom, self.pan_mm = 0, window, 1.0, np.zeros(3)
        self.shows_change = self.shows_corners = True
        self._fixed_scan, self._fixed_point_mm = scan, np.asarray(voxel, float) * scan.spacing
        self._points_mm = self._centers_mm = np.zeros((2, 3))  # one row per side

    def set_follow_up(self, follow_up: FollowUp | None) -> None:
        """Display `follow_up`, centered on its lungs."""
        self.follow_up = follow_up
        if follow_up:
            center = follow_up.map.centre[None]
            self._centers_mm = np.vstack([follow_up.map.registration.map_to_first(center), center])
            self._move_crosshair(self._fixed_side, self._fixed_point_mm)
        self.changed.emit()

    def configure(self, **settings: Unpack[_Settings]) -> None:
        """Assign the attributes named in `settings`, and emit `changed`."""
        vars(self).update(settings)
        self.changed.emit()

    def get_scan(self, side: int) -> Scan:
        """Return the scan of `side`."""
        assert self.follow_up
        return self.follow_up.results[-side].scan

    def get_crosshair(self, side: int) -> NDArray[np.float64]:
        """Return the crosshair of `side` in fractional voxel indices, possibly outside the scan."""
        return self._points_mm[side] / self.get_scan(side).spacing

    def get_slice_index(self, side: int) -> int | None:
        """Return the slice that `side` displays, or None if it is outside the scan."""
        index = round(self.get_crosshair(side)[self.plane])
        return index if 0 <= index < self.get_scan(side).hu.shape[self.plane] else None

    def go_to_voxel(self, side: int, voxel: ArrayLike) -> None:
        """Move the crosshair to `voxel` of `side`, clipped to that scan."""
        scan = self.get_scan(side)
        voxel = np.rint(np.asarray(voxel, float)).clip(0, np.subtract(scan.hu.shape, 1))
        self._move_crosshair(side, voxel * scan.spacing)
        self.changed.emit()

    def step_slices(self, side: int, count: int) -> None:
        """Move the crosshair by `count` slices of `side`."""
        if self.follow_up and count:
            self.go_to_voxel(side, self.get_crosshair(side) + count * np.eye(3)[self.plane])

    def pan_view(self, size: NDArray[np.int_], offset: NDArray[np.float64]) -> None:
        """Move the image by `offset`, in pixels (x, y) of a viewport of `size`."""
        self.pan_mm[self._screen_axes] -= offset / self.get_pixels_per_mm(size)
        self.changed.emit()

    def zoom_view(self, size: NDArray[np.int_], anchor: NDArray[np.float64], factor: float) -> None:
        """Multiply the zoom by `factor`, about the pixel `anchor` of a viewport of `size`."""
        old_zoom, self.zoom = self.zoom, float(np.clip(self.zoom * factor, *_ZOOM_RANGE))
        self.pan_view(size, (anchor - size / 2) * (1 - self.zoom / old_zoom))

    def fit_view(self) -> None:
        """Reset the zoom and the pan."""
        self.zoom, self.pan_mm = 1.0, np.zeros(3)
        self.changed.emit()

    def get_pixels_per_mm(self, size: NDArray[np.int_]) -> float:
        """Return the scale of a viewport of `size`."""
        assert self.follow_up
        extent_mm = self.follow_up.map.extent[self._screen_axes]
        return self.zoom * float((size / extent_mm).min()) / _FIELD_OF_VIEW

    def get_projection(self, side: int, size: NDArray[np.int_]) -> NDArray[np.float64]:
        """Return the (2, 4) matrix from homogeneous voxel indices of `side` to pixels of `size`."""
        scale, axes, projection = self.get_pixels_per_mm(size), self._screen_axes, np.zeros((2, 4))
        projection[(0, 1), axes] = scale * np.take(self.get_scan(side).spacing, axes)
        projection[:, 3] = size / 2 - scale * (self._centers_mm[side] + self.pan_mm)[axes]
        return projection

    def map_to_voxel(
        self, side: int, size: NDArray[np.int_], position: NDArray[np.float64]
    ) -> NDArray[np.int_]:
        """Return the voxel of `side` at the pixel `position` of a viewport of `size`."""
        projection, voxel = self.get_projection(side, size), self.get_crosshair(side)
        axes = self._screen_axes
        voxel[axes] = (position - projection[:, 3]) / projection[(0, 1), axes]
        return np.rint(voxel).astype(int)

    def render_slice(self, side: int, size: NDArray[np.int_]) -> NDArray[np.uint8]:
        """Return the slice of `side` as an RGB image of `size`. It is scaled, never deformed."""
        assert self.follow_up
        matrix = self.get_projection(side, size)[:, [*self._screen_axes, 3]]
        matrix[:, 2] -= 0.5  # OpenCV's coordinates refer to pixel centers

        def resample_slice(values: NDArray[np.uint8], flags: int) -> NDArray[np.uint8]:
            values = np.ascontiguousarray(values)
            return np.asarray(cv2.warpAffine(values, matrix, size.tolist(), flags=flags), np.uint8)

        hu, labels = (
            np.moveaxis(volume, self.plane, 0)[self.get_slice_index(side)]
            for volume in (self.get_scan(side).hu, self.follow_up.map.labels[side])
        )
        gray = resample_slice(apply_window(hu, self.window), cv2.INTER_LINEAR)
        image = np.asarray(cv2.cvtColor(gray, cv2.COLOR_GRAY2RGB), np.uint8)
        if self.shows_change and labels.any():
            draw_change_overlay(image, resample_slice(labels, cv2.INTER_NEAREST))
        return image

    @property
    def _screen_axes(self) -> list[int]:
        """The array axes along x and y."""
        return get_in_plane_axes(self.plane)[::-1]

    @property
    def _fixed_side(self) -> int:
        return CURRENT if self.get_scan(CURRENT) is self._fixed_scan else PRIOR

    def _move_crosshair(self, side: int, point_mm: NDArray[np.float64]) -> None:
        assert self.follow_up
        registration = self.follow_up.map.registration
        transform = registration.map_to_first if side == CURRENT else registration.map_to_last
        (other_mm,) = transform(point_mm[None])
        points_mm = [other_mm, point_mm] if side == CURRENT else [point_mm, other_mm]
        self._points_mm = np.array(points_mm)
        self._fixed_point_mm = self._points_mm[self._fixed_side]
