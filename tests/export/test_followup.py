"""The JSON record, PDF report and change images of a follow-up."""

from dataclasses import replace

import numpy as np
import pytest
from export.factories import (
    AFFINE,
    make_box_chest,
    make_dated_scan,
    make_known_result,
    read_pdf_text,
    replace_masks,
    run_cli,
    save_chest_nifti,
)

from napari_covid_severity import DifferentPatientsError, FollowUp, Scan, ScanError, write_follow_up
from napari_covid_severity.export.figures.change_map import ChangeMapRenderer, select_change_levels
from napari_covid_severity.export.followup import build_follow_up_record
from napari_covid_severity.followup.change import VOLUME_KEYS
from napari_covid_severity.measurement.regions import REGION_NAMES
from napari_covid_severity.scan import DicomSource, Exam

UPPER_ZONE = REGION_NAMES["right_upper_third"]


def render_report_text(follow_up, directory):
    return read_pdf_text(write_follow_up(follow_up, directory) / "report.pdf")


@pytest.fixture(scope="module")
def follow_up():
    """The second scan is two slices lower, with 150 mL resolved (right) and 50 mL new (left)."""
    hu = make_box_chest().hu.copy()
    hu[3:9, 10:20, 5:15], hu[12:14, 15:25, 40:50] = -850, -301
    scans = make_box_chest(), Scan(np.roll(hu, 2, 0), AFFINE)
    return FollowUp([make_known_result(scan) for scan in scans])


@pytest.fixture(scope="module")
def report_text(follow_up, tmp_path_factory):
    return render_report_text(follow_up, tmp_path_factory.mktemp("out"))


@pytest.fixture(scope="module")
def unregistered():
    """A follow-up whose registration fails, because the second lung mask is striped."""
    result = make_known_result(make_box_chest())
    stripes = np.indices(result.lungs.shape)[1] % 4 < 2
    return FollowUp([result, replace_masks(result, result.lungs * stripes, result.lesions)])


@pytest.fixture(scope="module")
def dated():
    """Two dated scans, given in reverse order."""
    scans = make_dated_scan("20210311", healed=True, shift=2), make_dated_scan()
    return FollowUp([make_known_result(scan) for scan in scans])


def test_record_has_change_volumes(follow_up):
    record = build_follow_up_record(follow_up)
    assert [record[key] for key in VOLUME_KEYS] == [50, 150, 87.5]
    assert [record["change"]["left"][key] for key in VOLUME_KEYS] == [50, 0, 12.5]
    assert record["change"]["right_upper_lobe"]["resolved_ml"] > 100
    assert record["registration"]["failure"] is None


@pytest.mark.parametrize(
    "expected",
    [
        f"{UPPER_ZONE} 25.0 0.0 -25.0 -150 0 150 0",
        "New disease: 50 mL; resolved: 150 mL; persistent: 88 mL.",
        "measured in scan 2, resolved in scan 1",
        "Change map",
    ],
)
def test_report_text(report_text, expected):
    assert expected in report_text


def test_change_levels_are_registered(follow_up):
    assert all(last - first == 2 for first, last in select_change_levels(follow_up))


@pytest.mark.parametrize(
    ("scan_index", "level", "channel", "is_left_lung"),
    [(0, 0, 2, False), (1, 2, 0, True)],
    ids=["resolved", "new"],
)
def test_change_overlay_marks_correct_lung(follow_up, scan_index, level, channel, is_left_lung):
    index = select_change_levels(follow_up)[level][scan_index]
    renderer = ChangeMapRenderer(follow_up.results[scan_index])
    image = renderer.render_with_change(index, follow_up.map.labels[scan_index])
    is_colored = image[..., channel].astype(int) - image[..., 1] > 20
    assert is_colored.sum() > 1000
    assert set(np.nonzero(is_colored)[1] > image.shape[1] / 2) == {is_left_lung}


def test_failed_registration_record_has_no_volumes(unregistered):
    record = build_follow_up_record(unregistered)
    assert [record[key] for key in VOLUME_KEYS] == [None] * 3
    assert "new_ml" not in record["change"]["both"]
    assert "outlines" in record["registration"]["failure"]


def test_failed_registration_report_has_no_volumes(unregistered, tmp_path):
    text = render_report_text(unregistered, tmp_path)
    assert "Registration failed" in text
    assert not any(phrase in text for phrase in ("New mL", "New disease", "Change map"))


def test_scans_ordered_by_date(dated):
    assert dated.days == [0, 7]
    assert dated.trend("right_upper_third") == [25, 0]


def test_change_is_last_minus_first(dated):
    assert dated.change("right", "involvement_ml") == -150
    assert build_follow_up_record(dated)["change"]["right"]["involvement_percent"] == -8.33


def test_slices_matched_by_lung_height(dated):
    assert (dated.slices_at(0), dated.slices_at(1)) == ([3, 5], [20, 22])


def test_dated_report_text(dated, tmp_path):
    text = render_report_text(dated, tmp_path)
    assert f"{UPPER_ZONE} 25.0 0.0 -25.0 -150" in text
    assert "Days since the first scan" in text


def test_same_day_scans_ordered_by_time():
    def make_result(time):
        exam = Exam(patient_id="7", study_date="20210304", study_time=time)
        return make_known_result(replace(make_box_chest(), dicom=DicomSource((), True, exam)))

    evening, morning = make_result("1830"), make_result("091500.25")
    follow_up = FollowUp([evening, morning])
    assert follow_up.results == [morning, evening]
    assert "order given" not in " ".join(follow_up.warnings)


def test_undated_scans_keep_given_order(tmp_path):
    scans = [make_dated_scan("", healed=index > 0) for index in range(6)]
    follow_up = FollowUp([make_known_result(scan) for scan in scans])
    assert (follow_up.days, follow_up.change("right_upper_third")) == (None, -25)
    assert "in the order given" in render_report_text(follow_up, tmp_path)


def test_different_patients_require_confirmation():
    results = [make_known_result(make_dated_scan(patient_id=value)) for value in ("A", "B")]
    with pytest.raises(DifferentPatientsError):
        FollowUp(results)
    assert "confirmed" in FollowUp(results, same_patient=True).warnings[0]


def test_single_slice_is_rejected(result):
    with pytest.raises(ScanError, match=r"Scan 2 .* single slice"):
        FollowUp([result, make_known_result(Scan(result.scan.hu[7:8], AFFINE))])


@pytest.mark.slow
def test_compare_measures_first_to_last(tmp_path, capsys):
    paths = [save_chest_nifti(tmp_path / f"{right}.nii", right) for right in (0.1, 0.7, 0.45)]
    status, (record,), _ = run_cli(capsys, "compare", *paths)
    last_ml = record["scans"][-1]["involvement_ml"]["both"]
    assert status == 0
    assert record["new_ml"] > 5 * record["resolved_ml"]
    assert record["new_ml"] + record["persistent_ml"] == pytest.approx(last_ml, abs=0.2)
