"""Two handles to one support set preserve each other's changes."""

import pytest
from export.factories import make_box_chest

from napari_covid_severity import StorageError, SupportSet

HU = make_box_chest().hu


def read_labels():
    return [example.label for example in SupportSet().examples()]


@pytest.fixture
def interleaved():
    """Two handles, opened after a CT-0 example was added, that then add CT-1 and CT-2."""
    SupportSet().add(HU[4], "CT-0")
    local, other = SupportSet(), SupportSet()
    key = local.add(HU[5], "CT-1")
    other.add(HU[6], "CT-2")
    return local, other, key


def test_undo_reverts_own_change(interleaved):
    local, _, key = interleaved
    assert (local.undo(), read_labels()) == ({key: None}, ["CT-0", "CT-2"])


def test_undo_rejects_concurrent_change(interleaved):
    local, _, _ = interleaved
    local.undo()
    assert local.undo(only_own=True) == {}
    with pytest.raises(StorageError, match="another window"):
        local.undo()


def test_undo_reverts_change_from_before_opening(interleaved):
    local, other, _ = interleaved
    local.undo()
    other.undo()
    assert (local.undo(only_own=True), read_labels()) == ({}, ["CT-0"])
    local.undo()
    assert read_labels() == []


def test_reused_change_number_is_not_own():
    local = SupportSet()
    local.add(HU[5], "CT-1")
    SupportSet().undo()
    SupportSet().add(HU[6], "CT-2")
    assert (local.undo(only_own=True), read_labels()) == ({}, ["CT-2"])


def test_shared_example_remains_until_both_undo():
    local, other = SupportSet(), SupportSet()
    key = local.add(HU[5], "CT-1")
    other.add(HU[5], "CT-2")
    assert (local.undo(), read_labels()) == ({}, ["CT-2"])
    assert (other.undo(), read_labels()) == ({key: None}, [])
