"""The masks and metadata stored in a signature, and the digests that detect later edits.

Predictions differ by a few voxels between computers, and by more between models. A signature
therefore stores the masks, lobes, measurements and quality warnings, and a signed reading is opened
with those. Signatures are persisted, so the input of each digest must never change.
"""

import hashlib
import json
from base64 import b64decode, b64encode
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np
from isal import isal_zlib as zlib
from numpy.typing import NDArray

from ..annotations import Annotations, Signature
from ..classification.grades import GRADES
from ..errors import StorageError
from ..segmentation.coverage import describe_missing_part
from ..segmentation.editor import SegmentationEditor
from ..segmentation.predictions import ScanPredictions
from ..segmentation.quality import QualityWarning, check_mask_quality

_LUNG_BITS, _LESION_BIT, _LOBE_SHIFT = 0b11, 0b100, 3
_WITHHELD_WARNING = QualityWarning("it failed a quality check when it was signed", [], True)


class SignatureMetadata(TypedDict):
    """The JSON object in `Signature.metadata`. Its keys and their order are a stored format."""

    model: Sequence[str]  # name and hash
    corrected: list[int]  # slice indices
    checks: list[int]  # from `compute_slice_checksums`
    guessed: list[list[float]]  # `ScanPredictions.inferred_pixels`
    measured: dict[str, Any]  # from `Regions.to_dict`
    # Signatures of early releases lack the following keys.
    effusion: NotRequired[dict[str, str] | None]  # from `pack_effusion`; None if not assessed
    pleural_air: NotRequired[list[list[float]]]  # `ScanPredictions.pleural_air_pixels`
    incomplete_reason: NotRequired[str | None]  # `Result.incomplete_reason`
    warnings: NotRequired[list[tuple[str, list[int], bool]]]  # leading fields of `QualityWarning`


class SignedAssessment(NamedTuple):
    """The attributes of `Result` that a later model or quality check could otherwise change."""

    mask_grade: str | None
    incomplete_reason: str | None
    concerns: list[QualityWarning]


def parse_metadata(signature: Signature) -> SignatureMetadata:
    """Deserialize the metadata of `signature`."""
    return json.loads(signature.metadata)


def compute_digest(*values: object) -> str:
    """Return the truncated SHA-256 of JSON-serializable `values`."""
    return hashlib.sha256(json.dumps(values, default=int).encode()).hexdigest()[:32]


def compute_annotations_digest(annotations: Annotations, corrections: Mapping[int, int]) -> str:
    """Compute the digest of everything that the reader entered.

    Args:
        annotations: The reader's annotations. Any signature in them is ignored.
        corrections: The mask checksum of each corrected slice, by index.
    """
    report = annotations.report
    measures = {(kind, axis, *map(float, (*a, *b))) for kind, axis, a, b in annotations.measures}
    unordered = corrections.items(), annotations.labels.items(), annotations.clicks, measures
    fields = report.impression, report.co_rads, report.key_images
    return compute_digest(annotations.grade, *map(sorted, unordered), *fields)


def compute_slice_checksums(predictions: ScanPredictions) -> list[int]:
    """Return the CRC-32 of the lung and lesion masks of each slice of `predictions`."""
    masks = map(predictions.get_masks, range(len(predictions.scan.hu)))
    return [zlib.crc32(lesions, zlib.crc32(lungs)) for lungs, lesions in masks]


def compute_signature_digests(
    predictions: ScanPredictions, annotations: Annotations, mask_grade: str | None
) -> tuple[str, str]:
    """Return both digests of `predictions`, `annotations` and `mask_grade`."""
    checksums = compute_slice_checksums(predictions)
    corrections = {n: checksums[n] for n in np.flatnonzero(predictions.corrected).tolist()}
    inputs_digest = _compute_inputs_digests(predictions, annotations, checksums)[mask_grade]
    return compute_annotations_digest(annotations, corrections), inputs_digest


def _compute_inputs_digests(
    predictions: ScanPredictions, annotations: Annotations, checksums: list[int]
) -> dict[str | None, str]:
    """Return the inputs digest for each possible `mask_grade`, given the slice `checksums`."""
    scan, indices = predictions.scan, np.flatnonzero(predictions.effusion_pixels.any(axis=1))
    grid = scan.fingerprint, [round(mm, 3) for mm in scan.spacing]
    inputs = grid, checksums, sorted(annotations.clicks), annotations.grade
    # Without effusion this adds no input, as the signatures of early releases require.
    effusion = [(n, zlib.crc32(predictions.effusion_volume[n])) for n in indices.tolist()]
    return {grade: compute_digest(*inputs, grade, *effusion) for grade in (*GRADES, None)}


def load_signed_assessment(
    predictions: ScanPredictions, annotations: Annotations
) -> SignedAssessment | None:
    """Return the assessment signed in `annotations`, or None unless it is of `predictions`."""
    signature = annotations.report.signature
    if not (signature and predictions.complete):
        return None
    # The grade is stored only as an input of the digest.
    digests = _compute_inputs_digests(
        predictions, annotations, compute_slice_checksums(predictions)
    )
    if not (grades := [grade for grade in digests if digests[grade] == signature.inputs_digest]):
        return None
    if "warnings" not in (metadata := parse_metadata(signature)):
        return _reconstruct_assessment(predictions, grades[0])
    concerns = [QualityWarning(*fields) for fields in metadata["warnings"]]
    return SignedAssessment(grades[0], metadata["incomplete_reason"], concerns)


