"""Forward passes through frozen layers, left as plain operators for ONNX Runtime to optimise."""

from collections.abc import Sequence

import numpy as np
from onnx import helper

from opl.protocol.limits import MEBIBYTE
from opl.trainers.core.model import FEATURES_NAME, INPUT_NAME, Array, Trunk
from opl.trainers.engines.cuda import CudaSession, get_cuda_device
from opl.trainers.engines.graph import parse_graph
from opl.trainers.engines.interface import FeatureExtractor
from opl.trainers.engines.planner import MAX_FORWARD_MEMORY_BYTES, create_memory_limit_error
from opl.trainers.engines.runtime import OrtSession
from opl.trainers.engines.symbolic.operand import DType, Shape
from opl.trainers.engines.symbolic.program import SymbolicProgram
from opl.trainers.engines.trace import trace_trunk

# The activations of one run. A larger micro-batch is no faster, and misses the CPU cache.
_TARGET_WORKING_SET_BYTES = 4 * MEBIBYTE
_MAX_MICRO_BATCH_SIZE = 256
_MAX_CUDA_MICRO_BATCH_SIZE = 32


def _trace_forward_pass(
    trunk: Trunk, output_names: Sequence[str]
) -> tuple[list[tuple[Shape, DType]], SymbolicProgram]:
    """Return the type of one row of each output, and the program for one sample."""
    trace = trace_trunk(trunk, 1)
    outputs = [trace[name] for name in output_names]
    program = SymbolicProgram(outputs)
    required_bytes = program.estimate_working_set_bytes()
    if required_bytes > MAX_FORWARD_MEMORY_BYTES:
        raise create_memory_limit_error(required_bytes, MAX_FORWARD_MEMORY_BYTES)
    return [(output.shape[1:], output.dtype) for output in outputs], program


class ForwardPass:
    """Computes the tensors `output_names` of a trunk, one micro-batch at a time."""

    def __init__(self, trunk: Trunk, output_names: Sequence[str], thread_count: int) -> None:
        self._output_row_types, program = _trace_forward_pass(trunk, output_names)

        # A pretrained text encoder masks its padding, so trimming it does not change the features.
        architecture = trunk.architecture
        masks_padding = architecture.pretrained and architecture.recipe.kind == "text"
        self._should_trim_padding = masks_padding and list(output_names) == [FEATURES_NAME]
        max_size = 1 if self._should_trim_padding else _MAX_MICRO_BATCH_SIZE
        target_size = _TARGET_WORKING_SET_BYTES // program.compute_peak_bytes()
        self._micro_batch_size = min(max(target_size, 1), max_size)

        model, external_weights = parse_graph(trunk.graph).build_inference_model(
            output_names, trunk.weights
        )
        self._session = OrtSession(
            model.SerializeToString(),
            thread_count,
            optimise=True,
            external_initializers=external_weights,
        )

    def __call__(self, inputs: Array) -> tuple[Array, ...]:
        outputs = [
            np.empty((len(inputs), *shape), dtype) for shape, dtype in self._output_row_types
        ]
        for start in range(0, len(inputs), self._micro_batch_size):
            rows = slice(start, start + self._micro_batch_size)
            micro_batch = inputs[rows]
            if self._should_trim_padding:
                token_count = len(np.trim_zeros(micro_batch[0], "b"))
                micro_batch = micro_batch[:, : max(1, token_count)]
            results = self._session.run({INPUT_NAME: micro_batch})
            for output, result in zip(outputs, results, strict=True):
                output[rows] = result
        return tuple(outputs)


class CudaForwardPass:
    """A `ForwardPass` on the GPU.

    A session's buffers and cuDNN's plans have fixed shapes, so there is one session for single
    samples and one for full micro-batches. A shorter micro-batch is padded.
    """

    def __init__(self, trunk: Trunk, output_names: Sequence[str]) -> None:
        self._trunk = trunk
        self._output_names = output_names
        self._output_row_types, program = _trace_forward_pass(trunk, output_names)
        max_size = get_cuda_device().arena_bytes // program.estimate_working_set_bytes()
        # A power of two divides the usual batch sizes.
        self._micro_batch_size = min(
            1 << max(max_size.bit_length() - 1, 0), _MAX_CUDA_MICRO_BATCH_SIZE
        )
        self._sessions: dict[int, CudaSession] = {}  # by batch size

    def __call__(self, inputs: Array) -> tuple[Array, ...]:
        outputs = [
            np.empty((len(inputs), *shape), dtype) for shape, dtype in self._output_row_types
        ]
        size = 1 if len(inputs) == 1 else self._micro_batch_size
        for start in range(0, len(inputs), size):
            if size not in self._sessions:
                self._sessions[size] = self._create_session(size)
            micro_batch = inputs[start : start + size]
            row_count = len(micro_batch)
            if row_count < size:
                micro_batch = micro_batch[np.arange(size) % row_count]
            results = self._sessions[size].run({INPUT_NAME: micro_batch})
            for output, result in zip(outputs, results, strict=True):
                output[start : start + size] = result[:row_count]
        return tuple(outputs)

    def _create_session(self, batch_size: int) -> CudaSession:
        graph = parse_graph(self._trunk.graph)
        model, weights = graph.build_inference_model(self._output_names, self._trunk.weights)
        input_shape = (batch_size, *self._trunk.architecture.recipe.shape)
        model.graph.input[0].type.CopyFrom(
            helper.make_tensor_type_proto(graph.inputs[INPUT_NAME].elem_type, input_shape)
        )
        for info, (shape, dtype) in zip(model.graph.output, self._output_row_types, strict=True):
            element_type = helper.np_dtype_to_tensor_dtype(dtype)
            info.type.CopyFrom(helper.make_tensor_type_proto(element_type, (batch_size, *shape)))
        return CudaSession(model, optimise=True, external_initializers=weights)


def create_feature_extractor(trunk: Trunk, thread_count: int) -> FeatureExtractor:
    forward_pass = ForwardPass(trunk, [FEATURES_NAME], thread_count)
    return lambda inputs: forward_pass(inputs)[0]
