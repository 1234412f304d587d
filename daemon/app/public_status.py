"""The status that a node signs for its fleet.

A local notice may name a file or an unshared label, so none is sent. Fixed texts replace them.
"""

from collections.abc import Iterator
from statistics import fmean

from opl.daemon.app.service import NodeService
from opl.daemon.app.status import build_status
from opl.daemon.runtime.text import format_count
from opl.hwprobe.guard import RefusalCause
from opl.protocol.fleet_status import MAX_STATUS_NOTICES, PublicStatus, select_largest_labels

_MAX_TEXT_LENGTH = 128
_GUARD_NOTICES: dict[RefusalCause, str] = {
    "hot": "the board is too hot to work",
    "memory": "memory is too short to work",
    "power": "its power supply or battery is too weak to work",
    "budget": "its daily budget is spent",
}


def build_public_status(service: NodeService) -> PublicStatus:
    status, node = build_status(service), service.node
    shared_labels = node.dataset_monitor.inventory.shared
    notices = list(_iter_public_notices(service))
    if (other_count := len(status["notices"]) - len(notices)) > 0:
        notices.append(
            f"{format_count(other_count, 'notice')} that only `opl-cli status` there shows"
        )
    if (cause := node.resource_monitor.decision.cause) and cause in _GUARD_NOTICES:
        notices.insert(0, _GUARD_NOTICES[cause])
    model_labels, accuracies = [], []
    if model := status["model"]:
        model_labels = _select_public_labels(service, model["labels"])
        accuracies = [model["accuracy"][x] for x in model_labels if x in model["accuracy"]]
    temperature = status["temperature"]
    return PublicStatus(
        name=status["name"],
        board=status["board"][:_MAX_TEXT_LENGTH],
        thermal=status["thermal"],
        temperature=None if temperature is None else round(temperature, 1),
        labels=select_largest_labels(shared_labels),
        label_count=len(shared_labels),
        model_label_count=len(model_labels),
        accuracy=round(fmean(accuracies), 2) if accuracies else None,
        notices=tuple(notices[:MAX_STATUS_NOTICES]),
    )


def _select_public_labels(service: NodeService, labels: list[str]) -> list[str]:
    """Return those of `labels` whose accuracy rests on no unshared sample of this node."""
    node = service.node
    inventory = node.dataset_monitor.inventory
    other_labels: set[str] = set()
    for record in node.contributors.get_contributors().values():
        other_labels.update(record.announcement.labels)
    if service.settings.has_outside_labels and inventory.version:
        other_labels.update(labels)
    public_labels = inventory.shared.keys() | (other_labels - inventory.labels.keys())
    return [label for label in labels if label in public_labels]


def _iter_public_notices(service: NodeService) -> Iterator[str]:
    """Yield a text for each of the commonest local notices."""
    node = service.node
    inventory = node.dataset_monitor.inventory
    for is_present, text in (
        (service.settings_error, "its changed settings were rejected"),
        (service.served_model.error_message, "its model cannot be loaded"),
        (inventory.problem, "its data is missing or unusable"),
        (node.dataset_monitor.error_message, "its data cannot be scanned"),
        (node.network.error_message, "its network has a problem"),
        (service.dashboard.error_message, "its dashboard cannot start"),
        (inventory.skipped_count, f"{inventory.skipped_count} skipped in its data"),
    ):
        if is_present:
            yield text
    for name, supervisor in node.role_supervisors.items():
        if supervisor.get_status().notice:
            yield f"the role {name} reports a problem"
