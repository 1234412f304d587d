"""Exponential backoff, and the retry loop that uses it."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

_ResultT = TypeVar("_ResultT")


class Backoff:
    """A delay that doubles with each consecutive failure, up to `max_seconds`."""

    def __init__(self, initial_seconds: float, max_seconds: float) -> None:
        self.max_seconds = max_seconds
        self._initial_seconds = initial_seconds
        self._last_delay_seconds = 0.0

    @property
    def is_failing(self) -> bool:
        """Whether a failure has been recorded since the last reset."""
        return self._last_delay_seconds > 0

    def record_failure(self) -> float:
        """Return the seconds to wait before the next attempt."""
        delay_seconds = max(2 * self._last_delay_seconds, self._initial_seconds)
        self._last_delay_seconds = min(delay_seconds, self.max_seconds)
        return self._last_delay_seconds

    def reset(self) -> None:
        self._last_delay_seconds = 0.0


async def retry_with_backoff(
    operation: Callable[[], Awaitable[_ResultT]],
    backoff: Backoff,
    on_error: Callable[[Exception], Awaitable[None]],
) -> _ResultT:
    """Call `operation` until it returns, and return its result.

    Each exception goes to `on_error`, which may raise to end the retries. An attempt that ran for
    longer than the longest delay before it failed starts a new series of delays.
    """
    get_time = asyncio.get_running_loop().time
    while True:
        started_at = get_time()
        try:
            return await operation()
        except Exception as error:
            if get_time() - started_at > backoff.max_seconds:
                backoff.reset()
            await on_error(error)
        await asyncio.sleep(backoff.record_failure())
