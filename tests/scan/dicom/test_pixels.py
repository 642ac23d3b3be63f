import subprocess

import numpy as np
import pytest
from pydicom import uid
from scan.builders import (
    assert_scans_equal,
    compress_datasets,
    make_dicom_slices,
    make_multi_frame,
    set_tags,
    write_datasets,
    write_dicom_series,
)

from napari_covid_severity.scan import AmbiguousScanError, ScanError, looks_like_ct, read_scan

SYNTAXES = [
    uid.ImplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
    uid.DeflatedExplicitVRLittleEndian,
    uid.RLELossless,
    uid.JPEGLosslessSV1,
    uid.JPEGLSLossless,
    uid.JPEG2000Lossless,
]
SIGNED = {"signed": True, "intercept": 0}


@pytest.mark.parametrize("storage", [{"bits": 12}, SIGNED, SIGNED | {"bits": 13}], ids=str)
@pytest.mark.parametrize("syntax", SYNTAXES, ids=lambda syntax: syntax.keyword)
def test_lossless_syntax_is_exact(chest, tmp_path, syntax, storage):
    scan = read_scan(write_dicom_series(chest, tmp_path, syntax=syntax, **storage))
    assert_scans_equal(scan, chest)
    assert scan.warnings == ()


@pytest.mark.parametrize("syntax", SYNTAXES, ids=lambda syntax: syntax.keyword)
def test_multi_frame_per_frame_rescale(chest, tmp_path, syntax):
    slices = make_dicom_slices(chest)[::2] + make_dicom_slices(chest, intercept=-2000)[1::2]
    scan = read_scan(write_datasets(compress_datasets(make_multi_frame(slices), syntax), tmp_path))
    assert_scans_equal(scan, chest)
    assert [frame.number for frame in scan.dicom.frames[:3]] == [1, 7, 2]


def test_rescale_differs_between_slices(chest, tmp_path):
    beyond_int16 = make_dicom_slices(chest, intercept=-32768)
    half_slope = make_dicom_slices(chest, SeriesInstanceUID=beyond_int16[0].SeriesInstanceUID)
    for dataset in half_slope:
        dataset.PixelData, dataset.RescaleSlope = (dataset.pixel_array * 2).tobytes(), 0.5
    write_datasets(beyond_int16[:5] + half_slope[5:], tmp_path)
    assert_scans_equal(read_scan(tmp_path), chest)


def test_unused_bits_are_cleared(chest, tmp_path):
    for dataset in (slices := make_dicom_slices(chest, bits=12)):
        dataset.PixelData = (dataset.pixel_array | 0x4000).tobytes()
    assert_scans_equal(read_scan(write_datasets(slices, tmp_path)), chest)


def test_high_padding_becomes_air(chest, tmp_path):
    for dataset in (slices := make_dicom_slices(chest)):
        dataset.pixel_array[:2] = 63536
        dataset.PixelData = dataset.pixel_array.tobytes()
        dataset.add_new("PixelPaddingValue", "SS", -2000)
    scan = read_scan(write_datasets(slices, tmp_path))
    assert (scan.hu[:, :2] == -1024).all()
    np.testing.assert_array_equal(scan.hu[:, 2:], chest.hu[:, 2:])


@pytest.mark.parametrize(
    ("options", "tolerance_hu"), [("+e1 +fs 1", 0), ("+el +sv 6", 0), ("+ee +q 100", 4)]
)
def test_reads_dcmtk_jpeg(chest, tmp_path, options, tolerance_hu, require_program):
    require_program("dcmcjpeg")
    for file in write_dicom_series(chest, tmp_path, bits=12).iterdir():
        subprocess.run(["dcmcjpeg", *options.split(), file, file], check=True)
    scan = read_scan(tmp_path)
    np.testing.assert_allclose(scan.hu, chest.hu, atol=tolerance_hu)
    assert bool(scan.warnings) == bool(tolerance_hu)


def test_missing_intercept_requires_option(chest, tmp_path):
    write_datasets(
        set_tags(make_dicom_slices(chest), RescaleIntercept=None, RescaleSlope=None), tmp_path
    )
    assert looks_like_ct(tmp_path)
    with pytest.raises(AmbiguousScanError, match="--intercept"):
        read_scan(tmp_path)
    assert_scans_equal(read_scan(tmp_path, intercept=-1024), chest)


def test_rejects_partly_missing_intercept(chest, tmp_path):
    del (slices := make_dicom_slices(chest))[4].RescaleIntercept
    with pytest.raises(ScanError, match="rescale intercept"):
        read_scan(write_datasets(slices, tmp_path))


def test_unneeded_options_are_ignored(chest, tmp_path):
    write_dicom_series(chest, tmp_path)
    assert_scans_equal(
        read_scan(tmp_path, lung_window=True, intercept=-1000, orientation="RAS"), chest
    )


def test_lossy_compression_warns(chest, tmp_path):
    scan = read_scan(write_dicom_series(chest, tmp_path, LossyImageCompression="01"))
    assert "with loss" in scan.warnings[0]
