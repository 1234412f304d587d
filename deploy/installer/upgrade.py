"""Starting nodes on a release, and rolling back if one of them does not work there."""

import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from installer import node_backup, release, unit
from installer.account import switch_to_service_user
from installer.node import check_node, read_status
from installer.paths import ServiceNode
from installer.system import InstallerError

# After an upgrade, each daemon must run for this long. By then it has started its roles and worker.
_MIN_UPTIME_SECONDS = 10


@contextmanager
def roll_back_on_failure(nodes: Sequence[ServiceNode]) -> Iterator[None]:
    """Stop `nodes`. If the block fails, restore their release, units and files, and start them."""
    previous_release = release.get_current_release()
    if previous_release is None:
        yield
        return
    installed_nodes = [node for node in nodes if node.is_installed]
    unit_texts = unit.read_unit_files(nodes)
    try:
        _stop_and_back_up(installed_nodes)
    except BaseException:
        _delete_backups(installed_nodes)
        for node in installed_nodes:
            unit.start_service(node)
        raise
    try:
        yield
    except BaseException as error:
        for node in nodes:
            if node in installed_nodes:
                unit.stop_service(node)  # otherwise systemd keeps restarting the failed release
                with switch_to_service_user():
                    node_backup.restore_backup(node.directory)
            else:
                unit.remove_service(node)
        _delete_backups(installed_nodes)
        release.activate_release(previous_release)
        unit.write_unit_files(unit_texts)
        outcome = _start_previous_release(installed_nodes)
        if isinstance(error, InstallerError | OSError):
            raise InstallerError(f"{error}\n{outcome}".rstrip()) from None
        raise
    _delete_backups(installed_nodes)


def _stop_and_back_up(nodes: Sequence[ServiceNode]) -> None:
    for node in nodes:
        unit.stop_service(node)
        try:
            with switch_to_service_user():
                node_backup.create_backup(node.directory)
        except OSError as error:
            raise InstallerError(f"cannot back up {node.directory}: {error}") from None


def _delete_backups(nodes: Sequence[ServiceNode]) -> None:
    with switch_to_service_user():
        for node in nodes:
            node_backup.delete_backup(node.directory)


def _start_previous_release(nodes: Sequence[ServiceNode]) -> str:
    """Start each of `nodes`, and return a description of the outcome."""
    problems = []
    for node in nodes:
        try:
            unit.start_service(node)
        except InstallerError as error:
            problems.append(f"The earlier release was restored, but {error}")
    if problems or not nodes:
        return "\n".join(problems)
    return "The earlier release is running again, with the earlier settings."


def start_release(
    release_directory: Path,
    nodes: Sequence[ServiceNode],
    check_names: Sequence[str],
    serving_nodes: Collection[ServiceNode],
) -> None:
    """Start `nodes` on `release_directory`. Raise unless they pass the checks and keep running.

    Those in `serving_nodes` must still serve a model.
    """
    is_upgrade = release.get_current_release() not in (None, release_directory)
    release.activate_release(release_directory)
    invocation_ids = {}
    for node in nodes:
        unit.start_service(node)
        invocation_ids[node] = unit.get_invocation_id(node)
    deadline = time.monotonic() + _MIN_UPTIME_SECONDS * is_upgrade

    def check_still_running() -> None:
        for node, invocation_id in invocation_ids.items():
            if invocation_id is None or unit.get_invocation_id(node) != invocation_id:
                raise unit.build_service_error(node, "stopped after its start")

    try:
        for node in nodes:
            if not read_status(node)["model"] and node in serving_nodes:
                raise unit.build_service_error(node, "no longer serves a model")
            check_node(release_directory, node, check_names)
    except InstallerError:
        check_still_running()  # if a daemon died, its log explains more than the failed check
        raise
    while True:
        check_still_running()
        if time.monotonic() >= deadline:
            return
        time.sleep(1)
