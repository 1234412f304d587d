"""Terminal output: lines, tables, JSON and progress.

Control characters are always escaped, because names and labels come from peers and files.
"""

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

import click

from opl.cli.options import is_json_output
from opl.daemon.runtime.text import escape_control_characters
from opl.protocol.text import format_list

_T = TypeVar("_T")

SHORT_ID_LENGTH = 8  # characters of a node ID that tables show

_FIRST_COMBINING_CHARACTER = "\u0300"  # every printable character before this is one column wide
_PROGRESS_LOG_INTERVAL_SECONDS = 5.0
_PROGRESS_BAR_WIDTH = 30


def print_result(value: _T, print_text: Callable[[_T], object]) -> None:
    """Print `value` as JSON if `--json` was given, and otherwise call `print_text(value)`."""
    if is_json_output():
        click.echo(json.dumps(value, indent=2))
    else:
        print_text(value)


def print_line(text: object, *, to_stderr: bool = False) -> None:
    """Print one line. Use `to_stderr` for remarks that must stay out of a pipe."""
    click.echo(escape_control_characters(text), err=to_stderr)


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[object]], empty_message: str = ""
) -> None:
    """Print `rows` in aligned columns, or `empty_message` if there are none.

    A column whose name ends in `>` is right-aligned. If all names are empty, there is no header.
    """
    escaped_rows = [[escape_control_characters(cell) for cell in row] for row in rows]
    if not escaped_rows:
        print_line(empty_message)
        return
    header = [name.rstrip(">") for name in columns]
    widths = [max(map(_measure_width, cells)) for cells in zip(header, *escaped_rows, strict=True)]

    def format_row(row: Sequence[str]) -> str:
        padded_cells = []
        for name, cell, width in zip(columns, row, widths, strict=True):
            padding = " " * (width - _measure_width(cell))
            padded_cells.append(padding + cell if name.endswith(">") else cell + padding)
        return "  ".join(padded_cells).rstrip()

    if any(header):
        click.secho(format_row(header), bold=True)
    click.echo("\n".join(map(format_row, escaped_rows)))


def print_fields(fields: Iterable[tuple[str, object]]) -> None:
    """Print pairs of a name and a value as a table with no header."""
    print_table(("", ""), fields)


def _measure_width(cell: str) -> int:
    """Return the width of `cell` in terminal columns."""
    if cell.isascii() or max(cell) < _FIRST_COMBINING_CHARACTER:
        return len(cell)
    from rich.cells import cell_len

    return cell_len(cell)


def format_label_counts(labels: Mapping[str, int]) -> str:
    return format_list([f"{label} ({count})" for label, count in labels.items()])


def format_label_accuracies(labels: Iterable[str], accuracies: Mapping[str, float]) -> str:
    """List `labels`, each with its accuracy if `accuracies` has one."""
    return format_list(
        [f"{label} ({accuracies[label]:.0%})" if label in accuracies else label for label in labels]
    )


def format_timestamp(seconds: float) -> str:
    """Format a Unix time in the local time zone."""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


@contextmanager
def open_live_display() -> Iterator[Callable[[Sequence[str]], None]]:
    """Yield a function that shows lines of progress on standard error.

    On a terminal they are redrawn in place. Otherwise changed lines are printed at intervals.
    """
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text

        with Live(console=Console(stderr=True), transient=True, redirect_stdout=False) as live:
            yield lambda lines: live.update(Text("\n".join(map(escape_control_characters, lines))))
        return
    logged_lines: Sequence[str] = ()
    next_log_time = time.monotonic() + _PROGRESS_LOG_INTERVAL_SECONDS

    def log_lines(lines: Sequence[str]) -> None:
        nonlocal logged_lines, next_log_time
        if lines != logged_lines and time.monotonic() >= next_log_time:
            logged_lines = lines
            next_log_time = time.monotonic() + _PROGRESS_LOG_INTERVAL_SECONDS
            for line in lines:
                print_line(line, to_stderr=True)

    yield log_lines


@contextmanager
def open_progress_bar(description: str) -> Iterator[Callable[[float], None]]:
    """Yield a function that shows a completed fraction, from 0 to 1, as a bar."""

    def format_bar(fraction: float) -> str:
        bar = ("━" * round(_PROGRESS_BAR_WIDTH * fraction)).ljust(_PROGRESS_BAR_WIDTH, "─")
        return f"{description} {bar} {fraction:.0%}"

    with open_live_display() as show_lines:
        yield lambda fraction: show_lines([format_bar(fraction)])
