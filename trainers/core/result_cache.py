"""Caches of computed results, which a neighbour shares between the learners that it serves."""

from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

from cachetools import LRUCache

from opl.protocol.limits import MEBIBYTE
from opl.trainers.core.model import Array
from opl.trainers.core.resumable import Resumable
from opl.trainers.core.summary import Summary

_ResultT = TypeVar("_ResultT")

# A learner requests a summary once, so only learners that arrive at about the same time share one.
_SUMMARY_CACHE_BYTES = 4 * MEBIBYTE
_FEATURE_CACHE_BYTES = 20 * MEBIBYTE
_ENTRY_OVERHEAD_BYTES = 1024


class ResultCache(Generic[_ResultT]):
    """An LRU cache of up to `max_bytes`. A result larger than that evicts all others."""

    def __init__(self, max_bytes: int, get_arrays: Callable[[_ResultT], Iterable[Array]]) -> None:
        def compute_entry_bytes(result: _ResultT) -> int:
            array_bytes = sum(array.nbytes for array in get_arrays(result))
            return min(max_bytes, _ENTRY_OVERHEAD_BYTES + array_bytes)

        self._results: LRUCache[Hashable, _ResultT] = LRUCache(max_bytes, compute_entry_bytes)
        self._pending_keys: set[Hashable] = set()
        self._last_entry_bytes = 0.0

    def get_or_compute(
        self, key: Hashable, compute: Callable[[], Resumable[_ResultT]]
    ) -> Resumable[_ResultT]:
        """Return the result for `key`. Concurrent callers wait for a single run of `compute`."""
        while key in self._pending_keys:
            yield 0.0
        results = self._results
        if key not in results:
            self._pending_keys.add(key)
            # Evict before computing, because the computation needs memory too.
            while results and results.currsize + self._last_entry_bytes > results.maxsize:
                results.popitem()
            try:
                results[key] = yield from compute()
                self._last_entry_bytes = results.getsizeof(results[key])
            finally:
                self._pending_keys.remove(key)
        return results[key]


class RequestCaches:
    """The caches that all request handlers of one worker share."""

    def __init__(
        self, summary_bytes: int = _SUMMARY_CACHE_BYTES, feature_bytes: int = _FEATURE_CACHE_BYTES
    ) -> None:
        self.summaries = ResultCache[Summary](
            summary_bytes, lambda summary: (summary.means, summary.scatter)
        )
        self.held_out_features = ResultCache[dict[str, Array]](feature_bytes, dict.values)
