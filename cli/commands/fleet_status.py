"""The command `fleet status`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import click

from opl.cli.fleet_status import get_fleet_status
from opl.cli.options import json_option, node_option
from opl.cli.output import SHORT_ID_LENGTH, print_line, print_result, print_table
from opl.daemon.report.formatters import format_age, format_size, format_temperature
from opl.daemon.runtime.text import format_count

if TYPE_CHECKING:
    from opl.daemon.api_types import FleetNodeReport

_COLUMNS = ("name", "id", "version", "last contact", "heat", "disk free>", "accuracy", "shares")
_MAX_LISTED_LABELS = 4
_LOW_DISK_BYTES = 256_000_000


@click.command("status")
@node_option
@json_option
def show_fleet_status() -> None:
    """List the fleet's nodes, with those that are reached only through others.

    The node need not be running.

    \b
    Example:
      opl-cli -n ~/node fleet status
    """
    print_result(get_fleet_status(), _print_reports)


def _print_reports(reports: "list[FleetNodeReport]") -> None:
    print_table(_COLUMNS, map(_format_row, reports))
    name_counts = Counter(report["name"] for report in reports)
    lines: list[str] = []
    for report in reports:
        name = report["name"]
        if name_counts[name] > 1:  # boards often keep their image's host name
            name += f" ({report['id'][:SHORT_ID_LENGTH]})"
        lines += (f"{name}: {notice}" for notice in _iter_notices(report))
    if not any(report["in_range"] for report in reports):
        lines.append("No other node is in range.")
    for line in ("", *lines) if lines else ():
        print_line(line)


def _format_row(report: "FleetNodeReport") -> Sequence[object]:
    heat = ""
    if thermal_state := report["thermal"]:
        heat = format_temperature(report["temperature"])
        heat += "" if thermal_state == "nominal" else f", {thermal_state}"
    accuracy = ""
    if label_count := report["model_label_count"]:
        accuracy = format_count(label_count, "label")
        if report["accuracy"] is not None:
            accuracy = f"{report['accuracy']:.0%} on {accuracy}"
    labels = list(report["labels"])[:_MAX_LISTED_LABELS]
    other_count = report["label_count"] - len(labels)
    free_bytes = report["disk_free_bytes"]
    return (
        report["name"],
        report["id"][:SHORT_ID_LENGTH],
        report["version"] or "unknown",
        _format_contact(report),
        heat,
        "" if free_bytes is None else format_size(free_bytes),
        accuracy,
        ", ".join(labels) + (f" and {other_count} more" if other_count > 0 else ""),
    )


def _format_contact(report: "FleetNodeReport") -> str:
    if report["revoked"]:
        return "revoked"
    if report["is_local"]:
        return "this node"
    if report["in_range"]:
        return "in range"
    prefix = "over " if report["are_ages_minimum"] else ""
    suffix = "" if report["running"] else ", no daemon"
    return f"{prefix}{format_age(report['last_contact_seconds'])} ago{suffix}"


def _iter_notices(report: "FleetNodeReport") -> Iterator[str]:
    if report["revoked"]:
        return
    yield from report["notices"]
    if (free_bytes := report["disk_free_bytes"]) is not None and free_bytes < _LOW_DISK_BYTES:
        yield "its disk is almost full"
    if report["has_same_log"] is False and report["running"]:
        yield "it has not confirmed this node's revocations and fleet settings yet"
