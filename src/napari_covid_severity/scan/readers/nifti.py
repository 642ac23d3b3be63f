"""Reader for NIfTI-1, NIfTI-2 and Analyze. It streams the voxels, so only one copy is in memory."""

import math
import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np
from isal.igzip import IGzipFile
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header

from ..errors import ScanError, make_corruption_error, translate_parser_errors
from ..files import SourceFile
from ..geometry import Array, FloatArray, check_size
from ..provenance import NiftiForms
from .base import SiblingFinder, VolumeReader, make_multi_volume_error, make_non_scalar_error

SUBJECT = "The NIfTI file"
MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # codes for metres and microns; any other is millimetres
SLAB_VOXEL_COUNT = 2**20
MAX_GZIP_RATIO = 1032


class NiftiReader(VolumeReader):
    """A NIfTI or Analyze volume.

    Args:
        file: A single-file volume, or either file of a .hdr/.img pair.
        find_sibling: Locates the other file of a pair.
    """

    def __init__(self, file: SourceFile, find_sibling: SiblingFinder) -> None:
        header_file = _find_pair_file(file, find_sibling, ".hdr")
        self._data_file = _find_pair_file(file, find_sibling, ".img")
        with translate_parser_errors(SUBJECT):
            header = self._header = _read_header(header_file)
            is_nifti = header["magic"].item().startswith(b"n")
            super().__init__(SUBJECT if is_nifti else "The Analyze file", _get_shape(header))
            if header.get_data_dtype().kind not in "iuf":
                raise make_non_scalar_error()
            self._offset = header.get_data_offset()
            if self._data_file == header_file:
                self._offset = max(self._offset, header.single_vox_offset)
            pixdim = header["pixdim"]
            pixdim[0] = -1 if pixdim[0] < 0 else 1  # the standard treats a qfac of 0 as 1
            if self.shape[2] == 1 and not pixdim[3] > 0:
                pixdim[3] = 1
            self.spacing = np.abs(pixdim[1:4]).tolist()
            self.unit_mm = MM_PER_UNIT.get(int(header["xyzt_units"]) & 7, 1.0)
            if is_nifti:  # Analyze has no sform or qform
                self.affines, self.nifti_forms = _get_forms(header)

    def iter_slabs(self) -> Iterator[Array]:
        header, (width, height, depth) = self._header, self.shape
        dtype = header.get_data_dtype()
        slope, intercept = float(header["scl_slope"]), float(np.nan_to_num(header["scl_inter"]))
        is_scaled = math.isfinite(slope) and slope != 0 and (slope, intercept) != (1, 0)
        plane_bytes = width * height * dtype.itemsize
        slab_depth = max(1, SLAB_VOXEL_COUNT // (width * height))
        with _open_stream(self._data_file) as stream:
            max_ratio = MAX_GZIP_RATIO if isinstance(stream, IGzipFile) else 1
            if self._offset + plane_bytes * depth > self._data_file.size * max_ratio:
                raise make_corruption_error(self.subject)
            stream.seek(self._offset)
            for start in range(0, depth, slab_depth):
                plane_count = min(slab_depth, depth - start)
                slab = np.frombuffer(stream.read(plane_bytes * plane_count), dtype)
                slab = slab.reshape(plane_count, height, width).T
                yield slab * slope + intercept if is_scaled else slab
            while stream.read(2**20):  # gzip verifies its checksum only at the end
                pass


def _find_pair_file(file: SourceFile, find_sibling: SiblingFinder, extension: str) -> SourceFile:
    """Return the ".hdr" or ".img" file of a pair. A single-file volume is both."""
    match = re.fullmatch(r"(.*)(\.hdr|\.img)(\.gz|)", file.logical_path.name, re.IGNORECASE)
    if match is None:
        return file
    stem, opened_extension, gzip_suffix = match.groups()
    name = stem + (extension.upper() if opened_extension.isupper() else extension)
    for suffix in (gzip_suffix, "", ".gz"):
        if sibling := find_sibling(name + suffix):
            return sibling
    raise ScanError(
        f"The {extension} file of this NIfTI or Analyze pair is missing. Put both in one folder."
    )


@contextmanager
def _open_stream(file: SourceFile) -> Generator[BinaryIO | IGzipFile]:
    with file.open() as raw:
        is_compressed = raw.read(2) == b"\x1f\x8b"
        raw.seek(0)
        if file.logical_path.suffix.lower() == ".gz" and not is_compressed:
            raise ScanError(
                "The file is named .gz but is not gzip-compressed. If it was decompressed on "
                "download, remove .gz from its name; if not, download it again."
            )
        yield IGzipFile(fileobj=raw) if is_compressed else raw


def _read_header(file: SourceFile) -> Nifti1Header:
    with _open_stream(file) as stream:
        data = stream.read(Nifti2Header.sizeof_hdr)
    for header_class in (Nifti1Header, Nifti2Header):
        size = header_class.sizeof_hdr
        if size in (int.from_bytes(data[:4], "little"), int.from_bytes(data[:4], "big")):
            # With check=True, nibabel would repair a corrupt header with an invented geometry.
            return header_class(data[:size], check=False)
    raise ScanError(
        "This is not a NIfTI file, despite its name. It may be damaged, or a failed download: "
        "fetch it again."
    )


def _get_shape(header: Nifti1Header) -> tuple[int, ...]:
    shape = header.get_data_shape()
    if len(shape) < 2 or min(shape) < 1:
        raise make_corruption_error(SUBJECT)
    check_size(shape[:3])
    if (volume_count := math.prod(shape[3:])) != 1:
        raise make_multi_volume_error(volume_count)
    return (*shape, 1)[:3]


def _get_forms(header: Nifti1Header) -> tuple[list[FloatArray], NiftiForms | None]:
    """Return the sform and qform, each if set, and a `NiftiForms` if both are."""
    sform_code, qform_code = int(header["sform_code"]), int(header["qform_code"])
    affines = [header.get_sform()] if sform_code > 0 else []
    if qform_code > 0 and (not affines or header["pixdim"][1:4].min() > 0):
        affines.append(header.get_qform())
    return affines, NiftiForms(affines[1], qform_code, sform_code) if len(affines) == 2 else None
