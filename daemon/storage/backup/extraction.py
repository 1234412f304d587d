"""The first half of a restore: unpacking and checking a backup, beside the node's present files."""

import gzip
import json
import os
import shutil
import sqlite3
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from pydantic import TypeAdapter

from opl.daemon.config.credentials import NodeCredentials
from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.config.settings_file import load_settings, update_settings_file
from opl.daemon.storage.backup.contents import (
    BACKUP_FORMAT,
    DATA_MEMBER,
    DELETED_MEMBER,
    HEADER_MEMBER,
    LOCAL_PATTERNS,
    NAMED_FILES_DIRECTORY,
    NODE_MEMBER,
    BackupHeader,
    matches_any,
)
from opl.daemon.storage.backup.replacement import KEPT_DATA_MARKER, set_owner
from opl.daemon.storage.node_store import NodeStore
from opl.protocol.errors import InvalidInputError, OplError, format_error
from opl.protocol.limits import MEBIBYTE
from opl.trainers.core.atomic_io import fsync_path
from opl.trainers.data.ledger import PrivacyLedger
from opl.trainers.data.source_files import is_empty_directory

_DATA_DRAFT_NAME = ".restoring"  # hidden, so that a scan ignores it
_MAX_HEADER_BYTES = MEBIBYTE
_MAX_DELETED_LIST_BYTES = 64 * MEBIBYTE
_FORMAT_ERRORS = (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, ValueError)


@dataclass(frozen=True)
class StagedBackup:
    header: BackupHeader
    data_path: Path | None
    data_file_count: int  # that were put back
    is_data_kept: bool  # `data_path` had files, which stay as they are


def stage_backup(
    archive_path: Path,
    directory: NodeDirectory,
    data_path: Path | None = None,
    on_progress: Callable[[float], None] = lambda _: None,
) -> StagedBackup:
    """Unpack and check the archive, put its data back, and leave the rest as a pending restore.

    The data goes to `data_path`, by default its original path, unless that has files. A failure
    before the last step removes all that was written.
    """
    draft_path = directory.restore_draft_path
    with archive_path.open("rb") as file, ExitStack() as on_failure:
        on_failure.enter_context(_create_draft(draft_path))
        archive_bytes = os.fstat(file.fileno()).st_size
        with (
            _translate_format_errors(archive_path),
            gzip.GzipFile(fileobj=file) as stream,
            tarfile.open(fileobj=stream, mode="r|") as archive,
        ):
            header = _read_header(archive)
            data_path = data_path or _relocate_path(header.data_path, header, directory)
            if data_path and directory.path.resolve().is_relative_to(data_path.resolve()):
                raise InvalidInputError(
                    f"the node {directory.path} cannot be inside its data directory {data_path}"
                )
            is_data_kept = data_path is not None and _has_data(data_path)
            extractor = _MemberExtractor(
                draft_path / NODE_MEMBER, None if is_data_kept else data_path, on_failure
            )
            while (member := _read_member(archive)).name != DELETED_MEMBER:
                extractor.extract_member(archive, member)
                on_progress(file.tell() / max(archive_bytes, file.tell()))
            deleted_json = _read_content(archive, member, _MAX_DELETED_LIST_BYTES)
            for name in TypeAdapter(list[str]).validate_python(json.loads(deleted_json)):
                extractor.delete_member(name)
            while stream.read(MEBIBYTE):  # gzip checks its CRC at the end
                pass
        staged = NodeDirectory(draft_path / NODE_MEMBER)
        try:
            _validate_node(staged, header)
        except (OplError, OSError) as error:
            cause = format_error(error).replace(f"{staged.path}/", "")
            raise InvalidInputError(f"cannot use the backup {archive_path}: {cause}") from None
        _relocate_settings(staged, header, directory, data_path)
        if is_data_kept:
            (draft_path / KEPT_DATA_MARKER).touch()
        set_owner(draft_path, directory.path.stat())
        os.sync()
        on_failure.pop_all()
    extractor.publish_data(directory)
    draft_path.rename(directory.pending_restore_path)
    fsync_path(directory.path)
    return StagedBackup(header, data_path, len(extractor.data_members), is_data_kept)


