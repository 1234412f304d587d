"""Which holders a learner may use, by the outcome of its sessions with them.

The daemon's learner context and the simulator's share these rules.
"""

import random
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import NamedTuple

from opl.daemon.learning.peer_backoff import PeerBackoff, PeerBackoffEntry
from opl.protocol.errors import SessionClosedError
from opl.trainers.data.inventory import Inventory
from opl.trainers.strategies.interface import LOCAL_HOLDER_ID, DataHolder


class SessionFailureEvent(NamedTuple):
    """The arguments of `LearnerStore.record_event` for a failed session."""

    event: str
    detail: str
    peer: str


class HolderTracker:
    """Applies `peer_backoff` to the holders in range."""

    def __init__(
        self,
        node_id: str,
        rng: random.Random,
        get_time: Callable[[], float],
        get_holder_state: Callable[[str], Hashable] = lambda _: None,
    ) -> None:
        """A holder's backoff ends early when the result of `get_holder_state` for it changes."""
        self.peer_backoff = PeerBackoff(rng)
        self._node_id = node_id
        self._get_time = get_time
        self._get_holder_state = get_holder_state

    def get_backoff_entry(self, holder_id: str) -> PeerBackoffEntry | None:
        holder_state = self._get_holder_state(holder_id)
        return self.peer_backoff.get_active_entry(holder_id, holder_state, self._get_time())

    def select_usable_holders(
        self, inventory: Inventory, peers: Iterable[DataHolder]
    ) -> list[DataHolder]:
        """Return the node itself and `peers`.

        A holder in a transient backoff is marked unavailable, and one in a persistent backoff is
        left out.
        """
        local_holder = DataHolder(
            id=LOCAL_HOLDER_ID,
            node_id=self._node_id,
            name="this node",
            labels=inventory.labels,
            data_version=inventory.version,
            is_available=True,
            has_data_source=bool(inventory.version or inventory.problem),
            removal_token=inventory.removal_token,
            private_labels=frozenset(inventory.labels.keys() - inventory.shared.keys()),
        )
        holders = []
        for holder in (local_holder, *peers):
            if (entry := self.get_backoff_entry(holder.id)) is None:
                holders.append(holder)
            elif not entry.is_persistent:
                holders.append(replace(holder, is_available=False))
        return holders

    def record_session_end(
        self, holder: DataHolder, error: SessionClosedError | None, *, was_accepted: bool
    ) -> SessionFailureEvent | None:
        """Update the backoff, and return a history event for a failure that is not a repeat."""
        if error is None:
            self.peer_backoff.record_success(holder.id)
            return None
        holder_state = self._get_holder_state(holder.id)
        if not self.peer_backoff.record_failure(holder.id, holder_state, error, self._get_time()):
            return None
        event = "interrupted" if was_accepted else "refused"
        detail = f"{error.reason}: {error}"
        if error.retry_after_seconds:
            detail += f"; retry in {error.retry_after_seconds:.3g} s"
        return SessionFailureEvent(
            "fault" if error.reason == "fault" else event, detail, holder.name
        )
