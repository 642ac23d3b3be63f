"""Rendering of slices with overlays, cropped to the lungs and resampled to square pixels."""

from collections.abc import Iterable

import cv2
import numpy as np
from numpy.typing import NDArray

from ...annotations import KeyImage, Measurement
from ...measurement.roi import compute_outline, get_slice_index
from ...rendering import display
from ...rendering.display import blend_overlay, build_label_lut
from ...results.result import Result

ASPECT_RATIO = 4 / 3  # width / height
ORIENTATION_MARKERS = ("RL", "RL", "AP")  # by plane: the image's left and right edges
_MARGIN_FACTOR = 1.12
_LUNG_LUT = build_label_lut(display.LUNG_COLORS)
_LESION_LUT = build_label_lut({1: display.LESION_COLOR, display.HALO_LABEL: display.HALO_COLOR})
_EFFUSION_LUT = build_label_lut(display.EFFUSION_COLORS)
_MEASUREMENT_COLOR = 255, 64, 255
_FRACTION_BITS = 4  # OpenCV takes subpixel coordinates as fixed-point numbers


class SliceRenderer:
    """Renders the slices of one plane as RGB arrays of shape (height, width, 3).

    All slices share one field of view, which contains the lungs, effusion and measurements.

    Args:
        result: Result that supplies the CT, the masks and the measurements.
        width: Image width in pixels. The height follows from `ASPECT_RATIO`.
        plane: Axis of `Scan.hu` to slice along: 0 axial, 1 coronal, 2 sagittal.
    """

    def __init__(self, result: Result, width: int = 512, plane: int = 0) -> None:
        self._result, self._size, self._plane = result, (width, round(width / ASPECT_RATIO)), plane
        self._measurements = [roi for roi in result.opinion.measures if roi.plane == plane]
        self._outlined = [(result.lungs, _LUNG_LUT)]
        if result.effusion_slices:
            self._outlined.append((result.effusion, _EFFUSION_LUT))
        step = max(1, result.scan.hu.shape[plane] // 40)
        volumes = (np.moveaxis(volume, plane, 0)[::step] for volume, _ in self._outlined)
        projection = np.max([volume.max(axis=0) for volume in volumes], axis=0)
        projection = np.ascontiguousarray(projection, np.uint8)
        x, y, columns, rows = cv2.boundingRect(projection if projection.any() else projection + 1)
        corners = [(x, y), (x + columns - 1, y + rows - 1)]
        points = np.vstack([corners, *map(self._get_polyline, self._measurements)])
        voxel_mm = np.delete(result.scan.spacing, plane)[::-1]
        width_mm = max((np.ptp(points, axis=0) + 1) * voxel_mm * (1, ASPECT_RATIO))
        self._scale = _MARGIN_FACTOR * width_mm / width / voxel_mm
        center = (points.min(axis=0) + points.max(axis=0)) / 2
        self._origin = center - self._scale * (np.array(self._size) - 1) / 2

    def render_with_masks(self, index: int) -> NDArray[np.uint8]:
        """Render slice `index` with lung and effusion outlines, lesions and measurements."""
        image = self.render_ct(index)
        lungs, lesions = (
            self._resample_mask(volume, index)
            for volume in (self._result.lungs, self._result.predictions.lesions)
        )
        lesions = ((lesions > 0) & (lungs > 0)).view(np.uint8)
        blend_overlay(image, lesions, _LESION_LUT, 0.25)
        for volume, lut in self._outlined:
            outline = display.extract_outline(self._resample_mask(volume, index))
            outline = cv2.dilate(outline, np.ones((2, 2), np.uint8))
            blend_overlay(image, outline.astype(np.uint8), lut, 1)
        blend_overlay(image, display.extract_outline_with_halo(lesions), _LESION_LUT, 1)
        for roi in (roi for roi in self._measurements if get_slice_index(roi) == index):
            polyline = (self._get_polyline(roi) - self._origin) / self._scale * 2**_FRACTION_BITS
            points = [np.rint(polyline).astype(np.int32)]
            cv2.polylines(image, points, False, _MEASUREMENT_COLOR, 2, cv2.LINE_AA, _FRACTION_BITS)
        return image

    def render_with_heatmap(self, index: int) -> NDArray[np.uint8]:
        """Render axial slice `index` with its Grad-CAM heatmap."""
        image, heatmap = self.render_ct(index), self._result.heat(indices=[index])[0]
        blend_overlay(image, self._resample(heatmap), display.build_heatmap_lut(), 0.55)
        return image

    def render_ct(self, index: int) -> NDArray[np.uint8]:
        """Render slice `index` in the lung window, without overlays."""
        hu = self._extract_slice(self._result.scan.hu, index)
        return np.dstack([self._resample(display.apply_window(hu))] * 3)

    def _extract_slice[T: np.generic](self, volume: NDArray[T], index: int) -> NDArray[T]:
        return np.ascontiguousarray(np.moveaxis(volume, self._plane, 0)[index])

    def _resample_mask(self, volume: NDArray[np.uint8], index: int) -> NDArray[np.uint8]:
        return self._resample(self._extract_slice(volume, index), cv2.INTER_NEAREST)

    def _get_polyline(self, measurement: Measurement) -> NDArray[np.floating]:
        """Return the outline as (x, y) coordinates in the slice."""
        return np.delete(compute_outline(measurement), self._plane, axis=1)[:, ::-1]

    def _resample(
        self, image: NDArray[np.uint8], interpolation: int = cv2.INTER_LINEAR
    ) -> NDArray[np.uint8]:
        flags = interpolation | cv2.WARP_INVERSE_MAP
        output_to_slice = np.column_stack([np.diag(self._scale), self._origin])
        return np.asarray(cv2.warpAffine(image, output_to_slice, self._size, flags=flags), np.uint8)


def create_renderers(
    result: Result, key_images: Iterable[KeyImage], width: int = 512
) -> dict[int, SliceRenderer]:
    """Map each plane in `key_images` to a renderer of `result` that is `width` pixels wide."""
    planes = {key_image.plane for key_image in key_images}
    return {plane: SliceRenderer(result, width, plane) for plane in planes}
