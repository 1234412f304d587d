"""ONNX Runtime sessions, configured for a board that also runs other programs."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import onnxruntime as ort

from opl.protocol.errors import InvalidInputError
from opl.protocol.limits import MEBIBYTE
from opl.trainers.core.model import Array

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
FATAL_LOG_SEVERITY = 4  # ONNX Runtime's log level. Less severe errors are raised as exceptions.

# Freed buffers coalesce only within one region of the arena. A region's pages become resident when
# they are used, but its index, 1/32 of its size, is resident at once.
_INITIAL_ARENA_BYTES = 32 * MEBIBYTE


class OrtSession:
    """An inference session on the CPU that allocates from the process's shared arena."""

    def __init__(
        self,
        model: bytes,
        thread_count: int,
        *,
        optimise: bool,
        memory_bytes: int = 0,
        is_memory_constrained: bool = False,
        external_initializers: Mapping[str, Array] | None = None,
    ) -> None:
        """Load `model`. Without `optimise`, its operators run unchanged, in the order written.

        `memory_bytes` is what the concurrent runs require, and may be omitted if it is small.
        `is_memory_constrained` means that little more is available. `external_initializers` has
        the values of the constants that `model` declares as external.
        """
        _register_shared_arena()
        options = create_session_options(thread_count)
        configure_shared_arena(options, optimise=optimise)
        # A memory pattern puts later runs in one block, which must fit in the region of the first
        # run. That block can be 1.5 times the size that the run requires.
        options.enable_mem_pattern = (
            memory_bytes < _INITIAL_ARENA_BYTES and not is_memory_constrained
        )
        with translate_runtime_errors():
            self._external_values = add_external_initializers(options, external_initializers or {})
            self._session = ort.InferenceSession(
                model, options, [CPU_PROVIDER], enable_fallback=False
            )
        self._input_names = [info.name for info in self._session.get_inputs()]
        self._output_names = [info.name for info in self._session.get_outputs()]

    def run(self, feeds: Mapping[str, Array]) -> list[Array]:
        """Compute all outputs. Entries of `feeds` that the graph does not use are ignored."""
        inputs = {name: np.asarray(feeds[name]) for name in self._input_names}
        with translate_runtime_errors():
            outputs: list[Array] = self._session.run(self._output_names, inputs)
        return outputs


def create_session_options(thread_count: int) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = FATAL_LOG_SEVERITY
    options.intra_op_num_threads = thread_count
    # Threads may spin between the operators of one run, and sleep as soon as it ends.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def configure_shared_arena(options: ort.SessionOptions, *, optimise: bool) -> None:
    """Use the process's arena. Without `optimise`, run the operators as they are written."""
    options.add_session_config_entry("session.use_env_allocators", "1")
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        # Memory reuse retains dead buffers for a later output of the same size. Without it,
        # each output gets the most recently freed memory, which is still in the CPU cache.
        options.enable_mem_reuse = False
        options.add_session_config_entry("session.disable_prepacking", "1")


def add_external_initializers(
    options: ort.SessionOptions, initializers: Mapping[str, Array]
) -> list[ort.OrtValue]:
    """Return values that must outlive the session, since ONNX Runtime may not copy them."""
    values = [
        ort.OrtValue.ortvalue_from_numpy(np.ascontiguousarray(value))
        for value in initializers.values()
    ]
    if values:
        options.add_external_initializers(list(initializers), values)
    return values


@functools.cache
def _register_shared_arena() -> None:
    """Register one arena for all sessions, or each would retain the memory of its largest run."""
    allocator_type = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    memory_info = ort.OrtMemoryInfo("Cpu", allocator_type, 0, ort.OrtMemType.DEFAULT)
    arena_config = ort.OrtArenaCfg({"initial_chunk_size_bytes": _INITIAL_ARENA_BYTES})
    ort.create_and_register_allocator(memory_info, arena_config)


@contextmanager
def translate_runtime_errors() -> Iterator[None]:
    """Raise ONNX Runtime's errors as an `InvalidInputError` with a one-line message."""
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors share no narrower base class
        cause = str(error).strip().partition("\n")[0]
        raise InvalidInputError(f"ONNX Runtime cannot run this model: {cause}") from error
