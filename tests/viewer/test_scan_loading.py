"""What the viewer shows after opening a scan, and after failing to."""

import os
import sys
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from qtpy.QtWidgets import QComboBox
from scan.builders import write_dicom_series, write_nifti

from napari_covid_severity import Scan
from napari_covid_severity.errors import get_bug_log_path
from napari_covid_severity.job import Job
from napari_covid_severity.rendering.display import apply_window
from napari_covid_severity.segmentation.editor import SegmentationEditor
from napari_covid_severity.viewer.controller import find_controller

pytestmark = [pytest.mark.viewer, pytest.mark.slow]


def test_requested_qt_binding_is_used():
    """With both installed, the first one imported would be used silently."""
    import qtpy

    assert os.environ.get("PYTEST_QT_API", qtpy.API) == qtpy.API
    assert len({"PyQt5.QtCore", "PyQt6.QtCore"} & set(sys.modules)) == 1


class TestOpenScan:
    def test_scan_panel_matches_api(self, shared_driver, graded):
        panel, percent = shared_driver.widget.scan_panel, graded.involvement_percent
        assert shared_driver.result.involvement_percent == percent
        assert panel.grade_label.value == f"Scan: {graded.grade}"
        assert panel.percent_labels["right"].value.startswith(f"{percent['right']:.1f}%")
        assert (
            panel.volume_labels["left"].value.strip() == f"{graded.involvement_ml['left']:.0f} mL"
        )

    def test_layers_match_api(self, shared_driver, graded):
        layers = shared_driver.viewer.layers
        np.testing.assert_array_equal(layers["Lesions"].data, graded.lesions)
        np.testing.assert_array_equal(layers["Grad-CAM"].data, graded.heat((128, 128)))
        np.testing.assert_array_equal(
            layers["Slice grades"].data[:, 0, 0], graded.slice_classes + 1
        )

    @pytest.mark.parametrize("name", ["Grad-CAM", "Model input"])
    def test_reduced_layer_is_aligned(self, shared_driver, name):
        layer, ct_layer = shared_driver.viewer.layers[name], shared_driver.session.layer
        centre = layer.data_to_world((np.array(layer.data.shape) - 1) / 2)
        np.testing.assert_allclose(ct_layer.world_to_data(centre), (11.5, 79.5, 87.5))

    @pytest.mark.parametrize("index", [0, 9])
    def test_slice_card_follows_slider(self, shared_driver, graded, index):
        shared_driver.viewer.dims.set_current_step(0, index)
        heading = shared_driver.widget.slice_panel.card.heading
        assert heading.startswith(f"Axial slice {index}: {graded.slices[index].grade or 'no lung'}")

    def test_distances_match_api(self, shared_driver, graded):
        widget, expected = shared_driver.widget, graded.slices[9]
        shared_driver.viewer.dims.set_current_step(0, 9)
        distances = widget.slice_panel.card.slice_result.distances
        assert distances == pytest.approx(expected.distances, abs=1e-3)
        caption = "\n".join(widget.large_plane.get_corner_text().bottom_right)
        assert caption.startswith(f"{expected.grade}\n")
        assert all(f"{name}: {value:.2f}" in caption for name, value in expected.distances.items())

    def test_model_input_is_drawn_without_torch(self, shared_driver):
        layer = shared_driver.viewer.layers["Model input"]
        layer.visible = True
        shared_driver.wait_until(lambda: layer.data.any(axis=(1, 2)).all())
        layer.visible = False
        assert "torch" not in sys.modules

    def test_controller_is_found_by_viewer(self, shared_driver):
        assert find_controller(shared_driver.viewer) is shared_driver.controller
        assert find_controller(None) is None

    @pytest.mark.parametrize("theme", ["light", "dark"])
    def test_tabs_fit_small_screen(self, shared_driver, theme):
        shared_driver.viewer.theme, tabs = theme, shared_driver.widget.tabs
        for index in range(tabs.count()):
            tabs.setCurrentIndex(index)
            shared_driver.wait_until_idle()
            page = tabs.currentWidget()
            assert page.widget().width() <= page.viewport().width()
            assert not page.verticalScrollBar().isVisible()
        assert (shared_driver.window.width(), shared_driver.window.height()) == (1366, 730)

    def test_finished_analysis_redraws_all_slices(self, shared_driver, graded, monkeypatch):
        session, centre = shared_driver.session, shared_driver.result.prototypes.centres[4]
        embeddings = np.full_like(session.predictions.embeddings, centre)
        with monkeypatch.context() as patch:
            editor = SegmentationEditor(replace(session.predictions, embeddings=embeddings))
            patch.setattr(session, "editor", editor)
            session.finished.emit()
            frames = shared_driver.viewer.layers["Slice grades"].data[:, 0, 0].copy()
        session.finished.emit()
        np.testing.assert_array_equal(frames, 5 * graded.slice_has_lung)


