"""`Scan`: a CT volume and its geometry, in canonical orientation."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import intensity
from .errors import ScanError
from .exam import Exam
from .geometry import (
    MAX_UPRIGHT_TILT_DEGREES,
    Array,
    FloatArray,
    Grid,
    allocate_volume,
    get_view_on_grid,
    make_scaling,
    validate_affine,
)
from .orientation import CANONICAL_ORIENTATION, format_orientation_warning, get_direction_matrix
from .provenance import DicomSource, NiftiForms, SeriesInfo, append_other_series
from .resampling import resample
from .slice_index_map import SliceIndexMap


@dataclass(frozen=True, eq=False)
class Scan:
    """A CT volume in Hounsfield units (HU).

    NaN and padding become air, and a tilted grid is resampled to axial planes. An array that is
    already in canonical form is not copied.

    Args:
        hu: 3-D array of any axis order, flips and real dtype. It is stored as C-contiguous int16
            with axes running inferior, posterior and left.
        affine: 4 x 4 matrix from the indices of `hu` to RAS millimetres. It is reordered with `hu`.
        source: Path that the scan was read from.
        warnings: Messages about what was resampled, filled in, assumed or selected.
        spacing_known: False if the voxel size is an estimate.
        dicom: Source frames and exam, for a DICOM scan.
        series_choices: All CT series at `source`, best first.
        series_key: Key of the series that was opened.
        requested_series: The `series` argument of `read_scan`. With `source` it identifies a scan.
        source_grid: Voxel grid of the source file. Defaults to the grid of `hu` as passed.
        source_unit_mm: Length unit of the source file, such as 1000 for a NIfTI file in metres.
        source_forms: The qform and form codes of a NIfTI source that has both forms.
        axis_correction: 4 x 4 matrix from the file's world coordinates to the true ones, if the
            user has given the true axes.
        fingerprint_overrides: Maps a pixel hash to the `fingerprint` that saved readings use.

    Raises:
        ScanError: If `hu` and `affine` do not describe a CT volume.

    >>> import numpy as np
    >>> from napari_covid_severity.scan.sample import synthetic_scan
    >>> hu = synthetic_scan((12, 96, 80)).hu
    >>> scan = Scan(hu.T, np.diag([-4, -3, -25, 1]))  # stored as columns, rows, slices
    >>> scan.hu.shape, scan.spacing
    ((12, 96, 80), (25.0, 3.0, 4.0))
    """

    hu: Array = field(repr=False)
    affine: Array = field(repr=False)
    source: str = field(default="", repr=False)  # directories are often named after the patient
    warnings: tuple[str, ...] = ()
    spacing_known: bool = True
    dicom: DicomSource | None = field(default=None, repr=False)
    series_choices: list[SeriesInfo] = field(default_factory=list, repr=False)
    series_key: str | None = None
    requested_series: str | None = None
    source_grid: Grid | None = field(default=None, repr=False)
    source_unit_mm: float = field(default=1.0, repr=False)
    source_forms: NiftiForms | None = field(default=None, repr=False)
    axis_correction: FloatArray | None = field(default=None, repr=False)
    fingerprint_overrides: Mapping[str, str] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        hu = _validate_volume(self.hu)
        input_grid = Grid(hu.shape, validate_affine(self.affine))
        grid, warnings = input_grid.to_canonical(), tuple(self.warnings)
        if grid.shape[0] > 1 and min(grid.shape[1:]) == 1:
            raise ScanError(
                "This is a single coronal or sagittal image, and only axial slices can be graded. "
                "Open the whole series, or an axial slice."
            )
        hu = _to_canonical_hu(hu, input_grid)
        # A single slice has no neighbours to interpolate with.
        if grid.shape[0] > 1 and grid.tilt_degrees > MAX_UPRIGHT_TILT_DEGREES:
            warnings += (
                f"The slices are tilted or oblique by {grid.tilt_degrees:.1f} degrees, and were "
                "resampled to true axial planes.",
            )
            tilted_grid, grid = grid, grid.to_axis_aligned()
            hu = resample(hu, tilted_grid.affine, grid, smooth=True, fill=intensity.AIR_HU)
        object.__setattr__(self, "hu", hu)
        object.__setattr__(self, "affine", grid.affine)
        object.__setattr__(self, "warnings", warnings)
        object.__setattr__(self, "source_grid", self.source_grid or input_grid)

    @classmethod
    def of_slice(cls, hu: Array) -> "Scan":
        """Wrap one axial slice of a validated scan, skipping the checks that it might fail alone.

        Args:
            hu: Array of shape (row_count, column_count), in HU.
        """
        scan = object.__new__(cls)
        affine = np.eye(4)
        affine[:3, :3] = get_direction_matrix(CANONICAL_ORIENTATION)
        hu = np.ascontiguousarray(hu[None], np.int16)
        vars(scan).update(hu=hu, affine=affine, spacing_known=False, series_choices=[])
        return scan

    @property
    def spacing(self) -> tuple[float, float, float]:
        """Millimetres between slices, rows and columns; an estimate unless `spacing_known`."""
        slice_mm, row_mm, column_mm = self._grid.spacing.tolist()
        return slice_mm, row_mm, column_mm

    @property
    def positions_mm(self) -> FloatArray:
        """The superior coordinate of each slice's centre. It decreases with the index."""
        return _compute_slice_positions(self._grid)

    @property
    def is_single_slice(self) -> bool:
        return len(self.hu) == 1

    @property
    def exam(self) -> Exam:
        """Patient and series metadata. Empty unless the scan is DICOM."""
        return self.dicom.exam if self.dicom else Exam()

    @property
    def title(self) -> str:
        """The display name: patient and date, or else the file name."""
        return self.exam.title or Path(self.source).name or "CT"

    @cached_property
    def image_numbers(self) -> list[int] | None:
        """For each slice, the number of the nearest source image, as a PACS shows it."""
        frames = self.dicom.frames if self.dicom and self.dicom.is_axial else ()
        if len({frame.image_number for frame in frames}) < max(len(frames), 1):
            return None
        if np.abs(self._file_affine[:3, 0]).argmax() != 2:
            return None  # after `axis_correction`, the source images are not the axial planes
        if self._slice_index_map:
            frames = tuple(frames[index] for index in self._slice_index_map.plane_to_slice)
        positions = _compute_slice_positions(Grid(self.hu.shape, self._file_affine))
        frame_positions = np.linspace(frames[0].height_mm, frames[-1].height_mm, len(frames))
        return [frames[np.abs(frame_positions - z).argmin()].image_number for z in positions]

    def naming_other_series(self, why_it_failed: str) -> str:
        """Append the other series that could be opened, if any, to an error message.

        Args:
            why_it_failed: The message to extend.
        """
        return append_other_series(why_it_failed, self.series_choices, self.series_key)

    def slice_name(self, index: int) -> str:
        """Return an axial slice's display name: "image 79" as in the PACS, or else "slice 78".

        Args:
            index: Index along the first axis of `hu`.
        """
        return f"image {self.image_numbers[index]}" if self.image_numbers else f"slice {index}"

    @cached_property
    def fingerprint(self) -> str:
        """A hex hash of the shape and pixels, equal for every lossless encoding of a scan."""
        digest = hashlib.sha256(str(self.hu.shape).encode())
        digest.update(self.hu.data)
        return self.fingerprint_overrides.get(digest.hexdigest(), digest.hexdigest())

    def to_source_grid(self, volume: Array, *, smooth: bool = False) -> tuple[Array, FloatArray]:
        """Map a volume to the voxel grid of the source file.

        Args:
            volume: Array with the shape of `hu`.
            smooth: If the scan was resampled, interpolate linearly. The default is nearest
                neighbour, as masks require.

        Returns:
            The array, which is a view of `volume` if no resampling is needed, and the file's
            affine, in units of `source_unit_mm` millimetres. An unevenly spaced series has one
            plane per source slice, and the affine has the mean step.
        """
        planes = self.to_even_planes(volume, smooth=smooth)
        if self._slice_index_map:
            planes = planes.T[self._slice_index_map.slice_to_plane].T
        return planes, make_scaling(1 / self.source_unit_mm) @ self._stored_grid.affine

    def to_even_planes(self, volume: Array, *, smooth: bool = False) -> Array:
        """Map a volume to `source_grid`, which has more planes than an uneven series has slices.

        Args:
            volume: Array with the shape of `hu`.
            smooth: Interpolate linearly instead of by nearest neighbour.
        """
        if volume.shape != self.hu.shape:
            raise ValueError(f"Expected a volume of shape {self.hu.shape}, got {volume.shape}.")
        return resample(volume, self._file_affine, self._uniform_grid, smooth=smooth)

    def from_source_grid(self, volume: ArrayLike, affine: ArrayLike) -> Array:
        """Resample labels from any grid to that of `hu`, with 0 outside their extent.

        Labels on the source's voxel grid are mapped voxel for voxel, even if the program that
        wrote them used `source_qform` instead of the file's affine.

        Args:
            volume: 3-D label array.
            affine: Its 4 x 4 affine, in the source's length unit, as `to_source_grid` returns it.
        """
        to_mm, index_map = make_scaling(self.source_unit_mm), self._slice_index_map
        labels, affine_mm = _validate_volume(volume), to_mm @ validate_affine(affine)
        for source_affine in (self._stored_grid.affine, to_mm @ self.source_qform):
            view = get_view_on_grid(labels, affine_mm, Grid(self._stored_grid.shape, source_affine))
            if view is not None:
                labels = view.T[index_map.plane_to_slice].T if index_map else view
                affine_mm = self._uniform_grid.affine
                break
        grid = Grid(self.hu.shape, self._file_affine)
        return np.ascontiguousarray(resample(labels, affine_mm, grid, smooth=False))

    @property
    def source_qform(self) -> FloatArray:
        """The shear-free affine that ITK-based programs fall back to for the source file."""
        if self.source_forms and self.source_forms.qform_code > 0:
            return self.source_forms.qform
        return make_scaling(1 / self.source_unit_mm) @ self._stored_grid.remove_shear().affine

    def with_true_axes(self, code: str) -> "Scan":
        """Return a copy with a corrected orientation.

        Args:
            code: The true directions of the slice, row and column axes. "IPL" is no change.
        """
        matrix = np.eye(4)
        matrix[:3, :3] = get_direction_matrix(code) @ get_direction_matrix(CANONICAL_ORIENTATION).T
        warnings = self.warnings
        if code.upper() != CANONICAL_ORIENTATION:
            warnings += (format_orientation_warning(code),)
        return replace(self, affine=matrix @ self.affine, axis_correction=matrix, warnings=warnings)

    @property
    def _slice_index_map(self) -> SliceIndexMap | None:
        return self.dicom.slice_index_map if self.dicom else None

    @property
    def _uniform_grid(self) -> Grid:
        return self.source_grid or self._grid

    @property
    def _stored_grid(self) -> Grid:
        """`_uniform_grid` with one plane per source slice."""
        grid, index_map = self._uniform_grid, self._slice_index_map
        return grid.with_plane_count(len(index_map.positions)) if index_map else grid

    @property
    def _file_affine(self) -> FloatArray:
        """From the indices of `hu` to the file's world coordinates."""
        return self.affine if self.axis_correction is None else self.axis_correction.T @ self.affine

    @property
    def _grid(self) -> Grid:
        return Grid(self.hu.shape, self.affine)


