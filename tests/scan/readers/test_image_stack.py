import shutil
import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps
from scan.builders import write_nifti
from skimage import data

from napari_covid_severity.scan import (
    LUNG_WINDOW,
    AmbiguousScanError,
    ScanError,
    looks_like_ct,
    read_scan,
)
from napari_covid_severity.scan.sample import synthetic_scan
from napari_covid_severity.scan.watermark import is_synthetic


@pytest.fixture
def image(chest):
    return Image.fromarray(np.interp(chest.hu[3], LUNG_WINDOW, [0, 255]).round().astype(np.uint8))


@pytest.mark.parametrize(
    ("name", "mode", "tolerance_hu"),
    [
        ("a.png", "L", 3),
        ("a.png", "RGBA", 3),
        ("a.png", "P", 3),
        ("a.JPG", "RGB", 20),
        ("a.bmp", "P", 3),
        ("a.tif", "RGB", 3),
        ("a.tif", "P", 3),
    ],
)
def test_reads_greyscale_image_as_single_slice(chest, image, tmp_path, name, mode, tolerance_hu):
    image.convert(mode).save(path := tmp_path / name, **{"quality": 100} if "JPG" in name else {})
    assert looks_like_ct(path)
    with pytest.raises(AmbiguousScanError, match="--lung-window"):
        read_scan(path)
    scan = read_scan(path, lung_window=True)
    assert scan.is_single_slice and not scan.spacing_known
    np.testing.assert_allclose(scan.hu, chest.hu[3:4].clip(*LUNG_WINDOW), atol=tolerance_hu)


