"""The effusion layer and its volume in the dock."""

import nibabel as nib
import numpy as np
import pytest
from export.factories import save_chest_nifti

from napari_covid_severity.rendering.display import EFFUSION_COLORS, WINDOWS, hex_to_rgba
from napari_covid_severity.rendering.slabs import Slab
from napari_covid_severity.viewer.layers.writers import write_layer
from napari_covid_severity.viewer.planes.compositing import composite_slice

pytestmark = pytest.mark.viewer
REGION = np.s_[10:14, 140:150, 50:70]  # behind the right lung
VOXEL = 12, 145, 60


def add_effusion(driver):
    effusion = np.zeros(driver.session.scan.hu.shape, np.uint8)
    effusion[REGION] = 1
    driver.session.editor.replace_effusion(effusion)
    driver.display.redraw()
    driver.wait_until_idle()
    return driver.viewer.layers["Effusion"]


class TestEffusionLayer:
    def test_absent_without_effusion(self, shared_driver):
        assert "Effusion" not in shared_driver.viewer.layers
        assert not shared_driver.widget.scan_panel.effusion_label.visible

    def test_dock_shows_volume(self, shared_driver):
        add_effusion(shared_driver)
        label, ml = shared_driver.widget.scan_panel.effusion_label, shared_driver.result.effusion_ml
        assert label.visible
        assert label.value == f"Effusion (estimated): right {ml['right']:.0f} mL"

    @pytest.mark.parametrize("plane", range(3))
    def test_outlined_in_plane(self, shared_driver, plane):
        add_effusion(shared_driver).opacity = 1
        hu, overlays = shared_driver.session.scan.hu, shared_driver.display.overlays
        image = composite_slice(
            hu, overlays, plane, VOXEL[plane], Slab(), WINDOWS["Lung"], (200, 200)
        )
        assert (image == hex_to_rgba(EFFUSION_COLORS[1])[:3]).all(axis=2).any()

    def test_toggles_with_other_overlays(self, shared_driver):
        layer = add_effusion(shared_driver)
        for expected in (False, True):
            shared_driver.press_keys("Q")
            assert layer.visible == expected

    def test_follows_corrections(self, shared_driver):
        layer = add_effusion(shared_driver)
        expected, buffer = layer.data.copy(), shared_driver.display.overlays.mask_buffer
        buffer.lungs[REGION] = 1
        buffer.commit()
        assert not layer.data.any()
        assert not shared_driver.widget.scan_panel.effusion_label.visible
        shared_driver.controller.undo_stack.undo()
        assert expected.any()
        np.testing.assert_array_equal(layer.data, expected)

    def test_saves_as_nifti(self, shared_driver, tmp_path):
        (path,) = write_layer(str(tmp_path / "fluid.nii"), add_effusion(shared_driver).data, {})
        assert nib.load(path).get_fdata().sum() == shared_driver.result.effusion.sum()

    def test_removed_for_next_scan(self, shared_driver, tmp_path):
        add_effusion(shared_driver)
        first_session = shared_driver.session
        shared_driver.open_scan(save_chest_nifti(tmp_path / "other.nii"))
        assert "Effusion" not in shared_driver.viewer.layers
        shared_driver.controller.session_manager.activate(first_session)
        shared_driver.wait_until_idle()
        assert shared_driver.viewer.layers["Effusion"].data[VOXEL] == 1
