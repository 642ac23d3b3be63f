"""The output directory of one scan."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ..annotations import Annotations
from ..errors import ExportError
from ..filesystem import path_exists, remove_file
from ..measurement.regions import Regions
from ..results.result import Result
from .backup import DirectoryUpdate
from .dicom import DICOM_FILES, KEY_IMAGE_FILES, NOT_DICOM_MESSAGE, PDF_FILE, SEG_FILE, SR_FILE
from .naming import redact_error_message
from .text.findings import findings_paragraph
from .text.report import build_report_record

RESULT_FILE, REPORT_FILE = "result.json", "report.pdf"
VOLUME_FILES = ("lungs.nii.gz", "lesions.nii.gz", "gradcam.nii.gz")
LOBES_FILE = "lobes.nii.gz"  # written only if the result has lobes
EFFUSION_FILE = "effusion.nii.gz"  # written only if the result has pleural effusion
# The files that each format always writes. A DICOM export may add more `KEY_IMAGE_FILES`.
EXPORT_FILES = {"pdf": (REPORT_FILE,), "dicom": (SEG_FILE, SR_FILE, PDF_FILE, KEY_IMAGE_FILES[0])}
_FILES_BY_FORMAT = EXPORT_FILES | {"dicom": DICOM_FILES}
_OPTIONAL_FILES = sum(_FILES_BY_FORMAT.values(), ())
RESULT_DIRECTORY_FILES = (RESULT_FILE, *VOLUME_FILES, LOBES_FILE, EFFUSION_FILE, *_OPTIONAL_FILES)


def build_result_record(result: Result, regions: Regions, source: str) -> dict[str, Any]:
    """Build the JSON object that `--json` prints and `result.json` contains.

    Args:
        result: Result to serialize.
        regions: Regional measurements of `result`.
        source: Path or alias of the scan.
    """
    fields = {
        "source": source,
        "findings": findings_paragraph(result, regions),
        "report": build_report_record(result, regions),
    }
    return result.to_dict() | regions.to_dict() | fields


def list_dicom_files(directory: str | Path) -> list[Path]:
    """List the DICOM objects in the result `directory`, each after those that it references.

    Raises:
        ExportError: `directory` has no complete result, or no DICOM objects.
    """
    directory = Path(directory).expanduser()
    if not (directory / RESULT_FILE).is_file():
        raise ExportError(
            f"That is not a scan's finished result folder: it has no {RESULT_FILE}. Give the "
            "folder that `grade --out` or Save all made for the scan."
        )
    if not (paths := [directory / name for name in DICOM_FILES if path_exists(directory / name)]):
        raise ExportError("That result has no DICOM objects. Write it again with --export dicom.")
    return paths


def write_result_directory(
    directory: Path,
    result: Result,
    regions: Regions,
    record: dict[str, Any],
    exports: Collection[str],
    *,
    anonymous: bool,
) -> dict[str, Any]:
    """Write the volumes, the requested exports and `result.json`, backing up earlier files.

    Args:
        directory: The scan's output directory. It is created if necessary.
        result: Result to write.
        regions: Regional measurements of `result`.
        record: JSON object from `build_result_record`.
        exports: Optional formats to write: "pdf", "dicom" or both.
        anonymous: Whether to omit patient identifiers and paths.

    Returns:
        The record as written, with `folder` and any `export_errors` and `earlier_files`.
    """
    directory.mkdir(parents=True, exist_ok=True)
    update = _begin_update(directory, anonymous)
    _write_volumes(directory, result, regions)
    errors, restorable_names = {}, []
    for format_name in exports:
        try:
            _write_export(format_name, directory, result, regions, record["source"], anonymous)
        except (ExportError, OSError) as error:
            message = redact_error_message(error, [directory]) if anonymous else str(error)
            errors[format_name] = message
            for name in _FILES_BY_FORMAT[format_name]:
                remove_file(directory / name)
    for format_name in EXPORT_FILES.keys() - exports:
        restorable_names += _FILES_BY_FORMAT[format_name]
    record = record | {"folder": directory.name if anonymous else str(directory.absolute())}
    if errors:
        record["export_errors"] = errors
    is_corrected = bool(result.predictions.corrected.any())
    by_reader = is_corrected or result.opinion != Annotations() or regions.lobe_source == "mask"
    # Exports contain header values, so the record alone cannot show that they are current.
    sources = {frame.path for frame in result.scan.dicom.frames} if result.scan.dicom else ()
    return update.commit(record, restorable_names, sources, by_reader=by_reader)


def check_exports(exports: Collection[str], *, anonymous: bool) -> None:
    """Raise `ExportError` if `exports` has an unknown format, or has DICOM while `anonymous`."""
    if isinstance(exports, str) or set(exports) - EXPORT_FILES.keys():
        raise ExportError(f"Expected exports to be a list of 'pdf' and 'dicom', got {exports!r}.")
    if anonymous and "dicom" in exports:
        raise ExportError(
            "DICOM objects belong to their study and name the patient, so they cannot be "
            "anonymous. Ask for one or the other."
        )


def describe_failures(record: dict[str, Any]) -> str:
    """Describe the rejected lobe mask and the failed exports in `record`; empty if it has none."""
    errors = record.get("export_errors", {})
    failures = [f"No {name.upper()} was written: {reason}" for name, reason in errors.items()]
    return " ".join(filter(None, [record.get("lobe_mask_error"), *failures]))


def clear_result_directory(directory: Path, *, anonymous: bool) -> None:
    """Remove an outdated result, backing up edited files, exports and a reader's work.

    Args:
        directory: The scan's output directory.
        anonymous: Whether the directory must contain no patient identifiers.
    """
    _begin_update(directory, anonymous).prune_backup()


def describe_backup(record: dict[str, Any]) -> str:
    """Say where the earlier files of `record` were moved; empty if there is no backup."""
    location = record.get("earlier_files")
    return f"The files of an earlier result were moved to {location}." if location else ""


def _begin_update(directory: Path, anonymous: bool) -> DirectoryUpdate:
    return DirectoryUpdate(directory, RESULT_DIRECTORY_FILES, _OPTIONAL_FILES, anonymous=anonymous)


def _write_volumes(directory: Path, result: Result, regions: Regions) -> None:
    from .nifti import write_lobes, write_nifti  # nibabel imports slowly; --json does not need it

    scan = result.scan
    lungs_path, lesions_path, heatmap_path = (directory / name for name in VOLUME_FILES)
    with ThreadPoolExecutor() as pool:
        futures = [
            pool.submit(lambda: write_nifti(heatmap_path, scan, result.heat(), is_heatmap=True)),
            pool.submit(write_nifti, lungs_path, scan, result.lungs),
            pool.submit(write_nifti, lesions_path, scan, result.lesions),
        ]
        if result.effusion_slices:
            futures.append(
                pool.submit(write_nifti, directory / EFFUSION_FILE, scan, result.effusion)
            )
        if (lobes := regions.lobes) is not None:
            write_lobes(directory / LOBES_FILE, scan, lobes, estimated=regions.lobes_estimated)
    for future in futures:
        future.result()


def _write_export(
    name: str, directory: Path, result: Result, regions: Regions, source: str, anonymous: bool
) -> None:
    if name == "pdf":
        from .pdf.report import write_report

        path = directory / REPORT_FILE
        write_report(result, path, regions=regions, anonymous=anonymous, source=source)
    elif result.scan.dicom is None:
        raise ExportError(NOT_DICOM_MESSAGE)
    else:
        from .dicom.writer import write_dicom

        write_dicom(result, directory, regions=regions)
