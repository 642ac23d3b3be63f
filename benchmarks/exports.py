"""Time measurement, export, signing and cohort runs."""

from dataclasses import replace
from itertools import count
from pathlib import Path

import nibabel as nib
import numpy as np

from napari_covid_severity.cohort.run import grade_cohort
from napari_covid_severity.cohort.tables import write_tables
from napari_covid_severity.export.dicom.writer import write_dicom
from napari_covid_severity.export.pdf.report import write_report
from napari_covid_severity.export.result_directory import build_result_record
from napari_covid_severity.job import write_folder
from napari_covid_severity.lobes.estimation import estimate_lobes
from napari_covid_severity.measurement.lobe_mask import read_lobes
from napari_covid_severity.measurement.regions import measure_regions
from napari_covid_severity.results.result import Result
from napari_covid_severity.signing import is_signed, sign
from napari_covid_severity.store.reading import Reading, read_status

from .timing import Cases

_TABLE_SCAN_COUNT = 100


def create_cases(result: Result, work_directory: Path) -> Cases:
    """Return exports to `work_directory` of `result`, whose DICOM files must still exist."""
    work_directory.mkdir(parents=True, exist_ok=True)
    regions, lobe_mask_path = measure_regions(result), _write_lobe_mask(result, work_directory)
    lobes = read_lobes(lobe_mask_path, result)
    record = build_result_record(result, regions, "scan") | {
        "series": None,
        "folder": "results/scan",
    }
    signed, reading = (
        sign(result, "A. Reader"),
        Reading(result.scan, work_directory / "signed.reading"),
    )
    reading.keep(signed)
    list_path, run_numbers = work_directory / "list.txt", count()
    list_path.write_text(str(Path(result.scan.source).absolute()), encoding="utf-8")

    def run_cohort(name: str) -> object:
        return grade_cohort(list_path, work_directory / name, model=result.predictions.model)

    run_cohort("finished")
    return {
        "estimate_lobes": lambda: estimate_lobes(result.lungs, result.scan.spacing),
        # A result caches its lobes, so these cases use a copy.
        "regions": lambda: measure_regions(replace(result)),
        "read a lobe mask": lambda: read_lobes(lobe_mask_path, result),
        "regions with a lobe mask": lambda: measure_regions(result, lobes),
        "JSON and NIfTI": lambda: write_folder(replace(result), work_directory),
        "PDF report": lambda: write_report(result, work_directory / "report.pdf", regions=regions),
        "DICOM objects": lambda: write_dicom(result, work_directory, regions=regions),
        "sign a report": lambda: sign(result, "A. Reader", regions=regions),
        "check a signature": lambda: is_signed(signed),
        "read a signed reading's status": lambda: read_status(reading.path),
        "cohort, one new scan": lambda: run_cohort(f"new-{next(run_numbers)}"),
        "cohort, one resumed scan": lambda: run_cohort("finished"),
        f"cohort tables of {_TABLE_SCAN_COUNT} scans": lambda: write_tables(
            work_directory, [record] * _TABLE_SCAN_COUNT, result.prototypes.classes
        ),
    }


def _write_lobe_mask(result: Result, work_directory: Path) -> Path:
    """Write axial zones with lungmask's labels. As in its output, dense lesions are missing."""
    lung_indices = np.flatnonzero(result.slice_has_lung)
    mask = np.zeros_like(result.lungs)
    for right, left, indices in zip(
        (3, 4, 5), (1, 2, 2), np.array_split(lung_indices, 3), strict=True
    ):
        for index in indices:
            labels = np.array([0, right, left], np.uint8)[result.lungs[index]]
            mask[index] = labels * (result.scan.hu[index] < -100)
    values, affine = result.scan.to_source_grid(mask)
    path = work_directory / "lobes.nii.gz"
    nib.Nifti1Image(values, affine).to_filename(path)
    return path
