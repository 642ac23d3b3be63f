"""Masks and heatmaps as NIfTI files, on the voxel grid of the source."""

from contextlib import nullcontext
from pathlib import Path

import nibabel as nib
import numpy as np
from isal import igzip
from numpy.typing import NDArray

from ..filesystem import write_atomically
from ..scan import Scan
from .path_validation import check_inputs_not_overwritten


def write_lobes(path: Path, scan: Scan, lobes: NDArray[np.uint8], *, estimated: bool) -> None:
    """Write a lobe mask, with its origin and label numbering in the header.

    Args:
        path: Output file, ending in .nii or .nii.gz.
        scan: Scan that supplies the source grid.
        lobes: Lobe labels in the shape of `scan.hu`.
        estimated: Whether the lobes are estimated rather than taken from a user's mask.
    """
    origin = "Estimated lobes" if estimated else "Lobes from a mask"
    write_nifti(path, scan, lobes, description=f"{origin}: 1 LUL, 2 LLL, 3 RUL, 4 RML, 5 RLL")


def write_nifti(
    path: Path,
    scan: Scan,
    volume: NDArray[np.uint8],
    *,
    is_heatmap: bool = False,
    description: str = "",
) -> None:
    """Write a volume as NIfTI. Raises `ExportError` if that would overwrite the scan.

    Args:
        path: Output file, ending in .nii or .nii.gz.
        scan: Scan that supplies the source grid.
        volume: Labels or heatmap in the shape of `scan.hu`.
        is_heatmap: Whether to interpolate the values, and scale 0..255 to read back as 0..1.
        description: Text for the header's `descrip` field.
    """
    check_inputs_not_overwritten([path], [scan.source], "This file")
    values, affine = scan.to_source_grid(volume, smooth=is_heatmap)
    header = nib.Nifti1Header()
    header.set_data_shape(values.shape)
    header.set_data_dtype(np.uint8)
    # nibabel reads the sform, which can represent gantry tilt. ITK then falls back to the qform.
    header.set_qform(scan.source_qform, "scanner")
    header.set_sform(affine, "scanner")
    if (affines := scan.source_forms) and min(affines.qform_code, affines.sform_code) > 0:
        header["qform_code"], header["sform_code"] = affines.qform_code, affines.sform_code
    header.set_xyzt_units("mm" if scan.spacing_known else "unknown")
    header["descrip"] = description
    header.set_slope_inter(1 / 255 if is_heatmap else 1, 0)
    is_gzip = path.suffix.lower() == ".gz"
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("wb") as raw,
        # mtime=0 makes the output deterministic.
        igzip.IGzipFile("", "wb", 1, raw, mtime=0) if is_gzip else nullcontext(raw) as file,
    ):
        # Streaming planes avoids copying the volume, and isal is far faster than nibabel's zlib.
        header.write_to(file)
        for plane in values.T:
            file.write(np.ascontiguousarray(plane, np.uint8).data)
