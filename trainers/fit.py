"""Training on a node's own samples: `Practice` computes gradients, and `Fit` takes steps."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from opl.protocol.errors import InvalidInputError
from opl.protocol.limits import MEBIBYTE
from opl.trainers.core.model import Array, Model, Weights
from opl.trainers.core.optimisers import Optimiser
from opl.trainers.core.resumable import Resumable
from opl.trainers.core.weight_vector import UpdateLayout, WeightLayout, WeightViews
from opl.trainers.data.augmentation import AugmentedSamples
from opl.trainers.data.samples import Samples
from opl.trainers.engines.interface import BatchGradient, Engine

_PREFIX_CACHE_MEMORY_DIVISOR = 4  # the cache may take a quarter of the memory limit
_MAX_PREFIX_CACHE_BYTES = 128 * MEBIBYTE
_STATISTICS_MOMENTUM = 0.1  # of BatchNorm's running statistics, as in PyTorch
_MIN_NORMALISATION_BATCH_SIZE = 8  # the statistics of fewer samples are too noisy to train with
# Unlike batch statistics, fixed running statistics do not compensate for a large step.
_FIXED_STATISTICS_RATE_FACTOR = 0.1

PrefixOutputs = tuple[Array, ...]


class PrefixCache:
    """The outputs of a trunk's frozen prefix for the first samples that fit in `max_bytes`.

    Nothing is evicted: an epoch visits every sample once, so eviction would make every look-up
    miss.
    """

    def __init__(self, max_bytes: int) -> None:
        self._free_bytes = max_bytes
        self._entries: dict[int, PrefixOutputs] = {}

    def get_or_compute(
        self, keys: Array, compute: Callable[[list[int]], PrefixOutputs]
    ) -> PrefixOutputs:
        """Return the stacked outputs for `keys`. `compute` receives the indices of the misses."""
        key_list = keys.tolist()
        missing_indices = [index for index, key in enumerate(key_list) if key not in self._entries]
        computed: dict[int, PrefixOutputs] = {}
        if missing_indices:
            sample_outputs = zip(*compute(missing_indices), strict=True)
            computed = dict(zip(missing_indices, sample_outputs, strict=True))
        for index, entry in computed.items():
            self._store_entry(key_list[index], entry)
        entries = (computed.get(index) or self._entries[key] for index, key in enumerate(key_list))
        return tuple(np.stack(outputs) for outputs in zip(*entries, strict=True))

    def _store_entry(self, key: int, entry: PrefixOutputs) -> None:
        entry_bytes = sum(output.nbytes for output in entry)
        if entry_bytes <= self._free_bytes and key not in self._entries:
            self._free_bytes -= entry_bytes
            self._entries[key] = tuple(output.copy() for output in entry)


class Practice:
    """Computes the gradient of `blocks` and the head, for any rows of `samples` at any weights.

    With `shared_statistics`, BatchNorm uses its running statistics instead of each batch's own.
    `memory` is a limit in bytes. `augment` has no effect if the trunk has a frozen prefix.
    """

    def __init__(
        self,
        engine: Engine,
        model: Model,
        blocks: tuple[str, ...],
        samples: Samples,
        *,
        shared_statistics: bool,
        memory: int,
        augment: bool,
        rng: np.random.Generator,
    ) -> None:
        self.model = model
        self.blocks = blocks
        self.rng = rng
        self._should_augment = augment
        self.set_samples(samples)
        architecture = model.trunk.architecture
        is_fully_trained = not architecture.frozen and len(blocks) == len(architecture.blocks)
        cache_bytes = 0
        if not is_fully_trained:
            cache_bytes = min(memory // _PREFIX_CACHE_MEMORY_DIVISOR, _MAX_PREFIX_CACHE_BYTES)
        self._prefix_cache = PrefixCache(cache_bytes)
        self._create_differentiator = partial(
            engine.create_differentiator, model, blocks, memory_limit_bytes=memory - cache_bytes
        )
        self._differentiator = self._create_differentiator(shared_statistics=shared_statistics)

    def set_samples(self, samples: Samples) -> None:
        self.samples = samples
        self._targets = _map_targets_to_head(samples, self.model.head.labels)
        recipe = self.model.trunk.architecture.recipe
        self._augmented_samples = AugmentedSamples(samples, recipe, self.rng)

    def select_statistics_mode(self, batch_size: int) -> bool:
        """Return whether BatchNorm can use batch statistics at `batch_size`.

        If the memory limit splits a batch into parts that are too small, switch to the running
        statistics, which the model must already have.
        """
        part_size = self._differentiator.get_min_normalisation_batch_size(batch_size)
        min_part_size = min(batch_size, _MIN_NORMALISATION_BATCH_SIZE)
        if part_size >= min_part_size:
            return True
        if not UpdateLayout(self.model, self.blocks).has_measured_statistics(self.model):
            raise InvalidInputError(
                f"an untrained BatchNorm needs {min_part_size} samples at a time, but the memory "
                f"limit splits the batch into parts of {part_size}; train fewer blocks, or start "
                "from a trained model"
            )
        self._differentiator = self._create_differentiator(shared_statistics=True)
        return False

    def gradient(self, weights: Weights, rows: Array) -> BatchGradient:
        """Compute the loss and gradient for `rows`, with `weights` overriding the model's."""
        return self._differentiator.compute_gradient(
            weights, self._compute_prefix_outputs(rows), self._targets[rows]
        )

    def _compute_prefix_outputs(self, rows: Array) -> PrefixOutputs:
        compute_prefix = self._differentiator.compute_prefix
        if self._differentiator.has_prefix:
            # Cached outputs are constant, so the samples are not augmented.
            return self._prefix_cache.get_or_compute(
                self.samples.keys[rows],
                lambda indices: compute_prefix(self.samples.read_batch(rows[indices])),
            )
        self._augmented_samples.rng = self.rng  # the caller may have replaced it
        samples = self._augmented_samples if self._should_augment else self.samples
        return compute_prefix(samples.read_batch(rows))


