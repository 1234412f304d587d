"""The gradient rule for Conv, which lowers it to matrix products.

MatMul is ONNX Runtime's fastest operator on every processor. A tap is one position of the kernel.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from opl.trainers.core.model import Array
from opl.trainers.engines.rules import winograd
from opl.trainers.engines.rules.call import GradientRule, OperatorCall
from opl.trainers.engines.rules.windows import (
    MAX_TABLE_ENTRIES,
    WindowAxis,
    build_window_table,
    from_pixel_major,
    get_window_axes,
    to_pixel_major,
)
from opl.trainers.engines.symbolic.functions import (
    gather_by_table,
    matmul,
    scatter_add,
    transpose_matrix,
)
from opl.trainers.engines.symbolic.kernels import PADDING_INDEX
from opl.trainers.engines.symbolic.tensor import SymbolicTensor, attach_backward

# Approximate costs, in multiply-adds of a large matrix product. Only their ratios matter, and those
# are similar from a Cortex-A72 to a desktop, since caches scale with arithmetic throughput.
_WRITE_COST = 12  # writing one activation
_ROW_COPY_COST = 300  # starting to copy one row
_WEIGHT_PASS_COST = 30  # one pass over one weight, which is seldom in the cache


class _ConvLowering(NamedTuple):
    cost: float  # of the forward and backward passes
    emit: Callable[[], SymbolicTensor]  # returns the output in pixel-major layout


def _trace_conv(call: OperatorCall) -> SymbolicTensor:
    x, weight = call[0], call[1]
    group_count = call.get_attribute("group", 1)
    window_axes = get_window_axes(call, weight.shape[2:])
    if x.shape[1] != weight.shape[1] * group_count or weight.shape[0] % group_count:
        raise ValueError(
            f"weight shape {weight.shape} with group={group_count} "
            f"does not match input shape {x.shape}"
        )
    lowerings = _list_lowerings(x, weight, window_axes, group_count)
    cheapest = min(lowerings, key=lambda lowering: lowering.cost)
    y = from_pixel_major(cheapest.emit(), call.output_shape)
    bias = call.get_optional_input(2)
    return y + bias.reshape(-1, *(1,) * len(window_axes)) if bias else y


def _list_lowerings(
    x: SymbolicTensor, weight: SymbolicTensor, window_axes: Sequence[WindowAxis], group_count: int
) -> Iterator[_ConvLowering]:
    """Yield each algorithm that can compute the convolution, with its estimated cost."""
    batch_size, channel_count = x.shape[:2]
    filter_count = weight.shape[0]
    table = build_window_table(window_axes)
    tap_count, pixel_count = table.shape
    is_depthwise = 1 < group_count == channel_count == filter_count
    # There is one product in the forward pass, and there are two in the backward pass.
    if is_depthwise:
        product_cost = 3 * channel_count * _WRITE_COST
    else:
        product_cost = 3 * (filter_count * channel_count // group_count)
    # The windows are gathered, and their gradient is scattered if the input requires one.
    copy_count = 3 if x.requires_gradient else 1
    direct_cost = (
        batch_size * table.size * (product_cost + copy_count * channel_count * _WRITE_COST)
    )

    if is_depthwise:
        yield _ConvLowering(
            direct_cost * len(_find_active_taps(table)) / tap_count,
            partial(_convolve_depthwise, to_pixel_major(x), weight, table),
        )
    elif group_count == tap_count == 1:
        yield _ConvLowering(0, partial(_convolve_pointwise, to_pixel_major(x), weight, table))
    else:
        row_cost = copy_count * _ROW_COPY_COST * table.size
        transpose_cost = 4 * _WRITE_COST * x.size
        yield _ConvLowering(
            direct_cost + row_cost * channel_count + transpose_cost,
            partial(_convolve_planes, x, weight, table, group_count),
        )
        if group_count == 1 and table.size * batch_size <= MAX_TABLE_ENTRIES:
            yield _ConvLowering(
                direct_cost + row_cost * batch_size + 2 * _WEIGHT_PASS_COST * weight.size,
                partial(_convolve_patches, to_pixel_major(x), weight, table, batch_size),
            )

    if is_depthwise or group_count == 1:
        for tiling in winograd.list_tilings(window_axes):
            point_count = tiling.point_count
            channel_transform_cost = 1.6 * min(point_count, pixel_count) + 3 * _WRITE_COST
            point_cost = product_cost + (filter_count + channel_count) * channel_transform_cost
            tile_cost = batch_size * tiling.tile_count * point_count * point_cost
            transformed_weight_size = point_count * weight.size / tap_count
            kernel_cost = transformed_weight_size * (2 * tap_count + 4 * _WEIGHT_PASS_COST)
            yield _ConvLowering(
                tile_cost + kernel_cost,
                partial(winograd.convolve_tiles, to_pixel_major(x), weight, tiling, batch_size),
            )


def _convolve_pointwise(x: SymbolicTensor, weight: SymbolicTensor, table: Array) -> SymbolicTensor:
    filter_count, channel_count = weight.shape[:2]
    pixels = gather_by_table(x, table).reshape(-1, channel_count)
    return matmul(pixels, transpose_matrix(weight.reshape(filter_count, channel_count)))


def _find_active_taps(table: Array) -> Array:
    """Return the indices of the taps that read any pixel, or of all taps if none does.

    On a very small feature map, most taps read only padding.
    """
    is_active = (table != PADDING_INDEX).any(axis=1)
    return np.flatnonzero(is_active == is_active.max())


def _convolve_depthwise(x: SymbolicTensor, weight: SymbolicTensor, table: Array) -> SymbolicTensor:
    """Sum the products of each tap's weights with a shifted copy of `x`."""
    channel_count = weight.shape[0]
    active_taps = _find_active_taps(table)
    tap_weights = transpose_matrix(weight.reshape(channel_count, -1))
    kernel = gather_by_table(tap_weights.reshape(len(table), 1, channel_count), active_taps)
    table = table[active_taps]

    def gather_windows() -> SymbolicTensor:
        return gather_by_table(x, table).reshape(len(table), -1, channel_count)

    def propagate_gradient(g: SymbolicTensor) -> list[SymbolicTensor]:
        kernel_gradient = (gather_windows() * g).sum([1])
        x_gradient = scatter_add((g * kernel).reshape(table.size, -1), table, x.shape[0])
        return [x_gradient, kernel_gradient]

    return attach_backward((gather_windows() * kernel).sum([0]), [x, kernel], propagate_gradient)


