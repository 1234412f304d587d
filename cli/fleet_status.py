"""The status of a fleet's nodes, whether or not the selected node's daemon is running."""

from contextlib import suppress
from typing import TYPE_CHECKING

from opl.cli.options import get_node_client, get_node_directory, load_node_settings
from opl.daemon.runtime.library_environment import import_aiohttp
from opl.protocol.errors import UnavailableError

if TYPE_CHECKING:
    from opl.daemon.api_types import FleetNodeReport


def get_fleet_status() -> "list[FleetNodeReport]":
    """Ask the daemon. Without one, connect to the peers briefly, which also spreads the log."""
    from opl.daemon.client import NotRunning

    with suppress(NotRunning):
        return get_node_client().get_fleet_status()
    from opl.daemon.runtime.allocator import suspend_gc_for_imports

    with suspend_gc_for_imports():
        import_aiohttp()
        from opl.daemon.app.fleet_query import query_fleet

    try:
        return query_fleet(get_node_directory(), load_node_settings())
    except UnavailableError:  # a daemon was starting, and has the node's lock
        return get_node_client().get_fleet_status()
