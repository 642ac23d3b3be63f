"""The implementation of each `covid-severity support` action."""

import argparse
from functools import cached_property
from pathlib import Path

from PIL import Image

from ..analysis import Analysis, create_backend, load_prototypes
from ..classification.grades import GRADES
from ..classification.prototypes import Example, Prototypes
from ..errors import StorageError
from ..model.loading import Model, load_model
from ..rendering.display import apply_window
from ..results.support_update import SupportUpdate
from ..scan import Scan, ScanError, read_scan
from ..store.database import compute_slice_key
from ..store.reading import Reading
from ..store.support_set import DEFAULT_NAME, SupportSet
from .options import get_read_options
from .output import print_record, process_scans


class SupportActions:
    """Has a method `run_ACTION` for each action, which reads the parsed `options`."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._path = options.support_set or SupportSet.path_of(DEFAULT_NAME)

    def run_add(self) -> int:
        """Add one slice of each scan, and return the exit status."""
        options, support_set = self._options, SupportSet(self._path)
        label = support_set.class_named(options.grade)

        def add_example(source: str) -> None:
            scan = read_scan(source, **get_read_options(options))
            index = self._get_slice_index(scan)
            reading = Reading.existing(scan, options.reading) if options.reading else None
            analysis = Analysis(scan, self._model)
            backend = create_backend(self._model, options.device)
            analysis.run(backend, lambda: reading, preview=False)
            result = analysis.create_result(self._load_prototypes(support_set))
            key = compute_slice_key(scan.hu[index])
            has_masks = any(item.key == key and item.masks for item in support_set.examples())
            if has_masks and not result.predictions.corrected[index]:
                # Keep the stored masks, which may have been corrected.
                support_set.relabel([key], label, added_by=options.by)
            else:
                support_set.add_slice(result, index, label, added_by=options.by)
            prototypes = self._load_prototypes(support_set)
            update = SupportUpdate.from_prototypes(key, index, result, prototypes)
            self._print_result(
                f"{source}: added as {label} ({key}). {update}".rstrip(),
                source=source,
                slice=index,
                grade=label,
                key=key,
                changed_slices=update.changed_slices,
                set_aside=update.exclusion_reason,
            )

        return process_scans(options.scans, add_example, as_json=options.json)

    def run_list(self) -> None:
        """Print the bundled examples in use, then the user's."""
        prototypes = self._load_prototypes()
        suspects, excluded = prototypes.suspected_label_errors, prototypes.set_aside
        bundled = [example for example in prototypes.examples if example.origin == "bundled"]
        for example in (*bundled, *self._support_set.examples()):
            self._print_example(example, suspects.get(example.key), excluded.get(example.key))

    def run_check(self) -> None:
        """Print the leave-one-out agreement, the exclusions and the suspected label errors."""
        prototypes = self._load_prototypes()
        agreement, excluded = prototypes.agreement, prototypes.set_aside
        suspects = prototypes.suspected_label_errors
        lines = [
            "Too few examples to check."
            if agreement is None
            else f"Leave-one-out agreement: {agreement:.0%}",
            *_format_exclusions(excluded),
            *(f"{key} looks like {suspects[key]}" for key in suspects if key not in excluded),
        ]
        record = {"agreement": agreement, "looks_like": suspects, "set_aside": excluded}
        self._print_result("\n".join(lines), **record, hash=prototypes.hash)

    def run_relabel(self) -> None:
        """Change the label of examples."""
        keys = self._options.keys
        self._support_set.relabel(keys, self._options.grade, added_by=self._options.by)
        excluded = self._load_prototypes().set_aside
        lines = [f"Relabelled {len(keys)}.", *_format_exclusions(excluded)]
        self._print_result("\n".join(lines), relabelled=keys, set_aside=excluded)

    def run_remove(self) -> None:
        """Remove examples by key."""
        self._support_set.remove(self._options.keys)
        self._print_result(f"Removed {len(self._options.keys)}.", removed=self._options.keys)

    def run_reset(self) -> None:
        """Remove all of the user's examples."""
        keys = [example.key for example in self._support_set.examples()]
        self._support_set.reset()
        self._print_result(f"Removed {len(keys)}. `support undo` restores them.", removed=keys)

    def run_undo(self) -> None:
        """Undo the last change to the examples."""
        labels = self._support_set.undo()
        lines = [f"{key} is now {label or 'out of the set'}" for key, label in labels.items()]
        self._print_result("\n".join(lines) or "There is nothing to undo.", labels=labels)

    def run_sets(self) -> None:
        """Print the named sets."""
        for name in SupportSet.list_names():
            path = SupportSet.path_of(name)
            self._print_result(f"{name:20} {path}", name=name, path=str(path))

    def run_create(self) -> None:
        """Create an empty set."""
        options = self._options
        if bool(options.name) == bool(options.support_set):
            raise StorageError("Give the new set either a NAME or a path with --support-set.")
        classes = options.classes or GRADES
        path = options.support_set or SupportSet.path_of(options.name)
        self._print_created(SupportSet.create(path, classes, bundled=not options.no_bundled))

    def run_bundled(self) -> None:
        """Enable or disable the bundled examples."""
        self._support_set.uses_bundled = is_enabled = self._options.state == "on"
        self._print_result(f"The bundled examples are {self._options.state}.", bundled=is_enabled)

    def run_export(self) -> None:
        """Copy the set to a file and, with --pictures, write its images as PNG files."""
        copy = self._support_set.export(self._options.file)
        if self._options.pictures:
            directory = Path(self._options.pictures)
            directory.mkdir(parents=True, exist_ok=True)
            for example in copy.examples():
                image = Image.fromarray(apply_window(copy.pixels(example.key)))
                image.save(directory / f"{example.key}.png")
        hint = " Check its images (--pictures DIR) for burnt-in text before you share it."
        self._print_created(copy, hint)

    def run_import(self) -> None:
        """Copy a file to a named set."""
        options, source = self._options, SupportSet.existing(self._options.file)
        path = options.support_set or SupportSet.path_of(options.name or source.name)
        self._print_created(source.export(path))

    def run_merge(self) -> None:
        """Add the examples of a file, keeping the user's label where they conflict."""
        added, conflicts = SupportSet(self._path).merge(SupportSet.existing(self._options.file))
        text = f"Added {added}. Kept your label on {conflicts} that the file labels differently."
        self._print_result(text, added=added, disputed=conflicts)

    @cached_property
    def _support_set(self) -> SupportSet:
        return SupportSet.existing(self._path)

    @cached_property
    def _model(self) -> Model:
        return load_model(self._options.model)

    def _load_prototypes(self, support_set: SupportSet | None = None) -> Prototypes:
        return load_prototypes(self._model, support_set or self._support_set, self._options.device)

    def _get_slice_index(self, scan: Scan) -> int:
        index, last_index = self._options.slice, len(scan.hu) - 1
        if scan.is_single_slice and not index:
            return 0
        if index is None or not 0 <= index <= last_index:
            raise ScanError(f"Choose a slice with --slice, from 0 at the head to {last_index}.")
        return index

    def _print_result(self, text: str, **record: object) -> None:
        print_record(record, text, as_json=self._options.json)

    def _print_example(self, example: Example, prediction: str | None, reason: str | None) -> None:
        """`prediction` is the class that contradicts its label; `reason` is why it is excluded."""
        provenance = f"{example.added_at} {example.added_by}"
        text = f"{example.key:17} {example.label:10} {example.origin:8} {provenance}".rstrip()
        if example.slice is not None:
            text += f"  slice {example.slice} of scan {example.scan[:8]}"
        if reason or prediction:
            text += f"  excluded: {reason}" if reason else f"  looks like {prediction}"
        row = {k: v for k, v in vars(example).items() if k not in ("label", "masks")}
        self._print_result(
            text, grade=example.label, **row, looks_like=prediction, set_aside=reason
        )

    def _print_created(self, support_set: SupportSet, hint: str = "") -> None:
        example_count = len(support_set.examples())
        text = f"Created {support_set.path} with {example_count} examples.{hint}"
        self._print_result(text, path=str(support_set.path), examples=example_count)


def _format_exclusions(reasons: dict[str, str]) -> list[str]:
    return [f"{key} is excluded: {reason}." for key, reason in reasons.items()]
