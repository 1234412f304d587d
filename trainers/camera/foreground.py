"""Finds what differs between a frame and other frames of the same fixed camera.

A frame's `layers` are feature maps as float32 (rows, columns, channels), the finest first. Each
cell has unit length, so the distance between two cells is one minus their product.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image

from opl.protocol.schema import Region
from opl.trainers.core.model import Array

_TILES_PER_SIDE = 4
_TILE_HEIGHT = 12
_TILE_WIDTH = 16
SIGNATURE_SHAPE = (_TILES_PER_SIDE**2, 2 * _TILE_HEIGHT * _TILE_WIDTH)
# Unrelated photos stay below about 0.13, and most frames of one camera exceed 0.3.
_MIN_VIEWPOINT_CORRELATION = 0.2

_MAX_NEIGHBOUR_COUNT = 4
# A frame is empty if no cell's distance exceeds the median by this much, and none is large.
_MAX_EMPTY_CONTRAST = 0.15
_MAX_EMPTY_DISTANCE = 0.4
MIN_CLEAR_CONTRAST = 0.3  # an object nearly always exceeds this, and light alone seldom does

_BOX_LEVEL = 0.7  # of the range from the lower quartile of the distances to their maximum
_BOX_MARGIN_FACTOR = 1.2
_BOX_UPSAMPLING_FACTOR = 2


def compute_signature(image: Image.Image) -> Array:
    """Return the edge directions in each tile of `image`, which depend little on the light."""
    size = (_TILES_PER_SIDE * _TILE_WIDTH + 2, _TILES_PER_SIDE * _TILE_HEIGHT + 2)
    thumbnail = image.resize(size, Image.Resampling.BOX).convert("L")
    brightness = np.log(np.asarray(thumbnail, np.float32) + 8)
    gradients = np.moveaxis(np.gradient(brightness), 0, -1)[1:-1, 1:-1]
    gradients /= np.linalg.norm(gradients, axis=-1, keepdims=True) + 0.01
    tiles = gradients.reshape(_TILES_PER_SIDE, _TILE_HEIGHT, _TILES_PER_SIDE, _TILE_WIDTH, 2)
    tiles = tiles.swapaxes(1, 2).reshape(_TILES_PER_SIDE**2, -1, 2)
    return normalise_vectors((tiles - tiles.mean(axis=1, keepdims=True)).reshape(SIGNATURE_SHAPE))


def count_viewpoint_matches(signature: Array, other_signatures: Sequence[Array] | Array) -> int:
    """Return how many of `other_signatures` correlate with `signature` in most tiles."""
    if not len(other_signatures):
        return 0
    correlations = np.einsum("tv,ntv->nt", signature, np.asarray(other_signatures))
    return int((np.median(correlations, axis=1) >= _MIN_VIEWPOINT_CORRELATION).sum())


def normalise_vectors(vectors: Array) -> Array:
    """Scale `vectors` to unit length along the last axis."""
    normalised: Array = vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-6)
    return normalised


@dataclass(frozen=True)
class CellDistances:
    """For each layer, the sorted distances (rows, columns, frames) to the same cell elsewhere."""

    layers: tuple[Array, ...]

    @classmethod
    def from_layers(
        cls, layers: Sequence[Array], others: Sequence[Sequence[Array]]
    ) -> "CellDistances":
        """Compare a frame's `layers` with those of each of `others`, which must not be empty."""
        distances = []
        for index, layer in enumerate(layers):
            products = [np.einsum("rcv,rcv->rc", layer, other[index]) for other in others]
            distances.append(np.sort(1 - np.stack(products, axis=-1), axis=-1).clip(0))
        return cls(tuple(distances))

    @cached_property
    def nearest(self) -> Array:
        """Each cell's distance to its nearest neighbours, which are those in similar light."""
        neighbour_count = np.clip(self.layers[0].shape[-1] // 2, 1, _MAX_NEIGHBOUR_COUNT)
        return _merge_layers([layer[..., :neighbour_count].mean(axis=-1) for layer in self.layers])

    @property
    def typical(self) -> Array:
        """Each cell's median distance, which is large at an object that stays for many frames."""
        return _merge_layers([layer[..., layer.shape[-1] // 2] for layer in self.layers])

    def find_foreground(self, region: Region | None = None) -> Region | None:
        """Return the box about what differs most within `region`, or None for an empty frame."""
        distances = _mask_outside(self.nearest, region)
        if (
            _compute_contrast(distances) < _MAX_EMPTY_CONTRAST
            and distances.max() < _MAX_EMPTY_DISTANCE
        ):
            distances = _mask_outside(self.typical, region)
            if _compute_contrast(distances) < MIN_CLEAR_CONTRAST:
                return None
        if self.layers[-1].shape == self.layers[0].shape:
            # Without a coarser layer, the most distant cells are only a part of the object.
            distances = _smooth_map(distances)
        return _find_peak_box(distances)


def measure_distance_maps(frames: Sequence[Sequence[Array]], background_count: int) -> Array:
    """Return `CellDistances.nearest` of each of `frames` against the first `background_count`."""
    layer_distances = []
    for layers in zip(*frames, strict=True):
        cells = np.stack(layers, axis=2, dtype=np.float32)  # (rows, columns, frames, channels)
        distances = 1 - cells @ cells[:, :, :background_count].swapaxes(2, 3)
        np.einsum("rcii->rci", distances[:, :, :background_count])[:] = np.inf  # to itself
        distances.sort(axis=-1)
        layer_distances.append(distances[..., :-1].clip(0).transpose(2, 0, 1, 3))
    return np.array(
        [CellDistances(layers).nearest for layers in zip(*layer_distances, strict=True)]
    )


def compute_contrasts(distance_maps: Array) -> Array:
    """Return the strength of the foreground in each of `distance_maps`."""
    return np.array([_compute_contrast(distances) for distances in distance_maps])


def _compute_contrast(distances: Array) -> float:
    return float(distances.max() - np.median(distances))


def _merge_layers(maps: Sequence[Array]) -> Array:
    """Return the geometric mean of `maps`, on the grid of the first."""
    row_count, column_count = maps[0].shape
    resized_maps = [_resize_map(values, row_count, column_count) for values in maps[1:]]
    merged: Array = np.prod([maps[0], *resized_maps], axis=0) ** (1 / len(maps))
    return merged


def _resize_map(values: Array, row_count: int, column_count: int) -> Array:
    image = Image.fromarray(np.ascontiguousarray(values, np.float32))
    return np.asarray(image.resize((column_count, row_count), Image.Resampling.BILINEAR))


def _smooth_map(values: Array) -> Array:
    values = np.pad(values, 1, mode="edge")
    for _ in range(2):
        values = (values[:-2] + 2 * values[1:-1] + values[2:]).T / 4
    return values


def _mask_outside(distances: Array, region: Region | None) -> Array:
    """Lower the cells that do not overlap `region` to the lower quartile of `distances`."""
    if region is None:
        return distances
    row_count, column_count = distances.shape
    left, top, right, bottom = region
    rows = slice(int(top * row_count), int(np.ceil(bottom * row_count)))
    columns = slice(int(left * column_count), int(np.ceil(right * column_count)))
    masked = np.minimum(distances, np.quantile(distances, 0.25))
    masked[rows, columns] = distances[rows, columns]
    return np.asarray(masked)


def _find_peak_box(distances: Array) -> Region:
    """Return the box about the connected cells that are nearly as distant as the most distant."""
    row_count, column_count = (_BOX_UPSAMPLING_FACTOR * size for size in distances.shape)
    distances = _resize_map(distances, row_count, column_count)
    floor = np.quantile(distances, 0.25)
    is_distant = distances - floor >= _BOX_LEVEL * (distances.max() - floor)
    component = distances == distances.max()
    while not np.array_equal(grown := _dilate(component) & is_distant, component):
        component = grown
    rows, columns = np.nonzero(component)
    start = np.array([columns.min() / column_count, rows.min() / row_count])
    stop = np.array([(columns.max() + 1) / column_count, (rows.max() + 1) / row_count])
    margin = (stop - start) * (_BOX_MARGIN_FACTOR - 1) / 2
    left, top, right, bottom = np.concatenate([start - margin, stop + margin]).clip(0, 1).tolist()
    return left, top, right, bottom


def _dilate(mask: Array) -> Array:
    mask = mask.copy()
    for view in (mask, mask.T):
        view[1:] |= view[:-1]
        view[:-1] |= view[1:]
    return mask
