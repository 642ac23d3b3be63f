import shutil
import tracemalloc
import zlib
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from pydicom import filereader, uid
from pydicom.encaps import encapsulate, get_frame
from scan.builders import (
    assert_scans_equal,
    compress_datasets,
    make_dicom_slices,
    make_multi_frame,
    make_phantom,
    reorient_scan,
    write_datasets,
    write_dicom_series,
    write_nifti,
)

from napari_covid_severity.scan import Scan, ScanError, compression, looks_like_ct, read_scan
from napari_covid_severity.scan.readers import nifti

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
SYNTAXES = [
    uid.ExplicitVRLittleEndian,
    uid.DeflatedExplicitVRLittleEndian,
    uid.RLELossless,
    uid.JPEGLosslessSV1,
    uid.JPEGLSLossless,
    uid.JPEG2000Lossless,
]
parametrize_syntax = pytest.mark.parametrize("syntax", SYNTAXES, ids=lambda syntax: syntax.keyword)


@pytest.fixture(scope="module")
def small_chest():
    return make_phantom(shape=(3, 32, 32))


def fuzz_file(file, scan_path):
    """Corrupt 3 bytes of `file` at a time, and read `scan_path`. Only `ScanError` may be raised."""
    content, rng = file.read_bytes(), np.random.default_rng(0)
    for attempt in range(40):
        data = np.frombuffer(content, np.uint8).copy()
        max_offset = len(data) if attempt % 2 else min(len(data), 1100)
        data[rng.integers(max_offset, size=3)] = rng.integers(256, size=3)
        file.write_bytes(data.tobytes())
        looks_like_ct(scan_path)
        with suppress(ScanError):
            assert read_scan(scan_path, lung_window=True).hu.ndim == 3


@parametrize_syntax
def test_fuzzed_series_raises_only_scan_error(small_chest, tmp_path, syntax):
    write_dicom_series(small_chest, tmp_path, syntax=syntax)
    fuzz_file(tmp_path / "slice001.dcm", tmp_path)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.png", "a.jpg", "a.zip", "slice000.dcm"])
