"""The masks as a binary DICOM segmentation that references the source frames."""

from typing import NamedTuple

import highdicom as hd
import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from ...lobes.estimation import LOBE_LABELS, LOBE_NAMES
from ...measurement.regions import SIDE_NAMES, Regions
from ...model.probability_maps import LEFT, RIGHT
from ...rendering.display import (
    EFFUSION_COLORS,
    LESION_COLOR,
    LOBE_COLORS,
    LUNG_COLORS,
    hex_to_rgba,
)
from ...results.result import Result
from . import PRODUCT_NAME
from .concepts import get_site
from .identity import ResultIdentity
from .sources import SourcePlane, deduplicate_by_instance

LESION_REGION_KEY = "both"  # the region whose measurements describe the lesion segment
EFFUSION_SIDES = {"right_effusion": "right", "left_effusion": "left"}  # by segment key
_SEGMENT_CODES = {
    **dict.fromkeys(EFFUSION_SIDES, codes.SCT.PleuralEffusion),
    LESION_REGION_KEY: codes.SCT.Lesion,
    "right": Code("3341006", "SCT", "Right lung"),
    "left": Code("44029006", "SCT", "Left lung"),
    "right_upper_lobe": Code("42400003", "SCT", "Upper lobe of right lung"),
    "right_middle_lobe": Code("72481006", "SCT", "Middle lobe of right lung"),
    "right_lower_lobe": Code("266005", "SCT", "Lower lobe of right lung"),
    "left_upper_lobe": Code("44714003", "SCT", "Upper lobe of left lung"),
    "left_lower_lobe": Code("41224006", "SCT", "Lower lobe of left lung"),
}


class Segment(NamedTuple):
    """One segment of the segmentation.

    Attributes:
        key: Key of the region that it is measured as, or of `EFFUSION_SIDES`.
        name: Segment label.
        color: Display color as "#RRGGBB".
        volume: Label volume on the source grid, of shape (planes, rows, columns).
        label: Value of `volume` inside the segment.
    """

    key: str
    name: str
    color: str
    volume: NDArray[np.uint8]
    label: int

    @property
    def code(self) -> Code:
        """The SNOMED CT code of the segmented property."""
        return _SEGMENT_CODES[self.key]


def build_segments(result: Result, regions: Regions) -> list[Segment]:
    """List the segments in numbering order: lungs, lesions, then nonempty lobes and effusions.

    Args:
        result: Result that supplies the lung, lesion and effusion masks.
        regions: Regional measurements of `result`, which supply the lobes.
    """
    lungs, lesions = (result.scan.to_even_planes(mask).T for mask in (result.lungs, result.lesions))
    segments = [
        Segment("right", SIDE_NAMES["right"], LUNG_COLORS[RIGHT], lungs, RIGHT),
        Segment("left", SIDE_NAMES["left"], LUNG_COLORS[LEFT], lungs, LEFT),
        Segment(LESION_REGION_KEY, "Lesions", LESION_COLOR, lesions, 1),
    ]
    if regions.lobes is not None:
        lobes = result.scan.to_even_planes(regions.lobes).T
        suffix = " (estimated)" * regions.lobes_estimated
        segments += [
            Segment(key, LOBE_NAMES[key] + suffix, LOBE_COLORS[label], lobes, label)
            for key, label in LOBE_LABELS.items()
            if regions[key].involvement_percent is not None
        ]
    if result.effusion_slices:
        effusion = result.scan.to_even_planes(result.effusion).T
        totals = result.predictions.effusion_pixels.sum(axis=0)
        segments += [
            Segment(
                key, f"{side.title()} pleural effusion", EFFUSION_COLORS[label], effusion, label
            )
            for (key, side), label, total in zip(
                EFFUSION_SIDES.items(), (RIGHT, LEFT), totals, strict=True
            )
            if total
        ]
    return segments


