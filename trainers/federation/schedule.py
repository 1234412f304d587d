"""Scheduling rules for client selection: round duration, deadlines and reserved slots.

Downloads and training run concurrently, and uploads run sequentially, as in FedCS. Reserved slots
prevent the starvation of a label or a client.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from opl.hwprobe.thermal import ThermalState
from opl.trainers.federation.cost_forecast import CostForecast

SelectionReason = Literal["within_deadline", "shortened", "rare_label", "overdue"]

MAX_SKIPPED_ROUNDS = 4  # after these, a client is overdue

_MIN_RELATIVE_THROUGHPUT = 0.99  # of the best; the longest deadline that achieves it is used
_QUORUM_FRACTION = 1 / 3  # of all samples, so that one fast board cannot represent its whole group
# A label gets a reserved slot if a round has at most this fraction of its proportional count.
_UNDERREPRESENTED_FRACTION = 0.5


@dataclass(frozen=True)
class ClientState:
    """What a client last reported about itself."""

    id: str
    labels: Mapping[str, int] = field(default_factory=dict)  # sample counts
    thermal: ThermalState = "nominal"
    memory_budget_bytes: float = math.inf


@dataclass(frozen=True, eq=False)
class ClientCostEstimate:
    """A client with its forecast for the next round. Instances hash by identity."""

    client: ClientState
    forecast: CostForecast
    skipped_round_count: int  # since it was last selected

    @property
    def compute_seconds(self) -> float:
        """The compute time of a full round."""
        return self.forecast.predict_seconds(self.forecast.full_steps)

    @property
    def transfer_seconds(self) -> float:
        return self.forecast.download_seconds + self.forecast.upload_seconds

    @property
    def min_round_seconds(self) -> float:
        """The duration of a round of one step, with transfers."""
        return self.transfer_seconds + self.forecast.predict_seconds(1)


def order_by_completion_time(
    estimates: list[ClientCostEstimate],
) -> Iterator[tuple[ClientCostEstimate, float]]:
    """Yield FedCS's greedy order: next is the client that extends the round least.

    Each client comes with the duration of a round of all clients so far.
    """
    compute_times = np.array([estimate.compute_seconds for estimate in estimates])
    download_times = np.array([estimate.forecast.download_seconds for estimate in estimates])
    upload_times = np.array([estimate.forecast.upload_seconds for estimate in estimates])
    download_seconds = elapsed_seconds = 0.0
    for _ in estimates:
        durations = (
            np.maximum(download_times, download_seconds)
            + np.maximum(compute_times, elapsed_seconds)
            + upload_times
        )
        index = int(durations.argmin())
        download_seconds = max(download_seconds, download_times[index])
        elapsed_seconds = max(elapsed_seconds, compute_times[index]) + upload_times[index]
        compute_times[index] = math.inf
        yield estimates[index], float(durations[index])


def order_by_label_rarity(
    candidates: list[ClientCostEstimate], estimates: list[ClientCostEstimate]
) -> list[ClientCostEstimate]:
    """Sort `candidates` by how rare their samples are among all `estimates`, rarest first.

    This extends FedMCCS's event rate to many labels. Ties go to the client that waited longest.
    """
    totals = _count_labels(estimates)

    def compute_priority(estimate: ClientCostEstimate) -> tuple[float, int]:
        labels = {label: count for label, count in estimate.client.labels.items() if count}
        rarity = sum(count / totals[label] for label, count in labels.items())
        return rarity / max(1, sum(labels.values())), estimate.skipped_round_count

    return sorted(candidates, key=compute_priority, reverse=True)


def compute_best_deadline(estimates: list[ClientCostEstimate]) -> float:
    """Return the longest deadline whose throughput, in samples per second, is near the best."""
    ordered, durations = zip(*order_by_completion_time(estimates), strict=True)
    sample_counts = np.cumsum([estimate.forecast.sample_count for estimate in ordered])
    has_quorum = sample_counts >= _QUORUM_FRACTION * sample_counts[-1]
    throughputs = np.where(has_quorum, sample_counts / durations, 0)
    index = np.flatnonzero(throughputs >= _MIN_RELATIVE_THROUGHPUT * throughputs.max())[-1]
    return float(durations[index]) * (1 + 1e-9)


def compute_download_seconds(estimates: Collection[ClientCostEstimate]) -> float:
    return max((estimate.forecast.download_seconds for estimate in estimates), default=0.0)


def compute_upload_seconds(estimates: Collection[ClientCostEstimate]) -> float:
    return sum(estimate.forecast.upload_seconds for estimate in estimates)


def select_within_deadline(
    estimates: Iterable[ClientCostEstimate],
    deadline_seconds: float,
    download_seconds: float,
    max_clients: int,
) -> tuple[list[ClientCostEstimate], float]:
    """Accept, in order, each client that keeps the round within `deadline_seconds`.

    `download_seconds` is the minimum download time. Return the clients and the round's duration.
    """
    selected: list[ClientCostEstimate] = []
    compute_times = upload_times = np.empty(0)  # sorted by compute time, which is the upload order
    round_seconds = 0.0
    for estimate in estimates:
        if len(selected) >= max_clients:
            break
        index = np.searchsorted(compute_times, estimate.compute_seconds)
        new_compute_times = np.insert(compute_times, index, estimate.compute_seconds)
        new_upload_times = np.insert(upload_times, index, estimate.forecast.upload_seconds)
        new_download_seconds = max(download_seconds, estimate.forecast.download_seconds)
        remaining_upload_times = new_upload_times[::-1].cumsum()[::-1]
        duration = new_download_seconds + (new_compute_times + remaining_upload_times).max()
        if duration <= deadline_seconds:
            selected.append(estimate)
            compute_times, upload_times = new_compute_times, new_upload_times
            download_seconds = new_download_seconds
            round_seconds = float(duration)
    return selected, round_seconds


def find_next_reservation(
    estimates: list[ClientCostEstimate],
    eligible: list[ClientCostEstimate],
    selected: list[ClientCostEstimate],
    reserved: Mapping[ClientCostEstimate, SelectionReason],
    deadline_seconds: float,
) -> tuple[ClientCostEstimate, SelectionReason] | None:
    """Return the `eligible` client for the next reserved slot, if one is needed.

    Holders of underrepresented labels come first, and then one overdue client. If `selected` is
    empty, every client counts as overdue.
    """
    assigned = {*selected, *reserved}
    unassigned = [estimate for estimate in eligible if estimate not in assigned]
    totals = _count_labels(estimates)
    assigned_counts = _count_labels(assigned)
    assigned_fraction = assigned_counts.total() / max(1, totals.total())
    underrepresented = {
        label
        for label, total in totals.items()
        if assigned_counts[label] <= _UNDERREPRESENTED_FRACTION * assigned_fraction * total
    }

    def compute_priority(estimate: ClientCostEstimate) -> float:
        coverage = sum(
            count / totals[label]
            for label, count in estimate.client.labels.items()
            if label in underrepresented
        )
        # Weighted by the skipped rounds, so that several holders of one label alternate.
        return coverage * (1 + estimate.skipped_round_count)

    if holders := [estimate for estimate in unassigned if compute_priority(estimate)]:
        return max(holders, key=compute_priority), "rare_label"

    overdue = unassigned
    if selected:
        if "overdue" in reserved.values():
            return None
        overdue = [
            estimate
            for estimate in unassigned
            if estimate.skipped_round_count >= MAX_SKIPPED_ROUNDS
            and estimate.min_round_seconds <= deadline_seconds
        ]
    if not overdue:
        return None
    return max(overdue, key=lambda estimate: estimate.skipped_round_count), "overdue"


def _count_labels(estimates: Iterable[ClientCostEstimate]) -> Counter[str]:
    """Return the total sample count of each label that has any."""
    counts: Counter[str] = Counter()
    for estimate in estimates:
        counts.update(estimate.client.labels)
    return +counts
