"""The arrays that a server and its clients exchange: a model's weights, and labels' mean features.

Weights have the names, order and shapes of a PyTorch `state_dict`.
"""

import hashlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opl.protocol.errors import InvalidInputError
from opl.protocol.schema import DataKind
from opl.trainers.core.model import (
    HEAD_BIAS,
    HEAD_WEIGHT,
    Architecture,
    Array,
    Head,
    Model,
    Weights,
)
from opl.trainers.core.serialization import get_validated_array
from opl.trainers.core.weight_vector import UpdateLayout
from opl.trainers.models.recipes import MEAN_WEIGHT_NAME, STD_WEIGHT_NAME, format_shape

# The default models of these kinds have no arrays to federate, unlike these.
TRAINABLE_SOURCES: dict[DataKind, str] = {"rows": "mlp", "series": "cnn1d"}

_HEAD_NAMES = (HEAD_WEIGHT, HEAD_BIAS)
_MAX_FEATURE_MAGNITUDE = 1e12  # far above any real feature, and its square still fits a float32


def list_array_names(model: Model, blocks: tuple[str, ...]) -> tuple[str, ...]:
    """Return the names for `blocks` and the head. A BatchNorm's statistics follow its weights."""
    trunk_names = model.get_trained_weight_names(blocks)[: -len(_HEAD_NAMES)]
    last_name_by_layer = {_get_layer_name(name): name for name in trunk_names}
    # The key is the weight that the statistics follow, or None if their layer has no weights.
    statistics_after: dict[str | None, list[str]] = {}
    for mean_name, variance_name in UpdateLayout(model, blocks).statistic_names:
        preceding_name = last_name_by_layer.get(_get_layer_name(mean_name))
        statistics_after.setdefault(preceding_name, []).extend((mean_name, variance_name))
    names = []
    for name in trunk_names:
        names += [name, *statistics_after.get(name, ())]
    return (*names, *statistics_after.get(None, ()), *_HEAD_NAMES)


def _get_layer_name(weight_name: str) -> str:
    return weight_name.rpartition(".")[0]


def model_to_arrays(model: Model, blocks: tuple[str, ...]) -> dict[str, Array]:
    """Return the arrays of `blocks` and the head."""
    weights = model.weights
    return {
        name: weights[name].reshape(_to_torch_shape(weights[name].shape))
        for name in list_array_names(model, blocks)
    }


def _to_torch_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    # GroupNorm's weights are (channels, 1, 1) in ONNX, and (channels,) in PyTorch.
    return shape[:1] if shape[1:] == (1, 1) else shape


def compute_frozen_weights_digest(model: Model, transferred_names: Collection[str]) -> str:
    """Hash the weights that are not transferred, which must be equal on all clients."""
    hasher = hashlib.sha256()
    weights = model.weights
    for name in sorted(weights.keys() - {*transferred_names, MEAN_WEIGHT_NAME, STD_WEIGHT_NAME}):
        hasher.update(np.ascontiguousarray(weights[name]).data)
    return hasher.hexdigest()


@dataclass(frozen=True)
class ReceivedModel:
    """A server's arrays as this node's model, with the mapping that converts a result back."""

    model: Model
    blocks: tuple[str, ...]  # that the arrays cover
    server_arrays: Weights
    local_names: dict[str, str]  # by the server's name

    def to_server_arrays(self, model: Model) -> dict[str, Array]:
        """Return the weights of `model` with the server's names, order and shapes."""
        weights = model.weights
        arrays = dict(self.server_arrays)
        for server_name, local_name in self.local_names.items():
            arrays[server_name] = weights[local_name].reshape(arrays[server_name].shape)
        return arrays


def validate_builtin_blocks(architecture: Architecture) -> None:
    """Raise `InvalidInputError` if a built-in model has no block whose arrays a server can send."""
    if not architecture.blocks:
        raise InvalidInputError(
            f"the built-in model {architecture.name} has fixed weights that differ between fleets; "
            f"use model.source={TRAINABLE_SOURCES[architecture.recipe.kind]} with Flower"
        )


