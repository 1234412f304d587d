"""The second half of a restore: replacing a node's files with those of a checked backup.

Whichever process holds the node's lock does this: the daemon, or else the command. Each step can
be repeated and is followed by a marker, so the next start completes an interrupted replacement.
"""

import os
import secrets
import shutil
import sqlite3
from contextlib import closing, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

from opl.daemon.config.credentials import read_member, restore_fleet_log
from opl.daemon.config.fleet_log_file import read_fleet_log
from opl.daemon.config.member_file import read_member_file
from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.config.settings_file import load_settings, modify_settings_file
from opl.daemon.storage.backup.contents import LOCAL_PATTERNS, NODE_MEMBER, locate_data, matches_any
from opl.daemon.storage.node_store import BOARD_SERIAL_KEY, DASHBOARD_LOGINS_KEY, NodeStore
from opl.hwprobe.board import identify_board
from opl.protocol.errors import OplError, StorageError, format_error
from opl.trainers.core.atomic_io import OWNER_ONLY_MODE, write_atomically
from opl.trainers.data.ledger import PrivacyLedger
from opl.trainers.data.overrides import SampleOverrides

# In the pending restore's directory.
KEPT_DATA_MARKER = "data-kept"
_MERGED_MARKER = "merged"
_VACATED_MARKER = "vacated"
_PREVIOUS_DIRECTORY = "previous"

# Exceeds any counter that was used since the backup, including one that was taken from a clock.
_MIN_COUNTER_INCREMENT = 1 << 33


class RestoreCancelledError(StorageError):
    """A pending restore has failed before it changed any of the node's files."""


def complete_restore(directory: NodeDirectory) -> None:
    """Finish the pending restore, if there is one. The caller must hold the node's lock."""
    pending_path = directory.pending_restore_path
    if not pending_path.exists():
        return
    staged = NodeDirectory(pending_path / NODE_MEMBER)
    previous_path = pending_path / _PREVIOUS_DIRECTORY
    if not (pending_path / _MERGED_MARKER).exists():
        try:
            _merge_current_state(directory, staged)
            set_owner(pending_path, directory.path.stat())
            _write_marker(pending_path / _MERGED_MARKER)
        except (OplError, OSError, sqlite3.Error) as error:
            _remove_pending_restore(directory)  # or else the node could not start
            raise RestoreCancelledError(
                f"the restore was cancelled, and the node is unchanged: {format_error(error)}"
            ) from error
    if not (pending_path / _VACATED_MARKER).exists():
        _vacate_directory(directory, staged, previous_path)
        _write_marker(pending_path / _VACATED_MARKER)
    # Last, since this file is what makes the directory a node.
    for path in sorted(staged.path.glob("*"), key=lambda path: path == staged.settings_path):
        if path != staged.fleet_log_path or not directory.fleet_log_path.exists():
            _move_entry(path, directory.path / path.name)
    if staged.fleet_log_path.exists():
        restore_fleet_log(directory, staged.fleet_log_path.read_bytes())
    if any(previous_path.glob("*")):
        candidates = (directory.path / f"before-restore-{number}" for number in count(1))
        previous_path.rename(next(path for path in candidates if not path.exists()))
    os.sync()
    _remove_pending_restore(directory)


def set_owner(root: Path, reference_stat: os.stat_result) -> None:
    """After sudo, give all below `root` to the owner in `reference_stat`."""
    if os.geteuid() == 0:
        for path in (root, *root.rglob("*")):
            os.chown(path, reference_stat.st_uid, reference_stat.st_gid, follow_symlinks=False)


def _remove_pending_restore(directory: NodeDirectory) -> None:
    shutil.rmtree(directory.pending_restore_path.rename(directory.restore_draft_path))


def _merge_current_state(directory: NodeDirectory, staged: NodeDirectory) -> None:
    """Carry over to `staged` what must not go back in time. This leaves `directory` as it is."""
    restored, current = read_member(staged), None
    with suppress(OplError, OSError):
        current = read_member(directory)
    node_id = restored.identity.node_id
    is_same_node = current is not None and current.identity.node_id == node_id
    if current and is_same_node:
        # It may have moved to another fleet, or joined again, in order to evict a board.
        if current == read_member_file(directory):
            _copy_credentials(directory, staged, is_same_fleet=current.tag == restored.tag)
        if current.tag == restored.tag and _is_authority_key_moved(directory, node_id):
            staged.authority_path.unlink(missing_ok=True)
        with suppress(OplError, OSError):
            blocked_ids = load_settings(directory.settings_path, environment={}).network.blocked
            if blocked_ids:
                modify_settings_file(
                    staged.settings_path,
                    lambda old: {"network.blocked": sorted({*old.network.blocked, *blocked_ids})},
                )
        overrides_path = SampleOverrides(directory.index_path).path
        if (staged.path.parent / KEPT_DATA_MARKER).exists() and overrides_path.exists():
            _copy_database(overrides_path, SampleOverrides(staged.index_path).path)
    _merge_ledger(directory, staged, is_same_node)
    _prepare_store(staged, node_id)


