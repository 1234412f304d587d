"""Writing a backup of a node, whose daemon may be changing its files meanwhile."""

import gzip
import io
import json
import os
import sqlite3
import tarfile
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from opl.daemon.config.credentials import read_member
from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.config.settings import Settings
from opl.daemon.config.settings_file import flatten_tables, load_settings
from opl.daemon.storage.backup.contents import (
    BACKUP_FORMAT,
    DATA_MEMBER,
    DELETED_MEMBER,
    HEADER_MEMBER,
    NAMED_FILES_DIRECTORY,
    NODE_MEMBER,
    BackupHeader,
    list_node_files,
    locate_data,
)
from opl.daemon.storage.blob_store import BlobDamagedError
from opl.daemon.storage.node_store import NodeStore
from opl.protocol.errors import InvalidInputError, StorageError, UnavailableError
from opl.trainers.core.atomic_io import OWNER_ONLY_MODE, fsync_path
from opl.trainers.data.paths import format_path
from opl.trainers.data.source_files import find_source_problem, join_path, walk_files

_COMPRESSION_LEVEL = 1  # photos and weights hardly compress
_MAX_PASSES = 5  # over files that keep changing
_DATABASE_TIMEOUT_SECONDS = 60.0


@dataclass(frozen=True)
class BackupResult:
    header: BackupHeader
    data_file_count: int
    warnings: list[str]


def create_backup(
    directory: NodeDirectory,
    output_path: Path,
    *,
    include_data: bool = True,
    on_progress: Callable[[float], None] = lambda _: None,
) -> BackupResult:
    """Write the archive `output_path`, which is replaced only once the new one is complete."""
    settings = load_settings(directory.settings_path)
    data_path = locate_data(directory.path, settings.data.path)
    _validate_output_path(output_path, directory.path, data_path)
    header = BackupHeader(
        format=BACKUP_FORMAT,
        version=version("opl"),
        id=read_member(directory).identity.node_id,
        name=settings.name,
        node_path=directory.path,
        data_path=data_path,
        named_files=_find_named_files(settings, directory),
    )
    # The snapshots are not written beside the originals, whose disk may be full or failing.
    with TemporaryDirectory(prefix=".backup-", dir=output_path.parent) as temporary_name:
        draft_path = Path(temporary_name) / "archive"
        draft_path.touch(OWNER_ONLY_MODE)
        with (
            gzip.GzipFile(draft_path, "wb", _COMPRESSION_LEVEL) as stream,
            tarfile.open(fileobj=stream, mode="w") as archive,
        ):
            writer = _BackupWriter(archive)
            writer.add_content(HEADER_MEMBER, header.model_dump_json().encode())
            # The data comes first, so that the ledger is at least as new as the samples.
            file_count = writer.add_data(data_path, on_progress) if include_data else 0
            writer.add_named_files(header.named_files)
            writer.add_node(directory, settings, Path(temporary_name) / NODE_MEMBER)
            writer.add_content(DELETED_MEMBER, json.dumps(writer.deleted_members).encode())
        fsync_path(draft_path)
        draft_path.replace(output_path)
    fsync_path(output_path.parent)
    return BackupResult(header, file_count, writer.warnings)


def _validate_output_path(output_path: Path, node_path: Path, data_path: Path | None) -> None:
    for path in filter(None, (node_path, data_path)):
        if output_path.resolve().is_relative_to(path.resolve()):
            raise InvalidInputError(f"the backup {output_path} cannot be inside {path}")
    if not output_path.parent.is_dir():
        raise InvalidInputError(f"the directory {output_path.parent} does not exist")
    if os.path.lexists(output_path) and not _is_backup(output_path):
        raise InvalidInputError(f"{output_path} exists and is not a backup; name another file")


def _is_backup(path: Path) -> bool:
    if path.is_file():
        with suppress(tarfile.TarError, EOFError), tarfile.open(path, "r:gz") as archive:
            return (member := archive.next()) is not None and member.name == HEADER_MEMBER
    return False


def _find_named_files(settings: Settings, directory: NodeDirectory) -> dict[str, Path]:
    """Return, by setting, the models and certificates that are outside the node's directory."""
    values = flatten_tables(settings.model_dump(exclude={"data"}))
    values["model.source"] = Path(settings.model.source or "")
    return {
        key: path
        for key, path in values.items()
        if isinstance(path, Path) and path.is_absolute() and path.is_file()
        if not path.is_relative_to(directory.path)
    }


