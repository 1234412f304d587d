"""Selecting, configuring and querying the board's nodes through a release's own programs."""

import json
import os
import re
import socket
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from installer.account import create_service_directory, get_service_user_options
from installer.paths import (
    CACHE_DIRECTORY,
    CURRENT_RELEASE_LINK,
    STATE_DIRECTORY,
    UNIT_DIRECTORY,
    ServiceNode,
)
from installer.system import InstallerError, print_line, run_command, try_command

# This runs only in the release that was built from this checkout. Other releases may have other
# module paths.
PRINT_REQUIREMENTS_SCRIPT = """
import json, pathlib, sys
from opl.daemon.config.settings_file import load_settings
from opl.daemon.config.sources import list_source_requirements
from opl.daemon.network.bluetooth.adapters import get_disabled_reason
try:
    settings = load_settings(pathlib.Path(sys.argv[1]))
except Exception as error:
    sys.exit(str(error))
sources = list_source_requirements(settings.sources.values())
print(json.dumps({
    "data_path": str(settings.data.path or ""),
    "ports": [settings.network.port, settings.dashboard.port],
    "uses_bluetooth": not get_disabled_reason(settings.network),
    "device_classes": sources.devices,
    "needs_media": "media" in sources.extras,
}))
"""
_HUB_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE")  # these would bypass the service's cache
_NODE_NAME_PATTERN = re.compile("[a-z0-9][a-z0-9_-]{0,31}")
# A named node's ports end in the same digits as the default ones, 4765 and 4766.
_FIRST_NAMED_PORT = 4775
_PORT_STEP = 10


class NodeRequirements(NamedTuple):
    """What a node's settings ask of the board. The service can write them."""

    data_path: str  # empty if it is not set
    ports: list[int | None]
    uses_bluetooth: bool
    device_classes: list[str]
    needs_media: bool


def list_nodes() -> list[ServiceNode]:
    """Return the nodes that have a directory or a unit, with the unnamed one first."""
    paths = [*STATE_DIRECTORY.glob("opl@*"), *UNIT_DIRECTORY.glob("opl@*.service.d")]
    names = {path.name.removeprefix("opl@").removesuffix(".service.d") for path in paths}
    nodes = map(ServiceNode, ["", *sorted(filter(_NODE_NAME_PATTERN.fullmatch, names))])
    return [node for node in nodes if node.is_initialised or node.is_installed]


def select_node(name: str | None) -> ServiceNode:
    """Return the node `name`, or by default the unnamed node or the only one, as `opl-cli` does."""
    if name and not _NODE_NAME_PATTERN.fullmatch(name):
        raise InstallerError(
            f"--node must be 1 to 32 of the characters a-z, 0-9, - and _, got {name!r:.40}"
        )
    if name is not None:
        return ServiceNode(name)
    nodes = list_nodes() or [ServiceNode()]
    if nodes[0].name and len(nodes) > 1:
        names = ", ".join(node.name for node in nodes)
        raise InstallerError(f"this board has the nodes {names}; select one with --node NAME")
    return nodes[0]


def plan_nodes(
    name: str | None, *, has_changes: bool
) -> tuple[ServiceNode | None, list[ServiceNode]]:
    """Return the node to create or change, if any, and all nodes that will then be installed."""
    existing_nodes = list_nodes()
    nodes = [node for node in existing_nodes if node.is_installed]
    if not nodes and name is None:
        nodes = existing_nodes  # an uninstall left them on disk
    if name is None and existing_nodes and not has_changes:
        return None, nodes
    selected_node = select_node(name)
    return selected_node, nodes if selected_node in nodes else [*nodes, selected_node]


def create_node(
    release_directory: Path, node: ServiceNode, assignments: Sequence[str], token: str | None
) -> None:
    """Create `node` in the fleet of `token`, or in a new one."""
    if node.name:
        assignments = [*_build_named_defaults(release_directory, node), *assignments]
    set_options = [f"--set={assignment}" for assignment in assignments]
    create_service_directory(node.directory)
    try:
        _run_cli(release_directory, node, "init", node.directory, *set_options, token=token)
    except BaseException:
        with suppress(OSError):
            node.directory.rmdir()  # otherwise `opl-cli` would take it for a node
        raise


