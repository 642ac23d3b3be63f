"""The form in which the reader writes and signs the report."""

from functools import partial

from qtpy.QtCore import QSignalBlocker
from qtpy.QtGui import QTextCursor
from qtpy.QtWidgets import QLineEdit, QListWidget, QTextEdit

from ...annotations import CO_RADS, MAX_IMPRESSION_LENGTH, KeyImage
from ...export.figures.key_images import format_image_location
from ...export.text.report import format_co_rads, format_signature_status
from ...signing import MAX_NAME_LENGTH
from ..planes.crosshair import Crosshair
from ..session.scan_session import ScanSession
from ..tasks import TaskRunner
from ..widgets.controls import Button, Dropdown, Panel, PlainLabel, create_row, run_action
from ..widgets.dialogs import choose_save_file
from .editor import ReportEditor
from .exporter import ResultExporter

_CO_RADS_OPTIONS = [("CO-RADS: not given", -1), *((format_co_rads(n), n) for n in CO_RADS)]
_TOO_LONG = f"That was not added: an impression has up to {MAX_IMPRESSION_LENGTH:,} characters."
_DEFAULT_KEY_IMAGES = "Key images: three axial and one coronal, until you choose your own."


class ReportPanel(Panel):
    """Impression, CO-RADS category, key images and signature of the displayed scan.

    Args:
        editor: Holds the report and applies each change.
        exporter: Writes the PDF.
        crosshair: Signals changes of the slice that can become a key image.
        tasks: Shows messages to the user.
    """

    def __init__(
        self,
        editor: ReportEditor,
        exporter: ResultExporter,
        crosshair: Crosshair,
        tasks: TaskRunner,
    ) -> None:
        self._editor, self._exporter, self._tasks = editor, exporter, tasks
        self._session: ScanSession | None = None  # owner of the text in `impression_field`
        self._impression = ""
        self._key_images: tuple[KeyImage, ...] = ()
        self.patient_label = PlainLabel(style="font-weight: bold")
        self.signature_label, self.status_label = PlainLabel(), PlainLabel()
        self.impression_field, self.signer_field = QTextEdit(), QLineEdit(editor.last_signer)
        self.impression_field.setPlaceholderText("Impression")
        self.impression_field.setAcceptRichText(False)
        self.impression_field.setTabChangesFocus(True)
        self.signer_field.setPlaceholderText("Your name")
        self.signer_field.setMaxLength(MAX_NAME_LENGTH)
        self.co_rads_menu = Dropdown(
            lambda category: editor.update_report(co_rads=category if category in CO_RADS else None)
        )
        self.key_image_list, self._placeholder = QListWidget(), PlainLabel(_DEFAULT_KEY_IMAGES)
        self.key_image_list.setFixedHeight(4 * (self.key_image_list.fontMetrics().height() + 6))
        self.key_image_button = Button("", editor.toggle_key_image, "Shown in the lung window")
        self.sign_button = Button("Sign", self._sign_report, "A later change makes it preliminary")
        self.save_pdf_button = Button("Save PDF…", partial(prompt_save_report, self, exporter))
        super().__init__(self.patient_label)
        self.add_widgets(self.impression_field, stretch=1)
        self.add_widgets(self.co_rads_menu, self._placeholder, self.key_image_list)
        self.add_widgets(self.key_image_button, self.signer_field)
        self.add_widgets(create_row(self.sign_button, self.save_pdf_button))
        self.add_widgets(self.signature_label, self.status_label)
        self.impression_field.textChanged.connect(lambda: run_action(self._commit_impression))
        self.signer_field.textChanged.connect(lambda _: self._refresh())
        self.key_image_list.clicked.connect(
            lambda index: run_action(editor.go_to_key_image, self._key_images[index.row()])
        )
        editor.changed.connect(self._refresh)
        exporter.changed.connect(self._refresh_export_status)
        crosshair.view_changed.connect(self.refresh_key_image_button)
        self._refresh()

    def refresh_key_image_button(self) -> None:
        """Name the current slice on the button. Skipped while hidden, to keep scrolling fast."""
        if self.visible:
            image, session = self._editor.current_image, self._session
            button = self.key_image_button
            name = format_image_location(session.scan, image) if session and image else "this view"
            is_listed, button.enabled = image in self._key_images, bool(image)
            button.text = f"Remove {name}" if is_listed else f"Add {name} as a key image"

    def _refresh(self) -> None:
        editor = self._editor
        session, report, signature = editor.session, editor.report, editor.signature
        if session is not self._session:
            self.impression_field.clearFocus()  # further typing must not reach the next patient
        if (session, report.impression) != (self._session, self._impression):
            self._session = session
            self._set_impression(report.impression)
        self.patient_label.value = session.scan.title if session else "No scan is ready to report."
        category = -1 if report.co_rads is None else report.co_rads
        self.co_rads_menu.set_options(_CO_RADS_OPTIONS, category)
        self._set_key_images(report.key_images)
        self.impression_field.setEnabled(bool(session))
        self.co_rads_menu.enabled = bool(session)
        self.sign_button.enabled = editor.can_sign(self.signer_field.text())
        status = "Signing…" if editor.is_signing else format_signature_status(signature)
        self.signature_label.value = status if session else ""
        self.refresh_key_image_button()

    def _refresh_export_status(self) -> None:
        self.status_label.value = self._exporter.status_text
        self.save_pdf_button.enabled = self._exporter.can_export

    def _set_impression(self, text: str) -> None:
        self._impression = text
        with QSignalBlocker(self.impression_field):
            self.impression_field.setPlainText(text)  # also clears the field's undo history
        self.impression_field.moveCursor(QTextCursor.MoveOperation.End)

    def _set_key_images(self, key_images: tuple[KeyImage, ...]) -> None:
        self._key_images = key_images
        self.key_image_list.clear()
        if self._session:
            names = (format_image_location(self._session.scan, image) for image in key_images)
            self.key_image_list.addItems([name.capitalize() for name in names])
        self.key_image_list.setVisible(bool(key_images))
        self._placeholder.visible = not key_images

    def _commit_impression(self) -> None:
        if len(text := self.impression_field.toPlainText()) > MAX_IMPRESSION_LENGTH:
            self._set_impression(self._impression)
            self._tasks.show_message(_TOO_LONG)
        elif self._session is self._editor.session:
            self._impression = text
            self._editor.update_report(impression=text)

    def _sign_report(self) -> None:
        self._editor.sign_report(self.signer_field.text())


def prompt_save_report(parent: Panel, exporter: ResultExporter) -> None:
    """Ask for a file name in a dialog over `parent`, and have `exporter` write the PDF there."""
    if path := choose_save_file(parent, "Save the report", "report.pdf"):
        exporter.save_report(path)