def build_segmentation(
    result: Result, segments: list[Segment], planes: list[SourcePlane], identity: ResultIdentity
) -> hd.seg.Segmentation:
    """Build the SEG object. Only lobe and effusion segments omit their empty frames.

    Args:
        result: Result that the segments belong to.
        segments: Segments from `build_segments`.
        planes: Planes from `read_source_planes`.
        identity: Supplies the UIDs and the model hash.
    """
    placeholders = [plane.placeholder for plane in planes]
    # highdicom needs 12 bytes per voxel to detect that segments overlap. To avoid that, it builds
    # empty frames, and the pixel data is replaced afterwards.
    segmentation = hd.seg.Segmentation(
        source_images=placeholders,
        pixel_array=np.zeros((len(planes), *segments[0].volume.shape[1:]), np.uint8),
        segmentation_type=hd.seg.SegmentationTypeValues.BINARY,
        segment_descriptions=[
            _build_segment_description(number, segment, result, identity)
            for number, segment in enumerate(segments, start=1)
        ],
        device_serial_number=identity.model_hash,
        content_label="LUNGS_LESIONS",
        omit_empty_frames=False,
        **identity.get_instance_arguments(901, "Lungs and lesions"),
    )
    for item in (*segmentation.DimensionOrganizationSequence, *segmentation.DimensionIndexSequence):
        item.DimensionOrganizationUID = identity.generate_uid("dimensions")  # replaces a random UID
    planes_by_uid = {plane.placeholder.SOPInstanceUID: plane for plane in planes}
    frames, references, frame_groups = [], [], []
    for groups in segmentation.PerFrameFunctionalGroupsSequence:
        reference = groups.DerivationImageSequence[0].SourceImageSequence[0]
        plane = planes_by_uid[reference.ReferencedSOPInstanceUID]
        segment = segments[groups.SegmentIdentificationSequence[0].ReferencedSegmentNumber - 1]
        pixels = segment.volume[plane.grid_index]
        if segment.key in SIDE_NAMES or (pixels == segment.label).any():
            frames.append((pixels, segment.label))
            frame_groups.append(groups)
        if plane.sop_instance_uid:
            references.append((reference, plane))
        else:
            groups.DerivationImageSequence = []
    for reference, plane in references:  # a second pass, because segments share these items
        _set_reference(reference, plane)
        if plane.frame_number:
            reference.ReferencedFrameNumber = plane.frame_number
    instances = deduplicate_by_instance(planes)
    segmentation.SourceImageSequence = [_set_reference(Dataset(), plane) for plane in instances]
    series = segmentation.ReferencedSeriesSequence[0]
    series.ReferencedInstanceSequence = segmentation.SourceImageSequence
    segmentation.PerFrameFunctionalGroupsSequence = frame_groups
    segmentation.NumberOfFrames, segmentation.PixelData = len(frames), _pack_frames(frames)
    has_lobes = any(segment.key in LOBE_LABELS for segment in segments)
    has_overlap = has_lobes or result.predictions.lesion_pixels.any()
    segmentation.SegmentsOverlap = "YES" if has_overlap else "NO"
    return segmentation


def _set_reference(reference: Dataset, plane: SourcePlane) -> Dataset:
    reference.ReferencedSOPClassUID = plane.sop_class_uid
    reference.ReferencedSOPInstanceUID = plane.sop_instance_uid
    return reference


def _pack_frames(frames: list[tuple[NDArray[np.uint8], int]]) -> bytes:
    """Pack (pixels, label) pairs at one bit per pixel, padded to an even length."""
    chunks = []
    for start in range(0, len(frames), 8):  # eight frames of any size end on a byte boundary
        bits = [pixels == label for pixels, label in frames[start : start + 8]]
        chunks.append(np.packbits(bits, bitorder="little").tobytes())
    return b"".join([*chunks, bytes(sum(map(len, chunks)) % 2)])


def _build_segment_description(
    number: int, segment: Segment, result: Result, identity: ResultIdentity
) -> hd.seg.SegmentDescription:
    is_lesion = segment.key == LESION_REGION_KEY
    has_fissure_clicks = segment.key in LOBE_LABELS and result.opinion.clicks
    is_edited = has_fissure_clicks or result.predictions.corrected.any()
    category, sites = codes.SCT.AnatomicalStructure, None
    if is_lesion or segment.key in EFFUSION_SIDES:
        category, sites = codes.SCT.MorphologicallyAbnormalStructure, [get_site(segment.key)[0]]
    return hd.seg.SegmentDescription(
        segment_number=number,
        segment_label=segment.name,
        segmented_property_category=category,
        segmented_property_type=segment.code,
        algorithm_type="SEMIAUTOMATIC" if is_edited else "AUTOMATIC",
        algorithm_identification=hd.AlgorithmIdentificationSequence(
            PRODUCT_NAME, codes.DCM.ArtificialIntelligence, identity.model_hash
        ),
        tracking_id=segment.name,
        tracking_uid=identity.generate_uid("segment", number),
        anatomic_regions=sites,
        display_color=hd.color.CIELabColor.from_rgb(*hex_to_rgba(segment.color)[:3]),
    )
