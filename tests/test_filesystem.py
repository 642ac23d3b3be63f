import errno
import os
from contextlib import nullcontext

import pytest

from napari_covid_severity.filesystem import write_atomically


def write_text(path, text, temporary_directory=None):
    with write_atomically(path, temporary_directory) as temporary_path:
        temporary_path.write_text(text)
    return temporary_path


@pytest.fixture
def path(tmp_path):
    (tmp_path / "file.txt").write_text("old")
    return tmp_path / "file.txt"


def test_rename_lies_between_syncs(path, monkeypatch):
    contents = []
    monkeypatch.setattr(os, "fsync", lambda _: contents.append(path.read_text()))
    write_text(path, "new")
    assert contents == ["old", "new"]


@pytest.mark.parametrize(("error_number", "expected"), [(errno.EIO, "old"), (errno.EINVAL, "new")])
def test_only_unsupported_sync_is_ignored(path, monkeypatch, error_number, expected):
    def fail_sync(_):
        raise OSError(error_number, "fsync failed")

    monkeypatch.setattr(os, "fsync", fail_sync)
    with pytest.raises(OSError, match="fsync failed") if expected == "old" else nullcontext():
        write_text(path, "new")
    assert [file.read_text() for file in path.parent.iterdir()] == [expected]


def test_temporary_directory_is_used(path, tmp_path_factory):
    directory = tmp_path_factory.mktemp("temporary")
    assert write_text(path, "new", directory).parent == directory
    assert (path.read_text(), list(directory.iterdir())) == ("new", [])


def test_error_names_target_path(tmp_path):
    with pytest.raises(FileNotFoundError) as raised:
        write_text(tmp_path / "missing/file.txt", "new")
    assert raised.value.filename == str(tmp_path / "missing/file.txt")