class TestInvalidInput:
    @pytest.fixture(autouse=True)
    def close_other_scans(self, shared_driver):
        yield
        manager = shared_driver.controller.session_manager
        for session in manager.sessions[1:]:
            manager.close_session(session)

    def test_corrupt_file_keeps_open_scan(self, shared_driver, tmp_path):
        (tmp_path / "bad.nii").write_text("<b>Please sign in</b>" * 40)
        before = shared_driver.result
        shared_driver.open_scan(tmp_path / "bad.nii")
        assert shared_driver.pop_messages() == [shared_driver.widget.open_panel.banner.value]
        assert shared_driver.result is before

    def test_scan_without_lungs_is_not_graded(self, shared_driver, sample, tmp_path):
        write_nifti(tmp_path / "neck.nii", sample.hu[:1].repeat(6, axis=0), sample.affine)
        shared_driver.open_scan(tmp_path / "neck.nii")
        assert "No lungs" in shared_driver.pop_messages()[0]
        assert shared_driver.result.grade is None
        assert not shared_driver.controller.labeller.can_label

    def test_single_slice_gets_slice_grade_only(self, shared_driver, sample, tmp_path):
        driver = shared_driver
        Image.fromarray(apply_window(sample.hu[12])).save(tmp_path / "slice.png")
        driver.accept_next_dialog(lambda dialog: dialog.findChild(QComboBox).setCurrentIndex(0))
        driver.open_scan(tmp_path / "slice.png")
        assert driver.widget.scan_panel.source_label.value == "It is a single slice."
        assert driver.widget.slice_panel.card.slice_result.grade
        assert not driver.viewer.canvas.overlays.scale_bar.visible

    def test_bugs_are_logged_without_identifiers(
        self, shared_driver, scan_file, qtbot, monkeypatch
    ):
        def raise_bug(*_, **__):
            raise KeyError("Jane Doe")

        driver = shared_driver
        monkeypatch.setattr(Job, "read_scan", raise_bug)
        driver.open_scan(scan_file)  # in a background task
        driver.controller.tasks.post(raise_bug)  # in a task's callback
        driver.wait_until_idle()
        with monkeypatch.context() as patch, qtbot.captureExceptions() as exceptions:
            patch.setattr(driver.crosshair, "go_to_slice", raise_bug)
            driver.click(driver.widget.slice_panel.worst_slice_button)  # in a button's action
        messages = [*driver.pop_messages(), *(str(error) for _, error, _ in exceptions)]
        log_path = get_bug_log_path()
        assert ["bug" in text and str(log_path) in text for text in messages] == [True] * 3
        assert log_path.read_text().count("raise_bug") == 3
        assert "Jane" not in "".join([*messages, log_path.read_text()])


def test_two_series_never_mix(empty_driver, sample, graded, tmp_path):
    driver, layers = empty_driver, empty_driver.viewer.layers
    mirrored = Scan(sample.hu[::2, :, ::-1], sample.affine @ np.diag([2, 1, 1, 1]))
    write_dicom_series(sample, tmp_path / "a", SeriesNumber=2, SeriesDescription="thin")
    write_dicom_series(mirrored, tmp_path / "b", SeriesNumber=3, SeriesDescription="thick")
    driver.open_scan(tmp_path)
    driver.select_option(driver.widget.open_panel.series_menu, "thick")
    driver.wait_until_idle()
    assert driver.result.involvement_percent["left"] > driver.result.involvement_percent["right"]
    assert layers["Lesions"].data.shape == mirrored.hu.shape

    driver.select_option(driver.widget.open_panel.scan_menu, "1. ")
    driver.wait_until_idle()
    np.testing.assert_array_equal(layers["Lesions"].data, graded.lesions)
    sessions = driver.controller.session_manager.sessions
    assert [session.layer.visible for session in sessions] == [True, False]

    layers.remove(driver.session.layer)
    driver.wait_until_idle()
    assert driver.result.scan.hu.shape == mirrored.hu.shape
    layers.clear()
    driver.wait_until_idle()
    assert (driver.result, len(layers)) == (None, 0)


def test_real_series_is_graded(empty_driver, public_data):
    empty_driver.open_scan(public_data / "dicom" / "ricord")
    assert empty_driver.result.grade in ("CT-1", "CT-2")
    assert empty_driver.viewer.layers["Grad-CAM"].data.max() > 100
