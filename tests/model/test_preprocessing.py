import numpy as np
from skimage import exposure

from napari_covid_severity.model.preprocessing import preprocess_slice


def test_first_channel_is_equalised(sample):
    (equalised, windowed), _ = preprocess_slice(sample.hu[12])
    np.testing.assert_allclose(equalised, 255 * exposure.equalize_hist(windowed), atol=1.5)


def test_padding_has_little_effect(sample):
    image, box = preprocess_slice(sample.hu[12])
    padded_image, padded_box = preprocess_slice(np.pad(sample.hu[12], 60, constant_values=-3024))
    np.testing.assert_allclose(np.subtract(padded_box, 60), box, atol=4)
    assert padded_image[1].min() > 40  # air, not the window's minimum
    assert abs(float(padded_image[1].mean()) - image[1].mean()) < 12


def test_body_box_includes_thin_chest_wall():
    y, x = np.ogrid[-1:1:512j, -1:1:512j]
    radius = np.hypot(x / 0.6, y / 0.4)
    hu = np.where((radius < 1) & ((radius > 0.9) | (abs(x) < 0.2)), 30, -900).astype(np.int16)
    assert np.sum(radius[preprocess_slice(hu)[1].region] < 0.9) == np.sum(radius < 0.9)
