"""Installing, starting and removing the nodes' systemd units."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from installer.paths import CHECKOUT_DIRECTORY, SLICE_NAME, UNIT_DIRECTORY, ServiceNode
from installer.system import InstallerError, run_command, try_command


def read_unit_files(nodes: Iterable[ServiceNode]) -> dict[Path, str | None]:
    """Return the text of each file that the installer writes for `nodes`, or None if missing."""
    paths = [UNIT_DIRECTORY / SLICE_NAME]
    for node in nodes:
        paths += [node.unit_file, node.data_drop_in_file, node.device_drop_in_file]
    return {path: path.read_text() if path.exists() else None for path in paths}


def write_unit_files(texts: Mapping[Path, str | None]) -> None:
    """Write the files and reload systemd. None deletes a file. The user's own drop-ins remain."""
    for path, text in texts.items():
        if text is not None:
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)
            continue
        path.unlink(missing_ok=True)
        if path.parent != UNIT_DIRECTORY:
            with suppress(OSError):
                path.parent.rmdir()
    run_command("reload systemd", "systemctl", "daemon-reload")


def build_unit_files(
    node: ServiceNode, data_path: Path | None, device_drop_in_text: str
) -> dict[Path, str | None]:
    """Return this checkout's files for `node`, as `write_unit_files` takes them."""
    deploy_directory = CHECKOUT_DIRECTORY / "deploy"
    return {
        UNIT_DIRECTORY / SLICE_NAME: (deploy_directory / SLICE_NAME).read_text(),
        node.unit_file: (deploy_directory / "opl.service").read_text(),
        node.data_drop_in_file: _format_data_drop_in(data_path),
        node.device_drop_in_file: device_drop_in_text,
    }


def _format_data_drop_in(data_path: Path | None) -> str | None:
    """Make a data directory writable in the sandbox, so that programs can add samples.

    The directory's own permissions still apply. A data file stays read-only.
    """
    if data_path is None or data_path.is_file():
        return None
    if not str(data_path).isprintable():  # a line break would start another directive
        raise InstallerError(f"data.path {str(data_path)!r} has characters that a unit cannot hold")
    escaped_path = str(data_path).replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    return f'[Service]\nReadWritePaths="-{escaped_path}"\n'


def start_service(node: ServiceNode) -> None:
    """Enable and restart the service, and wait until the daemon reports that it listens."""
    run_command(f"enable {node.service_name}", "systemctl", "enable", node.service_name)
    if try_command("systemctl", "restart", node.service_name).returncode:
        raise build_service_error(node, "did not start")


def get_invocation_id(node: ServiceNode) -> str | None:
    """Return an ID that differs at each start of the service, or None unless it is running."""
    command = ("systemctl", "show", "--property=ActiveState,InvocationID", node.service_name)
    lines = run_command(f"query {node.service_name}", *command).splitlines()
    properties = dict(line.split("=", 1) for line in lines)
    return properties["InvocationID"] if properties["ActiveState"] == "active" else None


def build_service_error(node: ServiceNode, problem: str) -> InstallerError:
    """Return an error that states `problem`, followed by the end of the daemon's log."""
    log = try_command("journalctl", "--identifier=opld", "--output=cat", "--lines=5").stdout
    lines = [f"the service {node.service_name} {problem}:", *log.splitlines()]
    return InstallerError("\n  ".join(lines))


def stop_service(node: ServiceNode) -> None:
    run_command(f"stop {node.service_name}", "systemctl", "stop", node.service_name)


def remove_service(node: ServiceNode) -> None:
    """Stop and disable the service, and delete the files that no other node uses."""
    if node.is_installed:
        name = node.service_name
        run_command(f"stop {name}", "systemctl", "disable", "--now", name)
    paths = [node.data_drop_in_file, node.device_drop_in_file]
    write_unit_files(dict.fromkeys(paths if node.name else [*paths, node.unit_file]))


def remove_shared_units() -> None:
    try_command("systemctl", "stop", SLICE_NAME)
    write_unit_files(dict.fromkeys([UNIT_DIRECTORY / SLICE_NAME, UNIT_DIRECTORY / "opl@.service"]))
