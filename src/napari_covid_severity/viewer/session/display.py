"""The result on screen, kept current as the active session and the support set change."""

from napari.layers import Layer
from napari.utils.events import Event
from psygnal import Signal
from superqt.utils import qthrottled

from ...classification.prototypes import Example
from ...results.result import NO_LUNGS_MESSAGE, Result
from ..layers.overlays import Overlays
from ..layers.pool import LayerPool
from ..planes.crosshair import Crosshair
from ..support_set.controller import SupportSetController
from ..tasks import TaskRunner
from .manager import SessionManager
from .scan_session import ScanSession

_REDRAW_INTERVAL_MS = 300  # an analysis delivers slices faster than they are worth drawing


class ResultDisplay:
    """Computes and draws the active session's result.

    Only the active session has overlays, so the results of two scans never mix.

    Args:
        session_manager: Supplies the sessions.
        support_sets: Supplies the prototypes, and is told of mask edits.
        crosshair: Is attached to the active session's CT layer.
        tasks: Shows messages and runs the overlays' background work.
    """

    changed = Signal()  # `result` was recomputed, or a session was removed
    detaching = Signal()  # the overlays are about to be replaced
    orientation_questioned = Signal(ScanSession)  # the user must resolve its `orientation_error`

    def __init__(
        self,
        session_manager: SessionManager,
        support_sets: SupportSetController,
        crosshair: Crosshair,
        tasks: TaskRunner,
    ) -> None:
        self.overlays: Overlays | None = None
        self.result: Result | None = None
        self._session_manager, self._support_sets = session_manager, support_sets
        self._crosshair, self._tasks, self._layers = crosshair, tasks, crosshair.viewer.layers
        self._layer_pool = LayerPool(crosshair.viewer)
        self._stale_slices: list[int] = []
        self._throttled_redraw = qthrottled(self._redraw_stale, _REDRAW_INTERVAL_MS, leading=False)
        support_sets.changed.connect(self._on_support_set_changed)
        session_manager.added.connect(self._on_session_added)
        session_manager.removed.connect(self._on_session_removed)
        session_manager.activated.connect(self._show_active_session)
        crosshair.view_changed.connect(self._track_current_slice)
        self._layers.events.removing.connect(self._on_layer_removing)

    @property
    def session(self) -> ScanSession | None:
        """The active session."""
        return self._session_manager.active

    @property
    def finished_result(self) -> Result | None:
        """`result` if it is complete and has lungs, and so can be measured and exported."""
        result = self.result
        return result if result and result.predictions.complete and result.has_lungs else None

    def compute_result(self, session: ScanSession) -> Result:
        """Return the result of `session`, active or not, under its support set."""
        return session.create_result(self._support_sets.get_prototypes(session))

    def redraw(self, slice_indices: list[int] | None = None) -> None:
        """Recompute `result`, and redraw `slice_indices`, or all slices if that is None."""
        if slice_indices is None:
            self._cancel_redraw()
        self.result = self.compute_result(self.session) if self.session else None
        if self.overlays and self.result:
            self.overlays.draw_result(self.result, slice_indices)
        self.changed.emit()

    def go_to_example(self, example: Example) -> None:
        """Show the slice that `example` came from, if its scan is open."""
        session = self._session_manager.find_by_example(example)
        if session and example.slice is not None:
            if session is not self.session:
                self._session_manager.activate(session)
            self._crosshair.go_to_slice(example.slice)

    def is_overlay(self, layer: Layer) -> bool:
        """Return whether `layer` is one of the plugin's overlay layers."""
        return layer in self._layer_pool

    def close(self) -> None:
        """Disconnect from the viewer and remove the overlay layers."""
        self._cancel_redraw()
        self._layers.events.removing.disconnect(self._on_layer_removing)
        if self.overlays:
            self.overlays.release()
        self._layer_pool.clear()

    def _redraw_stale(self) -> None:
        slice_indices, self._stale_slices = self._stale_slices, []
        self.redraw(slice_indices)

    def _cancel_redraw(self) -> None:
        self._stale_slices = []
        self._throttled_redraw.cancel()

    def _show_active_session(self) -> None:
        old_overlays, self.overlays, self.result = self.overlays, None, None
        self.detaching.emit()
        self._crosshair.attach(None)
        if old_overlays:
            old_overlays.release()  # commits the last stroke, which may update the prototypes
        for session in self._session_manager.sessions:
            session.layer.visible = session is self.session
        if session := self.session:
            self._layers.selection.active = session.layer
            self.overlays = Overlays(session, self._layer_pool, self._crosshair, self._tasks)
            self._crosshair.attach(session.layer, session.scan, session.current_slice)
        else:
            self._layer_pool.clear()
        self._support_sets.changed.emit()  # the synthetic chest may use the practice set

    def _track_current_slice(self) -> None:
        if self.session and self._crosshair.layer is self.session.layer:
            self.session.current_slice = self._crosshair.slice_index

    def _on_support_set_changed(self) -> None:
        for session in self._session_manager.sessions:
            self._support_sets.sync_example_masks(session)
        self.redraw()

    def _on_layer_removing(self, event: Event) -> None:
        # Detach now: napari refits the view before it emits `removed`.
        if self._layers[event.index] is self._crosshair.layer:
            self._crosshair.attach(None)

    def _on_session_added(self, session: ScanSession) -> None:
        session.slices_analysed.connect(lambda indices: self._on_slices_analysed(session, indices))
        session.slices_edited.connect(lambda indices: self._on_slices_edited(session, indices))
        session.orientation_questioned.connect(lambda: self._on_orientation_questioned(session))
        session.changed.connect(lambda: self._on_session_changed(session))
        session.finished.connect(lambda: self._on_session_finished(session))

    def _on_session_removed(self, session: ScanSession) -> None:
        if session is self.session:
            self._crosshair.attach(None)
            self._cancel_redraw()
        self._tasks.post(self.changed.emit)

    def _on_slices_analysed(self, session: ScanSession, slice_indices: list[int]) -> None:
        if session is self.session:
            self._stale_slices += slice_indices
            self._throttled_redraw()
            if session.current_slice in slice_indices:
                self._throttled_redraw.flush()

    def _on_session_changed(self, session: ScanSession) -> None:
        if session is self.session:
            self.redraw([])

    def _on_slices_edited(self, session: ScanSession, slice_indices: list[int]) -> None:
        examples_changed = self._support_sets.sync_example_masks(session)
        if self.session not in self._session_manager.sessions:
            return  # the active session is closing
        if examples_changed:
            self._support_sets.changed.emit()
        elif session is self.session:
            self.redraw(slice_indices)

    def _on_orientation_questioned(self, session: ScanSession) -> None:
        if session is self.session and session in self._session_manager.sessions:
            self.orientation_questioned.emit(session)

    def _on_session_finished(self, session: ScanSession) -> None:
        is_active = session is self.session
        if is_active and session.orientation_error:
            self._show_active_session()  # its predictions were discarded
        elif self._support_sets.sync_example_masks(session):
            self._support_sets.changed.emit()
        elif is_active:
            self.redraw()  # all slices, since 3-D postprocessing can change any of them
        if is_active and session.predictions.complete and not self.finished_result:
            self._tasks.show_message(session.scan.naming_other_series(NO_LUNGS_MESSAGE))
