"""Drives a real napari viewer with mouse and key events."""

import napari
from qtpy.QtCore import QEvent, QPoint, QPointF, Qt, QTimer
from qtpy.QtGui import QKeySequence, QMouseEvent, QWheelEvent
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QApplication, QFileDialog

from napari_covid_severity.viewer.reader import PLUGIN_NAME, WIDGET_NAME
from napari_covid_severity.viewer.session.reading_writer import wait_for_writes
from napari_covid_severity.viewer.widgets.dialogs import Dialog

LEFT_BUTTON = Qt.MouseButton.LeftButton
RIGHT_BUTTON = Qt.MouseButton.RightButton
NO_BUTTON = Qt.MouseButton.NoButton
NO_MODIFIER = Qt.KeyboardModifier.NoModifier
TIMEOUT_MS = 300_000  # reached only by a hang


class ViewerDriver:
    def __init__(self, qtbot, monkeypatch):
        self._qtbot, self._monkeypatch, self._messages = qtbot, monkeypatch, []
        self.viewer = napari.Viewer()
        self.viewer.window.resize(1366, 730)
        self.open_widget()

    def open_widget(self):
        self.dock, self.widget = self.viewer.window.add_plugin_dock_widget(PLUGIN_NAME, WIDGET_NAME)
        self.controller, self.window = self.widget.controller, self.dock.window()
        self.display, self.crosshair = self.controller.display, self.controller.crosshair
        self.controller.tasks.message_posted.connect(self._messages.append)
        self.wait_until(lambda: self.widget.large_plane)
        self.wait_until(lambda: self.controller.support_sets.support_set or any(self._messages))

    def reopen_widget(self):
        self.viewer.window.remove_dock_widget(self.dock)
        self.open_widget()
        self.wait_until_idle()

    def reset(self):
        """Deactivate the tool, undo every edit, and restore the initial view."""
        self.crosshair.set_active_tool(None)
        if self.controller.volume_view.is_active:
            self.controller.volume_view.toggle()
        self.wait_until_idle()
        while self.controller.undo_stack.last_command:
            self.controller.undo_stack.undo()
        wait_for_writes()
        self.controller.undo_stack.set_status("")
        self.viewer.layers.selection.active = self.session.layer
        self.crosshair.set_main_plane(0)
        self.crosshair.attach(self.session.layer, self.session.scan, len(self.session.scan.hu) // 2)
        self.select_tab("Read")
        self.canvas.setFocus()

    @property
    def session(self):
        return self.display.session

    @property
    def result(self):
        return self.display.result

    @property
    def canvas(self):
        return self.widget.large_plane.parentWidget()

    def wait_until(self, condition):
        self._qtbot.waitUntil(lambda: bool(condition()), timeout=TIMEOUT_MS)

    def wait_until_idle(self):
        def is_idle():
            return not self.controller.loader.pending_count and (
                not self.session or (not self.session.is_running and self.display.overlays.is_built)
            )

        self._qtbot.wait(30)
        self.wait_until(is_idle)
        self._qtbot.wait(30)

    def pop_messages(self):
        messages = [message for message in self._messages if message]
        self._messages.clear()
        return messages

    def open_scan(self, path):
        panel = self.widget.open_panel
        self.stub_file_dialogs(path)
        self.click(panel.open_directory_button if path.is_dir() else panel.open_file_button)
        self.wait_until_idle()

    def run_export(self, button, path=None):
        """Click a button of the Results tab, and wait for its task to finish."""
        self.stub_file_dialogs(path)
        self.click(button)
        self.wait_until(lambda: button.enabled)

    def open_form(self, button):
        self.click(button)
        dialogs = self.widget.export_panel.native.findChildren(Dialog)
        (form,) = next(dialog for dialog in dialogs if dialog.isVisible()).widgets
        return form

    def run_cohort(self, form, **fields):
        form.fields.update(fields)
        self.click(form.start_button)
        self.wait_until(lambda: form.start_button.enabled)
        return form.status_label.value

    def stub_file_dialogs(self, path):
        for name in ("getOpenFileName", "getSaveFileName"):
            self._monkeypatch.setattr(QFileDialog, name, lambda *_: (str(path), ""))
        self._monkeypatch.setattr(QFileDialog, "getExistingDirectory", lambda *_: str(path))

    def accept_next_dialog(self, fill=lambda dialog: None):
        def poll():
            if dialog := QApplication.activeModalWidget():
                fill(dialog)
                dialog.accept()
            else:
                QTimer.singleShot(10, poll)

        QTimer.singleShot(0, poll)

    def click(self, control):
        native = getattr(control, "native", control)
        assert native.isVisible()
        assert native.isEnabled()
        QTest.mouseClick(native, LEFT_BUTTON, pos=QPoint(8, native.height() // 2))

    def select_option(self, menu, caption):
        assert menu.native.isVisible()
        assert menu.native.isEnabled()
        index = menu.native.findText(caption, Qt.MatchFlag.MatchContains)
        assert index >= 0
        menu.native.setCurrentIndex(index)
        menu.native.activated.emit(index)

    def select_tab(self, title):
        tabs = self.widget.tabs
        tabs.setCurrentIndex([tabs.tabText(index) for index in range(tabs.count())].index(title))

    @staticmethod
    def get_cell_texts(table):
        """Read the native cells, since on PyQt5 magicgui converts some values to numbers."""
        row_count, column_count = table.shape
        return [
            [table.native.item(row, column).text() for column in range(column_count)]
            for row in range(row_count)
        ]

    def press_keys(self, keys, widget=None):
        self.window.activateWindow()
        self.wait_until(self.window.isActiveWindow)
        QTest.keySequence(widget or self.canvas, QKeySequence(keys))

    def send_mouse_event(self, widget, event_type, point, button=NO_BUTTON, held_buttons=NO_BUTTON):
        positions = QPointF(point), QPointF(widget.mapToGlobal(point))
        event = QMouseEvent(event_type, *positions, button, held_buttons, NO_MODIFIER)
        QApplication.sendEvent(widget, event)

    def drag(self, widget, start, end, button=LEFT_BUTTON):
        self.send_mouse_event(widget, QEvent.Type.MouseButtonPress, start, button, button)
        if end != start:
            self.send_mouse_event(widget, QEvent.Type.MouseMove, end, held_buttons=button)
            self._qtbot.wait(30)
        self.send_mouse_event(widget, QEvent.Type.MouseButtonRelease, end, button)

    def drag_voxels(self, *voxels):
        """Drag through `voxels` in the main plane. A single voxel makes a click."""
        canvas = self.canvas
        first, *rest = points = [voxel_to_point(self.widget.large_plane, voxel) for voxel in voxels]
        self.send_mouse_event(canvas, QEvent.Type.MouseButtonPress, first, LEFT_BUTTON, LEFT_BUTTON)
        for point in rest:
            self.send_mouse_event(canvas, QEvent.Type.MouseMove, point, held_buttons=LEFT_BUTTON)
            QTest.qWait(20)  # napari drops faster moves
        self.send_mouse_event(canvas, QEvent.Type.MouseButtonRelease, points[-1], LEFT_BUTTON)

    def scroll(self, widget, notches, modifier=NO_MODIFIER):
        centre, delta = QPointF(widget.rect().center()), QPoint(0, 120 * notches)
        phase = Qt.ScrollPhase.NoScrollPhase
        event = QWheelEvent(centre, centre, QPoint(), delta, NO_BUTTON, modifier, phase, False)
        QApplication.sendEvent(widget, event)


def voxel_to_point(plane, voxel):
    return QPointF(*(plane.get_projection() @ [*voxel, 1])).toPoint()
