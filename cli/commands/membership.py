"""The commands that create a node and let others join its fleet: `init` and `token`."""

from pathlib import Path

import click

from opl.cli.options import (
    PATH_TYPE,
    get_node_directory,
    json_option,
    node_option,
    parse_comma_list,
    set_option,
    validate_certificate_change,
)
from opl.cli.output import format_label_counts, print_line, print_result
from opl.cli.token_input import read_token
from opl.daemon.config.node_directory import NodeDirectory

_READ_TOKEN = "-"  # the value of a bare --join


@click.command()
@click.argument("directory", metavar="DIR", type=PATH_TYPE)
@click.option(
    "--data",
    "data_path",
    metavar="PATH",
    help="A directory with one subdirectory per label, a table or an .npz file.",
)
@click.option(
    "--goal", metavar="A,B,…", help="The labels to learn. By default, all offered labels."
)
@click.option(
    "--model",
    "model_source",
    metavar="M",
    help="small, large, a built-in name, an ONNX file or hf:OWNER/NAME.",
)
@click.option(
    "--join",
    "fleet_token",
    metavar="",
    envvar="OPL_JOIN",
    is_flag=False,
    flag_value=_READ_TOKEN,
    help="Join a fleet, with its token from a prompt or a pipe. Setting OPL_JOIN does the same.",
)
@click.option("--name", help="The node's name, as peers see it. By default, the host name.")
@set_option
@json_option
def init(
    directory: Path,
    data_path: str | None,
    goal: str | None,
    model_source: str | None,
    fleet_token: str | None,
    name: str | None,
    assignments: tuple[str, ...],
) -> None:
    """Create a node in DIR. Without --join, it starts a new fleet.

    \b
    Examples:
      opl-cli init ~/node --data ~/photos
      opl-cli init ~/node --data ~/photos --goal cat,dog --join < token.txt
      opl-cli init ~/node --model cnn --set 'network.peers=["10.0.0.7"]'
    """
    from opl.cli.node_setup import describe_privacy_mode, prepare_node
    from opl.daemon.config.fleet_log_file import read_fleet_log
    from opl.daemon.config.settings_file import parse_assignments, resolve_relative_paths
    from opl.protocol.identity import FleetIdentity
    from opl.protocol.tokens import JoinToken

    option_values = {
        "name": name,
        "data.path": data_path,
        "learning.goal": None if goal is None else parse_comma_list(goal),
        "model.source": model_source,
    }
    changes = {key: value for key, value in option_values.items() if value is not None}
    changes = resolve_relative_paths({**changes, **parse_assignments(assignments)}, Path.cwd())
    validate_certificate_change(changes)
    fleet: FleetIdentity | JoinToken = FleetIdentity.generate_random()
    if fleet_token is not None:
        fleet = read_token(None if fleet_token == _READ_TOKEN else fleet_token)
    node_directory = NodeDirectory(directory)
    node_id, inventory = prepare_node(node_directory, changes, fleet)
    mode = read_fleet_log(node_directory).mode

    def print_summary(_: object) -> None:
        fleet_description = "the fleet" if fleet_token else "a new fleet"
        print_line(f"Created the node {directory} ({node_id}) in {fleet_description}.")
        if mode:
            print_line(describe_privacy_mode(mode))
        if inventory.schema_:
            print_line(f"Data ({inventory.schema_.kind}): {format_label_counts(inventory.labels)}")
            for topic, text in inventory.inferred.items():
                print_line(f"  {topic}: {text}")
        elif "data.path" in changes:
            print_line(f"Data: no samples in {changes['data.path']}")
        if inventory.skipped_count:
            print_line(
                f"{inventory.skipped_count} skipped; "
                f"`opl-cli data {data_path or 'PATH'}` lists the reasons."
            )
        print_line(f"Run the node with `opld {directory}`.")
        if not fleet_token:
            print_line(f"Other boards join with the token from `opl-cli -n {directory} token`.")

    result = {
        "id": node_id,
        "path": str(directory.absolute()),
        "labels": inventory.labels,
        "inferred": inventory.inferred,
        "mode": mode,
    }
    print_result(result, print_summary)


@click.command()
@node_option
@json_option
def token() -> None:
    """Print the fleet's token, on the node that holds its key. Anyone who has it can join.

    \b
    Example:
      opl-cli -n first token | opl-cli init second --join
    """
    from opl.daemon.config.authority import FleetAuthority

    fleet_token = FleetAuthority(get_node_directory()).get_token()
    print_result({"token": fleet_token}, lambda _: print_line(fleet_token))


COMMANDS = (init, token)
