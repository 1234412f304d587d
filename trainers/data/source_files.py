"""Listing the files of a data source, and checking that the source can be scanned.

A name is a path relative to the source, with `/` as the separator.
"""

import os
import shlex
import stat
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from opl.trainers.data.hashing import hash_to_int64
from opl.trainers.data.paths import format_path, is_ignored_name

ROOT_NAME = ""  # the source itself, which is a directory or a single file


class FileEntry(NamedTuple):
    """A file of a data source, or a path that cannot be listed because of `error`."""

    name: str
    signature: int  # changes whenever the file may have changed
    modified_at: float
    error: str = ""


def compute_file_signature(name: str, file_stat: os.stat_result) -> int:
    # `st_ctime` also detects new permissions, and copies that preserve the modification time.
    return hash_to_int64(
        f"{name!a} {file_stat.st_size} {file_stat.st_mtime_ns} {file_stat.st_ctime_ns}".encode()
    )


def join_path(parent: str, name: str) -> str:
    """Join two paths, of which either may be empty."""
    return f"{parent}/{name}" if parent and name else parent or name


def walk_files(root: Path, name: str = ROOT_NAME) -> Iterator[FileEntry]:
    """Yield every file at or below `name`, in arbitrary order and in constant memory."""
    return _walk_path(join_path(str(root), name), name, frozenset())


def _walk_path(
    path: str, name: str, ancestor_inodes: frozenset[tuple[int, int]]
) -> Iterator[FileEntry]:
    try:
        file_stat = os.stat(path)  # noqa: PTH116 - a Path per file doubles the time of a scan
        inode = (file_stat.st_dev, file_stat.st_ino)
        if stat.S_ISREG(file_stat.st_mode):
            yield FileEntry(name, compute_file_signature(name, file_stat), file_stat.st_mtime)
        elif stat.S_ISDIR(file_stat.st_mode) and inode not in ancestor_inodes:
            ancestor_inodes |= {inode}
            with os.scandir(path) as children:
                for child in children:
                    if not is_ignored_name(child.name):
                        child_name = join_path(name, child.name)
                        yield from _walk_path(child.path, child_name, ancestor_inodes)
    except (FileNotFoundError, NotADirectoryError):
        if name != ROOT_NAME:
            with suppress(OSError):  # unless it is a link, the file was deleted
                target = format_path(Path(path).readlink())
                error_message = (
                    f"link points to {target}, which does not exist; if it is on a drive,"
                )
                error_message += " check that it is mounted"
                yield FileEntry(
                    name, hash_to_int64(f"{name!a} {target!a}".encode()), 0, error_message
                )
    except OSError as error:
        signature = hash_to_int64(f"{name!a} {error.errno}".encode())
        yield FileEntry(name, signature, 0, str(error.strerror))


def iter_relative_names(root: Path, changed_paths: Iterable[Path]) -> Iterator[str]:
    """Yield the name of each of `changed_paths` that affects the source `root`."""
    base_paths = (root, root.resolve())
    for changed_path in changed_paths:
        path = Path(os.path.abspath(changed_path))  # noqa: PTH100 - a link keeps its own name
        for base_path in base_paths:
            if base_path.is_relative_to(path):
                yield ROOT_NAME
            elif path.is_relative_to(base_path):
                parts = path.relative_to(base_path).parts
                if not any(map(is_ignored_name, parts)):
                    yield "/".join(parts)


def remove_nested_names(names: Collection[str]) -> list[str]:
    """Return those of `names` that are not below another, sorted."""
    if ROOT_NAME in names:
        return [ROOT_NAME]
    return sorted(
        name for name in names if not any(str(parent) in names for parent in Path(name).parents)
    )


def is_empty_directory(root: Path) -> bool:
    """Return whether `root` is a readable directory with no data file at any depth."""
    return next(walk_files(root), None) is None and root.is_dir()


def find_source_problem(root: Path) -> str:
    """Return why the source `root` cannot be scanned, or an empty string."""
    display_path = format_path(root)
    entry = next(walk_files(root), None)
    if entry is None:
        if root.is_dir():
            return f"{display_path} holds no files; if it is on a drive, check that it is mounted"
        return f"{display_path} does not exist"
    if entry.error and entry.name == ROOT_NAME:
        problem = f"{display_path} cannot be read: {entry.error}"
        command = _build_permission_command(root)
        return f"{problem}; allow it with `{command}`" if command else problem
    return ""


def _build_permission_command(path: Path) -> str:
    """Return a command that lets this process read `path`, which a service's user often cannot.

    The result is empty if permissions are not the cause.
    """
    user = f"u:{os.geteuid()}"
    for directory in reversed(path.absolute().parents):
        if not os.access(directory, os.X_OK):
            return f"sudo setfacl -m {user}:x {shlex.quote(format_path(directory))}"
    if path.is_dir():
        access_mode = os.R_OK | os.X_OK
        acl_entries = f"{user}:rX,d:{user}:rX"
    else:
        access_mode = os.R_OK
        acl_entries = f"{user}:r"
    if os.access(path, access_mode):
        return ""
    return f"sudo setfacl -R -m {acl_entries} {shlex.quote(format_path(path))}"
