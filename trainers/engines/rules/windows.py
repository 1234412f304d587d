"""Sliding windows as tables of pixel indices, over feature maps in pixel-major layout.

That layout is (pixels, batch × channels). Each pixel is one long row, so a window is read by
copying whole rows, and a product over channels is one large matrix product. A table has one row for
each tap (a position of the kernel) and one column for each window.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opl.protocol.errors import InvalidInputError
from opl.trainers.core.model import Array
from opl.trainers.engines.graph import compute_same_padding
from opl.trainers.engines.rules.call import OperatorCall
from opl.trainers.engines.symbolic.kernels import PADDING_INDEX
from opl.trainers.engines.symbolic.operand import Shape
from opl.trainers.engines.symbolic.tensor import SymbolicTensor

# Tables are built before a graph's memory can be estimated, so they need a separate limit.
# A 7×7 window over a 512×512 feature map has 13 million entries.
MAX_TABLE_ENTRIES = 1 << 24


@dataclass(frozen=True)
class WindowAxis:
    """The geometry of a sliding window along one spatial axis."""

    input_length: int
    output_length: int
    kernel_size: int
    stride: int
    dilation: int
    pad_before: int
    pad_after: int

    def compute_input_indices(self) -> Array:
        """Return the (taps, outputs) indices that are read. Those of padding are out of range."""
        starts = np.arange(self.output_length) * self.stride - self.pad_before
        return starts + np.arange(self.kernel_size)[:, None] * self.dilation


def get_window_axes(call: OperatorCall, kernel_shape: Sequence[int]) -> list[WindowAxis]:
    """Return the geometry of a convolution or pooling along each spatial axis."""
    entry_count = math.prod(kernel_shape) * math.prod(call.output_shape[2:])
    if entry_count > MAX_TABLE_ENTRIES:
        raise InvalidInputError(
            f"the model's operator {call.op_type} is too large to train: its kernel size times "
            f"its output pixels is {entry_count:,}, and the limit is {MAX_TABLE_ENTRIES:,}"
        )
    rank = len(kernel_shape)
    auto_pad = call.get_attribute("auto_pad", b"NOTSET")
    pads = call.get_attribute("pads", [0] * 2 * rank)
    strides = call.get_attribute("strides", [1] * rank)
    dilations = call.get_attribute("dilations", [1] * rank)
    window_axes = []
    for axis, kernel_size in enumerate(kernel_shape):
        input_length = call[0].shape[2 + axis]
        output_length = call.output_shape[2 + axis]
        pad_before, pad_after = pads[axis], pads[rank + axis]
        if auto_pad.startswith(b"SAME"):
            dilated_kernel_size = (kernel_size - 1) * dilations[axis] + 1
            pad_before, pad_after = compute_same_padding(
                auto_pad, input_length, output_length, dilated_kernel_size, strides[axis]
            )
        window_axes.append(
            WindowAxis(
                input_length=input_length,
                output_length=output_length,
                kernel_size=kernel_size,
                stride=strides[axis],
                dilation=dilations[axis],
                pad_before=pad_before,
                pad_after=pad_after,
            )
        )
    return window_axes


def build_pixel_table(axis_indices: Sequence[Array], lengths: Sequence[int]) -> Array:
    """Combine each axis's (taps, windows) indices into one table of flat pixel indices.

    An index outside its axis's length in `lengths` gives `PADDING_INDEX`.
    """
    table = np.zeros((1, 1), np.int32)
    for indices, length in zip(axis_indices, lengths, strict=True):
        outer_indices = table[:, None, :, None]
        inner_indices = indices.astype(np.int32)[None, :, None, :]
        is_inside = (
            (outer_indices != PADDING_INDEX) & (inner_indices >= 0) & (inner_indices < length)
        )
        table = np.where(is_inside, outer_indices * length + inner_indices, PADDING_INDEX)
        table = table.reshape(table.shape[0] * table.shape[1], -1)
    return table


def build_window_table(window_axes: Sequence[WindowAxis]) -> Array:
    return build_pixel_table(
        [axis.compute_input_indices() for axis in window_axes],
        [axis.input_length for axis in window_axes],
    )


def to_pixel_major(x: SymbolicTensor) -> SymbolicTensor:
    """Convert (batch, channels, *spatial) to (pixels, batch × channels)."""
    return x.transpose(*range(2, x.rank), 0, 1).reshape(-1, x.shape[0] * x.shape[1])


def from_pixel_major(x: SymbolicTensor, shape: Shape) -> SymbolicTensor:
    """Convert (pixels, batch × channels) to `shape`, which is (batch, channels, *spatial)."""
    spatial_rank = len(shape) - 2
    order = (spatial_rank, spatial_rank + 1, *range(spatial_rank))
    return x.reshape(*shape[2:], *shape[:2]).transpose(*order)
