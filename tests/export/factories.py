"""Scans and results with known masks, independent of the model, and readers for exported files."""

import csv
import io
import json
import os
import subprocess
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace
from datetime import datetime
from functools import cache
from unittest import mock

import nibabel as nib
import numpy as np
from scan.builders import make_dicom_slices, reorient_scan, write_datasets

from napari_covid_severity.annotations import Annotations
from napari_covid_severity.classification.prototypes import Prototypes
from napari_covid_severity.cli import main
from napari_covid_severity.model.loading import load_model
from napari_covid_severity.results.result import Result
from napari_covid_severity.scan import DicomSource, Exam, Scan
from napari_covid_severity.scan.orientation import get_direction_matrix
from napari_covid_severity.scan.sample import synthetic_scan
from napari_covid_severity.segmentation.editor import SegmentationEditor
from napari_covid_severity.segmentation.predictions import ScanPredictions
from napari_covid_severity.signing import sign, with_report

AFFINE = np.array([[0, 0, -5.0, 150], [0, -5.0, 0, 100], [-10.0, 0, 0, 0], [0, 0, 0, 1]])
RIGHT_LUNG, LEFT_LUNG = np.s_[3:21, 10:30, 5:25], np.s_[6:21, 10:30, 35:55]
VOXEL_ML = 0.25
PATIENT_NAME = "Пётр^Müller <b>&amp; Łódź"
SIGNED_AT = datetime.fromisoformat("2021-03-05T14:07:09+01:00")


def make_box_chest(**options):
    """Return a scan with two box-shaped lungs. `options` go to `Scan`.

    The right lung has 600 voxels of ground glass at its apex and 300 of consolidation at its
    base. The left lung has 50 voxels of ground glass at its base.
    """
    hu = np.full((24, 41, 61), -1000, np.int16)
    hu[:, 5:36, 2:59] = 40
    hu[RIGHT_LUNG] = hu[LEFT_LUNG] = -850
    hu[3:9, 10:20, 5:15] = hu[20, 10:15, 35:45] = -301
    hu[18:21, 10:20, 5:15] = -300
    hu += np.arange(24, dtype=np.int16)[:, None, None] * (hu == 40)  # makes each slice unique
    return Scan(hu, AFFINE, **options)


def make_dated_scan(date="20210304", patient_id="ID-4711", *, healed=False, shift=0, **options):
    """Return a box chest with DICOM identifiers, `shift` slices lower.

    If `healed`, it has no ground glass. `options` go to `Scan`.
    """
    hu = np.roll(make_box_chest().hu, shift, axis=0)
    if healed:
        hu[hu == -301] = -850
    exam = Exam(patient_id=patient_id, patient_name=PATIENT_NAME, study_date=date)
    return Scan(hu, AFFINE, source=f"Smith/{date}", dicom=DicomSource((), True, exam), **options)


