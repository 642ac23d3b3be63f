"""UIDs derived from the content of a result, so that a PACS recognizes a repeated export."""

from importlib.metadata import version
from typing import Any

from isal.isal_zlib import crc32
from pydicom import Dataset, uid

from ...measurement.regions import Regions
from ...results.result import Result
from ...results.signature import compute_digest, get_mask_model
from ...signing import get_valid_signature
from ..text.findings import describe_provenance, findings_paragraph
from . import PRODUCT_NAME


class ResultIdentity:
    """The UIDs, signature and model hash that the DICOM objects of one result share.

    The UIDs do not depend on paths, the device or the time of export.

    Args:
        result: Result to export.
        regions: Regional measurements of `result`.
        images: Headers of the source instances.
    """

    def __init__(self, result: Result, regions: Regions, images: list[Dataset]) -> None:
        self.signature = get_valid_signature(result, regions)
        _, self.model_hash = get_mask_model(result.predictions, result.opinion)
        self._content_digest = compute_digest(
            version(PRODUCT_NAME),
            [str(element.value) for element in images[0]],
            [str(value) for value in vars(result.scan.exam).values()],
            [image.SOPInstanceUID for image in images],
            result.compute_digests(),
            None if regions.lobes is None else crc32(regions.lobes),
            regions.to_dict(),
            findings_paragraph(result, regions),
            describe_provenance(result),
            self.signature and self.signature.digest,
        )

    def generate_uid(self, *role: object) -> uid.UID:
        """Derive the UID for `role`, a sequence of values that is unique within the export."""
        return uid.generate_uid(entropy_srcs=[self._content_digest, repr(role)])

    def get_instance_arguments(
        self, series_number: int, description: str, instance_number: int = 1
    ) -> dict[str, Any]:
        """Return the keyword arguments common to highdicom's SOP class constructors.

        Args:
            series_number: Number of the series.
            description: Series description. The status precedes it, since a PACS may truncate it.
            instance_number: One-based number of the instance in its series.
        """
        status = "Signed" if self.signature else "PRELIMINARY"
        return {
            "series_instance_uid": self.generate_uid("series", series_number),
            "series_number": series_number,
            "series_description": f"{status}: {description} (research only)",
            "sop_instance_uid": self.generate_uid("instance", series_number, instance_number),
            "instance_number": instance_number,
            "manufacturer": PRODUCT_NAME,
            "manufacturer_model_name": PRODUCT_NAME,
            "software_versions": version(PRODUCT_NAME),
        }
