"""The model types: a trunk that computes features, and a linear head that scores labels."""

import hashlib
import math
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from opl.protocol.base_models import FrozenModel
from opl.protocol.errors import InvalidInputError
from opl.protocol.limits import MAX_FEATURES
from opl.protocol.schema import (
    AudioFrontEnd,
    ColumnNames,
    ColumnValues,
    DataKind,
    PixelRange,
    Region,
    SampleShape,
)

Array: TypeAlias = NDArray[Any]
Weights: TypeAlias = Mapping[str, Array]

INPUT_NAME = "input"
FEATURES_NAME = "features"
HEAD_WEIGHT = "head.weight"
HEAD_BIAS = "head.bias"

# At this width a scatter takes 8 MiB, and solving takes cubic time. Wider ones are diagonal.
MAX_FULL_SCATTER_WIDTH = 2048
MAX_CELL_WIDTH = 512

UNBOUNDED_LIMIT = 1e30  # an out-of-distribution limit that no distance exceeds
LIMIT_ANOMALY = (
    1.645  # the anomaly score at a limit: 5% of a standard normal distribution exceed it
)
_MIN_ANOMALY = -10.0
MAX_ANOMALY = 1000.0
_MIN_DISTANCE = 1e-6  # keeps the logarithm finite, and the result independent of rounding errors


