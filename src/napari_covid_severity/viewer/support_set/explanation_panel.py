"""Explanation of a slice's grade: its nearest examples, and a heatmap for any class."""

from superqt.utils import qdebounced

from ...model.gradcam import CAM_METHODS
from ...results.result import Result
from ..planes.crosshair import Crosshair
from ..session.display import ResultDisplay
from ..widgets.controls import Dropdown, Panel, PlainLabel, get_native
from .cam_renderer import DEFAULT_METHOD, CamRenderer
from .controller import SupportSetController
from .gallery import Gallery, GalleryItem

_NEIGHBOR_COUNT = 6
_DEBOUNCE_MS = 120  # scrolling past a slice must not start work on it
_GALLERY_HINT = (
    "The nearest examples. A bundled one is drawn from its segmentation, with opacities in "
    "yellow. Double-click one of yours to go to its slice."
)


class ExplanationPanel(Panel):
    """The Explanation tab.

    Args:
        display: Supplies the displayed result and its overlays.
        crosshair: Supplies the current axial slice.
        support_sets: Supplies the classes, with or without an open scan.
        renderer: Draws the heatmaps of methods other than Grad-CAM.
        gallery: Shows the nearest examples.
    """

    def __init__(
        self,
        display: ResultDisplay,
        crosshair: Crosshair,
        support_sets: SupportSetController,
        renderer: CamRenderer,
        gallery: Gallery,
    ) -> None:
        self._display, self._crosshair = display, crosshair
        self._support_sets, self._renderer = support_sets, renderer
        self.status_label, self.gallery = PlainLabel(), gallery
        self.class_menu = Dropdown(self._set_heatmap_class)
        self.method_menu = Dropdown(
            lambda _: self._schedule_refresh(), "Other methods redraw the current slice only"
        )
        self.method_menu.set_options([(name, name) for name in CAM_METHODS], DEFAULT_METHOD)
        super().__init__(self.class_menu, self.method_menu, self.status_label)
        self.add_widgets(PlainLabel(_GALLERY_HINT))
        self.add_widgets(gallery, stretch=1)
        self._debounced_refresh = qdebounced(self.refresh, _DEBOUNCE_MS, parent=get_native(self))
        renderer.status_changed.connect(self.status_label.set_text)
        for signal in (renderer.finished, display.changed, crosshair.view_changed):
            signal.connect(self._schedule_refresh)

    def refresh(self) -> None:
        """Update the class menu, the nearest examples and the current slice's heatmap."""
        result, overlays = self._display.result, self._display.overlays
        options = [(f"Heat map for {name}", name) for name in self._support_sets.prototypes.classes]
        current = (overlays and overlays.heatmap_class) or ""
        self.class_menu.set_options([("Heat map for each slice's grade", ""), *options], current)
        items = _find_neighbors(result, self._crosshair.slice_index) if result else []
        self.gallery.set_items(items)
        self._renderer.draw_heatmap(self.method_menu.value)

    def _schedule_refresh(self) -> None:
        if self._renderer.request or self.visible:
            self._debounced_refresh()

    def _set_heatmap_class(self, name: str) -> None:
        if overlays := self._display.overlays:
            overlays.heatmap_class = name or None
            self._display.redraw()


def _find_neighbors(result: Result, slice_index: int) -> list[GalleryItem]:
    if not result.slice_has_lung[slice_index]:
        return []
    embedding, excluded = result.predictions.embeddings[slice_index], result.prototypes.set_aside
    return [
        GalleryItem(example, "excluded" if example.key in excluded else f"distance {distance:.2f}")
        for example, distance in result.prototypes.find_nearest_examples(embedding, _NEIGHBOR_COUNT)
    ]
