"""The options that commands share, and access to the node and settings that they select.

Every command imports this module, so anything that needs pydantic or numpy is imported on use.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from opl.daemon.config.node_directory import NodeDirectory
from opl.protocol.errors import InvalidInputError

if TYPE_CHECKING:
    from opl.daemon.client import Client
    from opl.daemon.config.settings import Settings
    from opl.daemon.storage.node_store import NodeStore
    from opl.trainers.data.inventory import DataOptions

PATH_TYPE = click.Path(path_type=Path, readable=False)

_ASSUMED_AVAILABLE_MEMORY_BYTES = 512 << 20  # when the board does not report its memory


def _store_in_context(context: click.Context, option: click.Parameter, value: object) -> None:
    """Store `value` in the shared context, so the option works before or after a command's name."""
    if value:
        context.meta[str(option.name)] = value


node_option = click.option(
    "-n",
    "--node",
    type=PATH_TYPE,
    metavar="DIR",
    expose_value=False,
    callback=_store_in_context,
    help="The node's directory or installed name. By default OPL_NODE, then the installed node.",
)
json_option = click.option(
    "--json", is_flag=True, expose_value=False, callback=_store_in_context, help="Print JSON."
)
set_option = click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="KEY=VALUE",
    help="A setting, as a dotted key and a TOML value. May be repeated.",
)
csv_option = click.option(
    "--csv", "csv_directory", type=PATH_TYPE, metavar="DIR", help="Also write CSV files into DIR."
)


def is_json_output() -> bool:
    return "json" in click.get_current_context().meta


def parse_comma_list(text: str) -> list[str]:
    """Split `text` at commas, dropping surrounding white space and empty items."""
    return [item for item in map(str.strip, text.split(",")) if item]


def get_node_argument() -> Path | None:
    """Return the value of `-n`, or None if the option was not given."""
    return click.get_current_context().meta.get("node")


def get_node_directory() -> NodeDirectory:
    """Return the selected node: `-n`, else `OPL_NODE`, else the installed service's."""
    return NodeDirectory.open_selected(get_node_argument())


def get_node_client() -> "Client":
    """Return a client of the selected node, which is closed when the command ends."""
    from opl.daemon.client import Client

    return click.get_current_context().with_resource(Client(get_node_directory().path))


def reload_daemon() -> None:
    """Make the daemon apply a change at once. A stopped or busy daemon applies it later."""
    from opl.daemon.client import NotRunning, ResponseTimeoutError

    with suppress(NotRunning, ResponseTimeoutError):
        get_node_client().reload()


@contextmanager
def open_node_store(settings: "Settings | None" = None) -> Iterator["NodeStore"]:
    """Open the selected node's store, whether or not its daemon is running.

    A damaged database is repaired first, which requires the daemon to be stopped.
    """
    from opl.daemon.storage.database import DatabaseDamagedError
    from opl.daemon.storage.node_store import NodeStore

    node_directory = get_node_directory()
    quotas = (settings or load_node_settings()).storage
    try:
        store = NodeStore(node_directory, quotas)
    except DatabaseDamagedError as error:
        click.echo(f"opl-cli: {error}; repairing the database", err=True)
        with node_directory.lock_for_daemon():
            store = NodeStore.open_and_repair(node_directory, quotas)
    with closing(store):
        yield store


def load_node_settings(assignments: tuple[str, ...] = ()) -> "Settings":
    """Load the selected node's settings, overridden by `OPL_*` variables and `assignments`."""
    from opl.daemon.config.settings_file import load_settings

    return load_settings(get_node_directory().settings_path, assignments=assignments)


def update_node_settings(changes: Mapping[str, Any]) -> None:
    """Write `changes` to the selected node's settings file, and reload its daemon.

    Use `modify_node_settings` if a new value depends on the current one.
    """
    from opl.daemon.config.settings_file import update_settings_file

    update_settings_file(get_node_directory().settings_path, changes)
    reload_daemon()


def modify_node_settings(compute_changes: "Callable[[Settings], Mapping[str, Any]]") -> None:
    """Derive changes from the current settings, write them, and reload the daemon.

    `compute_changes` runs while the settings file is locked, so concurrent commands do not lose
    each other's changes. It must not wait for the daemon or write the settings itself.
    """
    from opl.daemon.config.settings_file import modify_settings_file

    modify_settings_file(get_node_directory().settings_path, compute_changes)
    reload_daemon()


def validate_certificate_change(changes: Mapping[str, Any]) -> None:
    """Check that `federation.certificate`, if `changes` sets it, names a PEM certificate."""
    path = changes.get("federation.certificate")
    if not isinstance(path, str):
        return
    import ssl

    try:
        ssl.create_default_context(cafile=path)
    except OSError as error:
        cause = "not a PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise InvalidInputError(f"federation.certificate: cannot use {path}: {cause}") from None


def build_data_options(settings: "Settings", path: Path) -> "DataOptions":
    """Return the `data` settings with `path` in place of `data.path`."""
    return settings.data.model_copy(update={"path": path})


def get_thread_count(settings: "Settings") -> int:
    """Return the number of threads for an engine that runs in the command's process."""
    from opl.hwprobe.probe import HardwareProbe

    return settings.engine.threads or HardwareProbe(settings.hardware).read_sensors().core_count


def get_memory_limit_bytes(settings: "Settings") -> int:
    """Return the memory that training in the command's process may use: half of the available."""
    from opl.hwprobe.probe import HardwareProbe

    available_bytes = HardwareProbe(settings.hardware).read_sensors().memory_available_bytes
    return (available_bytes or _ASSUMED_AVAILABLE_MEMORY_BYTES) // 2
