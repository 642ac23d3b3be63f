"""Parsing and sanitizing of NRRD and MetaImage text headers, without importing SimpleITK."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

from ..errors import ScanError, make_corruption_error, translate_parser_errors
from ..files import SourceFile
from ..formats import Format

MAX_HEADER_BYTES = 2**20
ITK_SUBJECTS = {Format.NRRD: "The NRRD file", Format.METAIMAGE: "The MetaImage file"}
_DATA_FILE_KEYS = ("datafile", "elementdatafile")
_FIELD = re.compile(r"(\w[\w ]*?)\s*(:=|:|=)\s*(.*)")
_SAFE_LINE = re.compile(r'[\w ]+: [\w\t "(),+.-]+', re.ASCII)
_NRRD_GEOMETRY_KEYS = {"space", "spacedirections", "spaceorigin", "spacings"}
_ANATOMICAL = re.compile(r"(right|left)-(anterior|posterior)-superior|RAS|LAS|LPS", re.IGNORECASE)
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?"
_FLAG = "(?i:true|false|0|1)"
# The MetaImage fields passed to ITK, as (pattern, rank). Each has NDims ** rank values.
_METAIMAGE_FIELDS = {
    "DimSize": (r"\d+", 1),
    **dict.fromkeys(("ElementSpacing", "ElementSize"), (_NUMBER, 1)),
    **dict.fromkeys(("Offset", "Position", "Origin"), (_NUMBER, 1)),
    **dict.fromkeys(("TransformMatrix", "Rotation", "Orientation"), (_NUMBER, 2)),
    **dict.fromkeys(("BinaryData", "BinaryDataByteOrderMSB", "ElementByteOrderMSB"), (_FLAG, 0)),
    "HeaderSize": (r"-1|\d{1,9}", 0),
    "ElementType": ("MET_(U?(CHAR|SHORT|INT|LONG|LONG_LONG)|FLOAT|DOUBLE)", 0),
}


@dataclass(frozen=True)
class ItkHeader:
    """A parsed NRRD or MetaImage header.

    Attributes:
        file_format: `Format.NRRD` or `Format.METAIMAGE`.
        fields: Field values other than the data file, keyed by lower-case name without spaces.
        lines: The original line of each entry in `fields`.
        metadata: NRRD key/value pairs, such as 3D Slicer's segment names.
        data_file: Name of the separate data file, or None if the voxels follow the header.
        byte_count: Length of the header.
    """

    file_format: Format
    fields: dict[str, str]
    lines: dict[str, str]
    metadata: dict[str, str]
    data_file: str | None
    byte_count: int

    @property
    def subject(self) -> str:
        """The start of an error message about this file."""
        return ITK_SUBJECTS[self.file_format]

    @property
    def sizes(self) -> list[int]:
        """The length of each of the 2 to 5 axes."""
        text = self.fields.get("sizes" if self.file_format is Format.NRRD else "dimsize", "")
        if not 2 <= len(text.split()) <= 5 or min(sizes := [*map(int, text.split())]) < 1:
            raise make_corruption_error(self.subject)
        return sizes

    @property
    def anatomical_space(self) -> str | None:
        """A NRRD file's `space` as an orientation code, or None if it is not anatomical."""
        space = self.fields.get("space", "").upper()
        if self.file_format is not Format.NRRD or not _ANATOMICAL.fullmatch(space):
            return None
        return "".join(word[0] for word in space.split("-")) if "-" in space else space

    @property
    def is_compressed(self) -> bool:
        """Whether the voxels are compressed with gzip or zlib."""
        if self.file_format is Format.METAIMAGE:
            return self.fields.get("compresseddata", "").lower() in ("true", "1")
        if (encoding := self.fields.get("encoding", "").lower()).startswith("bz"):
            raise ScanError("The NRRD file uses bzip2. Save it with gzip, or uncompressed.")
        return encoding in ("gzip", "gz")

    def sanitize(self, data_file: str) -> bytes:
        """Return a header for uncompressed voxels in `data_file` that can name no other file."""
        if self.file_format is Format.METAIMAGE:
            lines = [*self._iter_metaimage_lines(), f"ElementDataFile = {data_file}"]
        else:
            by_key = self.lines | ({"encoding": "encoding: raw"} if self.is_compressed else {})
            if self.anatomical_space:  # prevent ITK's conversion: some releases mirror LAS
                by_key["space"] = "space: LPS"
            geometry_lines = (by_key[key] for key in by_key.keys() & _NRRD_GEOMETRY_KEYS)
            if not all(map(_SAFE_LINE.fullmatch, geometry_lines)):  # ITK would use a default
                raise make_corruption_error(self.subject)
            lines = ["NRRD0005", *filter(_SAFE_LINE.fullmatch, by_key.values())]
            lines.append(f"data file: {data_file}")
        return "\n".join([*lines, ""]).encode()

    def _iter_metaimage_lines(self) -> Iterator[str]:
        yield f"NDims = {(ndim := len(self.sizes))}"
        for name, (pattern, rank) in _METAIMAGE_FIELDS.items():
            if (value := self.fields.get(name.lower())) is None and name != "ElementType":
                continue
            tokens = (value or "").split()
            if [bool(re.fullmatch(pattern, t, re.ASCII)) for t in tokens] != [True] * ndim**rank:
                raise make_corruption_error(self.subject)
            yield f"{name} = {' '.join(tokens)}"


def read_itk_header(file: SourceFile, file_format: Format) -> ItkHeader:
    """Parse the header at the start of `file`, whose `file_format` is NRRD or MetaImage."""
    fields, lines, metadata, data_file = {}, {}, {}, None
    with translate_parser_errors(ITK_SUBJECTS[file_format]), file.open() as stream:
        for line in _iter_lines(stream, file_format):
            if not (match := _FIELD.fullmatch(line)):
                continue
            name, separator, value = match.groups()
            if separator == ":=":
                metadata[name] = value
            elif (key := name.replace(" ", "").lower()) not in _DATA_FILE_KEYS:
                fields[key], lines[key] = value, line
            else:
                data_file = value
                if file_format is Format.METAIMAGE:  # ElementDataFile is the last field
                    data_file = None if value.upper() == "LOCAL" else value
                    break
        return ItkHeader(file_format, fields, lines, metadata, data_file, stream.tell())


def _iter_lines(stream: BinaryIO, file_format: Format) -> Iterator[str]:
    if file_format is Format.NRRD and not stream.readline(20).startswith(b"NRRD"):
        raise ScanError("This is not a NRRD file, despite its name. It may be damaged.")
    while line := stream.readline(MAX_HEADER_BYTES):
        if stream.tell() > MAX_HEADER_BYTES:
            raise make_corruption_error(ITK_SUBJECTS[file_format])
        if not line.strip() and file_format is Format.NRRD:
            return
        yield line.decode(errors="replace").strip()
