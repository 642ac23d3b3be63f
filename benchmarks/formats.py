"""Time reading the formats other than DICOM and NIfTI."""

from functools import partial
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from napari_covid_severity import Result, read_scan
from tests.scan.builders import reorient_scan
from tests.scan.itk_files import write_itk

from .timing import Cases


def create_cases(result: Result, work_directory: Path) -> Cases:
    """Write the scan of `result` to `work_directory` in each format, and return its readers."""
    values, affine = reorient_scan(result.scan, "LPS")
    paths = {
        "NRRD, gzip": write_itk(work_directory / "a.nrrd", values, affine, compressed=True),
        "MetaImage, plain": write_itk(work_directory / "a.mhd", values, affine),
        "TIFF stack": work_directory / "a.tif",
        "16-bit PNG files": work_directory / "images",
    }
    tifffile.imwrite(paths["TIFF stack"], result.scan.hu)
    paths["16-bit PNG files"].mkdir()
    for number, plane in enumerate(result.scan.hu):
        image = Image.fromarray((plane + 1024).clip(0).astype(np.uint16))
        image.save(paths["16-bit PNG files"] / f"{number}.png", compress_level=1)
    return {name: partial(read_scan, path, intercept=-1024) for name, path in paths.items()}
