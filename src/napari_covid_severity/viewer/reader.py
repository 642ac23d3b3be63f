"""napari reader and sample-data contributions: drag and drop, File > Open, the synthetic chest."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import USER_ERRORS, to_user_error
from ..scan import AmbiguousScanError, Scan, looks_like_ct, read_scan
from ..scan.formats import detect_format
from ..scan.readers.discovery import exclude_data_files
from .layers.ct_layer import LayerData, LoadedScan, ReadOptions, create_layer_data, get_scan

if TYPE_CHECKING:
    import napari

PLUGIN_NAME, WIDGET_NAME = "napari-covid-severity", "COVID-19 severity"
_NO_LAYERS = [(None,)]  # napari's sentinel for a successful read that adds nothing


def get_reader(path: str | list[str]) -> Callable[[str | list[str]], object] | None:
    """Return the reader function if `path` looks like CT, or None to defer to other plugins."""
    return _read_layers if looks_like_ct(_list_scan_paths(path)[0]) else None


def open_sample() -> list[LayerData]:
    """Return the layer of the synthetic chest."""
    from ..scan.sample import synthetic_scan

    _schedule_widget()
    return [create_layer_data(LoadedScan(synthetic_scan()))]


def _read_layers(path: str | list[str]) -> list[LayerData] | list[tuple[None]]:
    layers: list[LayerData] = []
    viewer = _get_current_viewer()
    scans = [scan for layer in viewer.layers if (scan := get_scan(layer))] if viewer else []
    for scan_path in _list_scan_paths(path):
        # Dropping all slices of a series opens it once.
        is_open = any(_contains_file(scan, Path(scan_path)) for scan in scans)
        if not is_open and (loaded := _read_interactively(scan_path)):
            layers.append(create_layer_data(loaded))
            scans.append(loaded.scan)
    _schedule_widget()
    return layers or _NO_LAYERS


def _list_scan_paths(paths: str | list[str]) -> list[str]:
    """Drop data files that a header covers, and replace a full image stack by its directory."""
    if isinstance(paths, str):
        return [paths]
    from ..scan.readers.image_stack import is_image_stack

    files, directory = set(exclude_data_files(list(map(Path, paths)))), Path(paths[0]).parent
    readable_files = {file for file in directory.glob("*") if detect_format(file.name)}
    if files == readable_files and is_image_stack(files):
        return [str(directory)]
    return [path for path in paths if Path(path) in files]


def _contains_file(scan: Scan, path: Path) -> bool:
    return any(
        frame.path.name == path.name and not frame.member and frame.path.resolve() == path.resolve()
        for frame in (scan.dicom.frames if scan.dicom else ())
    )


def _read_interactively(path: str) -> LoadedScan | None:
    """Prompt to resolve each ambiguity. Return None if the user cancels."""
    options: ReadOptions = {}
    while True:
        try:
            return LoadedScan(read_scan(path, **options), options)
        except AmbiguousScanError as error:
            if not _get_current_viewer():
                raise
            from .session.loader import add_patient_names
            from .widgets.dialogs import prompt_read_options

            answer = prompt_read_options(None, add_patient_names(error, path, options))
            if answer is None:
                return None
            options |= answer
        except USER_ERRORS:
            raise
        except Exception as error:
            raise to_user_error(error) from error


def _get_current_viewer() -> "napari.Viewer | None":
    import napari

    return napari.current_viewer()


def _schedule_widget() -> None:
    """Open the severity widget after napari has added the layer."""
    if viewer := _get_current_viewer():
        from qtpy.QtCore import QTimer

        def open_widget() -> None:
            if any(map(get_scan, viewer.layers)):
                viewer.window.add_plugin_dock_widget(PLUGIN_NAME, WIDGET_NAME)

        QTimer.singleShot(0, open_widget)
