"""Tests whether mirroring preserves a label, from that label's own images.

If a label's images are as likely as their mirror images, mirroring cannot confuse it with another
label. The test therefore needs no other label, and holds when `left` and `right` are on two nodes.
"""

from functools import cache

import numpy as np
from cachetools import LRUCache

from opl.protocol.limits import MAX_LABELS
from opl.trainers.core.model import Array, Recipe
from opl.trainers.data.hashing import hash_to_int64
from opl.trainers.data.samples import Samples

_MIN_IMAGE_COUNT = 10  # fewer cannot show an asymmetry, so they are not mirrored
# The images tested for each label. More would also detect biases that are too slight to matter.
_IMAGE_COUNT_BOUNDS = (24, 96)
_TOTAL_IMAGE_COUNT = 480  # shared by the labels, since one training step may test them all
_MAX_SIDE_PIXELS = 48
_LAYOUT_SIDE_PIXELS = 8
_FILTER_SIDE_PIXELS = 5
_FILTER_COUNT = 32
_SCALE_COUNT = 3
_SIGN_DRAW_COUNT = 1000
_SIGNIFICANCE_LEVEL = 0.005  # for each group of features

_results: LRUCache[int, bool] = LRUCache(MAX_LABELS)  # by a hash of the images that were tested


def is_label_mirror_symmetric(samples: Samples, label_index: int, recipe: Recipe) -> bool:
    """Return whether the images of one label show no preference for left or right."""
    rows = np.flatnonzero(samples.targets == label_index)
    if len(rows) < _MIN_IMAGE_COUNT:
        return False
    image_count = np.clip(_TOTAL_IMAGE_COUNT // len(samples.labels), *_IMAGE_COUNT_BOUNDS)
    rows = rows[np.argsort(samples.keys[rows])[:image_count]]  # keys are hashes
    cache_key = hash_to_int64(samples.keys[rows].tobytes() + recipe.model_dump_json().encode())
    if cache_key not in _results:
        batch_count = -(-len(rows) // recipe.inference_batch_size)
        batches = map(samples.read_batch, np.array_split(rows, batch_count))
        images = np.concatenate([_reduce_images(batch, _MAX_SIDE_PIXELS) for batch in batches])
        _results[cache_key] = are_images_mirror_symmetric(images)
    return _results[cache_key]


def are_images_mirror_symmetric(images: Array) -> bool:
    """Return False if `images` (count, height, width, channels) differ from their mirror images."""
    differences = []  # by image, then by group of features
    for image in images.astype(np.float32)[:, None]:
        pairs = zip(_compute_features(image), _compute_features(image[:, :, ::-1]), strict=True)
        differences.append([original - mirrored for original, mirrored in pairs])
    return all(
        _compute_p_value(np.stack(group)) > _SIGNIFICANCE_LEVEL
        for group in zip(*differences, strict=True)
    )


def _reduce_images(images: Array, max_side_pixels: int) -> Array:
    """Average square cells of pixels, about the centre so that mirroring commutes with this."""
    count, height, width, channel_count = images.shape
    factor = min(-(-max(height, width) // max_side_pixels), height, width)
    cells = images[:, : height - height % factor]
    excess = width % factor
    crops = {excess // 2, excess - excess // 2}  # two if the excess is odd
    shape = (count, height // factor, factor, width // factor, factor, channel_count)
    reduced = [
        cells[:, :, left : left + width - excess].reshape(shape).mean((2, 4), np.float32)
        for left in crops
    ]
    return np.asarray(np.mean(reduced, axis=0))


def _compute_features(image: Array) -> list[Array]:
    """Return groups of features of a batch of one: its layout, its shapes and its outlines."""
    groups = [_reduce_images(image, _LAYOUT_SIDE_PIXELS).ravel(), *_compute_shape_features(image)]
    if min(image.shape[1:3]) >= _FILTER_SIDE_PIXELS:
        # An outline is the same for a dark and a bright object, on any background.
        squared_gradients = np.square(np.gradient(image, axis=(1, 2))).sum(axis=0)
        groups += _compute_shape_features(np.sqrt(squared_gradients.mean(axis=3, keepdims=True)))
    return groups


def _compute_shape_features(image: Array) -> list[Array]:
    """Return the pooled responses of random filters at each scale."""
    groups: list[Array] = []
    filters = _create_filters(image.shape[3])
    while len(groups) < _SCALE_COUNT and min(image.shape[1:3]) >= _FILTER_SIDE_PIXELS:
        windows = np.lib.stride_tricks.sliding_window_view(image[0], filters.shape[1:])
        responses = filters.reshape(_FILTER_COUNT, -1) @ windows.reshape(-1, filters[0].size).T
        squares = np.square(responses)
        # Pooling ignores a shape's position. The even statistics also ignore its polarity.
        statistics = [
            np.cbrt((squares * responses).mean(axis=1)),
            np.square(squares).mean(axis=1) ** 0.25,
            responses.max(axis=1),
            responses.min(axis=1),
            np.sqrt(squares.max(axis=1)),
        ]
        groups.append(np.concatenate(statistics))
        image = _reduce_images(image, -(-max(image.shape[1:3]) // 2))
    return groups


@cache
def _create_filters(channel_count: int) -> Array:
    """Return random filters (count, side, side, channels) that do not respond to a flat area."""
    shape = (_FILTER_COUNT, _FILTER_SIDE_PIXELS, _FILTER_SIDE_PIXELS, channel_count)
    filters = np.random.default_rng(0).standard_normal(shape, np.float32)
    filters += filters.sum(axis=3, keepdims=True)  # brightness matters more than colour
    filters -= filters.mean(axis=(1, 2), keepdims=True)
    return filters


def _compute_p_value(differences: Array) -> float:
    """Return how often random signs give the rows of `differences` as long a mean as they have."""
    differences = differences / (np.sqrt(np.square(differences).mean(axis=0)) + 1e-3)
    differences /= np.linalg.norm(differences, axis=1, keepdims=True) + 1e-3
    signs = np.random.default_rng(0).choice([-1, 1], (_SIGN_DRAW_COUNT, len(differences)))
    lengths = np.linalg.norm(signs @ differences, axis=1)
    return float((lengths >= np.linalg.norm(differences.sum(axis=0))).mean())
