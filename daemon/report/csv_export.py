"""Export of nodes' records as CSV files that are safe to open in a spreadsheet."""

import csv
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from functools import lru_cache
from operator import attrgetter
from pathlib import Path

from opl.daemon.report.aggregation import STEPS, aggregate_by_device
from opl.daemon.runtime.text import escape_control_characters
from opl.daemon.storage.metric_records import Heat, NodeRecords, Score, Timing

# By the attribute of `NodeRecords` that holds them, which is also the file's name.
_RECORD_TYPES = {"timings": Timing, "scores": Score, "heat": Heat}
_NODE_COLUMNS = ("node", "node_name", "device")
_DEVICE_COLUMNS = ("device", "thermal", "step", "count", "seconds", "mean", "sent", "received")
_FORMULA_PREFIXES = ("=", "+", "-", "@")
_DECIMAL_PLACES = 6


def write_csv_files(nodes: Sequence[NodeRecords], output_directory: Path) -> list[Path]:
    """Write devices.csv and a file for each record type, and return their paths."""
    output_directory.mkdir(parents=True, exist_ok=True)
    paths = [output_directory / "devices.csv"]
    _write_table(paths[0], _DEVICE_COLUMNS, _iter_device_rows(nodes))
    for attribute, record_type in _RECORD_TYPES.items():
        path = output_directory / f"{attribute}.csv"
        columns = [field.name for field in fields(record_type)]
        _write_table(path, (*_NODE_COLUMNS, *columns), _iter_record_rows(nodes, attribute, columns))
        paths.append(path)
    return paths


def _iter_device_rows(nodes: Sequence[NodeRecords]) -> Iterator[Sequence[object]]:
    for row in aggregate_by_device(nodes):
        for step in STEPS:
            if step not in row.costs:
                continue
            totals = row.costs[step]
            mean_seconds = totals.seconds / totals.count if totals.count else None
            yield (
                row.name,
                row.thermal,
                step,
                totals.count,
                totals.seconds,
                mean_seconds,
                totals.sent,
                totals.received,
            )


def _iter_record_rows(
    nodes: Sequence[NodeRecords], attribute: str, columns: Sequence[str]
) -> Iterator[Sequence[object]]:
    get_values = attrgetter(*columns)
    for node in nodes:
        for record in getattr(node, attribute):
            yield (node.id, node.name, node.device, *get_values(record))


def _write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(header)
        writer.writerows(map(_format_cell, row) for row in rows)


def _format_cell(value: object) -> object:
    if isinstance(value, str):
        return _escape_text(value)
    return round(value, _DECIMAL_PLACES) if isinstance(value, float) else value


@lru_cache(maxsize=4096)
def _escape_text(text: str) -> str:
    """Escape control characters, and prefix an apostrophe if a spreadsheet would see a formula."""
    escaped = escape_control_characters(text)
    # Some spreadsheets accept full-width forms, such as ＝ for =.
    first_character = unicodedata.normalize("NFKC", escaped.lstrip()[:1])
    return f"'{escaped}" if first_character.startswith(_FORMULA_PREFIXES) else escaped