# `Trunk.digest` hashes this model's JSON, so the names and the order of the fields are fixed.
class Recipe(FrozenModel):
    """The preprocessing that turns a sample file into one row of the trunk's input.

    Readers produce `shape`: images as uint8 (height, width, channels), audio as float32 log-mel
    (frames, bands), series as float32 (steps, columns), rows as float32 (columns,), and text as
    int32 token ids (tokens,) padded with 0. The trunk's first operators apply `mean`, `std` and
    `layout`, so an exported model needs no separate normalisation.
    """

    kind: DataKind
    shape: SampleShape
    columns: ColumnNames = ()
    sample_rate: int = Field(default=0, ge=0, le=384_000)  # Hz, for audio
    # (value - mean) / std along the last axis, in the reader's units: 0 to 255 for images.
    mean: ColumnValues = (0.0,)
    std: ColumnValues = (1.0,)
    layout: Literal["channels_first", "channels_last"] = "channels_first"
    # An image's centre with the aspect ratio of `shape`, or all of it. A node may choose an
    # `ImageView` within a whole image.
    framing: Literal["centre", "whole"] = Field(
        default="centre", exclude_if=lambda framing: framing == "centre"
    )
    # The values that images of more than 8 bits span; see `data.pixel_values`.
    pixel_range: PixelRange | None = Field(default=None, exclude_if=lambda value: value is None)
    # How a waveform becomes the input; see `data.sound`.
    front_end: AudioFrontEnd = Field(default="relative", exclude_if=lambda name: name == "relative")
    # The steps per second to which a series is resampled, or 0 to take it as it is.
    rate_hz: float = Field(default=0, ge=0, exclude_if=lambda rate_hz: not rate_hz)

    @property
    def inference_batch_size(self) -> int:
        """The samples in one forward pass: 64 small images, or a few photographs."""
        return min(64, max(4, 200_000 // math.prod(self.shape)))


class ImageView(FrozenModel):
    """The part of an image that is classified: all of `region`, or the foreground within it."""

    subject: Literal["frame", "foreground"] = "frame"
    region: Region | None = None


class WeightBlock(FrozenModel):
    """Weights that are trained or frozen together."""

    name: str
    weights: tuple[str, ...]


def is_valid_cell_width(cell_width: int, width: int) -> bool:
    """Return whether `width` features can be a grid. Fewer have a full covariance instead."""
    is_wide = width > MAX_FULL_SCATTER_WIDTH
    return is_wide and 1 <= cell_width <= MAX_CELL_WIDTH and width % cell_width == 0


class Architecture(FrozenModel):
    """The metadata of a trunk, which is available without parsing its graph."""

    name: str
    recipe: Recipe
    width: int = Field(ge=1, le=MAX_FEATURES)  # the number of features
    blocks: tuple[WeightBlock, ...]  # every trainable weight, from the input to the features
    statistics: tuple[tuple[str, str], ...] = ()  # each BatchNorm's (mean, variance) weights
    pretrained: bool = False  # published weights, which stay frozen unless tuning is requested
    frozen: str = ""  # which part has no gradient, and why
    # If not 0, the features are a grid of cells of this width, which share one covariance.
    cell_width: int = Field(default=0, ge=0, le=MAX_CELL_WIDTH, exclude_if=lambda value: not value)
    # The feature that measures the loudness of a sound.
    level_index: int | None = Field(default=None, ge=0, exclude_if=lambda index: index is None)
    # In an exported model, the view of the samples that it was exported with.
    view: ImageView | None = Field(default=None, exclude_if=lambda view: view is None)

    @model_validator(mode="after")
    def _validate_feature_layout(self) -> "Architecture":
        if self.level_index is not None and self.level_index >= self.width:
            raise ValueError(f"level_index {self.level_index} must be below width {self.width}")
        if self.cell_width and not is_valid_cell_width(self.cell_width, self.width):
            raise ValueError(
                f"cell_width {self.cell_width} must divide width {self.width}, "
                f"which must exceed {MAX_FULL_SCATTER_WIDTH}"
            )
        return self

    @property
    def block_names(self) -> tuple[str, ...]:
        return tuple(block.name for block in self.blocks)

    def validate_blocks(self, blocks: tuple[str, ...]) -> None:
        """Raise `InvalidInputError` unless every name in `blocks` is a block of this trunk."""
        if unknown_blocks := set(blocks) - set(self.block_names):
            raise InvalidInputError(
                f"model {self.name:.80} has no block {min(unknown_blocks):.80}; "
                f"its blocks are: {', '.join(self.block_names) or 'none':.200}"
            )


@dataclass(frozen=True)
class Trunk:
    """The feature extractor: every layer before the head.

    `graph` is a standard ONNX model from `input` (any batch size) to float32 `features`
    (batch, width). Each of `weights` is an additional graph input, so training does not change
    the graph's bytes.
    """

    architecture: Architecture
    graph: bytes
    weights: Weights
    tokenizer: bytes = b""  # the content of tokenizer.json, for text

    @cached_property
    def digest(self) -> str:
        """A hash of all that determines the features. Equal digests allow sharing summaries."""
        hasher = hashlib.sha256(self.architecture.recipe.model_dump_json().encode())
        hasher.update(self.graph)
        hasher.update(self.tokenizer)
        for name in sorted(self.weights):
            hasher.update(np.ascontiguousarray(self.weights[name]).data)
        return hasher.hexdigest()

    def with_view(self, view: ImageView | None) -> "Trunk":
        return replace(self, architecture=self.architecture.model_copy(update={"view": view}))


@dataclass(frozen=True)
class OutOfDistributionBounds:
    """For each label, limits on several distances from its mean features.

    The field names are stored as array names. Stored bounds without `axes` limit the distances of
    `compute_log_distances`, and all others those of `compute_whitened_distances`.
    """

    centres: Array  # float32 (labels, width)
    limits: Array  # float32 (labels, distances)
    deviations: Array  # like `limits`: the standard deviations of familiar samples' distances
    axes: Array | None = None  # float16 (rank, the width of a cell or of the features)
    slopes: Array | None = None  # like `centres`: weights of an offset in the second distance
    level_index: int | None = None  # as in `Architecture`

    def get_arrays(self) -> dict[str, Array]:
        return {name: np.asarray(value) for name, value in vars(self).items() if value is not None}

    def select_rows(self, rows: list[int]) -> "OutOfDistributionBounds":
        slopes = None if self.slopes is None else self.slopes[rows]
        return OutOfDistributionBounds(
            self.centres[rows],
            self.limits[rows],
            self.deviations[rows],
            self.axes,
            slopes,
            self.level_index,
        )

    def compute_distances(self, features: Array, centres: Array, label_indices: Array) -> Array:
        """Return the values that `limits` apply to, for `features` and their `centres`."""
        if self.axes is None:
            return compute_log_distances(features, centres)
        distances = compute_whitened_distances(features, centres, self.axes, self.level_index)
        if self.slopes is not None:
            distances[:, 1] += ((features - centres) * self.slopes[label_indices]).sum(axis=1)
        return distances

    def compute_anomalies(self, features: Array, label_indices: Array) -> Array:
        """Return how unfamiliar each row is, in standard deviations of its label's samples."""
        with np.errstate(all="ignore"):
            distances = self.compute_distances(features, self.centres[label_indices], label_indices)
            excess = (distances - self.limits[label_indices]) / self.deviations[label_indices]
        anomalies = np.nan_to_num(LIMIT_ANOMALY + excess.max(axis=1), nan=MAX_ANOMALY)
        return np.asarray(anomalies.clip(_MIN_ANOMALY, MAX_ANOMALY))


def compute_whitened_distances(
    features: Array, centres: Array, axes: Array, level_index: int | None
) -> Array:
    """Return (samples, 3): the logs of a squared distance d, of d / n and of 1 / n.

    For a grid, d is that of the worst cell. n is the squared norm of the features. It is small for
    empty scenes and noise, which are therefore near every centre. A feature at `level_index`
    replaces log n in the third column.
    """
    cell_width = axes.shape[1]
    cell_count = features.shape[1] // cell_width
    offsets = whiten_offsets((features - centres).reshape(-1, cell_width), axes.astype(np.float32))
    cell_distances = _sum_squares(offsets).reshape(-1, cell_count)
    floor = compute_distance_floor(_sum_squares(centres) / cell_count)
    absolute = np.log(cell_distances.max(axis=1) + floor)
    log_norms = np.log(_sum_squares(features) / cell_count + 1e-30)
    levels = log_norms if level_index is None else features[:, level_index]
    return np.stack([absolute, absolute - log_norms, -levels], axis=1)


def whiten_offsets(offsets: Array, axes: Array) -> Array:
    """Shrink `offsets` along `axes`, so that their norms are proportional to Mahalanobis ones."""
    return np.asarray(offsets - offsets @ axes.T @ axes)


def compute_distance_floor(squared_norms: Array) -> Array:
    """Return the squared distance that rounding errors alone can put between such vectors."""
    return np.asarray(1e-8 * squared_norms + _MIN_DISTANCE**2)


def _sum_squares(vectors: Array) -> Array:
    return np.asarray(np.einsum("...i,...i->...", vectors, vectors, dtype=float))


def compute_log_distances(features: Array, centres: Array) -> Array:
    """Return the log Euclidean and log angular distance of each sample, as (samples, 2)."""
    direction_offsets = features / _compute_norms(features) - centres / _compute_norms(centres)
    offsets = np.stack([features - centres, direction_offsets], axis=1)
    return np.asarray(np.log(_compute_norms(offsets)[..., 0] + _MIN_DISTANCE))


def _compute_norms(vectors: Array) -> Array:
    return np.asarray(np.sqrt((vectors * vectors).sum(-1, keepdims=True) + 1e-30))


@dataclass(frozen=True)
class Head:
    """A linear classifier with one logit per label: `features @ weight.T + bias`."""

    labels: tuple[str, ...]
    weight: Array  # float32 (labels, width)
    bias: Array  # float32 (labels,)
    bounds: OutOfDistributionBounds | None = None

    @classmethod
    def create_empty(cls, width: int) -> "Head":
        return cls((), np.zeros((0, width), np.float32), np.zeros(0, np.float32))

    def compute_logits(self, features: Array) -> Array:
        logits: Array = features @ self.weight.T + self.bias
        return logits

    def scale_logits(self, scale: float) -> "Head":
        """Return a head with logits multiplied by `scale`, which changes only its confidence."""
        factor = np.float32(scale)
        return Head(self.labels, self.weight * factor, self.bias * factor, self.bounds)

    def with_labels(self, labels: tuple[str, ...]) -> "Head":
        """Return a head for `labels`. A new label gets zero weights and discards the bounds."""
        row_by_label = {label: row for row, label in enumerate(self.labels)}
        rows = [row_by_label.get(label, -1) for label in labels]  # -1 selects the zero padding
        weight = np.pad(self.weight, ((0, 1), (0, 0)))[rows]
        bias = np.pad(self.bias, (0, 1))[rows]
        bounds = None
        if self.bounds and -1 not in rows:
            bounds = self.bounds.select_rows(rows)
        return Head(labels, weight, bias, bounds)

    def redact_for_peers(self, public_labels: Container[str] | None = None) -> "Head":
        """Return a head with placeholders for the labels outside `public_labels`, and no bounds.

        The bounds are private because a centre can be the features of a single sample.
        """
        labels = tuple(
            label if public_labels is None or label in public_labels else f"(unnamed {row})"
            for row, label in enumerate(self.labels)
        )
        return Head(labels, self.weight, self.bias)


@dataclass(frozen=True)
class Model:
    """A complete classifier."""

    trunk: Trunk
    head: Head

    @classmethod
    def with_zero_head(cls, trunk: Trunk, labels: tuple[str, ...] = ()) -> "Model":
        return cls(trunk, Head.create_empty(trunk.architecture.width).with_labels(labels))

    @property
    def weights(self) -> dict[str, Array]:
        return {**self.trunk.weights, HEAD_WEIGHT: self.head.weight, HEAD_BIAS: self.head.bias}

    def with_weights(self, updated_weights: Weights) -> "Model":
        """Return a model with `updated_weights` in place of its own, and a head without bounds.

        The trunk is the same object if none of its weights is updated.
        """
        trunk = self.trunk
        if any(name in trunk.weights for name in updated_weights):
            weights = {
                name: updated_weights.get(name, value) for name, value in trunk.weights.items()
            }
            trunk = replace(trunk, weights=weights)
        head_weight = updated_weights.get(HEAD_WEIGHT, self.head.weight)
        head_bias = updated_weights.get(HEAD_BIAS, self.head.bias)
        return Model(trunk, Head(self.head.labels, head_weight, head_bias))

    def filter_labels(self, predicate: Callable[[str], bool]) -> "Model":
        """Return a model with only the labels that satisfy `predicate`."""
        return Model(self.trunk, self.head.with_labels(tuple(filter(predicate, self.head.labels))))

    def validate_trainable(self, blocks: tuple[str, ...]) -> None:
        """Raise `InvalidInputError` unless `blocks` and the head can be trained."""
        architecture = self.trunk.architecture
        architecture.validate_blocks(blocks)
        subject = f"model {architecture.name:.80}"
        if missing_names := set(self.get_trained_weight_names(blocks)) - self.weights.keys():
            raise InvalidInputError(f"{subject} has no weight {min(missing_names)!r:.80}")
        label_count = len(self.head.labels)
        if not label_count:
            raise InvalidInputError(f"{subject} has no labels to train")
        actual_shapes = (self.head.weight.shape, self.head.bias.shape)
        expected_shapes = ((label_count, architecture.width), (label_count,))
        if actual_shapes != expected_shapes:
            raise InvalidInputError(
                f"the head does not fit the trunk of {subject}: expected weight and bias shapes "
                f"{expected_shapes}, got {actual_shapes}"
            )

    def get_trained_weight_names(self, blocks: tuple[str, ...]) -> tuple[str, ...]:
        """Return the names of the weights in `blocks` and in the head, which is always trained."""
        trunk_names = (
            name
            for block in self.trunk.architecture.blocks
            if block.name in blocks
            for name in block.weights
        )
        return (*trunk_names, HEAD_WEIGHT, HEAD_BIAS)
