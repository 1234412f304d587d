"""Named weights as one flat vector, the form that optimisers and wire messages use."""

import math
from collections.abc import Mapping

import numpy as np

from opl.protocol.messages import WirePrecision
from opl.trainers.core.model import HEAD_WEIGHT, Architecture, Array, Model, Weights
from opl.trainers.core.serialization import (
    compute_int8_size,
    pack_bfloat16,
    pack_int8,
    unpack_bfloat16,
    unpack_int8,
)


class WeightViews(dict[str, Array]):
    """Named weights that are consecutive views of the vector `flat`."""

    flat: Array


class WeightLayout:
    """The position of each named weight in a flat vector, in the order of `shapes`."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.shapes = dict(shapes)
        self.size = 0
        self._spans: dict[str, slice] = {}
        for name, shape in self.shapes.items():
            self._spans[name] = slice(self.size, self.size + math.prod(shape))
            self.size = self._spans[name].stop

    def flatten_weights(self, weights: Weights) -> Array:
        """Copy `weights` to a new float32 vector, ignoring those that are not in the layout."""
        flat = np.empty(self.size, np.float32)
        for name, span in self._spans.items():
            flat[span] = weights[name].reshape(-1)
        return flat

    def create_views(self, flat: Array) -> WeightViews:
        """Return each weight in its own shape, sharing the memory of `flat`."""
        views = WeightViews(
            {name: flat[span].reshape(self.shapes[name]) for name, span in self._spans.items()}
        )
        views.flat = flat
        return views


class UpdateLayout(WeightLayout):
    """The layout of the weights, gradients and weight changes that a session exchanges.

    The trained weights of `blocks` and the head come first, then the blocks' BatchNorm statistics.
    """

    def __init__(self, model: Model, blocks: tuple[str, ...]) -> None:
        architecture = model.trunk.architecture
        architecture.validate_blocks(blocks)
        weights = model.weights
        trained_names = model.get_trained_weight_names(blocks)
        self.statistic_names = _select_statistic_names(architecture, blocks)
        self.trained_size = sum(weights[name].size for name in trained_names)
        names = (*trained_names, *(name for pair in self.statistic_names for name in pair))
        super().__init__({name: weights[name].shape for name in names})

    def has_measured_statistics(self, model: Model) -> bool:
        """Return whether any BatchNorm mean is non-zero, which is false for an untrained model."""
        return any(model.trunk.weights[mean_name].any() for mean_name, _ in self.statistic_names)

    def pack_values(self, values: Array, precision: WirePrecision) -> bytes:
        if precision == "bfloat16":
            return pack_bfloat16(values)
        # Statistics stay bfloat16, because a small variance must not be rounded to zero.
        return pack_int8(values[: self.trained_size]) + pack_bfloat16(values[self.trained_size :])

    def unpack_values(self, content: bytes, precision: WirePrecision) -> Array:
        if precision == "bfloat16":
            return unpack_bfloat16(content, self.size)
        trained_bytes = compute_int8_size(self.trained_size)
        trained_values = unpack_int8(content[:trained_bytes], self.trained_size)
        statistics = unpack_bfloat16(content[trained_bytes:], self.size - self.trained_size)
        return np.append(trained_values, statistics)

    def get_matrix_views(self, flat: Array) -> list[Array]:
        """Return 2-D views of the kernels in `flat`, except the first one and the head's."""
        matrices = [
            flat[self._spans[name]].reshape(shape[0], -1)
            for name, shape in self.shapes.items()
            if len(shape) > 1 and name != HEAD_WEIGHT
        ]
        return matrices[1:]


def _select_statistic_names(
    architecture: Architecture, blocks: tuple[str, ...]
) -> tuple[tuple[str, str], ...]:
    """Return the BatchNorm statistics, except those whose layer is only in other blocks."""
    if not blocks:
        return ()
    layers_by_block = {
        block.name: set(map(_get_layer_name, block.weights)) - {""} for block in architecture.blocks
    }
    frozen_layers = set[str]().union(*layers_by_block.values())
    for block_name in blocks:
        frozen_layers -= layers_by_block[block_name]
    return tuple(
        (mean_name, variance_name)
        for mean_name, variance_name in architecture.statistics
        if _get_layer_name(mean_name) not in frozen_layers
    )


def _get_layer_name(weight_name: str) -> str:
    return weight_name.rpartition(".")[0]
