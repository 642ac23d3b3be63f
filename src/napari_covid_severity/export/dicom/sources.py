"""Valid placeholder datasets for the source frames.

highdicom rejects many headers found in real archives. It therefore receives one valid
single-frame placeholder per plane, which carries the source's identifiers where they are valid.
"""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, config, dcmread, uid
from pydicom.datadict import dictionary_VR
from pydicom.valuerep import DA, TM, format_number_as_ds, validate_value

from ...errors import ExportError
from ...scan import Scan
from ...scan.dicom.assembly import LPS_TO_RAS
from ...scan.dicom.tags import get_first_item, get_floats, get_string, get_text
from ...scan.errors import ScanError, is_corruption_error
from ...scan.files import SourceFile
from ...scan.provenance import open_source_files
from ...scan.slice_index_map import SliceIndexMap
from . import NOT_DICOM_MESSAGE, UTF8_CHARACTER_SET

_DESCRIPTIVE_KEYWORDS = (
    *("PatientBirthDate", "PatientSex", "IssuerOfPatientID", "ReferringPhysicianName"),
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime", "StudyDescription"),
)
_SHARED_UID_KEYWORDS = ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")
_PER_FILE_KEYWORDS = [
    *("SOPClassUID", "SOPInstanceUID", "PatientID", "ImagePositionPatient"),
    *("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"),
]
_ON_PLANE_TOLERANCE, _MAX_FRAME_SHIFT = 0.49, 0.75  # in units of the plane spacing
_SOURCE_CHANGED_MESSAGE = (
    "The source DICOM files have moved or changed since they were read. Open the scan again."
)


@dataclass(frozen=True)
class SourcePlane:
    """A plane of the evenly spaced source grid, and the source frame on it.

    Attributes:
        placeholder: Valid single-frame header that represents the plane to highdicom.
        grid_index: Index of the plane in the grid.
        sop_class_uid: SOP class of the source frame; empty if the plane has no frame.
        sop_instance_uid: SOP instance of the source frame; empty if the plane has no frame.
        frame_number: One-based number in a multi-frame instance; otherwise None.
    """

    placeholder: Dataset
    grid_index: int
    sop_class_uid: str = ""
    sop_instance_uid: str = ""
    frame_number: int | None = None


def read_source_planes(scan: Scan) -> list[SourcePlane]:
    """Read the source headers of `scan`, and return a plane for each frame and each gap.

    Raises:
        ExportError: The scan is not DICOM, has no pixel spacing, or its files have changed.
    """
    if scan.dicom is None or scan.source_grid is None:
        raise ExportError(NOT_DICOM_MESSAGE)
    if not scan.spacing_known:
        raise ExportError("The source has no pixel spacing, which a DICOM segmentation needs.")
    frames, grid = scan.dicom.frames, scan.source_grid
    affine, keys = LPS_TO_RAS @ grid.affine, [(frame.path, frame.member) for frame in frames]
    try:
        with open_source_files(frames) as files:
            shared = _build_shared_attributes(_read_header(files[0], None), scan, affine)
            headers = {(file.path, file.member): _read_header(file) for file in set(files)}
        positions = [
            _get_frame_position(headers[key], frame.number) or tuple(affine[:3, 3])
            for key, frame in zip(keys, frames, strict=True)
        ]
    except Exception as error:
        if not isinstance(error, ScanError) and not is_corruption_error(error):
            raise
        raise ExportError(_SOURCE_CHANGED_MESSAGE) from error
    grid_positions = np.linalg.solve(affine[:3, :3], (np.array(positions) - affine[:3, 3]).T)[2]
    index_map = scan.dicom.slice_index_map or SliceIndexMap(np.arange(len(frames)))
    patient_ids = {get_text(header, "PatientID") for header in headers.values()}
    has_moved = np.abs(grid_positions - index_map.positions).max() > _MAX_FRAME_SHIFT
    if has_moved or patient_ids != {scan.exam.patient_id}:
        raise ExportError(_SOURCE_CHANGED_MESSAGE)

    def create_placeholder(position: Iterable[float], index: int) -> Dataset:
        placeholder = Dataset()
        placeholder.update(shared)
        placeholder.SOPInstanceUID = _derive_uid(shared.SeriesInstanceUID, str(index))
        placeholder.ImagePositionPatient = _format_decimal_strings(position)
        return placeholder

    uids = {key: _get_valid_uid(header, "SOPInstanceUID") for key, header in headers.items()}
    uid_counts, planes = Counter(uids.values()), []
    # A file with a missing or duplicate UID takes that of its first frame's placeholder.
    uids = {key: value for key, value in uids.items() if value and uid_counts[value] == 1}
    for index, (key, frame) in enumerate(zip(keys, frames, strict=True)):
        placeholder = create_placeholder(positions[index], index)
        plane = SourcePlane(
            placeholder,
            int(index_map.slice_to_plane[index]),
            _get_valid_uid(headers[key], "SOPClassUID") or uid.CTImageStorage,
            uids.setdefault(key, placeholder.SOPInstanceUID),
            frame.number if "PerFrameFunctionalGroupsSequence" in headers[key] else None,
        )
        planes.append(plane)
    # dcmqi puts frames on an even grid, and would leave the planes inside a gap empty.
    nearest = np.rint(index_map.positions)
    occupied = nearest[np.abs(index_map.positions - nearest) < _ON_PLANE_TOLERANCE]
    for index in np.setdiff1d(range(grid.shape[2]), occupied).tolist():
        position = affine[:3] @ [0, 0, index, 1]
        planes.append(SourcePlane(create_placeholder(position, len(planes)), index))
    return planes


