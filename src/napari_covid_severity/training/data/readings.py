"""Find the scans whose masks a site's readers corrected."""

import hashlib
from dataclasses import replace
from itertools import groupby

from tqdm import tqdm

from ...store.reading import Reading
from .case import Case
from .sources import read_case_scan


def attach_corrections(cases: list[Case], *, lung_window: bool) -> list[Case]:
    """Return the cases with their readings, and a hash of each reading's masks.

    Args:
        cases: Cases sorted by path. One that names no reading gets the one that the viewer saved.
        lung_window: As for `read_scan`.
    """
    updated_cases, progress = [], tqdm(cases, "readings", unit="case", leave=False, disable=None)
    for _, group in groupby(progress, lambda case: case.path):
        scan_cases = list(group)
        if scan_cases[0].support_key:
            updated_cases += scan_cases
            continue
        scan = read_case_scan(scan_cases[0], lung_window=lung_window)
        reading_path = next((case.reading for case in scan_cases if case.reading), None)
        reading = Reading.existing(scan, reading_path) if reading_path else Reading(scan)
        hashes = [
            hashlib.sha256(f"{index}".encode() + lungs.tobytes() + lesions.tobytes()).hexdigest()
            for index, lungs, lesions in reading.masks()
        ]
        corrections = hashlib.sha256(" ".join(hashes).encode()).hexdigest() if hashes else ""
        updated_cases += [
            replace(case, reading=reading.path, corrections=corrections) for case in scan_cases
        ]
    return updated_cases
