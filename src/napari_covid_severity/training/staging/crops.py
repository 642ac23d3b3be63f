"""Crop labelled slices to the lungs, and augment the crops."""

from collections.abc import Iterable
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from ...analysis import create_backend, predict_single_slices
from ...classification.prototypes import Prototypes
from ...model.loading import Model
from ...results.result import Result
from ...staging.crop import LungCrop
from ..augmentation import augment_acquisition
from ..data.slices import LabelledSlice


class SegmentedSlices(NamedTuple):
    """Lung crops, with the stage index and the patient of each."""

    crops: list[LungCrop]
    labels: NDArray[np.int_]
    patients: NDArray[np.str_]
    rejected_count: int  # slices in which the model found no lung


def segment_slices(slices: Iterable[LabelledSlice], model: Model) -> SegmentedSlices:
    """Crop `slices` to their lungs, segmenting with `model` those that have no masks."""
    backend, prototypes = create_backend(model), Prototypes.from_model(model)
    crops, labels, patients, rejected_count = [], [], [], 0
    for image, patient, label in slices:
        result = Result(predict_single_slices([image], model, backend)[0], prototypes)
        # Supplied masks come from a scan that has already passed the lung check.
        if result.has_lungs if image.masks is None else result.lungs.any():
            crops.append(LungCrop.from_result(result, 0))
            labels.append(label)
            patients.append(patient)
        else:
            rejected_count += 1
    return SegmentedSlices(crops, np.array(labels), np.array(patients), rejected_count)


def augment_crop(crop: LungCrop, rng: Generator) -> LungCrop:
    """Augment `crop` with `rng`. Perturbing the mask edges prevents overfitting one segmenter."""
    grey = augment_acquisition(crop.grey.astype(np.float32), rng, size=len(crop.grey))
    grey = cv2.convertScaleAbs(grey)
    lungs, lesions = (
        cv2.GaussianBlur(mask.astype(np.float32), (0, 0), rng.uniform(0.5, 2))
        > rng.uniform(0.3, 0.7)
        for mask in (crop.lungs, crop.lesions)
    )
    flip_step = rng.choice((1, -1))
    return LungCrop._make(
        np.ascontiguousarray(plane[:, ::flip_step]) for plane in (grey, lungs, lungs & lesions)
    )
