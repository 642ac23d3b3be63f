"""File format detection by extension and magic bytes. It imports no format library."""

import re
from enum import Enum

from .errors import ScanError


class Format(Enum):
    """The supported formats other than DICOM. Each value lists the format's extensions."""

    NIFTI = (".nii", ".nii.gz", ".hdr", ".img", ".hdr.gz", ".img.gz")
    NRRD = (".nrrd", ".nhdr")
    METAIMAGE = (".mha", ".mhd")
    TIFF = (".tif", ".tiff")
    IMAGE = (".png", ".jpg", ".jpeg", ".bmp")


IMAGE_FORMATS = (Format.TIFF, Format.IMAGE)
RAW_EXTENSIONS = (".raw", ".zraw", ".raw.gz")
VIDEO_EXTENSIONS = (".mp4", ".m4v", ".avi", ".mov", ".mkv", ".wmv", ".mpg", ".mpeg", ".webm")
UNSUPPORTED_IMAGE_EXTENSIONS = (".gif", ".webp", ".heic", ".avif", ".jp2")

_MAGIC_BYTES = {
    Format.NRRD: (b"NRRD000",),
    Format.TIFF: (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
    Format.IMAGE: (b"\x89PNG", b"\xff\xd8\xff"),
}
_USE_DICOM = "Open the original DICOM files"
_CONVERT = f"{_USE_DICOM}, or convert it to NIfTI with its spacing and orientation"
_EXTRACT = "Extract it, and open the folder"
_COMPRESSED_EXTENSIONS = (".nrrd.gz", ".mha.gz", ".nii.bz2", ".nii.xz", ".nii.zst")
# Unsupported formats that may contain a scan: (extensions, description, advice).
_UNSUPPORTED_SCANS = (
    ((".npy", ".npz"), "a NumPy array", _CONVERT),
    ((".mat",), "a MATLAB file", _CONVERT),
    ((".h5", ".hdf5"), "an HDF5 file", _CONVERT),
    ((".mnc", ".mnc.gz"), "a MINC file", _CONVERT),
    ((".mgh", ".mgz"), "a FreeSurfer volume", _CONVERT),
    ((".gipl", ".gipl.gz"), "a GIPL volume", _CONVERT),
    ((".vtk", ".vti"), "a VTK file", _CONVERT),
    ((".mrb",), "a 3D Slicer scene", "Save its volume as NRRD"),
    (RAW_EXTENSIONS, "raw voxels", "Open the .mhd or .nhdr header that goes with them"),
    (_COMPRESSED_EXTENSIONS, "a compressed volume", "Decompress it"),
    ((".rar",), "a RAR archive", _EXTRACT),
    ((".7z",), "a 7z archive", _EXTRACT),
    ((".iso",), "a disc image", "Mount it, and open the disc"),
    (VIDEO_EXTENSIONS, "a video", _USE_DICOM),
    (UNSUPPORTED_IMAGE_EXTENSIONS, "a GIF, WebP, HEIC, AVIF or JP2 image", "Save it as PNG"),
)
_DOCUMENTS = (
    ((".pdf",), "a PDF document", _USE_DICOM),
    ((".doc", ".docx", ".ppt", ".pptx"), "an Office document", _USE_DICOM),
    ((".csv", ".tsv", ".xls", ".xlsx", ".ods"), "a table", "Give a list of scans with --cohort"),
)
_UNSUPPORTED_MAGIC = {b"\x93NUMPY": ".npy", b"Rar!": ".rar", b"7z\xbc\xaf": ".7z", b"%PDF-": ".pdf"}
UNSUPPORTED_EXTENSIONS = tuple(extension for entry in _UNSUPPORTED_SCANS for extension in entry[0])
SUPPORTED_EXTENSIONS = tuple(extension for entry in Format for extension in entry.value)


def detect_format(name: str, prefix: bytes = b"") -> Format | None:
    """Return a file's format, or None if it is not a `Format`.

    Args:
        name: File name.
        prefix: The file's first bytes. They override `name` except for NIfTI, since the data file
            of a pair can start with any bytes.
    """
    by_name = next((entry for entry in Format if name.lower().endswith(entry.value)), None)
    by_magic = (entry for entry, magic in _MAGIC_BYTES.items() if prefix.startswith(magic))
    return by_name if by_name is Format.NIFTI else next(by_magic, by_name)


def make_unsupported_format_error(
    name: str, prefix: bytes = b"", subject: str = "This is"
) -> ScanError | None:
    """Build the error for a recognised but unsupported format, or return None.

    Args:
        name: File name.
        prefix: The file's first bytes, which override `name`.
        subject: Start of the message.
    """
    name = next((_UNSUPPORTED_MAGIC[m] for m in _UNSUPPORTED_MAGIC if prefix.startswith(m)), name)
    for extensions, description, advice in (*_UNSUPPORTED_SCANS, *_DOCUMENTS):
        if name.lower().endswith(extensions):
            return ScanError(f"{subject} {description}, which cannot be read as a scan. {advice}.")
    return None


def get_stem(name: str) -> str:
    """Return the file `name` without its extension and any compression suffix.

    >>> get_stem("ann.v2.nii.gz"), get_stem("ann.tar.xz"), get_stem("ann.NRRD")
    ('ann.v2', 'ann', 'ann')
    """
    return re.sub(r"\.\w+(\.(gz|bz2|xz|zst))?$", "", name, count=1, flags=re.IGNORECASE)
