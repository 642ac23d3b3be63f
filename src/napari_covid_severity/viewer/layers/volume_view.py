"""The 3-D view: lesion surfaces inside translucent lungs."""

import numpy as np
from napari.layers import Image, Surface
from napari.utils.colormaps import Colormap

from ...rendering.display import LESION_COLOR
from ...rendering.meshes import Mesh, build_mesh
from ...results.result import Result
from ..planes.crosshair import Crosshair
from ..session.display import ResultDisplay
from ..tasks import TaskRunner
from .overlays import Overlays

# Name, color, opacity and blending of each surface, from bottom to top.
_STYLES = {
    "lesions": ("Lesions in 3-D", LESION_COLOR, 1.0, "opaque"),
    "lungs": ("Lungs in 3-D", "#9CC8E8", 0.24, "translucent_no_depth"),
}


class VolumeView:
    """Replaces the 2-D layers with surfaces while napari is in 3-D mode.

    It tracks napari's own 2-D/3-D button. Changing scan or activating a tool returns to 2-D.

    Args:
        display: Supplies the result and the overlays to suspend.
        crosshair: Supplies the viewer, the CT layer and the position to restore.
        tasks: Builds the meshes.
    """

    def __init__(self, display: ResultDisplay, crosshair: Crosshair, tasks: TaskRunner) -> None:
        self.layers: dict[str, Surface] = {}
        self._display, self._crosshair, self._tasks = display, crosshair, tasks
        self._viewer = crosshair.viewer
        self._suspended_overlays: Overlays | None = None
        self._ct_layer: Image | None = None
        self._saved_plane, self._saved_voxel = 0, crosshair.voxel
        self._mesh_key: tuple[int] | None = None  # identifies the masks that the surfaces show
        self._is_switching = False
        crosshair.view_changed.connect(self._sync)
        crosshair.tool_changed.connect(self._on_tool_changed)
        display.changed.connect(self._sync)
        self._viewer.dims.events.ndisplay.connect(self._on_ndisplay_changed)

    @property
    def is_active(self) -> bool:
        """Whether the 3-D view is shown."""
        return self._suspended_overlays is not None

    def toggle(self) -> None:
        """Switch between the 2-D and 3-D views."""
        if self.is_active:
            self._deactivate()
        elif self._display.overlays and self._crosshair.layer:
            self._activate(self._display.overlays, self._crosshair.layer)

    def close(self) -> None:
        """Return to 2-D, remove the surfaces and disconnect from the viewer."""
        self._viewer.dims.events.ndisplay.disconnect(self._on_ndisplay_changed)
        self._deactivate()
        self._remove_layers()

    def _on_tool_changed(self) -> None:
        if self._crosshair.active_tool:
            self._deactivate()

    def _on_ndisplay_changed(self) -> None:
        self._tasks.post(self._match_ndisplay)  # napari has not moved its camera yet

    def _match_ndisplay(self) -> None:
        if self.is_active != (self._viewer.dims.ndisplay == 3):
            self.toggle()

    def _sync(self) -> None:
        overlays = self._suspended_overlays
        if not overlays or self._is_switching:
            return
        if overlays is not self._display.overlays or self._crosshair.layer is not self._ct_layer:
            self._deactivate()
        elif self._viewer.dims.ndisplay == 3:
            self._saved_voxel = self._crosshair.voxel
            for role, layer in self.layers.items():
                if layer.visible != overlays.is_visible(role):
                    layer.visible = overlays.is_visible(role)
            self._request_meshes()

    def _activate(self, overlays: Overlays, ct_layer: Image) -> None:
        crosshair, dims, camera = self._crosshair, self._viewer.dims, self._viewer.scene.camera
        self._is_switching, self._suspended_overlays, self._ct_layer = True, overlays, ct_layer
        self._saved_plane = crosshair.main_plane
        crosshair.set_active_tool(None)
        overlays.set_suspended(True)
        ct_layer.visible = False
        # Any other axis order or orientation may mirror the anatomy.
        dims.order = tuple(range(dims.ndim))
        camera.orientation = ("towards", "down", "right")  # ty: ignore[invalid-assignment]
        dims.ndisplay = 3
        inferior, posterior, _ = crosshair.voxel_to_world[:3, :3].T
        (z, y, x), (up_z, up_y, up_x) = posterior / np.linalg.norm(posterior), -inferior
        camera.set_view_direction((z, y, x), (up_z, up_y, up_x))
        crosshair.fit_view()
        self._is_switching = False
        crosshair.view_changed.emit()

    def _deactivate(self) -> None:
        crosshair, overlays, ct_layer = self._crosshair, self._suspended_overlays, self._ct_layer
        if not (overlays and ct_layer):
            return
        self._mesh_key = self._suspended_overlays = self._ct_layer = None
        for layer in self.layers.values():
            layer.visible = False
        self._viewer.dims.ndisplay = 2
        overlays.set_suspended(False)
        ct_layer.visible = True
        if self._viewer.dims.ndim >= 3:  # false once the last layer is removed
            # The user may have left the 3-D view by choosing a plane.
            crosshair.set_main_plane(crosshair.main_plane or self._saved_plane)
        if crosshair.layer is ct_layer:
            crosshair.go_to_voxel(self._saved_voxel)
        self._tasks.post(self._remove_layers)  # napari may be removing other layers now
        crosshair.view_changed.emit()

    def _request_meshes(self) -> None:
        if not (result := self._display.finished_result):
            return
        key = (result.predictions.revision,)  # a tuple, so that each request has its own identity

        def on_result(meshes: dict[str, Mesh | None]) -> None:
            if key is self._mesh_key and self._ct_layer:
                self._add_surfaces(meshes, self._ct_layer)

        if key != self._mesh_key:
            self._mesh_key = key
            self._tasks.run(lambda: _build_meshes(result), on_result)

    def _add_surfaces(self, meshes: dict[str, Mesh | None], ct_layer: Image) -> None:
        self._remove_layers()
        affine = self._crosshair.voxel_to_world
        for role, (name, color, opacity, blending) in _STYLES.items():
            if mesh := meshes[role]:
                vertices, faces = mesh
                self.layers[role] = Surface(
                    (vertices @ affine[:3, :3].T + affine[:3, 3], faces),
                    name=name,
                    colormap=Colormap([color] * 2, name=name),
                    opacity=opacity,
                    blending=blending,
                    shading="smooth",
                    units=ct_layer.units,
                )
                self._viewer.add_layer(self.layers[role])
        self._viewer.layers.selection.active = ct_layer
        self._sync()

    def _remove_layers(self) -> None:
        layers, self.layers = self.layers, {}
        for layer in layers.values():
            if layer in self._viewer.layers:
                self._viewer.layers.remove(layer)


def _build_meshes(result: Result) -> dict[str, Mesh | None]:
    lungs, spacing = result.lungs > 0, result.scan.spacing
    lesion_mesh = build_mesh(lungs & (result.lesions > 0), spacing)
    return {"lungs": build_mesh(lungs, spacing), "lesions": lesion_mesh}
