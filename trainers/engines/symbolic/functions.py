"""Differentiable operations on symbolic tensors, other than arithmetic."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from onnx import TensorProto

from opl.trainers.core.model import Array
from opl.trainers.engines.symbolic.kernels import PADDING_INDEX, gather_rows
from opl.trainers.engines.symbolic.operand import (
    FLOAT32,
    OperatorNode,
    apply_operator,
    create_int64_operand,
)
from opl.trainers.engines.symbolic.tensor import (
    SymbolicTensor,
    apply_binary,
    apply_elementwise,
    attach_backward,
    invert_permutation,
)

# Maps (g, x, y) to the gradient of x.
UnaryGradientFunction: TypeAlias = Callable[
    [SymbolicTensor, SymbolicTensor, SymbolicTensor], SymbolicTensor
]

_MAX_FLOAT32 = float(np.finfo(np.float32).max)


def apply_unary(
    op_type: str,
    x: SymbolicTensor,
    gradient_function: UnaryGradientFunction,
    *extra_inputs: SymbolicTensor,
    **attributes: Any,
) -> SymbolicTensor:
    """Apply an elementwise operator to `x`. `extra_inputs` receive no gradient."""
    base, order = x.get_storage()
    y = apply_elementwise(op_type, [base, *extra_inputs], **attributes)
    output = attach_backward(y, [base], lambda g: [gradient_function(g, base, y)], op_type)
    return output.transpose(*order)


def compute_comparison_mask(
    op_type: str, a: SymbolicTensor, b: SymbolicTensor | float
) -> SymbolicTensor:
    """Return 1.0 where the comparison `op_type` holds, otherwise 0.0.

    Multiplying by this mask is many times faster than Where.
    """
    return to_float32(apply_binary(op_type, a, b))


def compute_positive_mask(x: SymbolicTensor) -> SymbolicTensor:
    """Return 1.0 where `x` is positive, otherwise 0.0, in a single pass."""
    return apply_elementwise("HardSigmoid", [x], alpha=_MAX_FLOAT32, beta=0.0)


def to_float32(x: SymbolicTensor) -> SymbolicTensor:
    base, order = x.get_storage()
    return apply_elementwise("Cast", [base], FLOAT32, to=TensorProto.FLOAT).transpose(*order)


def relu(x: SymbolicTensor) -> SymbolicTensor:
    return apply_unary("Relu", x, lambda g, x, y: g * compute_positive_mask(y))


def maximum(a: SymbolicTensor, b: SymbolicTensor) -> SymbolicTensor:
    """Return the elementwise maximum. In a tie, `a` receives the gradient."""

    def compute_input_gradients(
        g: SymbolicTensor, a: SymbolicTensor, b: SymbolicTensor, y: SymbolicTensor
    ) -> tuple[SymbolicTensor, SymbolicTensor]:
        b_gradient = g * compute_comparison_mask("Greater", b, a)
        return g - b_gradient, b_gradient

    return apply_binary("Max", a, b, compute_input_gradients)


def transpose_matrix(x: SymbolicTensor) -> SymbolicTensor:
    """Swap the last two axes of `x`."""
    return x.transpose(*range(x.rank - 2), x.rank - 1, x.rank - 2)


def matmul(a: SymbolicTensor, b: SymbolicTensor) -> SymbolicTensor:
    """Return the batched matrix product. A transposed operand is read without a copy."""
    if a.rank > 2 and b.rank == 2:
        return matmul(a.reshape(-1, a.shape[-1]), b).reshape(*a.shape[:-1], b.shape[1])
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    left, is_left_transposed = _unwrap_matrix_transpose(a)
    right, is_right_transposed = _unwrap_matrix_transpose(b)
    if is_left_transposed and is_right_transposed and math.prod(shape) < left.size:
        return transpose_matrix(matmul(right, left))  # the output is the cheapest to transpose
    if is_left_transposed or is_right_transposed:
        product = apply_operator(
            "FusedMatMul",
            [left, right],
            shape,
            FLOAT32,
            "com.microsoft",
            transA=int(is_left_transposed),
            transB=int(is_right_transposed),
        )
    else:
        product = apply_operator("MatMul", [left, right], shape)

    def propagate_gradient(g: SymbolicTensor) -> list[SymbolicTensor]:
        if is_left_transposed:
            left_gradient = matmul(b, transpose_matrix(g))
        else:
            left_gradient = matmul(g, transpose_matrix(b))
        if is_right_transposed:
            right_gradient = matmul(transpose_matrix(g), a)
        else:
            right_gradient = matmul(transpose_matrix(a), g)
        return [left_gradient.sum_to_shape(left.shape), right_gradient.sum_to_shape(right.shape)]

    return attach_backward(product, [left, right], propagate_gradient)


def _unwrap_matrix_transpose(x: SymbolicTensor) -> tuple[SymbolicTensor, bool]:
    """Return (storage, True) if `x` lazily swaps its last two axes, otherwise (`x`, False)."""
    base, order = x.get_storage()
    if order == (*range(x.rank - 2), x.rank - 1, x.rank - 2):
        return base, True
    return x, False


def concat(parts: Sequence[SymbolicTensor], axis: int) -> SymbolicTensor:
    """Concatenate `parts` along `axis`, in the storage order of the largest part."""
    if len(parts) == 1:
        return parts[0]
    _, order = max(parts, key=lambda part: part.size).get_storage()
    parts = [part.transpose(*invert_permutation(order)) for part in parts]
    storage_axis = order[axis]
    lengths = [part.shape[storage_axis] for part in parts]
    shape = parts[0].get_resized_shape(storage_axis, sum(lengths))
    y = apply_operator("Concat", parts, shape, axis=storage_axis)
    output = attach_backward(y, parts, lambda g: split_detached(g, storage_axis, lengths))
    return output.transpose(*order)


def split_detached(x: SymbolicTensor, axis: int, lengths: Sequence[int]) -> list[SymbolicTensor]:
    """Split `x` along `axis` in one pass, with no gradient."""
    node = OperatorNode(
        "Split", [x, create_int64_operand(lengths)], {"axis": axis}, output_count=len(lengths)
    )
    return [
        SymbolicTensor(x.get_resized_shape(axis, length), x.dtype, node, index)
        for index, length in enumerate(lengths)
    ]


def split(x: SymbolicTensor, axis: int, lengths: Sequence[int]) -> list[SymbolicTensor]:
    stops = itertools.accumulate(lengths)
    return [
        pad(x, {axis: (length - stop, stop - x.shape[axis])})
        for length, stop in zip(lengths, stops, strict=True)
    ]


def pad(x: SymbolicTensor, pad_widths: dict[int, tuple[int, int]]) -> SymbolicTensor:
    """Pad `x` with zeros. `pad_widths` maps axes to (before, after); a negative width crops."""
    base, order = x.get_storage()
    storage_widths = {order[axis]: widths for axis, widths in pad_widths.items() if any(widths)}
    if not storage_widths:
        return x
    starts, ends = zip(*(storage_widths.get(axis, (0, 0)) for axis in range(x.rank)), strict=True)
    shape = tuple(map(sum, zip(base.shape, starts, ends, strict=True)))
    inverse_widths = {axis: (-before, -after) for axis, (before, after) in storage_widths.items()}
    y = apply_operator("Pad", [base, create_int64_operand(starts + ends)], shape)
    return attach_backward(y, [base], lambda g: [pad(g, inverse_widths)]).transpose(*order)


def gather_by_table(x: SymbolicTensor, table: Array, axis: int = 0) -> SymbolicTensor:
    """Select the entries of `x` along `axis` at the constant indices in the flattened `table`.

    Windows, tiles, strided slices and non-zero padding are all read this way.
    """
    base, order = x.get_storage()
    indices = table.reshape(-1)
    storage_axis = order[axis]
    y = gather_rows(base, indices, storage_axis)
    output = attach_backward(
        y, [base], lambda g: [scatter_add(g, indices, x.shape[axis], storage_axis)]
    )
    return output.transpose(*order)


def scatter_add(x: SymbolicTensor, table: Array, length: int, axis: int = 0) -> SymbolicTensor:
    """Add each entry of `x` along `axis` to the one of `length` rows that `table` gives for it.

    This is the transpose of `gather_by_table`.
    """
    indices = table.reshape(-1)
    padding_count = np.count_nonzero(indices == PADDING_INDEX)
    source_indices = np.argsort(indices, kind="stable")[padding_count:]
    source_counts = np.bincount(indices[source_indices], minlength=length)
    source_offsets = np.cumsum(source_counts) - source_counts
    # Rows with equally many sources are summed together, so that no zeros are added.
    sums = []
    sum_indices = np.full(length, PADDING_INDEX)
    summed_row_count = 0
    for source_count in np.unique(source_counts[source_counts > 0]).tolist():
        rows = np.flatnonzero(source_counts == source_count)
        term_table = source_indices[source_offsets[rows] + np.arange(source_count)[:, None]]
        terms = gather_by_table(x, term_table, axis)
        terms = terms.reshape(*x.shape[:axis], source_count, len(rows), *x.shape[axis + 1 :])
        sums.append(terms.sum([axis]).reshape(*x.get_resized_shape(axis, len(rows))))
        sum_indices[rows] = summed_row_count + np.arange(len(rows))
        summed_row_count += len(rows)
    return gather_by_table(concat(sums or [x], axis), sum_indices, axis)
