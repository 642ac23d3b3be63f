"""Draws one scan's result into the overlay layers."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
from napari.layers import Layer
from napari.utils.events import EventEmitter
from numpy.typing import NDArray
from qtpy.QtCore import QTimer

from ...measurement.regions import Regions
from ...model.preprocessing import preprocess_slice
from ...model.probability_maps import paste_into_box
from ...results.result import Result
from ...segmentation.predictions import ScanPredictions
from ..editing.mask_buffer import MaskBuffer
from ..planes.crosshair import Crosshair
from ..session.scan_session import ScanSession
from ..tasks import TaskRunner
from .pool import LAYER_NAMES, MASK_ROLES, USER_LOBES_LAYER_NAME, LayerPool

_REDUCED_SIZES = {"enhanced": 256, "heat": 128, "grades": 160}  # rows and columns, by role
_BUILD_ORDER = ("heat", "lesions", "lungs", "grades", "lobes", "enhanced")
_BUILD_INTERVAL_MS = 15


class Overlays:
    """The overlay volumes of one session, and the layers that show them.

    Layers are acquired one at a time, so that painting and key events run in between. The
    effusion layer exists only for a scan that has an effusion, since every layer slows scrolling.

    Args:
        session: Session to show, which receives the edits made with napari's tools.
        pool: Supplies the layers.
        crosshair: Supplies the viewer, and repaints the planes.
        tasks: Computes the model input overlay.

    Attributes:
        layers: Layers acquired so far, by role.
        data: uint8 volume of each role.
        heatmap_class: Class that the heat map explains. None explains each slice's own class.
        version: Incremented whenever the displayed image changes.
    """

    def __init__(
        self, session: ScanSession, pool: LayerPool, crosshair: Crosshair, tasks: TaskRunner
    ) -> None:
        shape = session.scan.hu.shape
        self.mask_buffer = MaskBuffer(session)
        self.layers: dict[str, Layer] = {}
        self.data: dict[str, NDArray[np.uint8]] = {
            "lungs": self.mask_buffer.lungs,
            "lesions": self.mask_buffer.lesions,
            "lobes": np.zeros(shape, np.uint8),
            "effusion": np.zeros(shape, np.uint8),  # takes no memory until it is written
        } | {role: np.zeros((shape[0], n, n), np.uint8) for role, n in _REDUCED_SIZES.items()}
        self.heatmap_class: str | None = None
        self.version = 0
        self._session, self._pool, self._crosshair = session, pool, crosshair
        self._viewer, self._tasks = crosshair.viewer, tasks
        self._suspended_visibility: dict[str, bool] | None = None
        self._empty_lobes, self._lobes_name = self.data["lobes"], LAYER_NAMES["lobes"]
        self._slice_has_lung = np.zeros(shape[0], bool)
        self._slice_has_effusion = np.zeros(shape[0], bool)
        self._pending_roles = list(_BUILD_ORDER)
        self._connections: list[tuple[EventEmitter, Callable[[], None]]] = []
        self._last_view: dict[str, object] = {}
        self._is_released = self._is_refreshing = self._has_model_input = False
        session.closing.connect(self.mask_buffer.commit)
        self._schedule_next_layer()

    @property
    def is_built(self) -> bool:
        """Whether every layer has been acquired."""
        return not self._pending_roles

    def release(self) -> None:
        """Commit pending painting, and return the layers to the pool."""
        self._is_released = True
        self._session.closing.disconnect(self.mask_buffer.commit)
        self.mask_buffer.commit()
        for emitter, handler in self._connections:
            emitter.disconnect(handler)
        self.set_suspended(False)
        self._pool.hide_layers()
        self._pool.remove_layer("effusion")

    def _schedule_next_layer(self) -> None:
        QTimer.singleShot(_BUILD_INTERVAL_MS, partial(self._tasks.post, self._add_layer))

    def _add_layer(self) -> None:
        ct_layer = self._session.layer
        if self._is_released or ct_layer not in self._viewer.layers or self.is_built:
            return
        role = self._pending_roles.pop(0)
        with self._crosshair.preserve_sliders():
            layer = self.layers[role] = self._pool.acquire_layer(role, self.data[role], ct_layer)
        if role == "effusion":
            layer.visible = self.is_visible("lungs")  # the user may have hidden the overlays
        if self.is_built:
            self._viewer.layers.selection.active = ct_layer
        if self._suspended_visibility is not None:
            self._suspended_visibility[role], layer.visible = layer.visible, False
        connections: list[tuple[EventEmitter, Callable[[], None]]] = [
            (layer.events.visible, self._on_style_changed),
            (layer.events.opacity, self._on_style_changed),
        ]
        if role in MASK_ROLES:
            layer.editable = self._session.is_editable
            connections += [
                (layer.events.paint, self._schedule_commit),
                (layer.events.data, lambda: self._on_data_replaced(role)),
                (layer.events.set_data, lambda: self._on_layer_refreshed(role)),
            ]
        elif role == "lobes":
            layer.name, layer.editable = self._lobes_name, False
        for emitter, handler in connections:
            emitter.connect(handler)
        self._connections += connections
        self._on_style_changed()
        self._schedule_next_layer()

    # Visibility

    def get_visible_opacities(self) -> dict[str, float]:
        """Return the opacity of each visible overlay by role, from bottom to top."""
        return {
            role: layer.opacity
            for role in LAYER_NAMES
            if (layer := self.layers.get(role))
            and self.is_visible(role)
            and layer in self._viewer.layers
        }

    def is_visible(self, role: str) -> bool:
        """Return whether the overlay `role` is switched on, or has no layer yet."""
        layer, suspended = self.layers.get(role), self._suspended_visibility
        return layer is None or layer.visible or bool(suspended and suspended[role])

    def toggle_layers(self, *roles: str) -> None:
        """Hide all of `roles` if any is visible; otherwise show them all."""
        built_roles = [role for role in roles if role in self.layers]
        visible = not any(map(self.is_visible, built_roles))
        if self._suspended_visibility is None:
            for role in built_roles:
                self.layers[role].visible = visible
        else:
            self._suspended_visibility |= dict.fromkeys(built_roles, visible)
            self._on_style_changed()

    def set_suspended(self, is_suspended: bool) -> None:
        """Hide the layers from napari's canvas, not from the small planes, if `is_suspended`."""
        if is_suspended != (self._suspended_visibility is not None):
            visibility = {role: self.is_visible(role) for role in self.layers}
            self._suspended_visibility = visibility if is_suspended else None
            for role, layer in self.layers.items():
                layer.visible = visibility[role] and not is_suspended

    def prepare_for_tool(self, *roles: str) -> None:
        """Deactivate napari's own brush on the mask layers, and show the layers of `roles`."""
        if self.is_built:
            for role in MASK_ROLES:
                self.layers[role].mode = "pan_zoom"
            self._viewer.layers.selection.active = self._session.layer
        for role in roles:
            if role in self.layers:
                self.layers[role].visible = True

    # Drawing

    def draw_result(self, result: Result, slice_indices: list[int] | None) -> None:
        """Draw `result` on `slice_indices` (None for all) and on slices that gain or lose lung."""
        self.mask_buffer.load()
        had_lung, self._slice_has_lung = self._slice_has_lung, result.slice_has_lung
        is_stale = had_lung != self._slice_has_lung
        is_stale[slice(None) if slice_indices is None else slice_indices] = True
        self.version += 1
        if not is_stale.any():
            return
        indices, heatmap, frames = np.flatnonzero(is_stale), self.data["heat"], self.data["grades"]
        grade = self.heatmap_class if self.heatmap_class in result.prototypes.classes else None
        heatmap[indices] = result.heat(heatmap.shape[1:], grade=grade, indices=indices)
        labels, last = result.slice_classes[indices, None, None] + 1, frames.shape[1] - 1
        frames[indices, ::last] = frames[indices, :, ::last] = labels
        self._draw_effusion(result.predictions, indices)
        is_on_screen = slice_indices is None or self._crosshair.is_any_slice_visible(indices)
        self._refresh_layers(is_on_screen)

    def draw_lobes(self, regions: Regions | None) -> None:
        """Show the lobes of `regions`, or none."""
        lobes = self._empty_lobes if regions is None or regions.lobes is None else regions.lobes
        if lobes is self.data["lobes"] or self._is_released:
            return
        self.data["lobes"] = lobes
        is_from_mask = regions and regions.lobe_source == "mask"
        self._lobes_name = USER_LOBES_LAYER_NAME if is_from_mask else LAYER_NAMES["lobes"]
        if layer := self.layers.get("lobes"):
            with self._crosshair.preserve_sliders():
                layer.data, layer.name, layer.editable = lobes, self._lobes_name, False
        self._on_style_changed()

    def draw_heatmap(self, index: int, heatmap: NDArray[np.floating]) -> None:
        """Replace the heat map of slice `index` with `heatmap`, in [0, 1] over its body box."""
        image = self.data["heat"][index]
        image[:] = 0
        box, shape = self._session.predictions.boxes[index], self._session.scan.hu.shape[1:]
        paste_into_box((255 * heatmap).astype(np.uint8), box, shape, image)
        self.version += 1
        self._refresh_layers(is_on_screen=True)

    def _draw_effusion(self, predictions: ScanPredictions, indices: NDArray[np.intp]) -> None:
        has_effusion = predictions.effusion_pixels.any(axis=1)
        for index in indices[(has_effusion | self._slice_has_effusion)[indices]].tolist():
            is_outside_lungs = predictions.lung_volume[index] == 0
            self.data["effusion"][index] = predictions.effusion_volume[index] * is_outside_lungs
        self._slice_has_effusion[indices] = has_effusion[indices]
        if has_effusion.any() and "effusion" not in (*self.layers, *self._pending_roles):
            self._pending_roles.append("effusion")
            self._schedule_next_layer()

    def _refresh_layers(self, is_on_screen: bool) -> None:
        self._is_refreshing = True
        for role, layer in self.layers.items():
            if is_on_screen and role not in ("enhanced", "lobes"):
                layer.refresh(extent=False, thumbnail=False)
            if role in MASK_ROLES and layer.editable != self._session.is_editable:
                layer.editable = self._session.is_editable
        self._is_refreshing = False

    def _on_style_changed(self) -> None:
        if "enhanced" in self.get_visible_opacities() and not self._has_model_input:
            self._has_model_input = True
            self._draw_model_input([self._session.current_slice])
            draw_all = partial(self._draw_model_input, range(len(self._slice_has_lung)))
            self._tasks.run(draw_all, lambda _: self._refresh_model_input())
            self._refresh_model_input()
        self.version += 1
        self._crosshair.view_changed.emit()

    def _draw_model_input(self, indices: Iterable[int]) -> None:
        hu = self._session.scan.hu
        for index in indices:
            image, box = preprocess_slice(hu[index])
            paste_into_box(image[0], box, hu.shape[1:], self.data["enhanced"][index])

    def _refresh_model_input(self) -> None:
        if not self._is_released:
            self.layers["enhanced"].refresh()
            self._on_style_changed()

    # Edits made with napari's own tools

    def _schedule_commit(self) -> None:
        self._tasks.post(self.mask_buffer.commit)

    def _on_layer_refreshed(self, role: str) -> None:
        """napari's undo emits no event, so treat any refresh at an unchanged view as an edit."""
        view = self._viewer.dims.point, self._viewer.dims.order
        if view == self._last_view.get(role, view) and not self._is_refreshing:
            self._schedule_commit()
        self._last_view[role] = view

    def _on_data_replaced(self, role: str) -> None:
        layer, volume = self.layers[role], self.data[role]
        if layer.data is not volume:
            if layer.data.shape == volume.shape and self._session.is_editable:
                volume[:] = layer.data
            layer.data = volume
            self._schedule_commit()
