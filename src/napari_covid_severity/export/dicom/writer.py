"""Writing of all the DICOM objects of a result."""

import warnings
from pathlib import Path

from pydicom import Dataset

from ...errors import ExportError
from ...filesystem import write_atomically
from ...measurement.regions import Regions, measure_regions
from ...results.result import Result
from . import KEY_IMAGE_FILES, PDF_FILE, SEG_FILE, SR_FILE
from .captures import build_encapsulated_pdf, build_key_images
from .identity import ResultIdentity
from .segmentation import build_segmentation, build_segments
from .sources import SourcePlane, build_source_images, read_source_planes
from .structured_report import build_structured_report


def write_dicom(result: Result, directory: Path, *, regions: Regions | None = None) -> None:
    """Write the SEG, SR, encapsulated PDF and key images, as part of the source study.

    Args:
        result: Result of a scan that was read from DICOM.
        directory: Existing output directory.
        regions: Regional measurements of `result`. Defaults to `measure_regions(result)`.

    Raises:
        ExportError: The source is not DICOM, has changed, or has unusable header values.
    """
    with warnings.catch_warnings():
        # The validation warnings of both libraries quote patient names and dates.
        warnings.filterwarnings("ignore", module="pydicom|highdicom|napari_covid_severity")
        planes = read_source_planes(result.scan)
        try:
            datasets = _build_datasets(result, regions or measure_regions(result), planes)
        except (ValueError, TypeError) as error:
            raise ExportError(
                "The source's headers hold values that no valid DICOM object can refer to. Export "
                "the series again, or use the NIfTI masks."
            ) from error
        for name, dataset in datasets.items():
            with write_atomically(directory / name) as temporary_path:
                dataset.save_as(temporary_path)


def _build_datasets(
    result: Result, regions: Regions, planes: list[SourcePlane]
) -> dict[str, Dataset]:
    images, segments = build_source_images(planes), build_segments(result, regions)
    identity = ResultIdentity(result, regions, images)
    segmentation = build_segmentation(result, segments, planes, identity)
    return {
        SEG_FILE: segmentation,
        SR_FILE: build_structured_report(result, regions, segments, segmentation, images, identity),
        PDF_FILE: build_encapsulated_pdf(result, regions, images[0], identity),
        **dict(zip(KEY_IMAGE_FILES, build_key_images(result, images[0], identity), strict=False)),
    }
