import shutil
from dataclasses import replace
from itertools import permutations
from pathlib import Path
from threading import Event

import nibabel as nib
import numpy as np
import pydicom
import pytest
from scan.builders import reorient_scan, write_nifti

from napari_covid_severity import Scan, ScanError, analyse, read_scan
from napari_covid_severity.analysis import Analysis, create_backend, run_inference
from napari_covid_severity.classification.grades import percent_to_grade
from napari_covid_severity.results.review import find_worst_slice, list_review_items
from napari_covid_severity.segmentation.editor import SegmentationEditor


def replace_hu(scan, hu):
    return Scan(hu, scan.affine)


def correct_lesions(result, lesions_by_index):
    masks = {index: (result.lungs[index], lesions) for index, lesions in lesions_by_index.items()}
    return replace(result, predictions=SegmentationEditor(result.predictions).correct(masks))


@pytest.mark.parametrize(
    ("percent", "grade"), [(0, 0), (0.1, 1), (25, 1), (25.1, 2), (50, 2), (75, 3), (76, 4)]
)
def test_boundary_percent_takes_lower_grade(percent, grade):
    assert percent_to_grade(percent) == grade


def test_grade_follows_worse_lung(graded):
    assert graded.involvement_percent["right"] == pytest.approx(45, abs=10)
    assert graded.involvement_percent["left"] == pytest.approx(8, abs=5)
    assert graded.grade == "CT-2"


def test_involvement_matches_masks(graded):
    lesion_voxels, lung_voxels = graded.lesions.sum(), (graded.lungs > 0).sum()
    percent, ml = graded.involvement_percent["both"], graded.involvement_ml["both"]
    assert percent == pytest.approx(100 * lesion_voxels / lung_voxels, abs=0.01)
    assert ml == pytest.approx(lesion_voxels * np.prod(graded.scan.spacing) / 1000, abs=0.1)


@pytest.mark.parametrize(
    "code", ["".join(axes) for axes in (*permutations("RAS"), *permutations("LPI"), "LAS", "RPI")]
)
def test_sides_are_independent_of_axis_order(code, sample, graded, tmp_path):
    write_nifti(tmp_path / "scan.nii", *reorient_scan(sample, code))
    result = analyse(read_scan(tmp_path / "scan.nii"))
    assert result.involvement_percent == graded.involvement_percent
    right, left = (
        nib.affines.apply_affine(result.scan.affine, np.argwhere(result.lungs == n)).mean(axis=0)
        for n in (1, 2)
    )
    assert right[0] > left[0] + 100  # x increases towards the patient's right


def test_mirroring_swaps_sides(sample, graded):
    mirrored = analyse(replace_hu(sample, sample.hu[..., ::-1])).involvement_percent
    assert mirrored["left"] == pytest.approx(graded.involvement_percent["right"], abs=3)


def test_slices_start_at_head(graded):
    assert graded.slices[0].position_mm > graded.slices[12].position_mm


def test_slice_without_lung_has_no_grade(graded):
    first = graded.slices[0]
    assert (first.grade, first.distances, first.involvement_percent) == (None, {}, None)


def test_slice_grade_is_nearest_prototype(graded):
    middle = graded.slices[12]
    assert middle.grade == min(middle.distances, key=middle.distances.get)
    assert sum(middle.probabilities.values()) == pytest.approx(1)


def test_slice_grade_matches_percent(graded):
    diseased = [result for result in graded.slices if (result.involvement_percent or 0) > 1]
    assert len({result.grade for result in diseased}) > 1
    for result in diseased:
        assert result.grade == f"CT-{percent_to_grade(result.involvement_percent)}"


def test_worst_slice_has_most_lesion(graded):
    areas = graded.lesions.sum(axis=(1, 2))
    assert areas[find_worst_slice(graded)] == areas.max()


def test_heatmap_highlights_lesions(graded):
    heatmap, is_lesion = graded.heat(), graded.lesions > 0
    assert heatmap[is_lesion].mean() > 4 * heatmap[(graded.lungs > 0) & ~is_lesion].mean()


def test_heatmap_is_blank_for_ct_0(graded):
    assert not graded.heat()[graded.slice_classes <= 0].any()
    assert not graded.heat(grade="CT-0").any()


def test_heatmap_peak_increases_with_grade(graded):
    peaks = graded.heat().max(axis=(1, 2))
    assert peaks[graded.slice_classes == 1].mean() < peaks[graded.slice_classes > 1].mean()


def make_head():
    z, y, x = np.ogrid[-1:1:20j, -1.3:1.3:128j, -1.6:1.6:128j]
    radius = np.sqrt(x**2 + y**2 + z**2 / 2)
    hu = np.select([radius < 0.85, radius < 0.95, radius < 1], [35, 1200, 0], -1000)
    hu[np.hypot(np.abs(x) - 0.3, y + 0.5) + 0 * z < 0.18] = -1000
    return hu


def make_pelvis():
    z, y, x = np.ogrid[-1:1:20j, -1.5:1.5:128j, -1.1:1.1:128j]
    hu = np.select([np.hypot(x, y) + 0 * z < 0.85, np.hypot(x, y) + 0 * z < 1], [40, -100], -1000)
    hu[np.hypot(np.abs(x) - 0.55, y - 0.2) + 0 * z < 0.15] = 700
    hu[np.hypot(x - 0.3 * z, y + 0.4) < 0.13] = -1000
    return hu


