"""Tiny data sets of synthetic chests."""

from functools import cache
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from PIL import Image

from napari_covid_severity.model.preprocessing import apply_lung_window
from napari_covid_severity.scan.sample import generate_chest

SHAPE = (20, 128, 128)
AFFINE = np.array([[0, 0, -3, 190], [0, -3, 0, 190], [-15, 0, 0, 0], [0, 0, 0, 1.0]])
INVOLVED_FRACTIONS = {"CT-0": 0, "CT-1": 0.12, "CT-2": 0.38, "CT-4": 0.85}


def pytest_ignore_collect(config):
    """These modules import torch, which the process that runs the viewer's tests must not."""
    return config.option.markexpr == "viewer" or None


@cache
def _get_chest(fraction: float, seed: int):
    return generate_chest(SHAPE, fraction, fraction, seed)


@pytest.fixture(scope="session")
def chest():
    """Maps an involved fraction and a seed to HU, lungs and lesions."""
    return _get_chest


@pytest.fixture(scope="session")
def save_volume():
    def save(path: Path, volume) -> Path:
        path.parent.mkdir(parents=True, exist_ok=True)
        nib.save(nib.Nifti1Image(volume.astype(np.int16), AFFINE), path)
        return path

    return save


@pytest.fixture(scope="session")
def slice_table(tmp_path_factory) -> Path:
    """Four slices from each of four patients a grade. Fold 3 is one patient of each grade."""
    directory, lines = tmp_path_factory.mktemp("slices"), ["image,patient,fold,grade"]
    for n, (grade, fraction) in enumerate(INVOLVED_FRACTIONS.items()):
        for fold in range(4):
            patient = 4 * n + fold
            for index in range(7, 11):
                name = f"{patient}_{index}.png"
                grey = apply_lung_window(_get_chest(fraction, patient)[0][index]).astype(np.uint8)
                Image.fromarray(grey).save(directory / name)
                lines.append(f"{name},{patient},{fold},{grade}")
    (directory / "labels.csv").write_text("\n".join(lines))
    return directory / "labels.csv"


@pytest.fixture(scope="session")
def train():
    """Run a recipe of `covid-severity train` in this process, and return its exit status."""
    from napari_covid_severity.cli import main

    return lambda *arguments: main(["train", *map(str, arguments)])
