"""The slice network's output, and the interface of the backends that produce it."""

from concurrent.futures import Executor
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

NON_FINITE_MESSAGE = "The network's output contains NaN or infinite values."
_EMPTY = np.zeros(0, np.float32)


class Prediction(NamedTuple):
    """A batch's `SeverityOutput` or `EmbeddingOutput` as arrays. Absent fields are empty.

    The field names are the ONNX output names.
    """

    logits: NDArray[np.float32]
    textures: NDArray[np.float32] = _EMPTY
    embedding: NDArray[np.float32] = _EMPTY
    evidence: NDArray[np.float32] = _EMPTY
    slopes: NDArray[np.float32] = _EMPTY

    def get_slice(self, index: int) -> "Prediction":
        """Return the item at `index` of the batch, without the batch axis."""
        return Prediction(*(array[index] if array.size else array for array in self))


class Backend(Protocol):
    """Runs the slice network on (N, 2, size, size) preprocessed slices. Thread-safe.

    Attributes:
        device: The requested device, one of `DEVICES`.
        executor: Where the network runs. The other networks of an analysis run there too.
    """

    device: str
    executor: Executor

    @property
    def name(self) -> str:
        """The device in use, which changes if a GPU fails."""

    @property
    def batch_size(self) -> int:
        """The preferred number of slices per call."""

    def __call__(self, images: NDArray[np.uint8]) -> Prediction: ...
