"""Single-pass parsing of a DICOM header into CT frames, or a reason to skip the file."""

from contextlib import suppress
from typing import BinaryIO

from pydicom import Dataset, FileDataset, uid
from pydicom.datadict import keyword_dict
from pydicom.tag import BaseTag, Tag

from ..errors import ScanError, is_corruption_error, make_corruption_error
from ..files import SourceFile
from ..geometry import check_size
from .parsing import PIXEL_DATA_TAG, parse_dataset
from .preamble import PREFIX_BYTES, has_dicom_prefix
from .records import ImageFrame, ImageHeader, SeriesIdentity, SkippedFile, SkipReason
from .spectral import detect_spectral_map
from .tags import get_first_item, get_floats, get_int, get_string, get_text, get_value

UNDEFINED_LENGTH = 0xFFFFFFFF
CT_CLASSES = (
    uid.CTImageStorage,
    uid.EnhancedCTImageStorage,
    uid.LegacyConvertedEnhancedCTImageStorage,
)
SCOUT_TYPES = {"LOCALIZER", "SCOUT", "TOPOGRAM", "SURVIEW"}
HEADER_TAGS: list[BaseTag | int] = [
    Tag(keyword)
    for keyword in """
    ImageType SOPClassUID StudyDate Modality SeriesDescription PatientName PatientID
    PatientBirthDate BodyPartExamined ConvolutionKernel StudyInstanceUID SeriesInstanceUID
    SeriesNumber AcquisitionNumber InstanceNumber ImagePositionPatient ImageOrientationPatient
    SamplesPerPixel PhotometricInterpretation NumberOfFrames Rows Columns PixelSpacing
    BitsAllocated BitsStored PixelRepresentation PixelPaddingValue RescaleIntercept RescaleSlope
    RescaleType LossyImageCompression SharedFunctionalGroupsSequence
    PerFrameFunctionalGroupsSequence
    """.split()  # noqa: SIM905
]
_FUNCTIONAL_GROUPS = (
    *("PlanePositionSequence", "PlaneOrientationSequence", "PixelMeasuresSequence"),
    *("PixelValueTransformationSequence", "CTImageFrameTypeSequence", "FrameContentSequence"),
)


def read_header(file: SourceFile) -> list[ImageFrame] | SkippedFile:
    """Return the CT frames of `file`, or the reason why it has none. Pixel data is not read."""
    try:
        with file.open_decompressed() as stream:
            if not _may_be_dicom(stream.read(PREFIX_BYTES)):
                return _skip_non_dicom(file)
            stream.seek(0)
            dataset, pixel_span = _parse_until_pixels(stream)
        skipped = _skip_if_not_ct(file, dataset, has_pixels=pixel_span is not None)
        return skipped or _extract_frames(file, dataset, pixel_span)
    except PermissionError:
        message = "A file cannot be opened: permission was denied. Ask for read access."
        return SkippedFile(file, SkipReason.CORRUPT, ScanError(message))
    except ScanError as error:
        return _skip_corrupt(file, error)
    except Exception as error:
        if not is_corruption_error(error):
            raise
        return _skip_corrupt(file, make_corruption_error("A DICOM file of this scan"))


def _skip_corrupt(file: SourceFile, error: ScanError) -> SkippedFile:
    """Classify a corrupt file by its readable start, so that a corrupt report blocks no scan."""
    for last_tag in (keyword_dict["SeriesInstanceUID"], keyword_dict["Modality"], 0):
        with suppress(Exception), file.open_decompressed() as stream:
            dataset = _parse_through_tag(stream, last_tag)
            series_uid = get_string(dataset, "SeriesInstanceUID")
            skipped = _skip_if_not_ct(file, dataset, has_pixels=False)
            return skipped or SkippedFile(file, SkipReason.CORRUPT, error, series_uid)
    with suppress(Exception), file.open_decompressed() as stream:
        if not has_dicom_prefix(stream.read(PREFIX_BYTES)):
            return _skip_non_dicom(file)
    return SkippedFile(file, SkipReason.CORRUPT, error)


def _parse_through_tag(stream: BinaryIO, last_tag: int) -> FileDataset:
    return parse_dataset(stream, lambda tag, _: tag > last_tag, HEADER_TAGS)


