"""Tool that draws, adjusts and deletes rulers and ellipses."""

import numpy as np
from numpy.typing import NDArray

from ...annotations import MEASUREMENT_KINDS, Measurement
from ...measurement.roi import format_measurement, get_slice_index
from ..planes.crosshair import Crosshair
from ..session.manager import SessionManager
from ..session.scan_session import ScanSession

_MAX_CACHED_CAPTIONS = 1000


class MeasurementTool:
    """Edits the measurements of the active session. Points are (slice, row, column) in voxels.

    Args:
        session_manager: Supplies the active session.
        crosshair: Tracks the active tool and the planes on screen.

    Attributes:
        selected: The measurement last drawn, hovered over or navigated to.
        draft: The measurement being dragged.
    """

    def __init__(self, session_manager: SessionManager, crosshair: Crosshair) -> None:
        self.selected: Measurement | None = None
        self.draft: Measurement | None = None
        self._session_manager, self._crosshair = session_manager, crosshair
        self._replaced: Measurement | None = None  # the original of an adjusted draft
        self._draft_session: ScanSession | None = None
        self._captions: dict[Measurement, str] = {}
        self._captioned_layer: object = None
        crosshair.tool_changed.connect(self._discard_draft)

    @property
    def _session(self) -> ScanSession | None:
        session = self._session_manager.active
        is_ready = session and session.reading and session.layer is self._crosshair.layer
        return session if is_ready else None

    @property
    def is_enabled(self) -> bool:
        """Whether the scan on screen has a reading to save measurements in."""
        return self._session is not None

    @property
    def is_active(self) -> bool:
        """Whether the ruler or the ellipse is the active tool."""
        return self._crosshair.active_tool in MEASUREMENT_KINDS

    @property
    def measurements(self) -> tuple[Measurement, ...]:
        """The saved measurements of the scan on screen."""
        return self._session.annotations.measures if self._session else ()

    def toggle_tool(self, kind: str) -> None:
        """Activate or deactivate the tool `kind`, one of `MEASUREMENT_KINDS`."""
        self._crosshair.set_active_tool(None if self._crosshair.active_tool == kind else kind)

    def get_visible_measurements(self, plane: int) -> list[Measurement]:
        """Return the measurements on the current slice of `plane`, including the draft."""
        items = list(self.measurements)
        if self.draft and self._draft_session is self._session:
            items = [*(item for item in items if item != self._replaced), self.draft]
        return [item for item in items if item.plane == plane and self._is_on_screen(item)]

    def get_caption(self, measurement: Measurement) -> str:
        """Return the text of `measurement`. Cached, since every repaint needs it."""
        layer = self._crosshair.layer
        if self._captioned_layer is not layer or len(self._captions) > _MAX_CACHED_CAPTIONS:
            self._captions, self._captioned_layer = {}, layer
        if measurement not in self._captions:
            self._captions[measurement] = format_measurement(self._crosshair.scan, measurement)
        return self._captions[measurement]

    def begin_drawing(self, plane: int, point: NDArray[np.floating]) -> None:
        """Start a draft of the active tool's kind at `point` in `plane`."""
        if (kind := self._crosshair.active_tool) in MEASUREMENT_KINDS:
            start = self._clip_point(point)
            self._begin_draft(Measurement(kind, plane, start, start), None)

    def begin_adjusting(self, measurement: Measurement, *, drag_start: bool) -> None:
        """Start dragging the start point of `measurement` if `drag_start`, or else its end."""
        swapped = measurement._replace(start=measurement.end, end=measurement.start)
        self._begin_draft(swapped if drag_start else measurement, measurement)

    def drag_to(self, point: NDArray[np.floating]) -> None:
        """Move the end of the draft to `point`."""
        if draft := self.draft:
            point[draft.plane] = draft.start[draft.plane]  # the user may scroll while dragging
            self.draft = draft._replace(end=self._clip_point(point))
            self._crosshair.view_changed.emit()

    def end_drag(self, *, commit: bool) -> None:
        """Save the draft if `commit` is true and it has a length; otherwise discard it."""
        draft, session, self.draft = self.draft, self._session, None
        is_same_scan = session is self._draft_session
        if commit and draft and session and is_same_scan and draft.start != draft.end:
            others = (item for item in self.measurements if item not in (self._replaced, draft))
            self.selected = draft
            session.set_measurements((*others, draft))
        self._crosshair.view_changed.emit()

    def go_to_measurement(self, measurement: Measurement) -> None:
        """Select `measurement` and move the crosshair to its centre."""
        self.selected = measurement
        self._crosshair.go_to_voxel(np.mean([measurement.start, measurement.end], axis=0))
        self._crosshair.view_changed.emit()

    def get_deletion_target(self) -> Measurement | None:
        """Return the selected measurement if it is on screen, or else the newest that is."""
        visible = [item for item in self.measurements if self._is_on_screen(item)]
        return self.selected if self.selected in visible else next(reversed(visible), None)

    def delete_measurement(self) -> None:
        """Delete the measurement that `get_deletion_target` returns."""
        if (target := self.get_deletion_target()) and self._session:
            self._session.set_measurements(tuple(m for m in self.measurements if m != target))

    def _begin_draft(self, draft: Measurement, replaced: Measurement | None) -> None:
        self._draft_session, self._replaced = self._session, replaced
        self.draft = draft if self._session else None

    def _discard_draft(self) -> None:
        self.end_drag(commit=False)

    def _is_on_screen(self, measurement: Measurement) -> bool:
        return get_slice_index(measurement) == self._crosshair.voxel[measurement.plane]

    def _clip_point(self, point: NDArray[np.floating]) -> tuple[float, float, float]:
        upper_bounds = np.subtract(self._crosshair.scan.hu.shape, 0.5)
        z, y, x = point.clip(-0.5, upper_bounds).round(2).tolist()
        return z, y, x
