"""Distinguishing a data source whose samples were deleted from one that is not mounted.

An empty mount point is another directory than the one that held the samples. The identity of that
directory is therefore recorded while it has samples, and compared once it has none.
"""

import os
from contextlib import suppress
from pathlib import Path

from pydantic import Field, ValidationError

from opl.protocol.base_models import FrozenModel
from opl.protocol.errors import InvalidInputError
from opl.trainers.core.atomic_io import write_atomically
from opl.trainers.data.paths import format_path, is_ignored_name
from opl.trainers.data.source_files import walk_files


class _Identity(FrozenModel):
    file_system: int
    inode: int
    # Paths below the source that are on another file system, by the hex of their relative name.
    mounts: dict[str, int]
    # The same for the top-level directories that hold files, and are links or mount points.
    mounted_directories: dict[str, int] = Field(default_factory=dict)
    sample_root: str = ""  # the hex of the source's path, if it held samples


class SourceIdentity:
    """The recorded identity of the source `root`, which is stored in `directory`."""

    def __init__(self, root: Path, directory: Path) -> None:
        self._root = Path(os.path.abspath(root))  # noqa: PTH100 - keeps links
        self._path = directory / "source.json"

    def has_record(self) -> bool:
        return self._path.exists()

    def record_identity(self, sample_name: str = "") -> None:
        """Record the source's directory, and the mounts on the way to the file `sample_name`."""
        try:
            file_system, inode = self._read_directory_identity()
            mounts = {}
            parent_file_system = file_system
            for name in (*reversed(Path(sample_name).parents), Path(sample_name)):
                name_file_system = _read_file_system_id(self._root / name)
                if name_file_system != parent_file_system:
                    mounts[os.fsencode(name).hex()] = name_file_system
                parent_file_system = name_file_system
            mounted_directories = self._find_mounted_directories(file_system)
        except OSError:
            return  # the source changed during the scan, so another scan follows
        identity = _Identity(
            file_system=file_system,
            inode=inode,
            mounts=mounts,
            mounted_directories=mounted_directories,
            sample_root=os.fsencode(self._root).hex() if sample_name else "",
        )
        if identity != self._load_identity():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path, identity.model_dump_json().encode())

    def matches_source(self) -> bool:
        """Return whether the source is the recorded directory, with its mounts and link targets."""
        if (identity := self._load_identity()) is None:
            return False
        with suppress(OSError):
            for encoded_name, file_system in identity.mounts.items():
                path = self._root / os.fsdecode(bytes.fromhex(encoded_name))
                if os.path.lexists(path) and _read_file_system_id(path) != file_system:
                    return False
            children = self._root.iterdir() if self._root.is_dir() else ()
            if all(path.exists() or is_ignored_name(path.name) for path in children):
                return self._read_directory_identity() == (identity.file_system, identity.inode)
        return False

    def describe_unmounted_directory(self) -> str:
        """Return which top-level directory has lost its drive, or an empty string if none has."""
        identity = self._load_identity_with_samples()
        for encoded_name, file_system in identity.mounted_directories.items() if identity else ():
            path = self._root / os.fsdecode(bytes.fromhex(encoded_name))
            try:
                is_mounted = _read_file_system_id(path) == file_system
            except OSError:
                is_mounted = not os.path.lexists(path)
            if not is_mounted and not _has_readable_file(path):
                return (
                    f"{format_path(path)} has lost its files; if it is on a drive, check that it is"
                    " mounted, or else remove it to withdraw its samples"
                )
        return ""

    def validate_mounted(self) -> None:
        """Raise `InvalidInputError` if the source is an empty mount point.

        One new file would turn that into a source from which every other sample was deleted.
        """
        if problem := self.describe_unmounted_directory():
            raise InvalidInputError(problem)
        has_held_samples = self._load_identity_with_samples() is not None
        if has_held_samples and not _has_readable_file(self._root) and not self.matches_source():
            raise InvalidInputError(
                f"{format_path(self._root)} is empty, and is not the directory that held the"
                " samples; if it is on a drive, check that it is mounted, or else delete"
                f" {format_path(self._path)} to start again without them"
            )

    def _find_mounted_directories(self, root_file_system: int) -> dict[str, int]:
        if not self._root.is_dir():
            return {}
        with os.scandir(self._root) as children:
            paths = [Path(child) for child in children if child.is_dir()]
        return {
            os.fsencode(path.name).hex(): file_system
            for path in paths
            if (file_system := _read_file_system_id(path)) != root_file_system or path.is_symlink()
            if not is_ignored_name(path.name) and _has_readable_file(path)
        }

    def _read_directory_identity(self) -> tuple[int, int]:
        # An editor replaces a file's inode, so a single file is identified by its directory.
        directory = self._root.parent if self._root.is_file() else self._root
        return _read_file_system_id(directory), directory.stat().st_ino

    def _load_identity_with_samples(self) -> _Identity | None:
        """Return None unless the source's path held samples when the identity was recorded."""
        identity = self._load_identity()
        is_same_path = identity and identity.sample_root == os.fsencode(self._root).hex()
        return identity if is_same_path else None

    def _load_identity(self) -> _Identity | None:
        try:
            return _Identity.model_validate_json(self._path.read_bytes())
        except (FileNotFoundError, ValidationError):
            return None


def _has_readable_file(directory: Path) -> bool:
    return any(not entry.error for entry in walk_files(directory))


def _read_file_system_id(path: Path) -> int:
    """Prefer `f_fsid`, which ext4 derives from its UUID, since a reboot can change `st_dev`."""
    return os.statvfs(path).f_fsid or path.stat().st_dev