class _BackupWriter:
    def __init__(self, archive: tarfile.TarFile) -> None:
        self._archive = archive
        self._blob_digests: set[str] = set()
        self.deleted_members: list[str] = []
        self.warnings: list[str] = []

    def add_content(self, member_name: str, content: bytes) -> None:
        member = tarfile.TarInfo(member_name)
        member.size = len(content)
        self._archive.addfile(member, io.BytesIO(content))

    def add_data(self, root: Path | None, on_progress: Callable[[float], None]) -> int:
        """Add the files of `root`, following those that a correction moves. Return their count."""
        if root is None:
            return 0
        if problem := find_source_problem(root):
            if root.is_dir() and not any(walk_files(root)):
                self.warnings.append(f"{format_path(root)} holds no files")
                return 0
            raise StorageError(f"{problem}; --no-data backs up the node alone")
        added_names: set[str] = set()
        for pass_index in range(_MAX_PASSES):
            errors_by_name = {entry.name: entry.error for entry in walk_files(root)}
            names = {name for name, error in errors_by_name.items() if not error}
            new_names = sorted(names - added_names)
            if not new_names:
                break
            for index, name in enumerate(new_names):
                try:
                    if self._add_file(join_path(DATA_MEMBER, name), root / name):
                        added_names.add(name)
                except PermissionError as error:
                    errors_by_name[name] = str(error.strerror)
                if pass_index == 0:
                    on_progress(index / len(new_names))
        self.deleted_members += [join_path(DATA_MEMBER, name) for name in added_names - names]
        if unreadable_names := [name for name, error in errors_by_name.items() if error]:
            name = min(unreadable_names)
            self.warnings.append(
                f"{len(unreadable_names)} of the data's files cannot be read, such as "
                f"{format_path(root / name)}: {errors_by_name[name]}"
            )
        return len(added_names & names)

    def add_named_files(self, paths_by_key: dict[str, Path]) -> None:
        for key, named_path in paths_by_key.items():
            # An ONNX file may keep its weights in a second file.
            for path in (named_path, Path(f"{named_path}.data")):
                self._add_file(f"{NODE_MEMBER}/{NAMED_FILES_DIRECTORY}/{key}/{path.name}", path)

    def add_node(self, directory: NodeDirectory, settings: Settings, snapshot_path: Path) -> None:
        """Add the node's files, again if its credentials or models change meanwhile."""
        data_path = locate_data(directory.path, settings.data.path)
        added_stamps: dict[str, tuple[int, int]] = {}
        missing_digests: set[str] = set()
        for _ in range(_MAX_PASSES):
            names = list_node_files(directory.path, data_path)
            database_names = [name for name in names if name.endswith(".db")]
            for name in database_names:
                _copy_database(directory.path / name, snapshot_path / name)
            previous_missing_digests = missing_digests
            missing_digests = self._add_blobs(directory, settings, snapshot_path)
            # Listed again, since a file may be as new as the row that refers to it.
            stamps = _read_stamps(directory, data_path)
            for name, stamp in stamps.items():
                if added_stamps.get(name) != stamp:
                    self._add_file(f"{NODE_MEMBER}/{name}", directory.path / name)
            added_stamps |= stamps
            # A blob that two snapshots refer to was not collected in between, so it is damaged.
            has_all_blobs = missing_digests <= previous_missing_digests
            final_stamps = _read_stamps(directory, data_path)
            if has_all_blobs and _select_master_files(stamps) == _select_master_files(final_stamps):
                break
        else:
            raise UnavailableError(
                f"{directory.path} changed during each of {_MAX_PASSES} attempts to copy it"
            )
        for name in database_names:
            self._add_file(f"{NODE_MEMBER}/{name}", snapshot_path / name, directory.path / name)
        self.deleted_members += [f"{NODE_MEMBER}/{name}" for name in added_stamps.keys() - stamps]
        if missing_digests:
            self.warnings.append(
                f"{len(missing_digests)} of the files in {directory.blobs_path} are damaged or "
                "missing, so the models and summaries that use them are lost"
            )

    def _add_blobs(
        self, directory: NodeDirectory, settings: Settings, snapshot_path: Path
    ) -> set[str]:
        """Add the blobs that the database's snapshot refers to, and return the unusable ones."""
        snapshot = NodeDirectory(snapshot_path)
        snapshot.create_directory()
        snapshot.blobs_path = directory.blobs_path
        missing_digests = set()
        with closing(NodeStore(snapshot, settings.storage)) as store:
            for digest in sorted(store.find_referenced_digests()):
                try:
                    content = store.blob_store.read_blob(digest)
                except BlobDamagedError:
                    missing_digests.add(digest)
                    continue
                if digest not in self._blob_digests:
                    self._blob_digests.add(digest)
                    self.add_content(f"{NODE_MEMBER}/{directory.blobs_path.name}/{digest}", content)
        return missing_digests

    def _add_file(self, member_name: str, path: Path, original_path: Path | None = None) -> bool:
        """Return False if the file is gone. It gets the mode of `original_path`, if given."""
        try:
            file = path.open("rb")
        except FileNotFoundError:
            return False
        with file:
            file_stat = os.fstat(file.fileno())
            member = tarfile.TarInfo(member_name)
            member.size, member.mtime = file_stat.st_size, int(file_stat.st_mtime)
            member.mode = (original_path.stat() if original_path else file_stat).st_mode & 0o666
            self._archive.addfile(member, file)
        self._archive.members.clear()  # type: ignore[attr-defined]  # would grow with each file
        return True


def _read_stamps(directory: NodeDirectory, data_path: Path | None) -> dict[str, tuple[int, int]]:
    """Return the inode and modification time of each file that is not a database."""
    stamps: dict[str, tuple[int, int]] = {}
    for name in list_node_files(directory.path, data_path):
        if not name.endswith(".db"):
            with suppress(FileNotFoundError):
                file_stat = (directory.path / name).stat()
                stamps[name] = file_stat.st_ino, file_stat.st_mtime_ns
    return stamps


def _select_master_files(stamps: dict[str, tuple[int, int]]) -> dict[str, object]:
    """Select the files that must agree with the others: the top-level ones, and definitions."""
    return {name: s for name, s in stamps.items() if "/" not in name or name.endswith(".json")}


def _copy_database(path: Path, snapshot_path: Path) -> None:
    """Copy the database `path` as of one commit."""
    snapshot_path.parent.mkdir(parents=True, exist_ok=True)
    snapshot_path.unlink(missing_ok=True)
    try:
        # Unlike the backup API, this leaves out the deleted rows that free pages still hold.
        uri = f"{path.as_uri()}?mode=rw"
        with closing(
            sqlite3.connect(uri, timeout=_DATABASE_TIMEOUT_SECONDS, uri=True)
        ) as connection:
            connection.execute("VACUUM INTO ?", (str(snapshot_path),))
    except sqlite3.DatabaseError as error:
        raise StorageError(f"cannot copy the database {path}: {error}") from None