def _build_named_defaults(release_directory: Path, node: ServiceNode) -> list[str]:
    """Return the assignments that keep `node` apart from the board's other nodes."""
    others = {other: read_requirements(release_directory, other) for other in list_nodes()}
    used_ports = {port for requirements in others.values() for port in requirements.ports}
    port = next(
        port
        for port in count(_FIRST_NAMED_PORT, _PORT_STEP)
        if used_ports.isdisjoint((port, port + 1)) and all(map(_is_port_free, (port, port + 1)))
    )
    assignments = [
        f"name={json.dumps(f'{socket.gethostname()}-{node.name}')}",
        f"network.port={port}",
        f"dashboard.port={port + 1}",
    ]
    # Peers identify a node by its adapter's address, so two nodes cannot share an adapter.
    if any(other.is_installed and others[other].uses_bluetooth for other in others):
        assignments.append("network.bluetooth=off")
    return assignments


def _is_port_free(port: int) -> bool:
    with suppress(OSError), socket.create_server(("", port)):
        return True
    return False


def update_node(
    release_directory: Path, node: ServiceNode, assignments: Sequence[str], token: str | None
) -> None:
    """Change the settings of `node`, and join the fleet of `token` if it is given."""
    if assignments:
        _run_cli(release_directory, node, "set", "--", *assignments)
    if token:
        _run_cli(release_directory, node, "fleet", "join", token=token)


def read_requirements(release_directory: Path, node: ServiceNode) -> NodeRequirements:
    python = release_directory / "bin/python"
    command = (python, "-I", "-c", PRINT_REQUIREMENTS_SCRIPT, node.settings_file)
    output = run_command(f"read {node.settings_file}", *command, **get_service_user_options())
    return NodeRequirements(**json.loads(output))


def check_node(release_directory: Path, node: ServiceNode, check_names: Sequence[str]) -> None:
    """Run those checks of `opl-cli doctor`. Print each warning, and raise on a failure."""
    options = [f"--check={name}" for name in check_names]
    command = (str(release_directory / "bin/opl-cli"), "doctor", "--json", *options)
    result = try_command(*command, env=_build_environment(node), **get_service_user_options())
    if not result.stdout:
        cause = result.stderr.strip().rpartition("\n")[2]
        raise InstallerError(f"`opl-cli doctor` exited with status {result.returncode}: {cause}")
    for finding in json.loads(result.stdout):
        detail, fix = (_escape_text(finding[key]) for key in ("detail", "fix"))
        if finding["level"] == "failure":
            raise InstallerError(
                f"{node.service_name} failed its {finding['check']} check: {detail}"
            )
        if finding["level"] == "warning":
            print_line(f"Warning: {detail}.\n  To fix that, {fix}.")


def read_status(node: ServiceNode) -> dict[str, Any]:
    """Return the status of the running node, as the current release gives it."""
    command = (CURRENT_RELEASE_LINK / "bin/opl-cli", "-n", node.directory, "status", "--json")
    return dict(json.loads(run_command(f"query the status of {node.service_name}", *command)))


def is_serving_model(node: ServiceNode) -> bool:
    with suppress(InstallerError, OSError):
        return bool(read_status(node)["model"])
    return False


def describe_node(node: ServiceNode) -> str:
    """Return a line that gives the running node's name, ID and dashboard."""
    status = read_status(node)
    dashboard = f", with its dashboard at {status['dashboard']}" if status["dashboard"] else ""
    return _escape_text(
        f"{node.service_name} is running as {status['name']} ({status['id']}){dashboard}. "
        f"`{format_cli_command(node, 'status')}` shows what it is doing."
    )


def format_cli_command(node: ServiceNode, command: str) -> str:
    return f"opl-cli -n {node.name} {command}" if node.name else f"opl-cli {command}"


def _escape_text(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _build_environment(node: ServiceNode) -> dict[str, str]:
    return {
        **{name: value for name, value in os.environ.items() if name not in _HUB_CACHE_VARIABLES},
        "HOME": str(node.directory),
        "OPL_NODE": str(node.directory),
        "XDG_CACHE_HOME": str(CACHE_DIRECTORY),
    }


def _run_cli(
    release_directory: Path,
    node: ServiceNode,
    command: str,
    *arguments: str | Path,
    token: str | None = None,
) -> None:
    """Run `opl-cli` as the service's user, so that permission errors show during installation."""
    environment = _build_environment(node)
    if token:
        # Unlike its arguments, a process's environment is readable only by its user and root.
        environment["OPL_JOIN"] = token
    result = subprocess.run(
        [release_directory / "bin/opl-cli", command, *arguments],
        env=environment,
        stdout=subprocess.DEVNULL,
        **get_service_user_options(),
    )
    if result.returncode:
        raise InstallerError(
            f"the node was not set up: `opl-cli {command}` exited with status {result.returncode}; "
            "correct the error above and run the installer again"
        )
