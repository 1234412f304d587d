"""Estimates memory from a graph's shapes, and splits batches into micro-batches that fit."""

import functools
import math
from dataclasses import dataclass

import onnx

from opl.protocol.errors import InvalidInputError
from opl.protocol.limits import MEBIBYTE
from opl.trainers.core.model import INPUT_NAME, Model, Trunk
from opl.trainers.core.weight_vector import WeightLayout
from opl.trainers.engines.cuda import CudaSession, get_cuda_device
from opl.trainers.engines.rules import NATIVE_CONVOLUTION_RULES, RULES
from opl.trainers.engines.runtime import OrtSession
from opl.trainers.engines.selection import Target
from opl.trainers.engines.step import build_step_graph, find_frozen_prefix
from opl.trainers.engines.symbolic.program import SymbolicProgram
from opl.trainers.engines.trace import has_trained_batch_norm, trace_trunk

# If one sample's forward pass takes more than this, even deriving its backward pass is too costly.
MAX_FORWARD_MEMORY_BYTES = 1 << 30

# While a session loads: the caller's weights, and their serialised, parsed and packed copies.
_INFERENCE_WEIGHT_COPY_COUNT = 4
# The activations of one micro-batch, summed over all layers. Within this size, each layer's data
# stays in a core's cache.
_TARGET_ACTIVATION_BYTES = 5 * MEBIBYTE
# Each micro-batch has a fixed overhead: transforming the weights, accumulating their gradients and
# starting every operator. It is negligible when the activations are this many times larger.
_AMORTISATION_FACTOR = 8
# The time to start one operator, as the bytes of activations that take as long to compute.
_OPERATOR_OVERHEAD_BYTES = 12_000


def estimate_forward_memory(trunk: Trunk, batch_size: int) -> int:
    """Return the bytes required to compute the features of `batch_size` samples at once."""
    program = SymbolicProgram([trace_trunk(trunk, batch_size).get_features()])
    weight_bytes = sum(value.nbytes for value in trunk.weights.values())
    return program.estimate_working_set_bytes() + _INFERENCE_WEIGHT_COPY_COUNT * weight_bytes


def estimate_training_memory(model: Model, blocks: tuple[str, ...], batch_size: int) -> int:
    """Return the bytes required to differentiate `batch_size` samples at once.

    For a `batch_size` of 1, this is the lowest memory limit under which `blocks` can be trained.
    """
    forward_bytes = estimate_forward_memory(model.trunk, 1)
    if forward_bytes > MAX_FORWARD_MEMORY_BYTES:
        return forward_bytes * batch_size
    prefix = find_frozen_prefix(model.trunk, model.get_trained_weight_names(blocks))
    step = build_step_graph(model, blocks, prefix, batch_size, shared_statistics=False)
    prefix_bytes = forward_bytes if prefix.node_count else 0
    return max(step.memory_bytes + prefix_bytes, forward_bytes)


def create_memory_limit_error(required_bytes: int, limit_bytes: int) -> InvalidInputError:
    """Return the error for a model of which not even one sample fits in `limit_bytes`."""
    return InvalidInputError(
        f"the model needs {math.ceil(required_bytes / MEBIBYTE):,} MiB of memory "
        f"for a single sample, and {max(limit_bytes, 0) // MEBIBYTE:,} MiB is the limit"
    )


@dataclass(frozen=True)
class MicroBatchPlan:
    """How one batch is split."""

    micro_batch_sizes: tuple[int, ...]
    parallel_count: int  # micro-batches that run at a time, each on its share of the threads
    is_memory_constrained: bool  # whether they take more than half of the memory limit


@dataclass(frozen=True)
class CompiledStep:
    """A session that runs a `StepGraph`."""

    session: OrtSession | CudaSession
    statistics_layout: WeightLayout


