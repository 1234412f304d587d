"""Formats the results as a Markdown table with one column for each framework."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from benchmarks.comparison.measurement import FrameworkRunResult
from benchmarks.comparison.programs.run_files import ACCURACY_TARGETS
from opl.protocol.limits import MEBIBYTE


@dataclass
class ComparisonColumn:
    """One framework's sizes, and its results by seed. Only the first run has the full duration."""

    title: str
    configuration: str
    installed_bytes: int
    trimmed_bytes: int
    results: list[FrameworkRunResult] = field(default_factory=list)


def format_comparison_table(columns: Sequence[ComparisonColumn]) -> str:
    cells_by_column = [_format_cells(column) for column in columns]
    lines = [
        _format_row("", (column.title for column in columns)),
        "|---" * (len(columns) + 1) + "|",
    ]
    for row_name in cells_by_column[0]:
        lines.append(_format_row(row_name, (cells[row_name] for cells in cells_by_column)))
    return "\n".join(lines)


def _format_row(name: str, cells: Iterable[str]) -> str:
    return f"| {name} | {' | '.join(cells)} |"


def _format_cells(column: ComparisonColumn) -> dict[str, str]:
    """Return the column's cells by row name, in the table's order."""
    results = column.results
    cells = {
        "Set-up": column.configuration,
        "First exchange, s": _format_values(
            (result.first_exchange_seconds for result in results), ".1f"
        ),
    }
    for target in ACCURACY_TARGETS:
        costs = [result.costs_by_target[target] for result in results]
        seconds = [cost.seconds if cost else None for cost in costs]
        megabytes = [cost.sent_bytes / 1e6 if cost else None for cost in costs]
        cpu_seconds = [cost.cpu_seconds if cost else None for cost in costs]
        cells[f"**To {target:.0%}, s**"] = _format_values(seconds, ".1f")
        cells[f"To {target:.0%}, MB"] = _format_values(megabytes, ".0f")
        cells[f"To {target:.0%}, CPU seconds"] = _format_values(cpu_seconds, ".1f")
    first_result = results[0]
    return cells | {
        "Cap, s": f"{first_result.total_cost.seconds:g}",
        "Accuracy at the cap": _format_values([first_result.final_accuracy], ".1%"),
        "Models by then": str(first_result.model_count),
        "MB by then": f"{first_result.total_cost.sent_bytes / 1e6:,.0f}",
        "CPU seconds by then": f"{first_result.total_cost.cpu_seconds:.0f}",
        "**Peak memory of a node, MiB**": " / ".join(
            _format_memory(result.peak_bytes) for result in results
        ),
        "Its processes' resident sizes summed, MiB": _format_memory(first_result.peak_summed_bytes),
        "The private part, MiB": _format_memory(first_result.peak_private_bytes),
        "Idle memory of a node, MiB": _format_memory(first_result.idle_bytes),
        "Installed, MiB": f"{column.installed_bytes / MEBIBYTE:,.0f}",
        "Installed and trimmed, MiB": f"{column.trimmed_bytes / MEBIBYTE:,.0f}",
    }


def _format_values(values: Iterable[float | None], format_spec: str) -> str:
    return " / ".join(
        "not reached" if value is None else format(value, format_spec) for value in values
    )


def _format_memory(bytes_by_node: Counter[str]) -> str:
    """Return the range of the nodes' sizes in MiB, and the server's size if there is one."""
    node_sizes = [
        round(size / MEBIBYTE) for name, size in bytes_by_node.items() if name.startswith("node")
    ]
    if not node_sizes:
        return "not measured"
    text = str(min(node_sizes))
    if max(node_sizes) > min(node_sizes):
        text += f"–{max(node_sizes)}"
    if bytes_by_node["server"]:
        text += f"; server {bytes_by_node['server'] / MEBIBYTE:.0f}"
    return text
