"""Aggregation of records: step times by device or peer, contributions, and accuracy over time."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import groupby
from statistics import fmean
from typing import TypeAlias, get_args

from opl.daemon.storage.metric_records import (
    Heat,
    NodeRecords,
    RecordedRole,
    RecordedStep,
    Score,
    StepTotals,
    Timing,
)
from opl.hwprobe.thermal import ThermalState

TimeSeriesPoint: TypeAlias = tuple[float, float]  # the running time in seconds, and a value

STEPS: tuple[RecordedStep, ...] = get_args(RecordedStep)
_ALWAYS_SHOWN_STEPS: tuple[RecordedStep, ...] = ("discover", "connect", "exchange", "epoch")
# Steps that both sides of a session perform. Any other is a request that the neighbour computes.
_TWO_SIDED_STEPS: tuple[RecordedStep, ...] = ("discover", "connect", "exchange", "other")
_THERMAL_STATES: tuple[ThermalState, ...] = get_args(ThermalState)
_MIN_IDLE_MARGIN_SECONDS = 120.0


@dataclass
class TimingRow:
    """The totals of each step, for a device in one `thermal` state or a peer in one `role`."""

    name: str
    thermal: ThermalState | None = None
    role: RecordedRole | None = None
    costs: defaultdict[RecordedStep, StepTotals] = field(
        default_factory=lambda: defaultdict(StepTotals)
    )

    @property
    def total(self) -> StepTotals:
        return sum(self.costs.values(), StepTotals())

    def get_step_count(self, step: RecordedStep) -> int:
        return self.costs.get(step, StepTotals()).count


@dataclass(frozen=True)
class PeerContribution:
    """What one holder has contributed to a node's served model."""

    timings: TimingRow  # its work as the node's neighbour
    sample_counts: Mapping[str, int]  # by label, in the summaries that the head was fitted to

    @property
    def total_sample_count(self) -> int:
        return sum(self.sample_counts.values())


def aggregate_by_device(nodes: Iterable[NodeRecords]) -> list[TimingRow]:
    """Return a row for each device and thermal state, sorted by both.

    A request's time counts for the device that computed it. For the device that waited, only the
    bytes count, under the step "other".
    """
    rows: dict[tuple[str, int], TimingRow] = {}
    for node in nodes:
        for timing in node.timings:
            key = (node.device, _THERMAL_STATES.index(timing.thermal))
            if key not in rows:
                rows[key] = TimingRow(node.device, timing.thermal)
            costs = rows[key].costs
            if timing.role == "neighbour" or timing.step in _TWO_SIDED_STEPS:
                costs[timing.step] += timing
            else:
                costs["other"] += StepTotals(sent=timing.sent, received=timing.received)
    return [rows[key] for key in sorted(rows)]


def aggregate_by_peer(timings: Iterable[Timing], role: RecordedRole) -> dict[str, TimingRow]:
    """Sum the `timings` in which the node had `role`, by peer ID, under the peer's latest name."""
    rows: dict[str, TimingRow] = {}
    for timing in timings:
        if timing.role != role:
            continue
        if timing.peer not in rows:
            rows[timing.peer] = TimingRow(timing.name, role=role)
        row = rows[timing.peer]
        row.name = timing.name
        row.costs[timing.step] += timing
    return rows


def sum_timings(timings: Iterable[Timing]) -> StepTotals:
    return reduce(StepTotals.__add__, timings, StepTotals())


def select_step_columns(rows: Sequence[TimingRow]) -> list[RecordedStep]:
    """Return the steps that every timing table shows, and any other that occurs in `rows`."""
    return [
        step
        for step in STEPS
        if step in _ALWAYS_SHOWN_STEPS or any(row.get_step_count(step) for row in rows)
    ]


def compute_contributions(
    timings: Iterable[Timing],
    summary_counts: Mapping[str, Mapping[str, int]],
    holder_names: Mapping[str, str],
) -> list[PeerContribution]:
    """Return each holder's contribution, largest first.

    `summary_counts` and `holder_names` are keyed by holder ID. A holder with neither timings nor
    a name, such as one that is not a node, is listed under its ID.
    """
    rows = aggregate_by_peer(timings, "learner")
    for holder_id in summary_counts.keys() - rows.keys():
        rows[holder_id] = TimingRow(holder_names.get(holder_id, holder_id))
    contributions = [
        PeerContribution(row, summary_counts.get(holder_id, {})) for holder_id, row in rows.items()
    ]
    return sorted(
        contributions,
        key=lambda contribution: (
            -contribution.total_sample_count,
            -contribution.timings.total.received,
            contribution.timings.name,
        ),
    )


def trim_idle_readings(thermal_records: Sequence[Heat]) -> Sequence[Heat]:
    """Drop the leading and trailing idle records, which may span months, except for a margin."""
    busy_times = [
        record.at for record in thermal_records if record.load or record.thermal != "nominal"
    ]
    if not busy_times:
        return thermal_records
    margin_seconds = max((busy_times[-1] - busy_times[0]) / 4, _MIN_IDLE_MARGIN_SECONDS)
    start_time = busy_times[0] - margin_seconds
    end_time = busy_times[-1] + margin_seconds
    return [record for record in thermal_records if start_time <= record.at <= end_time]


def group_accuracy_by_label(scores: Iterable[Score]) -> dict[str, list[TimeSeriesPoint]]:
    series_by_label: defaultdict[str, list[TimeSeriesPoint]] = defaultdict(list)
    for score in scores:
        series_by_label[score.label].append((score.at, score.accuracy))
    return dict(sorted(series_by_label.items()))


def compute_mean_accuracy(scores: Iterable[Score]) -> list[TimeSeriesPoint]:
    """Return a point for each model version, with the mean accuracy of that version's labels."""
    versions = groupby(scores, lambda score: (score.at, score.version))
    return [
        (timestamp, fmean(score.accuracy for score in version_scores))
        for (timestamp, _), version_scores in versions
    ]


def compute_fleet_accuracy(
    node_series: Sequence[Sequence[TimeSeriesPoint]],
) -> list[TimeSeriesPoint]:
    """Return, at each point of `node_series`, the mean latest value of the series begun by then."""
    updates = sorted(
        (timestamp, node_index, accuracy)
        for node_index, series in enumerate(node_series)
        for timestamp, accuracy in series
    )
    latest_accuracies: dict[int, float] = {}
    accuracy_sum = 0.0
    mean_series = []
    for timestamp, node_index, accuracy in updates:
        accuracy_sum += accuracy - latest_accuracies.get(node_index, 0.0)
        latest_accuracies[node_index] = accuracy
        mean_series.append((timestamp, accuracy_sum / len(latest_accuracies)))
    return mean_series
