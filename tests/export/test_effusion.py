"""Pleural effusion in the result, the exports and signatures."""

import shutil
from dataclasses import replace
from pathlib import Path

import highdicom as hd
import nibabel as nib
import numpy as np
import pytest
from export.factories import (
    AFFINE,
    correct_slice,
    find_dicom_errors,
    make_box_chest,
    make_known_result,
    read_csv_rows,
    read_pdf_text,
    read_result_record,
    replace_masks,
    replace_predictions,
    sign_report,
)
from pydicom.sr.codedict import codes
from scan.builders import write_dicom_series

from napari_covid_severity import Reading, Scan, measure_regions, read_scan, write_folder
from napari_covid_severity.analysis import Analysis
from napari_covid_severity.cohort.tables import write_tables
from napari_covid_severity.export.figures.slices import SliceRenderer
from napari_covid_severity.export.result_directory import build_result_record
from napari_covid_severity.export.text.findings import findings_paragraph, format_summary
from napari_covid_severity.rendering.display import EFFUSION_COLORS, hex_to_rgba
from napari_covid_severity.results.signature import restore_signed_masks
from napari_covid_severity.segmentation import coverage, quality
from napari_covid_severity.segmentation.editor import SegmentationEditor
from napari_covid_severity.signing import is_signed

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
EXPECTED_ML = {"right": 200.0, "left": 10.0, "both": 210.0}
EXPECTED_SENTENCE = "Pleural effusion, estimated by the model: right 200 mL, left 10 mL."


def replace_effusion(result, effusion):
    editor = SegmentationEditor(result.predictions)
    return replace(result, predictions=editor.replace_effusion(effusion))


def add_effusion(result):
    """Return the box chest's `result` with `EXPECTED_ML` of fluid behind the lungs."""
    effusion = np.zeros(result.scan.hu.shape, np.uint8)
    effusion[11:21, 30:34, 5:25], effusion[20, 30:32, 35:55] = 1, 2
    return replace_effusion(result, effusion)


def replace_settings(result, **changes):
    model = result.predictions.model
    model = replace(model, settings=replace(model.settings, **changes))
    return replace_predictions(result, model=model)


def paint_lung_over_effusion(result, index=20):
    lungs = result.lungs[index] | result.effusion[index]
    return correct_slice(result, index, lungs, result.lesions[index])


def simulate_later_model(result):
    """Return a result that differs from `result` in every prediction that affects the grade."""
    lungs, slice_count = np.roll(result.lungs, 1, axis=1), len(result.lungs)
    later = replace_settings(result, format_version=3, floor_percent=50)
    later = replace_masks(later, lungs * (lungs == 1), 0 * lungs)
    return replace_predictions(
        replace_effusion(later, 2 * (lungs == 0).view(np.uint8)),
        pleural_air_pixels=np.full((slice_count, 2), 500.0),
        has_metal=np.ones(slice_count, bool),
        confident_lung_fraction=np.zeros(slice_count),
    )


def open_reading(reading, predicted):
    """Apply `reading` to the result `predicted`, as `Analysis.run` does after inference."""
    analysis = Analysis(predicted.scan, predicted.predictions.model)
    analysis.editor = SegmentationEditor(predicted.predictions)
    analysis.annotations = reading.load_annotations()
    restore_signed_masks(analysis.editor, analysis.annotations)
    analysis.apply_corrections(reading)
    return analysis.create_result(predicted.prototypes)


class TestResult:
    def test_volume_by_side(self, result):
        result = add_effusion(result)
        assert result.effusion_ml == result.to_dict()["effusion_ml"] == EXPECTED_ML
        assert result.to_dict()["effusion_slices"] == list(range(11, 21))

    def test_painted_lung_is_not_effusion(self, result):
        result = paint_lung_over_effusion(add_effusion(result))
        assert result.effusion_ml == {"right": 180.0, "left": 0.0, "both": 180.0}
        assert not result.effusion[20].any()

    @pytest.mark.parametrize(
        ("format_version", "expected"), [(2, None), (3, dict.fromkeys(EXPECTED_ML, 0.0))]
    )
    def test_absence_is_never_claimed(self, result, format_version, expected):
        result = replace_settings(result, format_version=format_version)
        assert result.effusion_ml == result.to_dict().get("effusion_ml") == expected
        assert ("effusion_slices" in result.to_dict()) == bool(expected)
        assert "effusion" not in (findings_paragraph(result) + format_summary(result)).lower()

    @pytest.mark.parametrize("format_text", [findings_paragraph, format_summary])
    def test_text_has_estimate(self, result, format_text):
        assert EXPECTED_SENTENCE in format_text(add_effusion(result))

    def test_unknown_spacing_names_sides_only(self):
        result = add_effusion(make_known_result(make_box_chest(spacing_known=False)))
        assert result.effusion_ml is None
        assert "estimated by the model: right, left." in format_summary(result)


