"""Which changes invalidate a signature, and how a reading stores a signed report."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from export.factories import (
    AFFINE,
    correct_slice,
    make_box_chest,
    make_known_result,
    make_lobe_labels,
    read_pdf_text,
    read_result_record,
    replace_masks,
    replace_predictions,
    run_cli,
    save_chest_nifti,
    sign_report,
)

from napari_covid_severity import (
    ExportError,
    Reading,
    Result,
    Scan,
    StorageError,
    SupportSet,
    analyse,
    measure_regions,
    read_scan,
    write_folder,
)
from napari_covid_severity.annotations import (
    Annotations,
    FissurePoint,
    KeyImage,
    Measurement,
    Report,
)
from napari_covid_severity.measurement.lobe_mask import LobeMask
from napari_covid_severity.model.probability_maps import LESION
from napari_covid_severity.results.signature import restore_signed_masks
from napari_covid_severity.scan import DicomSource, Exam
from napari_covid_severity.segmentation.editor import SegmentationEditor
from napari_covid_severity.signing import invalidate_signature, is_signed, sign, with_report
from napari_covid_severity.store.reading import read_status

STORED_FILES = Path(__file__).with_name("store")
RULER = Measurement("ruler", 0, (7, 10, 5), (7, 13, 9.5))
ELLIPSE = Measurement("ellipse", 1, (3, 12, 5), (8, 12, 14))
FISSURE_POINT = FissurePoint("left oblique", 9, 20, 40)


@pytest.fixture(scope="module")
def result():
    return make_known_result(make_box_chest())


def fill_slice(result, index=10):
    """Correct slice `index` so that all of its lung is lesion."""
    return correct_slice(result, index, result.lungs[index], result.lungs[index] > 0)


def replace_annotations(result, **changes):
    return replace(result, opinion=replace(result.opinion, **changes))


def withdraw_signature(result):
    return replace_annotations(result, report=invalidate_signature(result.opinion.report))


def apply_reading(reading, result):
    """Apply `reading` to the automatic masks of `result`, as the end of an analysis does."""
    editor, annotations = SegmentationEditor(result.predictions), reading.load_annotations()
    restore_signed_masks(editor, annotations)
    editor.correct({index: masks for index, *masks in reading.masks()})
    return Result(editor.predictions, result.prototypes, annotations)


def make_patient_result(patient_id="A", affine=AFFINE):
    dicom = DicomSource((), True, Exam(patient_id=patient_id))
    return make_known_result(Scan(make_box_chest().hu, affine, dicom=dicom))


def add_lesion_voxel(result):
    lesions = result.lesions.copy()
    lesions[12, 15, 40] = 1
    return replace_masks(result, result.lungs, lesions)


CHANGES = {
    "masks": fill_slice,
    "grade": lambda result: replace_annotations(result, grade="CT-4"),
    "label": lambda result: replace_annotations(result, labels={5: "CT-2"}),
    "fissure": lambda result: replace_annotations(result, clicks=(FISSURE_POINT,)),
    "measurement": lambda result: replace_annotations(result, measures=(RULER,)),
    "impression": lambda result: with_report(result, impression="Atypical."),
    "CO-RADS": lambda result: with_report(result, co_rads=0),
    "key images": lambda result: with_report(result, key_images=(KeyImage(0, 7),)),
    "withdrawn": withdraw_signature,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_change_requires_new_signature(change, result):
    reading, signed = Reading(result.scan), sign_report(fill_slice(result, 4))
    assert read_status(reading.path) == ("unread", None)
    for current, status in ((signed, "signed"), (change(signed), "read")):
        reading.keep(current)
        assert is_signed(current) == (status == "signed")
        assert read_status(reading.path) == (status, current.reader_grade)
    reading.keep(sign(current, "Another"))
    assert read_status(reading.path).status == "signed"
    assert is_signed(apply_reading(reading, result))


@pytest.mark.parametrize(
    ("make_result", "expected"),
    [
        (make_patient_result, True),
        (lambda: make_patient_result("B"), False),
        (lambda: make_patient_result(affine=AFFINE @ np.diag([1.1, 1, 1, 1])), False),
        (lambda: add_lesion_voxel(make_patient_result()), False),
    ],
    ids=["identical", "patient", "spacing", "masks"],
)
def test_signature_is_bound_to_result(make_result, expected):
    annotations = sign_report(make_patient_result()).opinion
    assert is_signed(replace(make_result(), opinion=annotations)) == expected


def test_signature_is_bound_to_signer(result):
    signed = sign_report(result)
    signature = signed.opinion.report.signature._replace(name="Somebody Else")
    assert not is_signed(with_report(signed, signature=signature))


@pytest.mark.parametrize("name", ["", " \n", "x" * 61])
def test_invalid_signer_name_is_rejected(name, result):
    with pytest.raises(ExportError, match="give your name"):
        sign(result, name)


def test_with_report_converts_numpy_values(result):
    report = with_report(result, co_rads=np.int64(3), key_images=[(0, np.int64(7))]).opinion.report
    assert json.dumps(vars(report)) == json.dumps(vars(Report("", 3, ((0, 7),))))
    assert report.key_images[0].position == 7


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"co_rads": "4"}, "CO-RADS from 0 to 6"),
        ({"key_images": [(0, -1)]}, "inside the scan"),
        ({"corads": 4}, "no field corads"),
    ],
)
def test_with_report_rejects_invalid_value(result, changes, expected):
    with pytest.raises(ExportError, match=expected):
        with_report(result, **changes)


def test_signed_reading_overrides_different_predictions(result):
    predictions = result.predictions
    original = replace_predictions(result, inferred_pixels=predictions.lung_pixels * (0.2, 0))
    signed, reading = sign_report(fill_slice(original)), Reading(result.scan)
    reading.keep(signed)
    probability_maps = np.stack(predictions.probability_maps)
    probability_maps[..., LESION] = 255
    different = replace_predictions(
        replace_masks(result, np.roll(result.lungs, 1, 1), 0 * result.lesions),
        probability_maps=tuple(probability_maps),
        consolidation_maps=tuple(np.full_like(predictions.consolidation_maps, 255)),
    )
    restored = apply_reading(reading, different)
    assert is_signed(restored)
    assert (restored.warnings, restored.predictions.corrected.sum()) == (signed.warnings, 1)
    assert measure_regions(restored) == measure_regions(fill_slice(original))
    np.testing.assert_array_equal(restored.lesions, signed.lesions)
    np.testing.assert_array_equal(measure_regions(restored).lobes, original.lobes)


def test_new_lobe_mask_invalidates_signature(result):
    signed = sign_report(result)
    assert not is_signed(signed, measure_regions(signed, LobeMask(make_lobe_labels(result))))


def test_signature_stores_lobe_mask(result):
    mask = LobeMask(make_lobe_labels(result))
    signed = sign(result, "Roe", regions=measure_regions(result, mask))
    for lobes in (mask, None):
        regions = measure_regions(signed, lobes)
        assert (regions.lobe_source, is_signed(signed, regions)) == ("mask", True)
    assert measure_regions(withdraw_signature(signed)).lobe_source == "estimated"


@pytest.mark.slow
def test_cli_reproduces_signed_report(tmp_path, capsys, graded):
    """The report is the same under another file name and another support set."""
    result = sign_report(analyse(read_scan(save_chest_nifti(tmp_path / "ct.nii"))))
    Reading(result.scan, tmp_path / "signed.reading").keep(result)
    expected_directory = write_folder(result, tmp_path / "python", ["pdf"])
    support_set = SupportSet(tmp_path / "ward.sqlite")
    support_set.add_slice(graded, 12, "CT-0")
    options = ["--reading", tmp_path / "signed.reading", "--support-set", support_set.path]
    options += ["--out", tmp_path, "--export", "pdf"]
    renamed_path = shutil.copy(tmp_path / "ct.nii", tmp_path / "pt.nii")
    _, (record,), _ = run_cli(capsys, "grade", renamed_path, *options)
    assert record["report"] == read_result_record(expected_directory)["report"]
    assert record["report"] == {
        "status": "signed",
        "signer": "Dr Zoë Roe",
        "time": "2021-03-05T14:07:09+01:00",
        "impression": "Typical of COVID-19.",
        "co_rads": 5,
        "key_images": [],
        "measures": [],
    }
    text = read_pdf_text(Path(record["folder"], "report.pdf"))
    assert text.replace("pt.nii", "ct.nii") == read_pdf_text(expected_directory / "report.pdf")


def test_concurrent_annotation_edits_are_merged(result):
    first, second = Reading(result.scan), Reading(result.scan)
    report = Report("Матовое стекло\n<b>肺</b>\0'\"", key_images=(KeyImage(2, 60),))
    first.change_measures((), (RULER,))
    second.change_measures((), (ELLIPSE,))
    first.change_report(Report(), report)
    second.change_report(Report(), Report(co_rads=0))
    expected = Annotations(measures=(RULER, ELLIPSE), report=replace(report, co_rads=0))
    assert first.load_annotations() == expected
    first.change_measures((RULER,), ())
    assert second.load_annotations().measures == (ELLIPSE,)


@pytest.mark.parametrize(
    "annotations",
    [
        Annotations(measures=(RULER._replace(end=(7, 41, 9)),)),
        Annotations(measures=(RULER._replace(end=(7, float("nan"), 9)),)),
        Annotations(measures=(RULER._replace(kind="angle"),)),
        Annotations(report=Report("x" * 10_001)),
        Annotations(report=Report(co_rads=7)),
        Annotations(report=Report(key_images=(KeyImage(0, 24),))),
        Annotations(report=Report(key_images=tuple(KeyImage(0, index) for index in range(13)))),
    ],
)
def test_invalid_annotations_write_nothing(annotations, result):
    with pytest.raises(StorageError, match="Cannot save that in the reading: expected"):
        Reading(result.scan).keep(replace(fill_slice(result), opinion=annotations))
    assert not Reading(result.scan).path.exists()


def test_format_1_reading_accepts_signature(tmp_path):
    directory = shutil.copytree(STORED_FILES / "format-1", tmp_path / "format-1")
    scan, path = read_scan(directory / "chest.nii.gz"), directory / "chest.reading"
    original_bytes, reading = path.read_bytes(), Reading(scan, path)
    assert (read_status(path), path.read_bytes()) == (("read", "CT-3"), original_bytes)
    result = apply_reading(reading, make_known_result(scan))
    ruler = Measurement("ruler", 0, (3, 10, 5), (3, 13, 9.5))
    reading.keep(result := sign_report(replace_annotations(result, measures=(ruler,))))
    assert result.opinion.labels == {2: "CT-1", 3: "CT-4"}
    assert read_status(path) == ("signed", "CT-3")
    assert Reading(scan, path).load_annotations() == result.opinion
    assert is_signed(apply_reading(reading, make_known_result(scan)))


def test_format_3_signature_is_valid(result, tmp_path):
    path = shutil.copy(STORED_FILES / "format-3/signed.reading", tmp_path)
    restored = apply_reading(Reading(result.scan, path), result)
    assert (is_signed(restored), read_status(path)) == (True, ("signed", "CT-2"))
    assert measure_regions(restored)["right"].involvement_ml == 325


def test_signature_survives_model_change(format_1_model, tmp_path):
    scan = read_scan(save_chest_nifti(tmp_path / "ct.nii"))
    signed = sign_report(analyse(scan, model=format_1_model))
    (reading := Reading(scan)).keep(signed)
    restored = analyse(scan, reading=reading)
    assert not np.array_equal(analyse(scan).lesions, signed.lesions)
    assert is_signed(restored)
    expected = read_pdf_text(write_folder(signed, tmp_path / "old", ["pdf"]) / "report.pdf")
    assert (
        read_pdf_text(write_folder(restored, tmp_path / "new", ["pdf"]) / "report.pdf") == expected
    )