def deduplicate_by_instance(planes: list[SourcePlane]) -> list[SourcePlane]:
    """Return one of `planes` for each source SOP instance."""
    by_uid = {plane.sop_instance_uid: plane for plane in planes if plane.sop_instance_uid}
    return list(by_uid.values())


def build_source_images(planes: list[SourcePlane]) -> list[Dataset]:
    """Build a header with the real SOP UIDs for each source instance in `planes`."""
    images = []
    for plane in deduplicate_by_instance(planes):
        image = Dataset()
        elements = (item for item in plane.placeholder if not item.keyword.startswith("SOP"))
        image.update({element.tag: element for element in elements})
        image.SOPClassUID, image.SOPInstanceUID = plane.sop_class_uid, plane.sop_instance_uid
        images.append(image)
    return images


def _read_header(file: SourceFile, keywords: list[str] | None = _PER_FILE_KEYWORDS) -> Dataset:
    with file.open_decompressed() as stream:
        return dcmread(stream, stop_before_pixels=True, force=True, specific_tags=keywords)


def _get_frame_position(header: Dataset, frame_number: int) -> tuple[float, ...] | None:
    if per_frame := header.get("PerFrameFunctionalGroupsSequence"):
        groups = per_frame[frame_number - 1]
    else:
        groups = get_first_item(header, "SharedFunctionalGroupsSequence")
    item = get_first_item(groups or Dataset(), "PlanePositionSequence") or header
    return get_floats(item, "ImagePositionPatient", 3)


def _build_shared_attributes(header: Dataset, scan: Scan, affine: NDArray[np.floating]) -> Dataset:
    assert scan.source_grid is not None
    shared = Dataset()
    shared.SpecificCharacterSet = UTF8_CHARACTER_SET
    shared.SOPClassUID, shared.Modality = uid.CTImageStorage, "CT"
    for keyword in ("PatientName", "PatientID"):  # even if invalid: archives index by them
        setattr(shared, keyword, get_text(header, keyword))
    for keyword in _DESCRIPTIVE_KEYWORDS:
        setattr(shared, keyword, _get_valid_value(header, keyword))
    for keyword in _SHARED_UID_KEYWORDS:
        value = _get_valid_uid(header, keyword) or _derive_uid(scan.fingerprint, keyword)
        setattr(shared, keyword, value)
    if get_string(header, "LossyImageCompression") == "01":
        shared.LossyImageCompression = "01"
    shared.Columns, shared.Rows, _ = scan.source_grid.shape
    spacing = np.linalg.norm(affine[:3, :2], axis=0)
    x_axis, y_axis = (affine[:3, :2] / spacing).T
    normal = np.cross(x_axis, y_axis) / np.linalg.norm(np.cross(x_axis, y_axis))
    # highdicom requires orthogonal direction cosines, and rounded ones are not exactly so.
    shared.ImageOrientationPatient = _format_decimal_strings([*x_axis, *np.cross(normal, x_axis)])
    shared.PixelSpacing = _format_decimal_strings(spacing[::-1])
    (shared.SliceThickness,) = _format_decimal_strings([abs(affine[:3, 2] @ normal)])
    return shared


def _get_valid_value(header: Dataset, keyword: str) -> str:
    """Return the value, or "" if it is invalid for its VR, as anonymizers often leave it."""
    vr = dictionary_VR(keyword)
    try:
        value = get_text(header, keyword)
        validate_value(vr, value, config.RAISE)
        {"DA": DA, "TM": TM}.get(vr, str)(value)
    except ValueError:
        return ""
    return "" if keyword == "PatientSex" and value not in ("M", "F", "O") else value


def _get_valid_uid(header: Dataset, keyword: str) -> str:
    value = get_string(header, keyword)
    return value if re.fullmatch(r"[0-9.]{1,64}", value) else ""


def _derive_uid(*parts: str) -> str:
    """Derive a deterministic UID, so that repeated exports of a scan belong to one study."""
    return uid.generate_uid(entropy_srcs=list(parts))


def _format_decimal_strings(values: Iterable[float]) -> list[str]:
    return [format_number_as_ds(round(float(value), 8) + 0.0) for value in values]
