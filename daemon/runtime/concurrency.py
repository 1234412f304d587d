"""Change notifications, timeouts and task lifetimes for the daemon's event loop.

A task is cancelled once and may then await its clean-up, which aiohttp, bleak and zeroconf rely on.
That rules out anyio, whose cancel scopes also cancel every `await` in a `finally` block.
"""

import asyncio
import sys
from collections.abc import Awaitable, Coroutine, Iterable
from contextlib import suppress
from typing import Any, TypeVar
from weakref import ref

if sys.version_info >= (3, 11):
    from asyncio import timeout
else:
    from taskgroup import timeout

_ResultT = TypeVar("_ResultT")


class ChangeNotifier:
    """Wakes the tasks that follow one piece of state.

    Call `get_next_event` before reading the state, then wait on the event, and no change is
    missed. A notifier that is built from `sources` also fires whenever one of them does.
    """

    def __init__(self, *sources: "ChangeNotifier") -> None:
        self._event = asyncio.Event()
        self._dependents: tuple[ref[ChangeNotifier], ...] = ()  # replaced whole, from any thread
        for source in sources:
            source.forward_to(self)

    def get_next_event(self) -> asyncio.Event:
        """Return an event that the next notification sets."""
        return self._event

    def notify_all(self) -> None:
        self._event.set()
        self._event = asyncio.Event()
        for reference in self._dependents:
            if dependent := reference():
                dependent.notify_all()

    def forward_to(self, dependent: "ChangeNotifier") -> None:
        """Fire `dependent` with each notification, for as long as something else refers to it."""
        self._dependents = (*(r for r in self._dependents if r()), ref(dependent))


class BackgroundTasks:
    """Tasks that start at any time while their owner runs, and are cancelled when it closes."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_closed = False

    def start_task(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        if self._is_closed:
            task.cancel()

    async def close(self) -> None:
        self._is_closed = True
        await cancel_tasks(self._tasks)


async def await_with_timeout(
    awaitable: Awaitable[_ResultT], timeout_seconds: float | None
) -> _ResultT:
    """Await `awaitable`, or raise the built-in `TimeoutError` after `timeout_seconds`.

    `asyncio.wait_for` can swallow a cancellation before Python 3.12.
    """
    async with timeout(timeout_seconds):
        return await awaitable


async def wait_up_to(awaitable: Awaitable[object], timeout_seconds: float | None) -> None:
    """Return when `awaitable` is done or `timeout_seconds` have passed, whichever is first."""
    with suppress(TimeoutError):
        await await_with_timeout(awaitable, timeout_seconds)


async def run_concurrently(*coroutines: Coroutine[Any, Any, None]) -> None:
    """Run `coroutines` until all return, one raises or the caller is cancelled.

    The others are then cancelled and awaited. Unlike `asyncio.TaskGroup`, this raises the first
    exception itself, and an exception during clean-up never replaces the caller's cancellation.
    """
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
        for task in done:
            task.result()
    finally:
        await cancel_tasks(tasks)


async def cancel_tasks(tasks: Iterable[asyncio.Future[Any]]) -> None:
    """Cancel `tasks`, wait for their clean-up, and discard their results and exceptions."""
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await await_to_completion(asyncio.gather(*tasks, return_exceptions=True))


async def await_shielded(awaitable: Awaitable[_ResultT]) -> _ResultT:
    """Await `awaitable`, which continues if the caller is cancelled.

    From Python 3.14, `asyncio.shield` then logs its exception, even if another waiter handles it.
    """
    future = asyncio.ensure_future(awaitable)
    if not future.done():
        await asyncio.wait([future])
    return future.result()


async def await_to_completion(awaitable: Awaitable[_ResultT]) -> _ResultT:
    """Await `awaitable`. A cancellation does not reach it, and is raised once it is done."""
    future = asyncio.ensure_future(awaitable)
    try:
        return await await_shielded(future)
    except asyncio.CancelledError:
        while not future.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([future])
        raise
