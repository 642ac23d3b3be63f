"""Heat maps from CAM methods other than Grad-CAM. They need torch, so cover one slice only."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from psygnal import Signal

from ...classification.heatmaps import compute_output_gradient
from ...model.gradcam import CAM_METHODS
from ...model.preprocessing import preprocess_slice
from ...model.runtime.executors import get_model_worker
from ...model.runtime.remote import request_library_cam
from ...results.result import Result
from ..layers.overlays import Overlays
from ..planes.crosshair import Crosshair
from ..session.display import ResultDisplay
from ..tasks import TaskRunner

DEFAULT_METHOD = "Grad-CAM"


class _Request(NamedTuple):
    overlays: Overlays
    result: Result
    slice_index: int
    method: str


class CamRenderer:
    """Draws another CAM method's heat map on the current slice.

    Args:
        display: Supplies the result and the overlays.
        crosshair: Supplies the slice index.
        tasks: Computes the heat map.

    Attributes:
        request: What was last drawn or is being computed. None while Grad-CAM is shown.
    """

    status_changed = Signal(str)
    finished = Signal()  # the current slice may have changed in the meantime

    def __init__(self, display: ResultDisplay, crosshair: Crosshair, tasks: TaskRunner) -> None:
        self.request: _Request | None = None
        self._display, self._crosshair, self._tasks = display, crosshair, tasks
        self._is_busy = False

    def draw_heatmap(self, method: str) -> None:
        """Draw `method`, a key of `CAM_METHODS`, and restore Grad-CAM on the previous slice."""
        result, overlays = self._display.result, self._display.overlays
        if self._is_busy or not (result and overlays):
            return
        index = self._crosshair.slice_index
        request = None if method == DEFAULT_METHOD else _Request(overlays, result, index, method)
        if request == self.request:
            return
        if self.request and self.request.overlays is overlays:
            overlays.draw_result(result, [self.request.slice_index])
        self.request = request
        self.status_changed.emit("")
        classes = result.explained_classes(overlays.heatmap_class)
        if not request or not (peak := result.heat_peaks(classes)[index]):
            return
        predictions, model = result.predictions, result.predictions.model
        embedding, feature_maps = predictions.embeddings[index], predictions.feature_maps[index]
        gradient = compute_output_gradient(
            result.prototypes, embedding, feature_maps, classes[index]
        )

        def compute_heatmap() -> NDArray[np.floating]:
            image, _ = preprocess_slice(result.scan.hu[index], model.settings.input_size)
            cam = request_library_cam(
                get_model_worker(), model, CAM_METHODS[method], image, gradient
            )
            return peak * np.nan_to_num(cam)

        def on_result(heatmap: NDArray[np.floating]) -> None:
            self.status_changed.emit("")
            if self._display.overlays is overlays:
                overlays.draw_heatmap(index, heatmap)
                name = result.scan.slice_name(index).capitalize()
                self.status_changed.emit(f"{name} shows {method}; the others show Grad-CAM.")

        self._is_busy = True
        self.status_changed.emit(f"Computing {method}…")
        self._tasks.run(
            compute_heatmap, on_result, on_error=self.status_changed.emit, on_finished=self._finish
        )

    def _finish(self) -> None:
        self._is_busy = False
        self.finished.emit()
