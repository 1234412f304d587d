"""Winograd's minimal filtering, for convolutions with a stride of one.

The feature map is divided into overlapping tiles. After a linear transform of tiles and kernels,
the convolution is one product over channels for each point of a tile: 36 products for 16 pixels of
a 3×3 convolution, where the direct sum has 144.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opl.trainers.core.model import Array
from opl.trainers.engines.rules.windows import WindowAxis, build_pixel_table
from opl.trainers.engines.symbolic.functions import (
    gather_by_table,
    matmul,
    scatter_add,
    transpose_matrix,
)
from opl.trainers.engines.symbolic.kernels import PADDING_INDEX
from opl.trainers.engines.symbolic.tensor import SymbolicTensor, attach_backward, create_constant

# Where the polynomials are evaluated. Infinity is an implicit last point. Rounding errors grow
# quickly with the number of points.
_INTERPOLATION_POINTS = (0, 1, -1, 0.5, -2, 2, -0.5)
_MAX_INPUT_TILE_LENGTH = len(_INTERPOLATION_POINTS) + 1
_MAX_POINT_COUNT = 64
_OUTPUT_TILE_LENGTHS = (2, 4)
# Up to this many pixels, one matrix over the whole feature map is cheaper than gathering tiles.
_MAX_DENSE_PIXEL_COUNT = 36


@dataclass(frozen=True)
class WinogradTiling:
    """A division of a convolution's output into tiles of `output_tile_shape`."""

    window_axes: Sequence[WindowAxis]
    output_tile_shape: Sequence[int]

    @property
    def input_tile_shape(self) -> list[int]:
        return [
            tile_length + axis.kernel_size - 1
            for tile_length, axis in zip(self.output_tile_shape, self.window_axes, strict=True)
        ]

    @property
    def point_count(self) -> int:
        return math.prod(self.input_tile_shape)

    @property
    def tile_count(self) -> int:
        return math.prod(
            math.ceil(axis.output_length / tile_length)
            for tile_length, axis in zip(self.output_tile_shape, self.window_axes, strict=True)
        )


def list_tilings(window_axes: Sequence[WindowAxis]) -> list[WinogradTiling]:
    """Return the tilings of a convolution that are accurate in float32."""
    if any(axis.stride != 1 or axis.dilation != 1 for axis in window_axes):
        return []
    tilings = []
    for tile_length in _OUTPUT_TILE_LENGTHS:
        tile_shape = [
            1 if axis.kernel_size == 1 else min(tile_length, axis.output_length)
            for axis in window_axes
        ]
        tiling = WinogradTiling(window_axes, tile_shape)
        if (
            max(tiling.input_tile_shape) <= _MAX_INPUT_TILE_LENGTH
            and tiling.point_count <= _MAX_POINT_COUNT
        ):
            tilings.append(tiling)
    return tilings


def convolve_tiles(
    x: SymbolicTensor, weight: SymbolicTensor, tiling: WinogradTiling, batch_size: int
) -> SymbolicTensor:
    """Apply a dense or depthwise convolution. Both `x` and the output are pixel-major."""
    filter_count = weight.shape[0]
    channel_count = x.shape[1] // batch_size
    point_count = tiling.point_count
    is_depthwise = weight.shape[1] != channel_count
    axis_matrices = [
        _compute_toom_cook_matrices(tile_length, kernel_size).kernel
        for tile_length, kernel_size in zip(tiling.output_tile_shape, weight.shape[2:], strict=True)
    ]
    kernel_matrix = functools.reduce(np.kron, axis_matrices)
    tap_weights = transpose_matrix(weight.reshape(-1, kernel_matrix.shape[1]))
    kernels = matmul(create_constant(kernel_matrix), tap_weights)
    kernels = kernels.reshape(point_count, -1, channel_count)

    def propagate_gradient(g: SymbolicTensor) -> list[SymbolicTensor]:
        g_transform, x_transform = _create_tile_transforms(tiling, is_backward=True)
        g_tiles = g_transform.to_points(g).reshape(point_count, -1, filter_count)
        # `x` is transformed again, since saving the forward tiles takes 2.25 times the memory.
        x_tiles = x_transform.to_points(x).reshape(point_count, -1, channel_count)
        if is_depthwise:
            kernel_gradient = (g_tiles * x_tiles).sum([1])
        else:
            kernel_gradient = matmul(transpose_matrix(g_tiles), x_tiles)
        tap_gradient = matmul(
            create_constant(kernel_matrix.T), kernel_gradient.reshape(point_count, -1)
        )
        weight_gradient = transpose_matrix(tap_gradient).reshape(*weight.shape)
        g_products = g_tiles * kernels if is_depthwise else matmul(g_tiles, kernels)
        return [x_transform.to_pixels(g_products), weight_gradient]

    input_transform, output_transform = _create_tile_transforms(tiling, is_backward=False)
    tiles = input_transform.to_points(x).reshape(point_count, -1, channel_count)
    products = tiles * kernels if is_depthwise else matmul(tiles, transpose_matrix(kernels))
    return attach_backward(output_transform.to_pixels(products), [x, weight], propagate_gradient)


