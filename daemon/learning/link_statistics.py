"""Measured link speeds and contact durations, from which a learner predicts both."""

import math
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass

from cachetools import FIFOCache

from opl.trainers.strategies.interface import LinkEstimate

_DEFAULT_BLUETOOTH_BYTES_PER_SECOND = 5000.0
_MIN_TRANSFER_BYTES = 4096  # a smaller transfer measures only the latency
_MIN_MEASURED_SECONDS = 0.5  # of transfers, before a speed is used
_HALF_LIFE_SECONDS = 5.0  # of further transfers, after which earlier ones count half
_SPEED_TTL_SECONDS = 3600.0  # after this, a link that was too slow to use is tried again
_MAX_CONTACTS_PER_PEER = 8
_MAX_PEERS = 200


@dataclass(frozen=True)
class _TransferAverage:
    """Exponentially weighted sums over one link's transfers."""

    byte_count: float = 0.0
    seconds: float = 0.0
    updated_at: float = -math.inf


class LinkStatistics:
    """Statistics by peer ID. Only `contacts` is worth storing, as a speed is soon measured."""

    def __init__(self, contacts: Mapping[str, list[float]] | None = None) -> None:
        # The durations of each peer's latest contacts, in seconds.
        self.contacts: FIFOCache[str, list[float]] = FIFOCache(_MAX_PEERS)
        self.contacts.update(contacts or {})
        self.contact_starts: Mapping[str, float] = {}  # of the peers in range
        # By peer ID, and whether the link is Bluetooth.
        self._transfers: FIFOCache[tuple[str, bool], _TransferAverage] = FIFOCache(_MAX_PEERS)
        self._latest_durations: list[float] | None = None  # cached until a contact ends

    def estimate_link(self, peer_id: str, is_radio: bool, now: float) -> LinkEstimate:
        speed = self._estimate_speed(peer_id, is_radio, now)
        return LinkEstimate(speed, self._estimate_remaining_seconds(peer_id, now), is_radio)

    def record_transfer(
        self, peer_id: str, is_radio: bool, byte_count: int, seconds: float, now: float
    ) -> None:
        if byte_count < _MIN_TRANSFER_BYTES or seconds <= 0:
            return
        average = self._transfers.pop((peer_id, is_radio), _TransferAverage())
        is_fresh = now - average.updated_at < _SPEED_TTL_SECONDS
        decay = 0.5 ** (seconds / _HALF_LIFE_SECONDS) if is_fresh else 0.0
        self._transfers[peer_id, is_radio] = _TransferAverage(
            decay * average.byte_count + byte_count, decay * average.seconds + seconds, now
        )

    def record_contacts(self, contact_starts: Mapping[str, float], now: float) -> None:
        """Take the start time of each current contact. Every other contact ends at `now`."""
        for peer_id, started_at in self.contact_starts.items():
            if contact_starts.get(peer_id) != started_at:
                durations = [*self.contacts.pop(peer_id, []), round(now - started_at, 1)]
                self.contacts[peer_id] = durations[-_MAX_CONTACTS_PER_PEER:]
                self._latest_durations = None
        self.contact_starts = dict(contact_starts)

    def _estimate_speed(self, peer_id: str, is_radio: bool, now: float) -> float:
        average = self._transfers.get((peer_id, is_radio), _TransferAverage())
        is_fresh = now - average.updated_at < _SPEED_TTL_SECONDS
        if is_fresh and average.seconds >= _MIN_MEASURED_SECONDS:
            return average.byte_count / average.seconds
        return _DEFAULT_BLUETOOTH_BYTES_PER_SECOND if is_radio else math.inf

    def _estimate_remaining_seconds(self, peer_id: str, now: float) -> float:
        """Use the median of the past contacts that outlasted the current one.

        For a new peer, each other peer's latest contact stands in for its past.
        """
        elapsed_seconds = now - self.contact_starts.get(peer_id, now)
        if peer_id in self.contacts:
            durations = sorted(self.contacts[peer_id])
        else:
            durations = self._get_latest_durations()
        shorter_count = bisect_right(durations, elapsed_seconds)
        if shorter_count == len(durations):
            return math.inf
        return durations[(shorter_count + len(durations) - 1) // 2] - elapsed_seconds

    def _get_latest_durations(self) -> list[float]:
        if self._latest_durations is None:
            self._latest_durations = sorted(durations[-1] for durations in self.contacts.values())
        return self._latest_durations
