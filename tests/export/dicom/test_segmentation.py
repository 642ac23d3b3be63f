"""The DICOM segmentation matches the masks, for every source layout."""

import copy
from types import SimpleNamespace

import highdicom as hd
import nibabel as nib
import numpy as np
import pytest
from export.factories import find_dicom_errors, make_box_chest, make_known_result, misorient_volume
from pydicom import uid
from scan.builders import make_dicom_slices, make_multi_frame, set_tags, write_datasets

from napari_covid_severity import ExportError, Scan, read_lobes, read_scan, write_folder
from napari_covid_severity.lobes.estimation import LOBE_NAMES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def perturb_orientations(datasets):
    for index, dataset in enumerate(datasets):
        dataset.ImageOrientationPatient[1] = 1e-6 * (index % 3)
    return datasets


def add_duplicates(datasets):
    return datasets + set_tags(copy.deepcopy(datasets[4:6]), SOPInstanceUID=uid.generate_uid())


VARIANTS = {
    "plain": lambda datasets: datasets,
    "anonymized": lambda datasets: set_tags(
        datasets,
        **dict.fromkeys(["PatientName", "PatientID", "FrameOfReferenceUID", "StudyInstanceUID"]),
        PatientSex="ANON",
        StudyDate="00000000",
        StudyTime="REMOVED",
        SliceThickness=None,
    ),
    "empty UIDs": lambda datasets: set_tags(datasets, SOPInstanceUID=""),
    "one UID": lambda datasets: set_tags(datasets, SOPInstanceUID="2.25.7"),
    "duplicate positions": add_duplicates,
    "cosines": perturb_orientations,
    "enhanced": make_multi_frame,
}


def export_datasets(datasets, directory):
    (directory / "scan").mkdir()
    for index, dataset in enumerate(datasets):
        dataset.preamble = bytes(128)
        dataset.save_as(directory / "scan" / f"{index}.dcm")  # preserves invalid values
    scan = read_scan(directory / "scan")
    return write_folder(make_known_result(scan), directory / "out", ["dicom"])


def read_masks_by_instance(directory, datasets):
    uids = [dataset.SOPInstanceUID for dataset in datasets]
    return hd.seg.segread(directory / "seg.dcm").get_pixels_by_source_instance(uids)


def stack_hu(datasets):
    return np.stack([dataset.pixel_array.astype(int) - 1024 for dataset in datasets])


@pytest.fixture(
    scope="module",
    params=[*((variant, "LPS") for variant in VARIANTS), ("plain", "RAI"), ("plain", "LIP")],
    ids="-".join,
)
def output_directory(request, tmp_path_factory):
    variant, code = request.param
    datasets = VARIANTS[variant](make_dicom_slices(make_box_chest(), code))
    return export_datasets(datasets, tmp_path_factory.mktemp("export"))


@pytest.fixture(scope="module")
def segmentation(output_directory):
    return hd.seg.segread(output_directory / "seg.dcm")


def test_segment_labels(segmentation):
    labels = [segment.SegmentLabel for segment in segmentation.SegmentSequence]
    lobe_labels = [f"{name} (estimated)" for name in LOBE_NAMES.values()]
    assert labels == ["Right lung", "Left lung", "Lesions", *lobe_labels]


def test_segments_match_nifti_masks(segmentation, output_directory):
    volume = segmentation.get_volume()
    image = nib.Nifti1Image(volume.array.astype("u1"), np.diag([-1, -1, 1, 1]) @ volume.affine)
    actual = nib.as_closest_canonical(image)
    lungs, lesions, lobes = (
        nib.as_closest_canonical(nib.load(output_directory / f"{name}.nii.gz"))
        for name in ("lungs", "lesions", "lobes")
    )
    expected = [lungs.get_fdata() == 1, lungs.get_fdata() == 2, lesions.get_fdata()]
    expected += [lobes.get_fdata() == label for label in (3, 4, 5, 1, 2)]
    assert lesions.get_fdata().sum() == 950
    np.testing.assert_array_equal(actual.get_fdata(), np.stack(expected, -1))
    np.testing.assert_allclose(actual.affine, lungs.affine, atol=1e-3)


