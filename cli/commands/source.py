"""The commands for live sources and their events: `source` and `events`."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from opl.cli.options import (
    PATH_TYPE,
    get_node_client,
    get_node_directory,
    is_json_output,
    json_option,
    load_node_settings,
    node_option,
    reload_daemon,
)
from opl.cli.output import format_timestamp, print_line, print_result, print_table
from opl.protocol.errors import InvalidInputError, UnavailableError

if TYPE_CHECKING:
    from opl.daemon.api_types import SourceEvent, SourceReport
    from opl.daemon.client import Client
    from opl.daemon.storage.event_store import EventStore
    from opl.protocol.schema import SourceKind

_MAX_PASSWORD_LENGTH = 1024
_CONNECT_TIMEOUT_SECONDS = 20.0
_POLL_SECONDS = 0.1


@click.group()
def source() -> None:
    """Add, list and remove the cameras, microphones and sensors that a node watches."""


@source.command("add")
@click.argument("name")
@click.argument("url")
@click.option(
    "--kind",
    type=click.Choice(["image", "audio", "series"]),
    help="What to read. `audio` selects a camera's microphone.",
)
@click.option("--rate", type=float, help="The most frames to examine a second.")
@click.option(
    "--certificate",
    type=PATH_TYPE,
    metavar="FILE",
    help="The authority that signed the server's certificate, as PEM.",
)
@click.option("--password-stdin", is_flag=True, help="Read the password from standard input.")
@node_option
@json_option
def add(
    name: str,
    url: str,
    kind: "SourceKind | None",
    rate: float | None,
    certificate: Path | None,
    password_stdin: bool,
) -> None:
    """Add or replace a source. A user in the URL makes this ask for the password.

    URL is rtsp://…, http://…, /dev/videoN, picamera, alsa:DEVICE, mqtt://HOST/TOPIC, a directory
    that another program fills, or a video or sound file to replay.

    \b
    Examples:
      opl-cli source add garden rtsp://admin@192.168.1.20/stream2
      opl-cli source add birds alsa:hw:1
      opl-cli source add pump mqtt://broker.local/pump/vibration
    """
    from opl.cli.service_access import grant_service_access
    from opl.daemon.config.source_list import build_source, needs_password, store_source
    from opl.daemon.config.sources import list_source_requirements

    directory = get_node_directory()
    password = _read_password(password_stdin) if password_stdin or needs_password(url) else ""
    certificate_name = str(certificate.absolute()) if certificate else None
    settings, secret = build_source(
        name, url, password, kind=kind, rate=rate, certificate=certificate_name
    )
    requirements = list_source_requirements([settings])
    with grant_service_access(
        directory,
        devices=requirements.devices,
        paths=requirements.paths,
        needs_media="media" in requirements.extras,
    ):
        store_source(directory, name, settings, secret)
    reload_daemon()
    report = _wait_for_connection(name)
    print_result(report, _print_addition)


def _read_password(uses_stdin: bool) -> str:
    if uses_stdin:
        line = sys.stdin.buffer.readline(_MAX_PASSWORD_LENGTH)
        return line.decode("utf-8-sig", "surrogateescape").rstrip("\r\n")
    if not sys.stdin.isatty():
        raise InvalidInputError("the URL needs a password; use a terminal, or --password-stdin")
    return str(click.prompt("Password", hide_input=True, err=True))


def _wait_for_connection(name: str) -> dict[str, Any]:
    deadline = time.monotonic() + _CONNECT_TIMEOUT_SECONDS
    while True:
        report = next(report for report in _list_reports() if report["name"] == name)
        if report["state"] != "connecting" or time.monotonic() > deadline:
            return report
        time.sleep(_POLL_SECONDS)


def _print_addition(report: dict[str, Any]) -> None:
    outcomes = {
        "running": "It is running.",
        "connecting": "It is still connecting; see `opl-cli source list`.",
        "failed": f"It fails at present, and the node will keep trying: {report['error']}",
        "stopped": f"Start the node with `{get_node_directory().start_command}`.",
    }
    print_line(f"Added {report['name']}, {report['url']}. {outcomes[report['state']]}")


def _list_reports() -> list[dict[str, Any]]:
    """Return a report for each source in the settings, whether or not the daemon runs."""
    from opl.daemon.client import NotRunning

    live_reports: dict[str, SourceReport] = {}
    state = "stopped"
    with suppress(NotRunning):
        live_reports = {report["name"]: report for report in get_node_client().list_sources()}
        state = "connecting"
    defaults = {"state": state, "error": "", "rate": 0.0, "label": None}
    return [
        {"name": name, "url": table.url, "kind": table.kind, **live_reports.get(name, defaults)}
        for name, table in load_node_settings().sources.items()
    ]


@source.command("list")
@node_option
@json_option
def list_sources() -> None:
    """List the sources, each with its state and the label that it now shows.

    \b
    Example:
      opl-cli source list
    """
    print_result(_list_reports(), _print_reports)


def _print_reports(reports: list[dict[str, Any]]) -> None:
    rows = (
        (
            *(report["name"], report["url"], report["kind"] or "", report["state"]),
            *(f"{report['rate']:g}/s", report["label"] or "", report["error"]),
        )
        for report in reports
    )
    columns = ("name", "url", "kind", "state", "rate>", "label", "")
    print_table(columns, rows, "This node has no source; `opl-cli source add` adds one.")


@source.command("remove")
@click.argument("name")
@node_option
def remove(name: str) -> None:
    """Remove a source and its password. Its events are kept.

    \b
    Example:
      opl-cli source remove garden
    """
    from opl.cli.service_access import revoke_unused_access
    from opl.daemon.config.source_list import remove_source
    from opl.daemon.config.sources import list_source_requirements

    directory = get_node_directory()
    removed_source = remove_source(directory, name)
    reload_daemon()
    if list_source_requirements([removed_source]).devices:
        revoke_unused_access(directory)
    print_line(f"Removed {name}.")


@click.command()
@click.option("-f", "--follow", is_flag=True, help="Then print each start and end as it happens.")
@click.option("--source", "source_name", default="", metavar="NAME", help="Only this source's.")
@click.option("--label", default="", metavar="LABEL", help="Only those with this label.")
@click.option(
    "--last",
    "event_count",
    type=click.IntRange(0, 10**6),
    default=50,
    metavar="N",
    help="The number of past events to show.",
    show_default=True,
)
@click.option(
    "--snapshots",
    "snapshot_directory",
    type=PATH_TYPE,
    metavar="DIR",
    help="Also save the events' snapshots into DIR, named by their IDs.",
)
@node_option
@json_option
def events(
    follow: bool, source_name: str, label: str, event_count: int, snapshot_directory: Path | None
) -> None:
    """Show what the sources have seen or heard, oldest first. Works with the daemon stopped.

    With --follow, --json prints one object a line, whose `end` is null at an event's start.

    \b
    Examples:
      opl-cli events --label fox --snapshots ~/foxes
      opl-cli events --follow --json
    """
    from opl.trainers.data.paths import validate_label

    label = label and validate_label(label)
    history_lines = get_node_client().events() if follow else iter(())
    with _open_event_reader() as reader:

        def save_snapshot(event: "SourceEvent") -> None:
            if snapshot_directory and event["snapshot"]:
                snapshot_directory.mkdir(parents=True, exist_ok=True)
                path = snapshot_directory / f"{event['id']}.{event['snapshot']}"
                with suppress(InvalidInputError):  # the quota has removed it meanwhile
                    if reader and (content := reader.read_snapshot(event["id"])):
                        path.write_bytes(content)

        past_events = reader.list_events(event_count, source_name, label)[::-1] if reader else []
        for event in past_events:
            save_snapshot(event)
            if follow:
                _print_event_line(event)
        if not follow:
            print_result(past_events, _print_events)
            return
        for line in history_lines:
            new_event = line.get("source_event")
            if (
                new_event
                and source_name in ("", new_event["source"])
                and label in ("", new_event["label"])
                and new_event not in past_events
            ):
                save_snapshot(new_event)
                _print_event_line(new_event)
    raise UnavailableError("the node has stopped")


@contextmanager
def _open_event_reader() -> "Iterator[Client | EventStore | None]":
    """Yield the daemon's client, or else the store of a stopped node if it has one."""
    from opl.daemon.client import NotRunning

    client = get_node_client()
    try:
        client.list_sources()
    except NotRunning:
        from opl.daemon.storage.event_store import EventStore

        path = get_node_directory().events_path
        with closing(EventStore(path)) as store:
            yield store if path.exists() else None
    else:
        yield client


def _format_event(event: "SourceEvent") -> tuple[str, ...]:
    duration = "started" if event["end"] is None else f"{event['end'] - event['start']:.1f} s"
    return (
        *(str(event["id"]), format_timestamp(event["start"]), duration),
        *(event["source"], event["label"], f"{event['score']:.2f}"),
    )


def _print_events(source_events: "list[SourceEvent]") -> None:
    columns = ("id>", "start", "duration>", "source", "label", "score>")
    print_table(columns, map(_format_event, source_events), "No events have been recorded.")


def _print_event_line(event: "SourceEvent") -> None:
    if is_json_output():
        click.echo(json.dumps(event))
    else:
        print_line("{:>6}  {}  {:>9}  {}  {}  {}".format(*_format_event(event)))


COMMANDS = (source, events)
