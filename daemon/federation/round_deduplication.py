"""Ensures that a node's samples count only once in each round of a server.

The settings give a node one route to the server at a time: as a client, or through one edge. This
module covers a change of route, or a restart, in the middle of a round.
"""

import asyncio
from typing import Literal, TypeAlias

from opl.daemon.federation.tasks import FederatedTask
from opl.daemon.storage.node_store import NodeStore
from opl.protocol.errors import UnavailableError
from opl.protocol.session import SLOT_RETRY_SECONDS
from opl.protocol.shards import compute_digest
from opl.trainers.core.state_key import StateKey

RoundPhase: TypeAlias = Literal["train", "evaluate"]

# The ID of the client or edge through which the node has counted, by round ID, oldest first.
CLAIMS_KEY = StateKey("claims", dict[str, str], {})

_MAX_STORED_CLAIMS = 8


async def compute_round_id(task: FederatedTask, phase: RoundPhase) -> str:
    """Return an ID that is equal on all the clients that received the message of `task`."""
    round_key: object = task.config.get("server-round")
    if not round_key:
        trunk, head = task.model.trunk, task.model.head
        round_key = await asyncio.to_thread(
            lambda: (trunk.digest, compute_digest(head.weight.tobytes()))
        )
    return compute_digest(repr((phase, task.run_id, round_key)).encode())


class RoundDeduplicator:
    """The stored claims on the latest rounds."""

    def __init__(self, store: NodeStore) -> None:
        """Blocks, to read the stored claims."""
        self._store = store
        self._claims = store.get_state(CLAIMS_KEY)

    async def claim_round(self, round_id: str, claimant_id: str) -> None:
        """Assign the round to `claimant_id`. Raise `UnavailableError` if another node has it."""
        if round_id not in self._claims:
            claims = [*self._claims.items(), (round_id, claimant_id)]
            self._claims = dict(claims[-_MAX_STORED_CLAIMS:])
            await asyncio.to_thread(self._store.set_state, CLAIMS_KEY, self._claims)
        elif self._claims[round_id] != claimant_id:
            raise UnavailableError(
                f"the node has already counted in round {round_id!r:.80}, through another node",
                "full",
                SLOT_RETRY_SECONDS,
            )