def _compute_slice_positions(grid: Grid) -> FloatArray:
    slice_count, row_count, column_count = grid.shape
    first_mm = grid.affine[2] @ [0, (row_count - 1) / 2, (column_count - 1) / 2, 1]
    return first_mm + grid.affine[2, 0] * np.arange(slice_count)


def _validate_volume(volume: ArrayLike) -> Array:
    array = np.asarray(volume)
    if array.ndim != 3 or array.size == 0:
        raise ScanError(f"Expected a volume with 3 dimensions, got one of shape {array.shape}.")
    if array.dtype.kind not in "biuf":
        raise ScanError(f"Expected one real number for each voxel, got values of {array.dtype}.")
    return array


def _to_canonical_hu(volume: Array, grid: Grid) -> NDArray[np.int16]:
    """Return validated HU in canonical axis order, without modifying `volume`."""
    hu = resample(volume, grid.affine, grid.to_canonical(), smooth=False)
    is_int16 = hu.dtype == np.int16 and hu.flags.c_contiguous
    if needs_copy := not is_int16 or hu.min() < intensity.PADDING_THRESHOLD_HU:
        planes, (hu, _) = hu, allocate_volume(grid)
        for index, plane in enumerate(planes):
            hu[index] = intensity.to_int16(plane)
    if (intensity_type := intensity.classify_volume(hu)) is not intensity.IntensityType.HOUNSFIELD:
        raise intensity.make_intensity_error(intensity_type)
    if needs_copy:
        intensity.replace_padding_with_air(hu)
    return hu
