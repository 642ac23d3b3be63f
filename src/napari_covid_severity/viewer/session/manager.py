"""One session per CT layer in the viewer, and which session is active."""

from weakref import WeakKeyDictionary

import napari
from napari.layers import Image, Layer
from napari.utils.events import Event
from psygnal import Signal

from ...classification.prototypes import Example
from ...segmentation.editor import SegmentationEditor
from ...segmentation.predictions import ScanPredictions
from ..layers.ct_layer import LoadedScan, create_layer_data, get_loaded_scan
from ..tasks import TaskRunner
from .model_selection import ModelSelection
from .scan_session import ScanSession


class SessionManager:
    """Starts a session when a CT layer is added, and closes it when the layer is removed.

    Args:
        viewer: Viewer whose layers are tracked.
        model_selection: Model and device for new sessions.
        tasks: Runs the analyses. All sessions close when it emits `closing`.
    """

    added = Signal(ScanSession)
    removed = Signal(ScanSession)
    activated = Signal()

    def __init__(
        self, viewer: napari.Viewer, model_selection: ModelSelection, tasks: TaskRunner
    ) -> None:
        self.sessions: list[ScanSession] = []
        self.active: ScanSession | None = None
        self._viewer, self._layers = viewer, viewer.layers
        self._model_selection, self._tasks = model_selection, tasks
        self._precomputed: WeakKeyDictionary[Layer, ScanPredictions] = WeakKeyDictionary()
        # Posted, because napari is still adding the layer and would put the overlays beneath it.
        self._connections = [
            (self._layers.events.inserted, lambda _: tasks.post(self._start_new_sessions)),
            (self._layers.selection.events.active, lambda _: tasks.post(self._on_layer_selected)),
            (self._layers.events.removed, self._on_layer_removed),
        ]
        for emitter, handler in self._connections:
            emitter.connect(handler)
        tasks.closing.connect(self._close)
        tasks.post(self._start_new_sessions)

    def add_scan(self, loaded: LoadedScan, predictions: ScanPredictions | None = None) -> Image:
        """Add a CT layer and return it. Its session starts in the next event loop iteration.

        Args:
            loaded: The scan. A prior is analysed without becoming active.
            predictions: Precomputed predictions, used if they are from the selected model.
        """
        data, attributes, _ = create_layer_data(loaded)
        selected_layer = self._layers.selection.active
        layer = Image(data, **attributes, visible=not loaded.is_prior)
        if predictions:
            self._precomputed[layer] = predictions
        self._viewer.add_layer(layer)
        if loaded.is_prior:
            self._layers.selection.active = selected_layer
        return layer

    def close_session(self, session: ScanSession) -> None:
        """Remove the layer of `session`, which closes it."""
        self._layers.remove(session.layer)

    def find_by_layer(self, layer: Layer | None) -> ScanSession | None:
        """Return the session whose CT layer is `layer`, or None."""
        return next((session for session in self.sessions if session.layer is layer), None)

    def find_by_example(self, example: Example) -> ScanSession | None:
        """Return the session of the scan that `example` came from, or None."""
        hashed = (session for session in self.sessions if session.reading)  # hashing is slow
        return next((match for match in hashed if match.scan.fingerprint == example.scan), None)

    def activate(self, session: ScanSession | None) -> None:
        """Make `session` the one that is displayed."""
        self.active = session
        self.activated.emit()

    def resume_analysis(self) -> None:
        """Continue a cancelled or failed analysis, and restore any deleted overlay layer."""
        if self.active:
            self._tasks.show_message("")
            self.active.start(self._model_selection.device)
            self.activate(self.active)

    def restart_sessions(self) -> None:
        """Analyse every open scan again with the selected model and device."""
        old_sessions, self.sessions = self.sessions, []
        for session in old_sessions:
            session.close()
            self._release_session(session)
            self._start_session(session.layer, session.loaded).lobe_mask = session.lobe_mask
        self.activate(self.find_by_layer(self.active.layer if self.active else None))

    def _close(self) -> None:
        for emitter, handler in self._connections:
            emitter.disconnect(handler)
        for session in self.sessions:
            session.close()

    def _start_new_sessions(self) -> None:
        for layer in list(self._layers):
            loaded = get_loaded_scan(layer)
            if loaded and isinstance(layer, Image) and not self.find_by_layer(layer):
                session = self._start_session(layer, loaded)
                if not loaded.is_prior or self.active is None:
                    self.activate(session)

    def _start_session(self, layer: Image, loaded: LoadedScan) -> ScanSession:
        model = self._model_selection.model
        session = ScanSession(layer, loaded, model, self._tasks)
        predictions = self._precomputed.pop(layer, None)
        if predictions and predictions.model is model:
            session.editor = SegmentationEditor(predictions)
        session.finished.connect(lambda: self._close_duplicates(session))
        self.sessions.append(session)
        self.added.emit(session)
        session.start(self._model_selection.device)
        return session

    def _on_layer_selected(self) -> None:
        session = self.find_by_layer(self._layers.selection.active)
        if session and session is not self.active:
            self.activate(session)

    def _on_layer_removed(self, event: Event) -> None:
        if session := self.find_by_layer(event.value):
            session.close()
            self.sessions.remove(session)
            # Posted, because napari may be removing the overlays in the same operation.
            self._tasks.post(self._activate_remaining)
            self._release_session(session)

    def _release_session(self, session: ScanSession) -> None:
        self.removed.emit(session)
        # psygnal caches signal instances, whose slots would keep the scan in memory.
        for name, signal in vars(ScanSession).items():
            if isinstance(signal, Signal):
                getattr(session, name).disconnect()

    def _activate_remaining(self) -> None:
        if self.active not in self.sessions:
            self.activate(self.sessions[-1] if self.sessions else None)

    def _close_duplicates(self, session: ScanSession) -> None:
        """Keep one session per scan, since two would overwrite each other's corrections."""
        duplicates = [other for other in self.sessions if other.has_same_pixels(session)]
        for duplicate in duplicates:
            if duplicate is not (self.active if self.active in duplicates else duplicates[-1]):
                self.close_session(duplicate)
