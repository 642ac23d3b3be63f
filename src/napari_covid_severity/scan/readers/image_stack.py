"""Reader for axial slices stored as 2-D images, with the patient's right on the left.

The EXIF or TIFF orientation of each image is applied.
"""

import math
import re
import warnings
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, cast

import numpy as np
from PIL import Image, ImageOps

from .. import intensity
from ..errors import ScanError, make_corruption_error, translate_parser_errors
from ..files import SourceFile
from ..formats import IMAGE_FORMATS, Format, detect_format
from ..geometry import Array, check_size
from ..heuristics import shows_lung_window
from ..intensity import IntensityType
from .base import (
    NotCtError,
    VolumeReader,
    get_lung_slice_indices,
    make_multi_volume_error,
    make_non_scalar_error,
)

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage

MAX_CHANNEL_DIFFERENCE = 24  # grey levels; JPEG and screenshots introduce a slight tint
MAX_COLOURED_FRACTION = 0.05  # allows for arrows and text
# Slices 10 mm apart correlate at 0.83 or more, and slices of two patients typically at 0.4.
MIN_CORRELATION = 0.7
MIN_STACK_SIZE = 8
LUNG_HU_RANGE, MIN_LUNG_FRACTION = (-930, -500), 0.03
_ADVICE = "Open one of them, or grade each with --cohort."
SUBJECT = "The image"
MAX_PIXEL_COUNT = 8192 * 8192
_TOO_LARGE = "The image is too large: the limit is 8192 x 8192 pixels. Open the DICOM files."
_WHITE_IS_ZERO, _PALETTE = 0, 3  # values of the TIFF tag PhotometricInterpretation


class PageReader(Protocol):
    """An open image file with `count` pages, the first of `size` (width, height)."""

    size: tuple[int, int]
    count: int

    def read(self, index: int, as_mask: bool) -> Array:
        """Decode a page to an array of shape (height, width) or, for RGB, (height, width, 3).

        Args:
            index: Page index.
            as_mask: Return stored values, such as palette indices, instead of display colours.
        """
        ...


@contextmanager
def open_pages(file: SourceFile) -> Generator[PageReader]:
    """Open `file`, a PNG, JPEG, BMP or TIFF."""
    with translate_parser_errors(SUBJECT), file.open() as stream:
        is_tiff = detect_format("", stream.read(4)) is Format.TIFF
        stream.seek(0)
        if is_tiff:
            from tifffile import TiffFile

            with TiffFile(stream, name="image.tif") as tiff:
                yield _TiffReader(tiff)
            return
        try:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                image = Image.open(stream, formats=["PNG", "JPEG", "BMP"])
        except Image.DecompressionBombError as error:
            raise ScanError(_TOO_LARGE) from error
        yield _PillowReader(image)


