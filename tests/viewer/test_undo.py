"""The undo stack, and undo across tools, scans and the support set."""

import numpy as np
import pytest
from scan.builders import write_nifti

from napari_covid_severity import Reading, SupportSet
from napari_covid_severity.annotations import RULER, Measurement
from napari_covid_severity.errors import StorageError
from napari_covid_severity.viewer.editing.undo_stack import (
    MAX_BYTES,
    MAX_COMMANDS,
    UndoCommand,
    UndoStack,
)


def get_saved_labels():
    return [example.label for example in SupportSet().examples()]


@pytest.mark.parametrize(
    ("size_bytes", "kept_count"), [(0, MAX_COMMANDS), (MAX_BYTES // 3, 3), (2**40, 1)]
)
def test_oldest_commands_are_evicted(size_bytes, kept_count):
    stack, undone = UndoStack(), []
    for number in range(150):
        stack.push(UndoCommand("it", lambda n=number: undone.append(n), size_bytes=size_bytes))
    while stack.last_command:
        stack.undo()
    assert undone == list(range(149, 149 - kept_count, -1))


def test_failed_undo_keeps_command():
    def undo():
        raise StorageError("locked")

    stack = UndoStack()
    stack.push(command := UndoCommand("it", undo))
    with pytest.raises(StorageError):
        stack.undo()
    assert stack.last_command is command


@pytest.mark.viewer
@pytest.mark.slow
class TestViewerUndo:
    def test_every_action_is_undone_in_order(self, shared_driver, sample, tmp_path):
        driver, session = shared_driver, shared_driver.session
        scan_panel, slice_panel = driver.widget.scan_panel, driver.widget.slice_panel
        undo_panel, support_sets = slice_panel.undo_panel, driver.controller.support_sets
        Reading.write(sample, tmp_path / "other.reading", session.annotations, {})
        other_reading = Reading(sample, tmp_path / "other.reading")
        other_reading.correct({5: session.predictions.get_masks(6)})
        other_reading.label({5: "CT-4"})

        def get_state():
            predictions, layers = driver.result.predictions, driver.viewer.layers
            masks = np.stack([predictions.lungs, predictions.lesions])
            np.testing.assert_array_equal([layers["Lungs"].data, layers["Lesions"].data], masks)
            prototype_hash = driver.result.prototypes.hash
            return session.annotations, masks.tobytes(), get_saved_labels(), prototype_hash

        def label_scan_only():
            driver.click(slice_panel.teach_checkbox)
            driver.press_keys("Alt+3")
            driver.click(slice_panel.teach_checkbox)

        def paint():
            driver.press_keys("B")
            driver.drag_voxels((12, 70, 88))

        def load_reading():
            driver.stub_file_dialogs(other_reading.path)
            driver.click(scan_panel.load_button)
            driver.wait_until_idle()

        ruler = Measurement(RULER, 0, (12, 9, 9), (12, 50, 50))
        actions = [
            ("the label CT-3 on slice 12", label_scan_only),
            ("the label CT-2 on slice 12", lambda: driver.press_keys("Alt+2")),
            ("the stroke on slice 12", paint),
            ("your grade CT-1", lambda: driver.select_option(scan_panel.grade_menu, "CT-1")),
            ("the ruler", lambda: session.set_measurements((ruler,))),
            (
                "the stroke on slice 12",
                lambda: driver.viewer.layers["Lungs"].paint((12, 70, 135), 0),
            ),
            ("the reset on slice 12", lambda: driver.press_keys("R")),
            ("leaving out the bundled examples", lambda: support_sets.set_uses_bundled(False)),
            ("removing all examples", support_sets.remove_all_examples),
            ("loading the reading", load_reading),
        ]
        states = [get_state()]
        for text, action in actions:
            action()
            driver.wait_until(lambda text=text: undo_panel.button.text == f"Undo {text}")
            assert get_state() != states[-1]
            states.append(get_state())
        triggers = (
            lambda: driver.click(undo_panel.button),
            lambda: driver.press_keys("U"),
            lambda: driver.press_keys("Ctrl+Z"),
        )
        for index, (text, _) in enumerate(reversed(actions)):
            triggers[index % 3]()
            assert undo_panel.status_label.value == f"Undid {text}."
            assert get_state() == states[-2 - index]
        driver.wait_until(lambda: Reading(sample).load_annotations() == states[0][0])
        driver.wait_until(lambda: not list(Reading(sample).masks()))

    def test_user_layer_keeps_napari_undo(self, shared_driver, sample):
        shared_driver.press_keys("Alt+2")
        layer = shared_driver.viewer.add_labels(np.zeros(sample.hu.shape, np.uint8))
        layer.paint((12, 50, 50), 1)
        shared_driver.press_keys("Ctrl+Z")
        shared_driver.viewer.layers.remove(layer)
        assert not layer.data.any()
        assert shared_driver.session.annotations.labels == {12: "CT-2"}


@pytest.mark.viewer
@pytest.mark.slow
def test_undo_applies_to_active_scan_only(driver, sample, tmp_path):
    status, first = driver.widget.slice_panel.undo_panel.status_label, driver.session
    driver.press_keys("Alt+2")
    write_nifti(tmp_path / "other.nii", sample.hu[..., ::-1], sample.affine)
    driver.open_scan(tmp_path / "other.nii")
    second = driver.session
    driver.press_keys("U")
    assert status.value == "There is nothing to undo on this scan."
    driver.controller.support_sets.relabel_examples([first.get_slice_key(12)], "CT-4")
    driver.press_keys("U")
    assert status.value.endswith("Your labels on chest.nii changed too.")
    driver.press_keys("Alt+1")
    driver.controller.session_manager.activate(first)
    driver.press_keys("U")
    assert (first.annotations.labels, second.annotations.labels) == ({}, {12: "CT-1"})
    assert get_saved_labels() == ["CT-1"]
