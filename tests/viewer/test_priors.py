"""The priors window."""

import numpy as np
import pytest
from export.factories import (
    make_chest,
    read_pdf_text,
    save_chest_nifti,
    save_nifti,
    write_identifying_study,
)
from qtpy.QtCore import QPoint, Qt
from qtpy.QtGui import QKeySequence
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QApplication
from scan.builders import reorient_scan, write_dicom_series
from viewer.driver import RIGHT_BUTTON, voxel_to_point

from napari_covid_severity import Scan
from napari_covid_severity.job import Job
from napari_covid_severity.rendering.display import WINDOWS
from napari_covid_severity.scan.sample import generate_chest, synthetic_scan
from napari_covid_severity.viewer.priors.linked_view import CURRENT, PRIOR
from napari_covid_severity.viewer.priors.priors_panel import PriorsWindow
from napari_covid_severity.worklist import Worklist

pytestmark = [pytest.mark.viewer, pytest.mark.slow]
SHAPE = (24, 128, 128)
RED, GREEN, BLUE = range(3)


@pytest.fixture
def home():
    """Keep the data directory of `class_driver`, instead of a new one for each test."""


@pytest.fixture
def driver(class_driver):
    return class_driver


def write_study(directory, right, left, slice_offset=0, **tags):
    scan = synthetic_scan(SHAPE, right, left, marked=False)
    hu = np.pad(scan.hu, ((slice_offset, 0), (0, 0), (0, 0)), "edge")
    return write_dicom_series(Scan(hu, scan.affine), directory, **tags)


def find_panel(driver):
    windows = driver.window.findChildren(PriorsWindow)
    return next((window.widgets[0] for window in windows if window.isVisible()), None)


def open_panel(driver, *, anonymous=False):
    driver.widget.export_panel.anonymous_checkbox.value = anonymous
    driver.press_keys("Shift+P")
    panel = find_panel(driver)
    panel.native.window().resize(1300, 720)
    return panel


def wait_for_follow_up(driver, panel):
    driver.wait_until(lambda: not panel.comparison.status_text.endswith("…"))
    return panel.comparison.follow_up


def open_prior(driver, panel, path):
    driver.stub_file_dialogs(path)
    driver.click(panel.open_directory_button if path.is_dir() else panel.open_file_button)
    return wait_for_follow_up(driver, panel)


def press_keys(driver, panel, keys):
    window = panel.native.window()
    window.activateWindow()
    driver.wait_until(window.isActiveWindow)
    QTest.keySequence(panel.current_viewport, QKeySequence(keys))


def get_prior_captions(panel):
    menu = panel.prior_menu.native
    return [menu.itemText(index) for index in range(menu.count())]


