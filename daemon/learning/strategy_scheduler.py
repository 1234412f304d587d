"""When a strategy runs its next iteration, on a real node or a simulated one."""

import asyncio
from collections.abc import Awaitable, Callable

from opl.daemon.learning.peer_backoff import PeerBackoff
from opl.daemon.runtime.concurrency import ChangeNotifier, wait_up_to
from opl.trainers.strategies.interface import StrategyPause

_DEBOUNCE_SECONDS = 0.1  # so that a burst of changes causes one iteration


class StrategyScheduler:
    """Repeats an iteration. A pause ends with a change, its timeout or the end of a backoff."""

    def __init__(self, changed: ChangeNotifier, peer_backoff: PeerBackoff) -> None:
        self._changed = changed
        self._peer_backoff = peer_backoff
        self._settled_until: asyncio.Event | None = None

    @property
    def is_settled(self) -> bool:
        """Whether the strategy has nothing left to learn, and nothing has changed since."""
        return self._settled_until is not None and not self._settled_until.is_set()

    async def run_turns(self, run_iteration: Callable[[], Awaitable[StrategyPause | None]]) -> None:
        """Call `run_iteration` until cancelled."""
        get_time = asyncio.get_running_loop().time
        while True:
            change_event, started_at = self._changed.get_next_event(), get_time()
            pause = await run_iteration()
            if pause is None:
                await asyncio.sleep(0)
                continue
            backoff_seconds = self._peer_backoff.get_seconds_to_next_expiry(started_at, get_time())
            timeouts = [t for t in (pause.timeout_seconds, backoff_seconds) if t is not None]
            self._settled_until = change_event if pause.is_settled else None
            try:
                await wait_up_to(change_event.wait(), min(timeouts, default=None))
            finally:
                self._settled_until = None
            await asyncio.sleep(_DEBOUNCE_SECONDS)
