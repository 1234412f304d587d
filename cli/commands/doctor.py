"""The `doctor` command, which runs the checks in `opl.cli.diagnostics`."""

import json
import os
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import click

from opl.cli.options import (
    PATH_TYPE,
    get_node_argument,
    get_node_directory,
    json_option,
    node_option,
)
from opl.cli.output import print_fields, print_line, print_result, print_table
from opl.daemon.config.node_directory import NodeDirectory, list_service_paths


@click.command()
@click.option(
    "--check", "check_names", multiple=True, metavar="NAME", help="Run only this. May be repeated."
)
@click.option("--benchmark", is_flag=True, help="Measure the board, and write a report.")
@click.option(
    "--seconds",
    type=click.IntRange(1, 3600),
    default=120,
    show_default=True,
    help="The duration of the benchmark.",
)
@click.option(
    "--out",
    "report_path",
    type=PATH_TYPE,
    default="opl-benchmark.json",
    show_default=True,
    metavar="FILE",
    help="The benchmark's report.",
)
@node_option
@json_option
def doctor(check_names: tuple[str, ...], benchmark: bool, seconds: int, report_path: Path) -> None:
    """Check the board and the node, and suggest a fix for each problem.

    The checks are settings, multicast, ports, bluetooth, sensors, cores, engine, prediction, disk
    and data, with the daemon running or stopped. With no node, only the board is checked. The exit
    status is non-zero only if a check fails.

    The benchmark instead records the sensors, the engine, the radios, each default model's time
    and memory, and the temperature at full load. It first downloads those models. Its report has
    no secret, name, address or sample.

    \b
    Examples:
      opl-cli doctor
      opl-cli -n ~/node doctor --check prediction --json
      opl-cli doctor --benchmark
    """
    from opl.cli.diagnostics.runner import run_diagnostics

    has_node = get_node_argument() or os.environ.get("OPL_NODE") or list_service_paths()
    directory = get_node_directory() if has_node else None
    if benchmark:
        _write_benchmark_report(directory, seconds, report_path)
        return
    findings = [
        {"check": check_name, **asdict(finding)}
        for check_name, finding in run_diagnostics(directory, check_names)
    ]
    print_result(findings, _print_findings)
    if any(finding["level"] == "failure" for finding in findings):
        sys.exit(1)


def _write_benchmark_report(directory: NodeDirectory | None, seconds: int, path: Path) -> None:
    from opl.cli.diagnostics.benchmark import run_benchmark
    from opl.cli.diagnostics.runner import load_context

    context = load_context(directory)
    with path.open("a") as file:  # so that an unwritable path fails before the measurements
        report = run_benchmark(context, seconds, partial(print_line, to_stderr=True))
        file.truncate(0)
        file.write(f"{json.dumps(report, indent=2)}\n")
    print_result(report, _print_benchmark)
    print_line(f"The report is in {path}.", to_stderr=True)


def _print_benchmark(report: dict[str, Any]) -> None:
    fields = [("board", report["system"]["board"])]
    fields += [("engine", finding["detail"]) for finding in report["engine"]]
    fields += [("radio", finding["detail"]) for finding in report["radios"]["bluetooth"]]
    for kind, model in report["models"].items():
        result = model.get("error") or (
            f"{model['prediction_milliseconds']:g} ms, at most {model['peak_megabytes']} MB"
        )
        fields.append((kind, f"{model['source']}: {result}"))
    heat = report["heat"]
    if "final_step_milliseconds" in heat:
        step_times = "{initial_step_milliseconds:g} ms, finally {final_step_milliseconds:g} ms"
        fields.append(("training step", f"initially {step_times.format_map(heat)}"))
    if "peak_celsius" in heat:
        fields.append(
            ("heat", "{initial_celsius:.0f} °C to {peak_celsius:.0f} °C".format_map(heat))
        )
    if "error" in heat:
        fields.append(("training stopped", heat["error"]))
    print_fields(fields)


def _print_findings(findings: list[dict[str, str]]) -> None:
    rows = []
    for finding in findings:
        rows.append((finding["level"], finding["check"], finding["detail"]))
        if finding["fix"]:
            rows.append(("", "", f"fix: {finding['fix']}"))
    print_table(("", "", ""), rows)


COMMANDS = (doctor,)
