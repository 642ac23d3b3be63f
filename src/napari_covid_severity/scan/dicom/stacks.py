"""Grouping of frames into stacks: parallel planes of one series, with one frame per location."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from ..errors import ScanError
from ..files import SourceFile
from ..geometry import FloatArray
from .pixels import read_frames
from .records import ImageFrame, ImageHeader
from .spacing import is_uniform

LOCATION_TOLERANCE_MM = 0.03
PLANE_TOLERANCE = 2e-3  # for direction cosines, and for pixel spacing in mm

type _Frames = list[ImageFrame]
type _Locations = dict[ImageFrame, float]  # position along the slice normal, in mm


@dataclass(frozen=True, eq=False)
class Stack:
    """The frames of one volume.

    Attributes:
        frames: The frames, sorted along their normal.
        files: Their files, including those that contain only duplicates of them.
    """

    frames: _Frames
    files: frozenset[SourceFile]

    @property
    def image(self) -> ImageHeader:
        """The header of the first frame."""
        return self.frames[0].image

    @cached_property
    def normal(self) -> FloatArray:
        """The unit slice normal, in LPS."""
        return _compute_normal(self.frames[0])

    @cached_property
    def positions(self) -> FloatArray:
        """ImagePositionPatient of each frame, with shape (frame_count, 3)."""
        return np.array([frame.position for frame in self.frames])

    @property
    def length_mm(self) -> float:
        """The distance from the first frame to the last, along the normal."""
        return float((self.positions[-1] - self.positions[0]) @ self.normal)

    @property
    def is_axial(self) -> bool:
        return bool(np.abs(self.normal).argmax() == 2)


def build_stacks(frames: Iterable[ImageFrame]) -> list[Stack]:
    """Group `frames`, each of which must have a position, cosines and a spacing, into stacks."""
    stacks = []
    for series in _group_by(frames, lambda frame: (frame.image.series, frame.image.shape)):
        for parallel_frames in _group_by_plane(series):
            locations = _compute_locations(parallel_frames)
            parallel_frames.sort(key=lambda frame: (frame.image.instance_number, frame.index))
            copies = _group_duplicates(parallel_frames, locations)
            for members in _split_passes(list(copies), locations):
                files = frozenset(copy.image.file for frame in members for copy in copies[frame])
                stacks.append(Stack(sorted(members, key=locations.__getitem__), files))
    return stacks


def _compute_normal(frame: ImageFrame) -> FloatArray:
    assert frame.cosines
    normal = np.cross(frame.cosines[:3], frame.cosines[3:])
    return normal / np.linalg.norm(normal)


def _group_by(frames: Iterable[ImageFrame], key: Callable[[ImageFrame], Hashable]) -> list[_Frames]:
    groups = defaultdict(list)
    for frame in frames:
        groups[key(frame)].append(frame)
    return list(groups.values())


def _group_by_plane(frames: _Frames) -> Iterable[_Frames]:
    """Group by orientation and pixel size with a tolerance, as rounding can split close values."""
    planes = np.array([(frame.cosines or ()) + (frame.spacing or ()) for frame in frames])
    remaining = np.arange(len(frames))
    while remaining.size:
        is_match = np.abs(planes[remaining] - planes[remaining[0]]).max(axis=1) < PLANE_TOLERANCE
        yield [frames[index] for index in remaining[is_match]]
        remaining = remaining[~is_match]


def _compute_locations(frames: _Frames) -> _Locations:
    """Project positions on the normal. Locations that differ only by rounding are made equal."""
    normal = _compute_normal(frames[0])
    exact = {frame: float(np.dot(frame.position or (), normal)) for frame in frames}
    location, locations = -np.inf, {}
    for frame in sorted(exact, key=exact.__getitem__):
        if exact[frame] - location > LOCATION_TOLERANCE_MM:
            location = exact[frame]
        locations[frame] = location
    return locations


def _group_duplicates(frames: _Frames, locations: _Locations) -> dict[ImageFrame, _Frames]:
    """Map each distinct frame to its copies. UIDs may be empty or reassigned, so hash pixels."""
    counts = Counter(locations.values())
    digests: dict[ImageFrame, bytes] = {}

    def store_digest(frame: ImageFrame, plane: NDArray[np.int16]) -> None:
        digests[frame] = hashlib.sha256(plane.tobytes()).digest()

    colocated = [frame for frame in frames if counts[locations[frame]] > 1]
    try:
        read_frames(colocated, store_digest)
    except ScanError:
        # A corrupt file must not block other series. It is reported if its own series is opened.
        for file_frames in _group_by((f for f in colocated if f not in digests), lambda f: f.image):
            with suppress(ScanError):
                read_frames(file_frames, store_digest)
    groups = _group_by(frames, lambda frame: (locations[frame], digests.get(frame)))
    return {copies[0]: copies for copies in groups}


def _split_passes(frames: _Frames, locations: _Locations) -> list[_Frames]:
    """Split a series that covers the same anatomy more than once.

    A new AcquisitionNumber alone does not start a pass: some scanners increment it per rotation.
    """
    unique_locations = np.unique([locations[frame] for frame in frames])
    has_repeats = len(unique_locations) < len(frames)
    blocks = _group_by(frames, lambda frame: (frame.image_type, frame.kernel, frame.acquisition))
    if not has_repeats and (is_uniform(unique_locations) or not _has_overlap(blocks, locations)):
        return [frames]
    blocks.sort(key=lambda block: (block[0].image_type, block[0].kernel, block[0].acquisition))
    passes: list[_Frames] = []
    for sweep in (sweep for block in blocks for sweep in _split_sweeps(block, locations)):
        if passes and _continues_pass(passes[-1], sweep, locations):
            covered = {locations[frame] for frame in passes[-1]}
            passes[-1] += [frame for frame in sweep if locations[frame] not in covered]
        else:
            passes.append([*sweep])
    counts = Counter(locations[frame] for frame in frames).values()
    if min(counts) > 1 and len(passes) > max(counts):  # 4-D CT: all phases of one slab at a time
        return _deinterleave([frame for block in blocks for frame in block], locations)
    return passes


def _has_overlap(blocks: list[_Frames], locations: _Locations) -> bool:
    """Return whether the ranges of two blocks, each of more than three frames, overlap."""
    spans = sorted(sorted(map(locations.__getitem__, block)) for block in blocks if len(block) > 3)
    return any(upper[0] < lower[-1] for lower, upper in pairwise(spans))


def _split_sweeps(frames: _Frames, locations: _Locations) -> list[_Frames]:
    """Split `frames`, in instance order, whose locations repeat but whose tags are identical."""
    max_repeats = max(Counter(locations[frame] for frame in frames).values())
    if max_repeats == 1:
        return [frames]
    sweeps = [[frames[0]]]
    for frame in frames[1:]:
        first, last = locations[sweeps[-1][0]], locations[sweeps[-1][-1]]
        step = locations[frame] - last
        if step == 0 or step * (last - first) < 0:
            sweeps.append([])
        sweeps[-1].append(frame)
    return sweeps if len(sweeps) <= max_repeats + 1 else _deinterleave(frames, locations)


def _deinterleave(frames: _Frames, locations: _Locations) -> list[_Frames]:
    """Assign the n-th frame at each location to the n-th pass."""
    groups = _group_by(frames, locations.__getitem__)
    pass_indices = range(max(map(len, groups)))
    return [[group[index] for group in groups if index < len(group)] for index in pass_indices]


def _continues_pass(current_pass: _Frames, sweep: _Frames, locations: _Locations) -> bool:
    """Return whether `sweep` extends `current_pass` in its direction. They may share one slice."""
    old, new = [locations[frame] for frame in current_pass], [locations[frame] for frame in sweep]
    above, below = min(new) - max(old), min(old) - max(new)
    gap = max(above, below) if len(old) == 1 else above if old[-1] > old[0] else below
    first, second = current_pass[0], sweep[0]
    is_same_type = (first.kernel, first.image_type) == (second.kernel, second.image_type)
    return is_same_type and (gap > 0 or (gap == 0 and min(len(old), len(new)) > 1))
