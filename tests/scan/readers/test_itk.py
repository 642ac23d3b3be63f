import re

import numpy as np
import pytest
from scan.builders import assert_scans_equal, reorient_scan
from scan.itk_files import edit_header, write_itk

from napari_covid_severity.scan import AmbiguousScanError, ScanError, looks_like_ct, read_scan

parametrize_name = pytest.mark.parametrize("name", ["a.nrrd", "a.nhdr", "a.mha", "a.mhd"])
parametrize_compressed = pytest.mark.parametrize("compressed", [False, True])


def find_data_file(header):
    return max(header.parent.iterdir(), key=lambda file: file.stat().st_size)


@parametrize_name
@pytest.mark.parametrize(("code", "compressed"), [("LPS", False), ("RAI", True), ("IRP", True)])
def test_geometry_round_trip(chest, tmp_path, name, code, compressed):
    array, affine = reorient_scan(chest, code)
    (directory := tmp_path / "ascii").mkdir()
    write_itk(directory / name, array, affine, compressed=compressed)
    path = directory.rename(tmp_path / "胸部 Röntgen") / name
    assert_scans_equal(scan := read_scan(path), chest)
    assert looks_like_ct(path) and scan.warnings == ()
    exported, exported_affine = scan.to_source_grid(scan.hu)
    np.testing.assert_array_equal(exported, array)
    np.testing.assert_allclose(exported_affine, affine, atol=1e-4)


def write_nrrd(path, chest, space, affine, *extra_lines):
    *axes, origin = (f"({','.join(map(str, column))})" for column in affine[:3].T)
    lines = ["NRRD0004", "type: short", "dimension: 3", space, "sizes: 12 40 48", "endian: big"]
    lines += [f"space directions: {' '.join(axes)}", f"space origin: {origin}", "encoding: raw"]
    path.write_bytes(
        "\r\n".join([*lines, *extra_lines, "", ""]).encode() + chest.hu.astype(">i2").T.tobytes()
    )
    return path


@pytest.mark.parametrize(
    ("space", "scaling", "extra_lines"),
    [
        ("right-anterior-superior", [1, 1, 1, 1], []),
        ("LAS", [-0.1, 0.1, 0.1, 1], ['space units: "cm" "cm" "cm"']),
        ("Left-Anterior-Superior", [-1, 1, 1, 1], []),
    ],
)
def test_nrrd_space(chest, tmp_path, space, scaling, extra_lines):
    affine = np.diag(scaling) @ chest.affine
    path = write_nrrd(tmp_path / "a.nrrd", chest, f"space: {space}", affine, *extra_lines)
    assert_scans_equal(read_scan(path), chest)


def test_rejects_malformed_nrrd_directions(chest, tmp_path):
    path = write_nrrd(tmp_path / "a.nrrd", chest, "space: Left-Anterior-Superior", chest.affine)
    with pytest.raises(ScanError, match="damaged"):
        read_scan(edit_header(path, "directions: (", "directions: ["))


@pytest.mark.parametrize("space", ["space: 3D-right-handed", "space dimension: 3"])
def test_non_anatomical_nrrd_requires_orientation(chest, tmp_path, space):
    path = write_nrrd(tmp_path / "a.nrrd", chest, space, chest.affine)
    with pytest.raises(AmbiguousScanError, match="no orientation"):
        read_scan(path)
    scan = read_scan(path, orientation="IPL")
    np.testing.assert_array_equal(scan.hu, chest.hu)
    assert scan.spacing == chest.spacing


@pytest.fixture
def conflicting_metaimage(chest, tmp_path):
    """An RPS volume whose TransformMatrix says LPS and whose AnatomicalOrientation says RPS."""
    array, affine = reorient_scan(chest, "RPS")[0], reorient_scan(chest, "LPS")[1]
    return edit_header(write_itk(tmp_path / "a.mha", array, affine), "= RAI", "= LAI")