def make_known_result(scan, annotations=None):
    """Segment `scan` by thresholding, which gives the ground truth for `make_box_chest`."""
    model = load_model()
    is_lung = (scan.hu > -900) & (scan.hu < -200)
    side_labels = 1 + (np.arange(scan.hu.shape[2]) > scan.hu.shape[2] // 2)
    editor = SegmentationEditor(ScanPredictions.create_empty(scan, model))
    predictions = replace(
        editor.replace_masks(is_lung * side_labels, scan.hu > -500),
        confident_lung_fraction=is_lung.mean(axis=(1, 2)),
        processed=np.ones(len(scan.hu), bool),
        complete=True,
    )
    return Result(predictions, Prototypes.from_model(model), annotations or Annotations())


def replace_masks(result, lungs, lesions):
    """Return `result` with the volumes `lungs` and `lesions` as its automatic masks."""
    editor = SegmentationEditor(result.predictions)
    return replace(result, predictions=editor.replace_masks(lungs, lesions))


def correct_slice(result, index, lungs, lesions):
    """Return `result` with the reader's `lungs` and `lesions` on slice `index`."""
    editor = SegmentationEditor(result.predictions)
    return replace(result, predictions=editor.correct({index: (lungs, lesions)}))


def replace_predictions(result, **changes):
    """Return `result` with `changes` applied to the fields of its predictions."""
    return replace(result, predictions=replace(result.predictions, **changes))


def sign_report(result, name="Dr Zoë Roe", **report):
    """Sign `result` as `name`. `report` overrides the default impression and CO-RADS."""
    fields = {"impression": "Typical of COVID-19.", "co_rads": 5} | report
    return sign(with_report(result, **fields), name, time=SIGNED_AT)


def make_lobe_labels(result, first_label=1):
    """Return a lobe mask for `result` in lungmask's order, numbered from `first_label`."""
    depth = np.arange(len(result.lungs))[:, None, None] * 24 / len(result.lungs)
    right, left = 2 + (depth >= 9) + (depth >= 15), 1 * (depth >= 15)
    labels = first_label + np.where(result.lungs == 1, right, left)
    return (labels * (result.lungs > 0)).astype(np.uint8)


def misorient_volume(scan, code, volume=None):
    """Return `volume`, or `scan.hu`, stored in orientation `code`, and an affine that says IPL."""
    transform = get_direction_matrix("IPL").T @ get_direction_matrix(code)
    axes = np.abs(transform).argmax(axis=0)
    values = (scan.hu if volume is None else volume).transpose(axes)
    affine = np.eye(4)
    affine[:3, :3] = get_direction_matrix("IPL") * np.array(scan.spacing)[axes]
    return np.flip(values, tuple(np.flatnonzero(transform.sum(axis=0) < 0))).copy(), affine


def save_nifti(path, array, affine=AFFINE):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.Nifti1Image(array, affine).to_filename(path)
    return path


@cache
def make_chest(right=0.38):
    """Return a small scan in which any model finds lungs, with `right` of that lung involved."""
    return synthetic_scan((12, 96, 96), right, marked=False)


def save_chest_nifti(path, right=0.38):
    return save_nifti(path, *reorient_scan(make_chest(right), "LPS"))


def write_identifying_study(directory, right=0.38):
    """Write two series whose descriptions contain "Zebedee". A warning quotes the selected one."""
    for number in (1, 2):
        tags = {"SeriesNumber": number, "SeriesDescription": "Zebedee 1950-01-02 ACC77"}
        write_datasets(make_dicom_slices(make_chest(right), **tags), directory, f"series{number}-")
    return directory


def run_cli(capsys, *arguments):
    """Run the command with `--json`. Return the exit status, the parsed records and stderr."""
    status = main([*map(str, arguments), "--json"])
    captured = capsys.readouterr()
    return status, [json.loads(line) for line in captured.out.splitlines()], captured.err


@contextmanager
def use_data_directory(directory):
    """Isolate the user data of a module-scoped fixture, which runs before the `home` fixture."""
    with mock.patch.dict(os.environ, COVID_SEVERITY_HOME=str(directory)):
        yield


def capture_cli(*arguments):
    """Like `run_cli`, for module-scoped fixtures, which cannot use `capsys`."""
    with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
        status = main([*map(str, arguments), "--json"])
    return status, [json.loads(line) for line in stdout.getvalue().splitlines()], stderr.getvalue()


def read_result_record(directory):
    return json.loads((directory / "result.json").read_text())


def read_csv_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def read_pdf_text(path):
    """Return the text of a PDF, which must have one page, with whitespace collapsed."""
    from pypdf import PdfReader

    (page,) = PdfReader(path).pages
    return " ".join(page.extract_text().split())


def find_dicom_errors(path):
    process = subprocess.run(["dciodvfy", path], capture_output=True, errors="replace")
    assert process.returncode >= 0, f"dciodvfy was killed by signal {-process.returncode}"
    return [line for line in process.stderr.splitlines() if line.startswith("Error")]
