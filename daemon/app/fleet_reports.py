"""The report on all of a fleet's nodes, from their status records."""

from collections.abc import Mapping

from opl.daemon.api_types import FleetNodeReport
from opl.daemon.network.status_registry import (
    LOG_DIGEST_LENGTH,
    FleetStatusRegistry,
    build_peer_status,
)
from opl.daemon.storage.status_records import StatusRecord, read_uptime_seconds
from opl.protocol.documents import get_signer
from opl.protocol.fleet_log import FleetLog
from opl.protocol.fleet_status import PublicStatus


async def build_fleet_reports(registry: FleetStatusRegistry) -> list[FleetNodeReport]:
    """Return this node and every other that it has heard of, sorted by name."""
    await registry.load_records()
    log = registry.membership.log
    own_status = await registry.build_own_status()
    reports = build_stored_reports(registry.records, log)
    for peer in registry.peer_registry.peers.values():
        report = reports.get(peer.id) or build_report(peer.id, build_peer_status(peer.profile), log)
        report["in_range"], report["last_contact_seconds"] = True, 0
        reports[peer.id] = report
    reports[registry.node_id] = build_report(registry.node_id, own_status, log)
    reports[registry.node_id]["is_local"] = True
    return sort_reports(reports)


def build_stored_reports(
    records: Mapping[str, StatusRecord], log: FleetLog
) -> dict[str, FleetNodeReport]:
    reports, now = {}, read_uptime_seconds()
    for node_id, record in records.items():
        is_signer_revoked = log.is_revoked(get_signer(record.document))
        if is_signer_revoked and record.content.origin != node_id:
            continue
        reports[node_id] = report = build_report(node_id, record.content.status, log)
        report["revoked"] |= is_signer_revoked
        report["last_contact_seconds"] = round(now - record.last_contact_at)
        report["status_age_seconds"] = round(now - record.signed_at)
        report["are_ages_minimum"] = record.is_age_minimum
    return reports


def sort_reports(reports: Mapping[str, FleetNodeReport]) -> list[FleetNodeReport]:
    return sorted(reports.values(), key=lambda report: (report["name"], report["id"]))


def build_report(node_id: str, status: PublicStatus, log: FleetLog) -> FleetNodeReport:
    """Return the report on a status of this moment."""
    own_digest = log.digest[:LOG_DIGEST_LENGTH]
    return FleetNodeReport(
        id=node_id,
        name=status.name,
        version=status.version,
        board=status.board,
        is_local=False,
        in_range=False,
        running=status.is_running,
        revoked=node_id in log.revoked_ids,
        last_contact_seconds=0,
        status_age_seconds=0,
        are_ages_minimum=False,
        thermal=status.thermal,
        temperature=status.temperature,
        disk_free_bytes=status.disk_free_bytes,
        disk_total_bytes=status.disk_total_bytes,
        labels=status.labels,
        label_count=status.label_count,
        model_label_count=status.model_label_count,
        accuracy=status.accuracy,
        notices=list(status.notices),
        has_same_log=None if status.log_digest is None else status.log_digest == own_digest,
    )
