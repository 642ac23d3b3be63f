"""Detect the layout of a data set, and list its cases."""

import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from glob import escape
from pathlib import Path

from ...scan import AmbiguousScanError, Scan, ScanError, read_scan
from ...scan.archives import ARCHIVE_EXTENSIONS
from ...scan.files import SourceFile
from ...scan.formats import IMAGE_FORMATS, Format, detect_format, get_stem
from ...scan.readers.discovery import SCAN_EXTENSIONS, exclude_data_files
from ...scan.readers.image_stack import ImageStackReader
from ...store.support_set import SUFFIX, SupportSet
from .case import Case, DataError, normalize_identifier
from .table import read_table_cases

UNKNOWN_PATIENT = "(support set)"  # a support set stores no patient identifier


def read_cases(path: Path) -> list[Case]:
    """List the cases at `path`: MosMedData, class directories, a table or a support set."""
    if not path.exists():
        raise DataError(f"There is no file or folder at {path}.")
    if (path / "studies").is_dir():
        cases = list(_iter_class_directories(path / "studies", mask_directory=path / "masks"))
    elif path.is_dir():
        cases = list(_iter_class_directories(path))
    elif path.suffix == SUFFIX:
        examples = SupportSet.existing(path).examples()
        cases = [
            Case(path, UNKNOWN_PATIENT, example.label, support_key=example.key)
            for example in examples
        ]
    else:
        cases = read_table_cases(path)
    if not cases:
        raise DataError(
            f"{path} holds no labelled scans. Give MosMedData's folder, a folder with a subfolder "
            "for each class, a table or a support set."
        )
    return _deduplicate_cases(cases)


def read_case_scan(case: Case, *, lung_window: bool) -> Scan:
    """Read the scan of `case` with its read options; `lung_window` is as for `read_scan`."""
    with wrap_scan_errors(case.path):
        return read_scan(
            case.path,
            lung_window=lung_window,
            intercept=case.intercept,
            orientation=case.orientation,
            true_axes=case.true_axes,
        )


@contextmanager
def wrap_scan_errors(path: Path) -> Generator[None]:
    """Convert a `ScanError` to a `DataError` that names `path`."""
    try:
        yield
    except ScanError as error:
        option = re.search(r"--(true-axes|orientation|intercept)", str(error))
        hint = ""
        if isinstance(error, AmbiguousScanError) and option:
            hint = f" To train, give it in a table's '{option[1].replace('-', ' ')}' column."
        raise DataError(f"{path}: {error}{hint}") from error


def _iter_class_directories(root: Path, mask_directory: Path | None = None) -> Iterator[Case]:
    for directory in filter(Path.is_dir, _list_visible_entries(root)):
        for entry in exclude_data_files(_list_visible_entries(directory)):
            stem = get_stem(entry.name)
            if entry.is_dir():  # one patient's files, or a DICOM series
                files = exclude_data_files(
                    [file for file in _list_visible_entries(entry) if detect_format(file.name)]
                )
                files += [
                    file
                    for file in _list_visible_entries(entry)
                    if file.name.lower().endswith(ARCHIVE_EXTENSIONS)
                ]
                patient_id = normalize_identifier(entry.name)
                yield from (Case(path, patient_id, directory.name) for path in files or [entry])
            elif _is_single_slice(entry):
                name_match = re.fullmatch(r"(.+?)[ _-].*\d.*", stem)
                if not name_match:
                    raise DataError(
                        f"{entry} does not say whose slice it is. Name it PATIENT_NUMBER, or put "
                        "each patient's slices in a folder of their own."
                    )
                yield Case(entry, normalize_identifier(name_match[1]), directory.name)
            elif entry.name.lower().endswith(SCAN_EXTENSIONS):
                mask_paths = (
                    [*mask_directory.glob(f"{escape(stem)}_mask.*")] if mask_directory else []
                )
                lesion = min(exclude_data_files(mask_paths), default=None)
                yield Case(entry, normalize_identifier(stem), directory.name, lesion=lesion)


def _is_single_slice(file: Path) -> bool:
    if (file_format := detect_format(file.name)) is Format.TIFF:
        with wrap_scan_errors(file):
            return ImageStackReader([SourceFile(file)]).shape[2] == 1
    return file_format in IMAGE_FORMATS or file.name.lower().endswith((".dcm", ".dcm.gz"))


def _list_visible_entries(directory: Path) -> list[Path]:
    return sorted(path for path in directory.iterdir() if not path.name.startswith("."))


def _deduplicate_cases(cases: list[Case]) -> list[Case]:
    """Deduplicate and sort, so that the order of a table's rows does not affect training."""
    seen: dict[tuple[Path, int, str], Case] = {}
    for case in cases:
        key = case.path, -1 if case.slice is None else case.slice, case.support_key
        if seen.setdefault(key, case) != case:
            raise DataError(f"{case.path} is listed twice, with another patient or label.")
    return [seen[key] for key in sorted(seen)]
