"""The commands that report a node's state: `status`, `sessions`, `history` and `wait`."""

import time
from itertools import starmap
from typing import TYPE_CHECKING

import click

from opl.cli.options import get_node_client, json_option, node_option, open_node_store
from opl.cli.output import (
    format_label_counts,
    format_timestamp,
    open_live_display,
    print_fields,
    print_line,
    print_result,
    print_table,
)
from opl.daemon.report.formatters import format_session_row, format_temperature
from opl.daemon.runtime.accuracy_text import describe_basis, format_interval
from opl.protocol.errors import UnavailableError
from opl.protocol.text import format_list

if TYPE_CHECKING:
    from opl.daemon.api_types import AccuracyReport, Event, SessionReport, Status

_POLL_INTERVAL_SECONDS = 0.1
_MIN_SETTLED_SECONDS = 0.7  # changes at peers take a moment to reach the node


@click.command()
@node_option
@json_option
def status() -> None:
    """Show what the node is doing or waiting for.

    \b
    Example:
      opl-cli -n ~/node status
    """
    print_result(get_node_client().status(), _print_status)


def _print_status(node_status: "Status") -> None:
    goal = node_status["goal"]
    board = (
        f"{node_status['board']}, {node_status['thermal']} "
        f"({format_temperature(node_status['temperature'])})"
    )
    if node_status["duty"] < 1:
        board += f", duty cycle {node_status['duty']:.0%}"
    fields = [
        ("node", f"{node_status['name']} ({node_status['id']}), port {node_status['port']}"),
        ("activity", node_status["activity"]),
        ("goal", format_list(goal) if goal else "all offered labels"),
        *_describe_data(node_status),
        *_describe_model(node_status),
        ("peers", f"{node_status['peers']} in range, {node_status['sessions']} in session"),
        ("bluetooth", node_status["bluetooth"]),
        ("board", board),
        ("engine", " on ".join(filter(None, (node_status["engine"], node_status["provider"])))),
    ]
    if node_status["dashboard"]:
        fields.append(("dashboard", node_status["dashboard"]))
    fields += [("notice", notice) for notice in node_status["notices"]]
    model = node_status["model"]
    fields += [("advice", advice) for advice in model["advice"]] if model else []
    print_fields(fields)
    if model and model["accuracy_details"]:
        print_line("")
        columns = ("label", "accuracy>", "95% interval>", "samples>", "basis")
        print_table(columns, starmap(_format_accuracy_row, model["accuracy_details"].items()))


def _format_accuracy_row(label: str, report: "AccuracyReport") -> tuple[object, ...]:
    accuracy = report["accuracy"]
    return (
        label,
        "" if accuracy is None else f"{accuracy:.0%}",
        format_interval(report["interval"]),
        report["sample_count"] or "",
        describe_basis(report["basis"], accuracy),
    )


def _describe_data(node_status: "Status") -> list[tuple[str, str]]:
    data = node_status["data"]
    summary = f"{data['kind']}: {format_label_counts(data['labels'])}" if data["kind"] else "none"
    fields = [("data", summary)]
    if data["shared"] != data["labels"]:
        fields.append(("shared", format_label_counts(data["shared"])))
    if data["unshared"]:
        descriptions = [
            f"{label} ({count}; add {data['needed'][label]} new to share)"
            for label, count in data["unshared"].items()
        ]
        fields.append(("not shared yet", format_list(descriptions)))
    return fields


def _describe_model(node_status: "Status") -> list[tuple[str, str]]:
    model = node_status["model"]
    if not model:
        return [("model", "none yet")]
    fields = [
        ("model", f"{model['name']}, version {model['version']}"),
        ("labels", format_list(model["labels"])),
    ]
    if rate_hz := model.get("rate_hz"):
        fields.append(("rate", f"{rate_hz:g} Hz"))
    if view := model.get("view"):
        area = "the whole image"
        if view["region"]:
            area = f"the region [{', '.join(f'{edge:.2f}' for edge in view['region'])}]"
        is_foreground = view["subject"] == "foreground"
        fields.append(("view", f"the foreground of {area}" if is_foreground else area))
    if model["frozen"]:
        fields.append(("frozen", model["frozen"]))
    return fields


@click.command()
@node_option
@json_option
def sessions() -> None:
    """List the open sessions.

    \b
    Example:
      opl-cli -n ~/node sessions
    """
    print_result(get_node_client().sessions(), _print_sessions)


def _print_sessions(reports: "list[SessionReport]") -> None:
    columns = ("peer", "this node's role", "activity", "age>", "requests>", "sent>", "received>")
    print_table(columns, map(format_session_row, reports), "No sessions are open.")


@click.command()
@click.option(
    "--last",
    "event_count",
    type=click.IntRange(1, 10**9),
    default=200,
    metavar="N",
    help="The number of events to show.",
    show_default=True,
)
@node_option
@json_option
def history(event_count: int) -> None:
    """Show encounters, promotions and problems, oldest first. Works with the daemon stopped.

    \b
    Example:
      opl-cli -n ~/node history --last 20
    """
    with open_node_store() as store:
        print_result(store.get_history(event_count), _print_events)


def _print_events(events: "list[Event]") -> None:
    rows = (
        (format_timestamp(event["time"]), event["event"], event["peer"], event["detail"])
        for event in events
    )
    print_table(("time", "event", "peer", "detail"), rows, "No events have been recorded.")


@click.command()
@click.option(
    "--peers",
    "peer_count",
    type=click.IntRange(0),
    default=0,
    metavar="N",
    help="The number of peers to wait for.",
)
@click.option(
    "--timeout",
    "timeout_seconds",
    type=click.FloatRange(0),
    metavar="S",
    help="Fail after this many seconds.",
)
@node_option
@json_option
def wait(peer_count: int, timeout_seconds: float | None) -> None:
    """Wait until N peers are in range and nothing is left to learn from them.

    \b
    Example:
      opl-cli -n ~/node wait --peers 4 --timeout 600
    """
    client = get_node_client()
    start_time = last_unsettled_time = time.monotonic()
    with open_live_display() as show_lines:
        while True:
            try:
                node_status = client.status()
            except UnavailableError as error:
                progress = str(error)
                is_settled = False
            else:
                progress = node_status["activity"]
                is_settled = node_status["settled"]
                if node_status["peers"] < peer_count:
                    progress = f"{node_status['peers']} of {peer_count} peers; {progress}"
                    is_settled = False
            now = time.monotonic()
            if not is_settled:
                last_unsettled_time = now
                if timeout_seconds is not None and now - start_time > timeout_seconds:
                    raise UnavailableError(f"timed out after {timeout_seconds:g} s: {progress}")
            elif now - last_unsettled_time >= _MIN_SETTLED_SECONDS:
                break
            show_lines([progress])
            time.sleep(_POLL_INTERVAL_SECONDS)
    print_result(node_status, lambda _: print_line(node_status["activity"]))


COMMANDS = (status, sessions, history, wait)
