"""The tree role's jobs in the worker: tree nodes are validated, cached, timed and run."""

import math
import time
from functools import cache
from typing import NamedTuple

from cachetools import Cache, LRUCache

from opl.daemon.runtime.allocator import release_free_memory
from opl.daemon.tree.jobs import KeepAliveJob, LoadTreeNodeJob, RunTreeBatchJob
from opl.daemon.worker.executor import JobExecutor
from opl.protocol.errors import UnavailableError
from opl.protocol.limits import MEBIBYTE
from opl.trainers.core.resumable import Resumable
from opl.trainers.models.validation import validate_trunk
from opl.trainers.tree.runner import (
    TIMING_BATCH_SIZE,
    TreeNodeRunner,
    deduplicate_weights,
    estimate_node_memory,
)

# A timing ends at either limit, so that it spans several periods of a CPU quota or a duty cycle.
_TIMING_CPU_SECONDS = 0.15
_TIMING_WALL_SECONDS = 1.5
_MEMORY_RETRY_SECONDS = 15.0


def handle_job(
    executor: JobExecutor, job: KeepAliveJob | LoadTreeNodeJob | RunTreeBatchJob, payload: bytes
) -> Resumable[tuple[float | None, bytes]]:
    if isinstance(job, KeepAliveJob):
        return None, b""
    runner = _get_runner_cache(executor).get_runner(job.model_id, job.memory_budget_bytes)
    if isinstance(job, RunTreeBatchJob):
        output = yield from runner.run_batch(payload, job.sample_count, job.is_root, job.branches)
        return None, output
    runner.run_dummy_batch(TIMING_BATCH_SIZE)
    seconds_per_sample = (yield from _measure_seconds_per_sample(runner)) if job.is_timed else 0.0
    return seconds_per_sample, b""


class _LoadedRunner(NamedTuple):
    runner: TreeNodeRunner
    size_bytes: int


class _RunnerCache:
    """The loaded tree nodes. The least recently used are unloaded to stay within a budget."""

    def __init__(self, executor: JobExecutor) -> None:
        self._executor = executor
        self._entries: LRUCache[str, _LoadedRunner] = LRUCache(
            math.inf, getsizeof=lambda entry: entry.size_bytes
        )

    def get_runner(self, model_id: str, budget_bytes: int) -> TreeNodeRunner:
        if model_id not in self._entries:
            self._entries[model_id] = self._load_runner(model_id, budget_bytes)
            release_free_memory()  # creating the session leaves a copy of the weights behind
        return self._entries[model_id].runner

    def _load_runner(self, model_id: str, budget_bytes: int) -> _LoadedRunner:
        blob_store = self._executor.blob_store
        _require_memory(blob_store.read_manifest(model_id).size_bytes, budget_bytes)
        model = blob_store.read_model(model_id)
        validate_trunk(model.trunk)
        size_bytes = estimate_node_memory(model)
        _require_memory(size_bytes, budget_bytes)
        while self._entries.currsize + size_bytes > budget_bytes:
            self._entries.popitem()
        # `LRUCache.values` would count as a use of every entry.
        loaded_runners = [Cache.__getitem__(self._entries, key).runner for key in self._entries]
        model = deduplicate_weights(model, loaded_runners)
        release_free_memory()  # so does reading the model
        runner = TreeNodeRunner(self._executor.engine, model, loaded_runners)
        return _LoadedRunner(runner, size_bytes)


@cache
def _get_runner_cache(executor: JobExecutor) -> _RunnerCache:
    return _RunnerCache(executor)


def _require_memory(size_bytes: int, budget_bytes: int) -> None:
    if size_bytes > budget_bytes:
        message = (
            f"a tree node needs {size_bytes // MEBIBYTE} MiB, "
            f"and the board has {budget_bytes // MEBIBYTE} MiB for tree nodes"
        )
        raise UnavailableError(message, "memory", _MEMORY_RETRY_SECONDS)


def _measure_seconds_per_sample(runner: TreeNodeRunner) -> Resumable[float]:
    yield 0.0
    started_at, cpu_time_at_start = time.monotonic(), time.thread_time()
    sample_count = 0
    while (
        time.thread_time() - cpu_time_at_start < _TIMING_CPU_SECONDS
        and time.monotonic() - started_at < _TIMING_WALL_SECONDS
    ):
        runner.run_dummy_batch(TIMING_BATCH_SIZE)
        sample_count += TIMING_BATCH_SIZE
        yield 0.0
    return (time.monotonic() - started_at) / max(sample_count, 1)
