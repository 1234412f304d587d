"""The commands that run a scenario on this machine: `lab`, `demo` and `sim`."""

import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import click

from opl.cli.options import PATH_TYPE, csv_option, is_json_output, json_option
from opl.cli.output import open_live_display, print_line, print_result, print_table
from opl.protocol.errors import InvalidInputError
from opl.protocol.text import format_list

if TYPE_CHECKING:
    from opl.lab.comparison import LabResult, NodeAccuracyResult
    from opl.lab.sim.simulation import SimulationResult

_MAX_LISTED_NODES = 20


@click.command()
@click.argument("scenario_path", metavar="SCENARIO.toml", type=PATH_TYPE)
@click.option(
    "--keep",
    "output_directory",
    type=PATH_TYPE,
    metavar="DIR",
    help="Keep the nodes and their logs in DIR.",
)
@json_option
def lab(scenario_path: Path, output_directory: Path | None) -> None:
    """Run real daemons on loopback, and compare learning alone, together and pooled.

    \b
    A scenario names the data and partitions it (docs/lab.md has every key):
      data = "train.npz"
      test = "test.npz"
      [[nodes]]
      labels = ["cat", "dog"]
      [[nodes]]
      labels = ["dog", "fox"]
    """
    _run_lab(scenario_path, output_directory)


@click.command()
@click.option(
    "--camera",
    "is_camera_demo",
    is_flag=True,
    help="Instead, run two empty nodes on generated videos, which you teach in a browser.",
)
@json_option
def demo(is_camera_demo: bool) -> None:
    """Run five nodes that each hold two kinds of clothing and learn all five.

    \b
    Examples:
      opl-cli demo
      opl-cli demo --camera
    """
    from opl.lab.scenario import DEMO_SCENARIO_PATH

    if is_camera_demo:
        _run_camera_demo()
        return
    print_line("Starting five nodes. Each holds images of two kinds of clothing.", to_stderr=True)
    _run_lab(DEMO_SCENARIO_PATH, None)


def _run_camera_demo() -> None:
    if is_json_output():
        raise InvalidInputError("--camera is interactive, and cannot be combined with --json")
    if not find_spec("av"):
        raise InvalidInputError(
            "--camera needs the extra opl[media]: run `make demo-camera` in opl's checkout"
        )
    from opl.lab.camera_demo import DEMO_LABELS, create_login_url, follow_nodes, start_camera_nodes
    from opl.lab.daemons import LoopbackFleet
    from opl.protocol.limits import MIN_SHARED_SAMPLES

    print_line("Starting two nodes with no data. Each watches clothes on its own conveyor belt.")
    with _open_work_directory(None) as directory, LoopbackFleet(directory) as fleet:
        start_camera_nodes(fleet)
        print_line(f"Open {create_login_url(fleet[0])}")
        print_line(
            f"There, give the first node {MIN_SHARED_SAMPLES} pictures each of "
            f"{' and '.join(DEMO_LABELS)}. The second then recognises them too."
        )
        print_line(f"For another link: opl-cli -n {fleet[0].directory.path} dashboard login")
        print_line("Ctrl-C stops the nodes and deletes them.")
        for name, update in follow_nodes(fleet):
            if isinstance(update, list):
                print_line(f"{name} knows {format_list(update)}")
            else:
                print_line(f"{name} sees {update['label']} ({update['score']:.2f})")


def _run_lab(scenario_path: Path, output_directory: Path | None) -> None:
    from opl.lab.comparison import LabRunner
    from opl.lab.scenario import Scenario

    scenario = Scenario.from_file(scenario_path)
    with _open_work_directory(output_directory) as directory, open_live_display() as show_lines:
        result = LabRunner(scenario, directory, show_lines).run()
    print_result(result, _print_lab_result)


def _print_lab_result(result: "LabResult") -> None:
    _print_comparison(result["nodes"])
    print_line(f"Learning together took {result['seconds']:.0f} s, and no sample left its node.")


