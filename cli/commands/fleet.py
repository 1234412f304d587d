"""The `fleet` commands: joining a fleet, and what its owner does with the fleet's key."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from opl.cli.commands.fleet_status import show_fleet_status
from opl.cli.fleet_status import get_fleet_status
from opl.cli.options import (
    PATH_TYPE,
    get_node_client,
    get_node_directory,
    json_option,
    load_node_settings,
    node_option,
    open_node_store,
    reload_daemon,
)
from opl.cli.output import SHORT_ID_LENGTH, print_line, print_result, print_table
from opl.cli.token_input import read_token
from opl.daemon.config.fleet_settings import FLEET_SETTING_KEYS
from opl.protocol.errors import InvalidInputError, UnavailableError
from opl.protocol.text import format_list

if TYPE_CHECKING:
    from opl.daemon.config.authority import FleetAuthority
    from opl.protocol.fleet_log import FleetLog, LogEntry


@click.group()
def fleet() -> None:
    """Inspect or manage the node's fleet, or move the node to another."""


@fleet.command()
@click.argument("token_text", metavar="", required=False)
@click.option("--new-key", is_flag=True, help="Get a new ID, as a cloned or revoked board must.")
@node_option
def join(token_text: str | None, new_key: bool) -> None:
    """Join a fleet, with its token from a prompt, a pipe or OPL_JOIN. The data and model stay.

    \b
    Examples:
      sudo opl-cli fleet join
      opl-cli -n ~/node fleet join < token.txt
    """
    from opl.daemon.config.credentials import join_fleet
    from opl.daemon.storage.node_store import BOARD_SERIAL_KEY
    from opl.hwprobe.board import identify_board

    directory, token = get_node_directory(), read_token(token_text)
    settings = load_node_settings()
    serial = identify_board(settings.hardware.sysfs_root).serial
    with open_node_store(settings) as store:
        stored_serial = store.get_state(BOARD_SERIAL_KEY)
        replace_key = new_key or bool(serial and stored_serial and serial != stored_serial)
        node_id = join_fleet(directory, token, replace_key=replace_key).identity.node_id
        if replace_key:
            store.set_state(BOARD_SERIAL_KEY, serial)
            store.record_event("identity", f"this node is now {node_id}: it joined with a new key")
            print_line(f"This node is now {node_id}.", to_stderr=True)
    reload_daemon()


@fleet.command()
@node_option
def new() -> None:
    """Start a new fleet whose key this node holds, and print its token.

    \b
    Example:
      opl-cli -n first fleet new | opl-cli -n second fleet join
    """
    from opl.cli.node_setup import select_fleet_mode
    from opl.daemon.config.authority import start_fleet
    from opl.protocol.identity import FleetIdentity

    settings = load_node_settings()
    mode = select_fleet_mode(settings)
    authority = start_fleet(
        get_node_directory(), FleetIdentity.generate_random(), mode, settings.name
    )
    reload_daemon()
    print_line(authority.get_token())


