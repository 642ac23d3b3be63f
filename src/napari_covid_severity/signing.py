"""Editing and signing a report, and verifying that it is unchanged since it was signed."""

import json
from dataclasses import replace
from datetime import datetime

import numpy as np

from .annotations import Report, Signature, parse_report
from .errors import ExportError
from .measurement.regions import Regions, measure_regions
from .results.result import Result
from .results.signature import (
    SignatureMetadata,
    compute_digest,
    compute_slice_checksums,
    get_mask_model,
    pack_effusion,
    pack_masks,
    parse_metadata,
)

MAX_NAME_LENGTH = 60  # a DICOM person name is limited to 64 characters


def sign(
    result: Result, name: str, *, regions: Regions | None = None, time: datetime | None = None
) -> Result:
    """Return a copy of a result with its report signed. `Reading.keep` saves it.

    The signature records who approved what. It is not a cryptographic signature.

    Args:
        result: A completed analysis.
        name: The signer's name, of up to 60 characters.
        regions: The measurements to sign. Pass them if they come from an external lobe mask.
        time: Time of signing, by default now. A naive time is taken as local.

    Raises:
        ExportError: `name` is empty or too long, or the analysis is incomplete.

    >>> from napari_covid_severity.scan.sample import synthetic_scan
    >>> sign(analyse(synthetic_scan()), "A. Roe").opinion.report.signature.name
    'A. Roe'
    """
    name, predictions = " ".join(name.split()), result.predictions
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise ExportError(f"To sign, give your name, in up to {MAX_NAME_LENGTH} characters.")
    if not predictions.complete:
        raise ExportError("The analysis is not finished. Wait for it, then sign.")
    regions = regions or measure_regions(result)
    metadata = SignatureMetadata(
        model=get_mask_model(predictions, result.opinion),
        corrected=np.flatnonzero(predictions.corrected).tolist(),
        checks=compute_slice_checksums(predictions),
        guessed=predictions.inferred_pixels.tolist(),
        measured=regions.to_dict(),
        effusion=pack_effusion(predictions) if result.is_effusion_assessed else None,
        pleural_air=predictions.pleural_air_pixels.tolist(),
        incomplete_reason=result.incomplete_reason,
        warnings=[(item.text, item.slices, item.withholds_grade) for item in result.concerns],
    )
    time = time or datetime.now()
    timestamp = (time if time.tzinfo else time.astimezone()).isoformat(timespec="seconds")
    payload = json.dumps(metadata), pack_masks(predictions, regions.lobes)
    signature = _update_digests(Signature(name, timestamp, "", "", "", *payload), result)
    return with_report(result, signature=signature)


def is_signed(result: Result, regions: Regions | None = None) -> bool:
    """Return whether the report is signed and unchanged since.

    Args:
        result: The result to verify.
        regions: The current measurements. Pass them if they come from an external lobe mask.

    >>> from napari_covid_severity.scan.sample import synthetic_scan
    >>> signed = sign(analyse(synthetic_scan()), "A. Roe")
    >>> is_signed(signed), is_signed(with_report(signed, co_rads=5))
    (True, False)
    """
    return get_valid_signature(result, regions) is not None


def get_valid_signature(result: Result, regions: Regions | None = None) -> Signature | None:
    """Return the signature if `is_signed(result, regions)`, or None for a preliminary report."""
    signature = result.opinion.report.signature
    if signature is None or not result.predictions.complete:
        return None
    if regions and regions != Regions.from_dict(parse_metadata(signature)["measured"]):
        return None
    return signature if _update_digests(signature, result) == signature else None


def with_report(result: Result, **changes: object) -> Result:
    """Return a copy of a result with different report fields.

    Args:
        result: The result to copy.
        **changes: New values of `impression`, `co_rads` or `key_images`. A key image is a pair
            of a plane (0 for axial) and an index along that axis of `Scan.hu`.

    Raises:
        ExportError: A field is unknown or invalid.

    >>> from napari_covid_severity.scan.sample import synthetic_scan
    >>> with_report(analyse(synthetic_scan()), key_images=[(0, 9)]).opinion.report.key_images
    (KeyImage(plane=0, position=9),)
    """
    try:
        report = parse_report(vars(result.opinion.report) | changes, result.scan.hu.shape)
    except (TypeError, ValueError) as error:
        raise ExportError(f"Cannot put that in the report: {error}.") from error
    return replace(result, opinion=replace(result.opinion, report=report))


def invalidate_signature(report: Report) -> Report:
    """Make `report` preliminary after a change that no reading records. Signed masks are kept."""
    if report.signature is None:
        return report
    signature = report.signature._replace(digest="", annotations_digest="", inputs_digest="")
    return replace(report, signature=signature)


def anonymize_report(result: Result) -> Report:
    """Return the report of `result` without impression, signer and time, still signed if it was."""
    anonymous = with_report(result, impression="")
    if signature := result.opinion.report.signature:
        signature = signature._replace(name="", time="", digest="")
        signature = _update_digests(signature, anonymous) if is_signed(result) else signature
    return replace(anonymous.opinion.report, signature=signature)


def _update_digests(signature: Signature, result: Result) -> Signature:
    (annotations, inputs), exam = result.compute_digests(), result.scan.exam
    signed = signature.name, signature.time, annotations, inputs, signature.metadata
    digest = compute_digest(*signed, exam.patient_id, exam.study_uid)
    return signature._replace(digest=digest, annotations_digest=annotations, inputs_digest=inputs)
