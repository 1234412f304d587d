"""The boards of a deployed tree: their measurement, their tree nodes, and their failures."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Container
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from opl.daemon.network.model_transfer import send_model
from opl.daemon.network.peer_registry import ConnectedPeer
from opl.daemon.role import PeerView
from opl.daemon.runtime.backoff import Backoff
from opl.daemon.storage.blob_store import BlobDamagedError, BlobPin, BlobStore
from opl.daemon.tree.board_server import TreeBoardServer
from opl.daemon.tree.directory import TreeDefinition
from opl.daemon.tree.placement import (
    BoardCapacity,
    TreeNodeRequirements,
    TreePlacement,
    compute_placement,
)
from opl.daemon.tree.relay import BatchRelay
from opl.daemon.tree.reports import TreeBoard
from opl.protocol import limits
from opl.protocol.errors import OplError, SessionClosedError, UnavailableError, to_session_error
from opl.protocol.tree import PrepareModelReply, PrepareModelRequest

CORRUPT_TREE_MESSAGE = "the tree is damaged, so deploy it again"

_FORWARDING_SECONDS = 5e-5  # to receive a sample and forward it, beside the tree node's own time
_MIN_TRAFFIC_FRACTION = 0.002  # a tree node that no held-out sample reached still gets some
_MIN_MEASURED_SECONDS = 1e-7
_INITIAL_BACKOFF_SECONDS = 2.0
_MAX_BACKOFF_SECONDS = 300.0


@dataclass(frozen=True)
class BoardAccess:
    """The boards that a deployment can use: this node's own, and its peers."""

    node_name: str
    local_board: TreeBoardServer
    relay: BatchRelay
    peers: PeerView
    blocked_peer_ids: Container[str]


@dataclass
class _BoardState:
    capacity: BoardCapacity | None = None  # None until it is measured, and after a failure
    loaded_model_ids: set[str] = field(default_factory=set)
    last_error: str = ""
    backoff: Backoff = field(
        default_factory=lambda: Backoff(_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS)
    )
    retry_at: float = 0.0


class _BoardConnection(NamedTuple):
    memory_bytes: int  # that the board has for tree nodes
    load_model: Callable[[str, bool], Awaitable[float]]  # as `TreeBoardServer.load_model`