def arrays_to_model(
    base_model: Model, labels: tuple[str, ...], server_arrays: Weights
) -> ReceivedModel:
    """Return `base_model` with the server's weights, and a head for `labels`.

    Raise `InvalidInputError` unless the arrays cover the head and whole blocks, in their shapes.
    """
    architecture = base_model.trunk.architecture
    template = Model(base_model.trunk, Head.create_empty(architecture.width).with_labels(labels))
    template_weights = template.weights
    # PyTorch's BatchNorm counts its batches in a scalar, which is returned unchanged.
    server_names = [
        name for name, array in server_arrays.items() if array.ndim or name in template_weights
    ]
    local_names = _match_array_names(template, server_names)
    weights = {}
    for server_name, local_name in local_names.items():
        array, expected = server_arrays[server_name], template_weights[local_name]
        if _to_torch_shape(array.shape) != _to_torch_shape(expected.shape):
            scope = f"{len(labels)} labels" if local_name in _HEAD_NAMES else "this node"
            raise InvalidInputError(
                f"the array `{server_name:.100}` is {format_shape(array.shape)}, but "
                f"`{local_name}` of {architecture.name} is {format_shape(expected.shape)} "
                f"for {scope}"
            )
        weights[local_name] = array.astype(expected.dtype, copy=False).reshape(expected.shape)
    blocks = tuple(
        block.name for block in architecture.blocks if not weights.keys().isdisjoint(block.weights)
    )
    for name in list_array_names(template, blocks):
        if name not in weights:
            raise InvalidInputError(f"the server sent no array `{name}`")
    # A server's optimiser, such as FedAdam's, can step a variance below zero.
    for _, variance_name in architecture.statistics:
        if variance_name in weights:
            weights[variance_name] = weights[variance_name].clip(0)
    return ReceivedModel(template.with_weights(weights), blocks, server_arrays, local_names)


def _match_array_names(model: Model, server_names: list[str]) -> dict[str, str]:
    """Map `server_names` to the model's: by name if all are known, and otherwise by position."""
    weights = model.weights
    unknown_names = [name for name in server_names if name not in weights]
    if not unknown_names:
        return {name: name for name in server_names}
    architecture = model.trunk.architecture
    all_names = list_array_names(model, architecture.block_names)
    for candidate_names in (all_names, list_array_names(model, ())):
        if len(candidate_names) != len(server_names):
            continue
        local_names = dict(zip(server_names, candidate_names, strict=True))
        if all(local_names[name] == name for name in server_names if name in weights):
            return local_names
    raise InvalidInputError(
        f"{architecture.name} has no array `{unknown_names[0]:.100}`, and the server's "
        f"{len(server_names)} arrays do not match its {len(all_names)} by position"
    )


class CountedMean(NamedTuple):
    """One client's mean features of one label."""

    mean: Array
    sample_count: int


def validate_means(means: Weights, model: Model) -> dict[str, Array]:
    """Return the means of the model's labels, which must have its width and a plausible scale."""
    shape = (model.trunk.architecture.width,)
    valid_means = {}
    for label in model.head.labels:
        if label not in means:
            continue
        mean = valid_means[label] = get_validated_array(means, label, shape)
        magnitude = np.abs(mean).max()
        if not magnitude <= _MAX_FEATURE_MAGNITUDE:  # also true for NaN
            raise InvalidInputError(
                f"the mean features of {label!r} are out of scale: the magnitude must be at most "
                f"{_MAX_FEATURE_MAGNITUDE:g}, got {magnitude:g}"
            )
    return valid_means


def pair_means_with_counts(means: Weights, counts: object, model: Model) -> dict[str, CountedMean]:
    """Validate one client's `means` and their `counts`, and return those of the model's labels."""
    if not isinstance(counts, list) or len(counts) != len(means):
        raise InvalidInputError(
            f"`counts` must list one count for each of the {len(means)} means, got {counts!r:.80}"
        )
    for count in counts:
        if type(count) is not int or count <= 0:
            raise InvalidInputError(f"a sample count must be an integer above 0, got {count!r:.80}")
    counts_by_label = dict(zip(means, counts, strict=True))
    return {
        label: CountedMean(mean, counts_by_label[label])
        for label, mean in validate_means(means, model).items()
    }


def compute_weighted_mean(counted_means: Iterable[CountedMean]) -> Array:
    means, counts = zip(*counted_means, strict=True)
    return np.asarray(np.average(means, axis=0, weights=np.array(counts, float)), np.float32)