def _is_authority_key_moved(directory: NodeDirectory, node_id: str) -> bool:
    """Return whether the fleet's log locates the key in an export or on a node other than this."""
    holder = read_fleet_log(directory).authority_holder
    return holder is not None and (holder.is_exported or holder.node_id != node_id)


def _copy_credentials(directory: NodeDirectory, staged: NodeDirectory, is_same_fleet: bool) -> None:
    paths = [directory.membership_path, directory.token_path, directory.certificate_path]
    if not is_same_fleet and staged.authority_path.exists():
        staged.authority_path.replace(f"{staged.authority_path}.{read_member(staged).tag}")
    if not is_same_fleet:
        paths.append(directory.fleet_log_path)
    for path in paths:
        if path.exists():
            write_atomically(staged.path / path.name, path.read_bytes(), mode=OWNER_ONLY_MODE)
        else:
            (staged.path / path.name).unlink(missing_ok=True)


def _merge_ledger(directory: NodeDirectory, staged: NodeDirectory, is_same_node: bool) -> None:
    """Keep the present ledger if it continues the backup's. Otherwise some views are unknown."""
    with (
        closing(PrivacyLedger(directory.index_path)) as current,
        closing(PrivacyLedger(staged.index_path)) as restored,
    ):
        is_continued = False
        if is_same_node and current.path.exists():
            with suppress(OplError, sqlite3.Error):
                is_continued = current.continues_ledger(restored)
        if not is_continued:
            restored.mark_views_unknown()
    if is_continued:
        _copy_database(current.path, restored.path)


def _copy_database(source_path: Path, destination_path: Path) -> None:
    """Copy a database that no process is writing, with the journal of any interrupted commit."""
    destination_path.parent.mkdir(exist_ok=True)
    for suffix in ("-journal", ""):
        if (path := Path(f"{source_path}{suffix}")).exists():
            draft_path = shutil.copy(path, destination_path.with_name("copy"))
            Path(draft_path).replace(f"{destination_path}{suffix}")


def _prepare_store(staged: NodeDirectory, node_id: str) -> None:
    settings = load_settings(staged.settings_path)
    with closing(NodeStore(staged, settings.storage)) as store:
        # Otherwise another board would take the directory for a clone, and replace its key.
        store.set_state(BOARD_SERIAL_KEY, identify_board(settings.hardware.sysfs_root).serial)
        store.set_state(DASHBOARD_LOGINS_KEY, {})  # some may have been revoked since
        if record := store.contributors.load_records().get(node_id):
            # The next announcement is signed afresh, and outranks all since the backup.
            increment = _MIN_COUNTER_INCREMENT + secrets.randbelow(_MIN_COUNTER_INCREMENT)
            changes = {"counter": record.announcement.counter + increment, "name": ""}
            announcement = record.announcement.model_copy(update=changes)
            store.contributors.save_records(
                [replace(record, announcement=announcement, document=None)]
            )
        store.record_event("restore", f"node {node_id} was restored from a backup")


def _vacate_directory(directory: NodeDirectory, staged: NodeDirectory, previous_path: Path) -> None:
    """Move the node's files to `previous_path`, except those that must stay in place."""
    previous_path.mkdir(0o700, exist_ok=True)
    data_path = locate_data(directory.path, load_settings(staged.settings_path).data.path)
    for path in directory.path.iterdir():
        is_authority_key = path.name.startswith(directory.authority_path.name)
        if (
            matches_any(path.name, LOCAL_PATTERNS)
            or (data_path and data_path.is_relative_to(path))
            or (is_authority_key and not (staged.path / path.name).exists())
        ):
            continue
        if path in (directory.settings_path, directory.fleet_log_path):
            shutil.copy(path, previous_path / path.name)
        else:
            _move_entry(path, previous_path / path.name)
    set_owner(previous_path, directory.path.stat())


def _move_entry(source_path: Path, destination_path: Path) -> None:
    """Rename a file or directory. A command may have made `destination_path` after a crash."""
    if source_path.is_dir() and destination_path.is_dir():
        for path in source_path.iterdir():
            _move_entry(path, destination_path / path.name)
        source_path.rmdir()
    else:
        source_path.replace(destination_path)


def _write_marker(path: Path) -> None:
    os.sync()
    write_atomically(path, b"")
