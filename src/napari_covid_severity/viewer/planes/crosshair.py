"""The voxel where the three planes intersect, synchronised with napari's sliders."""

from collections.abc import Callable, Generator
from contextlib import contextmanager

import napari
import numpy as np
from napari.layers import Image
from napari.utils.events import EventEmitter
from numpy.typing import ArrayLike, NDArray
from psygnal import Signal

from ...rendering.slabs import Slab
from ...scan import Scan


def get_in_plane_axes(plane: int) -> list[int]:
    """Return the vertical and horizontal array axes of `plane`, in radiological convention."""
    return [axis for axis in range(3) if axis != plane]


class Crosshair:
    """The view state that the planes of `viewer` share: position, slab and active mouse tool.

    Positions go through the CT layer's transform, so they hold if the layers are rotated. A plane
    is identified by the array axis normal to it: 0 axial, 1 coronal, 2 sagittal.

    Attributes:
        layer: The attached CT layer, or None.
        voxel: Position as (slice, row, column).
        voxel_to_world: Affine matrix of shape (4, 4).
        active_tool: Name of the tool that has the left mouse button, or None.
        hidden_decorations: Subset of {"crosshair", "corners"}.
    """

    view_changed = Signal()  # the position, or anything else that the planes show
    tool_changed = Signal()

    def __init__(self, viewer: napari.Viewer) -> None:
        self.viewer = viewer
        self.layer: Image | None = None
        self.voxel: NDArray[np.int_] = np.zeros(3, int)
        self.voxel_to_world = np.eye(4)
        self.active_tool: str | None = None
        self.hidden_decorations: set[str] = set()
        self._scan: Scan | None = None
        self._slab: tuple[str, float] = ("mean", 0)
        self._connections: list[tuple[EventEmitter, Callable[[], None]]] = []
        self._is_fitting = False

    @property
    def scan(self) -> Scan:
        """The scan of the attached layer, which must not be None."""
        assert self._scan is not None
        return self._scan

    @property
    def slice_index(self) -> int:
        """Index of the axial slice at the crosshair, whatever the main plane is."""
        return int(self.voxel[0])

    @property
    def main_plane(self) -> int:
        """The plane shown in napari's canvas."""
        dims = self.viewer.dims
        normal_axis = next(axis - dims.ndim + 3 for axis in dims.order if axis >= dims.ndim - 3)
        return int(np.abs(self.voxel_to_world[normal_axis, :3]).argmax())

    def set_active_tool(self, name: str | None) -> None:
        """Give the left mouse button to the tool `name`. The other tools deactivate themselves."""
        if name != self.active_tool:
            self.active_tool = name
            self.tool_changed.emit()

    def toggle_decoration(self, name: str) -> None:
        """Show or hide the decoration `name`: "crosshair" or "corners"."""
        self.hidden_decorations ^= {name}
        self.view_changed.emit()

    def attach(self, layer: Image | None, scan: Scan | None = None, slice_index: int = 0) -> None:
        """Track the CT `layer` that shows `scan`, starting at `slice_index`. None detaches."""
        self.close()
        self.layer, self._scan = layer, scan
        if layer:
            dims, events = self.viewer.dims.events, layer.events
            view = [dims.point, dims.order, dims.ndisplay, dims.margin_left, dims.margin_right]
            view += events.contrast_limits, events.projection_mode
            transform = events.affine, events.scale, events.translate, events.rotate
            self._connections = [
                *((emitter, self._sync_voxel) for emitter in view),
                *((emitter, self._sync_transform) for emitter in transform),
                (dims.range, self._limit_sliders),
                (self.viewer.events.reset_view, self.fit_view),
            ]
            for emitter, handler in self._connections:
                emitter.connect(handler)
            layer.contrast_limits_range = (-2500, 3500)
            self._sync_transform()
            # Off centre, so that the sagittal plane intersects a lung instead of the heart.
            self.go_to_voxel([slice_index, *np.multiply(self.scan.hu.shape[1:], (0.55, 0.33))])
            self.fit_view()
        self._sync_voxel()

    def close(self) -> None:
        """Disconnect from the viewer, and reset its slab thickness."""
        for emitter, handler in self._connections:
            emitter.disconnect(handler)
        if self._connections:
            self.viewer.dims.thickness = (0,) * self.viewer.dims.ndim
        self._connections = []

    def fit_view(self) -> None:
        """Fill the canvas with the attached scan. napari's own fit includes hidden scans."""
        if self.layer and not self._is_fitting and not self.viewer.canvas.grid.enabled:
            self._is_fitting = True
            try:
                self.viewer.fit_to_view(layers=[self.layer], margin=0.02)
            finally:
                self._is_fitting = False

    @contextmanager
    def preserve_sliders(self) -> Generator[None]:
        """Block slider events while another layer changes, or napari reslices every layer."""
        dims = self.viewer.dims
        saved_state = dims.range, dims.point
        with dims.events.blocker_all():
            yield
            dims.range, dims.point = saved_state

    def set_slab(self, mode: str, thickness_mm: float) -> None:
        """Set the slab of every plane, for this scan and later ones.

        Args:
            mode: napari projection mode, such as "max".
            thickness_mm: Slab thickness. 0 shows single slices.
        """
        self._slab = mode, thickness_mm
        if self.layer:
            dims, axes = self.viewer.dims, np.abs(self.voxel_to_world[:3, :3])
            slabs = [Slab.from_thickness(mode, thickness_mm, mm) for mm in self.scan.spacing]
            margins = np.array([slab[1:] for slab in slabs])
            self.layer.projection_mode = mode
            dims.margin_left, dims.margin_right = (axes @ margins).T.tolist()

    def get_slab(self, plane: int) -> Slab:
        """Return the slab of `plane`, read from napari because its own controls can set one."""
        dims, mode = self.viewer.dims, str(self.layer.projection_mode) if self.layer else "none"
        if mode == "none":
            return Slab()
        axis, margins = (
            np.abs(self.voxel_to_world[:3, plane]),
            (dims.margin_left, dims.margin_right),
        )
        return Slab(mode, *(round(axis @ margin[-3:] / (axis @ axis)) for margin in margins))

    def is_any_slice_visible(self, slice_indices: NDArray[np.intp]) -> bool:
        """Return whether napari's canvas shows part of any axial slice in `slice_indices`."""
        is_axial = self.main_plane == 0 and self.viewer.dims.ndisplay == 2
        return not is_axial or self.slice_index in slice_indices

    def go_to_voxel(self, voxel: ArrayLike) -> None:
        """Move to `voxel`, as (slice, row, column), rounded and clipped to the scan."""
        if self.layer:
            dims, world = self.viewer.dims, self.voxel_to_world @ [*self._clip_voxel(voxel), 1]
            dims.point = (*dims.point[:-3], *world[:3].tolist())

    def go_to_slice(self, slice_index: int) -> None:
        """Move to the axial slice `slice_index`."""
        self.go_to_voxel([slice_index, *self.voxel[1:]])

    def step_slices(self, plane: int, count: int) -> None:
        """Move `plane` by `count` slices, which may be negative."""
        self.go_to_voxel(self.voxel + count * np.eye(3)[plane])

    def set_main_plane(self, plane: int) -> None:
        """Show `plane` in napari's canvas, in radiological orientation."""
        dims, voxel = self.viewer.dims, self.voxel
        world_axes = np.abs(self.voxel_to_world[:3, :3]).argmax(axis=0) + dims.ndim - 3
        dims.ndisplay = 2
        order = world_axes[[plane, *get_in_plane_axes(plane)]].tolist()
        dims.order = (*range(dims.ndim - 3), *order)
        self.viewer.scene.camera.orientation2d = ("down", "right")  # ty: ignore[invalid-assignment]
        self.go_to_voxel(voxel)
        self.fit_view()

    def _limit_sliders(self) -> None:
        """Restrict the sliders to this scan. napari's span all layers, at the finest step."""
        if not self.layer or self.layer not in self.viewer.layers:
            return
        dims, extent = self.viewer.dims, self.layer.extent
        ranges = np.column_stack([*extent.world, extent.step])
        counts = np.rint((ranges[:, 1] - ranges[:, 0]) / extent.step) + 1
        ranges[:, 1] += extent.step * 1e-6  # napari rounds the step count down
        if not (
            np.allclose(dims.range[-3:], ranges, atol=1e-4)
            and np.array_equal(dims.nsteps[-3:], counts)
        ):
            dims.range = (*dims.range[:-3], *ranges.tolist())

    def _sync_transform(self) -> None:
        assert self.layer is not None
        points = np.vstack([np.zeros(3), np.eye(3)])
        origin, *tips = (np.array(self.layer.data_to_world(point)) for point in points)
        self.voxel_to_world[:3] = np.column_stack([*(tip - origin for tip in tips), origin])
        self._limit_sliders()
        self.set_slab(*self._slab)
        self._sync_voxel()

    def _sync_voxel(self) -> None:
        if self.layer and self.viewer.dims.ndim >= 3:
            world = [*self.viewer.dims.point[-3:], 1]
            self.voxel = self._clip_voxel(np.linalg.solve(self.voxel_to_world, world)[:3])
        self.view_changed.emit()

    def _clip_voxel(self, voxel: ArrayLike) -> NDArray[np.int_]:
        return np.rint(np.asarray(voxel)).astype(int).clip(0, np.array(self.scan.hu.shape) - 1)
