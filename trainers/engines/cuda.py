"""ONNX Runtime sessions on a GPU.

Activations share one bounded arena. Weights, inputs and outputs are allocated outside it, so that
they cannot fragment it.
"""

import functools
import math
import threading
import weakref
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort
from onnx import helper

from opl.protocol.errors import InvalidInputError
from opl.protocol.limits import MEBIBYTE
from opl.trainers.core.model import Array
from opl.trainers.engines.runtime import (
    CPU_PROVIDER,
    CUDA_PROVIDER,
    add_external_initializers,
    configure_shared_arena,
    create_session_options,
    translate_runtime_errors,
)

# An unmeasured allowance for the memory of CUDA, cuBLAS and cuDNN themselves.
CUDA_LIBRARY_BYTES = 768 * MEBIBYTE

_DEVICE_TYPE = "cuda"
_ALIGNMENT_BYTES = 256  # as of cudaMalloc

_PROVIDER_OPTIONS = {
    "use_tf32": "0",  # TF32 keeps 10 bits of each mantissa
    "cudnn_conv_algo_search": "HEURISTIC",  # an exhaustive search needs a large workspace
    "cudnn_conv_use_max_workspace": "0",
}

# The probe is a convolution, because cuDNN is not loaded until the first one runs.
_PROBE_MODEL = """<ir_version: 9, opset_import: ["": 17]>
trial (float[1, 1, 2, 2] x) => (float[1, 1, 1, 1] y) { y = Conv(x, x) }"""


class CudaDevice:
    """The process's GPU. Nothing is loaded or allocated before `start`."""

    def __init__(self) -> None:
        self.arena_bytes = 0
        self.sessions: weakref.WeakSet[CudaSession] = weakref.WeakSet()
        self._start_error_message = ""

    @property
    def allocated_bytes(self) -> int:
        """The arena, and the weights, inputs and outputs of the live sessions."""
        return self.arena_bytes + sum(session.allocated_bytes for session in self.sessions)

    def create_arena(self, arena_bytes: int) -> None:
        """Allocate the arena, unless it exists. Raise `InvalidInputError` if CUDA does not work.

        A GPU build lists CUDA even where its libraries or the driver are missing.
        """
        if self.arena_bytes:
            return
        if not has_cuda_provider():
            raise InvalidInputError(
                f"ONNX Runtime {ort.__version__} has no CUDA provider; install onnxruntime-gpu"
            )
        if self._start_error_message:  # an arena cannot be registered twice
            raise InvalidInputError(self._start_error_message)
        try:
            self._create_arena(arena_bytes)
        except InvalidInputError as error:
            self._start_error_message = str(error)
            raise
        self.arena_bytes = arena_bytes

    def _create_arena(self, arena_bytes: int) -> None:
        allocator_type = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR
        memory_info = ort.OrtMemoryInfo("Cuda", allocator_type, 0, ort.OrtMemType.DEFAULT)
        # One region of the full size, because freed buffers coalesce only within a region.
        arena_config = ort.OrtArenaCfg(
            {
                "max_mem": arena_bytes,
                "initial_chunk_size_bytes": arena_bytes,
                "arena_extend_strategy": 0,
            }
        )
        with translate_runtime_errors():
            ort.create_and_register_allocator_v2(CUDA_PROVIDER, memory_info, {}, arena_config)
        probe = CudaSession(onnx.parser.parse_model(_PROBE_MODEL), optimise=False)
        probe.run({"x": np.ones((1, 1, 2, 2), np.float32)})


@functools.cache
def get_cuda_device() -> CudaDevice:
    return CudaDevice()


def has_cuda_provider() -> bool:
    return CUDA_PROVIDER in ort.get_available_providers()


def _create_cuda_session_options(*, optimise: bool) -> ort.SessionOptions:
    options = create_session_options(1)
    configure_shared_arena(options, optimise=optimise)
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    options.enable_mem_pattern = False  # its block can be larger than the planner's estimate
    return options


