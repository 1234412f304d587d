"""The creation of a node's directory."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

from opl.daemon.config.authority import start_fleet
from opl.daemon.config.credentials import join_fleet
from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.config.settings import Settings
from opl.daemon.config.settings_file import build_settings, update_settings_file
from opl.daemon.storage.node_store import BOARD_SERIAL_KEY, NodeStore
from opl.hwprobe.board import identify_board
from opl.protocol.errors import InvalidInputError
from opl.protocol.identity import FleetIdentity
from opl.protocol.tokens import FleetMode, JoinToken, LegacyToken
from opl.trainers.models.options import validate_model_source


def validate_new_node(directory: NodeDirectory, changes: Mapping[str, Any]) -> Settings:
    """Return the settings that `changes` give, after every check that needs no writing."""
    settings = build_settings(changes)
    if directory.settings_path.exists():
        raise InvalidInputError(f"{directory.path} is already a node; change it with `opl-cli set`")
    if settings.model.source:
        validate_model_source(settings.model.source)
    data_path = settings.data.path
    if data_path and directory.path.resolve().is_relative_to(data_path.resolve()):
        raise InvalidInputError(
            f"the node {directory.path} cannot be inside its data directory {data_path}; "
            "choose another DIR"
        )
    return settings


def create_node(
    directory: NodeDirectory,
    changes: Mapping[str, Any],
    fleet: FleetIdentity | JoinToken,
    mode: FleetMode | None = "private",
) -> str:
    """Write the credentials, database and settings, and return the node's ID.

    The node joins with `fleet` if that is a token. Otherwise it starts that fleet, in `mode`.
    """
    settings = validate_new_node(directory, changes)
    directory.create_directory()
    if isinstance(fleet, JoinToken | LegacyToken):
        node_id = join_fleet(directory, fleet, replace_key=True).identity.node_id
    else:
        node_id = start_fleet(directory, fleet, mode, settings.name).node_id
    with closing(NodeStore(directory, settings.storage)) as store:
        store.set_state(BOARD_SERIAL_KEY, identify_board(settings.hardware.sysfs_root).serial)
    # Last, since this file is what makes the directory a node.
    update_settings_file(directory.settings_path, changes)
    return node_id
