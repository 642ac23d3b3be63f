from contextlib import contextmanager

import pytest
from scan.builders import reorient_scan, write_nifti


@pytest.fixture(scope="session")
def scan_file(sample, tmp_path_factory):
    path = tmp_path_factory.mktemp("scans") / "chest.nii"
    write_nifti(path, *reorient_scan(sample, "RAS"))
    return path


@contextmanager
def _open_viewer(qtbot, monkeypatch):
    from viewer.driver import ViewerDriver

    driver = ViewerDriver(qtbot, monkeypatch)
    yield driver
    driver.viewer.close()
    assert driver.pop_messages() == []


@pytest.fixture
def empty_driver(qtbot, monkeypatch):
    """A new napari window of laptop size, with the widget open."""
    with _open_viewer(qtbot, monkeypatch) as driver:
        yield driver


@pytest.fixture
def driver(empty_driver, scan_file):
    """A new window with the sample scan analysed."""
    empty_driver.open_scan(scan_file)
    return empty_driver


@pytest.fixture(scope="class")
def _class_home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="class")
def class_driver(qapp, request, _class_home):
    """An empty window with its own data directory, for class-scoped scenario fixtures."""
    from pytestqt.qtbot import QtBot

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("COVID_SEVERITY_HOME", str(_class_home))
        with _open_viewer(QtBot(request), monkeypatch) as driver:
            yield driver


@pytest.fixture
def shared_driver(class_driver, _class_home, scan_file, home, monkeypatch):
    """Like `driver`, but the tests of a class share the window, which `reset` restores."""
    monkeypatch.setenv("COVID_SEVERITY_HOME", str(_class_home))
    if not class_driver.session:
        class_driver.open_scan(scan_file)
    yield class_driver
    class_driver.reset()
    assert class_driver.pop_messages() == []
