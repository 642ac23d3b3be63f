"""Select the slices that the network must predict. The others are interpolated."""

import numpy as np
from numpy.typing import NDArray

from .predictions import ScanPredictions

# 3-D postprocessing smooths by this much, so closer slices add nothing to the masks.
_FINE_STEP_MM = 2.5
_COARSE_STEP_MM = 10.0
_MAX_STRIDE = 4
_MARGIN_STEPS = 2  # the network can miss a consolidated base on one slice and find it on the next


def get_required_slices(predictions: ScanPredictions) -> NDArray[np.bool_]:
    """Return a mask of the slices to predict: coarsely spaced, and finely spaced near lung.

    The mask grows as `predictions` fills, and its final value does not depend on the order.
    """
    scan, count = predictions.scan, len(predictions.processed)
    # An embedding that is a network output cannot be computed from interpolated masks.
    if not (scan.spacing_known and predictions.model.settings.embeds_masks):
        return np.ones(count, bool)
    spacing = scan.spacing[0] * 0.99  # allows for rounding in headers
    fine_stride = int(np.clip(_FINE_STEP_MM // spacing, 1, _MAX_STRIDE))
    ratio = int(np.clip(_COARSE_STEP_MM // (fine_stride * spacing), 1, _MAX_STRIDE))
    coarse_stride, indices = fine_stride * ratio, np.arange(count)
    is_coarse = (indices % coarse_stride == 0) | (indices == count - 1)
    margin = _MARGIN_STEPS * coarse_stride
    lung_counts = np.convolve(is_coarse & predictions.may_contain_lung, np.ones(2 * margin + 1))
    return is_coarse | ((indices % fine_stride == 0) & (lung_counts[margin:-margin] > 0))