def test_conflicting_metaimage_requires_orientation(chest, conflicting_metaimage):
    with pytest.raises(AmbiguousScanError, match="disagree") as raised:
        read_scan(conflicting_metaimage)
    scan = read_scan(conflicting_metaimage, **raised.value.choices[1].options)
    np.testing.assert_array_equal(scan.hu, chest.hu)


def test_metaimage_without_matrix_requires_orientation(conflicting_metaimage):
    with pytest.raises(AmbiguousScanError, match="no orientation"):
        read_scan(edit_header(conflicting_metaimage, "TransformMatrix", "Comment"))


@pytest.fixture(params=["a.nhdr", "a.mhd"])
def detached_header(request, chest, tmp_path):
    """A header in `tmp_path / "scan"` whose data file has been moved up to `tmp_path`."""
    (directory := tmp_path / "scan").mkdir()
    path = write_itk(directory / request.param, chest.hu, chest.affine)
    (directory / "a.raw").rename(tmp_path / "a.raw")
    return path


def test_rejects_data_file_outside_directory(detached_header, tmp_path):
    outside, content = tmp_path / "a.raw", detached_header.read_bytes()
    for target in ("../a.raw", "..\\a.raw", str(outside), outside.as_uri(), "-"):
        detached_header.write_bytes(content.replace(b"a.raw", target.encode()))
        with pytest.raises(ScanError, match="outside the header's folder"):
            read_scan(detached_header)


def test_rejects_symlink_outside_directory(detached_header, tmp_path, make_symlink):
    make_symlink(detached_header.with_name("a.raw"), tmp_path / "a.raw")
    with pytest.raises(ScanError, match="outside the header's folder"):
        read_scan(detached_header)


@pytest.mark.parametrize("target", ["LIST", "a%d.raw 1 48 1"])
def test_rejects_data_file_list(detached_header, target):
    with pytest.raises(ScanError, match="list of files"):
        read_scan(edit_header(detached_header, "a.raw", target))


@parametrize_name
@parametrize_compressed
def test_rejects_corrupt_voxels(chest, tmp_path, name, compressed):
    path = write_itk(tmp_path / name, chest.hu, chest.affine, compressed=compressed)
    content = (file := find_data_file(path)).read_bytes()
    bit_flipped = (
        [content[:-900] + bytes([content[-900] ^ 1]) + content[-899:]] if compressed else []
    )
    for corrupt in (content[:-3], content[:-9000], *bit_flipped):
        file.write_bytes(corrupt)
        with pytest.raises(ScanError, match="damaged or truncated"):
            read_scan(path)
    assert looks_like_ct(path)


@pytest.mark.parametrize("name", ["a.nrrd", "a.mha"])
def test_rejects_oversized_volume(chest, tmp_path, name):
    path = write_itk(tmp_path / name, chest.hu, chest.affine)
    with pytest.raises(ScanError, match="too large"):
        read_scan(edit_header(path, "12 40 48", "9000 9000 9000"))


@pytest.mark.parametrize("name", ["a.nrrd", "a.mha"])
def test_rejects_vector_volume(chest, tmp_path, name):
    path = write_itk(tmp_path / name, np.stack([chest.hu] * 3, axis=-1), chest.affine)
    with pytest.raises(ScanError, match=r"4-D|colours"):
        read_scan(path)
    assert not looks_like_ct(path)


@pytest.mark.parametrize("name", ["a.nrrd", "a.mha"])
def test_fuzzed_header_raises_only_scan_error(chest, tmp_path, name):
    content = (path := write_itk(tmp_path / name, chest.hu, chest.affine)).read_bytes()
    rng = np.random.default_rng(0)
    for _ in range(150):
        data = bytearray(content)
        data[rng.integers(400)] = rng.choice(list(b"0129-. \n(=:xe\0\xff"))
        path.write_bytes(data)
        try:
            assert read_scan(path).hu.ndim == 3
        except ScanError as error:
            assert not re.search(r"[/\\]", str(error))
