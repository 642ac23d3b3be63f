"""The model and the inference device selected in the viewer."""

import sys

from psygnal import Signal

from ...model.loading import Model, load_model

DEVICE_NAMES = {"auto": "Automatic", "cpu": "CPU", "cpu-float": "CPU, full precision"} | (
    {"mps": "GPU (Apple)"} if sys.platform == "darwin" else {"cuda": "GPU (CUDA)"}
)


class ModelSelection:
    """Starts with the bundled model on the automatic device."""

    changed = Signal()

    def __init__(self) -> None:
        self.model, self.device = load_model(), "auto"

    def select_model(self, model: Model, device: str | None = None) -> None:
        """Use `model` on `device`, or on the current device if that is None."""
        if (selection := (model, device or self.device)) != (self.model, self.device):
            self.model, self.device = selection
            self.changed.emit()
