"""Staging of the CT on screen."""

from collections.abc import Callable
from pathlib import Path

import napari
from napari.layers import Layer
from psygnal import Signal

from ...analysis import Analysis, create_backend
from ...classification.prototypes import Prototypes
from ...errors import UserError
from ...model.runtime.executors import get_model_worker
from ...staging.pipeline import Stager
from ...store.reading import Reading
from ..controller import find_controller
from ..layers.ct_layer import get_scan
from ..napari_private import unwrap_viewer
from .model_selection import ModelSelection


class ViewerStager:
    """Stages the CT shown in `viewer`, with the severity widget's model and masks if it is open."""

    outdated = Signal()  # the staged scan is no longer on screen

    def __init__(self, viewer: napari.Viewer) -> None:
        self._viewer = unwrap_viewer(viewer)
        self._cached_analysis: Analysis | None = None  # makes staging a second slice fast
        self._staged_layer: Layer | None = None
        layers = self._viewer.layers
        for emitter in (layers.selection.events.active, layers.events.removed):
            emitter.connect(self._check_staged_layer)

    @property
    def is_current(self) -> bool:
        """Whether the last staged scan has stayed on screen."""
        return self._staged_layer is not None

    def create_task(
        self, densenet: Path | None, device: str, *, whole_scan: bool
    ) -> Callable[[], str]:
        """Capture the current view, and return a slow function that stages it and returns text.

        Args:
            densenet: DenseNet201 directory. None downloads the weights on first use.
            device: Inference device. An empty string uses the grading device.
            whole_scan: Stage the scan instead of the current axial slice.

        Raises:
            UserError: If no CT layer is shown.
        """
        layer = self._find_ct_layer()
        if layer is None or (scan := get_scan(layer)) is None:
            raise UserError("Open a CT first, with the COVID-19 severity widget.")
        self._staged_layer, name = layer, layer.name
        index = None if whole_scan else round(layer.world_to_data(self._viewer.dims.point)[0])
        controller = find_controller(self._viewer)
        selection = controller.model_selection if controller else ModelSelection()
        model, device = selection.model, device or selection.device
        session = controller.session_manager.find_by_layer(layer) if controller else None

        def get_analysis() -> Analysis:
            if session and session.is_editable:
                return session
            analysis = self._cached_analysis
            cached = analysis.predictions if analysis else None
            if not (analysis and cached and cached.scan is scan and cached.model is model):
                analysis = self._cached_analysis = Analysis(scan, model)
            analysis.run(create_backend(model, device, get_model_worker()), lambda: Reading(scan))
            return analysis

        def stage() -> str:
            stager = Stager(model, densenet, device)
            result = get_analysis().create_result(Prototypes.from_model(model))
            return f"{name}\n{stager.stage(result, index).format_summary()}"

        return stage

    def _find_ct_layer(self) -> Layer | None:
        layers = self._viewer.layers
        candidates = [*layers.selection, *(layer for layer in reversed(layers) if layer.visible)]
        return next(filter(get_scan, candidates), None)

    def _check_staged_layer(self) -> None:
        if self._staged_layer is not None and self._staged_layer is not self._find_ct_layer():
            self._staged_layer = self._cached_analysis = None
            self.outdated.emit()
