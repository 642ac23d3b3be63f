"""Generate scans of any size, in each file format."""

import shutil
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np
from pydicom import uid

from napari_covid_severity import Scan, read_scan
from napari_covid_severity.scan.sample import synthetic_scan
from tests.scan.builders import reorient_scan, write_dicom_series, write_nifti

SYNTAXES = {
    "DICOM": uid.ExplicitVRLittleEndian,
    "JPEG Lossless": uid.JPEGLosslessSV1,
    "JPEG-LS": uid.JPEGLSLossless,
    "JPEG 2000": uid.JPEG2000Lossless,
    "Deflated": uid.DeflatedExplicitVRLittleEndian,
    "RLE": uid.RLELossless,
}
SUFFIXES = {"NIfTI": ".nii.gz", "Plain NIfTI": ".nii", "Tilted NIfTI": ".nii", "Zip": ".zip"}


class ScanFactory:
    """Resamples the scan at `source`, or a synthetic one, and caches its files in `directory`."""

    def __init__(self, source: Path | None, directory: Path) -> None:
        self.source, self._directory = source, directory
        directory.mkdir(parents=True, exist_ok=True)

    @cached_property
    def _original(self) -> Scan:
        if self.source:
            return read_scan(self.source)
        return synthetic_scan((60, 512, 512), marked=False)

    def create_scan(self, slice_count: int, image_size: int = 512) -> Scan:
        """Return the scan resampled to `slice_count` square slices of `image_size` pixels."""
        original = self._original
        hu = np.empty((slice_count, image_size, image_size), np.int16)
        for plane, position in zip(
            hu, np.linspace(0, len(original.hu) - 1.001, slice_count), strict=True
        ):
            upper, lower = original.hu[int(position) : int(position) + 2]
            plane[:] = cv2.resize(
                cv2.addWeighted(upper, 1 - position % 1, lower, position % 1, 0),
                (image_size, image_size),
            )
        return Scan(hu, original.affine @ np.diag([*np.divide(original.hu.shape, hu.shape), 1]))

    def get_path(self, file_format: str, slice_count: int, image_size: int = 512) -> Path:
        """Return the path of such a scan in `file_format`, writing it on first use."""
        path = (
            self._directory
            / f"{file_format} {slice_count} {image_size}{SUFFIXES.get(file_format, '')}"
        )
        if path.exists():
            return path
        if file_format == "Zip":
            shutil.make_archive(
                str(path.with_suffix("")), "zip", self.get_path("DICOM", slice_count)
            )
        elif file_format in SYNTAXES:
            write_dicom_series(
                self.create_scan(slice_count, image_size), path, syntax=SYNTAXES[file_format]
            )
        else:
            values, affine = reorient_scan(self.create_scan(slice_count, image_size), "LPS")
            affine[2, 1] += 0.25 * affine[1, 1] * (file_format == "Tilted NIfTI")
            write_nifti(path, values, affine)
        return path
