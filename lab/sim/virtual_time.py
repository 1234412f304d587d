"""A deterministic event loop whose clock jumps to the next timer instead of waiting for it."""

import asyncio
import itertools
import math
import selectors
from collections.abc import Callable, Coroutine
from contextlib import closing
from typing import Any, TypeVar

_ResultT = TypeVar("_ResultT")


def run_in_virtual_time(main: Coroutine[Any, Any, _ResultT]) -> _ResultT:
    """Run `main` from time 0. Work that is sent to a thread runs inline, and takes no time."""
    with closing(_VirtualTimeLoop()) as loop:
        return loop.run_until_complete(main)


class _VirtualTimeSelector(selectors.SelectSelector):
    """Advances `now` by each timeout, instead of blocking."""

    now = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None:
            raise RuntimeError("deadlock: every task of the simulation is waiting for another")
        # Without the extra step, rounding would keep a timer from coming due after some months.
        self.now = math.nextafter(self.now + timeout, math.inf)
        return []


class _NumberedTask(asyncio.Task[Any]):
    """Hashes by creation order, so that the sets from `asyncio.wait` have a repeatable order."""

    def __init__(self, number: int, coroutine: Any, **options: Any) -> None:
        self._number = number
        super().__init__(coroutine, **options)

    def __hash__(self) -> int:
        return self._number


class _VirtualTimeLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._time_selector = _VirtualTimeSelector()
        super().__init__(self._time_selector)
        task_numbers = itertools.count()
        self.set_task_factory(
            lambda loop, coroutine, **options: _NumberedTask(
                next(task_numbers), coroutine, loop=loop, **options
            )
        )

    def time(self) -> float:
        return self._time_selector.now

    def run_in_executor(  # type: ignore[override]
        self, executor: object, func: Callable[..., _ResultT], *args: Any
    ) -> asyncio.Future[_ResultT]:
        future: asyncio.Future[_ResultT] = self.create_future()
        try:
            future.set_result(func(*args))
        except Exception as error:
            future.set_exception(error)
        return future
