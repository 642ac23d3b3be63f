"""Loaders for the labelled public CT data of the bundled model, split by patient."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from napari_covid_severity.scan import LUNG_WINDOW, Scan

VALIDATION_FOLD = "4"
VALIDATION_VOLUMES = {"corona002", "corona008", "radiopaedia27", "lidc0003", "lung1-003"}
VALIDATION_OTHERS = {"lidc0314", "lungdx1", "interobs05", "cptac-pda189", "sts013"}
_VALIDATION_SUFFIXES = ("4", "9")
_CONSOLIDATION_LABEL, _EFFUSION_LABEL = 2, 3


@dataclass(frozen=True)
class PercentSlice:
    """A slice with radiologists' estimate of the percent of its lung that is involved."""

    hu: NDArray[np.int16]
    patient: str
    percent: float


@dataclass(frozen=True)
class ClassSlice:
    """A slice without masks, whose 8-bit values are interpreted as the lung window."""

    hu: NDArray[np.int16]
    patient: str


@dataclass(frozen=True)
class MaskedStack:
    """Slices from head to foot. A mask is None if the source has no ground truth for it."""

    name: str
    patient: str
    hu: NDArray[np.int16]
    lungs: NDArray[np.uint8] | None
    lesions: NDArray[np.bool_] | None
    spacing: tuple[float, ...] = (1, 1, 1)
    consolidation: NDArray[np.bool_] | None = None
    effusion: NDArray[np.bool_] | None = None
    tumour: NDArray[np.bool_] | None = None
    is_calibrated: bool = False  # False if the HU were derived from an 8-bit image
    lungs_shown: str = "whole"  # "whole", "part" or "none"


def create_scan(hu: NDArray, spacing: Sequence[float] | None = None) -> Scan:
    """Wrap an array in a `Scan`.

    Args:
        hu: Array of shape (slices, rows, columns), towards inferior, posterior and left.
        spacing: Voxel size in mm along those axes, or None if it is unknown.
    """
    slice_mm, row_mm, column_mm = spacing or (1, 1, 1)
    affine = np.array(
        [[0, 0, -column_mm, 0], [0, -row_mm, 0, 0], [-slice_mm, 0, 0, 0], [0, 0, 0, 1.0]]
    )
    return Scan(hu, affine, spacing_known=spacing is not None)


def load_percent_slices(data_directory: Path, *, validation: bool) -> list[PercentSlice]:
    """Load the `validation` or training split of `percent/` in `data_directory`."""
    directory = data_directory / "percent"
    return [
        PercentSlice(_load_hu(directory / row["image"]), row["patient"], float(row["percent"]))
        for row in _read_rows(directory / "labels.csv")
        if (row["fold"] == VALIDATION_FOLD) == validation
    ]


def load_class_slices(
    data_directory: Path, classes: Sequence[str], *, validation: bool
) -> list[ClassSlice]:
    """Load the slices of `classes` in the `validation` or training split of `classes/`."""
    directory = data_directory / "classes"
    return [
        ClassSlice(_load_hu(directory / row["image"]), row["patient"])
        for row in _read_rows(directory / "labels.csv")
        if row["class"] in classes and row["patient"].endswith(_VALIDATION_SUFFIXES) == validation
    ]


def load_volumes(data_directory: Path, *, validation: bool) -> list[MaskedStack]:
    """Load the `validation` or training split of `volumes/` in `data_directory`."""
    directory, stacks = data_directory / "volumes", []
    for row in _read_rows(directory / "cases.csv"):
        if (row["patient"] in VALIDATION_VOLUMES) != validation:
            continue
        values, spacing = _load_volume(directory / row["ct"])
        is_calibrated = row["values"] != "lung-window"
        hu = values.astype(np.int16) if is_calibrated else convert_to_hu(values)
        lungs = _load_volume(directory / row["lung"])[0].astype(np.uint8) if row["lung"] else None
        lesions = _load_volume(directory / row["lesion"])[0] > 0 if row["lesion"] else None
        tumour_path = directory / f"{row['case']}_tumour.nii.gz"
        stacks.append(
            MaskedStack(
                *(row["case"], row["patient"], hu, lungs, lesions, spacing),
                tumour=_load_volume(tumour_path)[0] > 0 if tumour_path.exists() else None,
                is_calibrated=is_calibrated,
            )
        )
    return stacks


def load_other_volumes(data_directory: Path, *, validation: bool) -> list[MaskedStack]:
    """Load the `validation` or training split of `others/`: no COVID-19 and no masks."""
    directory, stacks = data_directory / "others", []
    for row in _read_rows(directory / "cases.csv"):
        if (row["patient"] in VALIDATION_OTHERS) == validation:
            values, spacing = _load_volume(directory / row["ct"])
            stacks.append(
                MaskedStack(
                    *(row["case"], row["patient"], values.astype(np.int16), None, None, spacing),
                    is_calibrated=True,
                    lungs_shown=row["lungs_shown"],
                )
            )
    return stacks


def load_lobe_masks(
    data_directory: Path, *, validation: bool
) -> list[tuple[NDArray[np.uint8], tuple[float, ...]]]:
    """Load each patient's lobe labels and spacing from the `validation` or training split."""
    paths = [
        path
        for path in sorted((data_directory / "lobes").glob("*_lobes.nii.gz"))
        if path.name.split("_")[0].endswith(_VALIDATION_SUFFIXES) == validation
    ]
    return [(lobes.astype(np.uint8), spacing) for lobes, spacing in map(_load_volume, paths)]


def load_masked_slices(data_directory: Path, *, validation: bool) -> list[MaskedStack]:
    """Load the `validation` or training split of `slices/`, as stacks of one slice."""
    directory, stacks = data_directory / "slices", []
    for row in _read_rows(directory / "labels.csv"):
        if row["patient"].endswith(_VALIDATION_SUFFIXES) != validation:
            continue
        labels, lung = (_load_image(directory / row[key])[None] for key in ("lesion", "lung"))
        effusion = labels == _EFFUSION_LABEL
        lesions = (labels > 0) & ~effusion
        lungs = (((lung > 0) | lesions) & ~effusion).astype(np.uint8)
        hu = _load_hu(directory / row["image"])[None]
        stacks.append(
            MaskedStack(
                *(row["image"], row["patient"], hu, lungs, lesions),
                consolidation=labels == _CONSOLIDATION_LABEL,
                effusion=effusion,
            )
        )
    return stacks


def convert_to_hu(grey: NDArray) -> NDArray[np.int16]:
    """Map `grey`, in 0..255, linearly to the lung window."""
    return np.rint(np.interp(grey, (0, 255), LUNG_WINDOW)).astype(np.int16)


def _read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def _load_image(path: Path) -> NDArray[np.uint8]:
    with Image.open(path) as image:
        return np.asarray(image.convert("L"))


def _load_hu(path: Path) -> NDArray[np.int16]:
    return convert_to_hu(np.arange(256))[_load_image(path)]


def _load_volume(path: Path) -> tuple[NDArray, tuple[float, ...]]:
    image = nib.as_closest_canonical(nib.load(path))
    values = np.ascontiguousarray(np.asarray(image.dataobj)[::-1, ::-1, ::-1].T)
    return values, tuple(float(mm) for mm in image.header.get_zooms()[::-1])
