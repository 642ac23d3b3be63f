"""Reader for NRRD and MetaImage, using SimpleITK.

ITK follows a header's data path to any file, can crash on an invalid header, and opens neither
archives nor, on Windows, non-ASCII paths. It therefore reads a temporary copy: a sanitized header,
and the decompressed voxel data.
"""

import math
import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

import numpy as np
import SimpleITK
from isal import isal_zlib
from numpy.typing import NDArray

from ..errors import ScanError, make_corruption_error, translate_parser_errors
from ..files import SourceFile
from ..formats import Format
from ..geometry import Array, check_size
from ..orientation import get_direction_matrix, is_orientation_code
from .base import (
    Segment,
    SiblingFinder,
    VolumeReader,
    make_multi_volume_error,
    make_non_scalar_error,
)
from .itk_header import ItkHeader, read_itk_header

_CHUNK_SIZE = 2**20
_MM_PER_UNIT = {"m": 1000.0, "cm": 10.0, "um": 0.001, "micron": 0.001, "microns": 0.001}
_OPPOSITE_DIRECTIONS = str.maketrans("RLAPSI", "LRPAIS")  # MetaImage names where each axis starts


class ItkReader(VolumeReader):
    """A NRRD or MetaImage volume.

    Args:
        file: The header file, which may also contain the voxels.
        find_sibling: Locates a separate data file.
        file_format: `Format.NRRD` or `Format.METAIMAGE`.
        as_mask: Accept the layered 4-D volumes of 3D Slicer segmentations.
    """

    def __init__(
        self, file: SourceFile, find_sibling: SiblingFinder, file_format: Format, *, as_mask: bool
    ) -> None:
        header = self._header = read_itk_header(file, file_format)
        self._data_file = _find_data_file(file, header, find_sibling)
        with translate_parser_errors(header.subject):
            sizes = header.sizes
            # Slicer stores overlapping segments in layers along an extra first axis.
            is_layered = as_mask and len(sizes) == 4 and "Segment0_Layer" in header.metadata
            self._layer_count = sizes.pop(0) if is_layered else 1
            check_size((*sizes, self._layer_count))
            if int(header.fields.get("elementnumberofchannels", 1)) != 1:
                raise make_non_scalar_error()
            if math.prod(sizes[3:]) != 1:
                raise make_multi_volume_error(min(sizes))
            super().__init__(header.subject, (*sizes, 1)[:3])
            with self._open_copy(with_voxels=False) as reader:
                reader.ReadImageInformation()
            if reader.GetNumberOfComponents() != self._layer_count:
                raise make_non_scalar_error()
            self._load_geometry(reader)
            self.segments = list(self._iter_segments())

    def iter_slabs(self) -> Iterator[Array]:
        slab_depth = max(1, _CHUNK_SIZE // (self.shape[0] * self.shape[1]))
        for start in range(0, self.shape[2], slab_depth):
            yield self._get_voxels()[..., start : start + slab_depth].max(axis=0)

    def _get_voxels(self) -> Array:
        """Return a view of ITK's buffer, indexed [layer, x, y, z]."""
        voxels = SimpleITK.GetArrayViewFromImage(self._image)
        return voxels.reshape(*self.shape[::-1], self._layer_count).T

    @cached_property
    def _image(self) -> SimpleITK.Image:
        with translate_parser_errors(self.subject), self._open_copy(with_voxels=True) as reader:
            return reader.Execute()

    def _load_geometry(self, reader: SimpleITK.ImageFileReader) -> None:
        fields = self._header.fields
        self.spacing = (*reader.GetSpacing(), 1.0)[:3]
        unit = next(iter(re.findall(r"\w+", fields.get("spaceunits", ""))), "mm")
        self.unit_mm = _MM_PER_UNIT.get(unit, 1.0)
        # ITK reports LPS for a file without an orientation, so check the header itself.
        has_orientation = fields.keys() & {"transformmatrix", "rotation", "orientation"} or (
            "spacedirections" in fields and self._header.anatomical_space
        )
        if not has_orientation or (ndim := reader.GetDimension()) < 3:
            return
        cosines = np.reshape(reader.GetDirection(), (ndim, ndim))[:3, :3]
        affine = np.eye(4)
        space_to_ras = get_direction_matrix(self._header.anatomical_space or "LPS")
        affine[:3] = space_to_ras @ np.c_[cosines * self.spacing, reader.GetOrigin()[:3]]
        self.affines = [affine]
        # Some programs write an identity matrix with an AnatomicalOrientation, which ITK ignores.
        code = fields.get("anatomicalorientation", "").translate(_OPPOSITE_DIRECTIONS)
        if is_orientation_code(code) and code != "LPS" and np.allclose(cosines, np.eye(3)):
            self.affines = [affine, code_affine := affine.copy()]
            code_affine[:3, :3] = get_direction_matrix(code) * self.spacing

    def _iter_segments(self) -> Iterator[Segment]:
        metadata = self._header.metadata
        for key, name in metadata.items():
            if match := re.fullmatch(r"(Segment\d+_)Name", key):
                layer, label = (metadata.get(match[1] + field) for field in ("Layer", "LabelValue"))
                if label and int(layer or 0) < self._layer_count:
                    yield Segment(name, partial(self._read_segment, int(layer or 0), int(label)))

    def _read_segment(self, layer: int, label: int) -> NDArray[np.bool_]:
        return self._get_voxels()[layer] == label

    @contextmanager
    def _open_copy(self, *, with_voxels: bool) -> Generator[SimpleITK.ImageFileReader]:
        is_nrrd = self._header.file_format is Format.NRRD
        with TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            header_path = Path(directory, "copy.nhdr" if is_nrrd else "copy.mhd")
            header_path.write_bytes(self._header.sanitize("voxels"))
            with Path(directory, "voxels").open("wb") as output:
                if with_voxels:
                    self._copy_voxels(output)
            reader = SimpleITK.ImageFileReader()
            reader.SetImageIO("NrrdImageIO" if is_nrrd else "MetaImageIO")
            reader.SetFileName(str(header_path))
            try:
                yield reader
            finally:  # after a failure ITK keeps the file open, and Windows cannot delete it
                Path(directory, "voxels").write_bytes(b"")

    def _copy_voxels(self, output: BinaryIO) -> None:
        # 32 bytes per voxel allows for ASCII encodings.
        max_bytes = 32 * math.prod(self.shape) * self._layer_count + _CHUNK_SIZE
        with self._data_file.open() as stream:
            stream.seek(0 if self._header.data_file else self._header.byte_count)
            chunks = iter(partial(stream.read, _CHUNK_SIZE), b"")
            for chunk in self._inflate_chunks(chunks) if self._header.is_compressed else chunks:
                output.write(chunk)
                if output.tell() > max_bytes:
                    raise make_corruption_error(self.subject)

    def _inflate_chunks(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """ITK's own decompression does not detect a truncated stream or a checksum mismatch."""
        inflater = isal_zlib.decompressobj(32 + isal_zlib.MAX_WBITS)  # gzip or zlib
        for chunk in chunks:
            while data := inflater.decompress(chunk, 16 * _CHUNK_SIZE):
                yield data
                chunk = inflater.unconsumed_tail
            if inflater.eof:
                return
        raise make_corruption_error(self.subject)


def _find_data_file(file: SourceFile, header: ItkHeader, find_sibling: SiblingFinder) -> SourceFile:
    if header.data_file is None:
        return file
    if data_file := find_sibling(header.data_file):
        return data_file
    if header.data_file.upper().startswith("LIST") or re.search(r"%\d*d", header.data_file):
        raise ScanError(
            "The header splits its voxels over a list of files, which is not supported. Save the "
            "scan as one .nrrd or .mha file."
        )
    raise ScanError(
        "The data file that this header names is missing, or lies outside the header's folder. Put "
        "both in one folder, and name it without a path."
    )