@pytest.mark.parametrize("name", ["seg.dcm", "sr.dcm"])
def test_object_passes_validation(output_directory, name, require_program):
    require_program("dciodvfy")
    assert find_dicom_errors(output_directory / name) == []


def test_uneven_frames_match_masks(tmp_path):
    datasets = make_dicom_slices(make_box_chest())
    del datasets[11]
    masks = read_masks_by_instance(export_datasets(datasets, tmp_path), datasets)
    np.testing.assert_array_equal(masks[..., 2], np.isin(stack_hu(datasets), (-301, -300)))


def test_enhanced_frames_referenced_by_number(tmp_path):
    (source,) = make_multi_frame(make_dicom_slices(make_box_chest(), "LPI"))
    segmentation = hd.seg.segread(export_datasets([source], tmp_path) / "seg.dcm")
    masks = segmentation.get_pixels_by_source_frame(source.SOPInstanceUID, range(1, 25))
    np.testing.assert_array_equal(masks[..., 2], np.isin(source.pixel_array, (723, 724)))


@pytest.fixture(scope="module", params=["IRP", "SPR", "PIL"])
def reoriented(request, tmp_path_factory):
    """An export of a series with a wrong orientation, which was read with `true_axes`."""
    code, root = request.param, tmp_path_factory.mktemp("reoriented")
    datasets = make_dicom_slices(Scan(*misorient_volume(make_box_chest(), code)))
    source = write_datasets(datasets, root / "scan")
    result = make_known_result(read_scan(source, true_axes=code))
    output = write_folder(result, root / "out", ["dicom"])
    return SimpleNamespace(
        code=code, datasets=datasets, source=source, result=result, output=output
    )


def test_true_axes_restore_volume(reoriented):
    np.testing.assert_array_equal(reoriented.result.scan.hu, make_box_chest().hu)


def test_reoriented_seg_matches_source_frames(reoriented):
    hu = stack_hu(reoriented.datasets)
    masks = read_masks_by_instance(reoriented.output, reoriented.datasets)
    np.testing.assert_array_equal(masks[..., 2], np.isin(hu, (-301, -300)))
    assert masks[..., 0][hu == -300].all()  # the consolidation is in the right lung
    np.testing.assert_array_equal(masks[..., 3:6].sum(axis=-1), masks[..., 0])


@pytest.mark.parametrize("name", ["lungs", "lobes"])
def test_reoriented_nifti_matches_source_grid(reoriented, name):
    image, result = nib.load(reoriented.output / f"{name}.nii.gz"), reoriented.result
    actual = read_scan(reoriented.source).from_source_grid(image.dataobj, image.affine)
    expected, _ = misorient_volume(result.scan, reoriented.code, getattr(result, name))
    np.testing.assert_array_equal(actual, expected)


def test_reoriented_lobes_round_trip(reoriented):
    mask = read_lobes(reoriented.output / "lobes.nii.gz", reoriented.result)
    np.testing.assert_array_equal(mask.labels, reoriented.result.lobes)


def test_replaced_source_fails_only_dicom_export(tmp_path):
    scan = read_scan(write_datasets(make_dicom_slices(make_box_chest()), tmp_path / "scan"))
    write_datasets(make_dicom_slices(make_box_chest(), PatientID="OTHER"), tmp_path / "scan")
    with pytest.raises(ExportError, match="moved or changed"):
        write_folder(make_known_result(scan), tmp_path / "out", ["dicom", "pdf"])
    suffixes = sorted(path.suffix for path in tmp_path.glob("out/*/[!.]*"))
    assert suffixes == [*[".gz"] * 4, ".json", ".pdf"]
