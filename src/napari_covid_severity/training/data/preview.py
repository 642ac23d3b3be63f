"""`covid-severity train data`."""

from argparse import Namespace

from ..tables import format_markdown_table
from .classes import get_class_index, normalize_class_names
from .splits import get_patients, split_cases


def run_command(options: Namespace) -> None:
    """Print the class counts and the patients of each split that the `options` produce."""
    classes, rows, patient_lines = normalize_class_names(options.classes), [], []
    for part, cases in vars(split_cases(options)).items():
        graded = [
            case for case in cases if case.is_graded or not (case.has_masks or options.use_readings)
        ]
        labels = [get_class_index(case, classes) for case in graded]
        counts = [labels.count(n) for n in range(len(classes))]
        mask_count = sum(bool(case.has_masks or case.corrections) for case in cases)
        rows.append([part, len(get_patients(cases)), *counts, mask_count])
        patient_lines.append(f"{part}: {', '.join(sorted(get_patients(cases)))}")
    print(
        format_markdown_table(["Cases", "Patients", *classes, "With masks"], rows),
        *patient_lines,
        sep="\n",
    )