class _MemberExtractor:
    """Writes members below `node_path`, and to a hidden directory that is at `data_path`."""

    def __init__(self, node_path: Path, data_path: Path | None, on_failure: ExitStack) -> None:
        self._node_path = node_path
        self._data_path = data_path
        self._on_failure = on_failure
        self._data_draft_path: Path | None = None
        self.data_members: set[str] = set()

    def extract_member(self, archive: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        if (path := self._get_path(member.name)) is None:
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        with path.open("xb") as file:
            os.fchmod(file.fileno(), member.mode & 0o664 | 0o600)
            shutil.copyfileobj(_open_member(archive, member), file)
        os.utime(path, (member.mtime, member.mtime))
        if not path.is_relative_to(self._node_path):
            self.data_members.add(member.name)

    def delete_member(self, name: str) -> None:
        if path := self._get_path(name):
            path.unlink(missing_ok=True)
            self.data_members.discard(name)

    def publish_data(self, directory: NodeDirectory) -> None:
        """Move the data into view. A repetition completes an interrupted call."""
        if self._data_path is None or self._data_draft_path is None:
            return
        draft_root = self._data_draft_path / DATA_MEMBER
        _share_data(draft_root, self._data_path, directory)
        if draft_root.is_file():
            draft_root.rename(self._data_path)
        elif draft_root.is_dir():
            for path in list(draft_root.iterdir()):
                destination = self._data_path / path.name
                if not os.path.lexists(destination) or is_empty_directory(destination):
                    shutil.rmtree(destination, ignore_errors=True)
                    path.rename(destination)
        fsync_path(self._data_draft_path.parent)
        shutil.rmtree(self._data_draft_path)

    def _get_path(self, member_name: str) -> Path | None:
        """Return where the member is written, or None if it is not needed."""
        section, *parts = member_name.split("/")
        is_node_file = (
            section == NODE_MEMBER and parts and not matches_any(parts[0], LOCAL_PATTERNS)
        )
        if {"", ".", ".."} & set(parts) or not (is_node_file or section == DATA_MEMBER):
            raise ValueError(f"it has the unexpected member {member_name!r:.200}")
        if is_node_file:
            return self._node_path.joinpath(*parts)
        if self._data_path is None:
            return None
        if self._data_draft_path is None:
            parent_path = self._data_path if parts else self._data_path.parent
            self._data_draft_path = parent_path / _DATA_DRAFT_NAME
            self._on_failure.enter_context(_create_draft(self._data_draft_path))
        return self._data_draft_path / member_name


@contextmanager
def _create_draft(path: Path) -> Iterator[None]:
    """Create the empty directory `path`. An exception removes it, and the parents made for it."""
    shutil.rmtree(path, ignore_errors=True)
    outermost_path = [path, *(parent for parent in path.parents if not parent.exists())][-1]
    path.mkdir(0o700, parents=True)
    try:
        yield
    except (Exception, KeyboardInterrupt):  # not `GeneratorExit`, which follows `pop_all`
        shutil.rmtree(outermost_path, ignore_errors=True)
        raise


@contextmanager
def _translate_format_errors(archive_path: Path) -> Iterator[None]:
    try:
        yield
    except InvalidInputError:
        raise
    except (*_FORMAT_ERRORS, OverflowError) as error:
        cause = str(error).partition("\n")[0]
        raise InvalidInputError(f"{archive_path} is damaged, or is not a backup: {cause}") from None


def _read_header(archive: tarfile.TarFile) -> BackupHeader:
    member = _read_member(archive)
    if member.name != HEADER_MEMBER:
        raise ValueError(f"it starts with {member.name!r:.200}, expected {HEADER_MEMBER}")
    fields = json.loads(_read_content(archive, member, _MAX_HEADER_BYTES))
    if isinstance(fields, dict) and fields.get("format") != BACKUP_FORMAT:
        raise InvalidInputError(
            f"the backup has format {fields.get('format')!r:.20}, and this release reads "
            f"{BACKUP_FORMAT}; upgrade opl"
        )
    return BackupHeader.model_validate(fields)


def _read_member(archive: tarfile.TarFile) -> tarfile.TarInfo:
    if (member := archive.next()) is None:
        raise ValueError(f"it ends before {DELETED_MEMBER}")
    archive.members.clear()  # type: ignore[attr-defined]  # would grow with each file
    return member


def _open_member(archive: tarfile.TarFile, member: tarfile.TarInfo) -> IO[bytes]:
    if not member.isfile() or (file := archive.extractfile(member)) is None:
        raise ValueError(f"its member {member.name!r:.200} is not a regular file")
    return file


def _read_content(archive: tarfile.TarFile, member: tarfile.TarInfo, max_bytes: int) -> bytes:
    if member.size > max_bytes:
        raise ValueError(f"{member.name} has {member.size} bytes, expected at most {max_bytes}")
    return _open_member(archive, member).read()


def _has_data(path: Path) -> bool:
    """Return whether `path` has files, other than those of an interrupted restore."""
    is_interrupted = (path / _DATA_DRAFT_NAME).exists()
    return os.path.lexists(path) and not is_interrupted and not is_empty_directory(path)


def _validate_node(staged: NodeDirectory, header: BackupHeader) -> None:
    """Check that this release can run the node `staged`."""
    settings = load_settings(staged.settings_path, environment={})
    if (node_id := NodeCredentials.load(staged).id) != header.id:
        raise InvalidInputError(f"it has the key of node {node_id}, expected {header.id}")
    staged.database_path.stat()
    for path in staged.path.rglob("*.db"):
        try:
            with closing(sqlite3.connect(path)) as connection:
                (result,) = connection.execute("PRAGMA quick_check(1)").fetchone()
        except sqlite3.DatabaseError as error:
            result = error
        if result != "ok":
            raise InvalidInputError(f"the database {path} is damaged ({result})")
    with closing(NodeStore(staged, settings.storage)) as store:
        store.list_versions()
    with closing(PrivacyLedger(staged.index_path)) as ledger:
        ledger.check_integrity()  # refuses a newer format


def _relocate_path(
    path: Path | None, header: BackupHeader, directory: NodeDirectory
) -> Path | None:
    """Return `path`, or its counterpart in `directory` if it was in the node's directory."""
    if path and path.is_relative_to(header.node_path):
        return directory.path / path.relative_to(header.node_path)
    return path


def _relocate_settings(
    staged: NodeDirectory, header: BackupHeader, directory: NodeDirectory, data_path: Path | None
) -> None:
    """Make the settings name the restored data, and the copy of each file that is gone."""
    changes = {"data.path": str(data_path)} if data_path else {}
    for key, original_path in header.named_files.items():
        name = Path(NAMED_FILES_DIRECTORY, Path(key).name, original_path.name)
        if original_path.exists():
            for path in (staged.path / name, staged.path / f"{name}.data"):
                path.unlink(missing_ok=True)
        else:
            changes[key] = str(directory.path / name)
    update_settings_file(staged.settings_path, changes)


def _share_data(draft_root: Path, data_path: Path, directory: NodeDirectory) -> None:
    """Under sudo, give the data to the node's user, and to the group of the user who ran it."""
    if os.geteuid() != 0:
        return
    node_stat = directory.path.stat()
    group_id = int(os.environ.get("SUDO_GID", node_stat.st_gid))
    paths = [draft_root, *draft_root.rglob("*")]
    if draft_root.is_dir() and data_path.stat().st_uid == 0:
        paths.append(data_path)
    for path in filter(Path.exists, paths):
        os.chown(path, node_stat.st_uid, group_id, follow_symlinks=False)
        path.chmod(0o2770 if path.is_dir() else 0o660)
