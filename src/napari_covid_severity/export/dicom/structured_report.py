"""The measurements as a TID 1500 structured report, with a volumetric group per segment.

3D Slicer takes its column headings from the first group and fills the other rows by position.
Every group therefore has the same measurements in the same order. Values that only some regions
have are nested as properties of those measurements. An effusion has only the first, its volume.
"""

import re
from collections.abc import Iterator
from datetime import datetime
from functools import partial
from importlib.metadata import version

import highdicom as hd
from highdicom import sr
from highdicom.coding_schemes import CodingSchemeIdentificationItem
from pydicom import Dataset, uid
from pydicom.sr.codedict import codes

from ...annotations import Signature
from ...lobes.estimation import LOBE_NAMES
from ...measurement.consolidation import CONSOLIDATION_HU
from ...measurement.regions import ZONES, Regions
from ...results.result import Result
from ..text.findings import describe_provenance, findings_paragraph, get_report_warnings
from ..text.report import format_signature_status, sanitize_text
from . import PRODUCT_NAME
from .concepts import HU, ML, PERCENT, PRIVATE_SCHEME, SCORE, SEVERITY, create_concept, get_site
from .identity import ResultIdentity
from .segmentation import EFFUSION_SIDES, LESION_REGION_KEY, Segment

_UNNAMED_READER = "Unnamed^Reader"  # an unsigned reading does not record its reader
_INVOLVEMENT = create_concept("INVOLVED", "Involved share of lung")
_CONSOLIDATED = create_concept("CONSOLIDATED", "Consolidated share of lung")
_THRESHOLD = create_concept("THRESHOLD", "Least density of consolidation")
_COLUMNS = {
    "volume": (codes.SCT.Volume, ML),
    "involvement_percent": (_INVOLVEMENT, PERCENT),
    "involvement_ml": (create_concept("LESION_ML", "Lesion volume"), ML),
    "ground_glass_ml": (create_concept("GGO_ML", "Ground glass volume"), ML),
    "consolidation_ml": (create_concept("CONSOLIDATION_ML", "Consolidation volume"), ML),
    "consolidation_of_lung_percent": (_CONSOLIDATED, PERCENT),
    "lung_mean_hu": (create_concept("LUNG_HU", "Mean density of lung"), HU),
    "score": (create_concept("CTSS", "CT severity score"), SCORE),
}
_LESION_PROPERTIES = {
    "lesion_mean_hu": (create_concept("LESION_HU", "Mean density of lesion"), HU),
    "peripheral_percent": (create_concept("PERIPHERAL", "Peripheral share of lesion"), PERCENT),
    "posterior_percent": (create_concept("POSTERIOR", "Posterior share of lesion"), PERCENT),
}


def build_structured_report(
    result: Result,
    regions: Regions,
    segments: list[Segment],
    segmentation: hd.seg.Segmentation,
    images: list[Dataset],
    identity: ResultIdentity,
) -> sr.Comprehensive3DSR:
    """Build the SR object. It is final and verified only if the result is signed.

    Args:
        result: Result to report.
        regions: Regional measurements of `result`.
        segments: Segments of `segmentation`, in numbering order. An empty lung gets no group.
        segmentation: SEG object that the groups reference.
        images: Headers of the source instances.
        identity: Supplies the UIDs and the signature.
    """
    signature, device_uid = identity.signature, uid.generate_uid(entropy_srcs=[PRODUCT_NAME])
    device = sr.DeviceObserverIdentifyingAttributes(device_uid, name=PRODUCT_NAME)
    rows = {
        number: _get_region_values(regions, segment.key)
        for number, segment in enumerate(segments, start=1)
        if segment.key not in EFFUSION_SIDES
        if segment.key == LESION_REGION_KEY or regions[segment.key].involvement_percent is not None
    }
    # An empty value is valid DICOM, but highdicom fails to read it.
    columns = [column for column in _COLUMNS if all(column in row for row in rows.values())]
    rows = {number: {column: row[column] for column in columns} for number, row in rows.items()}
    for number, segment in enumerate(segments, start=1):
        if segment.key in EFFUSION_SIDES and (volumes := result.effusion_ml):
            rows[number] = {"volume": volumes[EFFUSION_SIDES[segment.key]]}
    groups = []
    for number, values in rows.items():
        segment = segments[number - 1]
        groups.append(
            _build_group(result, regions, signature, segment, segmentation, number, values)
        )
    content = sr.MeasurementReport(
        sr.ObservationContext(observer_device_context=sr.ObserverContext(codes.DCM.Device, device)),
        procedure_reported=codes.LN.CTUnspecifiedBodyRegion,
        imaging_measurements=groups,
        title=codes.DCM.ImagingMeasurementReport,
    )
    report = sr.Comprehensive3DSR(
        evidence=[*images, segmentation],
        content=content,
        is_complete=True,
        coding_schemes=[CodingSchemeIdentificationItem(PRIVATE_SCHEME, PRODUCT_NAME)],
        is_final=bool(signature),
        is_verified=bool(signature),
        verifying_observer_name=_format_person_name(signature) if signature else None,
        verifying_organization="Not recorded" if signature else None,
        **identity.get_instance_arguments(902, "Lung involvement"),
    )
    if signature:
        timestamp = datetime.fromisoformat(signature.time).strftime("%Y%m%d%H%M%S%z")
        report.VerifyingObserverSequence[0].VerificationDateTime = timestamp
    return report


def _format_person_name(signature: Signature | None) -> str:
    """Format the signer as a single PN component, since the family name is unknown.

    Archives apply the limit of 64 characters to bytes. The status text has the untruncated name.
    """
    if signature is None:
        return _UNNAMED_READER
    name = re.sub(r"[\^=\\]", " ", sanitize_text(signature.name))
    return name.encode()[:63].decode(errors="ignore") + "^"


