"""The choice of the next node to connect to over Bluetooth.

A controller holds only a few connections, and they share its airtime.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from cachetools import TTLCache

from opl.daemon.runtime.backoff import Backoff
from opl.protocol.advert import BluetoothAdvert, shorten_node_id
from opl.protocol.identity import FleetParameters
from opl.trainers.strategies.options import LearningOptions

# The node with the greater ID waits this long, so that two learners do not connect to each other.
_TIE_BREAK_SECONDS = 2.0
_INITIAL_RETRY_SECONDS = 0.5
_MAX_RETRY_SECONDS = 30.0
_HISTORY_TTL_SECONDS = 3600.0
_MAX_HISTORY_COUNT = 1024


@dataclass
class _AttemptHistory:
    """The outcome of the connections to one node."""

    last_attempt_at: float = 0.0
    next_attempt_at: float = 0.0
    backoff: Backoff = field(
        default_factory=lambda: Backoff(_INITIAL_RETRY_SECONDS, _MAX_RETRY_SECONDS)
    )


class BluetoothPeerSelector:
    """Filters and ranks adverts. Each decision calls `get_learning_options` again."""

    def __init__(
        self,
        fleet: FleetParameters,
        node_id: str,
        get_learning_options: Callable[[], LearningOptions],
        blocked_peer_ids: Collection[str],
        get_revoked_ids: Callable[[], Collection[str]] = tuple,
    ) -> None:
        self._get_revoked_ids = get_revoked_ids
        self.get_learning_options = get_learning_options
        self._fleet = fleet
        self._own_short_id = shorten_node_id(node_id)
        self._blocked_short_ids = set(map(shorten_node_id, blocked_peer_ids))
        self._histories: TTLCache[str, _AttemptHistory] = TTLCache(  # by short ID
            _MAX_HISTORY_COUNT, _HISTORY_TTL_SECONDS
        )

    def get_skip_reason(self, advert: BluetoothAdvert) -> str:
        """Return why a connection to the node of `advert` is of no use, or "" if it is useful."""
        if not advert.belongs_to_fleet(self._fleet):
            return "another fleet"
        if advert.short_id in self._blocked_short_ids:
            return "listed in network.blocked"
        if any(node_id.startswith(advert.short_id) for node_id in self._get_revoked_ids()):
            return "revoked"
        if not self.get_learning_options().enabled:
            return "not needed, since learning.enabled is off"
        if not self._score_advert(advert):
            return "advertises no label in this node's goal"
        return "" if advert.accepting else "not accepting sessions"

    def select_next_peer(
        self, discovery_times: Mapping[BluetoothAdvert, float], now: float
    ) -> BluetoothAdvert | None:
        """Return the due advert whose node was tried least recently. Goal coverage breaks ties."""
        due_adverts = [
            advert
            for advert, discovered_at in discovery_times.items()
            if not self.get_skip_reason(advert) and now >= self._get_due_time(advert, discovered_at)
        ]
        return min(due_adverts, key=self._rank_advert, default=None)

    def record_attempt(self, short_id: str, has_succeeded: bool, now: float) -> None:
        """Record the end of a connection, or of an attempt that failed."""
        history = self._get_history(short_id)
        if has_succeeded:
            history.backoff.reset()
        history.last_attempt_at = now
        history.next_attempt_at = now + history.backoff.record_failure()
        self._histories[short_id] = history

    def _get_history(self, short_id: str) -> _AttemptHistory:
        return self._histories.get(short_id) or _AttemptHistory()

    def _get_due_time(self, advert: BluetoothAdvert, discovered_at: float) -> float:
        delay_seconds = _TIE_BREAK_SECONDS if advert.short_id < self._own_short_id else 0.0
        next_attempt_at = self._get_history(advert.short_id).next_attempt_at
        return max(discovered_at + delay_seconds, next_attempt_at)

    def _rank_advert(self, advert: BluetoothAdvert) -> tuple[float, int]:
        return self._get_history(advert.short_id).last_attempt_at, -self._score_advert(advert)

    def _score_advert(self, advert: BluetoothAdvert) -> int:
        return advert.score_goal_coverage(self._fleet, self.get_learning_options().goal)