@pytest.mark.parametrize(
    "hu",
    [
        make_head(),
        make_pelvis(),
        np.full((8, 64, 64), -1000),
        np.random.default_rng(0).uniform(-1000, 400, (8, 96, 96)),
    ],
    ids=["head", "pelvis", "empty", "noise"],
)
def test_non_chest_is_rejected(hu, sample):
    with pytest.raises(ScanError, match=r"No lungs|Hounsfield"):
        analyse(replace_hu(sample, hu))


@pytest.mark.parametrize("name", ["693_J2KI.dcm", "J2K_pixelrep_mismatch.dcm"])
def test_real_head_is_rejected(name, tmp_path):
    shutil.copy(Path(pydicom.__file__).parent / "data" / "test_files" / name, tmp_path)
    scan = read_scan(tmp_path)
    for variant in (
        scan,
        Scan(scan.hu, scan.affine, spacing_known=False),
        replace_hu(scan, scan.hu.repeat(6, axis=0)),
    ):
        with pytest.raises(ScanError, match="No lungs"):
            analyse(variant)


@pytest.mark.parametrize(
    ("crop", "reason"),
    [
        (np.s_[14:], "upper part"),
        (np.s_[:11], "lower part"),
        (np.s_[:, :, 50:126], "field of view"),
        (np.s_[12:13], "single slice"),
    ],
)
def test_partial_chest_has_only_slice_grades(crop, reason, sample):
    result = analyse(replace_hu(sample, sample.hu[crop]))
    assert result.grade is None
    assert reason in result.no_grade_reason
    assert any(reason in warning for warning in result.warnings)
    assert any(slice_result.grade for slice_result in result.slices)


def test_lateral_crop_is_detected_without_spacing(sample):
    scan = replace(replace_hu(sample, sample.hu[:, :, 50:126]), spacing_known=False)
    assert "field of view" in analyse(scan).no_grade_reason


@pytest.fixture(scope="module")
def backend(graded):
    return create_backend(graded.predictions.model, "cpu")


@pytest.fixture(scope="module")
def cancelled(graded, backend):
    """The result after one batch, with the focus on slice 15."""
    analysis, stop = Analysis(graded.scan, graded.predictions.model), Event()
    options = {"get_focus_index": lambda: 15, "on_batch": lambda _: stop.set(), "thread_count": 1}
    analysis.run(backend, lambda: None, stop=stop, **options)
    return analysis.create_result(graded.prototypes)


def test_cancelled_analysis_has_no_grade(cancelled):
    assert (cancelled.grade, cancelled.no_grade_reason) == (None, "the analysis is not finished")


def test_preview_starts_at_focus(cancelled, graded, backend):
    assert sum(result.grade is not None for result in cancelled.slices) == backend.batch_size
    assert cancelled.slice_percent[15] == pytest.approx(graded.slice_percent[15], abs=5)


def test_cancelled_analysis_resumes(cancelled, graded, backend):
    predictions = run_inference(SegmentationEditor(cancelled.predictions), backend)
    resumed = replace(cancelled, predictions=predictions)
    assert resumed.involvement_percent == graded.involvement_percent


@pytest.fixture(scope="module")
def corrected(graded):
    lungs = graded.lungs
    return correct_lesions(graded, {12: lungs[12] > 0, 13: 0 * lungs[13], 14: lungs[14] == 2})


def test_slice_grade_follows_correction(corrected):
    assert [corrected.slices[index].grade for index in (12, 13)] == ["CT-4", "CT-0"]


def test_heatmap_follows_correction(corrected):
    heatmap, lungs = corrected.heat(), corrected.lungs[14]
    assert not heatmap[13].any()
    assert heatmap[14][lungs == 2].mean() > 20 * heatmap[14][lungs == 1].mean()


def test_borderline_slice_is_reviewed_first(graded):
    is_lung = graded.lungs[12] > 0
    half = (np.cumsum(is_lung) <= is_lung.sum() / 2).reshape(is_lung.shape) & is_lung
    items = list_review_items(correct_lesions(graded, {12: half}))
    assert items[0] == (12, "between CT-2 and CT-3")


@pytest.fixture(scope="module")
def diseased_scan(public_data):
    return read_scan(public_data / "dicom" / "ricord")


@pytest.fixture(scope="module")
def healthy_scan(public_data):
    return read_scan(public_data / "volumes" / "lidc0003_ct.nii.gz")


@pytest.mark.slow
def test_real_diseased_scan(diseased_scan):
    result = analyse(diseased_scan)
    assert result.grade in ("CT-1", "CT-2")
    assert np.median(diseased_scan.hu[result.heat() > 100]) > -650  # opacities, not aerated lung


def test_real_healthy_scan(healthy_scan):
    assert analyse(healthy_scan).grade == "CT-0"


def test_radiograph_is_rejected(healthy_scan):
    projection = healthy_scan.hu.mean(axis=1).repeat(3, axis=0)
    image = np.interp(projection, (-900, -200), (-1350, 150))
    with pytest.raises(ScanError, match="No lungs"):
        analyse(Scan(image[None], healthy_scan.affine, spacing_known=False))


def test_real_abdomen_is_rejected(diseased_scan, healthy_scan):
    for scan, first_index in ((diseased_scan, 54), (healthy_scan, 65)):
        with pytest.raises(ScanError, match="No lungs"):
            analyse(replace_hu(scan, scan.hu[first_index:]))


@pytest.mark.parametrize("patient", ["020", "133", "156"])
def test_tightly_cropped_slices_are_graded(public_data, patient):
    """Magnified apices and severe disease are the valid inputs closest to being rejected."""
    paths = sorted((public_data / "percent").glob(f"{patient}_*"))[:8]
    assert len(paths) == 8
    assert all(analyse(read_scan(path, lung_window=True)).slices[0].grade for path in paths)
