"""Measures what training costs this board, for the edge or server that selects clients."""

import asyncio
import time
from collections.abc import Awaitable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from opl.daemon.runtime.concurrency import cancel_tasks
from opl.daemon.worker.client import WorkerClient
from opl.hwprobe.energy import EnergyMeter

_ResultT = TypeVar("_ResultT")

_MEMORY_SAMPLE_INTERVAL_SECONDS = 0.25


@dataclass(frozen=True)
class TrainingResourceUsage:
    duration_seconds: float
    peak_memory_bytes: int  # of the worker process
    joules: float | None  # of the whole board, if it has a power monitor


class ResourceUsageMeter:
    """Measures operations that run on `worker`."""

    def __init__(self, worker: WorkerClient, sysfs_root: Path) -> None:
        self._worker = worker
        self._sysfs_root = sysfs_root

    async def measure_operation(
        self, operation: Awaitable[_ResultT]
    ) -> tuple[_ResultT, TrainingResourceUsage]:
        started_at = time.monotonic()
        peak_bytes = 0
        task = asyncio.ensure_future(operation)
        try:
            with EnergyMeter(self._sysfs_root) as energy_meter:
                while not task.done():
                    await asyncio.wait([task], timeout=_MEMORY_SAMPLE_INTERVAL_SECONDS)
                    peak_bytes = max(peak_bytes, self._worker.get_usage().resident_bytes)
                duration_seconds = time.monotonic() - started_at
                usage = TrainingResourceUsage(duration_seconds, peak_bytes, energy_meter.joules)
                return task.result(), usage
        finally:
            await cancel_tasks([task])
