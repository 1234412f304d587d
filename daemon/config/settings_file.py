"""Reads and writes `opl.toml`, and applies the `OPL_*` variables and `--set` options over it.

Changes are passed as mappings from dotted keys, such as `network.port`, to values.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from opl.daemon.config.fleet_log_file import read_fleet_log
from opl.daemon.config.fleet_settings import FleetSettingReport, is_fleet_setting
from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.config.privacy import get_min_shared_samples
from opl.daemon.config.settings import Settings
from opl.daemon.config.toml_validation import (
    get_field_annotations,
    parse_document,
    read_document,
    validate_table,
)
from opl.protocol.errors import InvalidInputError
from opl.trainers.core.atomic_io import lock_file, write_atomically
from opl.trainers.models.options import BUILTIN_MODELS, HUB_PREFIX, validate_model_source

_PATH_KEYS = (
    "data.path",
    "model.source",
    "engine.environment",
    "enrichment.credential",
    "federation.certificate",
    "hardware.sysfs_root",
    "mqtt.certificate",
    "webhook.certificate",
)
# The values of these keys may also be written as a,b.
_LABEL_LIST_KEYS = (
    "learning.goal",
    "learning.retired",
    "data.share",
    "federation.labels",
    "events.background",
)
_TEXT_TYPES = (str, str | None, Path, Path | None)
# Python decodes an argument's bytes that are not UTF-8 as surrogates.
_SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")
# A control character in a path is an unintended TOML escape, as in "C:\new".
_INVALID_PATH_CHARACTER_PATTERN = re.compile("[\0-\x1f\ud800-\udfff]")
_HEADER_COMMENT = "Settings of an opl node. A running node follows changes. See docs/settings.md."


def load_settings(
    path: Path, environment: Mapping[str, str] = os.environ, assignments: Iterable[str] = ()
) -> Settings:
    """Return the fleet's settings, overridden by `path`, `environment` and then `assignments`.

    Each layer is validated in turn, so that an error names its source. Relative paths are
    resolved against the file's directory, or for `assignments` against the working directory.
    """
    changes, _ = _merge_fleet_settings(path, environment)
    settings = build_settings(changes)
    overrides = resolve_relative_paths(parse_assignments(assignments), Path.cwd())
    return build_settings(changes | overrides) if overrides else settings


def list_fleet_settings(path: Path) -> list[FleetSettingReport]:
    """Return each of the fleet's settings, with its effect on the node whose file is `path`."""
    changes, reports = _merge_fleet_settings(path, os.environ)
    min_samples = get_min_shared_samples(build_settings(changes))
    return [
        report._replace(state="overridden", detail=f"it is {min_samples} in private mode")
        if (report.key, report.state) == ("privacy.min_samples", "applied")
        and report.value != min_samples
        else report
        for report in reports
    ]


def _read_own_changes(path: Path, environment: Mapping[str, str]) -> dict[str, Any]:
    values = read_document(path).unwrap()
    validate_table(Settings, values, str(path))
    environment_changes = _parse_environment(environment)
    changes = resolve_relative_paths(flatten_tables(values) | environment_changes, path.parent)
    if environment_changes:
        build_settings(changes, "the OPL_* variables")
    return changes


def _merge_fleet_settings(
    path: Path, environment: Mapping[str, str]
) -> tuple[dict[str, Any], list[FleetSettingReport]]:
    """Add each of the fleet's settings that is valid on this node, and that the node leaves open.

    `init` always writes `model.source`, so there the fleet's value wins over the file's.
    """
    changes = _read_own_changes(path, environment)
    own_keys = changes.keys() - {"model.source", "learning.retired"}
    own_keys.update(_parse_environment(environment))
    reports = []
    for key, value in read_fleet_log(NodeDirectory(path.parent)).settings.items():
        if key in own_keys:
            own_value = json.dumps(changes[key], ensure_ascii=False, default=str)
            reports.append(FleetSettingReport(key, value, "overridden", f"its own is {own_value}"))
            continue
        change = {key: value}
        if key == "learning.retired" and isinstance(value, list):
            change[key] = [*changes.get(key, ()), *value]
        try:
            validate_fleet_changes(change, changes)
        except InvalidInputError as error:
            reports.append(FleetSettingReport(key, value, "invalid", str(error)))
        else:
            changes |= change
            reports.append(FleetSettingReport(key, value, "applied"))
    return changes, reports


def validate_fleet_changes(changes: Mapping[str, Any], own_changes: Mapping[str, Any]) -> None:
    """Raise `InvalidInputError` unless a fleet may apply `changes` over `own_changes`."""
    for key in changes:
        if not is_fleet_setting(key):
            raise InvalidInputError(
                f"{key} cannot be set for a fleet; `opl-cli fleet set --help` lists the keys"
            )
    build_settings({**own_changes, **changes}, "the fleet's settings")
    if isinstance(model_source := changes.get("model.source"), str):
        validate_model_source(model_source)


def load_standalone_settings(assignments: Iterable[str]) -> Settings:
    """Return the settings for a command that has no node, and therefore no settings file."""
    changes = _parse_environment(os.environ) | parse_assignments(assignments)
    return build_settings(resolve_relative_paths(changes, Path.cwd()))


def build_settings(changes: Mapping[str, Any], source_name: str = "--set") -> Settings:
    """Return the defaults with `changes` applied. Error messages start with `source_name`."""
    values: dict[str, Any] = {}
    _apply_changes(values, changes)
    return validate_table(Settings, values, source_name)


def update_settings_file(path: Path, changes: Mapping[str, Any]) -> None:
    """Set the dotted keys in `changes`, keeping comments and layout. None removes a key.

    Concurrent updates are serialised across processes. A missing file is created.
    """
    with lock_file(path) if path.exists() else nullcontext():
        _write_changes(path, changes)