class _InputBuffer:
    """Graph inputs that share one device buffer, so that one copy uploads them all."""

    def __init__(self, inputs: Sequence[onnx.ValueInfoProto], binding: ort.IOBinding) -> None:
        self._fields: dict[str, tuple[np.dtype[np.generic], tuple[int, ...], int]] = {}
        self.size_bytes = 0
        for info in inputs:
            dtype, shape = _get_static_type(info)
            self._fields[info.name] = dtype, shape, self.size_bytes
            block_count = dtype.itemsize * math.prod(shape) // _ALIGNMENT_BYTES + 1
            self.size_bytes += block_count * _ALIGNMENT_BYTES
        zeros = np.zeros(max(self.size_bytes, 1), np.uint8)
        self._device_value = ort.OrtValue.ortvalue_from_numpy(zeros, _DEVICE_TYPE, 0)
        address = self._device_value.data_ptr()
        for name, (dtype, shape, offset) in self._fields.items():
            binding.bind_input(name, _DEVICE_TYPE, 0, dtype.type, shape, address + offset)

    def upload_feeds(self, feeds: Mapping[str, Array]) -> None:
        host_buffer = np.empty(max(self.size_bytes, 1), np.uint8)
        for name, (dtype, shape, offset) in self._fields.items():
            np.ndarray(shape, dtype, host_buffer, offset)[...] = feeds[name]
        self._device_value.update_inplace(host_buffer)


def _bind_output(info: onnx.ValueInfoProto, binding: ort.IOBinding) -> ort.OrtValue:
    dtype, shape = _get_static_type(info)
    value = ort.OrtValue.ortvalue_from_shape_and_type(shape, dtype.type, _DEVICE_TYPE, 0)
    binding.bind_ortvalue_output(info.name, value)
    return value


def _get_static_type(info: onnx.ValueInfoProto) -> tuple[np.dtype[np.generic], tuple[int, ...]]:
    tensor_type = info.type.tensor_type
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(tensor_type.elem_type))
    return dtype, tuple(dimension.dim_value for dimension in tensor_type.shape.dim)


class CudaSession:
    """A session on the GPU, for a model whose inputs and outputs have fixed shapes."""

    def __init__(
        self,
        model: onnx.ModelProto,
        *,
        optimise: bool,
        frozen_names: Collection[str] = (),
        external_initializers: Mapping[str, Array] | None = None,
    ) -> None:
        """Load `model`.

        The inputs in `frozen_names` stay on the device for as long as `run` is given the same
        array objects, which must not be modified.
        """
        inputs = model.graph.input
        initializers = external_initializers or {}
        self._frozen_names = [info.name for info in inputs if info.name in frozen_names]
        self._uploaded_references: list[weakref.ref[Array]] = []
        self._lock = threading.Lock()  # all runs use the same buffers
        options = _create_cuda_session_options(optimise=optimise)
        providers = [(CUDA_PROVIDER, _PROVIDER_OPTIONS), CPU_PROVIDER]
        with translate_runtime_errors():
            self._external_values = add_external_initializers(options, initializers)
            self._session = ort.InferenceSession(
                model.SerializeToString(), options, providers, enable_fallback=False
            )
            self._session.disable_fallback()  # releases before 1.23 ignore `enable_fallback`
            if CUDA_PROVIDER not in self._session.get_providers():
                raise RuntimeError(f"{CUDA_PROVIDER} did not load")
            self._binding = self._session.io_binding()
            self._frozen_buffer = _InputBuffer(
                [info for info in inputs if info.name in frozen_names], self._binding
            )
            self._variable_buffer = _InputBuffer(
                [info for info in inputs if info.name not in frozen_names], self._binding
            )
            self._outputs = [_bind_output(info, self._binding) for info in model.graph.output]
        self.allocated_bytes: int = (
            model.ByteSize()
            + sum(value.nbytes for value in initializers.values())
            + self._frozen_buffer.size_bytes
            + self._variable_buffer.size_bytes
            + sum(
                dtype.itemsize * math.prod(shape)
                for dtype, shape in map(_get_static_type, model.graph.output)
            )
        )
        get_cuda_device().sessions.add(self)

    def run(self, feeds: Mapping[str, Array]) -> list[Array]:
        """Compute all outputs. Entries of `feeds` that the graph does not use are ignored."""
        frozen_values = [feeds[name] for name in self._frozen_names]
        with self._lock, translate_runtime_errors():
            uploaded_ids = [id(reference()) for reference in self._uploaded_references]
            if uploaded_ids != list(map(id, frozen_values)):
                self._frozen_buffer.upload_feeds(feeds)
                self._uploaded_references = list(map(weakref.ref, frozen_values))
            self._variable_buffer.upload_feeds(feeds)
            self._session.run_with_iobinding(self._binding)
            outputs: list[Array] = self._binding.copy_outputs_to_cpu()
        return outputs