@click.command()
@click.argument("scenario_path", metavar="SCENARIO.toml", type=PATH_TYPE)
@click.option("--seed", type=click.IntRange(0), help="Override the scenario's seed.")
@click.option(
    "--cores",
    "core_count",
    type=click.IntRange(1, 256),
    help="The number of CPU cores to use. By default, all.",
)
@click.option(
    "--out",
    "html_path",
    type=PATH_TYPE,
    metavar="FILE.html",
    help="Write a report, as `report` does.",
)
@csv_option
@json_option
def sim(
    scenario_path: Path,
    seed: int | None,
    core_count: int | None,
    html_path: Path | None,
    csv_directory: Path | None,
) -> None:
    """Simulate a moving fleet: real learning, with virtual time, links and boards.

    \b
    The scenario is a lab's, with a [sim] table (docs/lab.md has every key):
      data = "train.npz"
      test = "test.npz"
      sim.contacts = "waypoint"
      [[nodes]]
      count = 20
      random_labels = 2
      samples = 50
    """
    from opl.daemon.config.settings import Settings
    from opl.daemon.report.csv_export import write_csv_files
    from opl.daemon.report.html_report import render_report
    from opl.hwprobe.probe import HardwareProbe
    from opl.lab.scenario import Scenario
    from opl.lab.sim.simulation import Simulation

    scenario = Scenario.from_file(scenario_path)
    if seed is not None:
        scenario = scenario.model_copy(update={"seed": seed})
    # A run may take hours, so the output paths are checked first.
    if html_path and not (
        html_path.suffix.lower() in (".html", ".htm") and html_path.parent.is_dir()
    ):
        raise InvalidInputError(
            f"--out must be an .html file in a directory that exists, got {html_path}"
        )
    if csv_directory:
        csv_directory.mkdir(parents=True, exist_ok=True)
    core_count = core_count or HardwareProbe(Settings().hardware).core_count
    with _open_work_directory(None) as directory, open_live_display() as show_lines:
        result, outcomes = Simulation(scenario, directory, show_lines, core_count).run()
    print_result(result, _print_simulation_result)
    records = [outcome.records for outcome in outcomes]
    if html_path:
        note = "Simulated: times come from a model, and accuracy is on the test data."
        html_path.write_text(render_report(records, title=scenario_path.name, note=note), "utf-8")
    if csv_directory:
        write_csv_files(records, csv_directory)


def _print_simulation_result(result: "SimulationResult") -> None:
    from opl.daemon.report.formatters import format_size

    nodes = result["nodes"]
    _print_comparison(nodes)
    session_count = sum(node["sessions"] for node in nodes)
    transferred_bytes = sum(node["bytes"] for node in nodes)
    print_line(
        f"In {result['seconds']:,.0f} simulated seconds, {result['contacts']:,} contacts gave "
        f"{session_count:,} sessions, which transferred {format_size(transferred_bytes)}."
    )
    if unsettled_count := sum(not node["settled"] for node in nodes):
        print_line(f"{unsettled_count} of the nodes were still learning at the scenario's timeout.")


@contextmanager
def _open_work_directory(output_directory: Path | None) -> Iterator[Path]:
    """Yield an empty directory: `output_directory` if given, and otherwise a temporary one.

    Termination signals raise `SystemExit`, so that a temporary directory is still removed.
    """
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, lambda number, _: sys.exit(128 + number))
    if output_directory is None:
        with TemporaryDirectory(prefix="opl-lab-") as temporary_directory:
            yield Path(temporary_directory).absolute()
        return
    if output_directory.exists() and any(output_directory.iterdir()):
        raise InvalidInputError(f"--keep {output_directory} is not empty; choose a new directory")
    output_directory.mkdir(parents=True, exist_ok=True)
    yield output_directory.absolute()


def _print_comparison(nodes: Sequence["NodeAccuracyResult"]) -> None:
    rows: list[Sequence[object]] = [
        (node["name"], format_list(node["holds"]), len(node["goal"]), *_format_accuracies([node]))
        for node in nodes[:_MAX_LISTED_NODES]
    ]
    if len(nodes) > _MAX_LISTED_NODES:
        rows.append((f"mean of {len(nodes)}", "", "", *_format_accuracies(nodes)))
    columns = ("node", "holds", "goal labels>", "alone>", "together>", "pooled>")
    print_table(columns, rows, "No node has learning enabled.")
    print_line("")
    print_line("Accuracy on each node's goal, on test samples that no node holds.")


def _format_accuracies(nodes: Sequence["NodeAccuracyResult"]) -> list[str]:
    """Return the mean accuracy of `nodes` alone, together and pooled, or "-" where unmeasured."""
    accuracies = [(node["alone"], node["together"], node["pooled"]) for node in nodes]
    columns = zip(*accuracies, strict=True)
    return ["-" if None in column else f"{fmean(column):.1%}" for column in columns]


COMMANDS = (lab, demo, sim)
