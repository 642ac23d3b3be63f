"""Updating an output directory without losing the user's files or leaving stale ones."""

import hashlib
import json
import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..filesystem import get_data_directory, path_exists, remove_file, write_json
from ..model.loading import hash_file

CHECKSUMS_FILE = ".checksums"
BACKUP_PREFIX = "earlier-"  # followed by a number
_RUN_METADATA_KEYS = ("source", "folder", "series", "inputs", "export_errors")  # not hashed


class DirectoryUpdate:
    """A replacement of the files in an output directory.

    The constructor moves existing files to a backup directory, so a later crash loses nothing.

    Args:
        directory: Output directory.
        names: Every file name that a run may write. The first is the JSON record, whose presence
            marks the directory as complete.
        export_names: The subset of `names` that is written only on request.
        anonymous: Whether the directory must contain no patient identifiers.
    """

    def __init__(
        self,
        directory: Path,
        names: Sequence[str],
        export_names: Collection[str],
        *,
        anonymous: bool,
    ) -> None:
        self._directory, self._names, self._export_names = directory, names, export_names
        self._previous, self._previous_mtime = _read_checksums(directory / CHECKSUMS_FILE)
        self._backup: Path | None = None
        if any(path_exists(directory / name) for name in names):
            # Releases that wrote no checksums could leave patient names in anonymous output.
            is_unsafe = anonymous and not self._previous
            parent = get_data_directory() / "earlier" / directory.name if is_unsafe else directory
            self._backup = _create_backup_directory(parent)
        for name in (*names, CHECKSUMS_FILE):
            if self._backup and path_exists(directory / name):
                shutil.move(directory / name, self._backup / name)
            remove_file(directory / name)

    def commit(
        self,
        record: dict[str, Any],
        restorable_names: Collection[str] = (),
        sources: Collection[Path] = (),
        *,
        by_reader: bool = False,
    ) -> dict[str, Any]:
        """Write the record and the checksums. Call this after writing all other files.

        Args:
            record: JSON object to write.
            restorable_names: Exports to restore from the backup if neither the result nor any
                of `sources` has changed.
            sources: Input files whose headers the exports contain.
            by_reader: Whether the result contains a reader's work, which later updates back up.

        Returns:
            `record`, with `earlier_files` added if a backup remains.
        """
        directory, record_name = self._directory, self._names[0]
        written = [name for name in self._names if path_exists(directory / name)]
        hashes = {name: hash_file(directory / name) for name in written}
        content = {key: value for key, value in record.items() if key not in _RUN_METADATA_KEYS}
        volumes = [hashes[name] for name in written if name not in self._export_names]
        digest = hashlib.sha256(json.dumps([content, volumes], sort_keys=True).encode()).hexdigest()
        if self._backup:
            is_same = digest == self._previous.get("result") and self._are_unmodified(sources)
            for name in restorable_names if is_same else ():
                if path_exists(self._backup / name):
                    (self._backup / name).replace(directory / name)
                    hashes[name] = self._previous["files"].get(name, "")
            self.prune_backup(rewritten_names=(*hashes, record_name) if is_same and hashes else ())
        if self._backup:
            location = self._backup.name if self._backup.parent == directory else str(self._backup)
            record = record | {"earlier_files": location}
        write_json(directory / record_name, record)
        hashes[record_name] = hash_file(directory / record_name)
        checksums = {"result": digest, "by_reader": by_reader, "files": hashes}
        write_json(directory / CHECKSUMS_FILE, checksums)
        return record

    def prune_backup(self, rewritten_names: Collection[str] = ()) -> None:
        """Delete the backup unless it contains an edited file, an export or a reader's work.

        Args:
            rewritten_names: Files written again from the same result. They need a backup only if
                they were edited.
        """
        if self._backup is None:
            return
        previous_hashes = self._previous.get("files", {})
        for name in self._names:
            if path_exists(path := self._backup / name):
                if not path.is_file() or hash_file(path) != previous_hashes.get(name):
                    return
                is_user_data = name in self._export_names or self._previous["by_reader"]
                if is_user_data and name not in rewritten_names:
                    return
        shutil.rmtree(self._backup)
        self._backup = None

    def _are_unmodified(self, sources: Collection[Path]) -> bool:
        try:
            times = [max(stat.st_mtime, stat.st_ctime) for stat in map(Path.stat, sources)]
        except OSError:
            return False
        return max(times, default=0) <= self._previous_mtime


def _read_checksums(path: Path) -> tuple[dict[str, Any], float]:
    """Return the file's content and modification time, or ({}, 0) if it is missing or corrupt."""
    with suppress(OSError, ValueError):
        match checksums := json.loads(path.read_bytes()):
            case {"result": str(), "by_reader": bool(), "files": dict()}:
                return checksums, path.stat().st_mtime
    return {}, 0


def _create_backup_directory(parent: Path) -> Path:
    """Use the number after the highest existing one, so that gaps are never filled."""
    suffixes = [path.name.removeprefix(BACKUP_PREFIX) for path in parent.glob(f"{BACKUP_PREFIX}*")]
    number = max((int(suffix) for suffix in suffixes if suffix.isdecimal()), default=0) + 1
    directory = parent / f"{BACKUP_PREFIX}{number}"
    directory.mkdir(parents=True)
    return directory
