"""Persistent viewer settings: the names of the last support set and the last signer."""

from qtpy.QtCore import QSettings

from ..filesystem import get_data_directory


def get_setting(key: str, default: str = "") -> str:
    """Return the value stored under `key`, or `default`."""
    return str(_open_settings().value(key, default))


def set_setting(key: str, value: str) -> None:
    """Store `value` under `key`, and write it to disk."""
    settings = _open_settings()
    settings.setValue(key, value)
    settings.sync()


def _open_settings() -> QSettings:
    return QSettings(str(get_data_directory() / "viewer.ini"), QSettings.Format.IniFormat)