class MicroBatchPlanner:
    """Plans and compiles the training steps of a model, and caches both.

    Only the shapes of `model` are used, so a planner serves every model with that graph and head
    size.
    """

    def __init__(
        self,
        model: Model,
        blocks: tuple[str, ...],
        shared_statistics: bool,
        target: Target,
        thread_count: int,
    ) -> None:
        self._target = target
        self._thread_count = thread_count
        weights = model.weights
        trained_names = model.get_trained_weight_names(blocks)
        self.gradient_layout = WeightLayout({name: weights[name].shape for name in trained_names})
        self.prefix = find_frozen_prefix(model.trunk, trained_names)
        statistic_names = {name for pair in model.trunk.architecture.statistics for name in pair}
        self._frozen_names = weights.keys() - trained_names - statistic_names
        self._forward_bytes = estimate_forward_memory(model.trunk, 1)

        trace = trace_trunk(model.trunk, 1)
        input_dependent_names = trace.graph.find_downstream_tensors([INPUT_NAME])
        activation_names = [
            name
            for node in trace.graph.nodes[self.prefix.node_count :]
            for name in node.output
            if name in input_dependent_names
        ]
        self._sample_bytes = 1 + sum(trace[name].nbytes for name in activation_names)
        trained_bytes = sum(weights[name].nbytes for name in trained_names)
        overhead_bytes = trained_bytes + _OPERATOR_OVERHEAD_BYTES * len(activation_names)
        self._overhead_samples = overhead_bytes / self._sample_bytes

        # BatchNorm is less accurate on part of a batch, so only the memory limit may split one.
        has_batch_norm = has_trained_batch_norm(trace, trained_names)
        self.prefers_whole_batch = has_batch_norm and not shared_statistics

        self.has_convolution = any(
            node.op_type == "Conv" for node in trace.graph.nodes[self.prefix.node_count :]
        )

        rules = NATIVE_CONVOLUTION_RULES if target is Target.CUDA_NATIVE_CONVOLUTIONS else RULES
        build_graph = functools.partial(
            build_step_graph,
            model,
            blocks,
            self.prefix,
            shared_statistics=shared_statistics,
            rules=rules,
        )
        self._get_step_graph = functools.lru_cache(maxsize=4)(build_graph)
        self.get_compiled_step = functools.lru_cache(maxsize=6)(self._compile_step)
        self.get_plan = functools.lru_cache(maxsize=64)(self._create_plan)

    def check_memory_limit(self, memory_limit_bytes: int) -> None:
        """Raise `InvalidInputError` unless one sample can be trained in `memory_limit_bytes`."""
        forward_limit_bytes = min(memory_limit_bytes, MAX_FORWARD_MEMORY_BYTES)
        if self._forward_bytes > forward_limit_bytes:
            raise create_memory_limit_error(self._forward_bytes, forward_limit_bytes)
        self.get_plan(1, memory_limit_bytes)

    def _create_plan(self, batch_size: int, memory_limit_bytes: int) -> MicroBatchPlan:
        """Shrink the fastest split of `batch_size` samples until it fits `memory_limit_bytes`."""
        prefix_bytes = self._forward_bytes if self.prefix.node_count else 0
        available_bytes = memory_limit_bytes - prefix_bytes
        if self._target is not Target.CPU:
            available_bytes = min(available_bytes, get_cuda_device().arena_bytes)
        fastest_size, parallel_count = self._choose_fastest_split(batch_size)
        # This bound avoids deriving steps that cannot fit.
        max_size = max(min(fastest_size, 2 * available_bytes // self._sample_bytes), 1)
        size = max_size
        while True:
            parallel_count = min(parallel_count, math.ceil(batch_size / size))
            round_count = math.ceil(batch_size / size / parallel_count)
            micro_batch_count = min(round_count * parallel_count, batch_size)
            size = math.ceil(batch_size / micro_batch_count)
            required_bytes = parallel_count * self._get_step_graph(size).memory_bytes
            if required_bytes <= available_bytes:
                return MicroBatchPlan(
                    _split_evenly(batch_size, micro_batch_count),
                    parallel_count,
                    is_memory_constrained=2 * required_bytes > available_bytes,
                )
            if parallel_count > 1 and size <= max(self._overhead_samples, 1):
                # Each parallel run has a copy of the overhead, so fewer fit far more samples.
                parallel_count -= 1
                size = max_size
            elif size > 1:
                size = max(min(size * available_bytes // required_bytes, size - 1), 1)
            else:
                raise create_memory_limit_error(required_bytes, available_bytes)

    def _choose_fastest_split(self, batch_size: int) -> tuple[int, int]:
        """Return the micro-batch size and the parallel count to use if memory allows."""
        if self.prefers_whole_batch or self._target is not Target.CPU:
            return batch_size, 1
        max_parallel_count = max(batch_size // math.ceil(2 * self._overhead_samples), 1)
        parallel_count = max(
            count for count in range(1, max_parallel_count + 1) if self._thread_count % count == 0
        )
        target_size = max(
            _TARGET_ACTIVATION_BYTES / self._sample_bytes,
            _AMORTISATION_FACTOR * self._overhead_samples,
            1,
        )
        size = 2 ** round(math.log2(target_size))  # a power of two keeps the rows aligned
        return min(size, math.ceil(batch_size / parallel_count)), parallel_count

    def _compile_step(
        self, micro_batch_size: int, parallel_count: int, is_memory_constrained: bool
    ) -> CompiledStep:
        step = self._get_step_graph(micro_batch_size)
        if self._target is not Target.CPU:
            model = onnx.load_model_from_string(step.graph)
            cuda_session = CudaSession(model, optimise=False, frozen_names=self._frozen_names)
            return CompiledStep(cuda_session, step.statistics_layout)
        session = OrtSession(
            step.graph,
            self._thread_count // parallel_count,
            optimise=False,
            memory_bytes=parallel_count * step.memory_bytes,
            is_memory_constrained=is_memory_constrained,
        )
        return CompiledStep(session, step.statistics_layout)


def _split_evenly(total: int, part_count: int) -> tuple[int, ...]:
    """Return `part_count` sizes that sum to `total` and differ by at most one, largest first."""
    return tuple((total + index) // part_count for index in reversed(range(part_count)))
