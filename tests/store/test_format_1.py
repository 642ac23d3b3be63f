"""Files written by the first release must open without loss in every later release."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from napari_covid_severity import Reading, SupportSet, read_scan
from napari_covid_severity.analysis import load_prototypes
from napari_covid_severity.model.loading import load_model

FORMAT_1 = Path(__file__).with_name("format-1")


@pytest.fixture(scope="module")
def chest():
    return read_scan(FORMAT_1 / "chest.nii.gz")


@pytest.fixture
def support(tmp_path):
    """A copy, since a write upgrades the file."""
    return SupportSet(shutil.copy(FORMAT_1 / "ward.sqlite", tmp_path))


@pytest.fixture
def reading(chest, tmp_path):
    return Reading(chest, shutil.copy(FORMAT_1 / "chest.reading", tmp_path))


def read_version(support):
    with closing(sqlite3.connect(support.path)) as database:
        return database.execute("PRAGMA user_version").fetchone()[0]


def test_support_set_settings(support):
    assert (support.classes, support.uses_bundled) == (("clear", "лёгкая", "severe"), False)


def test_support_set_examples(support, chest):
    examples = {example.label: example for example in support.examples()}
    assert len(support.examples()) == 3
    for label, author, index in (("clear", "Zoë", 1), ("лёгкая", "Ann", 2), ("severe", "Zoë", 3)):
        assert examples[label].added_by == author
        assert examples[label].added_at.endswith("+00:00")
        np.testing.assert_array_equal(support.pixels(examples[label].key), chest.hu[index])


def test_caching_embeddings_does_not_upgrade(support):
    assert load_prototypes(load_model(), support).has_examples.all()
    assert read_version(support) == 1  # so the first release can still open it


def test_support_set_undo_history(support, chest):
    keys = {example.label: example.key for example in support.examples()}
    ((restored, label),) = support.undo().items()
    assert label == "severe"
    np.testing.assert_array_equal(support.pixels(restored), chest.hu[4])
    assert support.undo() == {keys["лёгкая"]: "clear"}
    assert read_version(support) == 2


def test_support_set_export(support, tmp_path):
    expected = support.examples()
    assert support.export(tmp_path / "copy.sqlite").examples() == expected


def test_support_set_upgrade_preserves_examples(support, graded):
    before = support.examples()
    key = support.add_slice(graded, 12, "severe")
    assert SupportSet(support.path).examples()[:-1] == before
    np.testing.assert_array_equal(support.load_image(key).masks[0], graded.lungs[12])
    assert (support.undo(), support.examples()) == ({key: None}, before)


def test_reading_annotations(reading):
    annotations = reading.load_annotations()
    assert (annotations.grade, annotations.labels) == ("CT-3", {2: "CT-1", 3: "CT-4"})
    assert annotations.clicks == ()


def test_reading_masks(reading):
    expected = np.zeros((2, 48, 56), np.uint8)
    expected[0, 10:30, 8:24], expected[0, 12:30, 32:48], expected[1, 20:30, 8:16] = 1, 2, 1
    ((index, lungs, lesions),) = reading.masks()
    assert index == 3
    np.testing.assert_array_equal([lungs, lesions], expected)


def test_opening_reading_does_not_upgrade(reading):
    reading.load_annotations()
    assert reading.path.read_bytes() == (FORMAT_1 / "chest.reading").read_bytes()


def test_reading_upgrade_preserves_content(reading, chest):
    before, points = reading.load_annotations(), (("left oblique", 3, 20, 40),)
    reading.move_fissures(points)
    reopened = Reading(chest, reading.path)
    assert reopened.load_annotations() == replace(before, clicks=points)
    assert [index for index, _, _ in reopened.masks()] == [3]
