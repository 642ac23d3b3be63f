"""Buttons that report, export and compare results."""

from collections.abc import Callable
from functools import partial

from magicgui.widgets import CheckBox
from qtpy.QtCore import Qt

from ..widgets.controls import Action, Button, Panel, PlainLabel, create_row
from ..widgets.dialogs import Dialog, choose_directory, choose_open_file
from .cohort_panel import CohortPanel
from .editor import ReportEditor
from .exporter import ResultExporter
from .report_panel import ReportPanel, prompt_save_report


class ExportPanel(Panel):
    """The lower half of the Results tab.

    Args:
        exporter: Performs the exports.
        editor: Supplies the report's signature status.
        report_panel: Content of the report dialog.
        cohort_panel: Content of the cohort dialog.
        show_priors: Opens the priors window, given the state of the Anonymous checkbox.
    """

    def __init__(
        self,
        exporter: ResultExporter,
        editor: ReportEditor,
        report_panel: ReportPanel,
        cohort_panel: CohortPanel,
        show_priors: Callable[[bool], None],
    ) -> None:
        self._exporter, self._editor = exporter, editor
        self._report_panel, self._cohort_panel = report_panel, cohort_panel
        self._show_priors = lambda: show_priors(exporter.is_anonymous)
        self.report_button = Button("", self._show_report, "Write and sign the report (Shift+R)")
        self.priors_button = Button(
            "Priors…", self._show_priors, "Compare with the patient's other scans (Shift+P)"
        )
        self.cohort_button = Button("Cohort…", self._show_cohort, "Grade a folder or list of scans")
        save_report = partial(prompt_save_report, self, exporter)
        self.save_pdf_button = Button("Save PDF…", save_report, "The report")
        self.save_all_button = Button(
            "Save all…", self._save_all, "JSON, segmentation, heat map, PDF and DICOM objects"
        )
        tooltip = "A mask from lungmask or TotalSegmentator, in place of the estimated lobes"
        self.lobe_mask_button = Button("", self._toggle_lobe_mask, tooltip)
        self.copy_button = Button("Copy findings", exporter.copy_findings, "To paste into a report")
        self.anonymous_checkbox = CheckBox(
            text="Anonymous",
            tooltip="Keep the patient, the signer, free text and the paths out of the results.\n"
            "DICOM objects, which name the patient, are then not written.",
        )
        self.status_label = PlainLabel()
        super().__init__(
            create_row(self.report_button, self.priors_button, self.cohort_button),
            create_row(self.save_pdf_button, self.save_all_button),
            create_row(self.lobe_mask_button, self.copy_button),
            self.anonymous_checkbox,
            self.status_label,
        )
        self._cohort_dialog = Dialog(self, "Grade a cohort", cohort_panel, width=540)
        self._report_dialog = Dialog(self, "Report", report_panel, width=310)
        self.anonymous_checkbox.changed.connect(self._set_anonymous)
        exporter.changed.connect(self._refresh)
        editor.changed.connect(self._refresh)

    def get_key_bindings(self) -> dict[str, Action]:
        return {"Shift+R": self._show_report, "Shift+P": self._show_priors}

    def _refresh(self) -> None:
        exporter = self._exporter
        self.status_label.value = exporter.status_text
        self.save_pdf_button.enabled = self.save_all_button.enabled = exporter.can_export
        self.lobe_mask_button.enabled = self.copy_button.enabled = exporter.can_export
        self.report_button.enabled = self.priors_button.enabled = exporter.has_result
        self.report_button.text = "Report: signed" if self._editor.signature else "Report…"
        self.lobe_mask_button.text = "Remove lobe mask" if exporter.has_lobe_mask else "Lobe mask…"

    def _set_anonymous(self, is_anonymous: bool) -> None:
        self._exporter.is_anonymous = is_anonymous

    def _toggle_lobe_mask(self) -> None:
        if self._exporter.has_lobe_mask:
            self._exporter.remove_lobe_mask()
        elif path := choose_open_file(self, "Lobe mask from lungmask or TotalSegmentator"):
            self._exporter.load_lobe_mask(path)

    def _save_all(self) -> None:
        if output_directory := choose_directory(self, "Save this scan's folder in"):
            self._exporter.save_all(output_directory)

    def _show_report(self) -> None:
        dialog = self._report_dialog
        if not dialog.testAttribute(Qt.WidgetAttribute.WA_Moved):
            # The initial position covers the controls, so the image stays visible.
            window = self.native.window().geometry()
            dialog.resize(330, 440)
            dialog.move(window.right() - 345, max(window.bottom() - 510, window.top()))
        dialog.show_in_front()
        self._report_panel.refresh_key_image_button()
        self._report_panel.impression_field.setFocus()

    def _show_cohort(self) -> None:
        if self._exporter.is_anonymous:
            self._cohort_panel.fields.update(anonymous=True)
        self._cohort_dialog.show_in_front()
