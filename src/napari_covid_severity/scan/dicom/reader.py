"""Entry points for a DICOM directory, file, DICOMDIR or archive."""

from dataclasses import replace
from pathlib import Path

from ..errors import AmbiguousScanError, ScanError
from ..files import SourceFile, open_files
from ..orientation import format_orientation_warning
from ..provenance import DicomSource, SeriesInfo, SourceFrame, append_other_series
from ..volume import Scan
from .assembly import AssembledVolume, assemble_volume, compute_fingerprint
from .exam import read_exam
from .headers import read_header
from .index import DicomIndex, index_files
from .records import SkippedFile, SkipReason
from .selection import find_stacks, select_stack
from .stacks import Stack


def read_dicom(
    path: Path,
    series: str | None,
    lung_window: bool,
    intercept: float | None,
    orientation: str | None,
    true_axes: str | None = None,
) -> Scan:
    """Read one CT series.

    Args:
        path: A directory, a DICOMDIR, an archive, or one file of the series.
        series: Key, number or UID of the series, or None for the best one.
        lung_window: Whether 8-bit values span `LUNG_WINDOW`.
        intercept: Offset to add if the files have no rescale intercept.
        orientation: Orientation code to use if the files have no ImageOrientationPatient.
        true_axes: The correction that the caller will apply. Here it affects only the fingerprint.
    """
    with open_files(path) as (files, opened):
        if opened and isinstance(header := read_header(opened), SkippedFile) and series is None:
            raise header.error  # without indexing the sibling files
        index = index_files(files, orientation)
        options = index.series_options
        stack, warnings = _choose_stack(index, opened, series)
        try:
            warnings += index.check_complete(stack)
            volume = assemble_volume(stack, lung_window, intercept, true_axes)
            warnings += volume.warnings + _collect_warnings(index, stack, orientation)
            scan = Scan(
                volume.hu,
                volume.grid.to_canonical().affine,
                source=str(path),
                warnings=tuple(warnings),
                spacing_known=stack.image not in index.images_without_spacing,
                dicom=_build_source(stack, volume),
                series_choices=list(options.values()),
                series_key=options[stack].key,
                source_grid=volume.grid,
            )
        except AmbiguousScanError:
            raise
        except ScanError as error:
            message = append_other_series(error.args[0], options.values(), options[stack].key)
            raise ScanError(message) from error
    if (fingerprint := volume.interpolated_fingerprint) is None:
        return scan
    return replace(scan, fingerprint_overrides={compute_fingerprint(scan, true_axes): fingerprint})


def list_dicom_series(path: Path) -> list[SeriesInfo]:
    """Return the CT series at `path`, best first."""
    with open_files(path) as (files, _):
        return list(index_files(files, None).series_options.values())


def contains_dicom_ct(path: Path) -> bool:
    """Return whether `path` contains a CT file, counting corrupt files and scouts."""
    ct_reasons = (SkipReason.CORRUPT, SkipReason.SCOUT)
    with open_files(path) as (files, opened):
        headers = map(read_header, [opened] if opened else files)
        return any(not isinstance(h, SkippedFile) or h.reason in ct_reasons for h in headers)


def _choose_stack(
    index: DicomIndex, opened: SourceFile | None, series: str | None
) -> tuple[Stack, list[str]]:
    options = index.series_options
    if series is not None and options:
        candidates = find_stacks(options, series.strip())
    else:
        candidates = [stack for stack in options if opened is None or opened in stack.files]
    if not candidates:
        raise index.get_skip_error(opened)
    stack = select_stack(options, candidates)
    if len(candidates) == 1:
        return stack, []
    info = options[stack]
    warning: str = info.label.wrap(f"There are {len(candidates)} CT series. Opened: ", ".")
    if info.is_partial:  # its grade will probably be withheld
        warning = append_other_series(warning, options.values(), info.key)
    return stack, [warning]


def _collect_warnings(index: DicomIndex, stack: Stack, orientation: str | None) -> list[str]:
    warnings = []
    if orientation is not None and stack.image in index.images_with_user_orientation:
        warnings.append(format_orientation_warning(orientation))
    if any(frame.image.is_lossy for frame in stack.frames):
        warnings.append("The slices were compressed with loss, which can blur faint opacities.")
    return warnings


def _build_source(stack: Stack, volume: AssembledVolume) -> DicomSource:
    grid, index_map = volume.grid, volume.slice_index_map
    centre_offset_mm = grid.affine[2, :2] @ [(grid.shape[0] - 1) / 2, (grid.shape[1] - 1) / 2]
    frames = tuple(
        SourceFrame(
            frame.image.file.path.absolute(),
            frame.image.file.member,
            frame.index + 1,
            frame.index + 1 if frame.image.frame_count > 1 else frame.image.instance_number,
            float(z_mm + centre_offset_mm),
        )
        for frame, z_mm in zip(stack.frames, stack.positions[:, 2], strict=True)
    )
    exam = read_exam(stack.image.file)
    return DicomSource(frames, index_map is None, exam, stack.is_axial, index_map)
