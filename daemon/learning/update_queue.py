"""Requests to change the served model, which run one at a time in the learner's loop."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias, TypeVar

from opl.protocol.errors import DamagedDataError, OplError, UnavailableError
from opl.trainers.strategies.promotion import ModelPromoter

_ResultT = TypeVar("_ResultT")
_Request: TypeAlias = tuple[Callable[[ModelPromoter], Awaitable[Any]], asyncio.Future[Any]]


class UpdateQueue:
    """An `UpdateTask` that runs submitted functions. Its owner lists it, and closes it on exit."""

    def __init__(self, wake_learner: Callable[[], object]) -> None:
        self._wake_learner = wake_learner
        self._requests: deque[_Request] = deque()
        self._is_closed = False

    async def submit_update(
        self, update: Callable[[ModelPromoter], Awaitable[_ResultT]]
    ) -> _ResultT:
        """Run `update` once no summary is being fetched, and return its result.

        Cancelling the call withdraws an update that has not started. `UnavailableError` means
        that the queue was closed or the learner was interrupted.
        """
        if self._is_closed:
            raise _create_interrupted_error()
        result: asyncio.Future[_ResultT] = asyncio.get_running_loop().create_future()
        self._requests.append((update, result))
        self._wake_learner()
        return await result

    async def run_if_due(self, promoter: ModelPromoter) -> bool:
        if not self._requests or promoter.summary_fetcher.pending_holders:
            return False
        update, result = self._requests.popleft()
        if result.cancelled():
            return True
        try:
            value = await update(promoter)
        except Exception as error:
            _set_error(result, error)
            if isinstance(error, DamagedDataError) or not isinstance(error, OplError):
                raise  # these need recovery as well as an answer
        except asyncio.CancelledError:
            _set_error(result, _create_interrupted_error())
            raise
        else:
            if not result.done():
                result.set_result(value)
        return True

    def close(self) -> None:
        """Fail the waiting requests, and all later ones."""
        self._is_closed = True
        while self._requests:
            _, result = self._requests.popleft()
            _set_error(result, _create_interrupted_error())


def _set_error(result: asyncio.Future[Any], error: Exception) -> None:
    if not result.done():
        result.set_exception(error)


def _create_interrupted_error() -> UnavailableError:
    return UnavailableError("the node stopped or reloaded before the model was updated; try again")
