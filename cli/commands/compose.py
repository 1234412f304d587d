"""The `compose` commands, which run a fleet in containers and inject link and thermal faults."""

import json
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import click

from opl.cli.options import PATH_TYPE, csv_option, is_json_output, json_option, set_option
from opl.cli.output import (
    format_label_accuracies,
    open_live_display,
    print_line,
    print_result,
    print_table,
)
from opl.lab.compose.services import IDLE_CELSIUS, OVERHEATED_CELSIUS, PROFILE_FACTORIES
from opl.protocol.errors import InvalidInputError

if TYPE_CHECKING:
    from opl.lab.compose.docker import LabContainer
    from opl.lab.compose.project import ComposeProject, ContainerNodeState

_START_TIMEOUT_SECONDS = 1800.0  # each node may have to download a model


@click.group()
@click.option(
    "--lab", default="lab", envvar="OPL_LAB", metavar="NAME", help="The lab's name, to run several."
)
@click.pass_context
def compose(context: click.Context, lab: str) -> None:
    """Run a fleet in Docker containers, and emulate link faults and overheating.

    \b
    Examples:
      opl-cli compose up
      opl-cli compose cut node3
      opl-cli compose status
      opl-cli compose down
    """
    context.meta["lab"] = lab


@compose.command()
@click.argument("scenario", metavar="[SCENARIO.toml]", type=PATH_TYPE, required=False)
@click.option(
    "--nodes",
    "node_count",
    type=click.IntRange(2, 200),
    metavar="N",
    help="The number of nodes. By default, seven.",
)
@click.option(
    "--data",
    "data_path",
    type=PATH_TYPE,
    metavar="PATH",
    help="A directory with one subdirectory per label, or an .npz file.",
)
@set_option
@click.option(
    "--profile",
    "profiles",
    multiple=True,
    type=click.Choice(PROFILE_FACTORIES),
    help="Add this profile's service. May be repeated.",
)
@click.option(
    "--base", "base_image", envvar="OPL_BASE_IMAGE", metavar="IMAGE", help="The base image."
)
@json_option
def up(
    scenario: Path | None,
    node_count: int | None,
    data_path: Path | None,
    assignments: tuple[str, ...],
    profiles: tuple[str, ...],
    base_image: str | None,
) -> None:
    """Build the image, start the nodes and open the first one's dashboard.

    Without a scenario, each node holds two labels and has two others as its goal. Run it again
    with no options to rebuild the image; the nodes keep their state.

    \b
    Examples:
      opl-cli compose up
      opl-cli compose up --nodes 12 --data ~/photos
      opl-cli compose up deploy/scenarios/vgg16-average.toml --data cifar10_train.npz
    """
    from opl.daemon.config.settings_file import parse_assignments, resolve_relative_paths
    from opl.lab.compose.builder import build_scenario
    from opl.lab.compose.project import describe_starting_nodes

    project = _get_project()
    if not project.exists:
        changes = resolve_relative_paths(parse_assignments(assignments), Path.cwd())
        project.write_files(
            build_scenario(scenario, node_count, data_path, changes), sorted(set(profiles))
        )
    elif scenario or node_count or data_path or assignments or profiles:
        raise InvalidInputError(
            f"the lab {_get_lab_name()!r} exists already; "
            "remove it first with `opl-cli compose down`"
        )
    print_line("Building the image…", to_stderr=True)
    project.build_image(base_image)
    print_line("Starting the nodes…", to_stderr=True)
    project.start_containers()
    with open_live_display() as show_lines:
        states = project.wait_until(describe_starting_nodes, _START_TIMEOUT_SECONDS, show_lines)
    project.export_flower_keys()
    dashboard_url = _print_node_states(project, states)
    has_display = "DISPLAY" in os.environ or "WAYLAND_DISPLAY" in os.environ
    if dashboard_url and sys.stdout.isatty() and has_display:
        click.launch(dashboard_url)


@compose.command()
@json_option
def status() -> None:
    """Show each node's board, link, thermal state and goal, and its dashboard's address."""
    project = _get_project()
    _print_node_states(project, project.get_node_states())


@compose.command()
@click.option(
    "--timeout",
    "timeout_seconds",
    type=click.FloatRange(0),
    default=3600,
    metavar="S",
    show_default=True,
)
@json_option
def wait(timeout_seconds: float) -> None:
    """Wait until all nodes see each other, have learned their goals and are idle."""
    from opl.lab.compose.project import describe_learning_nodes

    project = _get_project()
    with open_live_display() as show_lines:
        states = project.wait_until(describe_learning_nodes, timeout_seconds, show_lines)
    _print_node_states(project, states)


