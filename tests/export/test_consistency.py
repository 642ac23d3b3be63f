"""Every output format reports estimates, warnings, a withheld grade and the source of the lobes."""

from pathlib import Path
from types import SimpleNamespace

import highdicom as hd
import nibabel as nib
import numpy as np
import pytest
from export.factories import (
    AFFINE,
    make_box_chest,
    make_known_result,
    make_lobe_labels,
    read_csv_rows,
    read_pdf_text,
    read_result_record,
    replace_predictions,
    run_cli,
    save_chest_nifti,
    save_nifti,
    use_data_directory,
)
from scan.builders import write_dicom_series

from napari_covid_severity import (
    FollowUp,
    Reading,
    Scan,
    analyse,
    grade_cohort,
    read_scan,
    write_folder,
    write_follow_up,
)
from napari_covid_severity.cohort.tables import write_tables
from napari_covid_severity.export.text.findings import format_slice_ranges

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TEXT_FORMATS = ["findings", "pdf", "sr"]


def export_all_formats(result, parent):
    """Return `result`, its JSON record, its cohort table row, and its text in each format."""
    directory = write_folder(result, parent, ["pdf", "dicom"])
    record = read_result_record(directory)
    write_tables(parent, [record | {"series": None}], result.prototypes.classes)
    (row,) = read_csv_rows(parent / "scans.csv")
    elements = hd.sr.srread(directory / "sr.dcm").iterall()
    texts = {
        "findings": record["findings"],
        "pdf": read_pdf_text(directory / "report.pdf"),
        "sr": " ".join(element.value for element in elements if element.keyword == "TextValue"),
        "csv": " ".join(row.values()),
    }
    return SimpleNamespace(result=result, record=record, row=row, texts=texts)


def read_saved_lobes(record, scan):
    image = nib.load(Path(record["folder"], "lobes.nii.gz"))
    return scan.from_source_grid(image.dataobj, image.affine)


@pytest.fixture(scope="module")
def dicom_result(tmp_path_factory):
    source = write_dicom_series(make_box_chest(), tmp_path_factory.mktemp("scan") / "ct")
    return make_known_result(read_scan(source))


@pytest.fixture(scope="module")
def estimated(dicom_result, tmp_path_factory):
    return export_all_formats(dicom_result, tmp_path_factory.mktemp("out"))


@pytest.fixture(scope="module")
def withheld(dicom_result, tmp_path_factory):
    """The exports of a result whose right lung is mostly inferred, with one further warning."""
    predictions = dicom_result.predictions
    inferred, dense = predictions.inferred_pixels.copy(), predictions.dense_unlabelled_pixels.copy()
    inferred[:, 0], dense[[8, 15], 1] = 0.95 * predictions.lung_pixels[:, 0], 200
    changes = {"inferred_pixels": inferred, "dense_unlabelled_pixels": dense}
    result = replace_predictions(dicom_result, **changes)
    return export_all_formats(result, tmp_path_factory.mktemp("out"))


@pytest.fixture(scope="module")
def lobe_case(tmp_path_factory):
    """A scan's path and result, with a valid lobe mask and a mirrored one."""
    root = tmp_path_factory.mktemp("lobes")
    with use_data_directory(tmp_path_factory.mktemp("home")):
        result = analyse(read_scan(path := save_chest_nifti(root / "ct.nii")))
    labels = make_lobe_labels(result)
    valid = save_nifti(root / "valid.nii", labels, result.scan.affine)
    mirrored = save_nifti(root / "mirrored.nii", labels[..., ::-1], result.scan.affine)
    return SimpleNamespace(path=path, result=result, labels=labels, valid=valid, mirrored=mirrored)


def test_csv_row_matches_record(estimated):
    record, row = estimated.record, estimated.row
    assert (record["lobe_source"], row["lobe_source"]) == ("estimated", "estimated")
    assert int(row["severity_score"]) == record["severity_score"] > 0
    assert float(row["both_peripheral_percent"]) == record["regions"]["both"]["peripheral_percent"]


@pytest.mark.parametrize("text_format", TEXT_FORMATS)
def test_text_marks_estimated_score(estimated, text_format):
    expected = (
        f"CT severity score: {estimated.record['severity_score']} of 25, from estimated lobes."
    )
    assert expected in estimated.texts[text_format]


@pytest.mark.parametrize("text_format", TEXT_FORMATS)
def test_text_has_distribution(estimated, text_format):
    assert "% peripheral" in estimated.texts[text_format]


def test_pdf_tables_mark_estimated_lobes(estimated, tmp_path):
    directory = write_follow_up(FollowUp([estimated.result] * 2), tmp_path)
    for text in (estimated.texts["pdf"], read_pdf_text(directory / "report.pdf")):
        assert "Right middle lobe*" in text
        assert "* Estimated, mainly from" in text


def test_nifti_header_marks_estimated_lobes(estimated):
    header = nib.load(Path(estimated.record["folder"], "lobes.nii.gz")).header
    assert header["descrip"].item().startswith(b"Estimated lobes")


