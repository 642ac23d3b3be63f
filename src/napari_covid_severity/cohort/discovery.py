"""Discovery of a cohort's scans: volumes, archives, images, image stacks and DICOM studies."""

import operator
import os
import re
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import CrashError
from ..export.backup import BACKUP_PREFIX
from ..export.result_directory import RESULT_DIRECTORY_FILES, VOLUME_FILES
from ..filesystem import make_absolute
from ..scan import ScanError
from ..scan.dicom.headers import read_header
from ..scan.dicom.index import index_files
from ..scan.dicom.records import ImageHeader, SkippedFile, SkipReason
from ..scan.files import SourceFile
from ..scan.formats import UNSUPPORTED_IMAGE_EXTENSIONS, VIDEO_EXTENSIONS, Format
from ..scan.readers.discovery import exclude_data_files
from ..scan.readers.image_stack import is_image_stack
from ..scan.redaction import suppress_header_warnings
from .entries import CohortEntry, is_dicom, is_standalone_scan
from .list_file import read_list_file

_HEADER_SAMPLE_SIZE = 8  # per directory; all headers are read only if the sample is inconclusive
_RESULT_NAME_PATTERN = re.compile(rf"-[0-9a-f]{{12}}$|^{BACKUP_PREFIX}\d+$")
_PREVIEW_EXTENSIONS = (*Format.IMAGE.value, *UNSUPPORTED_IMAGE_EXTENSIONS, *VIDEO_EXTENSIONS)
_INVALID_FILE_REASONS = (SkipReason.CORRUPT, SkipReason.UNREADABLE, SkipReason.NO_GEOMETRY)


@dataclass
class _DicomGroup:
    """DICOM files that `source` opens as one scan. `study` is None if they contain no CT."""

    source: Path
    study: Hashable = None
    series_uids: set[str] = field(default_factory=set)


_Invoker = Callable[..., list[_DicomGroup]]


def find_scans(
    paths: Iterable[str | Path], excluded_directory: Path, call: _Invoker = operator.call
) -> list[CohortEntry]:
    """Find the scans of a cohort, without duplicates.

    Args:
        paths: Directories to search, list files, or individual scans.
        excluded_directory: Directory to skip, such as the run's own output.
        call: Invokes the one step that may decode pixels. Pass the function from
            `open_batch_worker` to isolate a decoder crash.

    Raises:
        ScanError: A path does not exist, a list is invalid, or there are no scans.
    """
    entries: list[CohortEntry] = []
    for path in map(make_absolute, paths):
        if path.is_dir():
            entries += _DirectoryWalker(path, excluded_directory, call).find_entries()
        elif not path.is_file():
            raise ScanError("There is no folder or list at the cohort's path. Check its name.")
        elif is_standalone_scan(path) or is_dicom(path):
            entries.append(CohortEntry(path))
        else:
            entries += read_list_file(path)
    entries = list(dict.fromkeys(entries))
    if len({(entry.source, entry.series) for entry in entries}) < len(entries):
        raise ScanError("The list names a scan twice, with different lobe masks. Keep one.")
    if not entries:
        raise ScanError("The cohort's folder holds no DICOM files, volumes, archives or images.")
    return entries


