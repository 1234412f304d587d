"""A copy of the files that an upgrade may change in a stopped node's directory.

An earlier release refuses or erases a migrated database, and may refuse a new setting. Call these
functions as the service's user, who controls the directory and any symbolic links in it.
"""

import os
import shutil
from pathlib import Path

_BACKUP_NAME = ".before-upgrade"
# Settings, credentials, and databases with their journals.
_FILE_PATTERNS = ("*", "*/*.db", "*/*.db-*")
_CACHE_PATTERNS = ("index/index.db*", "index/decoded.db*")  # any release can rebuild these


def create_backup(node_directory: Path) -> None:
    delete_backup(node_directory)
    backup_directory = node_directory / _BACKUP_NAME
    (backup_directory / "blobs").mkdir(parents=True)
    for path in _list_files(node_directory):
        (backup_directory / path.parent).mkdir(exist_ok=True)
        shutil.copy2(node_directory / path, backup_directory / path)
        with (backup_directory / path).open("rb") as file:
            os.fsync(file.fileno())
    _link_blobs(node_directory, backup_directory)


def restore_backup(node_directory: Path) -> None:
    """Restore each backed-up file, and delete those that did not exist at the time of backup."""
    backup_directory = node_directory / _BACKUP_NAME
    backed_up_paths = _list_files(backup_directory)
    for path in _list_files(node_directory) - backed_up_paths:
        (node_directory / path).unlink()
    for path in backed_up_paths:
        (node_directory / path.parent).mkdir(exist_ok=True)
        (backup_directory / path).replace(node_directory / path)
    _link_blobs(backup_directory, node_directory)


def delete_backup(node_directory: Path) -> None:
    shutil.rmtree(node_directory / _BACKUP_NAME, ignore_errors=True)


def _list_files(directory: Path) -> set[Path]:
    paths = {
        path.relative_to(directory)
        for pattern in _FILE_PATTERNS
        for path in directory.glob(pattern)
        if path.is_file() and not path.is_symlink()
    }
    return {
        path
        for path in paths
        if path.parts[0] != _BACKUP_NAME and not any(map(path.match, _CACHE_PATTERNS))
    }


def _link_blobs(source_directory: Path, target_directory: Path) -> None:
    """A blob never changes, but a release deletes those that its database no longer names."""
    for source_path in source_directory.glob("blobs/*"):
        target_path = target_directory / "blobs" / source_path.name
        if source_path.is_file() and not target_path.exists():
            target_path.hardlink_to(source_path)
