"""The `sample` commands, which list, add, relabel and delete a running node's samples."""

import re
import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from opl.cli.options import PATH_TYPE, get_node_client, json_option, load_node_settings, node_option
from opl.cli.output import print_line, print_result, print_table
from opl.protocol.errors import InvalidInputError, OplError
from opl.trainers.data.sample_lookup import SAMPLE_ID_PATTERN

if TYPE_CHECKING:
    from opl.daemon.api_types import SampleChange, SampleReport

_ACTION_DESCRIPTIONS = {
    "moved": "Files moved",
    "removed": "Files removed",
    "overridden": "Samples overridden, with their files unchanged",
    "unchanged": "Samples that already had the label",
}


@click.group()
@node_option
@json_option
def sample() -> None:
    """List, add, relabel or delete the samples of a running node.

    A SAMPLE is an ID from `add` or `list`, a file in the data directory, or another file with a
    sample's content. Tables and .npz files are never rewritten: the node stores an override.

    \b
    Examples:
      opl-cli -n ~/node sample add fox new.jpg
      opl-cli -n ~/node sample relabel dog new.jpg
      opl-cli -n ~/node sample delete new.jpg
    """


@sample.command("list")
@click.argument("labels", nargs=-1)
@node_option
@json_option
def list_samples(labels: tuple[str, ...]) -> None:
    """List the samples of LABELS, or all samples, with their IDs."""
    print_result(get_node_client().list_samples(*labels), _print_samples)


@sample.command("add")
@click.argument("label")
@click.argument("files", nargs=-1, required=True, type=PATH_TYPE)
@node_option
@json_option
def add_samples(label: str, files: tuple[Path, ...]) -> None:
    """Copy FILES into the data directory under LABEL. A known sample moves to LABEL."""
    client = get_node_client()
    results = []
    try:
        for path in files:
            results.append(client.store_sample(label, path))
    except OplError as error:
        error.args = (f"cannot add {path}: {error}",)
        raise
    finally:
        if results:
            rows = [(result["id"], result["path"]) for result in results]
            print_result(results, lambda _: print_table(("id", "path"), rows))


@sample.command("relabel")
@click.argument("new_label")
@click.argument("samples", nargs=-1)
@click.option("--label", help="Relabel every sample of this label, in place of SAMPLES.")
@node_option
@json_option
def relabel_samples(new_label: str, samples: tuple[str, ...], label: str | None) -> None:
    """Give NEW_LABEL to SAMPLES, and move their files to its directory."""
    selection = _build_selection(samples, label)
    print_result(get_node_client().relabel_samples(new_label, **selection), _print_changes)


@sample.command("delete")
@click.argument("samples", nargs=-1)
@click.option("--label", help="Delete every sample of this label, in place of SAMPLES.")
@click.option("--yes", is_flag=True, help="Do not ask on a terminal before deleting a label.")
@node_option
@json_option
def delete_samples(samples: tuple[str, ...], label: str | None, yes: bool) -> None:
    """Delete SAMPLES. This removes their files from the data directory, also your own."""
    selection = _build_selection(samples, label)
    if label is not None and not yes and sys.stdin.isatty():
        click.confirm(f"Delete all samples of {label!r}, with their files?", abort=True, err=True)
    print_result(get_node_client().delete_samples(**selection), _print_changes)


def _build_selection(arguments: tuple[str, ...], label: str | None) -> dict[str, Any]:
    """Sort `arguments` into IDs, paths in the data directory, and files that give content."""
    if bool(arguments) == (label is not None):
        raise click.UsageError("give either SAMPLES or --label")
    if label is not None:
        return {"labels": [label]}
    root = load_node_settings().data.path
    if root is None:
        raise InvalidInputError("this node has no samples, because data.path is not set")
    selection: dict[str, list[Any]] = {"ids": [], "paths": [], "samples": []}
    for argument in arguments:
        path = Path(argument).absolute()
        if not path.exists():
            is_id = re.fullmatch(SAMPLE_ID_PATTERN, argument)
            selection["ids" if is_id else "paths"].append(argument)
        elif path.is_relative_to(root) and ".." not in path.parts:
            selection["paths"].append(path)
        elif (real_path := path.parent.resolve() / path.name).is_relative_to(root.resolve()):
            selection["paths"].append(real_path)
        else:
            selection["samples"].append(path)
    return selection


def _print_samples(reports: "list[SampleReport]") -> None:
    rows = (
        (
            report["id"],
            report["label"],
            report["path"] + (f":{report['line']}" if report["line"] else ""),
        )
        for report in reports
    )
    print_table(("id", "label", "path"), rows, "This node has no samples.")


def _print_changes(changes: "list[SampleChange]") -> None:
    rows = [(c["id"], c["previous_label"], c["action"], c["path"]) for c in changes]
    print_table(("id", "previous label", "action", "path"), rows)
    for action, count in Counter(change["action"] for change in changes).items():
        print_line(f"{_ACTION_DESCRIPTIONS[action]}: {count}", to_stderr=True)


COMMANDS = (sample,)
