"""The `peers` commands, which list, block, unblock and forget other nodes."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import click

from opl.cli.options import (
    get_node_client,
    json_option,
    modify_node_settings,
    node_option,
    open_node_store,
    reload_daemon,
)
from opl.cli.output import (
    SHORT_ID_LENGTH,
    format_label_counts,
    format_timestamp,
    print_line,
    print_result,
    print_table,
)
from opl.daemon.report.formatters import describe_peer_state
from opl.protocol.errors import InvalidInputError, UnavailableError

if TYPE_CHECKING:
    from opl.daemon.api_types import PeerReport
    from opl.daemon.config.settings import Settings
    from opl.daemon.storage.node_store import NodeStore

_COLUMNS = ("id", "name", "address", "via", "state", "labels")


@click.group(invoke_without_command=True)
@click.option(
    "--all",
    "include_absent",
    is_flag=True,
    help="Also list the contributors that are out of range, with their last contact.",
)
@node_option
@json_option
@click.pass_context
def peers(context: click.Context, include_absent: bool) -> None:
    """List the nodes in range, or block or forget one.

    \b
    Examples:
      opl-cli -n ~/node peers
      opl-cli -n ~/node peers --all
      opl-cli -n ~/node peers block garden
    """
    if context.invoked_subcommand is None:
        reports = get_node_client().peers(include_absent=include_absent)
        print_result(reports, _print_all_peers if include_absent else _print_peers)


def _print_peers(reports: "list[PeerReport]") -> None:
    print_table(_COLUMNS, map(_format_peer, reports), "No peers are in range.")


def _print_all_peers(reports: "list[PeerReport]") -> None:
    rows = (
        (
            *_format_peer(peer),
            format_timestamp(peer["last_contact"]) if peer["last_contact"] else "",
        )
        for peer in reports
    )
    print_table((*_COLUMNS, "last contact"), rows, "This node has heard of no other.")


def _format_peer(peer: "PeerReport") -> Sequence[object]:
    discovery = "+".join(peer["via"])
    if peer["signal"] is not None:
        discovery += f" ({peer['signal']} dBm)"
    return (
        peer["id"][:SHORT_ID_LENGTH],
        peer["name"],
        peer["address"],
        discovery,
        describe_peer_state(peer),
        format_label_counts(peer["labels"]),
    )


@peers.command()
@click.argument("peer")
@node_option
def block(peer: str) -> None:
    """Block PEER (a name, or the start of an ID), and discard its summaries."""
    with open_node_store() as store:
        names_by_id = _get_contributor_names(store)
    peer_id = resolve_peer_id(peer, names_by_id | _fetch_peer_names())
    modify_node_settings(
        lambda settings: {"network.blocked": sorted({*settings.network.blocked, peer_id})}
    )


@peers.command()
@click.argument("peer")
@node_option
def unblock(peer: str) -> None:
    """Unblock PEER (a name, or the start of an ID)."""
    with open_node_store() as store:
        names_by_id = _get_contributor_names(store) | _fetch_peer_names()

    def remove_blocked_peer(settings: "Settings") -> dict[str, list[str]]:
        blocked = {peer_id: names_by_id.get(peer_id, "") for peer_id in settings.network.blocked}
        return {"network.blocked": sorted(blocked.keys() - {resolve_peer_id(peer, blocked)})}

    modify_node_settings(remove_blocked_peer)


@peers.command()
@click.argument("peer")
@node_option
@json_option
def forget(peer: str) -> None:
    """Discard the summaries of PEER (a name, or the start of an ID), which is out of range.

    They return if that node is in range again, or announces new data.
    """
    present_names = _fetch_peer_names()
    with open_node_store() as store:
        names_by_id = _get_contributor_names(store)
        absent_names = {key: name for key, name in names_by_id.items() if key not in present_names}
        # A reinstalled board has the name of the one that it replaces.
        is_absent_name = peer in absent_names.values()
        peer_id = resolve_peer_id(
            peer, absent_names if is_absent_name else names_by_id | present_names
        )
        if peer_id in present_names:
            raise InvalidInputError(
                f"peer {peer!r} is in range, so it would be learned from again; "
                "use `opl-cli peers block`"
            )
        if peer_id not in absent_names:
            raise InvalidInputError(f"node {peer_id} is not listed by `opl-cli peers --all`")
        store.contributors.forget_contributor(store.list_contributors()[peer_id])
        store.record_event("forgotten", f"node {peer_id}", absent_names[peer_id])
    reload_daemon()
    message = f"Forgot {absent_names[peer_id] or 'node'} ({peer_id})."
    print_result({"id": peer_id}, lambda _: print_line(message))


def _get_contributor_names(store: "NodeStore") -> dict[str, str]:
    """Return the names by ID of the other nodes whose data this one has heard of."""
    return {
        node_id: record.announcement.name
        for node_id, record in store.list_contributors().items()
        if not (record.is_own or record.is_forgotten)
    }


def resolve_peer_id(
    peer: str, names_by_id: Mapping[str, str], list_command: str = "peers --all"
) -> str:
    """Return the node ID that `peer` denotes: a full ID, a name, or a unique prefix of an ID.

    Keys of `names_by_id` that are not node IDs, such as the local summary holder, never match.
    """
    from opl.protocol.messages import NODE_ID_PATTERN

    if re.fullmatch(NODE_ID_PATTERN, peer):
        return peer
    node_ids = [key for key in names_by_id if peer and re.fullmatch(NODE_ID_PATTERN, key)]
    # Names take precedence, because a name such as "pi" may also be a prefix of another node's ID.
    matches = [node_id for node_id in node_ids if names_by_id[node_id] == peer]
    if not matches:
        matches = [node_id for node_id in node_ids if node_id.startswith(peer)]
    if not matches:
        raise InvalidInputError(
            f"no peer matches {peer!r}; see `opl-cli {list_command}`, or give its ID"
        )
    if len(matches) > 1:
        raise InvalidInputError(
            f"{len(matches)} peers match {peer!r}; give the ID of one, "
            f"as `opl-cli {list_command}` shows it"
        )
    return matches[0]


def _fetch_peer_names() -> dict[str, str]:
    """Return the names of the peers in range by ID, or none if the daemon is unavailable."""
    try:
        return {peer["id"]: peer["name"] for peer in get_node_client().peers()}
    except UnavailableError:
        return {}


COMMANDS = (peers,)
