"""Long computations as generators, which their caller can interleave, throttle or cancel."""

from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

_ResultT = TypeVar("_ResultT")

# Yields its progress, from 0 to 1, and returns its result.
Resumable: TypeAlias = Generator[float, None, _ResultT]


def run_to_completion(
    computation: Resumable[_ResultT], on_progress: Callable[[float], object] = lambda _: None
) -> _ResultT:
    """Run `computation` without pausing, and return its result."""
    try:
        while True:
            on_progress(next(computation))
    except StopIteration as stop:
        result: _ResultT = stop.value
        return result
