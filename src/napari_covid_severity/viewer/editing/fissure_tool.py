"""Tool that corrects a fissure by clicks in the sagittal plane."""

import numpy as np
from numpy.typing import NDArray
from psygnal import Signal

from ...annotations import FissurePoint
from ...lobes.estimation import LOBE_BELOW_FISSURE, find_lung_columns
from ..planes.crosshair import Crosshair
from ..session.display import ResultDisplay
from ..session.scan_session import ScanSession
from ..tasks import TaskRunner

_TOOL_NAME = "fissure"
_SAGITTAL = 2
_VISIBLE_DISTANCE_MM = 5.0  # from the sagittal plane on screen


class FissureTool:
    """Adds fissure points to the active session.

    Args:
        display: Supplies the session and its result.
        crosshair: Tracks the active tool and the sagittal plane.
        tasks: Shows messages.

    Attributes:
        fissure: Name of the fissure being corrected, or None if the tool is inactive.
        is_enabled: Whether the scan has estimated lobes. Lobes from a mask cannot be corrected.
    """

    changed = Signal()

    def __init__(self, display: ResultDisplay, crosshair: Crosshair, tasks: TaskRunner) -> None:
        self.fissure: str | None = None
        self.is_enabled = False
        self._display, self._crosshair, self._tasks = display, crosshair, tasks
        self._session: ScanSession | None = None
        display.changed.connect(self._sync_session)
        crosshair.tool_changed.connect(self._on_tool_changed)

    @property
    def clicks(self) -> tuple[FissurePoint, ...]:
        """The points on all fissures, or none while the tool is disabled."""
        return self._session.annotations.clicks if self._session and self.is_enabled else ()

    def activate_tool(self, fissure: str | None) -> None:
        """Start correcting `fissure` in a sagittal plane through its lung. None deactivates."""
        self.fissure, crosshair = None, self._crosshair
        if fissure and self.is_enabled and (overlays := self._display.overlays):
            overlays.prepare_for_tool("lobes")
            if columns := self._find_columns(fissure):
                self.fissure = fissure
                if crosshair.voxel[_SAGITTAL] not in columns:
                    crosshair.go_to_voxel(
                        [*crosshair.voxel[:_SAGITTAL], columns[len(columns) // 2]]
                    )
                crosshair.set_main_plane(_SAGITTAL)
            else:
                self._tasks.show_message(f"There is no {fissure.split()[0]} lung to divide.")
        crosshair.set_active_tool(_TOOL_NAME if self.fissure else None)
        self.changed.emit()
        crosshair.view_changed.emit()

    def accepts_clicks(self, plane: int) -> bool:
        """Return whether a click in `plane` adds a fissure point."""
        return bool(self.fissure) and plane == _SAGITTAL

    def handle_canvas_click(self, voxel: NDArray[np.int_]) -> None:
        """Add a point at `voxel`, as (slice, row, column), if the main plane accepts clicks."""
        if self.accepts_clicks(self._crosshair.main_plane):
            self.handle_click(voxel)

    def handle_click(self, voxel: NDArray[np.int_]) -> None:
        """Add `voxel`, as (slice, row, column), to the active fissure."""
        assert self.fissure and self._session
        if voxel[_SAGITTAL] not in self._find_columns(self.fissure):
            side = self.fissure.split()[0]
            self._tasks.show_message(
                f"This plane misses the {side} lung. Scroll to it, or choose another fissure."
            )
        elif ((voxel >= 0) & (voxel < self._session.scan.hu.shape)).all():
            point = FissurePoint(self.fissure, *voxel.tolist())
            if point not in self.clicks[-1:]:  # a double click adds one point
                self._session.set_fissure_clicks((*self.clicks, point))
                self._crosshair.view_changed.emit()

    def get_visible_clicks(self) -> list[tuple[int, ...]]:
        """Return the voxels of the active fissure's points near the sagittal plane."""
        assert self._session is not None
        max_distance = np.ceil(_VISIBLE_DISTANCE_MM / self._session.scan.spacing[_SAGITTAL])
        return [
            point[1:]
            for point in self.clicks
            if point.fissure == self.fissure
            and abs(point.column - self._crosshair.voxel[_SAGITTAL]) <= max_distance
        ]

    def _sync_session(self) -> None:
        session, result = self._display.session, self._display.finished_result
        has_lobes = bool(result and not result.incomplete_reason)
        self.is_enabled = bool(
            has_lobes and session and session.is_editable and not session.lobe_mask
        )
        if self.fissure and (session is not self._session or not self.is_enabled):
            self._crosshair.set_active_tool(None)
        self._session = session
        self.changed.emit()

    def _on_tool_changed(self) -> None:
        if self.fissure and self._crosshair.active_tool != _TOOL_NAME:
            self.fissure = None
            self.changed.emit()
            self._crosshair.view_changed.emit()

    def _find_columns(self, fissure: str) -> range:
        assert self._display.overlays is not None
        lungs = self._display.overlays.mask_buffer.lungs
        return find_lung_columns(lungs, LOBE_BELOW_FISSURE[fissure][0])
