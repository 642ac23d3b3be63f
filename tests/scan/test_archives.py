import bz2
import gzip
import io
import lzma
import pickle
import tarfile
import zipfile
from importlib import import_module
from pathlib import Path

import pytest
from pydicom import dcmread
from scan.builders import assert_scans_equal, write_dicom_series

from napari_covid_severity.scan import ScanError, archives, compression, looks_like_ct, read_scan

COMPRESSORS = {
    "a.tar": bytes,
    "a.tar.gz": gzip.compress,
    "a.tbz2": bz2.compress,
    "a.tar.xz": lzma.compress,
    "a.tar.zst": lambda data: import_module([*compression._MODULE_BY_MAGIC.values()][-1]).compress(
        data
    ),
    "download": gzip.compress,
}


def make_tar(directory):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        archive.add(directory, "study")
    return buffer.getvalue()


def gzip_files(directory):
    for file in list(directory.iterdir()):
        file.with_suffix(".dcm.gz").write_bytes(gzip.compress(file.read_bytes()))
        file.unlink()
    return directory


@pytest.fixture
def series(chest, tmp_path):
    return write_dicom_series(chest, tmp_path / "series")


@pytest.fixture(scope="module", params=COMPRESSORS)
def tar_path(request, chest, tmp_path_factory):
    directory = write_dicom_series(chest, tmp_path_factory.mktemp("series"))
    (directory / "._slice000.dcm").write_bytes(b"\0\5\x16\7")
    path = tmp_path_factory.mktemp("tar") / request.param
    path.write_bytes(COMPRESSORS[request.param](make_tar(directory)))
    return path


@pytest.fixture(scope="module")
def unpickled_scan(tar_path):
    return pickle.loads(pickle.dumps(read_scan(tar_path)))


def test_reads_tar(chest, tar_path, unpickled_scan):
    assert_scans_equal(unpickled_scan, chest)
    assert looks_like_ct(tar_path)
    assert unpickled_scan.warnings == ()


def test_source_frame_reopens_tar(unpickled_scan):
    with unpickled_scan.dicom.frames[4].open() as file:
        assert dcmread(file).InstanceNumber == 5


def test_reads_gzipped_slices(chest, series, tmp_path):
    (tmp_path / "a.tar").write_bytes(make_tar(gzip_files(series)))
    for path in (series, series / "slice003.dcm.gz", tmp_path / "a.tar"):
        assert_scans_equal(scan := read_scan(path), chest)
        with scan.dicom.frames[4].open() as file:
            assert dcmread(file).InstanceNumber == 5


def test_rejects_corrupt_gzipped_slice(series):
    file = gzip_files(series) / "slice011.dcm.gz"
    content = file.read_bytes()
    for corrupt in (
        content[:-8] + bytes(4) + content[-4:],
        content[:-3],
        content[:900],
        content[:30],
    ):
        file.write_bytes(corrupt)
        with pytest.raises(ScanError, match="damaged"):
            read_scan(series)


def test_rejects_corrupt_tar(series, tmp_path):
    content, path = make_tar(series), tmp_path / "a.tar"
    last_offset = tarfile.open(fileobj=io.BytesIO(content)).getmembers()[-1].offset  # noqa: SIM115
    compressed = gzip.compress(content)
    for corrupt in (
        *(content[:length] for length in (100, last_offset, last_offset + 100, last_offset + 3000)),
        content[:last_offset] + b"x" + content[last_offset + 1 :],
        compressed[: len(compressed) // 2],
        compressed[:-8] + bytes(4) + compressed[-4:],
        lzma.compress(content)[:-30],
    ):
        path.write_bytes(corrupt)
        with pytest.raises(ScanError, match="damaged"):
            read_scan(path)


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz", "zeros.tar.gz"])
def test_rejects_decompression_bomb(series, tmp_path, monkeypatch, name):
    monkeypatch.setattr(compression, "RATIO_CHECK_MIN_BYTES", 2**20)
    path, zeros = tmp_path / name, bytes(2**24)
    if name == "a.zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("a.dcm", zeros)
    else:
        (series / "zeros").write_bytes(zeros)
        path.write_bytes(gzip.compress(make_tar(series) if name == "a.tar.gz" else zeros))
    with pytest.raises(ScanError, match="too large"):
        read_scan(path)


def test_rejects_too_many_members(series, tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_MEMBER_COUNT", 10)
    (path := tmp_path / "a.tar").write_bytes(make_tar(series))
    with pytest.raises(ScanError, match="over 10 files"):
        read_scan(path)


def test_finds_siblings_with_equal_inodes(chest, series, monkeypatch):
    monkeypatch.setattr(Path, "samefile", lambda *_: True)
    monkeypatch.setattr("os.path.samestat", lambda *_: True)
    assert_scans_equal(read_scan(series / "slice003.dcm"), chest)
