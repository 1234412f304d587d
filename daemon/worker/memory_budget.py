"""The division of a worker's memory budget among models, long jobs and the current batch."""

import math
from collections.abc import Callable

from opl.protocol.limits import MEBIBYTE
from opl.trainers.core.model import Model

IDLE_WORKER_BYTES = 80 * MEBIBYTE  # with its libraries loaded, and no model

_BATCH_FRACTION = 2 / 3  # of the free memory; messages in transit and cached results get the rest


class WorkerMemoryBudget:
    """Allows up to a third for loaded models, a third for long jobs, and the rest for a batch."""

    def __init__(self, get_budget_bytes: Callable[[], int]) -> None:
        self.model_bytes = 0  # of the models that are kept loaded
        self.reserved_bytes = 0  # by long jobs in progress
        self._get_budget_bytes = get_budget_bytes

    @property
    def is_model_share_exceeded(self) -> bool:
        return self.model_bytes > self._share_bytes

    def can_reserve(self, size_bytes: int) -> bool:
        """Return whether a long job may start. It always may if no other is in progress."""
        if size_bytes == 0 or self.reserved_bytes == 0:
            return True
        return self.reserved_bytes + size_bytes <= self._share_bytes

    def require_capacity(self, size_bytes: int) -> None:
        """Raise if `size_bytes` exceed the whole budget."""
        if size_bytes > self._usable_bytes:
            from opl.trainers.engines.planner import create_memory_limit_error

            raise create_memory_limit_error(size_bytes, self._usable_bytes)

    def get_batch_bytes(self) -> int:
        """Round down to a power of √2, because each new value plans the training step again."""
        free_bytes = self._usable_bytes - self.model_bytes - self.reserved_bytes
        batch_bytes = max(free_bytes * _BATCH_FRACTION, MEBIBYTE)
        return int(2 ** (math.floor(2 * math.log2(batch_bytes)) / 2))

    @property
    def _usable_bytes(self) -> int:
        return self._get_budget_bytes() - IDLE_WORKER_BYTES

    @property
    def _share_bytes(self) -> int:
        return max(0, self._usable_bytes) // 3


def count_weight_bytes(model: Model) -> int:
    return sum(weight.nbytes for weight in model.weights.values())