def _get_region_values(regions: Regions, key: str) -> dict[str, float]:
    """Return the region's defined values. The score of a lung is the sum over its lobes."""
    region, is_lesion = regions[key], key == LESION_REGION_KEY
    values = vars(region) | {"volume": region.involvement_ml if is_lesion else region.lung_ml}
    if key not in LOBE_NAMES and regions.has_lobes:
        scores = (regions[lobe].score for lobe in LOBE_NAMES if is_lesion or lobe.startswith(key))
        values["score"] = None if regions.severity_score is None else sum(filter(None, scores))
    return {name: value for name, value in values.items() if value is not None}


def _build_measurement(regions: Regions, key: str, column: str, value: float) -> sr.Measurement:
    name, unit = _COLUMNS[column]
    children: list[sr.ContentItem] = [*_build_properties(regions, key, column)]
    if regions.lobes_estimated and (key in LOBE_NAMES or column == "score"):
        # A modifier, because Slicer would display a derivation instead of the heading.
        source = create_concept("LOBE_SOURCE", "Source of the lobes")
        children.insert(0, sr.CodeContentItem(source, codes.SCT.Estimated, "HAS CONCEPT MOD"))
    measurement = sr.Measurement(name, value, unit)
    if children:
        measurement[0].ContentSequence = children
    return measurement


def _build_properties(regions: Regions, key: str, column: str) -> Iterator[sr.NumContentItem]:
    create_property = partial(sr.NumContentItem, relationship_type="HAS PROPERTIES")
    if column == "involvement_percent":
        for zone_key in (f"{key}_{zone}_third" for zone in ZONES):
            region = regions.by_key.get(zone_key)
            if region and region.involvement_percent is not None:
                item = create_property(_INVOLVEMENT, region.involvement_percent, PERCENT)
                item.ContentSequence = sr.ContentSequence([sr.FindingSite(*get_site(zone_key))])
                yield item
    elif column == "involvement_ml":
        for field_name, (name, unit) in _LESION_PROPERTIES.items():
            if (value := getattr(regions[key], field_name)) is not None:
                yield create_property(name, value, unit)
    elif column == "consolidation_ml" and regions.consolidation_split == "density":
        yield create_property(_THRESHOLD, CONSOLIDATION_HU, HU)


def _build_grades(result: Result, signature: Signature | None) -> list[sr.QualitativeEvaluation]:
    """Return the final grade, the measured grade if the reader overrode it, and the CO-RADS."""
    evaluations = []

    def add_evaluation(name: sr.CodedConcept, value: str, *, by_reader: bool) -> None:
        evaluations.append(item := sr.QualitativeEvaluation(name, create_concept(value, value)))
        if by_reader:
            person = sr.PersonObserverIdentifyingAttributes(_format_person_name(signature))
            item[0].ContentSequence = list(sr.ObserverContext(codes.DCM.Person, person))

    if result.grade:
        add_evaluation(SEVERITY, result.grade, by_reader=bool(result.reader_grade))
    if result.reader_grade and result.mask_grade:
        name = create_concept("MASK_GRADE", "Severity by the masks")
        add_evaluation(name, result.mask_grade, by_reader=False)
    if (category := result.opinion.report.co_rads) is not None:
        add_evaluation(create_concept("CO_RADS", "CO-RADS"), f"CO-RADS {category}", by_reader=True)
    return evaluations


def _build_text_items(
    result: Result, regions: Regions, signature: Signature | None
) -> list[sr.TextContentItem]:
    """The reason and the warnings repeat parts of the findings, as machine-readable items."""
    impression_lines = result.opinion.report.impression.strip().splitlines()
    texts = [
        (codes.DCM.Comment, findings_paragraph(result, regions)),
        (create_concept("STATUS", "Status of the report"), format_signature_status(signature)),
        (codes.DCM.Impression, "\r\n".join(map(sanitize_text, impression_lines))),
        (create_concept("NO_GRADE", "Why the masks give no grade"), result.no_grade_reason),
        *((create_concept("CAUTION", "Caution"), text) for text in get_report_warnings(result)),
    ]
    return [sr.TextContentItem(name, text, "CONTAINS") for name, text in texts if text]


def _build_group(
    result: Result,
    regions: Regions,
    signature: Signature | None,
    segment: Segment,
    segmentation: hd.seg.Segmentation,
    number: int,
    values: dict[str, float],
) -> sr.VolumetricROIMeasurementsAndQualitativeEvaluations:
    description, provenance = segmentation.SegmentSequence[number - 1], describe_provenance(result)
    series_uid = segmentation.ReferencedSeriesSequence[0].SeriesInstanceUID
    is_lesion = segment.key == LESION_REGION_KEY
    group = sr.VolumetricROIMeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(description.TrackingUID, description.TrackingID),
        referenced_segment=sr.ReferencedSegment(
            segmentation.SOPClassUID,
            segmentation.SOPInstanceUID,
            number,
            source_series=sr.SourceSeriesForSegmentation(series_uid),
        ),
        finding_type=segment.code,
        finding_sites=[sr.FindingSite(*get_site(segment.key))],
        algorithm_id=sr.AlgorithmIdentification(PRODUCT_NAME, version(PRODUCT_NAME), [provenance]),
        measurements=[_build_measurement(regions, segment.key, *item) for item in values.items()],
        qualitative_evaluations=_build_grades(result, signature) if is_lesion else [],
    )
    if is_lesion:
        group[0].ContentSequence.extend(_build_text_items(result, regions, signature))
    return group
