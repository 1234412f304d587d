"""Emits gathers, broadcasts, transposes and sums in the forms that ONNX Runtime runs fastest.

Gathers with constant indices merge with each other, and are deferred for as long as possible. A
tiled convolution leaves its pixels in tile order. Norms and activations do not depend on the order,
and the next convolution gathers its input anyway, so the gather that restores it seldom runs.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from opl.trainers.core.model import Array
from opl.trainers.engines.symbolic.operand import (
    DType,
    Operand,
    OperatorNode,
    RowGather,
    Shape,
    apply_operator,
    create_constant_operand,
    create_int64_operand,
)

PADDING_INDEX = -1  # in an index table, selects a row of zeros

# ONNX Runtime broadcasts one contiguous span at a time. Below this length, the overhead dominates.
_MIN_SPAN_LENGTH = 128


def gather_rows(x: Operand, indices: Array, axis: int = 0) -> Operand:
    """Select `indices` of `x` along `axis`. A preceding gather along axis 0 is merged."""
    output_shape = x.get_resized_shape(axis, len(indices))
    preceding = _get_row_gather(x) if axis == 0 else None
    if preceding and len(preceding.indices) == x.shape[0]:
        x = preceding.source
        indices = np.where(indices == PADDING_INDEX, indices, preceding.indices[indices])
    length = x.shape[axis]
    indices = indices.astype(np.int32, copy=False)
    if len(indices) == length and np.array_equal(indices, np.arange(length)):
        return x.view_as(output_shape)
    source = x
    if indices.min() == PADDING_INDEX:  # Gather counts negative indices from the end
        zeros = create_constant_operand(np.zeros(x.get_resized_shape(axis, 1)), x.dtype)
        padded_shape = x.get_resized_shape(axis, length + 1)
        source = apply_operator("Concat", [x, zeros], padded_shape, axis=axis)
    node = OperatorNode(
        "Gather",
        [source, create_constant_operand(indices, np.int32)],
        {"axis": axis},
        row_gather=RowGather(x, indices) if axis == 0 else None,
    )
    return Operand(x.get_resized_shape(axis, len(indices)), x.dtype, node).view_as(output_shape)


def _get_row_gather(x: Operand) -> RowGather | None:
    node = x.get_view_base().node
    return node.row_gather if node else None


def _get_row_permutation(x: Operand) -> Array | None:
    """Return the indices of the gather that produced `x`, if they are a permutation."""
    gather = _get_row_gather(x)
    if gather is None or gather.source.size != x.size:
        return None
    is_permutation = gather.indices.min() == 0 and np.bincount(gather.indices).max() == 1
    return gather.indices if is_permutation else None


def _permute_rows(x: Operand, permutation: Array) -> Operand:
    """Reorder `x`, viewed as `len(permutation)` rows of equal length."""
    rows = x.view_as((len(permutation), x.size // len(permutation)))
    return gather_rows(rows, permutation).view_as(x.shape)


def _unpermute_rows(x: Operand, permutation: Array) -> Operand:
    return _permute_rows(x, np.argsort(permutation))


def _is_row_invariant(x: Operand, shape: Shape, row_count: int) -> bool:
    """Return whether `x`, broadcast to `shape` and viewed as `row_count` rows, repeats one row."""
    aligned_shape = x.get_shape_at_rank(len(shape))
    first_varying_axis = next(
        (axis for axis, length in enumerate(aligned_shape) if length != 1), len(aligned_shape)
    )
    return math.prod(shape[:first_varying_axis]) % row_count == 0


def emit_elementwise(
    op_type: str, inputs: Sequence[Operand], dtype: DType | None, **attributes: Any
) -> Operand:
    """Emit an elementwise operator that broadcasts `inputs`."""
    input_shapes = {x.shape for x in inputs}
    shape = np.broadcast_shapes(*input_shapes) if len(input_shapes) > 1 else inputs[0].shape
    permutation = _choose_deferred_permutation(op_type, inputs, shape)
    if permutation is not None:
        inputs = [_unpermute_rows(x, permutation) if x.shape == shape else x for x in inputs]
    if input_shapes <= {shape, ()}:
        node_shape = max(inputs, key=lambda x: x.rank).get_view_base().shape
        operands = [x.view_as(node_shape) if x.rank else x for x in inputs]
    else:
        inputs = [_expand_trailing_axes(x, shape) for x in inputs]
        aligned_shapes = [x.get_shape_at_rank(len(shape)) for x in inputs]
        groups = _group_axes(shape, lambda axis: [lengths[axis] == 1 for lengths in aligned_shapes])
        node_shape = _merge_axes(shape, groups)
        operands = [
            x.view_as(_drop_leading_ones(_merge_axes(aligned_shape, groups)))
            for x, aligned_shape in zip(inputs, aligned_shapes, strict=True)
        ]
    output = apply_operator(op_type, operands, node_shape, dtype, **attributes).view_as(shape)
    return output if permutation is None else _permute_rows(output, permutation)


def _choose_deferred_permutation(
    op_type: str, inputs: Sequence[Operand], shape: Shape
) -> Array | None:
    """Return an input's row permutation that can be applied after the operator instead.

    The last full-size input decides. A gradient is the first input, so it adopts the row order of
    a saved activation.
    """
    permutations = [_get_row_permutation(x) for x in inputs if x.shape == shape]
    if op_type == "Add":  # so that a chain of residual sums changes its order only once
        permutations.sort(key=lambda permutation: permutation is not None)
    permutation = permutations[-1] if permutations else None
    if permutation is None:
        return None
    can_defer = all(
        x.shape == shape or _is_row_invariant(x, shape, len(permutation)) for x in inputs
    )
    return permutation if can_defer else None


def _expand_trailing_axes(x: Operand, shape: Shape) -> Operand:
    """Repeat a small `x` along the last axes of `shape`, so that it broadcasts in long spans."""
    if x.shape == shape or x.size == 1:
        return x
    aligned_shape = x.get_shape_at_rank(len(shape))
    expanded_shape = aligned_shape
    for start_axis in reversed(range(len(shape))):
        candidate_shape = aligned_shape[:start_axis] + shape[start_axis:]
        if _compute_span_length(expanded_shape, shape) >= _MIN_SPAN_LENGTH or math.prod(
            candidate_shape
        ) * 4 > math.prod(shape):
            break
        expanded_shape = candidate_shape
    return emit_expand(x, expanded_shape)


def _compute_span_length(input_shape: Shape, shape: Shape) -> int:
    """Return the length of the contiguous spans in a broadcast from `input_shape` to `shape`."""
    return _merge_axes(shape, _group_axes(shape, lambda axis: input_shape[axis] == 1))[-1]


def emit_expand(x: Operand, shape: Shape) -> Operand:
    """Emit a broadcast of `x` to `shape`."""
    size = math.prod(shape)
    if size == x.size:
        return x.view_as(shape)
    aligned_shape = x.get_shape_at_rank(len(shape))
    groups = _group_axes(shape, lambda axis: aligned_shape[axis] == 1)
    input_shape = _merge_axes(aligned_shape, groups)
    output_shape = _merge_axes(shape, groups)
    if input_shape == (1, x.size):  # Tile keeps a vector flat, which saves two reshapes
        repeats = create_int64_operand(output_shape[:1])
        output = apply_operator("Tile", [x.view_as((x.size,)), repeats], (size,))
    else:
        operands = [x.view_as(input_shape), create_int64_operand(output_shape)]
        output = apply_operator("Expand", operands, output_shape)
    return output.view_as(shape)


def emit_transpose(x: Operand, permutation: Shape) -> Operand:
    """Emit a transpose with as few axes as possible, since only two or three are fast."""
    if x.value is not None:
        return create_constant_operand(x.value.transpose(permutation), x.dtype)
    shape = tuple(x.shape[axis] for axis in permutation)
    input_axes = [axis for axis in range(x.rank) if x.shape[axis] != 1]
    output_axes = [axis for axis in permutation if axis in input_axes]
    input_groups = _group_axes(
        x.shape, lambda axis: output_axes.index(axis) - input_axes.index(axis)
    )
    output_groups = sorted(input_groups, key=lambda group: output_axes.index(group[0]))
    if output_groups == input_groups:
        return x.view_as(shape)
    merged_input = x.view_as(_merge_axes(x.shape, input_groups))
    group_permutation = [input_groups.index(group) for group in output_groups]
    if group_permutation == [2, 1, 0]:  # only moving a single axis has a fast path
        output = emit_transpose(emit_transpose(merged_input, (1, 2, 0)), (1, 0, 2))
    else:
        merged_shape = _merge_axes(x.shape, output_groups)
        output = apply_operator("Transpose", [merged_input], merged_shape, perm=group_permutation)
    return output.view_as(shape)


def emit_sum(x: Operand, axes: set[int], factor: float) -> Operand:
    """Emit `factor` times the sum of `x` over `axes`, which remain with a length of one.

    Leading axes are summed first, by a product with a constant row, which is far faster than
    ReduceSum.
    """
    shape = tuple(1 if axis in axes else length for axis, length in enumerate(x.shape))
    leading_rank = 0
    while (
        leading_rank < x.rank
        and shape[leading_rank] == 1
        and math.prod(x.shape[leading_rank + 1 :]) >= _MIN_SPAN_LENGTH
    ):
        leading_rank += 1
    row_count = math.prod(x.shape[:leading_rank])
    if row_count > 1:
        permutation = _get_row_permutation(x)
        if permutation is not None and row_count % len(permutation) == 0:
            x = _unpermute_rows(x, permutation)
        row_length = x.size // row_count
        factors = create_constant_operand(np.full(row_count, factor))
        rows = x.view_as((row_count, row_length))
        total = apply_operator("MatMul", [factors, rows], (row_length,))
        x = total.view_as((1,) * leading_rank + x.shape[leading_rank:])
        factor = 1
    if x.shape != shape:
        groups = _group_axes(x.shape, lambda axis: axis in axes)
        reduced_axes = create_int64_operand(
            index for index, group in enumerate(groups) if group[0] in axes
        )
        reduced_shape = _merge_axes(shape, (group for group in groups if group[0] not in axes))
        merged_input = x.view_as(_merge_axes(x.shape, groups))
        x = apply_operator("ReduceSum", [merged_input, reduced_axes], reduced_shape, keepdims=0)
    if factor != 1:
        x = emit_elementwise("Mul", [x, create_constant_operand(factor)], None)
    return x.view_as(shape)


def _group_axes(shape: Shape, key: Callable[[int], object]) -> list[list[int]]:
    """Group adjacent axes with an equal `key`, which an operator can treat as one axis.

    Axes of length one are omitted.
    """
    axes = (axis for axis, length in enumerate(shape) if length != 1)
    return [list(group) for _, group in itertools.groupby(axes, key)]


def _merge_axes(shape: Shape, groups: Iterable[Sequence[int]]) -> Shape:
    return tuple(math.prod(shape[axis] for axis in group) for group in groups)


def _drop_leading_ones(shape: Shape) -> Shape:
    return tuple(itertools.dropwhile(lambda length: length == 1, shape))
