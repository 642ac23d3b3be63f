"""McS-Net's steps in stock libraries, slice by slice, without segmentation or output files."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
import torch
from numpy.typing import NDArray
from pydicom.pixels import apply_rescale
from pytorch_grad_cam import GradCAM
from skimage import exposure, transform
from torchvision.models import resnet18

from .timing import measure_seconds

_SLICE_COUNT = 36  # the time per slice is constant, so a longer scan is extrapolated


def measure_seconds_per_slice(path: Path) -> float:
    """Return the baseline's time per slice for the DICOM directory or NIfTI file at `path`."""
    network, prototypes = resnet18(num_classes=1024).eval(), torch.randn(5, 1024)
    cam = GradCAM(network, [network.layer4[-1]])

    def compute_similarity(embedding: torch.Tensor) -> torch.Tensor:
        return -(embedding - prototypes).norm(dim=1).min()

    def grade_slices(slice_count: int) -> None:
        for hu in islice(_read_slices(path), slice_count):
            image = transform.resize(hu.clip(-1350, 150), (256, 256))
            image = exposure.equalize_hist(exposure.rescale_intensity(image, out_range=(0, 1)))
            batch = (
                torch.from_numpy(transform.resize(image, (224, 224))).float().expand(1, 3, -1, -1)
            )
            # One forward pass gives both the grade and the heatmap. A target may be any callable.
            cam(batch, [compute_similarity])  # ty: ignore[invalid-argument-type]

    grade_slices(2)
    return measure_seconds(lambda: grade_slices(_SLICE_COUNT)) / _SLICE_COUNT


def _read_slices(path: Path) -> Iterator[NDArray]:
    if path.is_dir():
        for file in sorted(path.iterdir()):
            dataset = pydicom.dcmread(file)
            yield apply_rescale(dataset.pixel_array, dataset)
    else:
        yield from np.moveaxis(nib.Nifti1Image.from_filename(path).get_fdata(), 2, 0)
