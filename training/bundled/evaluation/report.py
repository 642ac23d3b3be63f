"""Assemble the model card's tables. Each scan and slice is analysed once per device."""

from pathlib import Path

from napari_covid_severity import Result, analyse
from napari_covid_severity.model.loading import Model

from ... import public_data
from . import (
    consolidation,
    custom_classes,
    lobes,
    quantization,
    segmentation,
    severe_disease,
    slice_grades,
    support_updates,
    variations,
)
from .inference import analyse_slices

# Scans without pneumonia, to which synthetic disease is added.
_HEALTHY_SCAN_NAMES = {"lidc0003", "interobs05", "lungdx1-soft", "lidc0314"}


def create_report(model: Model, data_directory: Path) -> str:
    """Evaluate `model` on the validation patients in `data_directory`, and return Markdown."""
    masked_volumes = public_data.load_volumes(data_directory, validation=True)
    other_volumes = public_data.load_other_volumes(data_directory, validation=True)
    volumes = [
        (
            stack,
            analyse(public_data.create_scan(stack.hu, stack.spacing), model=model, device="cpu"),
        )
        for stack in masked_volumes + other_volumes
        if stack.lungs_shown != "none"
    ]
    masked_results = {stack.name: result for stack, result in volumes[: len(masked_volumes)]}
    healthy = {stack.name: result for stack, result in volumes if stack.name in _HEALTHY_SCAN_NAMES}
    stacks = public_data.load_masked_slices(data_directory, validation=True)
    slices = list(zip(stacks, analyse_slices((s.hu[0] for s in stacks), model), strict=True))

    sections = [
        *_create_grade_tables(model, data_directory, list(masked_results.values())),
        slice_grades.create_diagnosis_table(model, data_directory),
        segmentation.create_table(volumes, slices),
        variations.create_table(model, masked_results),
    ]
    if healthy:
        sections += [
            custom_classes.create_table(model, data_directory, slices, list(healthy.values())),
            severe_disease.create_table(model, healthy),
        ]
    sections += [*lobes.create_tables(data_directory), consolidation.create_table(slices)]
    return "\n\n".join(sections)


def _create_grade_tables(
    model: Model, data_directory: Path, volume_results: list[Result]
) -> list[str]:
    slices = public_data.load_percent_slices(data_directory, validation=True)
    results = list(analyse_slices((item.hu for item in slices), model))
    return [
        *slice_grades.create_tables(slices, results),
        quantization.create_table(model, slices, results, volume_results),
        support_updates.create_table(slices, results),
    ]
