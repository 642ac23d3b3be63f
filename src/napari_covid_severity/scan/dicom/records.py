"""The values retained from each DICOM header."""

from dataclasses import dataclass
from enum import Enum, auto

from pydicom.uid import UID

from ..errors import ScanError
from ..files import SourceFile


@dataclass(frozen=True)
class SeriesIdentity:
    """The values that all files of one series share."""

    uid: str
    study_uid: str
    patient_id: str
    patient_name: str
    birth_date: str
    fallback_key: tuple[str, ...]  # distinguishes series whose UID was removed


@dataclass(frozen=True, eq=False)
class ImageHeader:
    """A CT file, with everything needed to decode it without parsing its header again."""

    file: SourceFile
    series: SeriesIdentity
    series_number: int
    description: str
    body_part: str
    study_date: str
    instance_number: int
    transfer_syntax: UID
    pixel_data_offset: int | None  # None if the whole dataset is deflated
    is_encapsulated: bool
    is_little_endian: bool
    frame_count: int
    shape: tuple[int, int]
    bits_allocated: int
    bits_stored: int
    is_signed: bool
    is_monochrome1: bool
    padding_value: int | None
    is_lossy: bool

    @property
    def frame_bytes(self) -> int:
        """The size of one uncompressed frame."""
        return self.shape[0] * self.shape[1] * self.bits_allocated // 8


@dataclass(frozen=True, eq=False)
class ImageFrame:
    """One frame of an image, with its geometry in DICOM patient coordinates (LPS, mm)."""

    image: ImageHeader
    index: int
    position: tuple[float, ...] | None
    cosines: tuple[float, ...] | None
    spacing: tuple[float, ...] | None
    slope: float
    intercept: float | None
    image_type: str
    acquisition: tuple[int, ...]  # TemporalPositionIndex, StackID, AcquisitionNumber
    kernel: str


class SkipReason(Enum):
    """Why a file yields no frames, most informative first."""

    CORRUPT = auto()
    UNREADABLE = auto()  # a DICOM extension, but no DICOM content
    NO_GEOMETRY = auto()
    NOT_HOUNSFIELD = auto()
    SCOUT = auto()
    OTHER_MODALITY = auto()
    NOT_A_SCAN = auto()
    NOT_DICOM = auto()


@dataclass(frozen=True)
class SkippedFile:
    """An unusable file, with the `error` to raise if no usable series is found."""

    file: SourceFile
    reason: SkipReason
    error: ScanError
    series_uid: str = ""
