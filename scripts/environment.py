"""Set up the environment of `run` and `test`, on any system. Every step is idempotent.

This file runs on the system's Python, so it keeps to the syntax of 3.9.
"""

from __future__ import annotations

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LATEST_VERSION = (ROOT / ".python-version").read_text().strip()
# In order of preference; docs/install.md says why.
PYTHON_VERSIONS = [LATEST_VERSION, "3.13"] if sys.platform == "linux" else ["3.13", LATEST_VERSION]
if (sys.platform, platform.machine()) == ("darwin", "x86_64"):
    PYTHON_VERSIONS = ["3.13"]
DISPLAY_LIBRARIES = """
    fonts-dejavu-core libdbus-1-3 libegl1 libfontconfig1 libgl1 libgl1-mesa-dri libglib2.0-0
    libglx-mesa0 libxcb-cursor0 libxcb-icccm4 libxcb-image0 libxcb-keysyms1 libxcb-randr0
    libxcb-render-util0 libxcb-shape0 libxcb-xfixes0 libxcb-xinerama0 libxkbcommon-x11-0
""".split()  # noqa: SIM905


def run_command(*command: object, **variables: str) -> None:
    """Run `command` with the environment `variables`, and exit with its status if it fails."""
    try:
        status = subprocess.call(list(map(str, command)), env={**os.environ, **variables})
    except KeyboardInterrupt:
        status = 130
    if status:
        sys.exit(status)


def capture_output(*command: object) -> str:
    """Run `command` and return its standard output, whatever its exit status."""
    return subprocess.run(list(map(str, command)), capture_output=True, text=True).stdout.strip()


def install_system_packages(*names: str) -> None:
    """Install the missing apt packages among `names`.

    Without apt this does nothing: a desktop has the libraries, and tests skip missing programs.
    """
    if not shutil.which("apt-get"):
        return
    query = "dpkg-query", "-W", "-f", "${Status}"
    # Newer releases add t64 to some names.
    missing = [n for n in names if "ok installed" not in capture_output(*query, n, f"{n}t64")]
    if missing:
        print("Installing", *missing, file=sys.stderr)
        sudo = ["sudo"] if os.geteuid() else []
        apt = *sudo, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"
        run_command(*apt, "update")
        run_command(*apt, "install", "-y", *missing)


def ensure_venv(extras: str, name: str = ".venv", parent_python: Path | None = None) -> Path:
    """Create a virtual environment, and reinstall the project if pyproject.toml has changed.

    Args:
        extras: Comma-separated extras to install.
        name: Directory of the environment, in the repository root.
        parent_python: Interpreter of another environment whose packages this one also sees.

    Returns:
        The environment's interpreter.
    """
    directory = ROOT / name
    python = directory / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    is_supported = _get_version(python) in PYTHON_VERSIONS
    if not (is_supported and capture_output(python, "-m", "pip", "--version")):
        run_command(*_find_base_python(), "-m", "venv", "--clear", directory)
    if parent_python:
        path_file = _get_site_packages(python) / "parent.pth"
        path_file.write_text(str(_get_site_packages(parent_python)))
    marker, pyproject = directory / f"installed-{extras}", (ROOT / "pyproject.toml").read_bytes()
    if not marker.exists() or marker.read_bytes() != pyproject:
        print(f"Installing into {directory}; the first time takes some minutes.", file=sys.stderr)
        install_system_packages("g++")  # for pyjpegls
        run_command(python, "-m", "pip", "install", "--quiet", "--editable", f"{ROOT}[{extras}]")
        marker.write_bytes(pyproject)
    return python


def _find_base_python() -> list[str]:
    for version in PYTHON_VERSIONS:
        for python in ([sys.executable], [f"python{version}"], ["py", f"-{version}"]):
            if _get_version(*python) == version:
                if not capture_output(*python, "-m", "ensurepip", "--version"):
                    install_system_packages("python3-venv")
                return python
    sys.exit(f"Python {PYTHON_VERSIONS[0]} is required. It can be installed beside other versions.")


def _get_version(*python: object) -> str:
    code = "import sysconfig; print(sysconfig.get_python_version())"
    return capture_output(*python, "-c", code) if shutil.which(str(python[0])) else ""


def _get_site_packages(python: Path) -> Path:
    code = "import sysconfig; print(sysconfig.get_path('purelib'))"
    return Path(capture_output(python, "-c", code))
