import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from napari_covid_severity import StorageError, SupportSet, analyse
from napari_covid_severity.analysis import load_prototypes
from napari_covid_severity.model.embedding import DIMENSIONS, extent_to_percent
from napari_covid_severity.model.loading import BUNDLED_DIRECTORY, SETTINGS_FILE, load_model
from napari_covid_severity.segmentation.editor import SegmentationEditor

AUTHOR = "Zoë'); DROP TABLE examples;--"
PRELUDE = """
import os, sys, numpy as np
from napari_covid_severity import StorageError, SupportSet
def make_slice(seed): return np.random.default_rng(seed).integers(-1000, 400, (256, 256))
support = SupportSet(sys.argv[1])
"""


def start_process(code, *arguments):
    command = [sys.executable, "-c", PRELUDE + code, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def read_labels(support):
    return [example.label for example in SupportSet(support.path).examples()]


def copy_model(directory, old='"bundled"', new='"other"'):
    """Load a copy of the bundled model, with `old` replaced by `new` in its settings."""
    path = shutil.copytree(BUNDLED_DIRECTORY, directory / "model") / SETTINGS_FILE
    path.write_text(path.read_text().replace(old, new))
    return load_model(path.parent)


def mark_fully_involved(result, indices):
    masks = {index: (result.lungs[index], result.lungs[index] > 0) for index in indices}
    return replace(result, predictions=SegmentationEditor(result.predictions).correct(masks))


def get_last_percent(support, model):
    return extent_to_percent(load_prototypes(model, support).embeddings[-1, 0])


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    """A model whose hash differs from the bundled model's."""
    return copy_model(tmp_path_factory.mktemp("other"))


@pytest.fixture
def empty(tmp_path):
    return SupportSet(tmp_path / "set.sqlite")


@pytest.fixture
def support(empty, sample):
    empty.add(sample.hu[12], "ct 4", added_by=AUTHOR)
    return empty


def test_example_round_trip(support, sample):
    (example,) = support.examples()
    assert (example.label, example.added_by) == ("CT-4", AUTHOR)
    np.testing.assert_array_equal(support.pixels(example.key), sample.hu[12])


def test_examples_change_only_slice_grades(support, sample, graded):
    indices = [item.index for item in graded.slices if 10 < (item.involvement_percent or 0) <= 25]
    for index in indices:
        support.add(sample.hu[index], "CT-2")
    result = analyse(sample, support.path)
    assert graded.slice_classes[indices].max() == 1
    assert np.mean(result.slice_classes[indices] == 2) >= 0.5
    assert result.grade == graded.grade
    assert result.prototypes.hash != graded.prototypes.hash


def test_default_set_is_not_applied_implicitly(sample, graded):
    SupportSet().add(sample.hu[12], "CT-4")
    assert analyse(sample).slices == graded.slices


def test_undo_reverts_each_change(support, sample):
    key = support.add(sample.hu[12], "CT-1")
    support.add(sample.hu[13], "CT-2")
    support.relabel([key], "CT-0")
    support.remove([key])
    support.reset()
    for expected in ([], ["CT-2"], ["CT-0", "CT-2"], ["CT-1", "CT-2"], ["CT-1"], ["CT-4"], []):
        assert sorted(read_labels(support)) == expected
        support.undo()
    assert support.undo() == {}


def test_unknown_label_is_rejected(support, sample):
    with pytest.raises(StorageError, match="CT-0, CT-1"):
        support.add(sample.hu[3], "CT-5")
    assert read_labels(support) == ["CT-4"]


def test_unknown_key_rolls_back_removal(support):
    with pytest.raises(StorageError, match="no example"):
        support.remove([support.examples()[0].key, "bundled-3"])
    assert read_labels(support) == ["CT-4"]


def test_missing_set_is_rejected(sample, tmp_path):
    with pytest.raises(StorageError, match="no support set"):
        analyse(sample, tmp_path / "typo.sqlite")


def test_name_with_path_is_rejected():
    with pytest.raises(StorageError, match="name"):
        SupportSet.path_of("../elsewhere")


def test_slice_without_lung_is_rejected(empty, graded):
    with pytest.raises(StorageError, match="No lung"):
        empty.add_slice(graded, 0, "CT-0")


@pytest.fixture
def custom(tmp_path):
    return SupportSet.create(tmp_path / "co-rads.sqlite", "CO-RADS 1; CO-RADS 3, CO-RADS 5")


def test_empty_custom_set_gives_no_grades(custom, graded):
    result = replace(graded, prototypes=load_prototypes(load_model(), custom))
    assert {item.grade for item in result.slices} == {None}


def test_custom_class_without_examples_is_omitted(custom, sample, graded):
    healthy = next(item.index for item in graded.slices if item.grade == "CT-0")
    custom.add_slice(graded, healthy, "CO-RADS 1")
    custom.add(sample.hu[20], "co-rads5")
    result = analyse(sample, custom)
    assert list(result.slices[20].probabilities) == ["CO-RADS 1", "CO-RADS 5"]
    assert [result.slices[index].grade for index in (healthy, 20)] == ["CO-RADS 1", "CO-RADS 5"]
    assert result.heat()[20].any()
    assert not result.heat()[healthy].any()


@pytest.fixture
def exported(support, sample, tmp_path):
    support.remove([support.add(sample.hu[5], "CT-0")])
    support.add(sample.hu[6], "CT-1")
    return support.export(tmp_path / "shared.sqlite")


def test_export_omits_removed_images(support, exported):
    assert exported.examples() == support.examples()
    with closing(sqlite3.connect(exported.path)) as database:
        assert database.execute("SELECT count(*) FROM pictures").fetchone() == (2,)


def test_export_rejects_existing_path(support, exported):
    with pytest.raises(StorageError, match="exists"):
        support.export(exported.path)


def test_merge_keeps_local_labels(exported, sample):
    local = SupportSet()
    local.add(sample.hu[12], "CT-2")
    assert local.merge(exported) == (1, 1)
    assert read_labels(local) == ["CT-2", "CT-1"]


def test_merge_rejects_unknown_classes(exported, custom):
    with pytest.raises(StorageError, match="no class"):
        custom.merge(exported)


def test_embeddings_are_cached_per_model(support, other_model):
    batch_sizes = []

    def embed(images):
        batch_sizes.append(len(images))
        return np.full((len(images), len(DIMENSIONS)), len(batch_sizes), np.float32)

    models = [load_model(), other_model] * 2
    values = [SupportSet(support.path).prototypes(m, embed).embeddings[-1, 0] for m in models]
    assert values == [1, 2, 1, 2]


@pytest.fixture
def corrected(empty, graded):
    """A set to which slice 12 was added twice: with automatic masks, then fully involved."""
    key = empty.add_slice(graded, 12, "CT-4")
    assert empty.add_slice(mark_fully_involved(graded, [12]), 12, "CT-4") == key
    return empty


def test_other_model_uses_corrected_masks(corrected, other_model):
    assert get_last_percent(corrected, other_model) == pytest.approx(100)


def test_export_preserves_origin(corrected, other_model, graded, tmp_path):
    exported = corrected.export(tmp_path / "shared.sqlite")
    (example,) = exported.examples()
    assert (example.scan, example.slice) == (graded.scan.fingerprint, 12)
    assert get_last_percent(exported, other_model) == get_last_percent(corrected, other_model)


def test_undo_restores_previous_masks(corrected, other_model, graded):
    get_last_percent(corrected, other_model)  # caches the embedding of the corrected masks
    corrected.undo()
    expected = graded.slice_percent[12]
    assert get_last_percent(corrected, other_model) == pytest.approx(expected, abs=0.01)


def test_follow_masks_updates_examples(empty, graded, sample, other_model):
    empty.add_slice(graded, 10, "CT-4")
    empty.add(sample.hu[3], "CT-4")  # without masks, as in format 1
    before = load_prototypes(load_model(), empty)
    assert len(before.set_aside) == 2
    empty.follow_masks(mark_fully_involved(graded, (10, 3, 4)))
    for model in (load_model(), other_model):
        after = load_prototypes(model, empty)
        assert extent_to_percent(after.embeddings[-2:, 0]) == pytest.approx([100, 100])
        assert after.set_aside == {}
        assert after.hash != before.hash


def test_follow_masks_adds_no_undo_entry(empty, graded, sample):
    empty.add_slice(graded, 10, "CT-4")
    empty.add(sample.hu[3], "CT-4")
    empty.follow_masks(mark_fully_involved(graded, (10, 3, 4)))
    empty.undo()
    assert len(empty.examples()) == 1


def test_example_added_during_inference_gets_final_masks(empty, graded):
    preview = {12: (graded.lungs[12], np.zeros_like(graded.lungs[12]))}
    predictions = SegmentationEditor(graded.predictions).restore_masks(preview, {})
    incomplete = replace(graded, predictions=replace(predictions, complete=False))
    key = empty.add_slice(incomplete, 12, "CT-1")
    assert empty.load_image(key).masks is None
    empty.follow_masks(graded)
    np.testing.assert_array_equal(empty.load_image(key).masks[1], graded.lesions[12])


@pytest.mark.parametrize("renaming", [('"CT-', '"band '), ('"CT-1"', '"band 1"')])
def test_model_with_custom_classes_ignores_default_set(renaming, sample, tmp_path):
    model = copy_model(tmp_path, *renaming)
    key = SupportSet().add(sample.hu[12], "CT-2")
    result = analyse(sample, SupportSet(), model=model)
    assert result.slices == analyse(sample, model=model).slices
    assert "band 1" in [item.grade for item in result.slices]
    assert "classes of its own" in result.prototypes.set_aside[key]


def test_killed_write_rolls_back(support):
    code = """
support.add(make_slice(1), "CT-1")
with support._store.write_transaction() as database:
    database.execute("PRAGMA cache_size = 1")  # spills uncommitted pages to the file
    database.execute("DELETE FROM examples")
    database.execute("UPDATE pictures SET hu = randomblob(3000000)")
    os.kill(os.getpid(), 9)
"""
    assert start_process(code, support.path).wait() != 0
    assert support.path.with_name("set.sqlite-journal").exists()
    assert read_labels(support) == ["CT-4", "CT-1"]
    assert support.pixels(support.examples()[1].key).shape == (256, 256)


@pytest.mark.skipif(sys.platform == "win32", reason="requires RLIMIT_FSIZE")
def test_full_disk_rolls_back(support):
    code = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (support.path.stat().st_size + 9000,) * 2)