def skip_scout(file: SourceFile) -> SkippedFile:
    """Mark `file` as a scout view."""
    message = "This is only a scout (localizer) view. Open the folder with the axial CT slices."
    return SkippedFile(file, SkipReason.SCOUT, ScanError(message))


def _may_be_dicom(prefix: bytes) -> bool:
    if has_dicom_prefix(prefix):
        return True
    # Without a preamble, the first tag is a low element of group 2 or 8, in either byte order.
    is_little_endian = prefix[:2] in (b"\2\0", b"\x08\0") and prefix[3:4] == b"\0"
    return len(prefix) == PREFIX_BYTES and (is_little_endian or prefix[:3] == b"\0\x08\0")


def _skip_non_dicom(file: SourceFile) -> SkippedFile:
    if file.logical_path.name.lower().removesuffix(".gz").endswith((".dcm", ".ima", ".dicom")):
        error = make_corruption_error("A file named as DICOM")
        return SkippedFile(file, SkipReason.UNREADABLE, error)
    message = (
        "No DICOM images were found. Open a DICOM folder, file or archive, a NIfTI, NRRD or "
        "MetaImage volume, or image files of slices."
    )
    return SkippedFile(file, SkipReason.NOT_DICOM, ScanError(message))


def _parse_until_pixels(stream: BinaryIO) -> tuple[FileDataset, tuple[int, int] | None]:
    """Return the header, and the offset and length of the Pixel Data value if there is one."""
    spans = []

    def is_pixel_data(tag: int, length: int) -> bool:
        if tag == PIXEL_DATA_TAG:
            spans.append((stream.tell(), length))
        return tag == PIXEL_DATA_TAG

    dataset = parse_dataset(stream, is_pixel_data, HEADER_TAGS)
    return dataset, spans[-1] if spans else None


def _skip_if_not_ct(file: SourceFile, dataset: FileDataset, has_pixels: bool) -> SkippedFile | None:
    sop_class = get_string(dataset.file_meta, "MediaStorageSOPClassUID")
    if sop_class not in CT_CLASSES:
        sop_class = get_string(dataset, "SOPClassUID") or sop_class
    modality = get_string(dataset, "Modality").upper()
    if dataset.preamble is None and not (sop_class[:2] == "1." or modality.isalpha()):
        return _skip_non_dicom(file)  # its first bytes resembled DICOM by coincidence
    is_placed = "ImagePositionPatient" in dataset or "PerFrameFunctionalGroupsSequence" in dataset
    is_ct_class = sop_class in CT_CLASSES or (not sop_class and modality == "CT")
    if not len(dataset) and any(ct_class.startswith(sop_class) for ct_class in CT_CLASSES):
        is_ct_class = True  # possibly: the file is truncated before its class is complete
    if modality in ("MR", "PT", "US", "NM", "CR", "DX", "MG", "XA", "RF"):
        message = f"This is not a CT: its modality is {modality}. Open a chest CT."
        return SkippedFile(file, SkipReason.OTHER_MODALITY, ScanError(message))
    if SCOUT_TYPES.intersection(get_string(dataset, "ImageType").upper().split("\\")):
        return skip_scout(file)
    # Converters often write CT slices as Secondary Capture, but then include their position.
    is_converted = modality in ("CT", "OT") and is_placed and has_pixels
    if not (is_ct_class or is_converted) or get_value(dataset, "SamplesPerPixel") == 3:
        message = (
            "No CT slices were found, only reports, screen captures, contours or the like. Open "
            "the folder with the CT series."
        )
        return SkippedFile(file, SkipReason.NOT_A_SCAN, ScanError(message))
    return None


