from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from pydicom import dcmread
from scan.builders import (
    TILTED_TAGS,
    assert_scans_equal,
    get_marker_position,
    make_dicom_slices,
    make_phantom,
    write_datasets,
    write_dicom_series,
)

from napari_covid_severity.scan import AmbiguousScanError, ScanError, read_scan
from napari_covid_severity.scan.dicom.reader import read_dicom
from napari_covid_severity.scan.dicom.spacing import compute_uniform_positions, interpolate_planes


@pytest.mark.parametrize("code", ["LPS", "LPI", "RAS", "RPI", "ALS", "LIP", "PIL", "SRA"])
def test_orientation_from_shuffled_slices(tmp_path, code):
    rng = np.random.default_rng(list(code.encode()))
    expected = make_phantom(shape=(10, 16, 20), spacing=rng.uniform(0.4, 6, 3))
    slices = make_dicom_slices(expected, code, PatientPosition="FFP", SpacingBetweenSlices=-9)
    for dataset, number in zip(slices, rng.permutation(len(slices)), strict=True):
        dataset.InstanceNumber = int(number)
    shuffled = [slices[index] for index in rng.permutation(len(slices))]
    assert_scans_equal(read_scan(write_datasets(shuffled, tmp_path)), expected)


def test_source_grid_matches_frames(chest, tmp_path):
    scan = read_scan(write_dicom_series(chest, tmp_path, "RPS"))
    array, affine = scan.to_source_grid(scan.hu)
    assert scan.dicom.evenly_spaced
    for index, frame in enumerate(scan.dicom.frames):
        with frame.open() as file:
            dataset = dcmread(file)
        np.testing.assert_array_equal(array[:, :, index].T + 1024, dataset.pixel_array)
        corner = (affine @ [0, 0, index, 1])[:3] * [-1, -1, 1]
        np.testing.assert_allclose(corner, dataset.ImagePositionPatient)


@pytest.mark.parametrize("tilt_tag", [20, -20, 0])
def test_gantry_tilt_ignores_tilt_tag(tmp_path, tilt_tag):
    untilted = make_phantom(shape=(24, 40, 48))
    cosine, sine = np.cos(np.radians(20)).round(6), np.sin(np.radians(20)).round(6)
    tags = {"ImageOrientationPatient": [1, 0, 0, 0, cosine, sine], "GantryDetectorTilt": tilt_tag}
    scan = read_scan(write_dicom_series(untilted, tmp_path, **tags))
    right, anterior, superior = get_marker_position(untilted)
    row_offset_mm = untilted.affine[1, 3] - anterior
    expected = (
        right,
        untilted.affine[1, 3] - row_offset_mm * cosine,
        superior + row_offset_mm * sine,
    )
    np.testing.assert_allclose(get_marker_position(scan), expected, atol=1.5)
    assert "20.0 degrees" in scan.warnings[0]
    assert scan.to_source_grid(scan.hu)[0].shape == (48, 40, 24)


def test_header_rounding_is_not_resampled(chest, tmp_path):
    for index, dataset in enumerate(slices := make_dicom_slices(chest)):
        dataset.ImagePositionPatient[2] += 0.04 * (index in (3, 4, 8))
        dataset.ImageOrientationPatient[1] = 0.00001 * (index % 2)
    scan = read_scan(write_datasets(slices, tmp_path))
    assert_scans_equal(scan, chest)
    assert scan.warnings == ()


@pytest.fixture(
    scope="module",
    params=[
        ([0, 1, 2, 3, 4, 5, 7, 7, 7, 9, 11, 11], "unevenly"),
        ([0, 1, 2, 3, 5, 5, 6, 7, 8, 9, 10, 11], "One slice"),
    ],
    ids=["uneven", "missing slice"],
)
def uneven(request, chest, tmp_path_factory):
    """A series of only the `kept` slices of `chest`, and the slice expected in each plane."""
    plane_to_slice, warning = request.param
    slices, kept = make_dicom_slices(chest, "LPI"), sorted(set(plane_to_slice))
    scan = read_scan(write_datasets([slices[n] for n in kept], tmp_path_factory.mktemp("uneven")))
    return SimpleNamespace(scan=scan, plane_to_slice=plane_to_slice, kept=kept, warning=warning)


def test_uneven_spacing_is_reported(uneven):
    assert uneven.warning in uneven.scan.warnings[0]
    assert not uneven.scan.dicom.evenly_spaced


def test_uneven_spacing_repeats_nearest_slice(chest, uneven):
    np.testing.assert_allclose(uneven.scan.affine, chest.affine)
    np.testing.assert_array_equal(uneven.scan.hu[uneven.kept], chest.hu[uneven.kept])
    np.testing.assert_array_equal(uneven.scan.hu, chest.hu[uneven.plane_to_slice])


