import shutil

import numpy as np
import pytest
from PIL import Image

from napari_covid_severity import Reading, SupportSet
from napari_covid_severity.rendering.display import apply_window


def get_user_labels(records):
    return {record["key"]: record["grade"] for record in records if record["origin"] == "user"}


@pytest.fixture(scope="module")
def populated_home(run_json, nifti_path, png_path, tmp_path_factory):
    """A data directory, and the keys of a mislabelled CT-0 and a CT-2 in its default set."""
    directory = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COVID_SEVERITY_HOME", str(directory))
        add = "support", "add"
        (first,) = run_json(*add, nifti_path, "--grade", "CT-0", "--slice", 20, "--by", "Ana")
        (second,) = run_json(*add, png_path, "--grade", "ct2", "--lung-window")
    return directory, (first["key"], second["key"])


@pytest.fixture
def keys(populated_home, home):
    """Copy `populated_home` to this test's data directory, and return its keys."""
    directory, keys = populated_home
    shutil.copytree(directory, home, dirs_exist_ok=True)
    return keys


@pytest.fixture
def exported_path(run_json, keys, tmp_path):
    """A file that holds only the first example, as CT-3, and no bundled ones."""
    run_json("support", "relabel", keys[0], "--grade", "CT-3")
    run_json("support", "remove", keys[1])
    run_json("support", "bundled", "off")
    run_json("support", "export", tmp_path / "ana.sqlite", "--pictures", tmp_path / "images")
    return tmp_path / "ana.sqlite"


def test_new_set_lists_bundled_examples(run_json):
    assert [record["origin"] for record in run_json("support", "list")] == ["bundled"] * 75


@pytest.mark.parametrize(("options", "message"), [((), "--slice"), (("--slice", 0), "No lung")])
def test_add_requires_slice_with_lung(run_json, nifti_path, options, message):
    (record,) = run_json("support", "add", nifti_path, "--grade", "CT-2", *options, status=1)
    assert message in record["error"]


def test_list_shows_added_examples(run_json, keys):
    assert get_user_labels(run_json("support", "list")) == {keys[0]: "CT-0", keys[1]: "CT-2"}


def test_check_reports_label_error(run_json, keys):
    assert keys[0] in run_json("support", "check")[0]["looks_like"]


def test_undo_reverts_reset(run_json, exported_path):
    run_json("support", "reset")
    run_json("support", "undo")
    assert [record["grade"] for record in run_json("support", "list")] == ["CT-3"]


def test_export_writes_images(exported_path, keys, tmp_path):
    assert [path.stem for path in (tmp_path / "images").iterdir()] == [keys[0]]


def test_sets_lists_named_sets(run_json, exported_path):
    run_json("support", "import", exported_path)
    run_json("support", "create", "mine", "--no-bundled")
    assert [record["name"] for record in run_json("support", "sets")] == ["default", "ana", "mine"]


def test_merged_example_determines_grades(run_json, exported_path, nifti_path):
    set_option = "--support-set", run_json("support", "create", "mine", "--no-bundled")[0]["path"]
    assert run_json("support", "merge", exported_path, *set_option)[0]["added"] == 1
    (record,) = run_json("grade", nifti_path, *set_option)
    assert {item["grade"] for item in record["slices"]} == {None, "CT-3"}


def test_lungless_single_slice_must_be_ct0(run_json, sample, tmp_path):
    Image.fromarray(apply_window(sample.hu[0])).save(tmp_path / "neck.png")
    set_option = "--support-set", tmp_path / "new" / "set.db"
    add = "support", "add", tmp_path / "neck.png", "--lung-window", *set_option, "--grade"
    assert "No lung" in run_json(*add, "CT-2", status=1)[0]["error"]
    run_json(*add, "CT-0")
    assert list(get_user_labels(run_json("support", "list", *set_option)).values()) == ["CT-0"]


def test_add_reports_exclusion(run_json, nifti_path, graded):
    (record,) = run_json("support", "add", nifti_path, "--slice", 10, "--grade", "CT-4")
    key, reason = record["key"], record["set_aside"]
    assert f"{graded.slice_percent[10]:.0f}% involved" in reason
    assert record["changed_slices"] == []
    assert run_json("support", "check")[0]["set_aside"] == {key: reason}
    listed = run_json("support", "list")[-1]
    assert (listed["slice"], listed["set_aside"]) == (10, reason)


@pytest.mark.slow
def test_add_keeps_corrected_masks(run_json, nifti_path, sample, graded, tmp_path):
    SupportSet().add_slice(graded, 10, "CT-4")
    reading = Reading(sample, tmp_path / "mine.reading")
    reading.correct({10: (graded.lungs[10], graded.lungs[10] > 0)})
    add = "support", "add", nifti_path, "--slice", 10, "--grade", "CT-4"
    (record,) = run_json(*add, "--reading", reading.path)
    assert record["set_aside"] is None
    assert run_json(*add)[0]["set_aside"] is None
    (relabelled,) = run_json("support", "relabel", record["key"], "--grade", "CT-1")
    assert "100% involved" in relabelled["set_aside"][record["key"]]


def test_add_reports_changed_slices(run_json, keys, nifti_path, graded):
    run_json("support", "bundled", "off")
    run_json("support", "reset")
    (record,) = run_json("support", "add", nifti_path, "--slice", 9, "--grade", "CT-1")
    assert record["changed_slices"] == [i for i in np.flatnonzero(graded.slice_has_lung) if i != 9]
