"""Runs one framework once, and computes its figures from the resource samples and saved models."""

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.comparison.frameworks import FrameworkRunner, ServedModelSnapshot
from benchmarks.comparison.process_group import MonitoredProcessGroup
from benchmarks.comparison.programs.run_files import ACCURACY_TARGETS
from benchmarks.comparison.scorer import AccuracyScorer

_IDLE_DELAY_SECONDS = 1.5  # from when the nodes are idle until their memory is measured


@dataclass(frozen=True)
class CumulativeCost:
    """What all of a run's processes have used since the launch."""

    seconds: float
    sent_bytes: int
    cpu_seconds: float


@dataclass(frozen=True)
class FrameworkRunResult:
    """The figures of one run. A time or cost is None if it was not reached.

    If several nodes produce models, times are the last node's and the accuracy is the lowest.
    Memory sizes are by node name.
    """

    first_exchange_seconds: float | None
    costs_by_target: dict[float, CumulativeCost | None]
    total_cost: CumulativeCost
    final_accuracy: float | None
    model_count: int  # of the first node
    peak_bytes: Counter[str]
    peak_summed_bytes: Counter[str]  # a page that two of a node's processes share counts twice
    peak_private_bytes: Counter[str]
    idle_bytes: Counter[str]  # empty if not measured


def measure_run(
    runner: FrameworkRunner, scorer: AccuracyScorer, duration_seconds: float, *, measure_idle: bool
) -> FrameworkRunResult:
    peak_summed_bytes, peak_private_bytes, idle_bytes = Counter(), Counter(), Counter()
    with runner.run_nodes() as processes:
        processes.sample_until(duration_seconds, runner.poll_nodes)
        mapped_bytes = processes.measure_mapped_bytes()
        for sample in processes.samples:
            peak_summed_bytes |= sample.resident_bytes
            peak_private_bytes |= sample.private_bytes
        snapshots_by_node = [
            [snapshot for snapshot in snapshots if snapshot.seconds <= duration_seconds]
            for snapshots in runner.list_served_models(processes)
        ]
        has_all_models = all(snapshots_by_node)
        if not has_all_models:
            print(processes.read_logs(), file=sys.stderr)
        if measure_idle:
            deadline_seconds = duration_seconds + runner.shutdown_timeout_seconds
            idle_bytes = _measure_idle_memory(runner, processes, deadline_seconds)

    costs_by_target = {}
    for target in ACCURACY_TARGETS:
        seconds = _get_latest_time(
            [scorer.find_time_to_accuracy(target, snapshots) for snapshots in snapshots_by_node]
        )
        costs_by_target[target] = None if seconds is None else _get_cost_at(processes, seconds)
    final_accuracy = None
    if has_all_models:
        final_accuracy = min(
            scorer.measure_accuracy(snapshots[-1]) for snapshots in snapshots_by_node
        )
    return FrameworkRunResult(
        first_exchange_seconds=_get_latest_time(list(map(_find_first_exchange, snapshots_by_node))),
        costs_by_target=costs_by_target,
        total_cost=_get_cost_at(processes, duration_seconds),
        final_accuracy=final_accuracy,
        model_count=len(snapshots_by_node[0]),
        peak_bytes=peak_private_bytes + mapped_bytes,
        peak_summed_bytes=peak_summed_bytes,
        peak_private_bytes=peak_private_bytes,
        idle_bytes=idle_bytes,
    )


def _measure_idle_memory(
    runner: FrameworkRunner, processes: MonitoredProcessGroup, deadline_seconds: float
) -> Counter[str]:
    """Return resident bytes by node, or nothing if the nodes are not idle by `deadline_seconds`."""
    processes.sample_until(deadline_seconds, lambda: runner.is_idle(processes))
    if not runner.is_idle(processes):
        return Counter()
    processes.sample_until(processes.take_sample().seconds + _IDLE_DELAY_SECONDS)
    return processes.take_sample().resident_bytes


def _get_cost_at(processes: MonitoredProcessGroup, seconds: float) -> CumulativeCost:
    sample = processes.get_sample_at(seconds)
    return CumulativeCost(seconds, sample.sent_bytes, sample.cpu_seconds)


def _find_first_exchange(snapshots: Sequence[ServedModelSnapshot]) -> float | None:
    times = (snapshot.seconds for snapshot in snapshots if snapshot.has_peer_contribution)
    return next(times, None)


def _get_latest_time(times: Sequence[float | None]) -> float | None:
    """Return the maximum of `times`, in which None stands for never."""
    return None if None in times else max(times)