def test_uneven_spacing_image_numbers(uneven):
    assert uneven.scan.image_numbers == [index + 1 for index in uneven.plane_to_slice]


def test_uneven_spacing_source_grid(chest, uneven):
    array, _ = uneven.scan.to_source_grid(uneven.scan.hu)
    np.testing.assert_array_equal(array.T[::-1], chest.hu[uneven.kept])


def test_uneven_spacing_ignores_slice_direction(chest, uneven, tmp_path):
    slices = make_dicom_slices(chest, "RPS")[::-1]
    write_datasets([slices[index] for index in uneven.kept], tmp_path)
    assert_scans_equal(read_scan(tmp_path), uneven.scan)


@pytest.mark.parametrize("seed", range(5))
def test_random_spacing_uses_nearest_slice(tmp_path, seed):
    rng = np.random.default_rng(seed)
    locations = np.cumsum(np.repeat(rng.uniform(1, 4, 4), 5)).round(2)
    slices = make_dicom_slices(make_phantom(shape=(20, 16, 16)))
    for dataset, location in zip(slices, locations, strict=True):
        dataset.ImagePositionPatient[2] = location
    scan = read_scan(write_datasets(slices, tmp_path))
    for plane, number, location in zip(scan.hu, scan.image_numbers, scan.positions_mm, strict=True):
        np.testing.assert_array_equal(plane + 1024, slices[number - 1].pixel_array)
        assert abs(locations[number - 1] - location) < np.abs(locations - location).min() + 0.1


@pytest.mark.parametrize(
    ("tags", "true_axes", "fingerprint"),
    [
        ({}, None, "8457930448054406"),
        (TILTED_TAGS, None, "e01ea41b051a7949"),
        ({}, "SPR", "6910b7386f1f1d9e"),
    ],
)
def test_uneven_series_fingerprint_is_stable(tmp_path, tags, true_axes, fingerprint):
    slices = make_dicom_slices(make_phantom(), **tags)
    directory = write_datasets([slices[n] for n in (0, 1, 2, 3, 4, 5, 7, 9, 11)], tmp_path)
    scan = read_dicom(directory, None, False, None, None, true_axes)
    scan = scan.with_true_axes(true_axes) if true_axes else scan
    assert scan.fingerprint.startswith(fingerprint)
    assert not replace(scan, hu=scan.hu + 1).fingerprint.startswith(fingerprint)


@pytest.mark.parametrize("seed", range(10))
def test_interpolate_planes_matches_numpy(seed):
    rng = np.random.default_rng(seed)
    locations = np.cumsum(np.repeat(rng.uniform(1, 5, 4), rng.integers(4, 9, 4)))
    values = rng.integers(-1000, 1000, len(locations))
    uniform, _ = compute_uniform_positions(locations)
    planes = np.zeros((len(uniform), 1), np.int16)
    planes[-len(values) :, 0] = values
    interpolate_planes(planes, locations, uniform)
    np.testing.assert_allclose(planes[:, 0], np.interp(uniform, locations, values), atol=0.51)


def test_rejects_wide_gap(chest, tmp_path):
    slices = make_dicom_slices(chest)
    with pytest.raises(ScanError, match="4 slices are missing"):
        read_scan(write_datasets(slices[:4] + slices[8:], tmp_path))


def test_rejects_non_collinear_positions(chest, tmp_path):
    (slices := make_dicom_slices(chest))[5].ImagePositionPatient[0] += 20
    with pytest.raises(ScanError, match="one line"):
        read_scan(write_datasets(slices, tmp_path))


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ({"ImagePositionPatient": None}, "no image position"),
        ({"ImagePositionPatient": [0, 0, 0]}, "share one position"),
        ({"PixelSpacing": None}, "no pixel spacing"),
    ],
)
def test_rejects_missing_geometry(chest, tmp_path, tags, message):
    with pytest.raises(ScanError, match=message):
        read_scan(write_dicom_series(chest, tmp_path, **tags))


def test_missing_orientation_requires_option(chest, tmp_path):
    write_dicom_series(chest, tmp_path, "RAS", ImageOrientationPatient=None)
    with pytest.raises(AmbiguousScanError, match="--orientation"):
        read_scan(tmp_path)
    assert_scans_equal(read_scan(tmp_path, orientation="RAS"), chest)


def test_single_slice_without_geometry(chest, tmp_path):
    slices = make_dicom_slices(chest, "RPI", ImagePositionPatient=None, PixelSpacing=None)
    scan = read_scan(write_datasets(slices[3:4], tmp_path) / "slice000.dcm")
    assert scan.is_single_slice and not scan.spacing_known
    np.testing.assert_array_equal(scan.hu, chest.hu[3:4])
