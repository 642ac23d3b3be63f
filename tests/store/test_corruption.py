"""Corruption of a support set or a reading is repaired or reported, and never alters a result."""

import os
import shutil
import sqlite3
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from export.factories import make_box_chest, make_known_result

from napari_covid_severity import Reading, StorageError, SupportSet, read_scan
from napari_covid_severity.cli import main
from napari_covid_severity.model.embedding import DIMENSIONS
from napari_covid_severity.model.loading import load_model


def execute_sql(path, statement):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(statement)


def embed(images):
    return np.array([[image.masks.sum()] * len(DIMENSIONS) for image in images], np.float32)


@pytest.fixture
def support(tmp_path):
    support, result = (
        SupportSet.create(tmp_path / "set.sqlite"),
        make_known_result(make_box_chest()),
    )
    support.relabel([support.add_slice(result, 5, "CT-2")], "CT-1")
    support.add_slice(result, 19, "CT-3")
    execute_sql(support.path, "DELETE FROM embeddings")
    support.prototypes(load_model(), embed)
    return support


@pytest.mark.parametrize(
    "vector",
    [
        "CAST(substr(vector, 1, 2) || x'ff' || substr(vector, 4) AS BLOB)",
        "substr(vector, 1, 7)",
        "zeroblob(length(vector))",
        "'text'",
        "(SELECT vector FROM embeddings WHERE rowid = 2)",
    ],
)
def test_corrupt_embedding_is_recomputed_once(support, vector):
    expected, batch_sizes = support.prototypes(load_model(), embed).embeddings, []
    execute_sql(support.path, f"UPDATE embeddings SET vector = {vector} WHERE rowid = 1")

    def embed_counted(images):
        batch_sizes.append(len(images))
        return embed(images)

    for _ in range(2):
        prototypes = SupportSet(support.path).prototypes(load_model(), embed_counted)
        np.testing.assert_array_equal(prototypes.embeddings, expected)
    assert batch_sizes == [1]


def test_empty_file_is_rejected(support):
    support.path.write_bytes(b"")
    for operation in (
        support.examples,
        lambda: setattr(support, "uses_bundled", False),
        lambda: SupportSet(support.path),
        lambda: Reading(make_box_chest(), support.path),
    ):
        with pytest.raises(StorageError, match="is empty"):
            operation()
    assert support.path.read_bytes() == b""


@pytest.mark.skipif(sys.platform == "win32", reason="requires RLIMIT_FSIZE")
def test_failed_create_leaves_no_file(tmp_path):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (9000, limits[1]))
    try:
        with pytest.raises(StorageError, match="disk"):
            SupportSet.create(tmp_path / "new.sqlite", "a, b")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == []
    assert SupportSet.create(tmp_path / "new.sqlite", "a, b").classes == ("a", "b")


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_create_never_overwrites(has_hard_links, tmp_path, monkeypatch):
    def deny_link(*_):
        raise PermissionError

    if not has_hard_links:
        monkeypatch.setattr(os, "link", deny_link)
    support = SupportSet.create(tmp_path / "new.sqlite", "a, b")
    with pytest.raises(StorageError, match="exists already"):
        SupportSet.create(support.path, "c, d")
    assert (support.classes, list(tmp_path.iterdir())) == (("a", "b"), [support.path])


def count_bit_flip_outcomes(path, read):
    """Flip bits in the version, then in random nonzero bytes, and count the outcomes of `read`."""
    original = path.read_bytes()
    offsets = np.flatnonzero(np.frombuffer(original, np.uint8))
    random, expected, outcomes = np.random.default_rng(0), read(), Counter()
    changes = zip(random.choice(offsets, 300), 1 << random.integers(8, size=300), strict=True)
    for offset, bits in [(63, 3), *changes]:
        content = bytearray(original)
        content[offset] ^= int(bits)
        path.write_bytes(content)
        try:
            outcomes["same" if read() == expected else f"wrong at {offset}"] += 1
        except StorageError:
            outcomes["reported"] += 1
    return outcomes


