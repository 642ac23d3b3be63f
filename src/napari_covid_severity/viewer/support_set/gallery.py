"""A list of support examples, with thumbnails that load on demand."""

from collections.abc import Callable
from datetime import datetime
from typing import NamedTuple

import cv2
import numpy as np
from qtpy.QtCore import QAbstractListModel, QModelIndex, QSize, Qt
from qtpy.QtGui import QColor, QIcon, QPixmap
from qtpy.QtWidgets import QListView

from ...classification.prototypes import Example
from ...errors import StorageError
from ...rendering.display import CLASS_COLORS, LESION_COLOR, apply_window, hex_to_rgba
from ..session.manager import SessionManager
from ..session.model_selection import ModelSelection
from ..tasks import TaskRunner
from ..widgets.controls import run_action
from ..widgets.images import to_qimage
from .controller import SupportSetController

_MASK_COLORS = ("#000000", "#50657A", LESION_COLOR)  # background, lung, lesion
_MASK_LUT = np.array([hex_to_rgba(color)[:3] for color in _MASK_COLORS], np.uint8)
_MAX_CACHED_PIXELS = 20_000_000


class GalleryItem(NamedTuple):
    """An example, and a note to show beside its label."""

    example: Example
    note: str = ""


class GalleryModel(QAbstractListModel):
    """Captions and thumbnails of support examples.

    Args:
        session_manager: Finds the open scan that an example came from.
        model_selection: Supplies the masks and involvement of the bundled examples.
        support_sets: Supplies the pixels of the user's examples.
        tasks: Reports storage errors.
        thumbnail_size: Width and height of a thumbnail, in pixels.
    """

    def __init__(
        self,
        session_manager: SessionManager,
        model_selection: ModelSelection,
        support_sets: SupportSetController,
        tasks: TaskRunner,
        thumbnail_size: int,
    ) -> None:
        super().__init__()
        self.items: list[GalleryItem] = []
        self.thumbnail_size = (thumbnail_size, thumbnail_size)
        self._session_manager, self._model_selection = session_manager, model_selection
        self._support_sets, self._tasks = support_sets, tasks
        self._icon_cache: dict[str, QIcon] = {}

    def rowCount(self, parent: QModelIndex | None = None) -> int:
        return len(self.items)

    def data(self, index: QModelIndex, role: int = Qt.ItemDataRole.DisplayRole) -> object:
        example, note = self.items[index.row()]
        is_user = example.origin == "user"
        if role == Qt.ItemDataRole.DisplayRole:
            origin = self._describe_origin(example) if is_user else self._describe_bundled(example)
            return f"{example.label}   {note}\n{origin}"
        if role == Qt.ItemDataRole.DecorationRole:
            return self._load_thumbnail(example) if is_user else self._render_masks(example)
        return None

    def _describe_origin(self, example: Example) -> str:
        location = "its scan was not noted"
        if example.slice is not None:
            location = f"slice {example.slice} of a scan that is not open"
            if session := self._session_manager.find_by_example(example):
                is_active = session is self._session_manager.active
                name = "this scan" if is_active else session.layer.name
                location = f"{session.scan.slice_name(example.slice)} of {name}"
        added_at = datetime.fromisoformat(example.added_at).astimezone()
        return f"{location}\n{example.added_by}, {added_at:%Y-%m-%d %H:%M}"

    def _describe_bundled(self, example: Example) -> str:
        percents, index = self._model_selection.model.percents, _get_bundled_index(example)
        if percents is None or index >= len(percents):  # the items may be of the previous model
            return "bundled\n"
        return f"{percents[index]:.0f}% involved, by radiologists\nbundled"

    def _render_masks(self, example: Example) -> QIcon:
        masks, index = self._model_selection.model.mask_thumbnails, _get_bundled_index(example)
        if masks is None or index >= len(masks):
            return self._create_swatch(example)
        image = cv2.resize(_MASK_LUT[masks[index].clip(0, 2)], self.thumbnail_size)
        return QIcon(QPixmap.fromImage(to_qimage(image)))

    def _create_swatch(self, example: Example) -> QIcon:
        colors = dict(zip(self._support_sets.prototypes.classes, CLASS_COLORS, strict=False))
        pixmap = QPixmap(*self.thumbnail_size)
        pixmap.fill(QColor(colors.get(example.label, "black")))
        return QIcon(pixmap)

    def _load_thumbnail(self, example: Example) -> QIcon:
        if example.key in self._icon_cache:
            return self._icon_cache[example.key]
        if not (support_set := self._support_sets.support_set):
            return self._create_swatch(example)
        try:
            image = apply_window(support_set.pixels(example.key))
        except StorageError as error:
            icon = self._create_swatch(example)
            if not self._support_sets.has_example(example):  # the item is of the previous set
                return icon
            self._tasks.report_error(error)
        else:
            image = cv2.resize(image, self.thumbnail_size, interpolation=cv2.INTER_AREA)
            icon = QIcon(QPixmap.fromImage(to_qimage(np.asarray(image, np.uint8))))
        if len(self._icon_cache) * np.prod(self.thumbnail_size) > _MAX_CACHED_PIXELS:
            self._icon_cache.clear()
        return self._icon_cache.setdefault(example.key, icon)


class Gallery(QListView):
    """A list view of support examples.

    Args:
        model: Supplies the captions and thumbnails.
        on_activated: Called with the example that is double-clicked.
    """

    def __init__(self, model: GalleryModel, on_activated: Callable[[Example], object]) -> None:
        super().__init__()
        self._model = model
        self.setModel(model)
        self.setIconSize(QSize(*model.thumbnail_size))
        self.setUniformItemSizes(True)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setSelectionMode(QListView.SelectionMode.ExtendedSelection)
        self.doubleClicked.connect(
            lambda index: run_action(on_activated, model.items[index.row()].example)
        )

    @property
    def items(self) -> list[GalleryItem]:
        return self._model.items

    def set_items(self, items: list[GalleryItem]) -> None:
        """Show `items`. The selection is kept if they are unchanged."""
        if items != self.items:
            self._model.beginResetModel()
            self._model.items = items
            self._model.endResetModel()
        self.redraw()

    def redraw(self) -> None:
        """Repaint the captions, which depend on the open scans."""
        if viewport := self.viewport():
            viewport.update()

    def get_selected_keys(self) -> list[str]:
        """Return the keys of the selected examples."""
        return [self.items[index.row()].example.key for index in self.selectedIndexes()]


def _get_bundled_index(example: Example) -> int:
    return int(example.key.removeprefix("bundled-"))