def _reconstruct_assessment(predictions: ScanPredictions, grade: str | None) -> SignedAssessment:
    """Repeat the checks of the releases that stored no warnings, consistently with `grade`."""
    if grade is None and (reason := describe_missing_part(predictions, check_width=False)):
        return SignedAssessment(None, reason, [])
    without_metal = replace(predictions, has_metal=np.zeros_like(predictions.has_metal))
    concerns = list(check_mask_quality(without_metal))
    if grade:
        concerns = [warning._replace(withholds_grade=False) for warning in concerns]
    elif not any(warning.withholds_grade for warning in concerns):
        concerns.append(_WITHHELD_WARNING)
    return SignedAssessment(grade, None, concerns)


def get_mask_model(predictions: ScanPredictions, annotations: Annotations) -> tuple[str, str]:
    """Return the name and hash of the model behind `predictions`, as signed in `annotations`."""
    if signature := annotations.report.signature:
        metadata = parse_metadata(signature)
        differs = np.not_equal(metadata["checks"], compute_slice_checksums(predictions))
        if {*np.flatnonzero(differs & ~predictions.corrected).tolist()} <= {*metadata["corrected"]}:
            name, model_hash = metadata["model"]
            return name, model_hash
    return predictions.model.settings.name, predictions.model.hash


def pack_masks(predictions: ScanPredictions, lobes: NDArray[np.uint8] | None) -> str:
    """Encode masks as one byte per voxel, deflated and in Base64.

    Args:
        predictions: Supplies the lung and lesion masks.
        lobes: Lobe labels with the shape of the scan, if there are any.
    """
    stream, chunks = zlib.compressobj(1), []
    for index in range(len(predictions.scan.hu)):
        lungs, lesions = predictions.get_masks(index)
        bits = lungs & _LUNG_BITS | (lesions > 0) * np.uint8(_LESION_BIT)
        bits = bits if lobes is None else bits | lobes[index] << _LOBE_SHIFT
        chunks.append(stream.compress(bits))
    return b64encode(b"".join([*chunks, stream.flush()])).decode()


def pack_effusion(predictions: ScanPredictions) -> dict[str, str]:
    """Encode the nonempty effusion slices of `predictions` by index, deflated and in Base64.

    Effusion under painted lung is included, so that undoing the correction restores it.
    """
    planes = ((n, predictions.effusion_volume[n]) for n in range(len(predictions.scan.hu)))
    return {
        str(index): b64encode(zlib.compress(plane.tobytes(), 1)).decode()
        for index, plane in planes
        if plane.any()
    }


def unpack_signed_lobes(signature: Signature, shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """Decode the lobe labels in `signature`, for a scan of the given `shape`."""
    lobes = np.empty(shape, np.uint8)
    for index, bits in enumerate(_unpack_slices(signature, shape)):
        lobes[index] = bits >> _LOBE_SHIFT
    return lobes


def restore_signed_masks(editor: SegmentationEditor, annotations: Annotations) -> None:
    """Replace the predicted masks and pleural findings by the signed ones. Corrections stay.

    Args:
        editor: Owner of the masks. It is left unchanged until inference is complete.
        annotations: Supplies the signature, if there is one.
    """
    predictions = editor.predictions
    if not (predictions.complete and (signature := annotations.report.signature)):
        return
    metadata, masks, inferred_pixels = parse_metadata(signature), {}, {}
    shape = predictions.scan.hu.shape
    for index, bits in enumerate(_unpack_slices(signature, shape)):
        if index not in metadata["corrected"]:
            inferred_pixels[index] = metadata["guessed"][index]
            signed = bits & _LUNG_BITS, (bits & _LESION_BIT > 0).view(np.uint8)
            if not np.array_equal(signed, predictions.get_masks(index)):
                masks[index] = signed
    editor.restore_masks(masks, inferred_pixels)
    effusion = np.zeros(shape, np.uint8)
    for key, data in (metadata.get("effusion") or {}).items():
        plane = np.frombuffer(zlib.decompress(b64decode(data)), np.uint8)
        effusion[int(key)] = plane.reshape(shape[1:])
    pleural_air_pixels = np.array(metadata.get("pleural_air", np.zeros((shape[0], 2))), float)
    editor.restore_pleural_space(effusion, pleural_air_pixels)


def _unpack_slices(signature: Signature, shape: tuple[int, ...]) -> Iterator[NDArray[np.uint8]]:
    stream, pending = zlib.decompressobj(), b64decode(signature.masks)
    for _ in range(shape[0]):
        data, pending = stream.decompress(pending, shape[1] * shape[2]), stream.unconsumed_tail
        if len(data) < shape[1] * shape[2]:
            raise StorageError(f"The signed masks in the reading do not fit this scan's {shape}.")
        yield np.frombuffer(data, np.uint8).reshape(shape[1:])
