"""Bounds the memory of the request bodies that the control API holds at one time."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from opl.daemon.runtime.allocator import release_free_memory
from opl.daemon.runtime.concurrency import wait_up_to
from opl.protocol.errors import UnavailableError
from opl.protocol.limits import MEBIBYTE
from opl.trainers.data.limits import MAX_SAMPLE_BYTES

# The daemon and a worker each hold up to three copies of a body.
_MAX_BODY_MEMORY_DIVISOR = 8
_BUDGET_MEMORY_DIVISOR = 16
_MAX_EXEMPT_BYTES = MEBIBYTE  # small requests never wait behind large ones
_WAIT_TIMEOUT_SECONDS = 20.0


class BodyBudget:
    """Admits requests in order of arrival. The body of a waiting one stays with its client."""

    def __init__(self, total_memory_bytes: int) -> None:
        self.max_body_bytes = min(MAX_SAMPLE_BYTES, total_memory_bytes // _MAX_BODY_MEMORY_DIVISOR)
        self._budget_bytes = min(MAX_SAMPLE_BYTES, total_memory_bytes // _BUDGET_MEMORY_DIVISOR)
        self._requests: deque[tuple[int, asyncio.Event]] = deque()  # sizes, and admissions
        self._uncollected_bytes = 0

    @asynccontextmanager
    async def reserve_bytes(self, size_bytes: int) -> AsyncIterator[None]:
        """Wait until a body of `size_bytes` fits. One that exceeds the budget runs alone."""
        if size_bytes <= _MAX_EXEMPT_BYTES:
            yield
            return
        admitted = asyncio.Event()
        self._requests.append((size_bytes, admitted))
        try:
            self._admit_requests()
            await wait_up_to(admitted.wait(), _WAIT_TIMEOUT_SECONDS)
            if not admitted.is_set():
                raise UnavailableError(
                    f"a body of {size_bytes} bytes waited {_WAIT_TIMEOUT_SECONDS:g} s for the"
                    " memory that other requests hold; send fewer or smaller samples at a time"
                )
            yield
        finally:
            self._requests.remove((size_bytes, admitted))
            # A failed or cancelled request leaves its body in a reference cycle.
            asyncio.get_running_loop().call_soon(self._collect_and_admit, size_bytes)

    def _collect_and_admit(self, released_bytes: int) -> None:
        self._uncollected_bytes += released_bytes
        if self._uncollected_bytes > self._budget_bytes // 2:
            self._uncollected_bytes = 0
            release_free_memory()
        self._admit_requests()

    def _admit_requests(self) -> None:
        total_bytes = 0
        for index, (size_bytes, admitted) in enumerate(self._requests):
            total_bytes += size_bytes
            if index and total_bytes > self._budget_bytes:
                return
            admitted.set()
