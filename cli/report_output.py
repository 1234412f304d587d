"""Turning nodes' records into a report, for `report` and `compose report`."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from opl.cli.options import get_node_directory, is_json_output
from opl.cli.output import print_line, print_table
from opl.daemon.report import aggregation, record_loader
from opl.daemon.report.csv_export import write_csv_files
from opl.daemon.report.formatters import format_duration, format_size
from opl.daemon.report.html_report import render_report
from opl.daemon.storage.metric_records import NodeRecords
from opl.protocol.errors import InvalidInputError

_STANDARD_STREAM = Path("-")
_DEFAULT_HTML_PATH = Path("report.html")


def write_report(
    sources: Sequence[Path], html_path: Path | None, csv_directory: Path | None
) -> None:
    """Write the report on `sources`, or on the selected node if there are none.

    With `--json` the records are printed, and the page is written only if `html_path` is given.
    """
    _validate_html_path(html_path)
    nodes = _load_nodes(sources)
    if html_path is None and not is_json_output():
        html_path = _DEFAULT_HTML_PATH
    written_paths = write_csv_files(nodes, csv_directory) if csv_directory else []
    if html_path == _STANDARD_STREAM:
        click.echo(render_report(nodes).encode())
        return
    if html_path:
        html_path.write_text(render_report(nodes), "utf-8")
        written_paths.insert(0, html_path)
    if is_json_output():
        click.echo(json.dumps(record_loader.RECORDS_ADAPTER.dump_python(nodes)))
    else:
        _print_step_times(nodes)
        print_line(f"Wrote {', '.join(map(str, written_paths))}.")


def _validate_html_path(html_path: Path | None) -> None:
    if html_path == _STANDARD_STREAM:
        if is_json_output():
            raise InvalidInputError("--json and `--out -` both use standard output; choose one")
    elif html_path and html_path.suffix.lower() not in (".html", ".htm"):
        raise InvalidInputError(
            f"--out {html_path} is not an .html file; for CSV, give a directory with --csv"
        )


def _load_nodes(sources: Sequence[Path]) -> list[NodeRecords]:
    nodes = [] if sources else [record_loader.load_node_records(get_node_directory())]
    for source in sources:
        if source == _STANDARD_STREAM:
            nodes += record_loader.load_saved_records(sys.stdin.buffer, "standard input")
        else:
            nodes += record_loader.load_records(source)
    return record_loader.deduplicate_nodes(nodes)


def _print_step_times(nodes: list[NodeRecords]) -> None:
    """Print the mean duration of each step, by device and thermal state."""
    timing_rows = aggregation.aggregate_by_device(nodes)
    steps = aggregation.select_step_columns(timing_rows)

    def format_row(row: aggregation.TimingRow) -> list[object]:
        cells: list[object] = [row.name, row.thermal]
        for step in steps:
            count = row.get_step_count(step)
            cells.append(format_duration(row.costs[step].seconds / count) if count else "-")
        return [*cells, format_size(row.total.sent), format_size(row.total.received)]

    columns = ("device", "thermal", *(f"{step}>" for step in steps), "sent>", "received>")
    print_table(columns, map(format_row, timing_rows), "No session has been timed yet.")
