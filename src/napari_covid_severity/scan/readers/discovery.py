"""Discovery of the non-DICOM scan in a file, directory or archive."""

import os
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath

from ...filesystem import path_exists
from .. import formats
from ..archives import ARCHIVE_EXTENSIONS, is_archive
from ..dicom.preamble import has_dicom_prefix, read_prefix
from ..errors import ScanError
from ..files import SourceFile, open_files
from ..formats import Format, detect_format, get_stem, make_unsupported_format_error
from ..intensity import IntensityType
from .base import NotCtError, VolumeReader
from .itk_header import ITK_SUBJECTS, read_itk_header

# Extensions of files that may contain a whole scan.
SCAN_EXTENSIONS = formats.SUPPORTED_EXTENSIONS + ARCHIVE_EXTENSIONS + formats.UNSUPPORTED_EXTENSIONS
_PAIR_DATA_EXTENSIONS = (".img", ".img.gz")

type _FilesByPath = Mapping[PurePath, SourceFile]


@dataclass(frozen=True)
class ScanFiles:
    """The non-DICOM image data at a path.

    Attributes:
        volumes: The volume files, each with its format.
        images: The PNG, JPEG, BMP and TIFF files.
        members: All files by logical path, for resolving a header's data file in an archive.
    """

    volumes: Mapping[SourceFile, Format]
    images: Sequence[SourceFile]
    members: _FilesByPath

    def open(self, *, as_mask: bool = False) -> VolumeReader:
        """Parse the header of the only volume or, if there is none, of the image stack.

        Args:
            as_mask: Read label values. Otherwise, masks among several files are skipped.
        """
        accepts_masks = as_mask or len(self.volumes) + len(self.images) == 1
        candidates = (file for file in self.volumes if accepts_masks or not self._is_mask(file))
        match list(islice(candidates, 2)):
            case [file]:
                return self._open_volume(file, as_mask)
            case [] if self.images:
                from .image_stack import ImageStackReader

                return ImageStackReader(self.images, as_mask=as_mask)
            case []:
                raise NotCtError("There are only masks here, and no CT. Open the scan itself.")
        raise NotCtError(
            f"There are {len(self.volumes)} volumes here. Open one of them, or grade each with "
            "--cohort."
        )

    def _is_mask(self, file: SourceFile) -> bool:
        with suppress(ScanError):  # a corrupt file may be the intended scan
            return self._open_volume(file, True).classify_intensities() is IntensityType.MASK
        return False

    def _open_volume(self, file: SourceFile, as_mask: bool) -> VolumeReader:
        find_sibling, file_format = partial(_find_sibling, file, self.members), self.volumes[file]
        if file_format in ITK_SUBJECTS:
            from .itk import ItkReader

            return ItkReader(file, find_sibling, file_format, as_mask=as_mask)
        from .nifti import NiftiReader

        return NiftiReader(file, find_sibling)


@contextmanager
def open_scan_files(path: Path) -> Generator[ScanFiles | None]:
    """Yield the non-DICOM image data at `path`, or None if the DICOM reader should handle it.

    Raises:
        ScanError: If `path` does not exist or has a format that is known to be unsupported.
    """
    if not path.is_dir():
        if not (path_exists(path) and path.is_file()):
            raise ScanError(
                "There is no file or folder at this path. Check the name, and try again."
            )
        # A DICOM file can have any extension, including .img.
        is_dicom = has_dicom_prefix(prefix := read_prefix(path))
        if not is_dicom and (file_format := detect_format(path.name, prefix)):
            yield _group_files({SourceFile(path): file_format}, {})
            return
        if not is_dicom and (error := make_unsupported_format_error(path.name, prefix)):
            raise error
        if not is_archive(path):
            yield None
            return
    with open_files(path) as (files, _):
        if scan_files := _find_scan_files(files):
            yield scan_files
    if not scan_files:
        yield None


def find_data_files(path: Path) -> list[Path]:
    """Return the separate files that hold the voxels of the header file at `path`."""
    file_format, names = detect_format(path.name), []
    if path.name.lower().endswith((".hdr", ".hdr.gz")):
        names = [get_stem(path.name) + e for x in _PAIR_DATA_EXTENSIONS for e in (x, x.upper())]
    elif file_format and file_format in ITK_SUBJECTS:
        with suppress(ScanError):  # `read_scan` reports the cause later
            names = [read_itk_header(SourceFile(path), file_format).data_file or ""]
    return [file.path for name in names if (file := _find_sibling(SourceFile(path), {}, name))]


def exclude_data_files(paths: Collection[Path]) -> list[Path]:
    """Return `paths` sorted, without the data files of the headers among them."""
    return sorted(set(paths).difference(*map(find_data_files, paths)))


def _find_scan_files(files: Iterator[SourceFile]) -> ScanFiles | None:
    from ..dicom.headers import read_header
    from ..dicom.records import SkippedFile, SkipReason

    members: dict[PurePath, SourceFile] = {}
    for file in files:
        header = read_header(file)
        if not isinstance(header, SkippedFile) or header.reason is not SkipReason.NOT_DICOM:
            return None
        members[file.logical_path] = file
    names = {str(path).lower() for path in members}
    format_by_file = {
        file: file_format
        for path, file in members.items()
        if (file_format := detect_format(path.name))
        if path.name[0] != "." and not _is_pair_data_file(path, names)
    }
    if format_by_file:
        return _group_files(format_by_file, members)
    for path in members:
        if error := make_unsupported_format_error(path.name, subject="There is no DICOM here, but"):
            raise error
    return None


def _group_files(format_by_file: Mapping[SourceFile, Format], members: _FilesByPath) -> ScanFiles:
    images = [file for file in format_by_file if format_by_file[file] in formats.IMAGE_FORMATS]
    volumes = {file: f for file, f in format_by_file.items() if f not in formats.IMAGE_FORMATS}
    return ScanFiles(volumes, images, members)


def _is_pair_data_file(path: PurePath, lower_case_names: set[str]) -> bool:
    header = f"{path.parent / get_stem(path.name)}.hdr".lower()
    has_header = header in lower_case_names or f"{header}.gz" in lower_case_names
    return has_header and path.name.lower().endswith(_PAIR_DATA_EXTENSIONS)


def _find_sibling(header: SourceFile, members: _FilesByPath, name: str) -> SourceFile | None:
    """Resolve `name` within the header's directory, rejecting path traversal and outward links."""
    relative_path = PureWindowsPath(name)  # accepts both separators
    if relative_path.anchor or ".." in relative_path.parts:
        return None
    if header.member is not None:
        return members.get(PurePosixPath(header.member).parent.joinpath(*relative_path.parts))
    directory = header.path.parent
    path = directory.joinpath(*relative_path.parts)
    if not os.path.isfile(path):  # noqa: PTH113, never raises
        return None
    # If the header is a symlink too, as under git-annex, outward links are expected.
    is_inside = header.path.is_symlink() or path.resolve().is_relative_to(directory.resolve())
    return SourceFile(path) if is_inside else None
