"""The default engine, which derives each backward graph and runs it on stock ONNX Runtime."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from operator import iadd

import numpy as np
import psutil
from cachetools import LRUCache

from opl.protocol.errors import InvalidInputError
from opl.protocol.limits import MEBIBYTE
from opl.trainers.core.model import FEATURES_NAME, Array, Model, Trunk, Weights
from opl.trainers.engines.cuda import CUDA_LIBRARY_BYTES, get_cuda_device, has_cuda_provider
from opl.trainers.engines.extractor import CudaForwardPass, ForwardPass
from opl.trainers.engines.interface import (
    BatchGradient,
    Differentiator,
    FeatureExtractor,
)
from opl.trainers.engines.options import DEFAULT_GPU_OPTIONS, GpuOptions
from opl.trainers.engines.planner import MicroBatchPlanner
from opl.trainers.engines.runtime import CPU_PROVIDER, CUDA_PROVIDER
from opl.trainers.engines.selection import Target, TargetSelector
from opl.trainers.engines.step import TARGETS_INPUT_NAME

_MAX_CACHED_PLANNERS = 8  # one for each session that a node serves at a time

_ForwardFunction = Callable[[Array], tuple[Array, ...]]


class OrtEngine:
    """The `Engine` named `ort`. It caches compiled steps by graph, independently of the weights."""

    def __init__(
        self,
        thread_count: int,
        gpu: GpuOptions = DEFAULT_GPU_OPTIONS,
        get_free_bytes: Callable[[], int] | None = None,
    ) -> None:
        self._thread_count = thread_count
        self._executor = ThreadPoolExecutor(thread_count, "micro-batch")
        self._gpu = gpu
        self._get_free_bytes = get_free_bytes or (lambda: psutil.virtual_memory().available // 2)
        self._selector = TargetSelector(self._start_gpu)
        self._targets = [Target.CPU]
        if gpu.device == "cuda":
            try:
                self._start_gpu()
            except InvalidInputError as error:
                raise InvalidInputError(
                    f"engine.device is cuda, but CUDA fails: {error}"
                ) from error
            self._targets = [Target.CUDA]
        elif gpu.device == "auto" and has_cuda_provider():
            self._targets.append(Target.CUDA)
        max_planner_count = _MAX_CACHED_PLANNERS * (
            len(Target) if Target.CUDA in self._targets else 1
        )
        self._planners: LRUCache[Hashable, MicroBatchPlanner] = LRUCache(max_planner_count)

    @property
    def provider(self) -> str:
        uses_gpu = Target.CPU not in self._targets or self._selector.has_selected_gpu
        return CUDA_PROVIDER if uses_gpu else CPU_PROVIDER

    @property
    def gpu_bytes(self) -> int:
        return get_cuda_device().allocated_bytes

    def create_extractor(self, trunk: Trunk) -> FeatureExtractor:
        forward_pass = self._create_forward_pass(trunk, (FEATURES_NAME,))
        return lambda inputs: forward_pass(inputs)[0]

    def create_differentiator(
        self,
        model: Model,
        blocks: tuple[str, ...],
        *,
        shared_statistics: bool,
        memory_limit_bytes: int,
    ) -> Differentiator:
        model.validate_trainable(blocks)
        shapes = tuple((name, value.shape) for name, value in model.weights.items())
        key = (model.trunk.graph, model.trunk.architecture, shapes, blocks, shared_statistics)

        def get_planner(target: Target) -> MicroBatchPlanner:
            if (key, target) not in self._planners:
                self._planners[key, target] = MicroBatchPlanner(
                    _strip_weights(model), blocks, shared_statistics, target, self._thread_count
                )
            return self._planners[key, target]

        first_planner = get_planner(self._targets[0])

        def create_prefix_pass() -> _ForwardFunction:
            return self._create_forward_pass(model.trunk, first_planner.prefix.output_names)

        def create_for_target(target: Target) -> OrtDifferentiator:
            planner = get_planner(target)
            planner.check_memory_limit(memory_limit_bytes)
            return OrtDifferentiator(
                model, planner, memory_limit_bytes, self._executor, create_prefix_pass
            )

        def release_target(target: Target) -> None:
            if planner := self._planners.get((key, target)):
                planner.get_compiled_step.cache_clear()

        targets = list(self._targets)
        if Target.CUDA in targets and first_planner.has_convolution:
            targets.append(Target.CUDA_NATIVE_CONVOLUTIONS)
        if len(targets) == 1:
            return create_for_target(targets[0])
        return _SelectingDifferentiator(
            self._selector, key, targets, create_for_target, release_target
        )

    def _create_forward_pass(self, trunk: Trunk, output_names: tuple[str, ...]) -> _ForwardFunction:
        def create_for_target(target: Target) -> _ForwardFunction:
            if target is Target.CPU:
                return ForwardPass(trunk, output_names, self._thread_count)
            return CudaForwardPass(trunk, output_names)

        first_pass = create_for_target(self._targets[0])
        if len(self._targets) == 1:
            return first_pass
        forward_passes = {self._targets[0]: first_pass}

        def run_forward_pass(inputs: Array) -> tuple[Array, ...]:
            def compute_features(target: Target) -> tuple[Array, ...]:
                if target not in forward_passes:
                    forward_passes[target] = create_for_target(target)
                return forward_passes[target](inputs)

            key = (trunk.graph, inputs.shape[1:], output_names, len(inputs).bit_length())
            return self._selector.run_on_fastest(
                key,
                self._targets,
                compute_features,
                lambda target: forward_passes.pop(target, None),
                _flatten_arrays,
            )

        return run_forward_pass

    def _start_gpu(self) -> None:
        device = get_cuda_device()
        if device.arena_bytes:
            return
        free_bytes = self._get_free_bytes()
        required_bytes = self._gpu.arena_bytes + CUDA_LIBRARY_BYTES
        if required_bytes > free_bytes:  # a Jetson's GPU shares the system's memory
            raise InvalidInputError(
                f"CUDA and engine.gpu_memory_megabytes need {required_bytes // MEBIBYTE:,} MiB, "
                f"and {max(free_bytes, 0) // MEBIBYTE:,} MiB is the limit"
            )
        device.create_arena(self._gpu.arena_bytes)


class _SelectingDifferentiator:
    """Computes each gradient on the fastest of `targets` for batches of about its size."""

    def __init__(
        self,
        selector: TargetSelector,
        key: Hashable,
        targets: Sequence[Target],
        create_for_target: Callable[[Target], "OrtDifferentiator"],
        release_target: Callable[[Target], None],
    ) -> None:
        self._selector = selector
        self._key = key
        self._targets = targets
        self._get_differentiator = functools.cache(create_for_target)
        self._release_target = release_target
        self._first = self._get_differentiator(targets[0])
        self.has_prefix = self._first.has_prefix

    def compute_prefix(self, inputs: Array) -> tuple[Array, ...]:
        return self._first.compute_prefix(inputs)

    def get_min_normalisation_batch_size(self, batch_size: int) -> int:
        return self._first.get_min_normalisation_batch_size(batch_size)

    def compute_gradient(
        self, weights: Weights, prefix_outputs: tuple[Array, ...], targets: Array
    ) -> BatchGradient:
        batch_size = len(targets)
        required_size = self.get_min_normalisation_batch_size(batch_size)

        def compute_gradient(target: Target) -> BatchGradient:
            differentiator = self._get_differentiator(target)
            size = differentiator.get_min_normalisation_batch_size(batch_size)
            if size < required_size:  # speed must not cost accuracy
                raise InvalidInputError(
                    f"BatchNorm would see {size} samples at a time instead of {required_size}; "
                    "raise engine.gpu_memory_megabytes"
                )
            return differentiator.compute_gradient(weights, prefix_outputs, targets)

        return self._selector.run_on_fastest(
            (self._key, batch_size.bit_length()),
            self._targets,
            compute_gradient,
            self._release_target,
            lambda result: _flatten_arrays(result.gradients.values()),
        )


def _flatten_arrays(arrays: Iterable[Array]) -> Array:
    return np.concatenate(list(arrays), axis=None, dtype=np.float32)


def _strip_weights(model: Model) -> Model:
    """Replace the weights with zero-stride arrays, so that a cached planner retains none."""
    return model.with_weights(
        {
            name: np.broadcast_to(value.dtype.type(0), value.shape)
            for name, value in model.weights.items()
        }
    )


class OrtDifferentiator:
    """Computes a batch's gradient as the sum of its micro-batches' gradients."""

    def __init__(
        self,
        model: Model,
        planner: MicroBatchPlanner,
        memory_limit_bytes: int,
        executor: Executor,
        create_prefix_pass: Callable[[], _ForwardFunction],
    ) -> None:
        self._weights = model.weights
        self._label_count = len(model.head.labels)
        self._planner = planner
        self._memory_limit_bytes = memory_limit_bytes
        self._executor = executor
        self._get_prefix_pass = functools.cache(create_prefix_pass)
        self.has_prefix = planner.prefix.node_count > 0

    def compute_prefix(self, inputs: Array) -> tuple[Array, ...]:
        return self._get_prefix_pass()(inputs) if self.has_prefix else (inputs,)

    def get_min_normalisation_batch_size(self, batch_size: int) -> int:
        if not self._planner.prefers_whole_batch:
            return batch_size
        return min(self._planner.get_plan(batch_size, self._memory_limit_bytes).micro_batch_sizes)

    def compute_gradient(
        self, weights: Weights, prefix_outputs: tuple[Array, ...], targets: Array
    ) -> BatchGradient:
        planner = self._planner
        plan = planner.get_plan(len(targets), self._memory_limit_bytes)
        sizes = plan.micro_batch_sizes
        stops = list(itertools.accumulate(sizes))
        steps = {
            size: planner.get_compiled_step(size, plan.parallel_count, plan.is_memory_constrained)
            for size in dict.fromkeys(sizes)
        }
        weight_feeds = {**self._weights, **weights}
        batch_feeds = dict(zip(planner.prefix.output_names, prefix_outputs, strict=True))
        batch_feeds[TARGETS_INPUT_NAME] = self._encode_targets(targets)

        # A step's output is the gradients and the loss, which are summed, and then the statistics.
        statistics_offset = planner.gradient_layout.size + 1
        statistics_layout = steps[sizes[0]].statistics_layout
        micro_batch_statistics: list[list[Array]] = [[] for _ in sizes]

        def run_micro_batch(index: int) -> Array:
            rows = slice(stops[index] - sizes[index], stops[index])
            feeds = weight_feeds | {name: value[rows] for name, value in batch_feeds.items()}
            (output,) = steps[sizes[index]].session.run(feeds)
            statistics = statistics_layout.create_views(output[statistics_offset:].copy())
            micro_batch_statistics[index] = list(statistics.values())
            return output[:statistics_offset]

        def sum_micro_batches(thread_index: int) -> Array:
            indices = range(thread_index, len(sizes), plan.parallel_count)
            return functools.reduce(iadd, map(run_micro_batch, indices))

        futures = [
            self._executor.submit(sum_micro_batches, thread_index)
            for thread_index in range(1, plan.parallel_count)
        ]
        total = sum_micro_batches(0)
        for future in futures:
            total += future.result()
        return BatchGradient(
            loss=float(total[-1]),
            gradients=planner.gradient_layout.create_views(total[:-1]),
            statistics=pool_batch_statistics(
                list(statistics_layout.shapes), micro_batch_statistics, sizes
            ),
        )

    def _encode_targets(self, targets: Array) -> Array:
        """Return one-hot rows for the label indices `targets`, divided by the batch size."""
        batch_size = len(targets)
        encoded_targets = np.zeros((batch_size, self._label_count), np.float32)
        encoded_targets[np.arange(batch_size), targets] = 1 / batch_size
        return encoded_targets


def pool_batch_statistics(
    names: Sequence[str],
    micro_batch_statistics: Sequence[list[Array]],
    micro_batch_sizes: Sequence[int],
) -> Weights:
    """Compute a batch's means and variances from those of its micro-batches.

    `names` alternates between a mean and its variance, and each micro-batch's list has that order.
    """
    if len(micro_batch_statistics) == 1:
        return dict(zip(names, micro_batch_statistics[0], strict=True))
    fractions = np.array(micro_batch_sizes, np.float32) / sum(micro_batch_sizes)
    pooled_statistics = {}
    for index in range(0, len(names), 2):
        means = np.array([statistics[index] for statistics in micro_batch_statistics])
        variances = np.array([statistics[index + 1] for statistics in micro_batch_statistics])
        mean = fractions @ means
        pooled_statistics[names[index]] = mean
        pooled_statistics[names[index + 1]] = fractions @ (variances + np.square(means - mean))
    return pooled_statistics
