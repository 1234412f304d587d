"""The installer's command line. `install.sh` runs it after checking the system's Python."""

import argparse
import fcntl
import getpass
import json
import os
import re
import runpy
import shutil
import signal
import sys
from collections.abc import Collection
from pathlib import Path

from installer import account, devices, release, unit, upgrade
from installer.node import (
    create_node,
    describe_node,
    format_cli_command,
    is_serving_model,
    list_nodes,
    plan_nodes,
    read_requirements,
    select_node,
    update_node,
)
from installer.paths import (
    CACHE_DIRECTORY,
    CHECKOUT_DIRECTORY,
    COMMAND_LINKS,
    INSTALL_DIRECTORY,
    INSTALLER_LOCK_FILE,
    ServiceNode,
)
from installer.system import InstallerError, check_system, install_prerequisites, print_line

_TOKEN_PATTERN = re.compile(r"opl[12]-", re.IGNORECASE)
_EXAMPLES = """examples:
  sudo deploy/install.sh --data ~/photos           the fleet's first board
  sudo deploy/install.sh --data ~/photos --join    every other board
  sudo deploy/install.sh --node sounds             another node on the same board
  sudo deploy/install.sh                           upgrade every node to this checkout"""


def main() -> None:
    try:
        arguments = _parse_arguments()
        check_system()
        os.umask(0o022)
        for signal_number in (signal.SIGHUP, signal.SIGTERM):  # a lost connection must roll back
            signal.signal(signal_number, signal.default_int_handler)
        runpy.run_path(str(CHECKOUT_DIRECTORY / "hwprobe/offline_cores.py"))["hide_offline_cores"]()
        with INSTALLER_LOCK_FILE.open("w") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            if arguments.uninstall:
                _uninstall_service(arguments.node)
            else:
                _install_service(arguments)
    except (InstallerError, OSError) as error:
        sys.exit(f"install.sh: {error}")
    except (KeyboardInterrupt, EOFError):
        sys.exit("\ninstall.sh: interrupted; it is safe to run the installer again")


def _parse_arguments() -> argparse.Namespace:
    if any(map(_TOKEN_PATTERN.search, sys.argv[1:])):
        raise InstallerError(
            "a token on the command line is visible in process lists and in sudo's log; "
            "give --join alone, and the installer prompts for the token"
        )
    parser = argparse.ArgumentParser(
        prog="install.sh",
        description="Install opl as a systemd service. Run the installer again to upgrade, or to "
        "change settings. The node keeps its identity and model.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--node", metavar="NAME", help="create or select a named node, to run several on one board"
    )
    parser.add_argument(
        "--data",
        type=_resolve_path,
        metavar="PATH",
        help="a directory with one subdirectory per label, a table or an .npz file",
    )
    parser.add_argument(
        "--join", action="store_true", help="prompt for a fleet's token, or read it from a pipe"
    )
    parser.add_argument(
        "--goal", metavar="A,B", help="the labels to learn; by default, all offered labels"
    )
    parser.add_argument(
        "--model", metavar="M", help="a built-in name, an ONNX file or hf:OWNER/NAME"
    )
    parser.add_argument(
        "--name", help="the node's name, as peers see it; by default, the host name"
    )
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="any other setting"
    )
    parser.add_argument(
        "--runtime", type=_resolve_path, metavar="WHEEL", help="a GPU build of ONNX Runtime to use"
    )
    parser.add_argument(
        "--flower", action="store_true", help="install Flower, for federation.superlink"
    )
    parser.add_argument(
        "--media", action="store_true", help="install decoders for sources, HEIC and M4A"
    )
    parser.add_argument(
        "--allow",
        action="append",
        default=[],
        metavar="CLASS|PATH",
        help=f"let a source use the devices of a class ({', '.join(devices.DEVICE_CLASSES)}), "
        "or read a path",
    )
    parser.add_argument(
        "--uninstall",
        action="store_true",
        help="remove the programs and all services, or the service of --node; nodes' files remain",
    )
    return parser.parse_args()


def _resolve_path(text: str) -> Path:
    return Path(text).resolve()


def _resolve_allowed_path(text: str) -> Path:
    path = _resolve_path(text)
    if path.is_relative_to("/dev") or ("/" not in text and not path.exists()):
        class_names = ", ".join(devices.DEVICE_CLASSES)
        raise InstallerError(f"--allow takes {class_names}, a file or a directory, got {text!r}")
    return path


