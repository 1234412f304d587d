"""The `flower` commands, which set up a Flower federation."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from opl.cli.options import (
    PATH_TYPE,
    build_data_options,
    get_node_directory,
    json_option,
    node_option,
    parse_comma_list,
    set_option,
)
from opl.cli.output import print_line, print_result, print_table
from opl.protocol.text import format_list

if TYPE_CHECKING:
    from opl.daemon.config.settings import Settings


@click.group()
def flower() -> None:
    """Set up a Flower server for opl nodes. A node joins through federation.superlink.

    \b
    Examples:
      opl-cli flower certificates tls server.example.org
      opl-cli flower app pets --data ~/photos --labels cat,dog,fox
    """


@flower.command()
@click.argument("directory", metavar="DIR", type=PATH_TYPE)
@click.option(
    "--data",
    "data_path",
    type=PATH_TYPE,
    required=True,
    help="Example data of the same kind and shape as the nodes' data.",
)
@click.option("--model", "model_source", metavar="M", help="The nodes' model.source.")
@click.option("--labels", metavar="A,B,…", help="The head's labels. By default, the data's labels.")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
@set_option
@json_option
def app(
    directory: Path,
    data_path: Path,
    model_source: str | None,
    labels: str | None,
    seed: int,
    assignments: tuple[str, ...],
) -> None:
    """Write a Flower app that trains this model into DIR. The app contains no samples.

    \b
    Examples:
      opl-cli flower app pets --data ~/photos --labels cat,dog,fox
      opl-cli flower app moves --data log.csv --model cnn1d
    """
    from opl.cli.data_scan import scan_with_progress
    from opl.daemon.federation.app_template import write_flower_app
    from opl.daemon.federation.arrays import TRAINABLE_SOURCES
    from opl.trainers.models.options import resolve_model_source
    from opl.trainers.models.recipes import format_shape

    settings = _load_settings_with(assignments, "federation.labels", parse_comma_list(labels or ""))
    with scan_with_progress(build_data_options(settings, data_path)) as catalog:
        inventory = catalog.inventory()
    schema = inventory.schema_
    assert schema
    head_labels = settings.federation.labels or tuple(inventory.labels)
    model_source = model_source or settings.model.source or TRAINABLE_SOURCES.get(schema.kind)
    model_source = resolve_model_source(model_source, schema.kind)
    settings = _load_settings_with(assignments, "model.source", model_source)
    shapes = write_flower_app(directory, settings, schema, head_labels, seed)

    def print_summary(_: object) -> None:
        rows = ((name, format_shape(shape)) for name, shape in shapes.items())
        print_table(("array", "shape"), rows)
        print_line(f"The head's rows are {format_list(head_labels)}.")
        print_line(f"Wrote {directory}. The nodes need model.source={settings.model.source}.")

    result = {"model": settings.model.source, "labels": head_labels, "arrays": shapes}
    print_result(result, print_summary)


def _load_settings_with(assignments: tuple[str, ...], key: str, value: object) -> "Settings":
    """Load settings from `assignments`, with `key` set to `value` unless `value` is empty."""
    from opl.daemon.config.settings_file import load_standalone_settings

    if value:
        assignments = (*assignments, f"{key}={json.dumps(value, ensure_ascii=False)}")
    return load_standalone_settings(assignments)


@flower.command()
@click.argument("directory", metavar="DIR", type=PATH_TYPE)
@click.argument("hosts", metavar="HOST…", nargs=-1, required=True)
def certificates(directory: Path, hosts: tuple[str, ...]) -> None:
    """Write a SuperLink's TLS files into DIR, valid for each name or address that nodes use.

    \b
    Example:
      opl-cli flower certificates tls server.example.org 192.168.1.20
    """
    from opl.daemon.federation.certificates import CA_CERTIFICATE_FILENAME, write_certificates

    write_certificates(directory, hosts)
    print_line(
        f"Wrote {directory}. Each node needs a copy of {CA_CERTIFICATE_FILENAME}, "
        "as federation.certificate."
    )


@flower.command()
@node_option
def key() -> None:
    """Print the node's public key, for a SuperLink that accepts only registered nodes.

    \b
    Example:
      opl-cli -n ~/node flower key > garden.pub
    """
    from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

    from opl.daemon.federation.identity import derive_supernode_key, derive_supernode_secret

    public_key = derive_supernode_key(derive_supernode_secret(get_node_directory())).public_key()
    print_line(public_key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode())


COMMANDS = (flower,)