def test_support_set_detects_bit_flips(support):
    def read():
        reopened = SupportSet(support.path)
        prototypes, examples = reopened.prototypes(load_model(), embed), reopened.examples()
        images = [
            np.vstack([image.hu[None], image.masks]).tobytes()
            for image in (reopened.load_image(example.key) for example in examples)
        ]
        return prototypes.hash, prototypes.embeddings.tobytes(), examples, images

    assert set(count_bit_flip_outcomes(support.path, read)) == {"same", "reported"}


def test_reading_detects_bit_flips(tmp_path):
    result = make_known_result(scan := make_box_chest())
    reading = Reading(scan, tmp_path / "mine.reading")
    reading.overrule("CT-1")
    reading.label({5: "CT-2", 6: "CT-3"})
    reading.correct({5: (result.lungs[5], result.lesions[5])})
    reading.move_fissures([("left oblique", 9, 20, 40)])

    def read():
        reopened = Reading(scan, reading.path)
        corrections = [(index, np.stack(masks).tobytes()) for index, *masks in reopened.masks()]
        return reopened.load_annotations(), corrections

    assert set(count_bit_flip_outcomes(reading.path, read)) == {"same", "reported"}


def test_later_writes_do_not_mask_corruption(support, tmp_path):
    execute_sql(support.path, "UPDATE examples SET label = 'CT-4' WHERE label = 'CT-1'")
    support.uses_bundled = False
    for operation in (lambda: SupportSet(support.path), lambda: support.export(tmp_path / "copy")):
        with pytest.raises(StorageError, match="checksum"):
            operation()


@pytest.fixture
def format_1(tmp_path):
    """A copy of the format 1 files, which have no row checksum."""
    return shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "saved")


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE examples SET label = 'clean' WHERE label = 'clear'",
        "UPDATE examples SET added_by = x'ff'",
        "UPDATE examples SET label = CAST(x'ff' AS TEXT)",
        *(
            f"UPDATE settings SET value = '{value}' WHERE name = 'classes'"
            for value in ("[", 7, [], [[1], 2])
        ),
        "UPDATE settings SET value = 'falsd' WHERE name = 'bundled'",
        "UPDATE pictures SET rows = 'many'",
        "DROP TABLE examples",
    ],
)
def test_invalid_support_set_values_are_reported(format_1, statement, capsys):
    execute_sql(path := format_1 / "ward.sqlite", statement)
    corrupted = path.read_bytes()
    assert main(["support", "list", "--support-set", str(path)]) == 1
    assert "is damaged" in capsys.readouterr().err
    assert path.read_bytes() == corrupted


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE scan SET grade = 'CT-9'",
        "UPDATE labels SET slice = slice + 900",
        "UPDATE masks SET slice = -1",
        "UPDATE masks SET lungs_and_lesions = 'text'",
    ],
)
def test_invalid_reading_values_are_reported(format_1, statement):
    execute_sql(path := format_1 / "chest.reading", statement)
    with pytest.raises(StorageError, match="is damaged"):
        Reading(read_scan(format_1 / "chest.nii.gz"), path).check()


@pytest.mark.parametrize("action", ["check", "list", "undo", "reset"])
def test_cli_rejects_missing_set(action, tmp_path, capsys):
    assert main(["support", action, "--support-set", str(tmp_path / "typo.sqlite")]) == 1
    assert "no support set" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_inaccessible_directory_is_reported(tmp_path, sample, make_symlink):
    # A symlink loop fails even for root, like an unreachable network share.
    make_symlink(loop := tmp_path / "readings", loop)
    with pytest.raises(StorageError, match="could not be used"):
        Reading.kept_in(loop, sample)
    with pytest.raises(StorageError, match="could not be used"):
        SupportSet(loop / "ward.sqlite").prototypes(load_model(), embed)
