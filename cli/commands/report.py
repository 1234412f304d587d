"""The `report` command, which turns nodes' measurements into an HTML page and CSV files."""

from pathlib import Path

import click

from opl.cli.options import PATH_TYPE, csv_option, json_option, node_option


@click.command()
@click.argument("sources", metavar="[SOURCE]…", nargs=-1, type=PATH_TYPE)
@click.option(
    "--out",
    "html_path",
    type=PATH_TYPE,
    metavar="FILE.html",
    help="Where to write the page, or - for standard output. By default, report.html.",
)
@csv_option
@node_option
@json_option
def report(sources: tuple[Path, ...], html_path: Path | None, csv_directory: Path | None) -> None:
    """Report times by device and thermal state, bytes transferred and accuracy over time.

    A SOURCE is a node's directory, a directory of nodes, a file that --json printed, or - for
    standard input. The default is the selected node. --json prints the records instead of writing
    the page.

    \b
    Examples:
      opl-cli -n ~/node report --csv tables
      ssh shed opl-cli report --json > shed.json
      opl-cli report shed.json ~/node --out fleet.html
    """
    from opl.cli.report_output import write_report

    write_report(sources, html_path, csv_directory)


COMMANDS = (report,)
