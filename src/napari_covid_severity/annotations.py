"""The reader's annotations of a scan: grades, fissure points, measurements and the report."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import NamedTuple

LEFT_OBLIQUE, RIGHT_OBLIQUE, HORIZONTAL = "left oblique", "right oblique", "right horizontal"
FISSURES = LEFT_OBLIQUE, RIGHT_OBLIQUE, HORIZONTAL
MEASUREMENT_KINDS = RULER, ELLIPSE = ("ruler", "ellipse")
CO_RADS = {
    0: "not interpretable",
    1: "very low suspicion",
    2: "low suspicion",
    3: "equivocal",
    4: "high suspicion",
    5: "very high suspicion",
    6: "proven by RT-PCR",
}
MAX_IMPRESSION_LENGTH = 10_000
MAX_KEY_IMAGES = 12


class FissurePoint(NamedTuple):
    """A voxel through which the reader has constrained one of `FISSURES` to pass."""

    fissure: str
    slice: int
    row: int
    column: int


class Measurement(NamedTuple):
    """A ruler between two voxel coordinates, or the ellipse inscribed in their bounding box."""

    kind: str  # one of MEASUREMENT_KINDS
    plane: int  # array axis normal to the image plane
    start: tuple[float, float, float]
    end: tuple[float, float, float]


class KeyImage(NamedTuple):
    """A slice that the reader selected for the report."""

    plane: int  # array axis normal to the image plane
    position: int  # index along that axis


class Signature(NamedTuple):
    """The record that `signing.sign` creates. It is serialized by position.

    A signature is retained after a later edit; `signing.is_signed` checks whether it is valid.
    """

    name: str
    time: str  # ISO 8601 with a UTC offset
    digest: str  # covers everything that was signed
    annotations_digest: str  # covers the reader's edits; verifiable from the reading file alone
    inputs_digest: str  # covers the inputs of the regional measurements
    metadata: str  # JSON: the measurements, warnings, effusion mask and provenance of the masks
    masks: str  # lung, lesion and lobe masks, encoded by `pack_masks`


@dataclass(frozen=True)
class Report:
    """The report fields that the reader enters."""

    impression: str = ""
    co_rads: int | None = None
    key_images: tuple[KeyImage, ...] = ()
    signature: Signature | None = None


@dataclass(frozen=True)
class Annotations:
    """Everything that the reader entered for a scan, except mask corrections.

    Attributes:
        grade: The reader's grade of the scan.
        labels: The reader's class label for each labelled slice index.
        clicks: Fissure points, oldest first.
        measures: Rulers and ellipses, oldest first.
        report: The report fields and the signature.
    """

    grade: str | None = None
    labels: Mapping[int, str] = field(default_factory=dict)
    clicks: tuple[FissurePoint, ...] = ()
    measures: tuple[Measurement, ...] = ()
    report: Report = Report()

    @property
    def moved_fissures(self) -> list[str]:
        """The fissures that have at least one point, in the order of `FISSURES`."""
        return [name for name in FISSURES if any(point.fissure == name for point in self.clicks)]


def parse_report(fields: Mapping[str, object], shape: tuple[int, ...]) -> Report:
    """Validate deserialized values and build a `Report`.

    Args:
        fields: A value for every field of `Report`.
        shape: Shape of `scan.hu`, which bounds the key image positions.

    Raises:
        ValueError: A field is unknown or invalid. The message never quotes a value, which may
            contain patient identifiers.
    """
    if unknown := fields.keys() - vars(Report()).keys():
        raise ValueError(f"a report has no field {min(unknown)}")
    impression, co_rads, keys = fields["impression"], fields["co_rads"], fields["key_images"]
    if not isinstance(impression, str) or len(impression) > MAX_IMPRESSION_LENGTH:
        raise ValueError(f"expected an impression of up to {MAX_IMPRESSION_LENGTH:,} characters")
    if co_rads not in (None, *CO_RADS):
        raise ValueError("expected a CO-RADS from 0 to 6")
    if not isinstance(keys, list | tuple) or len(keys) > MAX_KEY_IMAGES:
        raise ValueError(f"expected a list of up to {MAX_KEY_IMAGES} key images")
    category = next((number for number in CO_RADS if number == co_rads), None)  # a built-in int
    report = Report(impression, category, tuple(_parse_key_image(key, shape) for key in keys))
    match fields["signature"]:
        case None:
            return report
        case [*values] if [type(value) for value in values] == [str] * len(Signature._fields):
            return replace(report, signature=Signature._make(values))
    raise ValueError("expected a signature in the format that `sign` creates")


def _parse_key_image(value: object, shape: tuple[int, ...]) -> KeyImage:
    match value:
        case [plane, Integral() as index] if plane in (0, 1, 2):
            if 0 <= int(index) < shape[axis := (0, 1, 2).index(plane)]:
                return KeyImage(axis, int(index))
    raise ValueError(f"expected a key image inside the scan's shape {shape}")
