"""The commands `backup` and `restore`."""

import os
import time
from contextlib import suppress
from pathlib import Path

import click

from opl.cli.options import (
    PATH_TYPE,
    get_node_argument,
    get_node_directory,
    json_option,
    node_option,
)
from opl.cli.output import open_progress_bar, print_line, print_result
from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.report.formatters import format_size
from opl.daemon.runtime.text import format_count
from opl.protocol.errors import InvalidInputError, OplError, UnavailableError

_RESTORE_TIMEOUT_SECONDS = 120.0  # for the daemon to replace its files and start again
_POLL_SECONDS = 0.1


@click.command()
@click.argument("output_path", metavar="FILE", type=PATH_TYPE)
@click.option("--no-data", is_flag=True, help="Leave out the files of data.path.")
@node_option
@json_option
def backup(output_path: Path, no_data: bool) -> None:
    """Write the node and its data to FILE, which then holds its keys. The node may be running.

    \b
    Example:
      sudo opl-cli backup garden.tar.gz
    """
    from opl.daemon.storage.backup.creation import create_backup

    with open_progress_bar("Copying") as show_progress:
        result = create_backup(
            get_node_directory(), output_path, include_data=not no_data, on_progress=show_progress
        )
    if os.geteuid() == 0 and "SUDO_UID" in os.environ:
        with suppress(OSError):  # FAT has no owners
            os.chown(output_path, int(os.environ["SUDO_UID"]), -1, follow_symlinks=False)
    file_stat = output_path.stat()
    warnings = list(result.warnings)
    if file_stat.st_mode & 0o077:
        warnings.append(f"the file system of {output_path} lets other users read the node's keys")
    for warning in warnings:
        print_line(f"opl-cli: {warning}", to_stderr=True)
    message = (
        f"Wrote {result.header.name} and {format_count(result.data_file_count, 'data file')} to "
        f"{output_path} ({format_size(file_stat.st_size)}). It holds keys, so keep it private."
    )
    report = {
        "path": str(output_path.absolute()),
        "id": result.header.id,
        "bytes": file_stat.st_size,
        "data_files": result.data_file_count,
        "warnings": warnings,
    }
    print_result(report, lambda _: print_line(message))


@click.command()
@click.argument("archive_path", metavar="FILE", type=PATH_TYPE)
@click.option(
    "--data",
    "data_path",
    type=PATH_TYPE,
    metavar="PATH",
    help="Where the data is, or is put if PATH has no files. By default, where it was.",
)
@node_option
@json_option
def restore(archive_path: Path, data_path: Path | None) -> None:
    """Replace the node with the backup in FILE. The node may be running, or not exist yet.

    \b
    Examples:
      sudo opl-cli restore garden.tar.gz
      opl-cli -n ~/node restore garden.tar.gz --data ~/photos
    """
    from opl.daemon.storage.backup.extraction import stage_backup
    from opl.trainers.core.atomic_io import lock_file

    directory = _select_directory()
    data_path = data_path and Path(os.path.abspath(data_path))  # noqa: PTH100 - keeps links
    is_new = not directory.path.exists()
    directory.create_directory()
    lock_path = directory.path / "restore.lock"
    lock_path.touch()
    try:
        with lock_file(lock_path):
            _complete_pending_restore(directory)  # of an interrupted command
            earlier_paths = directory.list_previous_directories()
            with open_progress_bar("Checking") as show_progress:
                staged = stage_backup(archive_path, directory, data_path, show_progress)
            is_running = _complete_pending_restore(directory)
    finally:
        lock_path.unlink(missing_ok=True)
        if is_new:
            with suppress(OSError):
                directory.path.rmdir()
    previous_path = min(directory.list_previous_directories() - earlier_paths, default=None)
    if is_running and previous_path is None:
        raise UnavailableError(
            f"the daemon cancelled the restore, and left {directory.path} unchanged; see its log"
        )

    def print_summary(_: object) -> None:
        print_line(f"Restored {staged.header.name} ({staged.header.id}) to {directory.path}.")
        if staged.is_data_kept:
            print_line(f"{staged.data_path} has files, so it is left as it is.")
        elif staged.data_path:
            file_count = format_count(staged.data_file_count, "data file")
            print_line(f"Put {file_count} in {staged.data_path}.")
        if directory.authority_path.exists():
            print_line(f"The node holds a fleet's key, in {directory.authority_path}.")
        if previous_path:
            print_line(f"The replaced files are in {previous_path}, until you delete it.")
        if directory.service_name and staged.data_path:
            print_line(f"Run `{directory.installer_command}` to give the service its data.")
        elif not is_running:
            print_line(f"Run the node with `{directory.start_command}`.")

    report = {
        "id": staged.header.id,
        "name": staged.header.name,
        "data": staged.data_path and str(staged.data_path),
        "data_files": staged.data_file_count,
        "previous": previous_path and str(previous_path),
    }
    print_result(report, print_summary)


def _select_directory() -> NodeDirectory:
    """Return the selected node, or a directory that can become one."""
    try:
        return get_node_directory()
    except InvalidInputError:
        if not (path := get_node_argument() or os.environ.get("OPL_NODE")):
            raise
    directory = NodeDirectory(Path(path))
    if not any(directory.path.glob("restore.*")) and any(directory.path.glob("*")):
        raise InvalidInputError(f"{path} has files but is not a node; name a new directory")
    return directory


def _complete_pending_restore(directory: NodeDirectory) -> bool:
    """Complete it, or wait for the daemon to do so and answer. Return whether a daemon did."""
    from opl.daemon.client import Client
    from opl.daemon.storage.backup.replacement import complete_restore

    if not directory.pending_restore_path.exists():
        return False
    deadline = time.monotonic() + _RESTORE_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with suppress(UnavailableError), directory.lock_for_daemon():
            complete_restore(directory)
            return False
        if not directory.pending_restore_path.exists():
            with suppress(OplError), Client(directory.path) as client:
                client.status()
                return True
        time.sleep(_POLL_SECONDS)
    raise UnavailableError(
        f"the daemon of {directory.path} has not finished the restore after "
        f"{_RESTORE_TIMEOUT_SECONDS:g} s; restart it to complete the restore"
    )


COMMANDS = (backup, restore)
