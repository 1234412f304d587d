"""Tunes the garbage collector and glibc, which would both retain memory after a burst of work."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager

_libc = ctypes.CDLL(None)

# Parameters of mallopt, from <malloc.h>.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8

_MMAP_THRESHOLD_BYTES = 1 << 20


@contextmanager
def suspend_gc_for_imports() -> Iterator[None]:
    """Disable garbage collection in the block, then exempt all live objects from it.

    Imports create many objects and little garbage. Collections take an eighth of start-up time.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def freeze_gc_and_limit_arenas() -> None:
    """Exempt all live objects from garbage collection, and make all threads share one arena.

    Call this after the libraries are imported, and before any thread starts.
    """
    gc.collect()
    gc.freeze()  # later collections skip the libraries, and take a millisecond
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_ARENA_MAX, 1)  # the top of a thread's own arena is never released


def lower_mmap_threshold() -> None:
    """Allocate large blocks with mmap, so that freeing one returns its memory to the kernel.

    On the heap, a burst of summaries would cause permanent fragmentation.
    """
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
        _libc.mallopt(_M_TRIM_THRESHOLD, 2 * _MMAP_THRESHOLD_BYTES)


def release_free_memory() -> None:
    """Collect garbage, and return the heap's free pages to the kernel."""
    gc.collect()  # a closed connection is a reference cycle that holds its buffers
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
