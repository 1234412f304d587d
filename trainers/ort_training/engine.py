"""The engine that differentiates with `onnxruntime.training`, in a separate Python environment."""

import functools
import math
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from opl.protocol.errors import InvalidInputError
from opl.trainers.core.model import INPUT_NAME, Array, Model, Trunk, Weights
from opl.trainers.engines.extractor import ForwardPass, create_feature_extractor
from opl.trainers.engines.interface import (
    BatchGradient,
    Differentiator,
    FeatureExtractor,
)
from opl.trainers.engines.options import GpuOptions
from opl.trainers.engines.ort import pool_batch_statistics
from opl.trainers.engines.planner import create_memory_limit_error
from opl.trainers.engines.runtime import (
    CPU_PROVIDER,
    FATAL_LOG_SEVERITY,
    create_session_options,
    translate_runtime_errors,
)
from opl.trainers.engines.step import find_frozen_prefix
from opl.trainers.engines.trace import GraphTrace, has_trained_batch_norm, trace_trunk
from opl.trainers.ort_training.loss_graph import LossGraph, build_loss_graph

try:
    from onnxruntime.training import api, onnxblock
except ImportError as error:
    raise InvalidInputError(
        f"the ort-training engine runs only in its own environment: {error}"
    ) from error

# The forward pass, the backward pass, and the intermediate values of a decomposed normalisation.
_ACTIVATION_COPY_COUNT = 4
# The caller's weights, the graph's, the checkpoint's, and the gradient with its two accumulators.
_WEIGHT_COPY_COUNT = 6
_STDERR_DESCRIPTOR = 2


class OrtTrainingEngine:
    """The `Engine` named `ort-training`."""

    provider = CPU_PROVIDER
    gpu_bytes = 0

    def __init__(self, thread_count: int, gpu: GpuOptions, _get_free_bytes: object) -> None:
        if gpu.device == "cuda":
            raise InvalidInputError("engine.device is cuda, but ort-training runs only on the CPU")
        onnxruntime.set_default_logger_severity(FATAL_LOG_SEVERITY)
        self._thread_count = thread_count

    def create_extractor(self, trunk: Trunk) -> FeatureExtractor:
        return create_feature_extractor(trunk, self._thread_count)

    def create_differentiator(
        self,
        model: Model,
        blocks: tuple[str, ...],
        *,
        shared_statistics: bool,
        memory_limit_bytes: int,
    ) -> Differentiator:
        model.validate_trainable(blocks)
        return _OrtTrainingDifferentiator(
            model, blocks, shared_statistics, memory_limit_bytes, self._thread_count
        )


class _OrtTrainingDifferentiator:
    """Runs a batch's micro-batches in sequence, and averages their gradients."""

    def __init__(
        self,
        model: Model,
        blocks: tuple[str, ...],
        shared_statistics: bool,
        memory_limit_bytes: int,
        thread_count: int,
    ) -> None:
        self._weights = model.weights
        self._trained_names = model.get_trained_weight_names(blocks)
        prefix = find_frozen_prefix(model.trunk, self._trained_names)
        self.has_prefix = prefix.node_count > 0
        self._get_prefix_pass = functools.cache(
            lambda: ForwardPass(model.trunk, prefix.output_names, thread_count)
        )

        trace = trace_trunk(model.trunk, 1)
        sample_bytes = _estimate_sample_bytes(trace, self._trained_names)
        weight_bytes = _WEIGHT_COPY_COUNT * sum(value.nbytes for value in self._weights.values())
        if weight_bytes + sample_bytes > memory_limit_bytes:
            raise create_memory_limit_error(weight_bytes + sample_bytes, memory_limit_bytes)
        self._max_micro_batch_size = (memory_limit_bytes - weight_bytes) // sample_bytes
        has_batch_norm = has_trained_batch_norm(trace, self._trained_names)
        self._uses_batch_statistics = has_batch_norm and not shared_statistics

        @functools.lru_cache(maxsize=2)  # the sizes of a batch's micro-batches differ by at most 1
        def get_module(size: int) -> _OrtTrainingModule:
            graph = build_loss_graph(
                model, self._trained_names, prefix, size, shared_statistics=shared_statistics
            )
            return _OrtTrainingModule(graph, self._trained_names, thread_count)

        self._get_module = get_module

    def compute_prefix(self, inputs: Array) -> tuple[Array, ...]:
        return self._get_prefix_pass()(inputs) if self.has_prefix else (inputs,)

    def get_min_normalisation_batch_size(self, batch_size: int) -> int:
        if not self._uses_batch_statistics:
            return batch_size
        return batch_size // self._count_micro_batches(batch_size)

    def compute_gradient(
        self, weights: Weights, prefix_outputs: tuple[Array, ...], targets: Array
    ) -> BatchGradient:
        weights = {**self._weights, **weights}
        batch_size = len(targets)
        micro_batches = np.array_split(np.arange(batch_size), self._count_micro_batches(batch_size))
        gradients = {name: np.zeros_like(weights[name]) for name in self._trained_names}
        loss = 0.0
        micro_batch_statistics = []
        for rows in micro_batches:
            with translate_runtime_errors():
                result = self._get_module(len(rows)).compute_gradient(
                    weights, [output[rows] for output in prefix_outputs], targets[rows]
                )
            fraction = len(rows) / batch_size
            loss += fraction * result.loss
            micro_batch_statistics.append(list(result.statistics.values()))
            for name, gradient in gradients.items():
                gradient += fraction * result.gradients[name]
        statistics = pool_batch_statistics(
            list(result.statistics), micro_batch_statistics, [len(rows) for rows in micro_batches]
        )
        return BatchGradient(loss, gradients, statistics)

    def _count_micro_batches(self, batch_size: int) -> int:
        return math.ceil(batch_size / self._max_micro_batch_size)


