"""The routing of a deployed tree's batches. Each gets a route, and another if a board fails it.

Predictions return along the route to the one caller that waits for them. A failed batch is
discarded whole and sent again, so no sample is answered twice.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from opl.daemon.api_types import Prediction
from opl.daemon.role import RoleStoppedError
from opl.daemon.runtime.concurrency import cancel_tasks, wait_up_to
from opl.daemon.tree.deployment import BoardAccess, TreeDeployment
from opl.daemon.tree.relay import BatchFailedError
from opl.daemon.tree.reports import TreeReport
from opl.protocol.errors import InvalidInputError, OplError, SessionClosedError, UnavailableError
from opl.protocol.limits import MEBIBYTE
from opl.protocol.tree import MAX_BATCH_BYTES, MAX_BATCH_SAMPLES, TreeRouteNode
from opl.trainers.core.model import Array, Recipe
from opl.trainers.data.transforms import DecodeTarget
from opl.trainers.tree.batches import compute_sample_bytes, format_sample_spec, predictions_to_dicts
from opl.trainers.tree.node import TreeNode

_MAX_ATTEMPTS = 12  # at one batch
_PLACEMENT_TIMEOUT_SECONDS = 15.0  # for more boards, when those in range cannot hold the tree
_PLACEMENT_RETRY_SECONDS = 1.0


class BatchDispatcher:
    """Sends batches through one deployment, whose samples `recipe` describes."""

    def __init__(self, access: BoardAccess, deployment: TreeDeployment, recipe: Recipe) -> None:
        self.deployment = deployment
        self._access = access
        self._tree_id = deployment.tree.id
        self._sample_bytes = compute_sample_bytes(recipe)
        self._sample_spec = format_sample_spec(DecodeTarget(recipe).dtype, recipe.shape)
        self._pending_costs: defaultdict[str, float] = defaultdict(float)  # by board ID
        self._placement_task: asyncio.Task[str] | None = None
        self._retry_count = 0
        self._is_closed = False

    def build_report(self) -> TreeReport:
        return TreeReport(
            tree=self._tree_id,
            form=self._sample_spec,
            boards=self.deployment.get_board_reports(),
            retries=self._retry_count,
        )

    async def close(self) -> None:
        """Batches that need a new route from now on raise `RoleStoppedError`."""
        self._is_closed = True
        if self._placement_task:
            await cancel_tasks([self._placement_task])

    def validate_batch(self, tree_id: str, sample_spec: str, size_bytes: int) -> int:
        """Return the number of samples in a batch of `size_bytes`."""
        if tree_id != self._tree_id:
            raise InvalidInputError(
                f"the batch is for tree {tree_id!r:.40}, but {self._tree_id} has been deployed "
                "meanwhile; start again"
            )
        if sample_spec != self._sample_spec:
            raise InvalidInputError(
                f"each sample of a batch must be {self._sample_spec}, got {sample_spec!r:.80}"
            )
        sample_count, remainder = divmod(size_bytes, self._sample_bytes)
        if remainder or not 0 < sample_count <= MAX_BATCH_SAMPLES or size_bytes > MAX_BATCH_BYTES:
            raise InvalidInputError(
                f"a batch is 1 to {MAX_BATCH_SAMPLES} samples of {self._sample_bytes} bytes each, "
                f"and at most {MAX_BATCH_BYTES // MEBIBYTE} MiB, got {size_bytes} bytes"
            )
        return sample_count

    async def classify_batch(self, sample_count: int, content: bytes) -> list[Prediction]:
        deployment = self.deployment
        for _ in range(_MAX_ATTEMPTS):
            boards_by_node = self._assign_boards(await self._wait_for_replicas(), sample_count)
            try:
                predictions = await self._send_batch(boards_by_node, sample_count, content)
            except BatchFailedError as error:
                deployment.record_failure(error.board_id, error.cause)
                self._retry_count += 1
                last_failure = f"{deployment.get_board_name(error.board_id)}: {error}"
            else:
                deployment.record_success(set(boards_by_node.values()))
                return predictions_to_dicts(predictions, deployment.tree.root.labels)
            finally:
                for name, board_id in boards_by_node.items():
                    self._pending_costs[board_id] -= self._compute_cost(name, sample_count)
        raise UnavailableError(f"a batch failed {_MAX_ATTEMPTS} times, last on {last_failure}")

    async def _send_batch(
        self, boards_by_node: Mapping[str, str], sample_count: int, content: bytes
    ) -> Array:
        root = self.deployment.tree.root
        route = _build_route(root, boards_by_node)
        predictions = await self._access.local_board.classify_batch(
            route, sample_count, True, content
        )
        if (max_index := np.max(predictions["label"])) >= len(root.labels):
            detail = f"the reply has label index {max_index}, for {len(root.labels)} labels"
            raise BatchFailedError(route.board, SessionClosedError("fault", detail))
        return predictions

    def _assign_boards(
        self, replica_speeds: Mapping[str, Mapping[str, float]], sample_count: int
    ) -> dict[str, str]:
        """Give each tree node the replica that would finish first, and add to that one's load."""
        boards_by_node = {}
        for name in sorted(replica_speeds, key=lambda name: len(replica_speeds[name])):
            cost = self._compute_cost(name, sample_count)
            finish_times = {
                board_id: (self._pending_costs[board_id] + cost) / speed
                for board_id, speed in replica_speeds[name].items()
            }
            boards_by_node[name] = min(finish_times, key=finish_times.__getitem__)
            self._pending_costs[boards_by_node[name]] += cost
        return boards_by_node

    def _compute_cost(self, node_name: str, sample_count: int) -> float:
        return sample_count * self.deployment.requirements[node_name].compute_cost

    async def _wait_for_replicas(self) -> dict[str, dict[str, float]]:
        """Return the replicas' speeds. A placement delays this only if a node has no board."""
        deadline = time.monotonic() + _PLACEMENT_TIMEOUT_SECONDS
        while not self._is_closed:
            replica_speeds = self.deployment.get_replica_speeds()
            is_placing = self._placement_task is not None and not self._placement_task.done()
            if not is_placing and (not replica_speeds or self.deployment.is_outdated):
                self._placement_task = asyncio.create_task(self._try_placement())
            if replica_speeds:
                return replica_speeds
            task = self._placement_task
            assert task
            await asyncio.wait([task])
            if not task.cancelled() and (error_message := task.result()):
                if time.monotonic() > deadline:
                    raise UnavailableError(error_message)
                peers_changed = self._access.peers.changed.get_next_event()
                await wait_up_to(peers_changed.wait(), _PLACEMENT_RETRY_SECONDS)
        raise RoleStoppedError

    async def _try_placement(self) -> str:
        """Return why the tree could not be placed, or "" if it was."""
        try:
            await self.deployment.update_placement()
        except OplError as error:
            return str(error)
        return ""


def _build_route(node: TreeNode, boards_by_node: Mapping[str, str]) -> TreeRouteNode:
    return TreeRouteNode(
        model=node.model,
        board=boards_by_node[node.name],
        branches=node.branch_indices,
        children=tuple(_build_route(child, boards_by_node) for child in node.children),
    )
