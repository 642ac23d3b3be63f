"""The current slice: its grade, its prototype distances, and the buttons that label it."""

from functools import partial
from itertools import batched

from magicgui.widgets import CheckBox
from qtpy.QtCore import QRectF, Qt
from qtpy.QtGui import QColor, QPainter, QPaintEvent
from qtpy.QtWidgets import QWidget

from ...rendering.display import CLASS_COLORS
from ...results.result import Result, SliceResult
from ..editing.undo_panel import UndoPanel
from ..planes.crosshair import Crosshair
from ..planes.navigator import Navigator
from ..session.display import ResultDisplay
from ..widgets.controls import Action, Button, Panel, PlainLabel, create_row
from .controller import SupportSetController
from .labeller import SliceLabeller

_ROW_HEIGHT_PX = 18
_LEFT, _RIGHT = Qt.AlignmentFlag.AlignLeft, Qt.AlignmentFlag.AlignRight


class SliceCard(QWidget):
    """A slice's grade, and a bar chart of its distance to each prototype.

    It is custom-painted because updating labels would relayout the dock at every slice.
    """

    def __init__(self) -> None:
        super().__init__()
        self.heading = ""
        self.classes: tuple[str, ...] = ()
        self.slice_result: SliceResult | None = None
        self.max_distance = 1.0

    def paintEvent(self, event: QPaintEvent | None) -> None:
        result, font, width = self.slice_result, self.font(), self.width()
        name_width = max(map(self.fontMetrics().horizontalAdvance, self.classes), default=0)
        bar_x = min(name_width + 10, 110)
        max_length = width - bar_x - 92

        def draw_text(
            text: str, x: float, row: float, max_width: int, alignment: Qt.AlignmentFlag = _LEFT
        ) -> None:
            painter.setFont(font)
            text = painter.fontMetrics().elidedText(text, Qt.TextElideMode.ElideRight, max_width)
            area = QRectF(x, 24 + row * _ROW_HEIGHT_PX, max_width, _ROW_HEIGHT_PX)
            painter.drawText(area, alignment | Qt.AlignmentFlag.AlignVCenter, text)

        with QPainter(self) as painter:
            draw_text("Distance to prototype", bar_x, 0, max_length)
            draw_text("Probability", 0, 0, width, _RIGHT)
            for row, name in enumerate(self.classes, 1):
                font.setBold(bool(result and name == result.model_grade))
                draw_text(name, 0, row, bar_x)
                if result and name in result.distances:
                    distance = result.distances[name]
                    length = max(max_length * min(distance / self.max_distance, 1), 2)
                    bar = QRectF(bar_x, 27 + row * _ROW_HEIGHT_PX, length, _ROW_HEIGHT_PX - 6)
                    painter.fillRect(bar, QColor(CLASS_COLORS[row - 1]))
                    draw_text(f"{distance:.2f}", bar.right() + 4, row, 44)
                    draw_text(f"{result.probabilities[name]:.0%}", 0, row, width, _RIGHT)
                elif result and result.distances:
                    draw_text("no examples", bar_x, row, max_length)
            font.setPixelSize(15)
            font.setBold(True)
            draw_text(self.heading, 0, -1.2, width)


class SlicePanel(Panel):
    """The lower half of the Read tab.

    Args:
        display: Supplies the displayed result.
        crosshair: Supplies the current axial slice.
        support_sets: Supplies the classes, with or without an open scan.
        labeller: Applies the labels.
        navigator: Jumps to the worst slice and to slices to review.
        undo_panel: Embedded at the bottom.
    """

    def __init__(
        self,
        display: ResultDisplay,
        crosshair: Crosshair,
        support_sets: SupportSetController,
        labeller: SliceLabeller,
        navigator: Navigator,
        undo_panel: UndoPanel,
    ) -> None:
        self._display, self._crosshair = display, crosshair
        self._support_sets, self._labeller = support_sets, labeller
        self.card, self.undo_panel, self._button_rows = SliceCard(), undo_panel, Panel()
        self.grade_buttons: list[Button] = []
        self.teach_checkbox = CheckBox(value=True, tooltip="Untick to label this scan only")
        self.teach_checkbox.changed.connect(self._set_adds_examples)
        self.clear_label_button = Button(
            "Clear my label", labeller.clear_label, "Also removes the slice from the support set"
        )
        self.worst_slice_button = Button(
            "Worst slice", navigator.go_to_worst_slice, "The slice with the most opacity (G)"
        )
        self.next_uncertain_button = Button(
            "Next uncertain", navigator.go_to_next_review_item, "The next slice to review (N)"
        )
        buttons = self.clear_label_button, self.worst_slice_button, self.next_uncertain_button
        header = create_row(PlainLabel("Label this axial slice", wrap=False), self.teach_checkbox)
        # The undo status is last, so that its changing height does not move the buttons.
        super().__init__(self.card, header, self._button_rows, create_row(*buttons), undo_panel)
        display.changed.connect(self._refresh)
        display.changed.connect(self._refresh_checkbox)
        crosshair.view_changed.connect(self._refresh)

    def get_key_bindings(self) -> dict[str, Action]:
        label_slice = self._labeller.label_slice
        bindings = {f"Alt+{i}": partial(label_slice, i) for i in range(len(CLASS_COLORS))}
        return {**bindings, **self.undo_panel.get_key_bindings()}

    def _set_adds_examples(self, adds_examples: bool) -> None:
        self._labeller.adds_examples = adds_examples

    def _refresh_checkbox(self) -> None:
        is_practice = self._display.session and self._display.session.is_synthetic
        self.teach_checkbox.text = "and practise teaching" if is_practice else "and teach"

    def _set_classes(self, classes: tuple[str, ...]) -> None:
        self.grade_buttons = [
            Button(name, partial(self._labeller.label_slice, i), f"Alt+{i}", CLASS_COLORS[i])
            for i, name in enumerate(classes)
        ]
        column_count = 5 if max(map(len, classes)) <= 6 else 3
        self._button_rows.clear()
        for buttons in batched(self.grade_buttons, column_count, strict=False):
            self._button_rows.add_widgets(create_row(*buttons))
        self.card.classes = classes
        self.card.setFixedHeight(26 + _ROW_HEIGHT_PX * (len(classes) + 1))

    def _refresh(self) -> None:
        card, prototypes = self.card, self._support_sets.prototypes
        result, index = self._display.result, self._crosshair.slice_index
        if prototypes.classes != card.classes:
            self._set_classes(prototypes.classes)
        card.slice_result, card.heading = None, "Axial slice"
        if result and self._crosshair.layer:
            card.slice_result = result.get_slice(index)
            card.max_distance = max(prototypes.diameter, 1e-6) * 1.1
            grade = _format_grade(result, index, card.slice_result)
            card.heading = f"Axial {result.scan.slice_name(index)}: {grade}"
        card.update()
        self._button_rows.enabled = self._labeller.can_label
        self.clear_label_button.enabled = bool(card.slice_result and card.slice_result.reader_grade)


def _format_grade(result: Result, index: int, slice_result: SliceResult) -> str:
    if slice_result.reader_grade:
        return f"{slice_result.reader_grade} (yours)"
    if (percent := slice_result.involvement_percent) is not None:
        return f"{slice_result.grade or 'no grade'}, {percent:.0f}% involved"
    predictions = result.predictions
    is_analysed = predictions.processed[index] and (result.has_lungs or predictions.complete)
    return "no lung" if is_analysed else "not analysed yet"
