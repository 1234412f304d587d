"""The report of a running node: its status, with its notices."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice

from opl.daemon.api_types import ModelReport, Status, ViewReport, build_data_report
from opl.daemon.app.node import Node
from opl.daemon.app.peer_reports import build_peer_reports, describe_unit_mismatch
from opl.daemon.app.sample_advice import build_accuracy_reports, iter_advice
from opl.daemon.app.service import NodeService
from opl.daemon.network.peer_registry import ConnectedPeer
from opl.daemon.report.formatters import describe_peer_state
from opl.daemon.role import RoleStatus
from opl.daemon.runtime.text import format_count
from opl.protocol.advert import shorten_node_id
from opl.protocol.text import format_list
from opl.trainers.core.model import Recipe
from opl.trainers.strategies.interface import LOCAL_HOLDER_ID, NOTHING_TO_LEARN

_MAX_LISTED_LABELS = 6  # in one notice


def build_status(service: NodeService) -> Status:
    node = service.node
    node.resource_monitor.get_refusal()  # refreshes a stale reading
    decision = node.resource_monitor.decision
    role_statuses = [supervisor.get_status() for supervisor in node.role_supervisors.values()]
    return Status(
        id=node.credentials.id,
        name=node.settings.name,
        pid=os.getpid(),
        port=node.network.port,
        bluetooth=node.network.bluetooth_state,
        dashboard=service.dashboard.url,
        activity=_describe_activity(service, role_statuses),
        settled=_is_settled(service, role_statuses),
        accepting=decision.accepting,
        thermal=decision.thermal_state,
        temperature=node.resource_monitor.reading.temperature_celsius,
        duty=decision.duty_cycle,
        board=node.board.name,
        engine=node.settings.engine.name,
        provider=node.worker.provider,
        peers=len(node.peer_registry.peers),
        sessions=len(node.sessions.build_reports()),
        goal=list(node.settings.learning.goal),
        columns=list(service.columns),
        model=_build_model_report(service),
        data=build_data_report(node.dataset_monitor.inventory),
        notices=_list_notices(service, role_statuses),
    )


def _is_settled(service: NodeService, role_statuses: Sequence[RoleStatus]) -> bool:
    node = service.node
    return (
        node.learner.is_settled
        and node.dataset_monitor.is_ready
        and not node.dataset_monitor.has_pending_changes
        and not _find_updating_peer(node)
        and not node.peer_registry.is_connecting
        and not any(status.is_busy or status.is_starting for status in role_statuses)
        and not service.is_reload_pending
    )


def _find_updating_peer(node: Node) -> ConnectedPeer | None:
    """Return a peer whose samples or relayed summaries are about to change."""
    for peer in node.peer_registry.peers.values():
        is_updating = peer.profile.scanning or peer.profile.updating
        if is_updating and peer.id not in node.learner_context.blocked_peer_ids:
            return peer
    return None


def _build_model_report(service: NodeService) -> ModelReport | None:
    if (version := service.served_model.version) is None:
        return None
    labels = list(filter(service.settings.learning.is_goal_label, version.stored.labels))
    accuracies = {x: version.label_accuracies[x] for x in labels if x in version.label_accuracies}
    holders = service.node.learner_context.get_holders()
    holder_counts = Counter(label for holder in holders for label in holder.labels)
    accuracy_reports = build_accuracy_reports(accuracies, holder_counts)
    return ModelReport(
        version=version.number,
        name=version.stored.architecture.name,
        labels=labels,
        accuracy=version.accuracies,
        accuracy_details=accuracy_reports,
        advice=list(iter_advice(accuracy_reports)),
        held=service.served_model.is_held,
        frozen=version.stored.architecture.frozen,
        rate_hz=version.stored.architecture.recipe.rate_hz or None,
        view=_build_view_report(service, version.stored.architecture.recipe),
    )


def _build_view_report(service: NodeService, recipe: Recipe) -> ViewReport | None:
    view, inventory = service.served_model.view, service.node.dataset_monitor.inventory
    if view is None or recipe.framing != "whole" or not inventory.labels:
        return None
    return ViewReport(subject=view.subject, region=list(view.region) if view.region else None)


def _describe_activity(service: NodeService, role_statuses: Sequence[RoleStatus]) -> str:
    node = service.node
    if node.dataset_monitor.is_initial_scan_running:
        return f"reading its data: {node.dataset_monitor.progress:.0%}"
    decision, learner_activity = node.resource_monitor.decision, node.learner_context.activity
    parts = [learner_activity]
    if learner_activity.endswith(NOTHING_TO_LEARN):
        parts = [_describe_idleness(service) or learner_activity]
    if not decision.accepting and not learner_activity.startswith("paused"):
        parts.append(f"refusing invitations: {decision.reason}")
    if learner_count := node.sessions.count_neighbour_sessions():
        parts.append(f"serving {format_count(learner_count, 'learner')}")
    parts += [status.activity for status in role_statuses if status.activity]
    if missing_labels := _find_missing_labels(service):
        parts.append(f"no peer has label {format_list(missing_labels, _MAX_LISTED_LABELS)}")
    return "; ".join(parts)


def _describe_idleness(service: NodeService) -> str:
    """Return why the learner has no work, unless that is because all is well."""
    node = service.node
    registry = node.peer_registry
    if node.dataset_monitor.is_updating:
        return "reading its changed data"
    if peer := _find_updating_peer(node):
        return f"waiting for {peer.profile.name}, whose data or summaries are changing"
    reasons = []
    holder_ids = {holder.id for holder in node.learner_context.get_holders()}
    usable_peers = [
        peer
        for peer in registry.peers.values()
        if peer.id in holder_ids and not peer.profile.blocks_receiver
    ]
    if LOCAL_HOLDER_ID not in holder_ids:
        reasons.append("cannot learn from its own data")
    if not usable_peers:
        if reports := build_peer_reports(node):
            report = reports[0]
            name = report["name"] or shorten_node_id(report["id"])
            reasons.append(f"no usable peer is in range ({name}: {describe_peer_state(report)})")
        else:
            reasons.append("no peer is in range")
    version = service.served_model.version
    accuracies = version.accuracies if version else {}
    if failed_labels := [label for label, accuracy in accuracies.items() if not accuracy]:
        label_list = format_list(failed_labels, _MAX_LISTED_LABELS)
        reasons.append(f"0% of the held-out samples of {label_list} are recognised")
    return f"idle: {'; '.join(reasons)}" if reasons else ""


def _get_served_labels(service: NodeService) -> tuple[str, ...]:
    version = service.served_model.version
    return version.stored.labels if version else ()


def _find_missing_labels(service: NodeService) -> list[str]:
    """Return the goal's labels that are neither served nor held by any holder in range."""
    options = service.settings.learning
    if not options.enabled:
        return []
    available_labels = set(_get_served_labels(service))
    for holder in service.node.learner_context.get_holders():
        available_labels.update(holder.labels)
    goal_labels = filter(options.is_goal_label, options.goal)
    return [label for label in goal_labels if label not in available_labels]