def _check_pixel_count(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MAX_PIXEL_COUNT:
        raise ScanError(_TOO_LARGE)


class _PillowReader:
    count = 1

    def __init__(self, image: Image.Image) -> None:
        _check_pixel_count(image.size)
        self._is_lossy = image.format in ("JPEG", "MPO")
        self._image = ImageOps.exif_transpose(image)
        self.size = self._image.size

    def read(self, index: int, as_mask: bool) -> Array:
        if as_mask and self._is_lossy:
            raise ScanError("A JPEG blurs a mask's labels. Save the mask as PNG.")
        if self._image.mode.startswith("I") or (as_mask and self._image.mode in ("L", "P")):
            return np.array(self._image)
        composite = Image.new("RGBA", self.size, "black")
        composite.alpha_composite(self._image.convert("RGBA"))
        return np.asarray(composite)[..., :3]


class _TiffReader:
    def __init__(self, tiff: "TiffFile") -> None:
        pages = cast("list[TiffPage]", list(tiff.pages))
        self._pages = [page for page in pages if not page.is_reduced]  # skip thumbnails
        # tifffile treats an offset to a truncated page as the end, so check for the terminator.
        tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
        if not self._pages or tiff.filehandle.read(4) != bytes(4):
            raise make_corruption_error(SUBJECT)
        self.count, page = len(self._pages), self._pages[0]
        imagej_metadata = tiff.imagej_metadata or {}
        sizes = [imagej_metadata.get(axis, 1) for axis in ("slices", "frames", "channels")]
        if (volume_count := math.prod(sizes) // max(sizes)) > 1:
            raise make_multi_volume_error(volume_count)
        if imagej_metadata.get("images", 1) > self.count:
            raise ScanError("The TIFF lists only its first page. Save the stack as NIfTI or NRRD.")
        width, height = page.imagewidth, page.imagelength
        self.size = (height, width) if page.tags.valueof("Orientation", 1) > 4 else (width, height)

    def read(self, index: int, as_mask: bool) -> Array:
        page = self._pages[index]
        _check_pixel_count((page.imagewidth, page.imagelength, page.imagedepth))
        if page.samplesperpixel > 4 or page.dtype is None or page.dtype.kind not in "biuf":
            raise make_non_scalar_error()
        plane = page.asarray(fillvalue=0)
        # tifffile pads a truncated strip with `fillvalue`, and only logs a warning.
        if not page.is_contiguous and plane.tobytes() != page.asarray(fillvalue=1).tobytes():
            raise make_corruption_error(SUBJECT)
        if "S" in page.axes:
            plane = np.moveaxis(plane, page.axes.index("S"), -1)
            plane = plane[..., :3] if plane.shape[-1] > 2 else plane[..., 0]
        if page.photometric == _PALETTE and not as_mask:
            if page.colormap is None:
                raise make_corruption_error(SUBJECT)
            plane = (page.colormap >> 8).astype(np.uint8).T[plane]
        elif page.photometric == _WHITE_IS_ZERO and plane.dtype == np.uint8 and not as_mask:
            plane = ~plane
        code = page.tags.valueof("Orientation", 1)
        plane = plane.swapaxes(0, 1) if code > 4 else plane
        return plane[:: -1 if code in (3, 4, 7, 8) else 1, :: -1 if code in (2, 3, 6, 7) else 1]


class ImageStackReader(VolumeReader):
    """A single image, a multi-page TIFF, or a series of numbered image files.

    Args:
        files: The image files, in any order.
        as_mask: Read palette indices instead of colours, and skip the similarity check.
    """

    def __init__(self, files: Sequence[SourceFile], *, as_mask: bool = False) -> None:
        self._files, self._as_mask = _sort_by_number(files), as_mask
        with open_pages(self._files[0]) as pages:
            self._is_single_file = len(files) == 1
            check_size(shape := (*pages.size, pages.count if self._is_single_file else len(files)))
        super().__init__(SUBJECT, shape, is_image_stack=True)

    def iter_slabs(self) -> Iterator[Array]:
        planes = self._iter_planes(range(self.shape[2]))
        for plane in planes if self._as_mask else _check_correlation(planes):
            yield plane.T[..., np.newaxis]

    def contains_ct(self) -> bool:
        """Return whether a slice resembles a chest. A camera's histogram can match that of CT."""
        for plane in self._iter_planes(get_lung_slice_indices(self.shape[2])):
            grey = intensity.to_int16(plane, intensity.get_int16_shift(plane))
            intensity_type = intensity.classify_volume(grey[np.newaxis])
            if intensity_type in intensity.CT_INTENSITY_TYPES:
                hu = grey + (intensity.AIR_HU if intensity_type is IntensityType.OFFSET else 0)
                if np.mean((hu > LUNG_HU_RANGE[0]) & (hu < LUNG_HU_RANGE[1])) < MIN_LUNG_FRACTION:
                    continue
                grey = np.interp(hu, intensity.LUNG_WINDOW, [0, 255])
            elif intensity_type is not IntensityType.EIGHT_BIT:
                continue
            if shows_lung_window(grey):
                return True
        return False

    def check_neighbour_correlation(self) -> None:
        """Raise `NotCtError` unless the adjacent images in an evenly spaced sample are similar."""
        for index in np.linspace(0, self.shape[2] - 2, MIN_STACK_SIZE - 1).astype(int).tolist():
            list(_check_correlation(self._iter_planes([index, index + 1])))

    def _iter_planes(self, indices: Iterable[int]) -> Iterator[Array]:
        if self._is_single_file:
            with open_pages(self._files[0]) as pages:
                yield from (self._read_grey(pages, index) for index in indices)
            return
        for index in indices:
            with open_pages(self._files[index]) as pages:
                if pages.count > 1:
                    raise NotCtError(f"There are several TIFF stacks here. {_ADVICE}")
                yield self._read_grey(pages, 0)

    def _read_grey(self, pages: PageReader, index: int) -> Array:
        plane = pages.read(index, self._as_mask)
        if plane.shape[:2] != self.shape[1::-1]:
            raise NotCtError(f"The images differ in size, so they are not one scan. {_ADVICE}")
        if plane.ndim == 2:
            return plane
        if self._as_mask:
            return plane.max(axis=2)
        is_coloured = np.ptp(plane[::2, ::2], axis=2) > MAX_CHANNEL_DIFFERENCE
        if is_coloured.mean() > MAX_COLOURED_FRACTION:
            raise NotCtError(
                "This is a colour image, not a CT slice. Open the DICOM files, or a greyscale "
                "image of one slice in a lung window."
            )
        if plane.dtype != np.uint8:
            return plane[..., 1]
        return np.asarray(Image.fromarray(plane).convert("L"))


def is_image_stack(paths: Collection[Path]) -> bool:
    """Return whether `paths` are the slices of one scan, by their names and a sample of them."""
    are_images = all(detect_format(path.name) in IMAGE_FORMATS for path in paths)
    if are_images and len(paths) >= MIN_STACK_SIZE:
        with suppress(ScanError):
            ImageStackReader([*map(SourceFile, paths)]).check_neighbour_correlation()
            return True
    return False


def _sort_by_number(files: Sequence[SourceFile]) -> list[SourceFile]:
    """Sort numerically, so that 2.png precedes 10.png, and check that they form one series."""
    paths = {file: file.logical_path for file in files}
    if len({(path.parent, re.sub(r"\d+", "0", path.name)) for path in paths.values()}) > 1:
        raise NotCtError(f"The images here are not one numbered series. {_ADVICE}")
    numbers = {file: [*map(int, re.findall(r"\d+", paths[file].name))] for file in files}
    sorted_files = sorted(files, key=numbers.__getitem__)
    columns = zip(*map(numbers.__getitem__, sorted_files), strict=True)
    slice_numbers = next((column for column in columns if len({*column}) > 1), ())
    steps = [second - first for first, second in pairwise(slice_numbers)] or [1]
    if not 0 < max(steps) <= 2 * min(steps):
        raise NotCtError(
            "The image numbers have a gap or a repeat, so slices are missing or are from several "
            f"scans. Number one scan's slices in order. {_ADVICE}"
        )
    return sorted_files


def _check_correlation(planes: Iterable[Array]) -> Iterator[Array]:
    """Yield `planes`, raising `NotCtError` if one does not correlate with its predecessor."""
    previous = np.zeros(1)  # a constant image may be adjacent to any other
    for plane in planes:
        image = Image.fromarray(np.nan_to_num(plane.astype(np.float32), posinf=0, neginf=0))
        current = np.asarray(image.resize((32, 32), Image.Resampling.BOX)).ravel()
        are_comparable = np.ptp(current) and np.ptp(previous)
        if are_comparable and np.corrcoef(current, previous)[0, 1] < MIN_CORRELATION:
            raise NotCtError(f"The images do not follow one another as CT slices do. {_ADVICE}")
        previous = current
        yield plane
