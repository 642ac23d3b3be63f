"""Grouping of frames into series, and selection of the series to open."""

import re
import shutil

import numpy as np
import pytest
from pydicom import uid
from scan.builders import (
    assert_scans_equal,
    make_dicom_slices,
    make_multi_frame,
    make_phantom,
    write_datasets,
    write_dicom_series,
)

from napari_covid_severity.scan import Scan, ScanError, list_series, read_scan
from napari_covid_severity.scan.dicom import selection
from napari_covid_severity.scan.redaction import redact_message
from napari_covid_severity.scan.sample import generate_chest

AFFINE = np.array([[0, 0, -4.0, 190], [0, -4.0, 0, 190], [-15.0, 0, 0, 0], [0, 0, 0, 1]])
HU, LUNGS, _ = generate_chest((20, 96, 96), 0.1, 0.1, seed=0)
SLICE_INDEX, ROW_INDEX, _ = np.indices(HU.shape)
CAPTURE_TAGS = {"SOPClassUID": uid.SecondaryCaptureImageStorage, "Modality": "OT"}


def add_opacity(region, fraction):
    """Move the lung's HU within `region` towards soft tissue by `fraction`."""
    return np.where((LUNGS > 0) & region, HU + fraction * (30 - HU), HU)


def make_thin_scan(hu):
    """Triple the slice count, so that a ranking by header alone would prefer this scan."""
    return Scan(hu.repeat(3, axis=0), AFFINE @ np.diag([1 / 3, 1, 1, 1]))


def make_abdomen(hu):
    abdomen = np.repeat(hu[-1:], 20, axis=0)
    abdomen[5:15, 28:44, 30:66] = -985
    return Scan(abdomen.repeat(2, axis=0), AFFINE @ np.diag([0.5, 1, 1, 1]))


CHESTS = {
    "mild": HU,
    "consolidated bases": add_opacity(SLICE_INDEX > 10, 1),
    "posterior consolidation, anterior ground glass": add_opacity(
        True, np.where(ROW_INDEX > 46, 1, 0.4)
    ),
}
COMPETING_SERIES = {
    "expiration": lambda hu: make_thin_scan(np.where(LUNGS > 0, hu + 0.2 * (30 - hu), hu)),
    "heart": lambda hu: make_thin_scan(hu[4:18, 22:66, 28:72]),
    "one lung": lambda hu: make_thin_scan(hu[:, :, :52]),
    "upper chest": lambda hu: make_thin_scan(hu[:12]),
    "bases": lambda hu: make_thin_scan(hu[12:]),
    "abdomen": make_abdomen,
}


def write_study(directory, *scans, **tags):
    """Write `scans` as series 1, 2 and so on. `tags` apply to series 1."""
    for number, scan in enumerate(scans, start=1):
        slices = make_dicom_slices(scan, SeriesNumber=number, **(tags if number == 1 else {}))
        write_datasets(make_multi_frame(slices), directory, f"series{number}")
    return directory


@pytest.mark.parametrize("competitor", COMPETING_SERIES)
@pytest.mark.parametrize("chest", CHESTS)
def test_prefers_complete_lungs(tmp_path, chest, competitor):
    expected = Scan(CHESTS[chest], AFFINE)
    assert_scans_equal(
        read_scan(write_study(tmp_path, COMPETING_SERIES[competitor](CHESTS[chest]), expected)),
        expected,
    )


@pytest.mark.parametrize(
    ("tags", "key"),
    [
        ({}, "1"),
        ({"SeriesDescription": "Export, with iodine contrast"}, "1"),
        ({"SeriesDescription": "HRCT EXP 1.0"}, "2"),
        ({"SeriesDescription": "Lung expiratory"}, "2"),
    ],
)
def test_prefers_thinner_series_unless_expiration(tmp_path, tags, key):
    assert (
        read_scan(write_study(tmp_path, make_thin_scan(HU), Scan(HU, AFFINE), **tags)).series_key
        == key
    )


@pytest.fixture(scope="module")
def partial_scan(tmp_path_factory):
    """The scan selected from a study in which no series shows complete lungs."""
    scans = make_thin_scan(HU[14:]), Scan(HU[:12], AFFINE)
    return read_scan(write_study(tmp_path_factory.mktemp("partial"), *scans))


def test_prefers_partial_series_with_most_lung(partial_scan):
    assert partial_scan.series_key == "2"


def test_partial_series_warning_lists_others(partial_scan):
    assert "can open: Series 1" in partial_scan.warnings[0]


def test_prefers_original_to_derived_projection(tmp_path):
    write_study(
        tmp_path,
        make_thin_scan(HU),
        Scan(add_opacity(True, 0.4), AFFINE),
        ImageType=["DERIVED", "SECONDARY"],
    )
    assert read_scan(tmp_path).series_key == "2"


def test_gas_volume_is_not_compared_across_studies(tmp_path):
    write_study(
        tmp_path,
        make_thin_scan(add_opacity(True, 0.4)),
        Scan(HU, AFFINE),
        StudyInstanceUID="2.25.8",
    )
    assert read_scan(tmp_path).series_key == "1"


def test_only_series_skips_coverage(chest, tmp_path, monkeypatch):
    monkeypatch.delattr(selection, "estimate_coverage")
    assert_scans_equal(read_scan(write_dicom_series(chest, tmp_path)), chest)


