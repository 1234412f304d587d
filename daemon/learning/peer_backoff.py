"""When a learner may ask a holder again after a refusal or a failed session."""

import random
from collections.abc import Hashable
from dataclasses import dataclass

from opl.protocol.errors import CloseReason, SessionClosedError

_MIN_DELAY_SECONDS = 0.2
_MAX_TRANSIENT_DELAY_SECONDS = 30.0
_INITIAL_PERSISTENT_DELAY_SECONDS = 60.0
_MAX_PERSISTENT_DELAY_SECONDS = 3600.0
_MAX_DOUBLINGS = 20
_MAX_JITTER_FACTOR = 1.25  # so that learners that were refused together do not return together
_EXPIRED_ENTRY_TTL_SECONDS = 120.0  # within which one more failure doubles the delay
# An early retry would change nothing, so learning goes on as if the holder were absent.
_PERSISTENT_REASONS = ("unsupported", "fault", "nothing_to_offer", "blocked")
# The holder queues the learner for a slot, and a longer delay would lose that position.
_QUEUED_REASONS = ("full", "yield")


@dataclass(frozen=True)
class PeerBackoffEntry:
    reason: CloseReason
    detail: str  # not the error itself, whose traceback would keep a whole session alive
    expires_at: float
    holder_state: Hashable  # the entry lapses when this changes, as with a restart or new data
    repeat_count: int  # of earlier consecutive failures for the same reason

    @property
    def is_persistent(self) -> bool:
        return self.reason in _PERSISTENT_REASONS


class PeerBackoff:
    """Exponential backoff with jitter, by holder ID."""

    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        self._entries: dict[str, PeerBackoffEntry] = {}

    def get_active_entry(
        self, holder_id: str, holder_state: Hashable, now: float
    ) -> PeerBackoffEntry | None:
        entry = self._entries.get(holder_id)
        if entry and entry.holder_state == holder_state and now < entry.expires_at:
            return entry
        return None

    def get_seconds_to_next_expiry(self, active_at: float, now: float) -> float | None:
        """Return the time to the first expiry among the entries that were active at `active_at`."""
        expiry_times = (entry.expires_at for entry in self._entries.values())
        return min((at - now for at in expiry_times if at > active_at), default=None)

    def clear_entries(self) -> None:
        self._entries.clear()

    def record_success(self, holder_id: str) -> None:
        self._entries.pop(holder_id, None)

    def record_failure(
        self, holder_id: str, holder_state: Hashable, error: SessionClosedError, now: float
    ) -> bool:
        """Start a delay, and return False if `error` repeats the reason of the previous one."""
        self._entries = {
            key: entry
            for key, entry in self._entries.items()
            if now < entry.expires_at + _EXPIRED_ENTRY_TTL_SECONDS
        }
        previous = self._entries.get(holder_id)
        repeat_count = 0
        if previous and previous.reason == error.reason:
            repeat_count = previous.repeat_count + 1
        delay_seconds = _compute_delay(error, repeat_count)
        expires_at = now + delay_seconds * self._rng.uniform(1, _MAX_JITTER_FACTOR)
        self._entries[holder_id] = PeerBackoffEntry(
            error.reason, str(error), expires_at, holder_state, repeat_count
        )
        return repeat_count == 0


def _compute_delay(error: SessionClosedError, repeat_count: int) -> float:
    growth = 2.0 ** min(repeat_count, _MAX_DOUBLINGS)
    if error.reason in _PERSISTENT_REASONS:
        return min(_INITIAL_PERSISTENT_DELAY_SECONDS * growth, _MAX_PERSISTENT_DELAY_SECONDS)
    if error.reason in _QUEUED_REASONS:
        return max(error.retry_after_seconds, _MIN_DELAY_SECONDS)
    delay_seconds = min(_MIN_DELAY_SECONDS * growth, _MAX_TRANSIENT_DELAY_SECONDS)
    return max(error.retry_after_seconds, delay_seconds)