def _list_notices(service: NodeService, role_statuses: Sequence[RoleStatus]) -> list[str]:
    node = service.node
    notices = (
        service.settings_error,
        *service.fleet_setting_notices,
        service.served_model.error_message,
        node.dataset_monitor.inventory.problem,
        node.dataset_monitor.error_message,
        node.network.error_message,
        service.dashboard.error_message,
        *(status.notice for status in role_statuses),
        *_iter_data_notices(node),
        *_iter_unit_notices(node),
        *node.learner_context.strategy_notices,
        *_iter_backoff_notices(node),
        *_iter_replacement_notices(node),
        *_iter_unreachable_peer_notices(service),
    )
    return [notice for notice in notices if notice]


def _iter_data_notices(node: Node) -> Iterator[str]:
    inventory = node.dataset_monitor.inventory
    if inventory.skipped_count:
        first = inventory.skipped[0]
        yield f"{inventory.skipped_count} skipped in the data, such as {first.path}: {first.reason}"
    absent_labels = sorted(set(node.settings.data.share or ()) - inventory.labels.keys())
    if inventory.labels and absent_labels:
        label_list = format_list(absent_labels, _MAX_LISTED_LABELS)
        yield f"data.share names {label_list}, which the data does not hold"


def _iter_unit_notices(node: Node) -> Iterator[str]:
    for peer in node.peer_registry.peers.values():
        if peer.id in node.learner_context.blocked_peer_ids:
            continue
        if mismatch := describe_unit_mismatch(node, peer):
            yield f"check the units of {peer.profile.name}: {mismatch}"


def _iter_backoff_notices(node: Node) -> Iterator[str]:
    names = {LOCAL_HOLDER_ID: "its own data"}
    names |= {peer.id: peer.profile.name for peer in node.peer_registry.peers.values()}
    for holder_id, name in names.items():
        entry = node.learner_context.holder_tracker.get_backoff_entry(holder_id)
        if entry and entry.is_persistent:
            yield f"cannot learn from {name}: {entry.detail}"


def _iter_replacement_notices(node: Node) -> Iterator[str]:
    """Point out a reinstalled board, if the old one's name or a conflict makes that likely."""
    contributors = node.contributors.get_contributors()
    replacements = node.contributors.find_replacements()
    for node_id, successor in islice(replacements.items(), _MAX_LISTED_LABELS):
        record, name = contributors[node_id], successor.name
        is_namesake = record.announcement.name == name and record.last_contact_at is not None
        if is_namesake or node_id in node.learner_context.label_conflicts:
            short_id = shorten_node_id(node_id)
            yield (
                f"{name} ({shorten_node_id(successor.origin)}) seems to replace the absent "
                f"{record.announcement.name} ({short_id}); "
                f"if so, run `opl-cli peers forget {short_id}`"
            )


def _iter_unreachable_peer_notices(service: NodeService) -> Iterator[str]:
    """Report each configured peer that fails, and any other that advertises a missing label."""
    registry, fleet = service.node.peer_registry, service.node.credentials.fleet
    missing_labels = _find_missing_labels(service)
    for key, candidate in registry.candidates.items():
        is_unreachable = candidate.last_error and candidate.peer_id not in registry.peers
        if not is_unreachable or registry.is_from_other_fleet(candidate):
            continue
        if candidate.endpoint.source == "static":
            yield f"cannot use the peer at {key}: {candidate.last_error}"
        elif advert := candidate.endpoint.advert:
            labels = [
                label for label in missing_labels if advert.estimate_sample_count(fleet, label)
            ]
            if labels:
                label_list = format_list(labels, _MAX_LISTED_LABELS)
                yield f"{advert.id} advertised {label_list}, but {candidate.last_error}"