def _install_service(arguments: argparse.Namespace) -> None:
    """Install or upgrade the service. All arguments are validated before anything is changed."""
    runtime_wheel = arguments.runtime or release.find_stored_wheel()
    model_path = _find_model_file(arguments.model)
    allowed_classes = {name for name in arguments.allow if name in devices.DEVICE_CLASSES}
    allowed_paths = [
        _resolve_allowed_path(text) for text in arguments.allow if text not in allowed_classes
    ]
    input_paths = [path for path in (arguments.data, model_path, *allowed_paths) if path]
    for path in input_paths:
        account.validate_service_path(path)
    if runtime_wheel and not (runtime_wheel.is_file() and runtime_wheel.suffix == ".whl"):
        raise InstallerError(f"--runtime {runtime_wheel} is not a .whl file")
    needs_flower = arguments.flower or any(
        "federation.superlink" in assignment for assignment in arguments.set
    )
    if needs_flower and sys.version_info[:2] == (3, 10):
        raise InstallerError(
            "Flower needs Python 3.11 or later, and this system has 3.10; "
            "the board can still join an edge"
        )
    token = _read_token(is_required=arguments.join)
    assignments = _build_assignments(arguments, model_path)
    has_changes = bool(assignments or token or arguments.allow)
    selected_node, nodes = plan_nodes(arguments.node, has_changes=has_changes)
    is_new_node = selected_node is not None and not selected_node.is_initialised

    install_prerequisites()
    devices.install_device_packages(allowed_classes)
    account.create_service_user()
    for directory in (CACHE_DIRECTORY, *(node.directory for node in nodes if node.is_initialised)):
        account.create_service_directory(directory)
    for path in input_paths:
        account.grant_traverse_access(path)
        account.check_readable(path)
    # A new node without data gets its samples from a source, which the dashboard may add.
    needs_media = arguments.media or (is_new_node and not arguments.data)
    release_directory = release.build_release(
        runtime_wheel, needs_flower=needs_flower, needs_media=needs_media
    )
    if selected_node and release_directory == release.get_current_release():
        nodes = [selected_node]  # the others keep running
    if selected_node and is_new_node:
        create_node(release_directory, selected_node, assignments, token)
    changed_node = selected_node if assignments or token else None  # it may start a new model
    serving_nodes = [node for node in nodes if node != changed_node and is_serving_model(node)]
    with upgrade.roll_back_on_failure(nodes):
        if selected_node and not is_new_node:
            update_node(release_directory, selected_node, assignments, token)
        for node in nodes:
            new_classes = allowed_classes if node == selected_node else set()
            _configure_sandbox(release_directory, node, new_classes)
        check_names = ["prediction", "bluetooth", *["engine"] * bool(arguments.runtime)]
        upgrade.start_release(release_directory, nodes, check_names, serving_nodes)
    if runtime_wheel:
        release.store_runtime_wheel(runtime_wheel)
    release.store_installer(release_directory)
    release.remove_other_releases(release_directory)

    for node in nodes:
        print_line(describe_node(node))
    account.add_sudo_user_to_service_group()
    if selected_node and is_new_node and not token:
        command = format_cli_command(selected_node, "token")
        print_line(
            f"This is a new fleet. Other boards --join with the token from `sudo {command}`."
        )


def _configure_sandbox(
    release_directory: Path, node: ServiceNode, new_classes: Collection[str]
) -> None:
    """Write the units of `node`, and provide what its settings need, except for new devices."""
    requirements = read_requirements(release_directory, node)
    if requirements.needs_media:
        release.add_media_extra(release_directory)
    # The setting may have changed since the last run, or date from before an uninstall.
    data_path = _resolve_path(requirements.data_path) if requirements.data_path else None
    if data_path and data_path.exists():
        account.grant_traverse_access(data_path)
    required_classes = devices.DEVICE_CLASSES.keys() & requirements.device_classes
    granted_classes = (devices.read_granted_classes(node) & required_classes).union(new_classes)
    for name in sorted(required_classes - granted_classes):
        node_option = f"--node {node.name} " if node.name else ""
        print_line(
            f"Warning: a source of {node.service_name} may not use its {name} device.\n"
            f"  If you added that source, run the installer with `{node_option}--allow {name}`."
        )
    if needs_gpu := release.has_gpu_runtime(release_directory):
        account.add_service_user_to_groups("video", "render")
    drop_in_text = devices.format_device_drop_in(granted_classes, needs_gpu=needs_gpu)
    unit.write_unit_files(unit.build_unit_files(node, data_path, drop_in_text))


def _find_model_file(model_source: str | None) -> Path | None:
    """Return the file that `model_source` names. An alphanumeric source is a built-in's name."""
    if model_source and not model_source.isalnum() and Path(model_source).exists():
        return _resolve_path(model_source)
    return None


def _read_token(*, is_required: bool) -> str | None:
    """Return the fleet token from `OPL_JOIN` or, if it is required, from standard input."""
    token = os.environ.pop("OPL_JOIN", None)  # removed, so that child processes do not inherit it
    if not token:
        if not is_required:
            return None
        token = getpass.getpass("The fleet's token: ") if sys.stdin.isatty() else sys.stdin.read()
    if not _TOKEN_PATTERN.match(token.strip()):
        raise InstallerError(
            "the input is not a fleet's token, which starts with opl2- or opl1-; "
            "`sudo opl-cli token` prints the token on the board that holds the fleet's key"
        )
    return token


def _build_assignments(arguments: argparse.Namespace, model_path: Path | None) -> list[str]:
    """Return the settings that `arguments` change, as KEY=VALUE strings for `opl-cli`."""
    text_options = {
        "name": arguments.name,
        "data.path": arguments.data,
        "model.source": model_path or arguments.model,
    }
    values: dict[str, object] = {key: str(value) for key, value in text_options.items() if value}
    if arguments.goal is not None:
        labels = (label.strip() for label in arguments.goal.split(","))
        values["learning.goal"] = [label for label in labels if label]
    return [
        *(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in values.items()),
        *arguments.set,
    ]


def _uninstall_service(node_name: str | None) -> None:
    """Remove the service of one node or of all. The programs are removed with the last service."""
    nodes = list_nodes() if node_name is None else [select_node(node_name)]
    for node in nodes:
        if node not in list_nodes():
            raise InstallerError(f"there is no node in {node.directory}")
        unit.remove_service(node)
        print_line(f"{node.service_name} is uninstalled. A new install reuses {node.directory}.")
    if any(node.is_installed for node in list_nodes()):
        return
    unit.remove_shared_units()
    account.revoke_traverse_access()
    for link in COMMAND_LINKS:
        if link.is_symlink() and link.readlink().is_relative_to(INSTALL_DIRECTORY):
            link.unlink()
    for directory in (INSTALL_DIRECTORY, CACHE_DIRECTORY):
        shutil.rmtree(directory, ignore_errors=True)
    print_line(f"The programs in {INSTALL_DIRECTORY} are removed.")


if __name__ == "__main__":
    main()
