"""Records of a scan's source files. They are plain data, and import no DICOM library."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from .exam import Exam
from .files import SourceFile, open_files
from .geometry import FloatArray
from .redaction import RedactableMessage, redact_message
from .slice_index_map import SliceIndexMap

MAX_LISTED_SERIES = 12


@dataclass(frozen=True, eq=False)
class NiftiForms:
    """The qform and form codes of a NIfTI file that was placed by its sform.

    Programs differ in which form they prefer, so exported masks repeat both.

    Attributes:
        qform: 4 x 4 affine in the file's length unit. Ignored if `qform_code` is 0.
        qform_code: The header's `qform_code`.
        sform_code: The header's `sform_code`.
    """

    qform: FloatArray
    qform_code: int
    sform_code: int


@dataclass(frozen=True)
class SeriesInfo:
    """A stack of CT slices that can be opened.

    Attributes:
        key: Value for the `series` argument of `read_scan`.
        label: Description for the user.
        is_partial: Whether the lungs appear truncated. Estimated only if the patient has several
            series.
    """

    key: str
    label: RedactableMessage
    is_partial: bool = False


def format_series_list(choices: Iterable[SeriesInfo]) -> RedactableMessage:
    """Join the labels of the first `MAX_LISTED_SERIES` of `choices`, and count the rest."""
    labels = [choice.label for choice in choices]
    listed, omitted = labels[:MAX_LISTED_SERIES], labels[MAX_LISTED_SERIES:]
    message = RedactableMessage("; ".join(listed), "; ".join(label.redacted for label in listed))
    return message.wrap("", f"; and {len(omitted)} more" if omitted else "")


def append_other_series(message: str, choices: Iterable[SeriesInfo], key: str | None) -> str:
    """Append the other series that could be opened, if any, to a message.

    Args:
        message: Why the opened series failed.
        choices: All series at the path.
        key: Key of the opened series.
    """
    others = [choice for choice in choices if choice.key != key]
    if not others:
        return message
    hint = format_series_list(others).wrap(f" In place of series {key}, --series N can open: ", ".")
    return RedactableMessage(message + hint, redact_message(message) + hint.redacted)


@dataclass(frozen=True)
class SourceFrame:
    """The location of one DICOM frame.

    Attributes:
        path: The DICOM file, or the archive that contains it.
        member: Name of the file within the archive.
        number: Frame number within the file, from 1.
        image_number: Image number as a PACS shows it; 0 if unknown.
        height_mm: Superior coordinate of the frame's centre.
    """

    path: Path = field(repr=False)
    member: str | None = field(default=None, repr=False)
    number: int = 1
    image_number: int = 0
    height_mm: float = 0.0

    @contextmanager
    def open(self) -> Generator[IO[bytes]]:
        """Open the DICOM file as a binary stream, for `pydicom.dcmread(stream, force=True)`."""
        with open_source_files([self]) as (file,), file.open_decompressed() as stream:
            yield stream


@contextmanager
def open_source_files(frames: Sequence[SourceFrame]) -> Generator[list[SourceFile]]:
    """Yield the file of each of one scan's `frames`. An archive is indexed once for all of them."""
    if frames[0].member is None:
        yield [SourceFile(frame.path) for frame in frames]
        return
    with open_files(frames[0].path) as (files, _):
        files_by_member = {file.member: file for file in files}
        if any(frame.member not in files_by_member for frame in frames):
            raise FileNotFoundError("A source frame's member is no longer in the archive")
        yield [files_by_member[frame.member] for frame in frames]


@dataclass(frozen=True)
class DicomSource:
    """The DICOM frames that a scan was read from. `repr` shows no path or patient identifier.

    Attributes:
        frames: `frames[k]` is plane `[:, :, k]` of `Scan.to_source_grid`.
        evenly_spaced: Whether the frames lie on a uniform grid.
        exam: Metadata of the series.
        is_axial: Whether the frames are closest to the axial plane.
        slice_index_map: For uneven spacing, the frame that each plane of `Scan.source_grid` copies.
    """

    frames: tuple[SourceFrame, ...] = field(repr=False)
    evenly_spaced: bool
    exam: Exam = field(default_factory=Exam, repr=False)
    is_axial: bool = True
    slice_index_map: SliceIndexMap | None = field(default=None, repr=False)