class TestExports:
    @pytest.fixture(scope="class")
    def exported(self, tmp_path_factory):
        root = tmp_path_factory.mktemp("effusion")
        scan = read_scan(write_dicom_series(make_box_chest(), root / "ct"))
        result = add_effusion(make_known_result(scan))
        return result, write_folder(result, root / "out", ["pdf", "dicom"])

    def test_nifti_matches_mask(self, exported):
        result, directory = exported
        expected, _ = result.scan.to_source_grid(result.effusion)
        np.testing.assert_array_equal(nib.load(directory / "effusion.nii.gz").dataobj, expected)
        assert read_result_record(directory)["effusion_ml"] == EXPECTED_ML

    def test_stale_nifti_is_removed(self, result, tmp_path):
        path = write_folder(add_effusion(result), tmp_path) / "effusion.nii.gz"
        assert path.exists()
        assert write_folder(result, tmp_path) == path.parent
        assert not path.exists()

    def test_pdf_has_estimate(self, exported):
        assert EXPECTED_SENTENCE in read_pdf_text(exported[1] / "report.pdf")

    def test_seg_has_segment_per_side(self, exported):
        segmentation = hd.seg.segread(exported[1] / "seg.dcm")
        numbers = segmentation.get_segment_numbers(
            segmented_property_type=codes.SCT.PleuralEffusion
        )
        labels = [segmentation.get_segment_description(n).segment_label for n in numbers]
        assert labels == ["Right pleural effusion", "Left pleural effusion"]
        volume = segmentation.get_volume(segment_numbers=numbers)
        assert volume.array.sum(axis=(0, 1, 2)).tolist() == [800, 40]

    def test_sr_has_volume_per_side(self, exported):
        groups = hd.sr.srread(exported[1] / "sr.dcm").content.get_volumetric_roi_measurement_groups(
            finding_type=codes.SCT.PleuralEffusion
        )
        volumes = {
            group.finding_sites[0].laterality.meaning.lower(): measurement.value
            for group in groups
            for measurement in group.get_measurements()
        }
        assert volumes == {"right": 200, "left": 10}

    @pytest.mark.parametrize("name", ["seg.dcm", "sr.dcm"])
    def test_dicom_is_valid(self, exported, require_program, name):
        require_program("dciodvfy")
        assert find_dicom_errors(exported[1] / name) == []

    @pytest.mark.parametrize(("plane", "index"), [(0, 15), (1, 31), (2, 10)])
    def test_key_image_has_outline(self, result, plane, index):
        color = hex_to_rgba(EFFUSION_COLORS[1])[:3]
        for case, expected in ((result, False), (add_effusion(result), True)):
            image = SliceRenderer(case, plane=plane).render_with_masks(index)
            assert (image == color).all(axis=2).any() == expected

    def test_cohort_columns_are_appended(self, result, tmp_path):
        records = [
            build_result_record(case, measure_regions(case), "ct") | {"series": "", "folder": "ct"}
            for case in (add_effusion(result), replace_settings(result, format_version=2))
        ]
        write_tables(tmp_path, records, result.prototypes.classes)
        assessed, unassessed = (
            list(row.items())[-3:] for row in read_csv_rows(tmp_path / "scans.csv")
        )
        assert assessed == [(f"{side}_effusion_ml", str(ml)) for side, ml in EXPECTED_ML.items()]
        assert [value for _, value in unassessed] == [""] * 3


class TestSignature:
    @pytest.fixture
    def signed(self, result):
        """A signed result with a correction, effusion and pleural air."""
        air = 0.1 * result.predictions.lung_pixels * (0, 1)
        result = replace_predictions(add_effusion(result), pleural_air_pixels=air)
        return sign_report(paint_lung_over_effusion(result))

    @pytest.fixture
    def reopened(self, signed, result):
        (reading := Reading(result.scan)).keep(signed)
        return open_reading(reading, simulate_later_model(result))

    def test_later_model_keeps_pleural_findings(self, signed, reopened):
        assert is_signed(reopened)
        np.testing.assert_array_equal(reopened.effusion, signed.effusion)
        np.testing.assert_array_equal(
            reopened.predictions.pleural_air_pixels, signed.predictions.pleural_air_pixels
        )

    def test_later_checks_keep_findings_text(self, signed, reopened, monkeypatch):
        expected = findings_paragraph(signed)
        monkeypatch.setattr(quality, "_PLEURAL_FRACTION", quality._Limits(0.001, 0.001))
        monkeypatch.setattr(coverage, "_MIN_ADULT_WIDTH_MM", 1000)
        assert "pneumothorax" in expected
        assert findings_paragraph(reopened) == expected

    def test_reverted_correction_restores_effusion(self, reopened, result):
        reverted = correct_slice(reopened, 20, result.lungs[20], result.lesions[20])
        assert reverted.effusion_ml == EXPECTED_ML

    def test_other_effusion_is_not_signed(self, result):
        assert not is_signed(add_effusion(sign_report(result)))

    def test_edit_applies_current_checks(self, reopened, monkeypatch):
        monkeypatch.setattr(coverage, "_MIN_ADULT_WIDTH_MM", 1000)
        slice_count = len(reopened.lungs)
        edited = paint_lung_over_effusion(reopened, 19)
        edited = replace_predictions(edited, confident_lung_fraction=np.ones(slice_count))
        assert "child" in edited.no_grade_reason

    def test_signed_refusal_is_kept(self, monkeypatch):
        scan = Scan(make_box_chest().hu, AFFINE @ np.diag([1, 0.5, 0.5, 1]))
        (reading := Reading(scan)).keep(sign_report(make_known_result(scan)))
        monkeypatch.setattr(coverage, "_MIN_ADULT_WIDTH_MM", 0)
        reopened = open_reading(reading, make_known_result(scan))
        assert is_signed(reopened)
        assert "child" in reopened.no_grade_reason

    def test_released_signature_survives_later_model(self, result, tmp_path, monkeypatch):
        path = shutil.copy(Path(__file__).parents[1] / "store/format-3/signed.reading", tmp_path)
        expected = result.mask_grade, result.warnings
        monkeypatch.setattr(coverage, "_MIN_ADULT_WIDTH_MM", 1000)
        reopened = open_reading(Reading(result.scan, path), simulate_later_model(result))
        assert is_signed(reopened)
        assert (reopened.mask_grade, reopened.warnings) == expected
        assert measure_regions(reopened)["right"].involvement_ml == 325
        assert (reopened.effusion_ml, reopened.effusion.any()) == (None, False)