def _convolve_patches(
    x: SymbolicTensor, weight: SymbolicTensor, table: Array, batch_size: int
) -> SymbolicTensor:
    """Multiply one row of (taps, channels) for each pixel of each sample by the kernels."""
    filter_count, channel_count = weight.shape[:2]
    pixel_indices = table.T[:, None, :]
    row_indices = np.where(
        pixel_indices == PADDING_INDEX,
        PADDING_INDEX,
        pixel_indices * batch_size + np.arange(batch_size)[:, None],
    )
    patches = gather_by_table(x.reshape(-1, channel_count), row_indices)
    patches = patches.reshape(-1, len(table) * channel_count)
    kernels = weight.reshape(filter_count, channel_count, -1).transpose(0, 2, 1)
    return matmul(patches, transpose_matrix(kernels.reshape(filter_count, -1)))


def _convolve_planes(
    x: SymbolicTensor, weight: SymbolicTensor, table: Array, group_count: int
) -> SymbolicTensor:
    """Multiply one shifted plane for each channel and tap by each group's kernels."""
    batch_size, channel_count = x.shape[:2]
    filter_count = weight.shape[0]
    filter_size = weight.size // filter_count
    channel_major = x.transpose(1, *range(2, x.rank), 0).reshape(channel_count, -1, batch_size)
    planes = gather_by_table(channel_major, table, 1)
    if group_count == 1:
        return matmul(
            transpose_matrix(planes.reshape(filter_size, -1)),
            transpose_matrix(weight.reshape(-1, filter_size)),
        )
    product = matmul(
        weight.reshape(group_count, -1, filter_size), planes.reshape(group_count, filter_size, -1)
    )
    return transpose_matrix(product.reshape(filter_count, -1))


RULES: dict[str, GradientRule] = {"Conv": _trace_conv}
