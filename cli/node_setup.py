"""Creating a node for `init`.

The data is read and the model is loaded here, so that problems are reported before the daemon runs.
"""

import shutil
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from opl.cli.data_scan import scan_with_progress
from opl.cli.output import print_line
from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.config.privacy import resolve_privacy_mode
from opl.daemon.config.settings import Settings
from opl.daemon.config.settings_file import build_settings
from opl.daemon.storage.node_creation import create_node, validate_new_node
from opl.daemon.storage.node_store import NodeStore
from opl.protocol.errors import OplError, UnavailableError
from opl.protocol.identity import FleetIdentity
from opl.protocol.schema import DataKind, DataSchema
from opl.protocol.tokens import FleetMode, JoinToken
from opl.trainers.core.model import Model
from opl.trainers.data.inventory import Inventory
from opl.trainers.models.options import HUB_PREFIX, get_default_model_source, resolve_model_source
from opl.trainers.strategies.initial_model import describe_model_inputs

_OFFLINE_SOURCES: dict[DataKind, str] = {"image": "cnn", "audio": "cnn1d"}


def prepare_node(
    directory: NodeDirectory, changes: Mapping[str, Any], fleet: FleetIdentity | JoinToken
) -> tuple[str, Inventory]:
    """Create a node with the settings in `changes`, and return its ID and its data's inventory.

    On failure, the directory that this call created is removed.
    """
    settings = validate_new_node(directory, changes)
    missing_paths = [path for path in (directory.path, directory.index_path) if not path.exists()]
    model = None
    try:
        directory.create_directory()
        inventory = _scan_data(directory, settings)
        if _must_await_model(settings, inventory, fleet):
            print_line(
                "The hub cannot be reached, so the node will get its model from a peer.",
                to_stderr=True,
            )
        elif settings.learning.enabled and inventory.schema_:
            source, model = _load_initial_model(settings, inventory.schema_, fleet.parameters.seed)
            changes = {**changes, "model.source": source}
        elif settings.learning.enabled and settings.model.source:
            _download_if_on_hub(settings.model.source)
        mode = select_fleet_mode(build_settings(changes), model)
        node_id = create_node(directory, changes, fleet, mode)
    except BaseException:
        for path in missing_paths:
            shutil.rmtree(path, ignore_errors=True)
        raise
    if model and inventory.schema_:
        model_settings = build_settings(changes).model
        inputs = describe_model_inputs(model_settings, inventory.schema_)
        with closing(NodeStore(directory, settings.storage)) as store:
            store.save_initial_model(model_settings.model_dump_json(), model, inputs)
    return node_id, inventory


def select_fleet_mode(settings: Settings, model: Model | None = None) -> FleetMode:
    """Return the mode of a fleet that starts with `settings`, and with `model` if it is loaded."""
    return resolve_privacy_mode(settings, model.trunk.architecture if model else None)


def describe_privacy_mode(mode: FleetMode) -> str:
    if mode == "private":
        return (
            "The fleet is private: members exchange only protected summaries, and train no trunk."
        )
    return "The fleet is trusted: members train for each other, so any one can recover samples."


def _scan_data(directory: NodeDirectory, settings: Settings) -> Inventory:
    data_path = settings.data.path
    # An empty data directory is valid: a program will add samples through the API.
    if data_path is None or (data_path.is_dir() and not any(data_path.iterdir())):
        return Inventory()
    with scan_with_progress(settings.data, directory.index_path) as catalog:
        return catalog.inventory()


def _must_await_model(
    settings: Settings, inventory: Inventory, fleet: FleetIdentity | JoinToken
) -> bool:
    """Return whether the default model is unavailable in a fleet that would train no other."""
    if not (isinstance(fleet, JoinToken) and settings.learning.enabled and inventory.schema_):
        return False
    is_private = (settings.privacy.mode or fleet.mode) == "private"
    if is_private and settings.model.source in (None, "small"):
        try:
            _download_if_on_hub(get_default_model_source(inventory.schema_.kind))
        except OplError:
            return True
    return False


def _load_initial_model(settings: Settings, schema: DataSchema, seed: int) -> tuple[str, Model]:
    """Return the model's source and the model."""
    from opl.trainers.models.source import load_model

    source = resolve_model_source(settings.model.source, schema.kind)
    if settings.model.source in (None, "small"):
        source = _select_default_source(schema.kind)
    model = load_model(source, schema, seed=seed, options=settings.model)
    settings.learning.get_trained_blocks(model.trunk.architecture)  # rejects an unknown block
    return source, model


def _select_default_source(kind: DataKind) -> str:
    """Return the default model for `kind`, or a built-in one if that cannot be downloaded."""
    source = get_default_model_source(kind)
    try:
        _download_if_on_hub(source)
    except OplError as error:
        fallback = _OFFLINE_SOURCES.get(kind)
        if fallback is None:
            raise UnavailableError(
                f"{error}; a node that only serves its neighbours needs no model: "
                "--set learning.enabled=false"
            ) from None
        print_line(
            f"The hub cannot be reached, so the node starts from {fallback}.", to_stderr=True
        )
        print_line(
            f"Once online, `opl-cli set model.source={source}` gives better accuracy.",
            to_stderr=True,
        )
        return fallback
    return source


def _download_if_on_hub(source: str) -> None:
    if source.startswith(HUB_PREFIX):
        from opl.trainers.models.hub import download_model

        download_model(source)