def test_withheld_grade_has_no_scores(withheld):
    assert "inferred" in withheld.result.no_grade_reason
    assert (withheld.record["grade"], withheld.record["severity_score"]) == (None, None)
    assert (withheld.row["grade"], withheld.row["left_upper_lobe_score"]) == ("", "")


@pytest.mark.parametrize("text_format", [*TEXT_FORMATS, "csv"])
def test_text_has_quality_warnings(withheld, text_format):
    (warning,) = withheld.result.cautions
    assert withheld.result.no_grade_reason in withheld.texts[text_format]
    assert warning in withheld.texts[text_format]


def test_csv_lists_slice_indices_to_check(withheld):
    expected = format_slice_ranges(withheld.result.slices_to_check)
    assert withheld.row["slices_to_check"] == expected == "slices 3-20"


@pytest.mark.parametrize("text_format", TEXT_FORMATS)
def test_text_lists_image_numbers_to_check(withheld, text_format):
    first, last = sorted(withheld.result.scan.image_numbers[index] for index in (3, 20))
    assert f"Check the segmentation on images {first}-{last}." in withheld.texts[text_format]


def test_partial_chest_removes_lobe_file(tmp_path):
    hu = make_box_chest().hu
    source = str(save_nifti(tmp_path / "ct.nii", hu))
    for volume, has_lobes in ((hu, True), (hu[12:], False)):
        directory = write_folder(make_known_result(Scan(volume, AFFINE, source=source)), tmp_path)
        record = read_result_record(directory)
        assert (directory / "lobes.nii.gz").exists() == has_lobes
        assert (record["severity_score"] is not None) == bool(record["lobe_source"]) == has_lobes


def test_lobe_mask_overrides_fissure_points(lobe_case, tmp_path, capsys):
    Reading(lobe_case.result.scan).move_fissures([("left oblique", 5, 50, 70)])
    options = "--lobes", lobe_case.valid, "--use-readings", "--out", tmp_path
    status, (record,), _ = run_cli(capsys, "grade", lobe_case.path, *options)
    assert (status, record["lobe_source"], record["moved_fissures"]) == (0, "mask", [])
    assert record["mask_grade"] == lobe_case.result.mask_grade
    assert "estimated" not in record["findings"]
    np.testing.assert_array_equal(read_saved_lobes(record, lobe_case.result.scan), lobe_case.labels)


def test_rejected_lobe_mask_falls_back_to_estimate(lobe_case, capsys):
    status, (record,), stderr = run_cli(
        capsys, "grade", lobe_case.path, "--lobes", lobe_case.mirrored
    )
    assert (status, record["lobe_source"]) == (1, "estimated")
    assert record["mask_grade"] == lobe_case.result.mask_grade
    for text in (stderr, record["lobe_mask_error"], record["findings"], str(record["warnings"])):
        assert "was not used. The lobe mask has lobes on the wrong lung" in text


@pytest.mark.slow
def test_compare_reports_rejected_lobe_mask(lobe_case, capsys):
    options = "--lobes", lobe_case.valid, "--lobes", lobe_case.mirrored
    status, (record,), _ = run_cli(capsys, "compare", lobe_case.path, lobe_case.path, *options)
    assert status == 1
    assert "Scan 2: The lobe mask given" in str(record["warnings"])


@pytest.mark.usefixtures("in_process_worker")
def test_cohort_reports_rejected_lobe_mask(lobe_case, tmp_path):
    (tmp_path / "list.csv").write_text(f"path,lobes\n{lobe_case.path},{lobe_case.mirrored}")
    (record,) = grade_cohort(tmp_path / "list.csv", tmp_path / "out").records()
    (row,) = read_csv_rows(tmp_path / "out/scans.csv")
    assert (row["status"], row["error"]) == ("graded", record["lobe_mask_error"])
    assert "was not used. The lobe mask has lobes on the wrong lung" in row["error"]


@pytest.mark.usefixtures("in_process_worker")
def test_fissure_points_apply_in_every_interface(lobe_case, tmp_path, capsys):
    path, scan, directory = lobe_case.path, lobe_case.result.scan, tmp_path / "out"
    (baseline,) = grade_cohort(path, directory, use_readings=True).records()
    baseline_ml = baseline["regions"]["right_lower_lobe"]["lung_ml"]
    reading = Reading(scan)
    reading.move_fissures([("right oblique", 4, 45, 28), ("right oblique", 7, 32, 28)])
    expected_lobes = analyse(scan, reading=reading.path).lobes
    options = "--reading", reading.path, "--out", tmp_path
    _, (cli_record,), _ = run_cli(capsys, "grade", path, *options)
    (cohort_record,) = grade_cohort(path, directory, use_readings=True).records()
    for record in (cli_record, cohort_record):
        assert record["moved_fissures"] == ["right oblique"]
        assert "The reader moved the right oblique fissure." in record["findings"]
        assert record["regions"]["right_lower_lobe"]["lung_ml"] > 1.1 * baseline_ml
        np.testing.assert_array_equal(read_saved_lobes(record, scan), expected_lobes)
