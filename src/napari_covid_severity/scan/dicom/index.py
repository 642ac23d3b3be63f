"""Indexing of DICOM files into stacks of CT slices and skipped files."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from ..errors import ScanError
from ..files import SourceFile
from ..orientation import get_direction_matrix, make_orientation_error
from .headers import read_header, skip_scout
from .records import ImageFrame, ImageHeader, SkippedFile, SkipReason
from .selection import SeriesOptions, build_series_options
from .stacks import Stack, build_stacks

MAX_SINGLE_SLICE_STACKS = 3  # per series
MIN_SERIES_SIZE = 8
MIN_UNIFORM_STEP_FRACTION = 0.5  # key images taken from several series have arbitrary positions


@dataclass(frozen=True)
class DicomIndex:
    """The DICOM content at a path.

    Attributes:
        series_options: The stacks that can be opened, best first.
        skipped: The files that belong to no stack.
        images_with_user_orientation: Images whose orientation was supplied by the user.
        images_without_spacing: Single slices that were assigned a placeholder pixel spacing.
    """

    series_options: SeriesOptions
    skipped: list[SkippedFile]
    images_with_user_orientation: set[ImageHeader]
    images_without_spacing: set[ImageHeader]

    def get_skip_error(self, opened_file: SourceFile | None) -> ScanError:
        """Return the most informative reason why `opened_file`, or any file, gave no stack."""
        skipped = [skip for skip in self.skipped if opened_file in (None, skip.file)]
        if not skipped:
            return ScanError("There are no files here: it is empty. Open the folder with the CT.")
        return min(skipped, key=lambda skip: skip.reason.value).error

    def check_complete(self, stack: Stack) -> list[str]:
        """Return a warning if skipped files may be slices of `stack`.

        Raises:
            ScanError: If a corrupt DICOM file may be one of its slices.
        """
        series_uid = stack.image.series.uid
        directories = {file.logical_path.parent for file in stack.files}
        count = 0
        for skip in self.skipped:
            is_sibling = skip.file.logical_path.parent in directories
            is_in_series = bool(series_uid) and skip.series_uid == series_uid
            # The file may be truncated before or within its series UID.
            uid_may_match = not series_uid or series_uid.startswith(skip.series_uid)
            may_be_in_series = is_sibling and len(stack.frames) > 1 and uid_may_match
            if skip.reason is SkipReason.CORRUPT and (is_in_series or may_be_in_series):
                raise skip.error
            count += skip.reason is SkipReason.UNREADABLE and is_sibling
            count += skip.reason is SkipReason.NO_GEOMETRY and is_in_series
        if not count:
            return []
        return [f"{count} of the files could not be read or placed, so slices may be missing."]


def index_files(files: Iterable[SourceFile], orientation: str | None) -> DicomIndex:
    """Parse headers and group the CT frames into stacks.

    Args:
        files: Files of any type.
        orientation: Orientation code for frames without a valid ImageOrientationPatient.
    """
    frames: list[ImageFrame] = []
    skipped: list[SkippedFile] = []
    for file in files:
        if isinstance(header := read_header(file), SkippedFile):
            skipped.append(header)
        else:
            frames += header
    frames = _merge_single_slice_series(frames)
    series_sizes = Counter(frame.image.series for frame in frames)
    valid_frames, with_user_orientation, without_spacing = [], set(), set()
    for frame in frames:
        image = frame.image
        if orientation is not None and not _has_orientation(frame):
            lps_directions = get_direction_matrix(orientation).T * [-1, -1, 1]
            frame = replace(frame, cosines=tuple(lps_directions[:2].flat))
            with_user_orientation.add(image)
        if series_sizes[image.series] == 1:  # a single slice needs no spacing or position
            if not _has_spacing(frame):
                without_spacing.add(image)
                frame = replace(frame, spacing=(1.0, 1.0))
            frame = replace(frame, position=frame.position or (0.0, 0.0, 0.0))
        if (error := _get_geometry_error(frame)) is None:
            valid_frames.append(frame)
        else:
            skipped.append(SkippedFile(image.file, SkipReason.NO_GEOMETRY, error, image.series.uid))
    stacks, candidates = [], build_stacks(valid_frames)
    single_counts = Counter(stack.image.series for stack in candidates if len(stack.frames) == 1)
    for stack in candidates:
        if len(stack.frames) == 1 and single_counts[stack.image.series] > MAX_SINGLE_SLICE_STACKS:
            error = ScanError(
                "The slices do not form a stack: they share one position, as in contrast "
                "monitoring, or each has its own orientation. Open the axial CT series."
            )
            skipped += (SkippedFile(file, SkipReason.NO_GEOMETRY, error) for file in stack.files)
        elif len(stack.frames) == 1 and not stack.is_axial:  # a scout, regardless of ImageType
            skipped += map(skip_scout, stack.files)
        else:
            stacks.append(stack)
    return DicomIndex(build_series_options(stacks), skipped, with_user_orientation, without_spacing)


def _has_spacing(frame: ImageFrame) -> bool:
    return frame.spacing is not None and min(frame.spacing) > 0


def _has_orientation(frame: ImageFrame) -> bool:
    """Return whether the direction cosines are present and orthonormal."""
    if frame.cosines is None:
        return False
    a, b, c, d, e, f = frame.cosines
    residuals = a * a + b * b + c * c - 1, d * d + e * e + f * f - 1, a * d + b * e + c * f
    return bool(np.abs(residuals).max() < 0.02)


def _get_geometry_error(frame: ImageFrame) -> ScanError | None:
    if frame.position is None or not _has_spacing(frame):
        missing = "image position" if frame.position is None else "pixel spacing"
        return ScanError(
            f"The slices have no {missing}, so they cannot be stacked. Export the scan again with "
            "its position, orientation and spacing tags kept."
        )
    if not _has_orientation(frame):
        problem = "The slices have no image orientation, so left and right are unknown."
        return make_orientation_error(problem, ["LPS", "RAS", "RPS", "LAS"])
    return None


def _merge_single_slice_series(frames: list[ImageFrame]) -> list[ImageFrame]:
    """Merge similar, evenly spaced slices to which an anonymiser assigned one series UID each."""
    sizes = Counter(frame.image.series for frame in frames)
    singles = [frame for frame in frames if sizes[frame.image.series] == 1 and frame.position]
    # The tool that generated the series UIDs may also have generated these per slice.
    study_counts = Counter(frame.image.series.study_uid for frame in singles)
    number_counts = Counter(frame.image.series_number for frame in singles)
    groups = defaultdict(list)
    for frame in singles:
        image, study_uid = frame.image, frame.image.series.study_uid
        number = str(image.series_number) if number_counts[image.series_number] > 1 else ""
        series = replace(
            image.series,
            uid="",
            study_uid=study_uid if study_counts[study_uid] > 1 else "",
            fallback_key=(str(image.file.logical_path.parent), image.description, number),
        )
        groups[series, image.study_date, image.shape, frame.spacing].append(frame)
    merged = {
        frame: replace(frame, image=replace(frame.image, series=series))
        for (series, *_), group in groups.items()
        if _has_uniform_steps(group)
        for frame in group
    }
    return [merged.get(frame, frame) for frame in frames]


def _has_uniform_steps(frames: list[ImageFrame]) -> bool:
    positions = np.unique(np.array([frame.position for frame in frames]), axis=0)
    if len(positions) < MIN_SERIES_SIZE:
        return False
    axis = np.ptp(positions, axis=0).argmax()
    steps = np.diff(positions[positions[:, axis].argsort()], axis=0)
    deviations = np.abs(steps - np.quantile(steps, 0.5, axis=0, method="lower")).max(axis=1)
    return bool(np.mean(deviations < 0.11) >= MIN_UNIFORM_STEP_FRACTION)
