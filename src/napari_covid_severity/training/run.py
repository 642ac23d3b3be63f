"""State that every recipe shares: the data split, the base model and the output directory."""

import hashlib
import json
import shutil
from argparse import Namespace
from collections.abc import Iterable, Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch

from ..filesystem import path_exists, write_json
from ..model.loading import (
    EXAMPLES_FILE,
    FAST_NETWORK_FILE,
    SEGMENTER_FILE,
    STAGING_CLASSIFIER_FILE,
    STAGING_DENSENET_FILE,
    WEIGHTS_FILE,
    Model,
    Settings,
    load_model,
)
from . import hardware
from .data.case import Case, DataError
from .data.slices import CaseReader
from .data.sources import UNKNOWN_PATIENT
from .data.splits import get_patients, split_cases
from .loop import CHECKPOINT_FILE
from .tables import format_markdown_table

WORK_DIRECTORY = "run"  # checkpoints and curves; a model works without it
_PATIENTS_FILE, _MODEL_CARD_FILE = "patients.json", "README.md"
_MODEL_FILES = (WEIGHTS_FILE, EXAMPLES_FILE, FAST_NETWORK_FILE, SEGMENTER_FILE)
STAGING_FILES = (STAGING_CLASSIFIER_FILE, STAGING_DENSENET_FILE)  # valid only for their masks
_get_case_fields = attrgetter(
    *("patient", "label", "percent", "slice", "support_key", "true_axes", "corrections"),
    *("orientation", "intercept"),
)


class TrainingRun:
    """One invocation of a recipe.

    Args:
        options: Command-line options.
        with_masks: Whether to use only the cases that have masks.

    Raises:
        DataError: If the base model was trained on a test patient, or the output directory holds
            anything but a run with the same options.
    """

    def __init__(self, options: Namespace, *, with_masks: bool = False) -> None:
        self.options, self.output_directory = options, options.out
        self.base = load_model(options.base)
        self.split = split_cases(options, with_masks=with_masks)
        self.reader = CaseReader(
            self.base, lung_window=options.lung_window, slices_per_scan=options.slices_per_scan
        )
        self.is_main_process = hardware.get_rank() == 0
        reject_seen_patients(
            self.base.directory, get_patients(self.split.test), "Choose another test set."
        )
        self._check_output_directory()
        torch.manual_seed(options.seed)

    def filter_labelled(self, cases: Sequence[Case]) -> list[Case]:
        """Drop the ungraded `cases` under --use-readings; otherwise they are an error later."""
        return [case for case in cases if case.is_graded or not self.options.use_readings]

    @property
    def _recorded_options(self) -> dict[str, Any]:
        """The options that affect the result. Paths may name a patient, so only names are kept."""
        return {
            name: Path(value).name if isinstance(value, Path) or name == "weights" else value
            for name, value in vars(self.options).items()
            if name not in ("out", "run", "module", "needs", "bundle", "test", "base")
        }

    def _check_output_directory(self) -> None:
        """Refuse to resume another run's checkpoint, or to overwrite another model."""
        cases = [
            [(case.path.name, *_get_case_fields(case)) for case in part]
            for part in vars(self.split).values()
        ]
        expected = self._recorded_options | {"cases": _hash_text(repr(cases))}
        expected |= {"base": self.base.hash, "processes": hardware.get_world_size()}
        record_path = self.output_directory / WORK_DIRECTORY / "options.json"
        has_started = path_exists(record_path.parent / CHECKPOINT_FILE) or any(
            path.is_file() and path.parent != record_path.parent
            for path in self.output_directory.rglob("*")
        )
        if not has_started:  # a run that failed on invalid data may be overwritten
            if self.is_main_process:
                record_path.parent.mkdir(parents=True, exist_ok=True)
                write_json(record_path, expected)
        elif path_exists(record_path):
            actual = json.loads(record_path.read_bytes())
            if changed := [name for name in expected if actual.get(name) != expected[name]]:
                raise DataError(
                    f"{self.output_directory} holds a run that differs in: {', '.join(changed)}. "
                    "Choose another --out, or delete it."
                )
        else:
            raise DataError(f"{self.output_directory} is not empty. Choose another --out.")

    def copy_base_model(
        self,
        directory: Path,
        base: Model | None = None,
        exclude: Iterable[str] = (),
        **changes: Any,
    ) -> Settings:
        """Copy a model's files, and return its settings for the new model.

        Args:
            directory: Destination model directory.
            base: Model to copy; by default the run's base model.
            exclude: Names of files not to copy.
            **changes: Settings fields to replace.
        """
        base = base or self.base
        file_names = {*_MODEL_FILES, *STAGING_FILES} - set(exclude)
        if not base.has_fast_network:
            file_names.discard(FAST_NETWORK_FILE)  # if stale, it must not get the new hash
        directory.mkdir(parents=True, exist_ok=True)
        for name in file_names:
            if path_exists(base.directory / name):
                shutil.copyfile(base.directory / name, directory / name)
        return replace(base.settings, name=directory.resolve().name, **changes)

    def write_model_card(self, directory: Path, method: str, results: str | None) -> None:
        """Write the model card, and the hashes of the training patients, which `evaluate` checks.

        Args:
            directory: Model directory.
            method: Description of the training.
            results: Test results in Markdown; None without test patients.
        """
        patients = get_patients([*self.split.train, *self.split.validation]) - {UNKNOWN_PATIENT}
        hashes = sorted({*map(_hash_text, patients), *_load_patient_hashes(self.base.directory)})
        (directory / _PATIENTS_FILE).write_text(json.dumps(hashes) + "\n")
        splits = vars(self.split)
        sizes = [[name, len(get_patients(cases)), len(cases)] for name, cases in splits.items()]
        options = [(k, str(v)) for k, v in self._recorded_options.items() if v is not None]
        if load_model(directory).masks_hash != self.base.masks_hash:
            method += (
                " Its masks are new, so to stage with it, run `covid-severity train staging` with "
                "this folder as `--base`."
            )
        sections = [
            f"# {directory.resolve().name}\n\n{method}\n",
            "For research; not a medical device. It measures extent, and does not tell COVID-19 "
            "from other pneumonia.\n",
            f"It holds weights of the model `{self.base.settings.name}` ({self.base.hash}), whose "
            "terms apply. The bundled model's are CC BY-NC-SA 4.0.\n",
            "## Data\n\n" + format_markdown_table(["Part", "Patients", "Cases"], sizes),
            "## Options\n\n" + format_markdown_table(["Option", "Value"], options),
            "## Results\n\n" + (results or "None: no patients were held out for testing.\n"),
        ]
        (directory / _MODEL_CARD_FILE).write_text("\n".join(sections), "utf-8")


def reject_seen_patients(model_directory: Path, names: set[str], hint: str) -> None:
    """Raise `DataError`, with `hint`, if the model in `model_directory` was trained on `names`."""
    seen_patients = _load_patient_hashes(model_directory)
    if shared_patients := sorted(name for name in names if _hash_text(name) in seen_patients):
        raise DataError(
            f"The model {model_directory} was trained on the patients "
            f"{', '.join(shared_patients[:10])}, so it cannot be tested on them. {hint}"
        )


def _load_patient_hashes(model_directory: Path) -> set[str]:
    record_path = model_directory / _PATIENTS_FILE
    return set(json.loads(record_path.read_bytes())) if path_exists(record_path) else set()


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
