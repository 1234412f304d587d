"""The assignment of tree nodes to boards, which minimises the time of the busiest board."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from opl.protocol.errors import UnavailableError
from opl.protocol.limits import MEBIBYTE

# By tree node and board, the fraction of the node's traffic that the board's replica takes.
TreePlacement: TypeAlias = dict[str, dict[str, float]]

_MIN_REPLICA_SPEEDUP = 1.02
_MIN_TRAFFIC_FRACTION = 0.01  # a replica with less is removed
_BALANCING_ROUNDS = 12  # after each new replica


@dataclass(frozen=True)
class TreeNodeRequirements:
    compute_cost: float  # its seconds per sample, times its fraction of the samples
    memory_bytes: int


@dataclass(frozen=True)
class BoardCapacity:
    speed: float
    memory_bytes: int


def compute_placement(
    nodes: Mapping[str, TreeNodeRequirements],
    boards: Mapping[str, BoardCapacity],
    current_placement: Mapping[str, Collection[str]],
    pinned: Mapping[str, str],
) -> TreePlacement:
    """Place `nodes`, keeping `current_placement` where memory allows.

    A node in `pinned` gets that board alone, for as long as the board is among `boards`.
    """
    pinned_replicas = {node: [board] for node, board in pinned.items() if board in boards}
    current_replicas = {
        node: [board for board in current_placement.get(node, ()) if board in boards]
        for node in nodes
    }
    by_cost = sorted(nodes, key=lambda node: -nodes[node].compute_cost)
    by_memory = sorted(nodes, key=lambda node: -nodes[node].memory_bytes)
    # If memory is short, drop the current replicas, and then pack the largest nodes first.
    for initial_replicas, order, should_pack in (
        (current_replicas | pinned_replicas, by_cost, False),
        (pinned_replicas, by_cost, False),
        (pinned_replicas, by_memory, True),
    ):
        solver = _PlacementSolver(nodes, boards, initial_replicas)
        unplaced = [node for node in order if not solver.ensure_replica(node, should_pack)]
        if not unplaced:
            return solver.add_replicas([node for node in nodes if node not in pinned_replicas])
    mebibytes = math.ceil(nodes[unplaced[0]].memory_bytes / MEBIBYTE)
    raise UnavailableError(
        f"no board has the {mebibytes} MiB of memory left that {unplaced[0]} needs", "memory"
    )


class _PlacementSolver:
    """A greedy search. A board's time is its load divided by its speed."""

    def __init__(
        self,
        nodes: Mapping[str, TreeNodeRequirements],
        boards: Mapping[str, BoardCapacity],
        initial_replicas: Mapping[str, Sequence[str]],
    ) -> None:
        self._nodes = nodes
        self._boards = boards
        self._placement: TreePlacement = {node: {} for node in nodes}
        self._loads = dict.fromkeys(boards, 0.0)
        self._free_bytes = {board: capacity.memory_bytes for board, capacity in boards.items()}
        for node, node_boards in initial_replicas.items():
            for board in node_boards:
                if self._can_add_replica(node, board):
                    self._add_replica(node, board)

    def ensure_replica(self, node: str, should_pack: bool) -> bool:
        """Give `node` a board if it has none, and return whether it has one.

        The board is the one that would finish first, or with `should_pack` the fullest.
        """

        def compute_finish_time(board: str) -> float:
            return (self._loads[board] + self._nodes[node].compute_cost) / self._boards[board].speed

        candidates = [board for board in self._boards if self._can_add_replica(node, board)]
        if not self._placement[node] and candidates:
            rank = self._free_bytes.__getitem__ if should_pack else compute_finish_time
            self._add_replica(node, min(candidates, key=rank))
        return bool(self._placement[node])

    def add_replicas(self, movable_nodes: list[str]) -> TreePlacement:
        """Add replicas one at a time, and return the best placement on the way.

        The search goes on after a replica with no gain, since two boards may be equally busy.
        """
        total_speed = sum(capacity.speed for capacity in self._boards.values())
        ideal_time = sum(self._loads.values()) / total_speed
        best_placement, best_time = self._balance_traffic(), self._compute_max_time()
        for _ in range(len(self._nodes) + 2 * len(self._boards)):
            candidates = [
                (self._estimate_gain(node, board), node, board)
                for node in movable_nodes
                for board in self._boards
                if self._can_add_replica(node, board)
            ]
            gain, node, board = max(candidates, default=(0.0, "", ""))
            if best_time < ideal_time * _MIN_REPLICA_SPEEDUP or gain <= 0:
                break
            self._add_replica(node, board)
            placement = self._balance_traffic()
            if self._compute_max_time() * _MIN_REPLICA_SPEEDUP < best_time:
                best_placement, best_time = placement, self._compute_max_time()
        return best_placement

    def _compute_max_time(self) -> float:
        return max(map(self._compute_time, self._boards))

    def _compute_time(self, board: str) -> float:
        return self._loads[board] / self._boards[board].speed

    def _can_add_replica(self, node: str, board: str) -> bool:
        has_memory = self._nodes[node].memory_bytes <= self._free_bytes[board]
        return has_memory and board not in self._placement[node]

    def _add_replica(self, node: str, board: str) -> None:
        self._free_bytes[board] -= self._nodes[node].memory_bytes
        self._placement[node][board] = 0.0
        self._distribute_traffic(node)

    def _estimate_gain(self, node: str, board: str) -> float:
        """Return by how much a new replica would lower the sum of the boards' squared times."""
        active_boards = [other for other, fraction in self._placement[node].items() if fraction]
        time_gap = max(map(self._compute_time, active_boards)) - self._compute_time(board)
        active_speed = sum(self._boards[other].speed for other in active_boards)
        gap_per_load = 1 / self._boards[board].speed + 1 / active_speed
        moved_load = min(self._nodes[node].compute_cost, max(time_gap, 0) / gap_per_load)
        return moved_load * (2 * time_gap - moved_load * gap_per_load)

    def _balance_traffic(self) -> TreePlacement:
        """Even out the replicated nodes, drop negligible replicas, and return a copy."""
        replicated_nodes = [node for node, replicas in self._placement.items() if len(replicas) > 1]
        for node in replicated_nodes * _BALANCING_ROUNDS:
            self._distribute_traffic(node)
        for node in replicated_nodes:
            replicas, requirements = self._placement[node], self._nodes[node]
            min_fraction = min(_MIN_TRAFFIC_FRACTION, 0.5 / len(replicas))
            for board in [board for board in replicas if replicas[board] < min_fraction]:
                self._loads[board] -= replicas.pop(board) * requirements.compute_cost
                self._free_bytes[board] += requirements.memory_bytes
            self._distribute_traffic(node)
        return {node: dict(replicas) for node, replicas in self._placement.items()}

    def _distribute_traffic(self, node: str) -> None:
        """Divide the traffic of `node` among its replicas by water-filling."""
        replicas, cost = self._placement[node], self._nodes[node].compute_cost
        for board, fraction in replicas.items():
            self._loads[board] -= fraction * cost
        total_load, total_speed, target_time = cost, 0.0, math.inf
        for board in sorted(replicas, key=self._compute_time):
            if self._compute_time(board) < target_time:
                total_load += self._loads[board]
                total_speed += self._boards[board].speed
                target_time = total_load / total_speed
        for board in replicas:
            added_load = max(0.0, target_time * self._boards[board].speed - self._loads[board])
            replicas[board] = added_load / cost
            self._loads[board] += replicas[board] * cost
