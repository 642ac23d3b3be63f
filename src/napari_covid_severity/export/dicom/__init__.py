"""Export of results as DICOM objects. The submodules import highdicom; this module does not."""

from typing import TYPE_CHECKING

from ...annotations import MAX_KEY_IMAGES

if TYPE_CHECKING:
    from pydicom import Dataset

PRODUCT_NAME = "napari-covid-severity"
UTF8_CHARACTER_SET = "ISO_IR 192"
NOT_DICOM_MESSAGE = (
    "DICOM objects must refer to a DICOM study, and this scan was not read from one. Grade the "
    "original DICOM files, or use the NIfTI masks."
)
SEG_FILE, SR_FILE, PDF_FILE = "seg.dcm", "sr.dcm", "report.dcm"
# One more than the reader's maximum, because a coronal image is added automatically.
KEY_IMAGE_FILES = tuple(f"key-{index + 1}.dcm" for index in range(MAX_KEY_IMAGES + 1))
DICOM_FILES = (SEG_FILE, SR_FILE, PDF_FILE, *KEY_IMAGE_FILES)  # in sending order


def is_generated_object(dataset: "Dataset") -> bool:
    """Return whether any installation of this package created `dataset`. Reads only the header."""
    return dataset.get("Manufacturer") == PRODUCT_NAME