def _map_targets_to_head(samples: Samples, head_labels: tuple[str, ...]) -> Array:
    """Return the index of each sample's label in `head_labels`."""
    index_by_label = {label: index for index, label in enumerate(head_labels)}
    head_indices = np.array([index_by_label.get(label, -1) for label in samples.labels], np.int64)
    targets: Array = head_indices[samples.targets]
    unmapped_targets = samples.targets[targets < 0]
    if unmapped_targets.size:
        label = samples.labels[unmapped_targets[0]]
        raise InvalidInputError(f"the model has no label {label!r}, which the training data has")
    return targets


class Fit:
    """A training loop that applies `optimiser` to shuffled batches of a `Practice`."""

    def __init__(self, practice: Practice, optimiser: Optimiser, batch_size: int) -> None:
        self._practice = practice
        self._optimiser = optimiser
        self._sample_count = len(practice.samples.targets)
        if not self._sample_count:
            raise InvalidInputError("the training data has no samples, expected at least 1")
        self._batch_size = min(batch_size, self._sample_count)
        self._should_update_statistics = practice.select_statistics_mode(self._batch_size)
        self.steps_per_epoch = math.ceil(self._sample_count / self._batch_size)
        self._queued_rows = np.empty(0, np.int64)
        initial_weights = practice.model.weights
        trained_names = practice.model.get_trained_weight_names(practice.blocks)
        self._layout = WeightLayout({name: initial_weights[name].shape for name in trained_names})
        self._flat_weights = self._layout.flatten_weights(initial_weights)
        self._weights = dict(self._layout.create_views(self._flat_weights))
        for statistic_names in practice.model.trunk.architecture.statistics:
            self._weights.update({name: initial_weights[name].copy() for name in statistic_names})

    def step(self) -> float:
        """Train on the next batch, and return its loss."""
        result = self._practice.gradient(self._weights, self._take_batch_rows())
        if isinstance(result.gradients, WeightViews):
            flat_gradient = result.gradients.flat
        else:
            flat_gradient = self._layout.flatten_weights(result.gradients)
        if self._should_update_statistics:
            self._optimiser.step(self._flat_weights, flat_gradient)
            for name, measured in result.statistics.items():
                self._weights[name] += _STATISTICS_MOMENTUM * (measured - self._weights[name])
        else:
            learning_rate = self._optimiser.learning_rate  # the caller may change it at each step
            self._optimiser.learning_rate = _FIXED_STATISTICS_RATE_FACTOR * learning_rate
            self._optimiser.step(self._flat_weights, flat_gradient)
            self._optimiser.learning_rate = learning_rate
        return result.loss

    def set_samples(self, samples: Samples) -> None:
        """Continue on `samples`, which must not be empty, keeping the weights and the optimiser."""
        self._practice.set_samples(samples)
        self._sample_count = len(samples.targets)
        self._queued_rows = self._queued_rows[:0]

    def model(self) -> Model:
        """Return a snapshot of the model, which later steps do not change."""
        return self._practice.model.with_weights(self._copy_weights())

    def run_averaged_epoch(self) -> Resumable[Model]:
        """Train for one epoch, and return its mean weights, which are less noisy than its last."""
        mean_weights = self._copy_weights()
        for step_number in range(1, self.steps_per_epoch + 1):
            self.step()
            for name, value in self._weights.items():
                mean_weights[name] += (value - mean_weights[name]) / step_number
            yield step_number / self.steps_per_epoch
        return self._practice.model.with_weights(mean_weights)

    def restore_weights(self, model: Model) -> None:
        """Continue from the weights of `model`, keeping the optimiser's state."""
        weights = model.weights
        for name, value in self._weights.items():
            value[...] = weights[name]

    def _copy_weights(self) -> dict[str, Array]:
        return {name: value.copy() for name, value in self._weights.items()}

    def _take_batch_rows(self) -> Array:
        # A short last batch is filled from the next epoch, so that one compiled step serves all.
        while len(self._queued_rows) < self._batch_size:
            next_epoch_rows = self._practice.rng.permutation(self._sample_count)
            self._queued_rows = np.concatenate([self._queued_rows, next_epoch_rows])
        rows = self._queued_rows[: self._batch_size]
        self._queued_rows = self._queued_rows[self._batch_size :]
        return rows