class _DirectoryWalker:
    def __init__(self, root: Path, excluded_directory: Path, call: _Invoker) -> None:
        self._root, self._excluded, self._call = root, excluded_directory, call
        self._standalone_scans: list[Path] = []

    def find_entries(self) -> list[CohortEntry]:
        sources = [group.source for group in self._visit(self._root, ())]
        return [CohortEntry(path) for path in sorted([*self._standalone_scans, *sources])]

    def _visit(self, directory: Path, ancestors: tuple[str, ...]) -> list[_DicomGroup]:
        """Collect the standalone scans under `directory`, and return its DICOM groups."""
        if directory == self._excluded or (real_path := os.path.realpath(directory)) in ancestors:
            return []
        try:
            children = sorted(path for path in directory.iterdir() if not path.name.startswith("."))
            subdirectories = [path for path in children if path.is_dir()]
            files = [path for path in children if path.is_file() or not path.exists()]
        except OSError:
            return [_DicomGroup(directory, study=directory)]  # grading it reports the error
        standalone = {path for path in files if is_standalone_scan(path)}
        direct = _group_by_study([path for path in files if path not in standalone], self._call)
        is_root, previous_count = directory == self._root, len(self._standalone_scans)
        ancestors = (*ancestors, real_path)
        nested = [group for child in subdirectories for group in self._visit(child, ancestors)]
        groups = direct + nested
        scans = _filter_standalone_scans(standalone, skip_previews=bool(direct) and not is_root)
        is_leaf = not groups and len(self._standalone_scans) == previous_count
        self._standalone_scans += [directory] if is_leaf and is_image_stack(scans) else scans
        # Subdirectories of the root stay separate, even if an anonymizer gave them one study UID.
        if (not is_root or not nested) and _is_single_study(groups) and (direct or len(nested) > 1):
            study = next((group.study for group in groups if group.study), None)
            series_uids = {uid for group in groups for uid in group.series_uids}
            return [_DicomGroup(directory, study, series_uids)]
        is_empty_case = is_leaf and not standalone and directory.parent == self._root
        if is_empty_case and not _contains_results(directory, self._excluded):
            return [_DicomGroup(directory)]  # becomes an error row instead of a silent omission
        return groups


def _filter_standalone_scans(files: set[Path], *, skip_previews: bool) -> list[Path]:
    """Exclude data files of detached headers, earlier results and, optionally, preview images."""
    is_result_directory = any(_RESULT_NAME_PATTERN.search(file.parent.name) for file in files)
    return [
        file
        for file in exclude_data_files(files)
        if not (is_result_directory and file.name.lower() in RESULT_DIRECTORY_FILES)
        and not (skip_previews and file.name.lower().endswith(_PREVIEW_EXTENSIONS))
    ]


def _contains_results(directory: Path, excluded_directory: Path) -> bool:
    return excluded_directory.is_relative_to(directory) or any(directory.rglob(VOLUME_FILES[0]))


def _group_by_study(paths: list[Path], call: _Invoker) -> list[_DicomGroup]:
    """Group the files of one directory by study. Each group's source is one file of a series."""
    files = [SourceFile(path) for path in paths if not path.name.upper().startswith("DICOMDIR")]
    sample = [*files[:: max(1, len(files) // _HEADER_SAMPLE_SIZE)], *files[-1:]]
    headers = [read_header(file) for file in sample]
    images = [header[0].image for header in headers if not isinstance(header, SkippedFile)]
    if len(set(map(_get_study_key, images))) == 1:
        return [_create_group(images[0])]
    if not images:  # text files, reports and other modalities need no worker process
        return _index_studies(files)
    try:
        return call(_index_studies, files)
    except CrashError:
        path = images[0].file.path
        return [_DicomGroup(path, path)]  # grading it reports the error


def _index_studies(files: list[SourceFile]) -> list[_DicomGroup]:
    with suppress_header_warnings():
        index = index_files(files, None)
    best_images: dict[Hashable, ImageHeader] = {}
    for stack in index.series_options:  # ordered from best to worst
        best_images.setdefault(_get_study_key(stack.image), stack.image)
    if best_images:
        return list(map(_create_group, best_images.values()))
    dicom = [skipped for skipped in index.skipped if skipped.reason is not SkipReason.NOT_DICOM]
    invalid = [skipped for skipped in dicom if skipped.reason in _INVALID_FILE_REASONS]
    path = (invalid or dicom)[0].file.path if dicom else None
    return [_DicomGroup(path, path if invalid else None)] if path else []


def _create_group(image: ImageHeader) -> _DicomGroup:
    return _DicomGroup(image.file.path, _get_study_key(image), {image.series.uid})


def _get_study_key(image: ImageHeader) -> Hashable:
    series = image.series
    return series.patient_id, series.patient_name, series.study_uid or image.file.path.parent


def _is_single_study(groups: list[_DicomGroup]) -> bool:
    """Return whether these are distinct series of one study. A repeated series is two scans."""
    uids = [uid for group in groups for uid in group.series_uids]
    return len({group.study for group in groups} - {None}) <= 1 and len(set(uids)) == len(uids)
