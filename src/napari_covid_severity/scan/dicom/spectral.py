"""Detection of spectral CT maps, which may be scaled like HU but do not show tissue density."""

import re

import numpy as np
from numpy.typing import NDArray

from ..errors import ScanError
from ..redaction import RedactableMessage

# The standard's multi-energy image types, except VMI and MAT_REMOVED, which resemble CT.
MAP_TYPE_PATTERN = re.compile(
    r"MAT_(SPECIFIC|FRACTIONAL|MODIFIED|VALUE_BASED)|EFF_ATOMIC_NUM|ELECTRON_DENSITY|IODINE"
)
# Older scanners identify a map only by its description. "Iodine" alone may be the contrast agent.
MAP_DESCRIPTION_PATTERN = re.compile(
    r"iodine[ _-]*(map|density|no[ _-]water|overlay|\(water)|water ?\(iodine|electron[ _-]density"
    r"|(?<![a-z])(z[ _-]?eff(ective)?|eff(ective)?[ ._-]*z|pbv)(?![a-z])",
    re.IGNORECASE,
)
MIN_LUNG_HU, MAX_FAT_HU = -950, -70
MIN_LUNG_AND_FAT_FRACTION = 0.01  # of the body
ADVICE = ", as in an iodine or other spectral map. Open the conventional or monoenergetic series."
NOT_DENSITY = "The values are not the body's density in Hounsfield units (HU)"


def detect_spectral_map(rescale_type: str, image_type: str, description: str) -> ScanError | None:
    """Return an error if a frame's header identifies it as a spectral map.

    Args:
        rescale_type: RescaleType.
        image_type: FrameType or ImageType, in upper case.
        description: SeriesDescription.
    """
    # "US" (unspecified) is common in conventional CT; the pixel values are checked later.
    if rescale_type and not rescale_type.upper().startswith(("HU", "H.U", "HOUNS", "US", "UN")):
        unit = RedactableMessage(f" but {rescale_type[:16]!a}", "")
        return ScanError(unit.wrap("The values are not Hounsfield units (HU)", ADVICE))
    if MAP_TYPE_PATTERN.search(image_type) or MAP_DESCRIPTION_PATTERN.search(description):
        return ScanError(NOT_DENSITY + ADVICE)
    return None


def check_has_anatomy(sample: NDArray[np.int32]) -> None:
    """Raise `ScanError` if the HU in `sample` include no lung or fat, as in an untagged map."""
    body = sample[sample > MIN_LUNG_HU]
    if np.count_nonzero(body < MAX_FAT_HU) < MIN_LUNG_AND_FAT_FRACTION * body.size:
        raise ScanError(f"{NOT_DENSITY}: they show neither lung nor fat{ADVICE}")
