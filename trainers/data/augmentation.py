"""Random, label-preserving transformations of a training batch."""

import numpy as np

from opl.trainers.core.model import Array, Recipe
from opl.trainers.data.mirror_symmetry import is_label_mirror_symmetric
from opl.trainers.data.samples import Samples

# Below a half, so that an asymmetry which the test misses still leaves the true label in the lead.
MIRROR_PROBABILITY = 0.25
_SIZE_DIVISOR = 8  # a shift or a mask covers at most an axis's size divided by this
_MAX_GAIN_CHANGE = 0.1  # a series is scaled about its mean by up to this fraction


class AugmentedSamples:
    """An implementation of `Samples` that returns a new random view on each read."""

    def __init__(self, samples: Samples, recipe: Recipe, rng: np.random.Generator) -> None:
        self.labels, self.targets, self.keys = samples.labels, samples.targets, samples.keys
        self.rng = rng
        self._samples = samples
        self._recipe = recipe
        self._may_mirror_by_label: dict[int, bool] = {}

    def read_batch(self, rows: Array) -> Array:
        may_mirror = np.array([self._may_mirror(target) for target in self.targets[rows].tolist()])
        return augment_batch(self._samples.read_batch(rows), self._recipe, self.rng, may_mirror)

    def _may_mirror(self, label_index: int) -> bool:
        # Grey images are often digits or letters, which mirroring would change.
        if self._recipe.kind != "image" or self._recipe.shape[2] != 3:
            return False
        if label_index not in self._may_mirror_by_label:
            is_symmetric = is_label_mirror_symmetric(self._samples, label_index, self._recipe)
            self._may_mirror_by_label[label_index] = is_symmetric
        return self._may_mirror_by_label[label_index]


def augment_batch(
    batch: Array, recipe: Recipe, rng: np.random.Generator, may_mirror: Array | bool
) -> Array:
    """Return a new batch of the same shape and type, or `batch` itself for rows and text.

    `may_mirror` tells, for each image or for all, whether mirroring preserves its label.
    """
    if recipe.kind == "image":
        return _augment_images(batch, rng, may_mirror)
    if recipe.kind == "audio":
        return _augment_spectrograms(batch, rng)
    if recipe.kind == "series":
        return _augment_series(batch, rng)
    return batch


def _augment_images(batch: Array, rng: np.random.Generator, may_mirror: Array | bool) -> Array:
    """Shift along both axes, and mirror some of the images."""
    batch_size, height, width, channel_count = batch.shape
    columns = _draw_shifted_indices(batch_size, width, rng)
    if channel_count == 3:
        is_mirrored = (rng.random(batch_size) < MIRROR_PROBABILITY) & may_mirror
        columns[is_mirrored] = columns[is_mirrored, ::-1]
    rows = _draw_shifted_indices(batch_size, height, rng) + height * np.arange(batch_size)[:, None]
    pixel_indices = (rows * width)[:, :, None] + columns[:, None, :]
    augmented: Array = batch.reshape(-1, channel_count).take(pixel_indices, axis=0)
    return augmented


def _augment_spectrograms(batch: Array, rng: np.random.Generator) -> Array:
    """Shift in time, and mask a range of frames and a range of bands."""
    batch_size, frame_count, band_count = batch.shape
    batch = _shift_in_time(batch, rng)
    frame_mask = _draw_range_mask(batch_size, frame_count, rng)
    band_mask = _draw_range_mask(batch_size, band_count, rng)
    mask = frame_mask[:, :, None] | band_mask[:, None, :]
    return np.where(mask, batch.mean(axis=(1, 2), keepdims=True), batch)


def _augment_series(batch: Array, rng: np.random.Generator) -> Array:
    """Shift in time and scale each column's amplitude, preserving its mean, such as gravity."""
    batch_size, step_count, column_count = batch.shape
    batch = _shift_in_time(batch, rng)
    mean = np.full((1, step_count), 1 / step_count, batch.dtype) @ batch
    gain = rng.uniform(1 - _MAX_GAIN_CHANGE, 1 + _MAX_GAIN_CHANGE, (batch_size, 1, column_count))
    augmented: Array = (batch - mean) * gain.astype(batch.dtype) + mean
    return augmented


def _shift_in_time(batch: Array, rng: np.random.Generator) -> Array:
    batch_size, step_count = batch.shape[:2]
    steps = _draw_shifted_indices(batch_size, step_count, rng)
    shifted: Array = batch[np.arange(batch_size)[:, None], steps]
    return shifted


def _draw_shifted_indices(batch_size: int, size: int, rng: np.random.Generator) -> Array:
    """Return (batch_size, size) indices, each row shifted at random and reflected at the ends."""
    max_shift = size // _SIZE_DIVISOR
    shifted = np.abs(np.arange(size) + rng.integers(-max_shift, max_shift + 1, (batch_size, 1)))
    indices: Array = np.minimum(shifted, 2 * (size - 1) - shifted)
    return indices


def _draw_range_mask(batch_size: int, size: int, rng: np.random.Generator) -> Array:
    """Return a (batch_size, size) mask with one random contiguous range in each row."""
    offsets = np.arange(size) - rng.integers(0, size, (batch_size, 1))
    lengths = rng.integers(0, size // _SIZE_DIVISOR + 1, (batch_size, 1))
    mask: Array = (offsets >= 0) & (offsets < lengths)
    return mask
