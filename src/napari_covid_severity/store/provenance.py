"""The link from an example to its source scan: the slice index and the masks."""

from collections.abc import Callable, Sequence

import numpy as np

from ..classification.prototypes import Example
from ..segmentation.predictions import ScanPredictions
from .database import compress_array, compute_slice_key
from .support_tables import Origin, compute_masks_key


def build_origin(predictions: ScanPredictions, index: int) -> Origin:
    """Describe slice `index` of `predictions`. Masks are omitted until they are postprocessed."""
    location = predictions.scan.fingerprint, int(index)
    if not predictions.complete:
        return Origin(*location)
    masks = np.stack(predictions.get_masks(index))
    return Origin(*location, compute_masks_key(masks), compress_array(masks, np.uint8))


def find_outdated_examples(
    examples: Sequence[Example],
    predictions: ScanPredictions,
    get_key: Callable[[int], str] | None = None,
) -> dict[str, int]:
    """Find the user examples whose stored masks differ from their corrected or final masks.

    Args:
        examples: The examples to check.
        predictions: The current masks of one scan.
        get_key: Returns `compute_slice_key` for a slice index, possibly from a cache.

    Returns:
        The slice index of each outdated example, by key.
    """
    by_key = {example.key: example for example in examples if example.origin == "user"}
    if not (by_key and predictions.complete):
        return {}
    scan = predictions.scan
    unmasked = {e.slice for e in by_key.values() if not e.masks and e.scan == scan.fingerprint}
    get_key = get_key or (lambda index: compute_slice_key(scan.hu[index]))
    edited = (predictions.corrected | predictions.reverted).tolist()
    indices = {get_key(n): n for n, is_edited in enumerate(edited) if is_edited or n in unmasked}
    stored = {key: index for key, index in indices.items() if key in by_key}
    current = {key: compute_masks_key(predictions.get_masks(n)) for key, n in stored.items()}
    return {key: index for key, index in stored.items() if by_key[key].masks != current[key]}