try: support.add(make_slice(1), "CT-1")
except StorageError as error: print(error)
"""
    assert "disk" in start_process(code, support.path).communicate()[0]
    assert read_labels(support) == ["CT-4"]


@pytest.mark.slow
def test_concurrent_processes_create_one_set(tmp_path):
    code = "for n in range(6): support.add(make_slice([int(sys.argv[2]), n]), f'CT-{sys.argv[2]}')"
    path = tmp_path / "new" / "set.sqlite"
    processes = [start_process(code, path, grade) for grade in range(5)]
    assert [process.wait() for process in processes] == [0] * 5
    assert sorted(read_labels(SupportSet(path))) == sorted([f"CT-{n}" for n in range(5)] * 6)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda data: data[: len(data) // 2], "damaged"),
        (lambda data: data[:8192] + bytes(len(data) - 8192), "damaged"),
        (lambda data: b"not a database" * 100, "not a support set"),
        (lambda data: b"\n", "not a support set"),
        (lambda data: data[:63] + b"\x63" + data[64:], "newer release"),
        (lambda data: data[:68] + bytes(4) + data[72:], "not a support set"),
    ],
)
def test_unreadable_file_is_not_modified(support, sample, corrupt, message):
    support.path.write_bytes(content := corrupt(support.path.read_bytes()))
    with pytest.raises(StorageError, match=message):
        SupportSet(support.path).add(sample.hu[3], "CT-1")
    assert support.path.read_bytes() == content


def test_corrupt_image_is_not_exported(support, tmp_path):
    with closing(sqlite3.connect(support.path)) as database, database:
        (blob,) = database.execute("SELECT hu FROM pictures").fetchone()
        database.execute("UPDATE pictures SET hu = ?", (blob[:900] + bytes(8) + blob[908:],))
    with pytest.raises(StorageError, match="damaged"):
        support.export(tmp_path / "copy.sqlite")
    assert not (tmp_path / "copy.sqlite").exists()