def sample_pixels(viewport):
    """Return every fourth pixel as an RGB array."""
    image = viewport.grab().toImage()
    points = np.ndindex(image.height() // 4, image.width() // 4)
    colors = [image.pixelColor(4 * x, 4 * y).getRgb()[:3] for y, x in points]
    return np.reshape(colors, (image.height() // 4, -1, 3))


def find_tinted_columns(viewport, channel):
    """Return the x of each pixel where `channel` exceeds green, as a fraction of the width."""
    pixels = sample_pixels(viewport)
    return np.nonzero(pixels[..., channel] - pixels[..., GREEN] > 20)[1] / pixels.shape[1]


class TestSamePatient:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def sessions(cls, class_driver, tmp_path_factory):
        """Open another patient and the current scan, then a prior while the window is open."""
        driver, root = class_driver, tmp_path_factory.mktemp("scans")
        tags = {"PatientID": "B", "PatientName": "Other^Otto"}
        driver.open_scan(write_study(root / "other", 0.2, 0.2, **tags))
        driver.open_scan(write_study(root / "current", 0.45, 0.1, StudyDate="20210314"))
        panel = open_panel(driver)
        prior = write_study(root / "prior", 0.1, 0.45, slice_offset=3, StudyDate="20210308")
        driver.controller.loader.open_path(prior)
        driver.wait_until(lambda: panel.comparison.prior)
        return driver.controller.session_manager.sessions

    @pytest.fixture
    def panel(self, driver, sessions):
        """The open window in its initial view, or a new one if the last test closed it."""
        if not (panel := find_panel(driver)):
            driver.controller.session_manager.activate(sessions[1])
            driver.wait_until_idle()
            panel = open_panel(driver)
        wait_for_follow_up(driver, panel)
        panel.view.configure(plane=0, window=WINDOWS["Lung"], shows_change=True)
        panel.view.go_to_voxel(CURRENT, (12, 70, 42))
        panel.view.fit_view()
        return panel

    def test_selects_same_patient(self, panel):
        assert get_prior_captions(panel) == ["1. Invented Ida · 2021-03-08 · series 5"]
        assert panel.comparison.follow_up.days == [0, 6]

    def test_viewport_layout(self, panel):
        current, prior = panel.current_viewport, panel.prior_viewport
        assert "2021-03-14" in " ".join(current.get_corner_text().top_right)
        assert "Prior" in prior.get_corner_text().top_right[0]
        assert min(current.width(), prior.width()) > 600

    def test_table_shows_change(self, driver, panel):
        headings = panel.table.column_headers[1:]
        regions = {
            name: dict(zip(headings, map(float, cells), strict=True))
            for name, *cells in driver.get_cell_texts(panel.table)
        }
        assert regions["Right lower lobe*"]["New mL"] > 50
        assert regions["Left lower lobe*"]["Resolved mL"] > 50

    def test_change_map_sides(self, panel):
        """New disease is on the patient's right, and resolved disease on the left."""
        markers = panel.current_viewport.get_marker_positions()
        assert markers["R"].x() < markers["L"].x()
        assert np.median(find_tinted_columns(panel.current_viewport, RED)) < 0.45
        assert np.median(find_tinted_columns(panel.prior_viewport, BLUE)) > 0.55

    def test_key_hides_change_map(self, driver, panel):
        press_keys(driver, panel, "Q")
        assert not panel.change_map_checkbox.value
        assert not find_tinted_columns(panel.current_viewport, RED).size

    def test_scrolling_is_linked(self, driver, panel):
        get_index = panel.view.get_slice_index
        driver.scroll(panel.current_viewport, -2)
        assert (get_index(CURRENT), get_index(PRIOR)) == (14, 17)
        driver.scroll(panel.prior_viewport, 1)
        press_keys(driver, panel, "Up")
        assert (get_index(CURRENT), get_index(PRIOR)) == (12, 15)

    def test_crosshair_is_linked(self, driver, panel):
        point = voxel_to_point(panel.prior_viewport, (0, 70, 90))
        driver.drag(panel.prior_viewport, point, point)
        assert panel.view.get_crosshair(CURRENT) == pytest.approx((12, 70, 90), abs=1)

    def test_window_is_linked(self, driver, panel):
        panel.view.configure(shows_change=False)
        brightness = sample_pixels(panel.prior_viewport).mean()
        driver.drag(panel.current_viewport, QPoint(300, 200), QPoint(300, 260), RIGHT_BUTTON)
        assert sample_pixels(panel.prior_viewport).mean() < brightness - 10

    def test_pan_is_linked(self, driver, panel):
        origin = panel.prior_viewport.get_projection()[:, 3]
        driver.drag(panel.current_viewport, QPoint(300, 200), QPoint(340, 190))
        assert panel.prior_viewport.get_projection()[:, 3] - origin == pytest.approx((40, -10))

    def test_zoom_is_linked(self, driver, panel):
        current, prior = panel.current_viewport, panel.prior_viewport
        scale = prior.get_projection()[0, 2]
        driver.scroll(current, 3, Qt.KeyboardModifier.ControlModifier)
        assert prior.get_projection()[0, 2] == current.get_projection()[0, 2] > 1.4 * scale

    def test_coronal_plane_is_aligned(self, driver, panel):
        press_keys(driver, panel, "C")
        assert set(panel.prior_viewport.get_marker_positions()) == set("HFRL")
        assert panel.plane_menu.current_choice == "Coronal"
        prior_point = voxel_to_point(panel.prior_viewport, panel.view.get_crosshair(PRIOR))
        current_point = voxel_to_point(panel.current_viewport, panel.view.get_crosshair(CURRENT))
        assert prior_point.y() == pytest.approx(current_point.y(), abs=8)

    def test_intermediate_scan_joins_trend(self, driver, panel, sessions, tmp_path):
        panel.view.configure(plane=1)
        follow_up = open_prior(driver, panel, write_study(tmp_path / "oldest", 0.05, 0.05))
        assert follow_up.days == [0, 4, 10]
        assert panel.prior_menu.native.currentText() == "2. Invented Ida · 2021-03-04 · series 5"
        assert (len(sessions), panel.view.plane) == (3, 1)
        sessions[2].set_reader_grade("CT-4")
        assert not panel.save_pdf_button.enabled
        driver.click(panel.update_button)
        assert wait_for_follow_up(driver, panel).results[1].grade == "CT-4"
        panel.native.window().reject()

    def test_other_patient_closes_window(self, driver, panel, sessions):
        driver.controller.session_manager.activate(sessions[0])
        driver.wait_until(lambda: not driver.window.findChildren(PriorsWindow))


class TestPriorSelection:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def open_scans(cls, class_driver, tmp_path_factory):
        root = tmp_path_factory.mktemp("scans")
        other = Scan(generate_chest((12, 96, 96), 0.2, 0.1, seed=1)[0], make_chest().affine)
        tags = {"PatientID": "B", "StudyDate": "20210301"}
        class_driver.open_scan(write_dicom_series(other, root / "other", **tags))
        class_driver.open_scan(write_identifying_study(root / "current", 0.6))

    @pytest.fixture
    def panel(self, driver):
        panel = open_panel(driver, anonymous=True)
        yield panel
        panel.native.window().reject()

    @pytest.fixture
    def mismatched_panel(self, driver, panel):
        driver.click(panel.any_patient_checkbox)
        driver.select_option(panel.prior_menu, "2021-03-01")
        return panel

    @pytest.fixture
    def confirmed_panel(self, driver, mismatched_panel):
        driver.click(mismatched_panel.same_patient_checkbox)
        assert wait_for_follow_up(driver, mismatched_panel)
        return mismatched_panel

    def test_other_patient_is_not_listed(self, panel):
        assert get_prior_captions(panel) == []
        assert "Open a prior" in panel.banner.value

    def test_mismatch_needs_confirmation(self, driver, mismatched_panel):
        assert wait_for_follow_up(driver, mismatched_panel) is None
        assert "(ID B" in mismatched_panel.banner.value

    def test_failed_registration_is_reported(self, driver, confirmed_panel, tmp_path):
        panel, path = confirmed_panel, tmp_path / "follow-up.pdf"
        assert "Registration failed" in panel.banner.value
        assert "New mL" not in panel.table.column_headers
        driver.stub_file_dialogs(path)
        driver.click(panel.save_pdf_button)
        driver.wait_until(lambda: "Saved" in panel.status_label.value)
        driver.click(panel.copy_button)
        for text in (QApplication.clipboard().text(), read_pdf_text(path)):
            for expected in ("The user confirmed", "Opened: Series 1", "failed"):
                assert expected in text
            assert "Zebedee" not in text

    def test_new_prior_resets_confirmation(self, driver, confirmed_panel, tmp_path):
        panel = confirmed_panel
        assert open_prior(driver, panel, save_chest_nifti(tmp_path / "unnamed.nii", 0.1)) is None
        assert not panel.same_patient_checkbox.value
        assert not panel.save_pdf_button.enabled

    def test_swap_reverses_change(self, driver, panel, tmp_path):
        open_prior(driver, panel, save_chest_nifti(tmp_path / "unnamed.nii", 0.1))
        driver.click(panel.same_patient_checkbox)
        new_ml = wait_for_follow_up(driver, panel).volume("new_ml")
        driver.click(panel.swap_button)
        resolved_ml = wait_for_follow_up(driver, panel).volume("resolved_ml")
        assert resolved_ml == pytest.approx(new_ml, rel=0.1)
        assert new_ml > 300

    def test_directory_selects_latest_prior(self, driver, panel, tmp_path):
        for day, patient_id in ((1, "MADE-UP-7"), (2, "MADE-UP-7"), (3, "C"), (5, "MADE-UP-7")):
            tags = {"StudyInstanceUID": f"2.25.{day}0", "StudyDate": f"2021030{day}"}
            directory = tmp_path / f"disc/{day}"
            write_dicom_series(make_chest(day / 10), directory, PatientID=patient_id, **tags)
        follow_up = open_prior(driver, panel, tmp_path / "disc")
        assert follow_up.results[0].scan.exam.study_date == "20210302"
        assert len(get_prior_captions(panel)) == 3
        assert not panel.same_patient_checkbox.visible

    def test_ambiguous_prior_prompts(self, driver, panel, tmp_path):
        hu, affine = reorient_scan(make_chest(0.1), "LPS")
        gray = ((hu + 1350) * (255 / 1500)).clip(0, 255).astype(np.uint8)
        driver.accept_next_dialog()
        open_prior(driver, panel, save_nifti(tmp_path / "8-bit.nii", gray, affine))
        driver.wait_until(lambda: panel.same_patient_checkbox.visible)

    def test_unreadable_prior_is_reported(self, driver, panel, tmp_path):
        (tmp_path / "notes.txt").write_text("no scan")
        assert open_prior(driver, panel, tmp_path / "notes.txt") is None
        assert "DICOM" in panel.banner.value


def test_worklist_supplies_prior(driver, tmp_path):
    def write_dated_study(patient_id, date):
        tags = {"PatientID": patient_id, "StudyDate": date, "StudyInstanceUID": f"1.2.{date}"}
        scan = synthetic_scan(SHAPE, right=int(date[-2:]) / 50)
        return write_dicom_series(scan, tmp_path / date, **tags)

    for source in (write_dated_study("7", "20210304"), write_dated_study("8", "20210310")):
        Worklist().add(Job().run(source))
    driver.open_scan(write_dated_study("7", "20210420"))
    panel = open_panel(driver)
    driver.wait_until(lambda: panel.comparison.follow_up)
    assert len(get_prior_captions(panel)) == 1
    assert panel.comparison.follow_up.days == [0, 47]