@pytest.fixture(
    params=[
        {"ImageType": ["DERIVED", "PRIMARY", "AXIAL", "MAT_SPECIFIC"], "RescaleType": "HU"},
        {"ImageType": ["DERIVED", "PRIMARY", "AXIAL", "EFF_ATOMIC_NUM"], "RescaleType": "US"},
        {"SeriesDescription": "Iodine(Water) 1.25"},
        {"SeriesDescription": "Z Effective"},
    ]
)
def spectral_study(request, tmp_path):
    write_dicom_series(make_phantom(seed=1), tmp_path / "map", SeriesNumber=1, **request.param)
    return tmp_path


def test_rejects_spectral_map(spectral_study):
    with pytest.raises(ScanError, match="spectral map"):
        read_scan(spectral_study)


def test_prefers_monoenergetic_series_to_map(chest, spectral_study):
    image_type = ["DERIVED", "PRIMARY", "AXIAL", "VMI"]
    write_dicom_series(chest, spectral_study / "vmi", ImageType=image_type)
    assert_scans_equal(read_scan(spectral_study), chest)


def test_detects_untagged_iodine_map(tmp_path):
    iodine = make_thin_scan(np.select([HU > -200, HU > -950], [HU.clip(0, 300) // 3, 20], -1024))
    assert read_scan(write_study(tmp_path, iodine, Scan(HU, AFFINE))).series_key == "2"
    with pytest.raises(ScanError, match=r"spectral map.*can open: Series 2"):
        read_scan(tmp_path, series=1)


@pytest.fixture(scope="module")
def two_series(chest, tmp_path_factory):
    directory = tmp_path_factory.mktemp("two_series")
    write_dicom_series(make_thin_scan(HU), directory, SeriesNumber=1)
    write_dicom_series(chest, directory / "b", SeriesDescription="Dr Roe")
    return directory


@pytest.fixture(scope="module")
def truncation_error(two_series, tmp_path_factory):
    directory = shutil.copytree(two_series, tmp_path_factory.mktemp("truncated") / "study")
    (file := directory / "slice000.dcm").write_bytes(file.read_bytes()[:-500])
    with pytest.raises(ScanError) as raised:
        read_scan(directory)
    return raised.value


def test_naming_other_series(two_series):
    assert read_scan(two_series).naming_other_series("No.").endswith("12 axial slices, 5 mm apart.")


def test_error_lists_other_series(truncation_error):
    assert re.search(r"truncated.*series 1.*Series 5: Dr Roe", str(truncation_error))


def test_redacted_error_omits_description(truncation_error):
    redacted = redact_message(truncation_error.args[0])
    assert "Series 5: 12 axial" in redacted
    assert "Roe" not in redacted


@pytest.mark.parametrize("numbering", ["slab", "slab and phase", "nothing"])
@pytest.mark.parametrize("slab", [3, 6])
def test_splits_4d_slabs_into_phases(tmp_path, slab, numbering):
    phases, slices = [make_phantom(seed=seed) for seed in range(3)], []
    for phase, scan in enumerate(phases):
        for n, dataset in enumerate(make_dicom_slices(scan, SeriesInstanceUID="2.25.9")):
            rotation = n // slab * 3 + phase
            dataset.InstanceNumber = rotation * slab + n % slab + 1
            dataset.AcquisitionNumber = {"slab": n // slab, "slab and phase": rotation}.get(
                numbering, 1
            )
            slices.append(dataset)
    assert_scans_equal(read_scan(write_datasets(slices, tmp_path)), phases[0])
    for info, scan in zip(list_series(tmp_path), phases, strict=True):
        assert_scans_equal(read_scan(tmp_path, series=info.key), scan)


@pytest.mark.parametrize("unique_keywords", [[], ["SeriesNumber", "StudyInstanceUID"]])
def test_merges_per_slice_series_uids(chest, tmp_path, unique_keywords):
    for number, dataset in enumerate(slices := make_dicom_slices(chest), start=1):
        tags = {"SeriesNumber": number, "StudyInstanceUID": f"2.25.3{number}"}
        dataset.update(
            {"SeriesInstanceUID": uid.generate_uid()} | {k: tags[k] for k in unique_keywords}
        )
    for path in (write_datasets(slices, tmp_path), file := tmp_path / "slice011.dcm"):
        assert_scans_equal(read_scan(path), chest)
    file.write_bytes(file.read_bytes()[:720])
    with pytest.raises(ScanError, match="truncated"):
        read_scan(tmp_path)


@pytest.mark.parametrize("difference", ["patient", "position"])
def test_unrelated_single_slices_are_not_merged(chest, tmp_path, difference):
    for number, dataset in enumerate(slices := make_dicom_slices(chest)):
        dataset.SeriesInstanceUID = uid.generate_uid()
        if difference == "patient":
            dataset.PatientID = f"P{number}"
        else:
            dataset.ImagePositionPatient[2] = number**2
    assert len(list_series(write_datasets(slices, tmp_path))) == 12


def test_reads_secondary_capture_with_position(chest, tmp_path):
    assert_scans_equal(read_scan(write_dicom_series(chest, tmp_path, **CAPTURE_TAGS)), chest)


def test_rejects_secondary_capture_without_position(chest, tmp_path):
    with pytest.raises(ScanError, match="screen captures"):
        read_scan(write_dicom_series(chest, tmp_path, ImagePositionPatient=None, **CAPTURE_TAGS))