def modify_settings_file(
    path: Path, compute_changes: Callable[[Settings], Mapping[str, Any]]
) -> None:
    """Read the file, call `compute_changes` and write its result, all under one lock.

    Use this when a new value depends on the current one, as when extending a list.
    `compute_changes` receives the file's settings without the fleet's and the `OPL_*` ones, which
    must not be persisted. It must not update the file itself, as the lock is not reentrant.
    """
    with lock_file(path):
        _write_changes(path, compute_changes(build_settings(_read_own_changes(path, {}))))


def _write_changes(path: Path, changes: Mapping[str, Any]) -> None:
    path = path.resolve()  # replace a symlink's target, not the symlink
    if path.exists():
        original_mode = path.stat().st_mode
        document = read_document(path)
    else:
        original_mode = None
        document = tomlkit.document()
        document.add(tomlkit.comment(_HEADER_COMMENT))

    expected_values = document.unwrap()
    _apply_changes(expected_values, changes)
    validate_table(Settings, expected_values, str(path))

    _apply_changes(document, changes)
    text = document.as_string()
    if parse_document(text, f"{path}, once changed,").unwrap() != expected_values:
        raise InvalidInputError(
            f"the layout of {path} does not allow changing {', '.join(changes)} automatically; "
            "change the file in an editor"
        )
    write_atomically(
        path, text.encode(), mode=original_mode or 0o666, ignore_umask=original_mode is not None
    )


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Return the changes in `assignments`, each of which has the form KEY=VALUE."""
    changes = {}
    for assignment in assignments:
        key, separator, text = assignment.partition("=")
        if not separator:
            raise InvalidInputError(f"write KEY=VALUE, such as network.port=0, not {assignment!r}")
        key = key.strip()
        changes[key] = _parse_value(key, text)
    return flatten_tables(changes)


def flatten_tables(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` with nested tables replaced by dotted keys."""
    flat_values: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            for nested_key, nested_value in flatten_tables(value).items():
                flat_values[f"{key}.{nested_key}".rstrip(".")] = nested_value
        else:
            flat_values[key.rstrip(".")] = value
    return flat_values


def resolve_relative_paths(changes: Mapping[str, Any], base_directory: Path) -> dict[str, Any]:
    """Return `changes` with `~` expanded and relative paths resolved against `base_directory`."""
    resolved_changes = dict(changes)
    for key, value in changes.items():
        if key in _PATH_KEYS and isinstance(value, str):
            resolved_changes[key] = _resolve_path(key, value, base_directory)
    return resolved_changes


def _resolve_path(key: str, value: str, base_directory: Path) -> str:
    if not value or _INVALID_PATH_CHARACTER_PATTERN.search(value):
        raise InvalidInputError(f"{key} should be a path, in UTF-8, not {value!r}")
    if key == "model.source" and _is_model_name(value, base_directory):
        return value
    try:
        return os.path.normpath(base_directory.absolute() / Path(value).expanduser())
    except RuntimeError:
        raise InvalidInputError(f"{key}: {value!r} starts with the home of no known user") from None


def _is_model_name(source: str, base_directory: Path) -> bool:
    """Return whether `source` is meant as a model's name, possibly mistyped, and not as a path."""
    if source in BUILTIN_MODELS or source.startswith(HUB_PREFIX):
        return True
    return source.isalnum() and not os.path.lexists(base_directory / source)


def _parse_environment(environment: Mapping[str, str]) -> dict[str, Any]:
    """Return the changes in `environment`, where OPL_NETWORK_PORT sets `network.port`.

    A variable that names no table is ignored, since it may belong to another program. So is an
    empty one, which is how Docker Compose passes a variable that is not set.
    """
    changes = {}
    for variable, text in environment.items():
        table_name, _, name = variable.removeprefix("OPL_").lower().partition("_")
        if variable.startswith("OPL_") and table_name in Settings.model_fields and text:
            key = f"{table_name}.{name.lstrip('_')}".rstrip(".")
            changes[key] = _parse_value(key, text)
    return flatten_tables(changes)


def _parse_value(key: str, text: str) -> Any:
    """Parse `text` as the TOML value of `key`.

    A shell removes quotes, so invalid TOML is read as a string. So is any other value of a text
    setting, as in `name=1.10`.
    """
    text = text.strip()
    try:
        value = tomlkit.value(text).unwrap()
    except (TOMLKitError, ValueError, RecursionError):
        if key in _LABEL_LIST_KEYS and not text.startswith("["):
            return [label for label in map(str.strip, text.split(",")) if label]
        return text
    is_text_setting = get_field_annotations(Settings).get(key) in _TEXT_TYPES
    return text if is_text_setting and not isinstance(value, str) else value


def _apply_changes(values: MutableMapping[str, Any], changes: Mapping[str, Any]) -> None:
    """Set each dotted key of `changes` in the nested tables of `values`. None removes a key."""
    for key, value in changes.items():
        if _SURROGATE_PATTERN.search(json.dumps([key, value], ensure_ascii=False, default=str)):
            raise InvalidInputError(f"the value of {key} is not UTF-8 text: {value!r:.60}")
        *table_names, name = key.split(".")
        table = values
        for table_name in table_names:
            if not isinstance(table.setdefault(table_name, {}), MutableMapping):
                raise InvalidInputError(f"there is no setting {key}; {table_name} is not a table")
            table = table[table_name]
        if value is None:
            table.pop(name, None)
            # An empty table with a misspelled name would keep the file invalid.
            if not table and len(table_names) == 1 and table_names[0] not in Settings.model_fields:
                del values[table_names[0]]
        else:
            table[name] = value