@fleet.command()
@click.argument("names", metavar="[NAME…]", nargs=-1)
@click.option("--keep-summaries", is_flag=True, help="Keep what the fleet has learned from NAME.")
@click.option(
    "--token",
    "revokes_token",
    is_flag=True,
    help="Replace the fleet's token. The members that this node has heard of stay.",
)
@node_option
@json_option
def revoke(names: tuple[str, ...], keep_summaries: bool, revokes_token: bool) -> None:
    """Remove NAME (a name, or the start of an ID) from the fleet for good, even out of range.

    \b
    Examples:
      sudo opl-cli fleet revoke garden
      sudo opl-cli fleet revoke --token
    """
    from opl.protocol.fleet_log import NodeRevocation, TokenRevocation

    if not (names or revokes_token):
        raise InvalidInputError("name the node to revoke, or give --token")
    authority = _open_authority()
    if revokes_token and authority.is_shared:
        raise InvalidInputError(
            "this fleet's token is also its key, so it cannot be revoked; "
            "start another fleet with `opl-cli fleet new`"
        )
    names_by_id, revoked_ids = _list_known_nodes()
    member_names = {key: name for key, name in names_by_id.items() if key not in revoked_ids}
    node_ids = sorted({_resolve_member(name, member_names, names_by_id) for name in names})
    if authority.node_id in node_ids:
        raise InvalidInputError(
            f"{authority.node_id} is this node, which holds the fleet's key; "
            "move the key with `opl-cli fleet key export` first"
        )
    entries: list[LogEntry] = [
        NodeRevocation(node_id=key, name=names_by_id.get(key, ""), keep_summaries=keep_summaries)
        for key in node_ids
    ]
    kept_ids = sorted({authority.node_id, *member_names}.difference(node_ids))
    if revokes_token:
        generation = _read_log().token_generation
        entries.append(TokenRevocation(generation=generation, kept_node_ids=tuple(kept_ids)))
    delivery_message = _publish_entries(authority, entries)

    def print_summary(_: object) -> None:
        for node_id in node_ids:
            print_line(f"Revoked {names_by_id.get(node_id) or 'node'} ({node_id}).")
            if node_id not in names_by_id:
                print_line("This node has never heard of that ID, so check it for a typing error.")
        if revokes_token:
            members = (f"{names_by_id.get(key, '')} ({key[:SHORT_ID_LENGTH]})" for key in kept_ids)
            print_line("Revoked the token. `opl-cli token` prints the new one.")
            print_line(f"These nodes stay, and any other must join again: {', '.join(members)}")
        print_line(delivery_message)

    print_result({"revoked": node_ids, "kept": kept_ids if revokes_token else None}, print_summary)
    if authority.is_shared:
        print_line(
            "Every board of this fleet holds its key, with which a stolen one can make a new "
            "identity. To lock that out, run `opl-cli fleet new` and join the others to it.",
            to_stderr=True,
        )


def _list_known_nodes() -> tuple[dict[str, str], set[str]]:
    """Return the names by ID of all nodes that this one knows, and the IDs of the revoked ones."""
    reports = get_fleet_status()
    with open_node_store() as store:
        records = {key: x for key, x in store.list_contributors().items() if not x.is_own}
    log = _read_log()
    names_by_id = {key: record.announcement.name for key, record in records.items()}
    names_by_id |= {report["id"]: report["name"] for report in reports}
    revoked_ids = {key for key, record in records.items() if log.is_revoked(record.identity)}
    return names_by_id, revoked_ids.union(report["id"] for report in reports if report["revoked"])


def _resolve_member(
    name: str, member_names: Mapping[str, str], all_names: Mapping[str, str]
) -> str:
    """A replacement board may have a revoked one's name, so the members take precedence."""
    from opl.cli.commands.peers import resolve_peer_id

    names_by_id = member_names if name in member_names.values() else all_names
    return resolve_peer_id(name, names_by_id, "fleet status")


@fleet.command("set", epilog=f"The keys are {', '.join(FLEET_SETTING_KEYS)}.")
@click.argument("assignments", metavar="KEY=VALUE…", nargs=-1, required=True)
@node_option
def set_settings(assignments: tuple[str, ...]) -> None:
    """Change settings for every node that does not set them itself.

    \b
    Example:
      sudo opl-cli fleet set learning.goal=cat,dog hardware.quiet_hours=22:00-07:00
    """
    from opl.daemon.config.settings_file import parse_assignments, resolve_relative_paths

    _change_settings(resolve_relative_paths(parse_assignments(assignments), Path.cwd()))


@fleet.command("unset")
@click.argument("keys", metavar="KEY…", nargs=-1, required=True)
@node_option
def unset_settings(keys: tuple[str, ...]) -> None:
    """Remove settings of the fleet.

    \b
    Example:
      sudo opl-cli fleet unset hardware.quiet_hours
    """
    from opl.protocol.fleet_log import MODE_SETTING

    fleet_settings = _read_log().settings
    for key in keys:
        if key == MODE_SETTING:
            raise InvalidInputError(f"a fleet always has a {key}; set it to private or trusted")
        if key not in fleet_settings:
            raise InvalidInputError(
                f"the fleet does not set {key}; it sets {format_list(list(fleet_settings))}"
            )
    _change_settings(dict.fromkeys(keys))