def test_applies_exif_orientation(chest, image, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.png", exif=exif)
    scan = read_scan(tmp_path / "a.png", lung_window=True)
    np.testing.assert_allclose(scan.hu, chest.hu[3:4].clip(*LUNG_WINDOW), atol=3)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("intercept", [-1024, -32768])
def test_16_bit_image_requires_intercept(chest, tmp_path, name, intercept):
    Image.fromarray((chest.hu[3].astype(int) - intercept).astype("u2")).save(tmp_path / name)
    assert looks_like_ct(tmp_path / name)
    with pytest.raises(AmbiguousScanError, match=f"--intercept {intercept}") as raised:
        read_scan(tmp_path / name)
    scan = read_scan(tmp_path / name, **raised.value.choices[0].options)
    np.testing.assert_array_equal(scan.hu, chest.hu[3:4])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_tiff_orientation_matches_pillow(chest, tmp_path, orientation):
    stored = Image.fromarray(chest.hu[3].astype("f4"))
    stored.getexif()[ExifTags.Base.Orientation] = orientation
    tifffile.imwrite(tmp_path / "a.tif", chest.hu[3], extratags=[(274, "H", 1, orientation)])
    np.testing.assert_array_equal(
        read_scan(tmp_path / "a.tif").hu[0], ImageOps.exif_transpose(stored)
    )


@pytest.fixture(
    params=[("i2", {"compression": "lzw"}), ("f8", {"bigtiff": True}), ("f4", {"imagej": True})],
    ids=["lzw", "bigtiff", "imagej"],
)
def tiff_stack(request, chest, tmp_path):
    dtype, options = request.param
    tifffile.imwrite(path := tmp_path / "a.tiff", chest.hu.astype(dtype), **options)
    return path


def test_tiff_stack_defaults_to_head_first(chest, tiff_stack):
    scan = read_scan(tiff_stack)
    np.testing.assert_array_equal(scan.hu, chest.hu)
    assert looks_like_ct(tiff_stack)
    assert not scan.spacing_known


def test_tiff_stack_accepts_user_geometry(chest, tiff_stack):
    scan = read_scan(tiff_stack, orientation="LPS", spacing=chest.spacing[::-1])
    np.testing.assert_array_equal(scan.hu, chest.hu[::-1])
    assert scan.spacing_known
    assert scan.spacing == pytest.approx(chest.spacing)


def test_rejects_truncated_tiff_stack(tiff_stack):
    content = tiff_stack.read_bytes()
    for length in np.linspace(4, len(content) - 200, 12).astype(int):
        tiff_stack.write_bytes(content[:length])
        with pytest.raises(ScanError, match="truncated"):
            read_scan(tiff_stack)


@pytest.mark.parametrize("layout", [{}, {"tile": (32, 32)}])
def test_rejects_truncated_tiff_strip(chest, tmp_path, layout):
    tifffile.imwrite(path := tmp_path / "a.tiff", chest.hu, compression="packbits", **layout)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        page = tiff.pages[5]
        shorter = [count // 2 for count in page.databytecounts]
        page.tags["TileByteCounts" if layout else "StripByteCounts"].overwrite(shorter)
    with pytest.raises(ScanError, match="damaged"):
        read_scan(path)


def test_microscopy_tiff_does_not_look_like_ct(tmp_path):
    # A camera offset of 1000 gives this the histogram of a CT without its intercept.
    cells = np.where(data.coins() > 120, 1000, 0) + data.coins() // 8
    tifffile.imwrite(path := tmp_path / "a.tif", cells.astype("u2"))
    assert not looks_like_ct(path)
    assert not looks_like_ct(tmp_path)


def test_rejects_hyperstack(chest, tmp_path):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, np.stack([chest.hu] * 2, axis=1).astype("f4"), imagej=True)
    assert not looks_like_ct(path)
    with pytest.raises(ScanError, match="4-D"):
        read_scan(path)


@pytest.fixture
def stack_directory(chest, tmp_path):
    (tmp_path / "ct").mkdir()
    for number, plane in enumerate(chest.hu + 1024, start=1):
        Image.fromarray(plane.astype("u2")).save(tmp_path / "ct" / f"s3_{number}.png")
    return tmp_path / "ct"


def test_reads_numbered_images_as_stack(chest, stack_directory):
    write_nifti(stack_directory / "lungs.nii", (chest.hu < -500).astype("u1"), chest.affine)
    for path in (stack_directory, shutil.make_archive(stack_directory, "zip", stack_directory)):
        assert looks_like_ct(path)
        np.testing.assert_array_equal(read_scan(path, intercept=-1024).hu, chest.hu)


def test_reads_one_image_of_stack_as_single_slice(stack_directory):
    assert read_scan(stack_directory / "s3_2.png", intercept=-1024).is_single_slice


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda f: [(f / f"s3_{n}.png").unlink() for n in (5, 6)], "gap"),
        (lambda f: shutil.copy(f / "s3_1.png", f / "s4_1.png"), "repeat"),
        (lambda f: shutil.copy(f / "s3_1.png", f / "cover.png"), "not one numbered series"),
        (lambda f: Image.new("L", (9, 9)).save(f / "s3_5.png"), "differ in size"),
        (lambda f: Image.fromarray(data.camera()[:40, :48]).save(f / "s3_5.png"), "do not follow"),
    ],
)
def test_rejects_inconsistent_stack(stack_directory, modify, message):
    modify(stack_directory)
    with pytest.raises(ScanError, match=message):
        read_scan(stack_directory, intercept=-1024)


@pytest.mark.parametrize("side", [9000, 12000, 60000])
def test_rejects_oversized_image(image, tmp_path, side):
    image.save(path := tmp_path / "a.png")
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(ScanError, match="too large"):
        read_scan(path)


def test_watermark_survives_tiff(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", synthetic_scan((12, 96, 80)).hu)
    assert all(map(is_synthetic, read_scan(tmp_path / "a.tif").hu))


def test_rejects_colour_photograph(tmp_path):
    Image.fromarray(data.astronaut()[::4, ::4]).save(path := tmp_path / "a.jpg")
    assert not looks_like_ct(path)
    with pytest.raises(ScanError, match="colour"):
        read_scan(path, lung_window=True)


@pytest.mark.parametrize("load_photograph", [data.camera, data.coins, data.page, data.horse])
def test_photographs_do_not_look_like_ct(tmp_path, load_photograph):
    Image.fromarray(load_photograph()).save(tmp_path / "a.png")
    assert not looks_like_ct(tmp_path / "a.png")