def test_fuzzed_file_raises_only_scan_error(small_chest, tmp_path, name):
    path = tmp_path / name
    if ".nii" in name:
        write_nifti(path, small_chest.hu, small_chest.affine)
    elif name.endswith("zip"):
        shutil.make_archive(tmp_path / "a", "zip", write_dicom_series(small_chest, tmp_path / "d"))
    elif name.endswith("dcm"):
        write_datasets(make_multi_frame(make_dicom_slices(small_chest)), tmp_path)
    else:
        Image.fromarray(((small_chest.hu[0] + 1024) // 5).astype(np.uint8)).save(path)
    fuzz_file(path, path)


@parametrize_syntax
def test_rejects_truncated_last_slice(small_chest, tmp_path, syntax):
    file = write_dicom_series(small_chest, tmp_path, syntax=syntax) / "slice002.dcm"
    content = file.read_bytes()
    for length in [*range(132, 900, 37), len(content) - 200, len(content) - 20]:
        file.write_bytes(content[:length])
        with pytest.raises(ScanError, match="truncated"):
            read_scan(tmp_path)
        assert looks_like_ct(file)


@parametrize_syntax
def test_empty_last_slice_warns(small_chest, tmp_path, syntax):
    (write_dicom_series(small_chest, tmp_path, syntax=syntax) / "slice002.dcm").write_bytes(b"")
    assert "slices may be missing" in read_scan(tmp_path).warnings[0]


@pytest.mark.parametrize(
    "corrupt_stream",
    [
        lambda stream: stream[:700],
        lambda stream: stream[:700] + b"\xff\xd9",
        lambda stream: stream[:300] + b"\xfe" * 200 + stream[500:],
        lambda stream: stream.replace(b"\x10\x00\x28\x00\x30", b"\x10\xff\xff\xff\xff"),
        lambda stream: stream.replace(b"\xff\xc3", b"\xff\x33"),
    ],
    ids=["no end", "ends early", "garbled", "huge", "no frame marker"],
)
def test_rejects_corrupt_jpeg_stream(chest, tmp_path, corrupt_stream):
    slices = compress_datasets(make_dicom_slices(chest), uid.JPEGLosslessSV1)
    slices[4].PixelData = encapsulate([corrupt_stream(get_frame(slices[4].PixelData, 0))])
    with pytest.raises(ScanError, match="damaged"):
        read_scan(write_datasets(slices, tmp_path))


@pytest.mark.parametrize("rows", [np.s_[-1:], np.s_[-5:], np.s_[[0, -1]]])
def test_accepts_jpeg_ending_in_padding(chest, tmp_path, rows):
    slices = make_dicom_slices(chest, signed=True, intercept=0)
    padded, expected = slices[4].pixel_array.copy(), chest.hu.copy()
    padded[rows], expected[7][rows] = -32768, -1024
    slices[4].set_pixel_data(padded, "MONOCHROME2", 16)
    scan = read_scan(write_datasets(compress_datasets(slices, uid.JPEGLosslessSV1), tmp_path))
    np.testing.assert_array_equal(scan.hu, expected)


@pytest.mark.parametrize("location", ["prefix", "header", "sequence", "pixels", "deflated"])
def test_zero_filled_slice_fails_early(small_chest, tmp_path, monkeypatch, location):
    syntax = SYNTAXES[location == "deflated"]
    file = write_dicom_series(small_chest, tmp_path, syntax=syntax) / "slice001.dcm"
    content, zeros = file.read_bytes(), bytes(2**21)
    meta = content[: 144 + int.from_bytes(content[140:144], "little")]
    open_item = b"\x08\0\x40\x11SQ\0\0\xff\xff\xff\xff\xfe\xff\0\xe0\xff\xff\xff\xff"
    corrupt_content = {
        "prefix": content[:132] + zeros,
        "header": meta + zeros,
        "sequence": meta + open_item + zeros,
        "pixels": content[:-100] + zeros,
        "deflated": meta + zlib.compress(zeros, wbits=-15),
    }
    file.write_bytes(corrupt_content[location])
    tag_constructor = mock.Mock(wraps=filereader.BaseTag)
    monkeypatch.setattr(filereader, "BaseTag", tag_constructor)
    with pytest.raises(ScanError, match="damaged"):
        read_scan(tmp_path)
    assert 0 < tag_constructor.call_count < 10_000  # of the 260,000 empty tags


def test_rejects_deflate_bomb(small_chest, tmp_path, monkeypatch):
    monkeypatch.setattr(compression, "RATIO_CHECK_MIN_BYTES", 2**20)
    slices = compress_datasets(
        make_dicom_slices(small_chest, DataSetTrailingPadding=bytes(2**22)), SYNTAXES[1]
    )
    with pytest.raises(ScanError, match="too large"):
        read_scan(write_datasets(slices, tmp_path))


def test_rejects_out_of_range_rle_offset(small_chest, tmp_path):
    slices = compress_datasets(make_dicom_slices(small_chest), uid.RLELossless)
    stream = get_frame(slices[1].PixelData, 0)
    slices[1].PixelData = encapsulate([stream[:8] + b"\xff\xff\xff\x7f" + stream[12:]])
    with pytest.raises(ScanError, match="damaged"):
        read_scan(write_datasets(slices, tmp_path))


def test_ignores_corruption_in_other_series(chest, small_chest, tmp_path):
    write_dicom_series(chest, tmp_path)
    file = write_datasets(make_dicom_slices(small_chest), tmp_path, "other") / "other001.dcm"
    file.write_bytes(file.read_bytes()[:720])
    assert_scans_equal(read_scan(tmp_path), chest)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_rejects_truncated_nifti(chest, tmp_path, name):
    path = write_nifti(tmp_path / name, chest.hu, chest.affine)
    path.write_bytes(path.read_bytes()[:-3])
    assert looks_like_ct(path)
    with pytest.raises(ScanError, match="truncated"):
        read_scan(path)


@pytest.mark.parametrize(
    ("error_type", "message"), [(PermissionError, "denied"), (MemoryError, "memory")]
)
def test_translates_system_errors(small_chest, tmp_path, monkeypatch, error_type, message):
    path = write_nifti(tmp_path / "a.nii", small_chest.hu, small_chest.affine)

    def raise_error(*_):
        raise error_type

    monkeypatch.setattr(Path, "open", raise_error)
    with pytest.raises(ScanError, match=message):
        read_scan(path)


@pytest.mark.parametrize("file_format", ["nifti", "dicom"])
def test_reading_allocates_one_volume(tmp_path, monkeypatch, file_format):
    monkeypatch.setattr(nifti, "SLAB_VOXEL_COUNT", 2**16)
    monkeypatch.setattr("napari_covid_severity.concurrency.threads.CPU_COUNT", 2)
    single_slice = make_phantom(shape=(1, 256, 256))
    scan = Scan(np.repeat(single_slice.hu, 100, axis=0), single_slice.affine)
    if file_format == "nifti":
        path = write_nifti(tmp_path / "a.nii", *reorient_scan(scan, "RAS"))
    else:
        path = write_dicom_series(scan, tmp_path)
        (path / "slice050.dcm").unlink()
    read_scan(path)  # so that imports are not counted
    tracemalloc.start()
    read_scan(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.8 * scan.hu.nbytes
