"""The user's support set: labelled slices in one SQLite file."""

import getpass
import re
import shutil
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from tempfile import mkdtemp
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ..classification.grades import GRADES
from ..classification.prototypes import Example, Prototypes
from ..concurrency.threads import run_in_threads
from ..errors import StorageError
from ..filesystem import get_data_directory, path_exists, write_atomically
from ..model.loading import Model
from ..results.result import Result
from ..scan.watermark import is_synthetic
from . import support_tables as tables
from .database import Store
from .embedding_cache import EmbedFunction, delete_stale_embeddings, load_embeddings, save_embedding
from .provenance import build_origin, find_outdated_examples
from .support_tables import SliceImage

DEFAULT_NAME = "default"
SUFFIX = ".sqlite"


class SupportSet:
    """The user's labelled slices, which adjust the class prototypes.

    Each change is on disk when its method returns, and `undo` reverts it.

    Args:
        path: The file, which the first change creates. By default, the user's default set.

    Raises:
        StorageError: The file is corrupt or is not a support set.

    >>> from napari_covid_severity.scan.sample import synthetic_scan
    >>> support = SupportSet.practice()  # for a real scan: SupportSet("mine.sqlite")
    >>> key = support.add(synthetic_scan().hu[30], "ct 2")
    >>> [example.label for example in support.examples()]
    ['CT-2']
    >>> support.undo() == {key: None}
    True
    """

    def __init__(self, path: str | Path | None = None) -> None:
        self._store = Store(self.path_of(DEFAULT_NAME) if path is None else path, tables.FORMAT)
        self.path, self.name = self._store.path, self._store.path.stem
        self.change_count = 0  # changes made through this object and not undone
        self.is_practice = False
        self._own_tokens: set[str] = set()
        with self._store.read_transaction() as database:
            self._initial_tokens = {None, *tables.read_changes(database).values()}

    @staticmethod
    def get_default_directory() -> Path:
        """Return the directory of the user's named sets."""
        return get_data_directory() / "support-sets"

    @classmethod
    def path_of(cls, name: str) -> Path:
        """Return the path of the set called `name` in the default directory."""
        if not re.fullmatch(r"\w[\w ()+-]{0,63}", name):
            raise StorageError("A set's name has up to 64 letters, digits, spaces and hyphens.")
        return cls.get_default_directory() / f"{name}{SUFFIX}"

    @classmethod
    def list_names(cls) -> list[str]:
        """List the sets in the default directory, with the default set first."""
        paths = cls.get_default_directory().glob(f"*{SUFFIX}")
        return list(dict.fromkeys([DEFAULT_NAME, *sorted(path.stem for path in paths)]))

    @classmethod
    def existing(cls, path: "str | Path | SupportSet") -> "SupportSet":
        """Open the set at `path`, which must exist, so that a typo is not read as an empty set."""
        if isinstance(path, SupportSet):
            return path
        support = cls(path)
        if not path_exists(support.path) and support.path != cls.path_of(DEFAULT_NAME):
            raise StorageError(f"There is no support set at {support.path}.")
        return support

    @classmethod
    def create(
        cls, path: str | Path, classes: str | Sequence[str] = GRADES, bundled: bool = True
    ) -> Self:
        """Create an empty set.

        Args:
            path: The file, which must not exist.
            classes: 2 to 9 distinct names, as a sequence or separated by commas or semicolons.
                If one class is healthy lung, it must be first.
            bundled: Initial value of `uses_bundled`.
        """
        if isinstance(classes, str):
            classes = re.split("[,;]", classes)
        classes = [name.strip() for name in classes if name.strip()]
        if not 2 <= len(classes) <= 9 or len(set(map(_normalize_name, classes))) < len(classes):
            raise StorageError("A support set needs 2 to 9 classes, each with its own name.")
        support = cls(path)
        with support._store.create_transaction() as database:
            tables.write_setting(database, "classes", classes)
            tables.write_setting(database, "bundled", bundled)
        return support

    @classmethod
    def practice(cls, classes: str | Sequence[str] = GRADES, bundled: bool = True) -> Self:
        """Create a temporary set that accepts synthetic slices and is deleted with its object.

        Args:
            classes: Class names, as for `create`.
            bundled: Initial value of `uses_bundled`.
        """
        directory = mkdtemp(prefix="covid-severity-")
        support = cls.create(Path(directory, f"practice{SUFFIX}"), classes, bundled)
        support.is_practice = True
        weakref.finalize(support, shutil.rmtree, directory, ignore_errors=True)
        return support

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names."""
        return self._read_settings().classes

    @property
    def uses_bundled(self) -> bool:
        """Whether the model's bundled examples are included, for the classes that it has."""
        return self._read_settings().bundled

    @uses_bundled.setter
    def uses_bundled(self, value: bool) -> None:
        with self._store.write_transaction() as database:
            tables.write_setting(database, "bundled", value)

    def class_named(self, typed: str) -> str:
        """Return the class that matches `typed`, ignoring case, spaces, underscores and hyphens."""
        classes = self.classes
        for name in classes:
            if _normalize_name(name) == _normalize_name(typed):
                return name
        raise StorageError(f"Expected one of the grades {', '.join(classes)}; got {typed!r}.")

    def examples(self) -> list[Example]:
        """Return the user's examples, oldest first."""
        with self._store.read_transaction() as database:
            return tables.read_examples(database)

    def pixels(self, key: str) -> NDArray[np.int16]:
        """Return the slice of the example `key`, in HU."""
        return self.load_image(key).hu

    def load_image(self, key: str) -> SliceImage:
        """Return the slice and the masks of the example `key`."""
        with self._store.read_transaction() as database:
            if image := tables.read_compressed_image(database, key):
                return image.decompress()
        raise self._make_key_error(key)

    def add(self, hu: NDArray, label: str, *, added_by: str | None = None) -> str:
        """Add a slice without masks, or relabel it if it is present, and return its key.

        Args:
            hu: 2-D axial slice in HU.
            label: One of `classes`.
            added_by: The author, by default the login name.
        """
        if hu.ndim != 2:
            raise StorageError(f"Expected one slice, got an array of shape {hu.shape}.")
        label = self.class_named(label)
        self._reject_synthetic(hu)
        with self._record_change() as change:
            key = tables.insert_image(change.database, hu)
            change.set_example(key, _create_example(key, label, added_by))
        return key

    def add_slice(
        self, result: Result, index: int, label: str, *, added_by: str | None = None
    ) -> str:
        """Add or relabel a slice with its current masks and its origin, and return its key.

        Args:
            result: The analysed scan.
            index: Index of a slice that contains lung, counted from the head.
            label: One of `classes`.
            added_by: The author, by default the login name.
        """
        predictions, hu, label = result.predictions, result.scan.hu, self.class_named(label)
        if not 0 <= index < len(hu):
            raise StorageError(f"Expected a slice from 0 at the head to {len(hu) - 1}: {index}.")
        self._reject_synthetic(hu[index])
        # A single apical or basal slice has too little lung for `has_lungs`, or none is detected.
        is_lung_tip = len(hu) == 1 and (predictions.lung_pixels.any() or label == GRADES[0])
        if not (result.slice_has_lung[index] or is_lung_tip):
            raise StorageError(
                f"No lung was found on slice {index}, so it has nothing to teach. If the "
                "segmentation misses the lung, paint it in the viewer first."
            )
        origin = build_origin(predictions, index)
        with self._record_change() as change:
            database, vector = change.database, predictions.embeddings[index]
            key = tables.insert_image(database, hu[index])
            # An origin without masks must not overwrite stored masks.
            is_newer = origin.masks or not tables.read_origin(database, key).masks
            example = _create_example(key, label, added_by)
            change.set_example(key, example, origin if is_newer else None)
            save_embedding(database, key, predictions.model, origin.masks_key, vector)
        return key

    def follow_masks(self, result: Result, key_of: Callable[[int], str] | None = None) -> None:
        """Update the examples from a scan to its corrected masks, without an undo entry.

        Args:
            result: The scan with its current masks.
            key_of: Returns the key for a slice index, possibly from a cache.
        """
        predictions, model = result.predictions, result.predictions.model
        if not (outdated := find_outdated_examples(self.examples(), predictions, key_of)):
            return
        with self._store.write_transaction() as database:
            for key, index in outdated.items():
                origin, vector = build_origin(predictions, index), predictions.embeddings[index]
                tables.write_origin(database, key, origin)
                delete_stale_embeddings(database, key, model)
                save_embedding(database, key, model, origin.masks_key, vector)

    def relabel(self, keys: Iterable[str], label: str, *, added_by: str | None = None) -> None:
        """Give the examples `keys` a new `label`, and `added_by` or the login name as author."""
        label = self.class_named(label)
        self._update_examples({key: _create_example(key, label, added_by) for key in keys})

    def remove(self, keys: Iterable[str]) -> None:
        """Remove the examples `keys`."""
        self._update_examples(dict.fromkeys(keys))

    def reset(self) -> None:
        """Remove all of the user's examples."""
        if keys := [example.key for example in self.examples()]:
            self.remove(keys)

    def undo(self, *, only_own: bool = False) -> dict[str, str | None]:
        """Undo this object's last change or, with none left, the last from before it was opened.

        Args:
            only_own: Whether to undo only changes made through this object.

        Returns:
            The restored label of each affected key, or None for a removed example.

        Raises:
            StorageError: The next change was made by another window or program since opening.
        """
        with self._store.write_transaction() as database:
            changes = tables.read_changes(database)
            own = [number for number, token in changes.items() if token in self._own_tokens]
            if not (numbers := own or ([] if only_own else list(changes))):
                self.change_count = 0
                return {}
            if not own and changes[numbers[0]] not in self._initial_tokens:
                raise StorageError(
                    "The last change to this set was made in another window or program. Undo it "
                    "there, or open the set again."
                )
            labels = tables.undo_change(database, numbers[0])
        self.change_count = max(0, self.change_count - 1)
        return labels

    def for_one_change(self) -> Self:
        """Return another handle to this set, which tracks its own changes separately."""
        handle = copy(self)  # reopening would repeat the integrity check
        # The reference to `self` keeps a practice set's file alive.
        vars(handle).update(_own_tokens=set(), change_count=0, _parent=self)
        return handle

    def merge(self, other: "SupportSet") -> tuple[int, int]:
        """Copy in the examples of `other`. On a conflict, this set's label is kept.

        Returns:
            The number of examples added, and the number of conflicts.
        """
        other._store.check_integrity()  # copying would give corrupt rows a valid checksum
        incoming = other.examples()
        if unknown := {example.label for example in incoming} - set(self.classes):
            raise StorageError(
                f"This set has no class {', '.join(sorted(unknown))}. Import the file as a set "
                "of its own."
            )
        labels = {example.key: example.label for example in self.examples()}
        new = [example for example in incoming if example.key not in labels]
        if new:
            with self._record_change() as change, other._store.read_transaction() as source:

                def copy_examples() -> Iterator[tables.CompressedImage]:
                    for example in new:
                        image = tables.copy_image(source, change.database, example.key)
                        change.set_example(example.key, example, image.origin)
                        yield image

                # Decompression detects corrupt images, which rolls back the whole change.
                run_in_threads(lambda i: self._reject_synthetic(i.decompress().hu), copy_examples())
        return len(new), sum(labels.get(e.key, e.label) != e.label for e in incoming)

    def export(self, path: str | Path) -> "SupportSet":
        """Copy the current examples, without the undo history, to a new set at `path`."""
        path = Path(path).expanduser()
        if path_exists(path):
            raise StorageError(f"{path} exists already. Choose another name.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path:
            exported = SupportSet.create(temporary_path, self.classes, self.uses_bundled)
            exported.merge(self)
            with exported._store.write_transaction() as database:
                tables.delete_history(database, 1, 1)
        return SupportSet(path)

    def prototypes(self, model: Model, embed: EmbedFunction) -> Prototypes:
        """Build the classifier.

        Args:
            model: Supplies the bundled examples, and identifies the cached embeddings.
            embed: Computes the embeddings that are not cached for `model`.
        """
        classes, added, uses_bundled = self.classes, self.examples(), self.uses_bundled
        bundled = Prototypes.from_model(model)
        has_all_grades = {example.label for example in added} == set(GRADES)
        if classes == GRADES and uses_bundled and not (bundled.is_ordinal or has_all_grades):
            reason = "this model has classes of its own, and the set lacks examples of some grades"
            unused = {example.key: reason for example in added}
            return replace(bundled, name=self.name, unused_examples=unused)
        indices = [n for n, label in enumerate(model.labels) if uses_bundled and label in classes]
        examples = [*(bundled.examples[index] for index in indices), *added]
        vectors = load_embeddings(added, self._store, model, self.load_image, embed)
        embeddings = np.vstack([model.embeddings[indices], *vectors])
        return Prototypes(model, classes, examples, embeddings, self.name)

    def _reject_synthetic(self, hu: NDArray) -> None:
        if not self.is_practice and is_synthetic(hu):
            raise StorageError(
                "This slice is from the synthetic chest, and would change the grades of real "
                "scans. Practise on it in the viewer, or with SupportSet.practice()."
            )

    def _update_examples(self, examples: dict[str, Example | None]) -> None:
        with self._record_change() as change:
            for key, example in examples.items():
                query = "SELECT 1 FROM examples WHERE key = ?"
                if not change.database.execute(query, (key,)).fetchone():
                    raise self._make_key_error(key)
                change.set_example(key, example)

    @contextmanager
    def _record_change(self) -> Generator[tables.Change]:
        with self._store.write_transaction() as database:
            yield (change := tables.Change(database))
        self._own_tokens.add(change.token)
        self.change_count += 1

    def _read_settings(self) -> tables.Settings:
        with self._store.read_transaction() as database:
            return tables.read_settings(database)

    def _make_key_error(self, key: str) -> StorageError:
        return StorageError(f"The set {self.name!r} has no example of yours with the key {key!r}.")


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


def _create_example(key: str, label: str, added_by: str | None) -> Example:
    timestamp = datetime.now(UTC).isoformat(timespec="seconds")
    return Example(key, label, "user", added_by or getpass.getuser(), timestamp)
