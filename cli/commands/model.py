"""The `model` commands, which manage a node's model versions, even with the daemon stopped."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from opl.cli.options import (
    PATH_TYPE,
    json_option,
    load_node_settings,
    node_option,
    open_node_store,
    reload_daemon,
)
from opl.cli.output import format_timestamp, print_line, print_result, print_table
from opl.protocol.errors import InvalidInputError
from opl.protocol.text import format_list


@click.group()
def model() -> None:
    """List, export, roll back or retrain the node's models.

    \b
    Examples:
      opl-cli -n ~/node model list
      opl-cli -n ~/node model export best.onnx
      opl-cli -n ~/node model rollback
    """


@model.command("list")
@node_option
@json_option
def list_versions() -> None:
    """List the stored versions, newest first."""
    with open_node_store() as store:
        served_version = store.get_served_version()
        is_rolled_back = bool(store.get_held_version_number())
        versions = [
            {
                "version": version.number,
                "time": version.time,
                "served": version == served_version,
                "held": is_rolled_back and version == served_version,
                "model": version.stored.architecture.name,
                "labels": version.stored.labels,
                "accuracy": version.mean_accuracy,
                "reason": version.reason,
            }
            for version in store.list_versions()
        ]
    print_result(versions, _print_versions)


def _print_versions(versions: list[dict[str, Any]]) -> None:
    columns = ("version>", "", "time", "accuracy>", "reason", "labels")
    print_table(columns, map(_format_version, versions), "The node has not learned anything yet.")


def _format_version(version: dict[str, Any]) -> Sequence[object]:
    state = ""
    if version["held"]:
        state = "held"
    elif version["served"]:
        state = "served"
    return (
        version["version"],
        state,
        format_timestamp(version["time"]),
        "" if version["accuracy"] is None else f"{version['accuracy']:.1%}",
        version["reason"],
        format_list(version["labels"]),
    )


@model.command()
@click.argument("output_path", metavar="FILE.onnx", type=PATH_TYPE)
@node_option
@json_option
def export(output_path: Path) -> None:
    """Write the served model as a standard ONNX file, with its labels and input recipe."""
    from opl.cli.model_io import (
        load_served_model,
        record_node_view,
        validate_output_path,
        write_onnx_model,
    )

    validate_output_path(output_path)
    settings = load_node_settings()
    served_model = record_node_view(load_served_model(settings), settings)
    write_onnx_model(served_model, output_path)
    labels = served_model.head.labels
    print_result(
        {"path": str(output_path), "labels": labels},
        lambda _: print_line(f"Wrote {output_path}: {format_list(labels)}"),
    )


@model.command()
@click.argument("version", type=click.IntRange(1), required=False)
@node_option
@json_option
def rollback(version: int | None) -> None:
    """Serve the previous version, or VERSION, and stop learning until `release`."""
    with open_node_store() as store:
        number = store.roll_back(version).number
    reload_daemon()
    message = f"Version {number} is served, and learning is stopped until `opl-cli model release`."
    print_result({"version": number}, lambda _: print_line(message))


@model.command()
@node_option
@json_option
def release() -> None:
    """End a rollback: serve the newest version, and resume learning."""
    with open_node_store() as store:
        store.release_rollback()
        served_version = store.get_served_version()
    reload_daemon()
    number = served_version.number if served_version else None
    print_result({"version": number}, lambda _: print_line(f"Version {number} is served."))


@model.command()
@node_option
@json_option
def retrain() -> None:
    """Discard all trained weights, which may reflect deleted samples, and train afresh.

    The versions with trained weights are deleted once a head for the initial trunk is served.
    """
    from opl.trainers.strategies.state import RETRAIN_REQUEST_KEY

    learning = load_node_settings().learning
    if not learning.enabled or learning.strategy != "auto":
        raise InvalidInputError(
            'retraining needs learning.enabled=true and learning.strategy="auto", got '
            f'{str(learning.enabled).lower()} and "{learning.strategy}"'
        )
    with open_node_store() as store:
        if store.get_held_version_number():
            store.release_rollback()
        store.set_state(RETRAIN_REQUEST_KEY, True)
    reload_daemon()
    message = "Learning starts again from the initial model; `opl-cli wait` waits for the result."
    print_result({"retraining": True}, lambda _: print_line(message))


COMMANDS = (model,)
