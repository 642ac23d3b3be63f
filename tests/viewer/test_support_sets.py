"""Labelling slices, curating the support set, and explaining grades."""

import shutil
from functools import cache

import numpy as np
import pytest
from qtpy.QtCore import Qt
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QLineEdit, QListView
from scan.builders import write_nifti

from napari_covid_severity import SupportSet
from napari_covid_severity.model.loading import BUNDLED_DIRECTORY, SETTINGS_FILE
from napari_covid_severity.scan.sample import generate_chest, synthetic_scan

pytestmark = [pytest.mark.viewer, pytest.mark.slow]


def get_saved_labels():
    return [example.label for example in SupportSet().examples()]


def get_captions(gallery):
    return [gallery.model().index(row).data() for row in range(len(gallery.items))]


def fill_next_dialog(driver, *texts):
    def fill(dialog):
        for field, text in zip(dialog.findChildren(QLineEdit), texts, strict=True):
            field.setText(text)

    driver.accept_next_dialog(fill)


@cache
def get_true_lungs():
    return generate_chest((24, 160, 176), 0, 0, seed=0)[1]


def set_involvement(driver, percents, *, anterior_slices=()):
    """Give each slice its true lungs, with lesion over a percent of them, posterior by default."""
    layers = driver.viewer.layers
    lungs, lesions = layers["Lungs"].data.copy(), layers["Lesions"].data.copy()
    for index, percent in percents.items():
        lungs[index], lesions[index] = get_true_lungs()[index], 0
        pixels = np.flatnonzero(lungs[index])[:: 1 if index in anterior_slices else -1]
        lesions[index].flat[pixels[: len(pixels) * percent // 100]] = 1
    layers["Lungs"].data, layers["Lesions"].data = lungs, lesions
    expected = pytest.approx(list(percents.values()), abs=0.2)
    driver.wait_until(lambda: driver.result.slice_percent[list(percents)].tolist() == expected)


def label_slice(driver, slice_index, class_index):
    driver.crosshair.go_to_slice(slice_index)
    driver.click(driver.widget.slice_panel.grade_buttons[class_index])


def select_model_copy(driver, directory, class_prefix="CT-"):
    shutil.copytree(BUNDLED_DIRECTORY, directory)
    settings = (directory / SETTINGS_FILE).read_text().replace('"bundled"', '"site"')
    (directory / SETTINGS_FILE).write_text(settings.replace('"CT-', f'"{class_prefix}'))
    driver.select_tab("Support set")
    driver.stub_file_dialogs(directory)
    driver.click(driver.widget.support_set_panel.settings_panel.model_button)
    driver.wait_until(lambda: driver.result.predictions.model.settings.name == "site")
    driver.wait_until_idle()
    driver.wait_until(lambda: driver.result.prototypes.name != "bundled")


def create_set(driver, name, classes):
    driver.select_tab("Support set")
    fill_next_dialog(driver, name, ", ".join(classes))
    driver.click(driver.widget.support_set_panel.settings_panel.new_set_button)
    driver.wait_until(lambda: len(driver.widget.slice_panel.grade_buttons) == len(classes))


class TestLabelling:
    @pytest.fixture
    def panel(self, shared_driver):
        """The slice panel, with slices 10 to 14 just below the threshold of CT-2."""
        set_involvement(shared_driver, {10: 14, 11: 15, 12: 24, 13: 16, 14: 17})
        return shared_driver.widget.slice_panel

    def test_examples_regrade_other_slices(self, shared_driver, panel):
        driver, before = shared_driver, shared_driver.result
        for index in (10, 11, 13, 14):
            previous_classes = driver.result.slice_classes
            label_slice(driver, index, 2)
            count = np.delete(previous_classes != driver.result.slice_classes, index).sum()
            status = panel.undo_panel.status_label.value
            assert status.startswith(f"Added slice {index} as CT-2. {count or 'No'} other")
        assert get_saved_labels() == ["CT-2"] * 4
        assert panel.card.heading == "Axial slice 14: CT-2 (yours)"
        assert (before.slices[12].grade, driver.result.slices[12].grade) == ("CT-1", "CT-2")
        assert driver.result.grade == before.grade

    def test_implausible_relabel_is_excluded(self, shared_driver, panel):
        heatmap = shared_driver.viewer.layers["Grad-CAM"].data
        assert heatmap[14].any()
        for index, class_index in ((10, 2), (14, 2), (14, 0)):
            label_slice(shared_driver, index, class_index)
        assert get_saved_labels() == ["CT-2", "CT-0"]
        assert "excluded" in panel.undo_panel.status_label.value
        assert "17% involved" in panel.undo_panel.status_label.value
        assert not heatmap[14].any()

    def test_clearing_label_is_undoable(self, shared_driver, panel):
        label_slice(shared_driver, 10, 2)
        label_slice(shared_driver, 14, 0)
        shared_driver.click(panel.clear_label_button)
        assert get_saved_labels() == ["CT-2"]
        assert shared_driver.result.slices[14].reader_grade is None
        assert panel.undo_panel.status_label.value == ""
        shared_driver.click(panel.undo_panel.button)
        assert shared_driver.result.slices[14].reader_grade == "CT-0"

    def test_scan_only_label_leaves_set_unchanged(self, shared_driver, panel):
        driver = shared_driver
        label_slice(driver, 10, 2)
        prototype_hash = driver.result.prototypes.hash
        driver.click(panel.teach_checkbox)
        label_slice(driver, 12, 4)
        driver.click(panel.teach_checkbox)
        assert (get_saved_labels(), driver.result.prototypes.hash) == (["CT-2"], prototype_hash)
        assert driver.viewer.layers["Slice grades"].data[12, 0, 0] == 5
        assert panel.undo_panel.status_label.value == "Slice 12 is CT-4 in this scan only."
        driver.press_keys("U")
        assert (get_saved_labels(), driver.result.slices[12].reader_grade) == (["CT-2"], None)

    def test_undo_restores_grades(self, shared_driver, panel):
        driver, heatmap = shared_driver, shared_driver.viewer.layers["Grad-CAM"].data
        before, heatmap_before = driver.result, heatmap.copy()
        for index, class_index in ((10, 2), (11, 2), (13, 2), (14, 2), (14, 0)):
            label_slice(driver, index, class_index)
        for _ in range(5):
            driver.press_keys("U")
        assert (get_saved_labels(), driver.result.slices) == ([], before.slices)
        np.testing.assert_array_equal(heatmap, heatmap_before)

    def test_slice_without_lung_cannot_be_labelled(self, shared_driver):
        shared_driver.crosshair.go_to_slice(0)
        shared_driver.press_keys("Alt+1")
        assert get_saved_labels() == []
        assert not shared_driver.widget.slice_panel.grade_buttons[1].native.isEnabled()

    def test_slice_grade_follows_correction(self, shared_driver):
        widget, layers = shared_driver.widget, shared_driver.viewer.layers
        heatmap, frames = layers["Grad-CAM"].data, layers["Slice grades"].data
        set_involvement(shared_driver, {12: 0})
        assert (heatmap[12].any(), frames[12, 0, 0]) == (False, 1)
        set_involvement(shared_driver, {12: 60})
        assert (heatmap[12].any(), frames[12, 0, 0]) == (True, 4)
        assert widget.large_plane.get_corner_text().bottom_right[0] == "CT-3"
        assert widget.slice_panel.card.heading == "Axial slice 12: CT-3, 60% involved"


class TestExplanation:
    @pytest.fixture
    def panel(self, shared_driver):
        """The explanation panel on slice 20, which is an example."""
        label_slice(shared_driver, 20, 2)
        shared_driver.select_tab("Explanation")
        return shared_driver.widget.explanation_panel

    def test_nearest_examples_are_shown(self, shared_driver, panel):
        model, gallery = shared_driver.controller.model_selection.model, panel.gallery
        own_caption, bundled_caption = get_captions(gallery)[:2]
        number = int(gallery.items[1].example.key.removeprefix("bundled-"))
        assert "slice 20 of this scan" in own_caption
        assert f"{model.percents[number]:.0f}% involved, by radiologists" in bundled_caption
        icon = gallery.model().index(1).data(Qt.ItemDataRole.DecorationRole).pixmap(56).toImage()
        is_yellow = [icon.pixelColor(x, y).red() > 160 for y in range(56) for x in range(56)]
        lesion_fraction = np.mean(model.mask_thumbnails[number] == 2)
        assert np.mean(is_yellow) == pytest.approx(lesion_fraction, abs=0.03)

    def test_double_click_goes_to_example(self, shared_driver, panel):
        shared_driver.crosshair.go_to_slice(7)
        shared_driver.select_tab("Support set")
        gallery = shared_driver.widget.support_set_panel.gallery
        position = gallery.visualRect(gallery.model().index(0)).center()
        for click in (QTest.mouseClick, QTest.mouseDClick):
            click(gallery.viewport(), Qt.MouseButton.LeftButton, pos=position)
        assert shared_driver.crosshair.slice_index == 20

    def test_healthy_class_has_empty_heatmap(self, shared_driver, panel):
        heatmap = shared_driver.viewer.layers["Grad-CAM"].data
        shared_driver.select_option(panel.class_menu, "CT-0")
        assert not heatmap.any()
        shared_driver.select_option(panel.class_menu, "each slice")
        assert heatmap.any()

    def test_cam_methods_redraw_current_slice(self, shared_driver, panel):
        heatmap = shared_driver.viewer.layers["Grad-CAM"].data
        grad_cam = heatmap.copy()
        previous_maps = [grad_cam[20]]
        for method in ("Grad-CAM++", "HiResCAM", "LayerCAM"):
            shared_driver.select_option(panel.method_menu, method)
            shared_driver.wait_until(
                lambda method=method: f"shows {method};" in panel.status_label.value
            )
            assert heatmap[20].any()
            assert all((heatmap[20] != other).any() for other in previous_maps)
            np.testing.assert_array_equal(heatmap[19], grad_cam[19])
            previous_maps.append(heatmap[20].copy())
        shared_driver.select_option(panel.method_menu, "Grad-CAM")
        shared_driver.wait_until(lambda: (heatmap == grad_cam).all())


class TestCuration:
    @pytest.fixture
    def panel(self, shared_driver):
        """The support set panel, with a plausible example and one that is excluded."""
        set_involvement(shared_driver, {14: 30, 8: 10})
        for index, keys in ((14, "Alt+0"), (8, "Alt+1")):
            shared_driver.crosshair.go_to_slice(index)
            shared_driver.press_keys(keys)
        shared_driver.select_tab("Support set")
        panel = shared_driver.widget.support_set_panel
        shared_driver.select_option(panel.filter_menu, "All")
        return panel

    @staticmethod
    def relabel_excluded(driver, panel):
        driver.select_option(panel.filter_menu, "CT-0 (1)")
        panel.gallery.selectAll()
        driver.select_option(panel.relabel_menu, "CT-2")
        driver.select_option(panel.filter_menu, "All")

    @staticmethod
    def export_set(driver, panel, path):
        """Return the items that the confirmation dialog previewed."""
        items = []
        driver.accept_next_dialog(lambda dialog: items.extend(dialog.findChild(QListView).items))
        driver.stub_file_dialogs(path)
        driver.click(panel.export_button)
        driver.wait_until(path.exists)
        return items

    def test_exclusion_is_explained(self, shared_driver, panel):
        assert "excluded" in get_captions(panel.gallery)[0]
        assert "30% involved" in panel.exclusion_label.value
        assert "Leave-one-out" in panel.summary_label.value
        shared_driver.select_option(panel.filter_menu, "Excluded (1)")
        assert [item.example.slice for item in panel.gallery.items] == [14]

    def test_relabel_updates_scan(self, shared_driver, panel):
        self.relabel_excluded(shared_driver, panel)
        assert get_saved_labels() == ["CT-1", "CT-2"]
        assert shared_driver.result.slices[14].reader_grade == "CT-2"

    def test_removal_keeps_scan_labels(self, shared_driver, panel):
        self.relabel_excluded(shared_driver, panel)
        panel.gallery.setCurrentIndex(panel.gallery.model().index(0))
        shared_driver.click(panel.remove_button)
        assert get_saved_labels() == ["CT-2"]
        shared_driver.accept_next_dialog()
        shared_driver.click(panel.reset_button)
        assert (get_saved_labels(), shared_driver.result.slices[14].reader_grade) == ([], "CT-2")
        shared_driver.click(panel.undo_panel.button)
        assert get_saved_labels() == ["CT-2"]

    def test_merge_restores_exported_example(self, shared_driver, panel, tmp_path):
        assert len(self.export_set(shared_driver, panel, tmp_path / "set.sqlite")) == 2
        panel.gallery.setCurrentIndex(panel.gallery.model().index(0))
        shared_driver.click(panel.remove_button)
        assert len(panel.gallery.items) == 1
        shared_driver.click(panel.merge_button)
        shared_driver.wait_until(lambda: len(panel.gallery.items) == 2)

    def test_import_keeps_own_settings(self, shared_driver, panel, tmp_path):
        driver, settings = shared_driver, panel.settings_panel
        self.relabel_excluded(driver, panel)
        self.export_set(driver, panel, tmp_path / "set.sqlite")
        driver.click(settings.bundled_checkbox)
        assert list(driver.result.slices[12].distances) == ["CT-1", "CT-2"]
        fill_next_dialog(driver, "from Ana")
        driver.click(panel.import_button)
        driver.wait_until(lambda: settings.set_menu.value == "from Ana")
        assert len(driver.result.prototypes.examples) == 77
        driver.select_option(settings.set_menu, "default")
        driver.wait_until(lambda: len(driver.result.prototypes.examples) == 2)


def test_example_follows_correction_across_models(driver, tmp_path):
    def assert_example_matches_slice():
        prototypes, (example,) = driver.result.prototypes, SupportSet().examples()
        assert prototypes.set_aside == {}
        embedding = driver.result.predictions.embeddings[12]
        np.testing.assert_array_equal(prototypes.embeddings[-1], embedding)
        lesions = SupportSet().load_image(example.key).masks[1]
        np.testing.assert_array_equal(lesions, driver.viewer.layers["Lesions"].data[12])

    set_involvement(driver, {12: 1})
    label_slice(driver, 12, 2)
    assert "excluded" in driver.widget.slice_panel.undo_panel.status_label.value
    set_involvement(driver, {12: 40})
    assert_example_matches_slice()
    select_model_copy(driver, tmp_path / "model")
    assert driver.result.slice_percent[12] == pytest.approx(40, abs=0.2)
    assert_example_matches_slice()


def test_practice_set_is_isolated(driver, graded, tmp_path):
    chest, patient_session = synthetic_scan((12, 96, 96)), driver.session
    panel, scan_menu = driver.widget.support_set_panel, driver.widget.open_panel.scan_menu
    write_nifti(tmp_path / "renamed.nii", chest.hu, chest.affine)
    driver.open_scan(tmp_path / "renamed.nii")
    driver.press_keys("Alt+1")
    assert "to the practice set" in driver.widget.slice_panel.undo_panel.status_label.value
    assert (get_saved_labels(), len(driver.result.prototypes.examples)) == ([], 76)
    assert driver.display.compute_result(patient_session).prototypes.hash == graded.prototypes.hash
    assert driver.controller.support_sets.clinical_set.path == SupportSet().path
    driver.select_tab("Support set")
    assert panel.settings_panel.set_menu.current_choice.startswith("Practice")
    assert not panel.export_button.enabled

    driver.select_option(scan_menu, "1. ")
    assert (driver.result.slices, panel.gallery.items) == (graded.slices, [])
    driver.press_keys("Alt+1")
    assert get_saved_labels() == ["CT-1"]
    driver.select_option(scan_menu, "2. ")
    assert "slice 6 of this scan" in get_captions(panel.gallery)[0]


def test_custom_classes_persist(driver, tmp_path):
    create_set(driver, "CO-RADS", ["<b>1</b>", "R&D", "5"])
    assert "no examples" in driver.widget.scan_panel.warnings_label.value
    driver.press_keys("Alt+1")
    assert driver.result.slices[9].grade == "R&D"

    driver.reopen_widget()
    driver.press_keys("U")  # the undo stack did not survive
    assert driver.result.slices[9].grade == "R&D"

    select_model_copy(driver, tmp_path / "model")
    assert (driver.result.slices[9].grade, driver.result.slices[12].reader_grade) == ("R&D", "R&D")


def test_model_with_own_classes_needs_new_set(driver, tmp_path):
    label_slice(driver, 8, 2)
    select_model_copy(driver, tmp_path / "model", class_prefix="band ")
    assert driver.result.slices[20].grade.startswith("band ")
    assert "classes of its own" in driver.widget.support_set_panel.exclusion_label.value
    driver.press_keys("Alt+1")
    assert "New set…" in driver.pop_messages()[0]

    create_set(driver, "location", ["front", "back"])
    set_involvement(driver, dict.fromkeys(range(9, 15), 20), anterior_slices=(9, 11, 13))
    driver.select_tab("Read")
    for index in (9, 10, 13, 14):
        label_slice(driver, index, 1 - index % 2)
    assert [driver.result.slices[index].grade for index in (11, 12)] == ["front", "back"]
    heatmap = driver.viewer.layers["Grad-CAM"].data
    assert heatmap[11, :64].sum() > 10 * heatmap[11, 64:].sum()
    assert heatmap[12, 64:].sum() > 10 * heatmap[12, :64].sum()


def test_undo_keeps_other_viewers_example(driver, sample):
    label_slice(driver, 12, 2)
    SupportSet().add(sample.hu[13], "CT-3")
    for _ in range(2):
        driver.press_keys("U")
    assert (get_saved_labels(), driver.result.slices[12].reader_grade) == (["CT-3"], None)
    assert not driver.widget.slice_panel.undo_panel.button.enabled