class TreeDeployment:
    """Keeps the nodes of `tree`, whose models are in `blob_store`, placed on usable boards."""

    def __init__(self, access: BoardAccess, tree: TreeDefinition, blob_store: BlobStore) -> None:
        self.tree = tree
        self._access = access
        self._blob_store = blob_store
        self._nodes = {node.name: node for node in tree.root.iter_nodes()}
        self.requirements = {
            name: TreeNodeRequirements(
                max(node.share, _MIN_TRAFFIC_FRACTION) * (node.seconds + _FORWARDING_SECONDS),
                node.memory,
            )
            for name, node in self._nodes.items()
        }
        self._board_states: dict[str, _BoardState] = {}
        self._board_names: dict[str, str] = {}
        self._placement: TreePlacement = {}
        self._placement_board_ids: set[str] = set()  # all that were usable for `_placement`

    @property
    def is_outdated(self) -> bool:
        """Whether boards have come or gone since the nodes were placed."""
        usable_ids = self._get_usable_board_ids()
        return (
            not usable_ids
            or usable_ids != self._placement_board_ids
            or usable_ids != self._get_capacities().keys()
        )

    def get_replica_speeds(self) -> dict[str, dict[str, float]] | None:
        """Return the speed of each board of each tree node, or None if a node has no board."""
        capacities = self._get_capacities()
        speeds = {
            name: {
                board_id: capacities[board_id].speed
                for board_id in self._placement.get(name, ())
                if board_id in capacities
                and node.model in self._board_states[board_id].loaded_model_ids
            }
            for name, node in self._nodes.items()
        }
        return speeds if all(speeds.values()) else None

    async def update_placement(self) -> None:
        """Place the nodes on the boards that are usable now. Calls must not overlap."""
        unmeasured_ids = self._get_usable_board_ids() - self._get_capacities().keys()
        failed_ids = await self._run_on_boards(self._measure_board, unmeasured_ids)
        while capacities := {
            board_id: capacity
            for board_id, capacity in self._get_capacities().items()
            if board_id not in failed_ids
        }:
            placement = await asyncio.to_thread(
                compute_placement, self.requirements, capacities, self._placement, self.tree.pinned
            )
            incomplete_ids = {
                board_id
                for board_id in capacities
                if self._find_missing_models(placement, board_id)
            }
            load_models = partial(self._load_missing_models, placement)
            failed_ids |= await self._run_on_boards(load_models, incomplete_ids)
            if failed_ids.isdisjoint(capacities):
                self._placement = placement
                self._placement_board_ids = set(capacities)
                return
        problems = [f"{board['name']}: {board['problem']}" for board in self.get_board_reports()]
        if problems:
            raise UnavailableError(f"no board can serve the tree ({'; '.join(problems)})")
        raise UnavailableError(
            "no board in range serves trees; run `opl-cli set tree.serve=true` on some"
        )

    def record_failure(self, board_id: str, cause: SessionClosedError) -> None:
        """Stop using a board. The batches that fail on it together count as one failure."""
        if self._board_states[board_id].capacity:
            self._start_backoff(board_id, cause)

    def record_success(self, board_ids: set[str]) -> None:
        for board_id in board_ids:
            if self._board_states[board_id].capacity:
                self._board_states[board_id].backoff.reset()

    def get_board_reports(self) -> list[TreeBoard]:
        problems, capacities = self._get_present_boards(), self._get_capacities()
        placed_ids = {board_id for replicas in self._placement.values() for board_id in replicas}
        reports = []
        for board_id in problems.keys() | placed_ids:
            report = TreeBoard(
                id=board_id,
                name=self.get_board_name(board_id),
                speed=None,
                memory=None,
                nodes={},
                problem=problems.get(board_id, "it is gone"),
            )
            if capacity := capacities.get(board_id):
                report["speed"] = capacity.speed
                report["memory"] = capacity.memory_bytes
                report["nodes"] = {
                    name: replicas[board_id]
                    for name, replicas in self._placement.items()
                    if board_id in replicas
                }
            elif not report["problem"]:
                report["problem"] = self._board_states[board_id].last_error
            reports.append(report)
        return sorted(reports, key=lambda report: (report["name"], report["id"]))

    def get_board_name(self, board_id: str) -> str:
        """Return the board's last known name, which outlasts its connection."""
        return self._board_names.get(board_id, board_id)

    def _get_present_boards(self) -> dict[str, str]:
        """Return, for each board in range with `tree.serve` on, why it cannot serve or ""."""
        problems = {}
        for peer in self._access.peers.peers.values():
            if peer.profile.serves_trees:
                self._board_names[peer.id] = peer.profile.name
                problems[peer.id] = self._describe_peer_problem(peer)
        local_board = self._access.local_board
        if local_board.is_enabled:
            self._board_names[local_board.node_id] = self._access.node_name
            problems[local_board.node_id] = local_board.refusal_reason
        return problems

    def _describe_peer_problem(self, peer: ConnectedPeer) -> str:
        if peer.id in self._access.blocked_peer_ids:
            return "this node has blocked it"
        if peer.is_bluetooth:
            return "it is in reach over Bluetooth only"
        return "" if peer.profile.accepting else "its guard has paused its work"

    def _get_usable_board_ids(self) -> set[str]:
        now = time.monotonic()
        return {
            board_id
            for board_id, problem in self._get_present_boards().items()
            if not problem
            and self._board_states.setdefault(board_id, _BoardState()).retry_at <= now
        }

    def _get_capacities(self) -> dict[str, BoardCapacity]:
        """Return the capacity of each usable board that has been measured."""
        return {
            board_id: capacity
            for board_id in sorted(self._get_usable_board_ids())
            if (capacity := self._board_states[board_id].capacity)
        }

    def _find_missing_models(self, placement: TreePlacement, board_id: str) -> set[str]:
        model_ids = {
            self._nodes[name].model for name, replicas in placement.items() if board_id in replicas
        }
        return model_ids - self._board_states[board_id].loaded_model_ids

    def _start_backoff(self, board_id: str, cause: SessionClosedError) -> None:
        state = self._board_states[board_id]
        state.capacity = None
        state.last_error = str(cause)
        state.loaded_model_ids.clear()
        # The cause's own delay is not needed: a guard's refusal shows in the board's profile.
        state.retry_at = time.monotonic() + state.backoff.record_failure()

    async def _run_on_boards(
        self, operation: Callable[[str], Awaitable[None]], board_ids: set[str]
    ) -> set[str]:
        """Run `operation` on all `board_ids` at once, and return those on which it failed."""
        failed_ids = set()

        async def run_on_board(board_id: str) -> None:
            try:
                await operation(board_id)
                return
            except BlobDamagedError as error:
                cause = SessionClosedError("disk", f"{CORRUPT_TREE_MESSAGE}: {error}")
            except (OplError, OSError) as error:
                cause = to_session_error(error)
            self._start_backoff(board_id, cause)
            failed_ids.add(board_id)

        await asyncio.gather(*map(run_on_board, board_ids))
        return failed_ids

    async def _measure_board(self, board_id: str) -> None:
        """Time the tree node that computes most for its size, and so is quick to send."""
        async with self._connect_to_board(board_id) as board:
            candidates = [
                node for node in self._nodes.values() if node.memory <= board.memory_bytes
            ]
            if not candidates:
                memory_mebibytes = board.memory_bytes // limits.MEBIBYTE
                detail = f"no tree node fits in the board's {memory_mebibytes} MiB of memory"
                raise SessionClosedError("memory", detail)
            probe_node = max(candidates, key=lambda node: node.seconds / (node.memory + 1))
            seconds_per_sample = await board.load_model(probe_node.model, True)
        reference_seconds = max(probe_node.seconds, _MIN_MEASURED_SECONDS)
        speed = reference_seconds / max(seconds_per_sample, _MIN_MEASURED_SECONDS)
        state = self._board_states[board_id]
        state.capacity = BoardCapacity(speed, board.memory_bytes)
        state.loaded_model_ids = {probe_node.model}

    async def _load_missing_models(self, placement: TreePlacement, board_id: str) -> None:
        async with self._connect_to_board(board_id) as board:
            for model_id in self._find_missing_models(placement, board_id):
                await board.load_model(model_id, False)
                self._board_states[board_id].loaded_model_ids.add(model_id)

    @asynccontextmanager
    async def _connect_to_board(self, board_id: str) -> AsyncIterator[_BoardConnection]:
        local_board = self._access.local_board
        if board_id == local_board.node_id:
            yield _BoardConnection(local_board.memory_budget_bytes, self._load_model_locally)
            return
        async with self._access.relay.open_tree_session(board_id) as (session, session_reply):
            session.activity = "sending a model"
            channel = session.channel

            async def load_model_remotely(model_id: str, is_timed: bool) -> float:
                manifest = await asyncio.to_thread(self._blob_store.read_manifest, model_id)
                await send_model(channel, self._blob_store, manifest)
                await channel.send_message(PrepareModelRequest(timed=is_timed))
                reply, _ = await channel.expect_message(PrepareModelReply, limits.MAX_IDLE_SECONDS)
                return reply.seconds

            yield _BoardConnection(session_reply.memory, load_model_remotely)

    async def _load_model_locally(self, model_id: str, is_timed: bool) -> float:
        local_board = self._access.local_board

        def copy_blobs() -> BlobPin:
            pin = local_board.blob_store.create_pin()
            for digest in (*self._blob_store.read_manifest(model_id).digests, model_id):
                local_board.blob_store.write_blob(self._blob_store.read_blob(digest), pin)
            return pin

        return await local_board.load_model(model_id, await asyncio.to_thread(copy_blobs), is_timed)
