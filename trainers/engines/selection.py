"""Selects where each computation runs, by timing the alternatives on the caller's own data."""

import logging
import math
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import TypeVar

import numpy as np
from cachetools import LRUCache

from opl.protocol.errors import InvalidInputError
from opl.trainers.core.model import Array

_logger = logging.getLogger("opl")

ResultT = TypeVar("ResultT")

# Starting CUDA takes seconds and much memory, so a computation must first use this much time.
_MIN_CPU_SECONDS = 2.0
# The first run may load and compile, so the shortest of several counts.
_TIMED_RUN_COUNT = 3
_MIN_SPEEDUP = 1.1  # over an earlier target; a smaller difference may be noise
# Against the CPU's result. It detects a faulty kernel, and allows for ReLUs that rounding flips.
_MAX_RELATIVE_ERROR = 0.03
_MAX_SELECTION_COUNT = 64


class Target(Enum):
    """A device, and the form of the graph that it runs."""

    CPU = "cpu"
    CUDA = "cuda"
    CUDA_NATIVE_CONVOLUTIONS = "cuda with native convolutions"


@dataclass
class _Selection:
    target: Target | None = None  # None until the targets are compared
    cpu_total_seconds: float = 0.0


class TargetSelector:
    """Runs each computation on its fastest target, and remembers which that is."""

    def __init__(
        self, start_gpu: Callable[[], None], read_clock: Callable[[], float] = time.perf_counter
    ) -> None:
        """`start_gpu` raises `InvalidInputError` if the GPU cannot be used."""
        self.has_selected_gpu = False
        self._start_gpu = start_gpu
        self._read_clock = read_clock
        self._selections: LRUCache[Hashable, _Selection] = LRUCache(_MAX_SELECTION_COUNT)

    def run_on_fastest(
        self,
        key: Hashable,
        targets: Sequence[Target],
        compute: Callable[[Target], ResultT],
        release: Callable[[Target], object],
        flatten: Callable[[ResultT], Array],
    ) -> ResultT:
        """Return `compute(target)` for the fastest of `targets`. Equal `key`s share a selection.

        `compute` may be called several times. `release` frees what it cached for a slower target.
        If `targets` has the CPU, that comes first. It takes over when the GPU fails, or gives
        another result, which `flatten` converts to a vector for the comparison.
        """
        selection = self._selections.setdefault(key, _Selection())
        has_cpu = Target.CPU in targets
        if selection.target is None:
            if has_cpu and selection.cpu_total_seconds < _MIN_CPU_SECONDS:
                result, seconds = self._run_timed(compute, Target.CPU)
                selection.cpu_total_seconds += seconds
                return result
            selection.target = self._find_fastest(targets, compute, release, flatten)
            self.has_selected_gpu |= selection.target is not Target.CPU
        if has_cpu and selection.target is not Target.CPU:
            try:
                return compute(selection.target)
            except InvalidInputError as error:
                _logger.warning("the GPU is not used: %s", error)
                release(selection.target)
                selection.target = Target.CPU
        return compute(selection.target)

    def _find_fastest(
        self,
        targets: Sequence[Target],
        compute: Callable[[Target], ResultT],
        release: Callable[[Target], object],
        flatten: Callable[[ResultT], Array],
    ) -> Target:
        """Time `targets` on the same data. If all fail, raise the last one's error."""
        if len(targets) == 1:
            return targets[0]
        fastest, fastest_seconds = None, math.inf
        expected = None
        for target in targets:
            try:
                if target is not Target.CPU:
                    self._start_gpu()
                runs = [self._run_timed(compute, target) for _ in range(_TIMED_RUN_COUNT)]
                seconds = min(run_seconds for _, run_seconds in runs)
                first, last = flatten(runs[0][0]), flatten(runs[-1][0])
                del runs
                if target is Target.CPU and _is_close(first, last):  # not so with dropout
                    expected = last
                elif expected is not None and not _is_close(last, expected):
                    raise InvalidInputError("its result differs from the CPU's")
            except InvalidInputError as error:
                if target is Target.CPU or (fastest is None and target is targets[-1]):
                    raise
                _logger.warning("%s is not used: %s", target.value, error)
                continue
            if _MIN_SPEEDUP * seconds < fastest_seconds:
                fastest, fastest_seconds = target, seconds
        assert fastest is not None
        for target in targets:
            if target is not fastest:
                release(target)
        return fastest

    def _run_timed(
        self, compute: Callable[[Target], ResultT], target: Target
    ) -> tuple[ResultT, float]:
        started_at = self._read_clock()
        result = compute(target)
        return result, self._read_clock() - started_at


def _is_close(actual: Array, expected: Array) -> bool:
    error = np.linalg.norm(actual - expected)
    return bool(error <= _MAX_RELATIVE_ERROR * np.linalg.norm(expected))
