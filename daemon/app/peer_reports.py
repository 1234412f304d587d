"""The reports of a running node on its peers, and on the contributors that are out of range."""

import time

from opl.daemon.api_types import PeerReport
from opl.daemon.app.node import Node
from opl.daemon.config.addresses import format_address
from opl.daemon.network.peer_candidates import BluetoothCandidate
from opl.daemon.network.peer_registry import ConnectedPeer
from opl.protocol.advert import shorten_node_id
from opl.trainers.data.units import describe_unit_mismatches


def build_peer_reports(node: Node) -> list[PeerReport]:
    """Return the connected peers, then nodes heard only over Bluetooth, then other fleets'."""
    registry = node.peer_registry
    connected = [_build_connected_peer_report(node, peer) for peer in registry.peers.values()]
    connected.sort(key=lambda report: (report["name"], report["id"]))
    other_fleets = _build_other_fleet_reports(node)
    listed_short_ids = {shorten_node_id(report["id"]) for report in other_fleets}
    bluetooth_only = [
        _build_bluetooth_candidate_report(node, candidate)
        for candidate in registry.get_unconnected_bluetooth_candidates()
        if candidate.advert.short_id not in listed_short_ids
    ]
    return [*connected, *bluetooth_only, *other_fleets]


def _build_connected_peer_report(node: Node, peer: ConnectedPeer) -> PeerReport:
    return PeerReport(
        id=peer.id,
        name=peer.profile.name,
        labels=peer.profile.labels,
        via=node.peer_registry.get_discovery_sources(peer.id),
        signal=node.peer_registry.get_rssi_dbm(peer.id),
        address=peer.address,
        member=True,
        accepting=peer.profile.accepting,
        blocked=peer.id in node.learner_context.blocked_peer_ids,
        note=_describe_peer_problem(node, peer),
        last_contact=time.time(),
    )


def describe_unit_mismatch(node: Node, peer: ConnectedPeer) -> str:
    """Return which columns seem to have another unit on `peer`, or an empty string."""
    inventory, profile = node.dataset_monitor.inventory, peer.profile
    if inventory.schema_ is None or profile.data is None:
        return ""
    labels = inventory.shared or inventory.labels  # those from which the schema is estimated
    return "; ".join(
        describe_unit_mismatches(inventory.schema_, profile.data, labels, profile.labels)
    )


def _describe_peer_problem(node: Node, peer: ConnectedPeer) -> str:
    context, profile = node.learner_context, peer.profile
    if profile.blocks_receiver:
        return "it has blocked this node"
    if profile.data and context.data_kind not in (None, profile.data.kind):
        return f"its data is {profile.data.kind}, not {context.data_kind}"
    if mismatch := describe_unit_mismatch(node, peer):
        return mismatch
    if conflict := context.label_conflicts.get(peer.id):
        return f"label conflict, so its samples count less: {conflict}"
    if entry := context.holder_tracker.get_backoff_entry(peer.id):
        return entry.detail
    if profile.scanning:
        return "reading its data"
    record = node.contributors.get_contributors().get(peer.id)
    if not profile.data_version and record and record.announcement.labels:
        return "its data is missing or unreadable, so its last summary is kept"
    return ""


def _build_bluetooth_candidate_report(node: Node, candidate: BluetoothCandidate) -> PeerReport:
    advert = candidate.advert
    return PeerReport(
        id=advert.short_id,
        name="",
        labels={},
        via=["ble"],
        signal=candidate.rssi_dbm,
        address=candidate.address,
        member=advert.belongs_to_fleet(node.credentials.fleet),
        accepting=advert.accepting,
        blocked=advert.short_id in map(shorten_node_id, node.learner_context.blocked_peer_ids),
        note=candidate.skip_reason or candidate.last_error or "not connected yet",
        last_contact=None,
    )


def _build_other_fleet_reports(node: Node) -> list[PeerReport]:
    registry = node.peer_registry
    reports = {}
    for candidate in registry.candidates.values():
        endpoint = candidate.endpoint
        is_reachable = candidate.has_been_attempted and not candidate.last_error and endpoint.hosts
        if endpoint.advert and is_reachable and registry.is_from_other_fleet(candidate):
            node_id = endpoint.advert.id
            reports[node_id] = PeerReport(
                id=node_id,
                name="",
                labels={},
                via=registry.get_discovery_sources(node_id),
                signal=registry.get_rssi_dbm(node_id),
                address=format_address(endpoint.hosts[0], endpoint.port),
                member=False,
                accepting=False,
                blocked=False,
                note="another fleet",
                last_contact=None,
            )
    return list(reports.values())


def build_absent_contributor_reports(node: Node) -> list[PeerReport]:
    """Return the nodes out of range whose data this node has heard of, and has not forgotten."""
    context, registry = node.learner_context, node.peer_registry
    contributors = node.contributors.get_contributors()
    replacements = node.contributors.find_replacements()
    reports = []
    for node_id, record in contributors.items():
        if node_id in registry.peers or record.is_forgotten:
            continue
        is_revoked = node_id in context.revoked_ids
        notes = ["revoked" if is_revoked else "out of range"]
        if successor := replacements.get(node_id):
            notes.append(f"{shorten_node_id(successor.origin)} seems to replace it")
        if conflict := context.label_conflicts.get(node_id):
            notes.append(f"label conflict, so its samples count less: {conflict}")
        reports.append(
            PeerReport(
                id=node_id,
                name=record.announcement.name,
                labels=record.announcement.labels,
                via=["relay"] if record.last_heard_at > (record.last_contact_at or 0) else [],
                signal=None,
                address="",
                member=not is_revoked,
                accepting=False,
                blocked=node_id in context.blocked_peer_ids and not is_revoked,
                note="; ".join(notes),
                last_contact=record.last_heard_at or None,
            )
        )
    return sorted(reports, key=lambda report: (report["name"], report["id"]))