def _change_settings(changes: Mapping[str, Any]) -> None:
    """Sign `changes`, in which None removes a key."""
    from pydantic import ValidationError

    from opl.daemon.config.authority import get_next_counter
    from opl.daemon.config.settings_file import list_fleet_settings, validate_fleet_changes
    from opl.protocol.errors import format_validation_error
    from opl.protocol.fleet_log import SettingAssignment

    authority = _open_authority()
    validate_fleet_changes({key: value for key, value in changes.items() if value is not None}, {})
    counter = get_next_counter(_read_log())
    try:
        entries = [SettingAssignment(counter=counter, key=k, value=v) for k, v in changes.items()]
    except ValidationError as error:
        raise InvalidInputError(f"{', '.join(changes)}: {format_validation_error(error)}") from None
    print_line(_publish_entries(authority, entries))
    for report in list_fleet_settings(get_node_directory().settings_path):
        if report.key in changes and report.state != "applied":
            print_line(f"{report.key} does not apply to this node: {report.detail}")


@fleet.command("settings")
@node_option
@json_option
def list_settings() -> None:
    """List the fleet's settings, and whether each applies to this node.

    \b
    Example:
      opl-cli -n ~/node fleet settings
    """
    from opl.daemon.config.settings_file import list_fleet_settings

    reports = list_fleet_settings(get_node_directory().settings_path)
    rows = [
        (x.key, json.dumps(x.value, ensure_ascii=False), f"{x.state}: {x.detail}".strip(": "))
        for x in reports
    ]
    print_result(
        [report._asdict() for report in reports],
        lambda _: print_table(("key", "value", "on this node"), rows, "The fleet has no settings."),
    )


@fleet.group("key")
def key_group() -> None:
    """Back up or move the fleet's key, which signs its tokens, revocations and settings."""


@key_group.command("export")
@click.argument("path", metavar="FILE", type=PATH_TYPE)
@click.option("--remove", "should_remove", is_flag=True, help="Also delete the key from this node.")
@node_option
def export_key(path: Path, should_remove: bool) -> None:
    """Write the fleet's key to FILE, as a backup or for `fleet key import`.

    \b
    Example:
      sudo opl-cli fleet key export fleet-key.txt --remove
    """
    authority = _open_authority()
    if path.exists():
        raise InvalidInputError(f"{path} exists; choose another name")
    if should_remove and path.resolve().is_relative_to(get_node_directory().path.resolve()):
        raise InvalidInputError(f"{path} is in the node's directory; choose another FILE")
    if should_remove:
        authority.move_key(path, load_node_settings().name)
        reload_daemon()
    else:
        authority.export_key(path)
    verb = "Moved" if should_remove else "Copied"
    print_line(f"{verb} the fleet's key to {path}. Keep it secret.")


@key_group.command("import")
@click.argument("path", metavar="FILE", type=PATH_TYPE)
@node_option
def import_key(path: Path) -> None:
    """Hold the fleet's key from FILE on this node, which joins that fleet.

    \b
    Example:
      opl-cli -n ~/laptop fleet key import fleet-key.txt
    """
    from opl.daemon.config import authority

    authority.import_key(get_node_directory(), path, load_node_settings().name)
    reload_daemon()
    print_line("This node now holds the fleet's key.")


@key_group.command("claim")
@node_option
def claim_key() -> None:
    """In a fleet with an opl1 token: keep the key here, and have the other nodes delete it.

    \b
    Example:
      sudo opl-cli fleet key claim
    """
    _open_authority().claim_key(load_node_settings().name)
    reload_daemon()
    print_line("This node holds the fleet's key. The others delete fleet.token as they hear of it.")
    print_line("Delete your own copies of the old token, since it can still act as the key.")


def _open_authority() -> "FleetAuthority":
    from opl.daemon.config.authority import FleetAuthority

    return FleetAuthority(get_node_directory())


def _read_log() -> "FleetLog":
    from opl.daemon.config.fleet_log_file import read_fleet_log

    return read_fleet_log(get_node_directory())


def _publish_entries(authority: "FleetAuthority", entries: "Sequence[LogEntry]") -> str:
    """Add `entries` to the fleet's log, and return a sentence on how they reach the other nodes."""
    previous_log = _read_log()
    if descriptions := authority.append_entries(entries).describe_changes(previous_log):
        with open_node_store() as store:
            store.record_event("fleet", format_list(descriptions))
    try:
        get_node_client().reload()
    except UnavailableError:
        if not any(report["in_range"] for report in get_fleet_status()):
            return "No node is in range. Run `opl-cli fleet status` near one to pass this on."
    return "The nodes in range hear of it now, and pass it on at each contact."


fleet.add_command(show_fleet_status)

COMMANDS = (fleet,)
