"""Conversion between a scan and its napari Image layer."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from ...scan import LUNG_WINDOW, Scan

if TYPE_CHECKING:
    from napari.layers import Layer

    from ...worklist import Row

LayerData = tuple[NDArray, dict[str, Any], str]  # napari's (data, attributes, layer type)
ReadOptions = dict[str, Any]  # keyword arguments for `read_scan`
PLANE_NAMES = ("Axial", "Coronal", "Sagittal")  # indexed by the array axis normal to the plane


@dataclass(frozen=True, eq=False)
class LoadedScan:
    """A scan and how it was opened. Stored on its layer, so that it outlives the widget.

    Attributes:
        scan: The CT volume.
        read_options: Options that `read_scan` needed, reused to open another series.
        series_labels: Display label of each series at the scan's source, by series key.
        worklist_row: The row that the scan was opened from, as it was at that time.
        is_prior: Whether the scan was opened for comparison, without being displayed.
    """

    scan: Scan
    read_options: ReadOptions = field(default_factory=dict)
    series_labels: dict[str, str] = field(default_factory=dict)
    worklist_row: "Row | None" = None
    is_prior: bool = False


def create_layer_data(loaded: LoadedScan) -> LayerData:
    """Return napari's layer data tuple for `loaded`."""
    scan = loaded.scan
    attributes = {
        "name": scan.title,
        "scale": scan.spacing,
        "units": ("mm",) * 3,
        "axis_labels": PLANE_NAMES,  # shown beside napari's slider
        "contrast_limits": LUNG_WINDOW,
        "interpolation2d": "linear",
        "rgb": False,
        "metadata": {"scan": scan, "loaded_scan": loaded},  # "scan" is for napari's console
    }
    return scan.hu, attributes, "image"


def get_loaded_scan(layer: "Layer") -> LoadedScan | None:
    """Return what `layer` was created from, or None if it is not a CT layer.

    A layer derived from a CT layer inherits its metadata, but is not a CT layer.
    """
    loaded = layer.metadata.get("loaded_scan")
    return loaded if isinstance(loaded, LoadedScan) and loaded.scan.hu is layer.data else None


def get_scan(layer: "Layer") -> Scan | None:
    """Return the scan that `layer` shows, or None if it is not a CT layer."""
    loaded = get_loaded_scan(layer)
    return loaded.scan if loaded else None
