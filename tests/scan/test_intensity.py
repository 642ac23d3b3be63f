import numpy as np
import pytest

from napari_covid_severity.scan import Scan, ScanError


def make_head(_):
    radius = np.hypot(*np.ogrid[-1:1:64j, -1:1:64j])
    return np.stack([np.select([radius < 0.7, radius < 0.8], [30, 1000], -1000)] * 4)


def make_airless_crop(_):
    rng = np.random.default_rng(0)
    return rng.choice([-100, 45, 50], (4, 32, 32)) + rng.normal(0, 15, (4, 32, 32))


def add_border(hu, value):
    return np.pad(hu, [(0, 0), (4, 4), (4, 4)], constant_values=value)


HOUNSFIELD = {
    "head": make_head,
    "crop without air": make_airless_crop,
    "crop of one lung": lambda hu: hu[:, 15:25, 11:17],
    "only air": lambda hu: np.full_like(hu, -1000),
    "clipped at -1000..400": lambda hu: hu.clip(-1000, 400),
    "metal": lambda hu: np.where(hu > 350, 20000, hu),
}
NOT_HOUNSFIELD = {
    "offset": lambda hu: hu + 1024,
    "offset with padding": lambda hu: add_border(hu + 1024, -2000),
    "offset with padding that reads as air": lambda hu: add_border(hu + 1024, -1024),
    "intercept applied twice": lambda hu: hu - 1024,
    "0..1": lambda hu: (hu + 1024) / 2000,
    "0..1 with NaN": lambda hu: add_border((hu + 1024) / 2000, np.nan),
    "z-scored": lambda hu: (hu - hu.mean()) / hu.std(),
    "8-bit": lambda hu: np.interp(hu, [-1350, 150], [0, 255]).astype(np.uint8),
    "soft tissue window": lambda hu: hu.clip(-160, 240),
    "mask": lambda hu: hu > -500,
    "MR": lambda hu: np.abs(hu + 990) * 0.6,
    "zeros": np.zeros_like,
    "NaN": lambda hu: hu * np.nan,
}
parametrize_slices = pytest.mark.parametrize(
    "slices", [slice(None), slice(3, 4)], ids=["3-D", "single slice"]
)


@parametrize_slices
@pytest.mark.parametrize("name", HOUNSFIELD)
def test_accepts_hounsfield_units(chest, name, slices):
    hu = HOUNSFIELD[name](chest.hu)[slices]
    np.testing.assert_array_equal(Scan(hu, chest.affine).hu, np.rint(hu))


@parametrize_slices
@pytest.mark.parametrize("name", NOT_HOUNSFIELD)
def test_rejects_other_intensities(chest, name, slices):
    with pytest.raises(ScanError, match="not Hounsfield"):
        Scan(NOT_HOUNSFIELD[name](chest.hu)[slices], chest.affine)