def _estimate_sample_bytes(trace: GraphTrace, trained_names: tuple[str, ...]) -> int:
    """Return the memory for one sample's activations that depend on a trained weight."""
    input_dependent_names = trace.graph.find_downstream_tensors([INPUT_NAME])
    activation_names = input_dependent_names & trace.graph.find_downstream_tensors(trained_names)
    activation_bytes = sum(trace[name].nbytes for name in activation_names if name in trace.tensors)
    return 1 + _ACTIVATION_COPY_COUNT * activation_bytes


class _IdentityTrainingBlock(onnxblock.TrainingBlock):  # type: ignore[misc]
    """A block that adds no forward nodes, for a graph that already outputs its loss."""

    def build(self, *output_names: str) -> tuple[str, ...]:
        return output_names


class _OrtTrainingModule:
    """A training module for batches of one size."""

    def __init__(self, graph: LossGraph, trained_names: tuple[str, ...], thread_count: int) -> None:
        self._trained_names = trained_names
        self._input_weight_names = graph.input_weight_names
        self._statistic_names = graph.statistic_names
        with tempfile.TemporaryDirectory() as directory:
            model_path = Path(directory, "training.onnx")
            checkpoint_path = Path(directory, "checkpoint")
            block = _IdentityTrainingBlock()
            # The block deletes this file afterwards. The default is in the working directory.
            block.temp_onnx_file_path = str(Path(directory, "block.onnx"))
            for name in trained_names:
                block.requires_grad(name)
            # The graph builder logs every pass to standard error, whatever the log level.
            with onnxblock.base(graph.model), _suppress_stderr():
                block(*(output.name for output in graph.model.graph.output))
                onnx.save(block.to_model_proto()[0], model_path)
            onnxblock.save_checkpoint(block.parameters(), checkpoint_path)
            self._state = api.CheckpointState.load_checkpoint(checkpoint_path)
            self._module = api.Module(
                model_path, self._state, session_options=create_session_options(thread_count)
            )

    def compute_gradient(
        self, weights: Weights, prefix_outputs: list[Array], targets: Array
    ) -> BatchGradient:
        parameters = self._state.parameters
        for name in self._trained_names:
            parameters[name] = np.ascontiguousarray(weights[name])
        self._module.lazy_reset_grad()
        input_weights = (np.ascontiguousarray(weights[name]) for name in self._input_weight_names)
        outputs = self._module(*prefix_outputs, *input_weights, targets.astype(np.int64))
        # A module with a single output returns it without a tuple.
        loss, *moments = outputs if self._statistic_names else (outputs,)
        gradients = {name: parameters[name].grad for name in self._trained_names}
        statistics = dict(zip(self._statistic_names, map(np.copy, moments), strict=True))
        return BatchGradient(float(loss), gradients, statistics)


@contextmanager
def _suppress_stderr() -> Iterator[None]:
    """Discard everything that the process writes to standard error, including native code."""
    saved_descriptor = os.dup(_STDERR_DESCRIPTOR)
    try:
        with Path(os.devnull).open("wb") as null_device:
            os.dup2(null_device.fileno(), _STDERR_DESCRIPTOR)
        yield
    finally:
        os.dup2(saved_descriptor, _STDERR_DESCRIPTOR)
        os.close(saved_descriptor)
