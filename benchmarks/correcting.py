"""Time the segmentation editing tools, and the update of statistics that follows an edit."""

from itertools import cycle
from pathlib import Path

import numpy as np

from napari_covid_severity import Result
from napari_covid_severity.editing import brush
from napari_covid_severity.editing.brush import BrushStroke, Patch, apply_stroke
from napari_covid_severity.editing.components import select_lesion
from napari_covid_severity.editing.interpolation import interpolate_strokes
from napari_covid_severity.editing.region_growing import grow_region
from napari_covid_severity.segmentation.editor import SegmentationEditor

from .correction_accuracy import find_innermost_voxel
from .timing import Cases


def create_cases(result: Result, work_directory: Path) -> Cases:
    """Return edits of the segmentation in `result`."""
    hu, spacing, lungs, lesions = result.scan.hu, result.scan.spacing, result.lungs, result.lesions
    aerated_lungs = lungs * (lesions == 0)
    index = (voxel := find_innermost_voxel(lesions > 0, spacing))[0]
    slice_mask = lesions[index : index + 1] > 0
    end_indices = (index + np.array([-25, 25]) // spacing[0]).clip(0, len(hu) - 1).astype(int)
    strokes = [
        BrushStroke(brush.LESION, Patch((n, 0, 0), slice_mask)) for n in end_indices.tolist()
    ]
    editor, patch = SegmentationEditor(result.predictions), grow_region(hu, lungs, spacing, voxel)
    edited_lungs, edited_lesions = lungs.copy(), lesions.copy()
    brushes = cycle([brush.NO_LUNG, brush.LUNG_AND_LESION])

    def commit_stroke() -> None:
        apply_stroke(BrushStroke(next(brushes), patch), hu, edited_lungs, edited_lesions)
        editor.correct({n: (edited_lungs[n], edited_lesions[n]) for n in patch.slices})

    return {
        "grow from a click in the lung": lambda: grow_region(hu, lungs, spacing, voxel),
        "grow from a click in missed lung": lambda: grow_region(hu, aerated_lungs, spacing, voxel),
        "find the lesion at a click": lambda: select_lesion(lesions, spacing, voxel),
        "fill 50 mm between two slices": lambda: interpolate_strokes(
            strokes, lungs, lungs, spacing
        ),
        f"paint {len(patch.slices)} slices and recount them, on the viewer's thread": commit_stroke,
    }
