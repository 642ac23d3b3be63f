"""Deformable registration with SimpleITK's symmetric demons, from coarse to fine."""

import numpy as np
import SimpleITK as sitk  # noqa: N813, the library's convention
from numpy.typing import NDArray

_LEVELS = ((4, 40, 1.0), (2, 40, 1.3), (1, 15, 2.0))  # shrink factor, iterations, sigma in voxels
_LESION_THRESHOLD = 0.05  # on the smoothed mask, which adds a margin of about 3 mm


def compute_displacements(fixed: NDArray, moving: NDArray) -> list[NDArray[np.float32]]:
    """Register two scans on a common grid.

    Args:
        fixed: Lung, vessel and lesion channels, shape (3, *grid_shape).
        moving: The other scan's channels, with the same shape.

    Returns:
        The displacement field from `fixed` to `moving` and its inverse, in voxels, each of shape
        (3, *grid_shape).
    """
    scans = [list(map(sitk.GetImageFromArray, channels)) for channels in (fixed, moving)]
    field = sitk.Image(scans[0][0].GetSize(), sitk.sitkVectorFloat64)
    for factor, iterations, sigma in _LEVELS:
        target, source = ([sitk.BinShrink(image, [factor] * 3) for image in scan] for scan in scans)
        field = sitk.Resample(field, target[0], useNearestNeighborExtrapolator=True)
        # DisplacementFieldTransform takes ownership of its image, so pass copies.
        fixed_image = _combine_channels(target, source[2], sitk.Image(field))
        moving_image = _combine_channels(source, target[2], -field)
        demons = sitk.FastSymmetricForcesDemonsRegistrationFilter()
        demons.SetNumberOfIterations(iterations)
        demons.SetStandardDeviations(sigma)
        demons.SetMaximumUpdateStepLength(1.0)
        demons.SetMaximumRMSError(0)
        demons.SetIntensityDifferenceThreshold(0.01)
        field = demons.Execute(fixed_image, moving_image, field)
    inverse = sitk.InvertDisplacementField(field, 10, 0.1, 0.01, enforceBoundaryCondition=False)
    # ITK's axis order is the reverse of NumPy's.
    arrays = (sitk.GetArrayFromImage(image)[..., ::-1] for image in (field, inverse))
    return [np.moveaxis(array, -1, 0).astype("f4", order="C") for array in arrays]


def _combine_channels(
    channels: list[sitk.Image], other_lesion: sitk.Image, displacement: sitk.Image
) -> sitk.Image:
    """Mask out vessels where either scan has lesion, so that the masks cannot drive the fit."""
    lung, vessels, lesion = channels
    lesion = lesion + sitk.Resample(other_lesion, sitk.DisplacementFieldTransform(displacement))
    return lung - sitk.Mask(vessels, lesion < _LESION_THRESHOLD)
