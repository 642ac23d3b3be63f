import operator
import os
import shutil
import subprocess
import sysconfig
import tempfile
from contextlib import contextmanager, nullcontext, suppress
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

from napari_covid_severity import ModelError, analyse
from napari_covid_severity.concurrency import worker
from napari_covid_severity.scan.sample import synthetic_scan

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
_session_directory = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
# Module- and session-scoped fixtures are set up before `home`.
os.environ["COVID_SEVERITY_HOME"] = str(Path(_session_directory.name, "home"))
os.environ["NAPARI_CONFIG"] = str(Path(_session_directory.name, "settings.yaml"))
os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")  # for dcmqi's programs
HAS_TORCH = find_spec("torch") is not None
collect_ignore_glob = [] if HAS_TORCH else ["training/*", "staging/test_stag*"]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    with _skip_if_torch_missing():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with _skip_if_torch_missing():
        return (yield)


@contextmanager
def _skip_if_torch_missing():
    try:
        yield
    except (ModuleNotFoundError, ModelError) as error:
        if HAS_TORCH or "torch" not in str(error).lower():
            raise
        pytest.skip("This is a light install, without torch.")


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """Isolate every test from the user's support sets and readings."""
    directory = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("COVID_SEVERITY_HOME", str(directory))
    return directory


@pytest.fixture
def in_process_worker(monkeypatch):
    """Grade batches in the test's process, where its patches apply."""
    fake_worker = SimpleNamespace(call=operator.call)
    monkeypatch.setattr(worker, "WorkerProcess", lambda *_, **__: nullcontext(fake_worker))


@pytest.fixture(scope="session")
def require_program():
    """Skip if a program is missing; fail in CI on Debian, where `scripts/test` installs it."""

    def require(name):
        if not shutil.which(name):
            is_required = os.environ.get("CI") and shutil.which("apt-get")
            (pytest.fail if is_required else pytest.skip)(f"{name} is not installed.")

    return require


@pytest.fixture
def make_symlink():
    """Create a symbolic link or skip: Windows may forbid it, and Wine fails silently."""

    def create_link(path, target):
        with suppress(OSError):
            path.symlink_to(target)
        if not path.is_symlink():
            pytest.skip("Symbolic links cannot be made here.")

    return create_link


@pytest.fixture(scope="session")
def public_data():
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.exists():
        pytest.skip("The labelled public data is not beside the checkout.")
    return directory


def _extract_released_model(commit, directory):
    if not shutil.which("git"):
        pytest.skip("git is not installed.")
    for name in ("settings.json", "support.safetensors", "weights.safetensors", "fast.onnx"):
        command = ["git", "show", f"{commit}:src/napari_covid_severity/model/bundled/{name}"]
        process = subprocess.run(command, capture_output=True, cwd=Path(__file__).parent)
        if process.returncode:
            pytest.skip(f"This checkout lacks the commit {commit}.")
        (directory / name).write_bytes(process.stdout)
    return directory


@pytest.fixture(scope="session")
def format_1_model(tmp_path_factory):
    """The first release's model directory."""
    return _extract_released_model("aa6edfb", tmp_path_factory.mktemp("format-1"))


@pytest.fixture(scope="session")
def format_2_model(tmp_path_factory):
    """The second release's model directory."""
    return _extract_released_model("fb17554", tmp_path_factory.mktemp("format-2"))


@pytest.fixture(scope="session")
def sample():
    """A non-cubic synthetic scan, with far more involvement on the right than on the left."""
    return synthetic_scan((24, 160, 176), right=0.45, left=0.08, marked=False)


@pytest.fixture(scope="session")
def graded(sample):
    """The result for `sample`."""
    return analyse(sample)
