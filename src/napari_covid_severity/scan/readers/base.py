"""The interface that all volume readers implement."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import intensity
from ..errors import ScanError, translate_parser_errors
from ..files import SourceFile
from ..geometry import Array, FloatArray, Grid, allocate_volume, validate_affine
from ..heuristics import shows_lung_window
from ..intensity import CT_INTENSITY_TYPES, IntensityType, classify_sample
from ..provenance import NiftiForms

type SiblingFinder = Callable[[str], SourceFile | None]  # resolves a name relative to a header


class NotCtError(ScanError):
    """The file is valid, but does not contain one CT scan."""


def make_multi_volume_error(volume_count: int) -> NotCtError:
    """Build the error for a 4-D file that contains `volume_count` volumes."""
    return NotCtError(
        f"This file is 4-D: it holds {volume_count} volumes, such as time points or channels. Save "
        "the one to be graded as a file of its own."
    )


def make_non_scalar_error() -> NotCtError:
    """Build the error for a file whose voxels are not real scalars."""
    return NotCtError(
        "The file holds colours or complex numbers, not Hounsfield units (HU). Open the original "
        "CT instead."
    )


class Segment(NamedTuple):
    """A named segment of a 3D Slicer segmentation. `read_mask` returns its voxels."""

    name: str
    read_mask: Callable[[], NDArray[np.bool_]]


@dataclass(eq=False)
class VolumeReader(ABC):
    """A volume file whose header has been parsed. Voxels are read on demand.

    Attributes:
        subject: Start of an error message, such as "The NIfTI file".
        shape: Size-checked shape in the file's axis order; the first axis varies fastest.
        affines: The file's index-to-RAS matrices, in its length unit and in order of precedence.
        spacing: Voxel size along each axis, for a file without `affines`.
        unit_mm: The file's length unit, in millimetres.
        nifti_forms: The qform and form codes of a NIfTI file that has both forms.
        segments: The named segments of a 3D Slicer segmentation.
        is_image_stack: Whether the source is 2-D images, which have no geometry.
    """

    subject: str
    shape: tuple[int, ...]
    affines: Sequence[FloatArray] = ()
    spacing: Sequence[float] = (1.0, 1.0, 1.0)
    unit_mm: float = 1.0
    nifti_forms: NiftiForms | None = None
    segments: Sequence[Segment] = ()
    is_image_stack: bool = False

    @abstractmethod
    def iter_slabs(self) -> Iterator[Array]:
        """Yield the voxel values in consecutive slabs along the last axis."""

    def read_voxels(self, grid: Grid) -> tuple[NDArray[np.int16], int]:
        """Read the whole volume.

        Args:
            grid: Geometry of the voxels, in the file's axis order.

        Returns:
            The volume in canonical axis order, and the offset that was added to fit it in int16.
        """
        with translate_parser_errors(self.subject):
            slabs = self.iter_slabs()
            first_slab = next(slabs)  # rejects a truncated file before the volume is allocated
            volume, file_view = allocate_volume(grid)
            shift, start = intensity.get_int16_shift(first_slab), 0
            for slab in chain([first_slab], slabs):
                file_view[..., start : start + slab.shape[2]] = intensity.to_int16(slab, shift)
                start += slab.shape[2]
        return volume, shift

    def classify_intensities(self) -> IntensityType:
        """Classify the voxel values. In a corrupt file, use the slabs that can be read."""
        samples: list[NDArray[np.int32]] = []
        try:
            with translate_parser_errors(self.subject):
                for count, slab in enumerate(self.iter_slabs(), start=1):
                    values = intensity.to_int16(slab.T, intensity.get_int16_shift(slab))
                    samples.append(intensity.sample_voxels(values)[::7].copy())
                    # Most CT is recognised from its first slabs, which saves decompressing it all.
                    if count == 4 and classify_sample(np.hstack(samples)) in CT_INTENSITY_TYPES:
                        break
        except ScanError:
            if not samples:
                raise
        return classify_sample(np.hstack(samples))

    def contains_ct(self) -> bool:
        """Return whether the values look like CT. An 8-bit volume must also resemble a chest."""
        if (intensity_type := self.classify_intensities()) is not IntensityType.EIGHT_BIT:
            return intensity_type in CT_INTENSITY_TYPES
        affine = validate_affine(self.affines[0]) if self.affines else np.eye(4)
        volume, _ = self.read_voxels(Grid(self.shape, affine))
        return any(map(shows_lung_window, volume[get_lung_slice_indices(len(volume))]))


def get_lung_slice_indices(slice_count: int) -> list[int]:
    """Return up to three indices that likely show lung in a chest scan of `slice_count` slices."""
    return sorted({slice_count * tenths // 10 for tenths in (3, 5, 7)})
