"""napari's reader and sample-data contributions."""

import numpy as np
import pytest
from napari.components import ViewerModel
from PIL import Image
from scan.builders import reorient_scan, write_dicom_series
from scan.itk_files import write_itk

from napari_covid_severity.viewer.reader import PLUGIN_NAME, get_reader

pytestmark = pytest.mark.viewer


def test_reader_accepts_ct(scan_file):
    assert get_reader(str(scan_file))


def test_reader_declines_photos(tmp_path):
    Image.new("RGB", (64, 64), "red").save(tmp_path / "photo.png")
    assert get_reader(str(tmp_path / "photo.png")) is None
    assert get_reader(str(tmp_path)) is None


def test_reader_declines_microscopy(tmp_path):
    cells = np.random.default_rng(0).poisson(900, (64, 64)).astype("u2")
    Image.fromarray(cells).save(tmp_path / "cells.tif")
    assert get_reader(str(tmp_path / "cells.tif")) is None


def test_tiff_stack_opens_as_one_scan(sample, tmp_path):
    paths = [str(tmp_path / f"{index}.tif") for index in range(len(sample.hu))]
    for path, image in zip(paths, sample.hu, strict=True):
        Image.fromarray(image.astype("f4")).save(path)
    [layer] = ViewerModel().open(sorted(paths), stack=True, plugin=PLUGIN_NAME)
    np.testing.assert_array_equal(layer.metadata["scan"].hu, sample.hu)


@pytest.mark.slow
def test_nrrd_is_graded(empty_driver, sample, graded, tmp_path):
    path = write_itk(tmp_path / "a.nrrd", *reorient_scan(sample, "RAS"))
    empty_driver.viewer.open(path, plugin=PLUGIN_NAME)
    empty_driver.wait_until(lambda: empty_driver.display.finished_result)
    assert empty_driver.result.involvement_percent == graded.involvement_percent


@pytest.mark.slow
def test_contributions_open_widget(empty_driver, sample, tmp_path):
    driver, layers = empty_driver, empty_driver.viewer.layers
    driver.viewer.window.remove_dock_widget(driver.dock)
    write_dicom_series(sample, tmp_path)
    driver.viewer.open(sorted(tmp_path.iterdir()), plugin=PLUGIN_NAME)
    assert sum("scan" in layer.metadata for layer in layers) == 1
    driver.wait_until(lambda: "Lesions" in layers)
    driver.open_widget()
    driver.viewer.open_sample(PLUGIN_NAME, "synthetic-chest")
    driver.wait_until_idle()
    assert "Synthetic" in driver.session.layer.name
    assert driver.result.grade == "CT-2"
    assert len(driver.controller.session_manager.sessions) == 2
