"""Format 2 added masks, fissure points and checksums, which every upgrade must preserve."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from napari_covid_severity import Reading, SupportSet, analyse, read_scan
from napari_covid_severity.annotations import Annotations, Measurement

FORMAT_2 = Path(__file__).with_name("format-2")
ANNOTATIONS = Annotations("CT-2", {2: "CT-1"}, clicks=(("left oblique", 3, 20, 40),))
MASKS = np.zeros((2, 48, 56), np.uint8)
MASKS[0, 10:30, 8:24], MASKS[0, 12:30, 32:48], MASKS[1, 20:30, 8:16] = 1, 2, 1


@pytest.fixture(scope="module")
def chest():
    return read_scan(FORMAT_2.with_name("format-1") / "chest.nii.gz")


@pytest.fixture
def support(tmp_path):
    return SupportSet(shutil.copy(FORMAT_2 / "ward.sqlite", tmp_path))


@pytest.fixture
def reading(chest, tmp_path):
    return Reading(chest, shutil.copy(FORMAT_2 / "chest.reading", tmp_path))


def test_support_set_examples(support, chest):
    corrected, unmasked = support.examples()
    assert (corrected.label, corrected.scan, corrected.slice) == ("лёгкая", chest.fingerprint, 3)
    np.testing.assert_array_equal(support.load_image(corrected.key).masks, MASKS)
    np.testing.assert_array_equal(support.pixels(unmasked.key), chest.hu[1])
    assert analyse(chest, support).prototypes.has_examples.all()


def test_support_set_undo_history(support):
    corrected, unmasked = support.examples()
    assert [support.undo(), support.undo()] == [{unmasked.key: None}, {corrected.key: "clear"}]


def test_opening_reading_does_not_upgrade(reading):
    assert reading.load_annotations() == ANNOTATIONS
    assert reading.path.read_bytes() == (FORMAT_2 / "chest.reading").read_bytes()


def test_reading_upgrade_preserves_content(reading, chest):
    rulers = (Measurement("ruler", 0, (3, 10, 10), (3, 20, 20)),)
    reading.change_measures((), rulers)
    reopened = Reading(chest, reading.path)
    assert reopened.load_annotations() == replace(ANNOTATIONS, measures=rulers)
    np.testing.assert_array_equal(reopened.masks_of(3), MASKS)