class _ToomCookMatrices(NamedTuple):
    """For one axis, the transforms of an output tile, a kernel and an input tile to the points."""

    output: Array
    kernel: Array
    input: Array


@functools.cache
def _compute_toom_cook_matrices(tile_length: int, kernel_size: int) -> _ToomCookMatrices:
    point_count = tile_length + kernel_size - 1
    finite_points = np.array(_INTERPOLATION_POINTS[: point_count - 1], float)

    def build_vandermonde_matrix(column_count: int) -> Array:
        infinity_row = np.eye(column_count)[-1]
        return np.vstack([np.vander(finite_points, column_count, increasing=True), infinity_row])

    return _ToomCookMatrices(
        output=build_vandermonde_matrix(tile_length),
        kernel=build_vandermonde_matrix(kernel_size),
        input=np.linalg.inv(build_vandermonde_matrix(point_count)).T,
    )


class _TileTransform:
    """A linear map from (pixels, width) to (points, tiles × width), and its transpose."""

    def __init__(
        self, axis_matrices: Sequence[Array], axis_indices: Sequence[Array], lengths: Sequence[int]
    ) -> None:
        self._matrix = functools.reduce(np.kron, axis_matrices)
        self._table = build_pixel_table(axis_indices, lengths)
        self._pixel_count = math.prod(lengths)
        self._point_count = len(self._matrix)
        if self._pixel_count <= _MAX_DENSE_PIXEL_COUNT:
            one_hot_table = np.eye(self._pixel_count + 1)[self._table][..., :PADDING_INDEX]
            dense_matrix = np.tensordot(self._matrix, one_hot_table, 1)
            self._matrix = dense_matrix.reshape(-1, self._pixel_count)
            self._table = np.arange(self._pixel_count)[:, None]

    def to_points(self, pixels: SymbolicTensor) -> SymbolicTensor:
        tiles = gather_by_table(pixels, self._table).reshape(len(self._table), -1)
        return matmul(create_constant(self._matrix), tiles).reshape(self._point_count, -1)

    def to_pixels(self, points: SymbolicTensor) -> SymbolicTensor:
        """Apply the transpose of `to_points`."""
        tiles = matmul(create_constant(self._matrix.T), points.reshape(len(self._matrix), -1))
        return scatter_add(tiles.reshape(self._table.size, -1), self._table, self._pixel_count)


def _create_tile_transforms(
    tiling: WinogradTiling, *, is_backward: bool
) -> tuple[_TileTransform, _TileTransform]:
    """Return the transforms of a pass's source and of its destination.

    The input's gradient is a convolution with the mirrored kernel. The backward pass mirrors each
    tile instead, so that it can reuse the transformed kernel of the forward pass.
    """
    source_matrices, source_indices = [], []
    destination_matrices, destination_indices = [], []
    for axis, tile_length, input_tile_length in zip(
        tiling.window_axes, tiling.output_tile_shape, tiling.input_tile_shape, strict=True
    ):
        offsets = np.arange(input_tile_length)[:, None]
        if is_backward:
            indices = np.arange(0, axis.input_length, tile_length) + tile_length - 1 - offsets
            source_indices.append(indices + axis.pad_before)
        else:
            indices = np.arange(0, axis.output_length, tile_length) + offsets
            source_indices.append(indices - axis.pad_before)
        matrices = _compute_toom_cook_matrices(tile_length, axis.kernel_size)
        source_matrices.append(matrices.input)
        # Both passes write their pixels in the same order, so neither permutes them for the other.
        ascending = slice(None, None, -1 if is_backward else 1)
        destination_indices.append(indices[:tile_length][ascending])
        destination_matrices.append(matrices.output[:, ascending])
    input_lengths = [axis.input_length for axis in tiling.window_axes]
    output_lengths = [axis.output_length for axis in tiling.window_axes]
    source_lengths = output_lengths if is_backward else input_lengths
    destination_lengths = input_lengths if is_backward else output_lengths
    return (
        _TileTransform(source_matrices, source_indices, source_lengths),
        _TileTransform(destination_matrices, destination_indices, destination_lengths),
    )
