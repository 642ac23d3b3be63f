"""napari writer contribution: File > Save for the masks and the heat map."""

from pathlib import Path

import napari

from ...errors import ExportError
from ...export.nifti import write_lobes, write_nifti
from ...export.path_validation import check_inputs_not_overwritten
from ...measurement.regions import measure_regions
from ..controller import find_controller

_WRITABLE_ROLES = ("lungs", "lesions", "effusion", "lobes", "heat")


def write_layer(path: str, data: object, attributes: dict[str, object]) -> list[str]:
    """Save an overlay layer of the current viewer as NIfTI on the source grid, as `--out` does.

    Args:
        path: Output path. ".nii.gz" is appended if it has no NIfTI extension.
        data: The layer's array, which identifies the overlay.
        attributes: The layer's attributes. Unused.

    Returns:
        The written path, in a list.

    Raises:
        ExportError: If the layer cannot be saved. napari would discard a ValueError's message.
    """
    controller = find_controller(napari.current_viewer())
    display = controller.display if controller else None
    volumes = display.overlays.data if display and display.overlays else {}
    role = next((role for role in _WRITABLE_ROLES if volumes.get(role) is data), None)
    if not (role and controller and display and display.session and (result := display.result)):
        raise ExportError(
            "Only the Lungs, Lesions, Effusion, Lobes and Grad-CAM layers of COVID-19 severity can "
            "be saved in this format. Select one of them, or choose another format."
        )
    if not result.predictions.complete:
        raise ExportError("The analysis is not finished. Wait for it, then save the layer.")
    if not path.lower().endswith((".nii", ".nii.gz")):
        path = f"{path.removesuffix('.gz')}.nii.gz"
        if Path(path).exists():  # the dialog confirmed overwriting only for the name as typed
            raise ExportError(f"{Path(path).name} exists. To replace it, give that whole name.")
    sources = [session.scan.source for session in controller.session_manager.sessions]
    check_inputs_not_overwritten([Path(path)], sources, "This layer")
    if role == "lobes":
        regions = measure_regions(result, display.session.lobe_mask)
        if regions.lobes is None:
            raise ExportError(f"This scan has no lobes, because {result.incomplete_reason}.")
        write_lobes(Path(path), result.scan, regions.lobes, estimated=regions.lobes_estimated)
    else:
        volume = result.heat() if role == "heat" else getattr(result, role)
        write_nifti(Path(path), result.scan, volume, is_heatmap=role == "heat")
    return [path]