@compose.command()
@click.argument("node")
def cut(node: str) -> None:
    """Disconnect NODE from the network."""
    _get_project().get_node(node).disconnect_link()


@compose.command()
@click.argument("node")
@click.argument("megabits", type=click.FloatRange(0.01, 10_000))
def slow(node: str, megabits: float) -> None:
    """Limit NODE's link to MEGABITS per second in each direction."""
    _reject_nan("MEGABITS", megabits)
    _get_project().get_node(node).set_rate_limit(megabits)


@compose.command()
@click.argument("node")
def restore(node: str) -> None:
    """Reconnect NODE and remove its rate limit."""
    _get_project().get_node(node).restore_link()


@compose.command()
@click.argument("node")
@click.argument("celsius", type=click.FloatRange(0, 150), default=OVERHEATED_CELSIUS)
def heat(node: str, celsius: float) -> None:
    """Set NODE's temperature sensor to CELSIUS, by default a value critical for every board."""
    _reject_nan("CELSIUS", celsius)
    _get_project().set_node_temperature(node, celsius)


@compose.command()
@click.argument("node")
def cool(node: str) -> None:
    """Reset NODE's temperature sensor to its idle value."""
    _get_project().set_node_temperature(node, IDLE_CELSIUS)


@compose.command("cli", context_settings={"allow_interspersed_args": False})
@click.argument("node")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run_cli(node: str, arguments: tuple[str, ...]) -> None:
    """Run opl-cli in NODE's container.

    \b
    Example:
      opl-cli compose cli node2 top
    """
    command = ["docker", "exec", "--interactive"]
    if sys.stdin.isatty() and sys.stdout.isatty():
        command.append("--tty")
    os.execvp("docker", [*command, _get_project().get_node(node).id, "opl-cli", *arguments])


@compose.command()
@click.option(
    "--out",
    "html_path",
    type=PATH_TYPE,
    metavar="FILE.html",
    help="Where to write the page. By default, report.html.",
)
@csv_option
@json_option
def report(html_path: Path | None, csv_directory: Path | None) -> None:
    """Write the lab's report: times by board and thermal state, traffic and accuracy."""
    from opl.cli.report_output import write_report
    from opl.lab.compose.project import map_concurrently

    with TemporaryDirectory(prefix="opl-lab-") as records_directory:

        def save_records(node: "LabContainer") -> Path:
            path = Path(records_directory) / f"{node.name}.json"
            path.write_text(json.dumps(node.run_cli_json("report")))
            return path

        record_paths = list(map_concurrently(save_records, _get_project().list_nodes()))
        write_report(record_paths, html_path, csv_directory)


@compose.command()
def down() -> None:
    """Remove the lab's containers, network, volumes and directory, but not the image."""
    _get_project().remove_project()


def _get_lab_name() -> str:
    return str(click.get_current_context().meta["lab"])


def _get_project() -> "ComposeProject":
    from opl.lab.compose.project import ComposeProject

    return ComposeProject(_get_lab_name())


def _reject_nan(argument_name: str, value: float) -> None:
    """Reject NaN, which every `click.FloatRange` accepts."""
    if math.isnan(value):
        raise InvalidInputError(f"{argument_name} must be a number, got nan")


def _print_node_states(project: "ComposeProject", states: "list[ContainerNodeState]") -> str | None:
    """Print `states`, and return the first dashboard's URL, which includes the password."""
    for state in states:
        if address := state["dashboard"]:
            state["dashboard"] = f"http://opl:{project.password}@{address}/"
    columns = ("node", "board", "link", "thermal", "peers>", "goal", "activity")
    print_result(states, lambda _: print_table(columns, map(_format_node_state, states)))
    first_url = next((state["dashboard"] for state in states if state["dashboard"]), None)
    if first_url and not is_json_output():
        print_line("")
        print_line(f"The dashboard is at {first_url}; --json lists every node's address.")
    return first_url


def _format_node_state(state: "ContainerNodeState") -> Sequence[object]:
    node_status = state["status"]
    if node_status is None:
        return state["node"], "", state["link"], "", "", "", "not responding"
    accuracies = node_status["model"]["accuracy"] if node_status["model"] else {}
    labels = node_status["goal"] or list(accuracies)
    return (
        state["node"],
        node_status["board"].removesuffix(" (emulated)"),
        state["link"],
        node_status["thermal"],
        node_status["peers"],
        format_label_accuracies(labels, accuracies) if labels else "all offered labels",
        node_status["activity"],
    )


COMMANDS = (compose,)