def _extract_frames(
    file: SourceFile, dataset: Dataset, pixel_span: tuple[int, int] | None
) -> list[ImageFrame] | SkippedFile:
    if pixel_span is None:
        raise ValueError("The CT image has no PixelData element.")
    image = _extract_image_header(file, dataset, *pixel_span)
    shared = get_first_item(dataset, "SharedFunctionalGroupsSequence") or Dataset()
    per_frame = dataset.get("PerFrameFunctionalGroupsSequence") or [Dataset()] * image.frame_count
    if len(per_frame) != image.frame_count:
        raise ValueError(f"Per-frame item count is {len(per_frame)}; expected {image.frame_count}.")
    frames = []
    for index, groups in enumerate(per_frame):
        # A classic image has at its top level what an enhanced image has in functional groups.
        position, orientation, measures, rescale, frame_type, content = (
            get_first_item(groups, keyword) or get_first_item(shared, keyword) or dataset
            for keyword in _FUNCTIONAL_GROUPS
        )
        image_type = get_string(frame_type, "FrameType") or get_string(dataset, "ImageType")
        rescale_type = get_string(rescale, "RescaleType")
        if error := detect_spectral_map(rescale_type, image_type.upper(), image.description):
            return SkippedFile(file, SkipReason.NOT_HOUNSFIELD, error)
        slope = get_floats(rescale, "RescaleSlope", 1)
        intercept = get_floats(rescale, "RescaleIntercept", 1)
        frames.append(
            ImageFrame(
                image,
                index,
                position=get_floats(position, "ImagePositionPatient", 3),
                cosines=get_floats(orientation, "ImageOrientationPatient", 6),
                spacing=get_floats(measures, "PixelSpacing", 2),
                slope=slope[0] if slope and slope[0] else 1.0,
                intercept=intercept[0] if intercept else None,
                image_type=image_type.upper(),
                acquisition=(
                    int(content.get("TemporalPositionIndex") or 0),
                    get_int(content, "StackID"),
                    get_int(dataset, "AcquisitionNumber"),
                ),
                kernel=get_string(dataset, "ConvolutionKernel"),
            )
        )
    return frames


def _extract_image_header(
    file: SourceFile, dataset: Dataset, offset: int, length: int
) -> ImageHeader:
    transfer_syntax = uid.UID(get_string(dataset.file_meta, "TransferSyntaxUID"))
    description = get_text(dataset, "SeriesDescription")
    series_uid = get_string(dataset, "SeriesInstanceUID")
    fallback_key = str(file.logical_path.parent), description, get_string(dataset, "SeriesNumber")
    size_keywords = "Rows", "Columns", "BitsAllocated"
    rows, columns, bits = (int(get_value(dataset, keyword) or 0) for keyword in size_keywords)
    image = ImageHeader(
        file,
        SeriesIdentity(
            series_uid,
            get_string(dataset, "StudyInstanceUID"),
            get_text(dataset, "PatientID"),
            get_text(dataset, "PatientName"),
            get_string(dataset, "PatientBirthDate"),
            () if series_uid else fallback_key,
        ),
        series_number=get_int(dataset, "SeriesNumber"),
        description=description,
        body_part=get_string(dataset, "BodyPartExamined"),
        study_date=get_string(dataset, "StudyDate"),
        instance_number=get_int(dataset, "InstanceNumber"),
        transfer_syntax=transfer_syntax,
        pixel_data_offset=None if transfer_syntax == uid.DeflatedExplicitVRLittleEndian else offset,
        is_encapsulated=length == UNDEFINED_LENGTH,
        is_little_endian=dataset.original_encoding[1] is not False,
        frame_count=get_int(dataset, "NumberOfFrames") or 1,
        shape=(rows, columns),
        bits_allocated=bits,
        bits_stored=int(get_value(dataset, "BitsStored") or bits),
        is_signed=get_value(dataset, "PixelRepresentation") == 1,
        is_monochrome1=get_string(dataset, "PhotometricInterpretation") == "MONOCHROME1",
        padding_value=_get_padding_value(dataset),
        is_lossy=get_string(dataset, "LossyImageCompression") == "01",
    )
    check_size((*image.shape, image.frame_count))
    expected = image.frame_bytes * image.frame_count
    if bits not in (8, 16, 32) or image.bits_stored > bits:
        raise ValueError(f"BitsAllocated={bits} with BitsStored={image.bits_stored} is invalid.")
    if expected <= 0 or not (image.is_encapsulated or expected <= length <= expected * 1.02 + 1):
        raise ValueError(f"PixelData has {length} bytes; the header implies {expected}.")
    return image


def _get_padding_value(dataset: Dataset) -> int | None:
    """Return PixelPaddingValue as unsigned, since its sign often contradicts the pixel data."""
    element = dataset.get_item("PixelPaddingValue")
    if element is None or not isinstance(element.value, bytes) or len(element.value) != 2:
        return None
    is_big_endian = dataset.original_encoding[1] is False
    return int.from_bytes(element.value, "big" if is_big_endian else "little")
