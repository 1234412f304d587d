"""Gradient rules for the matrix products of dense and attention layers."""

import math

from opl.trainers.engines.rules.call import GradientRule, OperatorCall
from opl.trainers.engines.symbolic.functions import matmul, transpose_matrix
from opl.trainers.engines.symbolic.tensor import SymbolicTensor


def _trace_matmul(call: OperatorCall) -> SymbolicTensor:
    a, b = call[0], call[1]
    product = matmul(a.reshape_to_rank(max(a.rank, 2)), b.reshape(-1, 1) if b.rank == 1 else b)
    return product.reshape(*call.output_shape)


def _trace_gemm(call: OperatorCall) -> SymbolicTensor:
    a = transpose_matrix(call[0]) if call.get_attribute("transA") else call[0]
    b = transpose_matrix(call[1]) if call.get_attribute("transB") else call[1]
    product = matmul(a, b).scale_by(call.get_attribute("alpha", 1.0))
    bias = call.get_optional_input(2)
    return product + bias.scale_by(call.get_attribute("beta", 1.0)) if bias else product


def _trace_einsum(call: OperatorCall) -> SymbolicTensor:
    """Restate an Einsum of two tensors, as in Keras's attention layers, as a batched product."""
    equation = call.get_attribute("equation").decode().replace(" ", "")
    left_side, arrow, output_term = equation.partition("->")
    terms = left_side.split(",")
    if not arrow or len(terms) != 2 or any(len(set(term)) != len(term) for term in terms):
        raise call.create_no_gradient_error(
            f"for the equation {equation!r:.80}; expected two inputs, an explicit output, "
            "and no ellipsis or repeated axis in an input"
        )
    a_term, b_term = terms
    axis_lengths = dict(zip(a_term + b_term, call[0].shape + call[1].shape, strict=True))
    batch_axes = [axis for axis in output_term if axis in a_term and axis in b_term]
    inner_axes = [axis for axis in a_term if axis in b_term and axis not in output_term]
    row_axes = [axis for axis in output_term if axis in a_term and axis not in batch_axes]
    column_axes = [axis for axis in output_term if axis in b_term and axis not in batch_axes]

    def to_matrices(x: SymbolicTensor, term: str, *groups: list[str]) -> SymbolicTensor:
        """Merge each of `groups` into one axis of `x`, and sum over the other axes of `term`."""
        grouped_axes = [axis for group in groups for axis in group]
        summed_indices = [term.index(axis) for axis in term if axis not in grouped_axes]
        x = x.sum(summed_indices).transpose(*map(term.index, grouped_axes), *summed_indices)
        return x.reshape(*(math.prod(axis_lengths[axis] for axis in group) for group in groups))

    product = matmul(
        to_matrices(call[0], a_term, batch_axes, row_axes, inner_axes),
        to_matrices(call[1], b_term, batch_axes, inner_axes, column_axes),
    )
    product_axes = batch_axes + row_axes + column_axes
    product = product.reshape(*(axis_lengths[axis] for axis in product_axes))
    return product.transpose(*map(product_axes.index, output_term))


RULES: dict[str, GradientRule] = {
    "Einsum": _trace_einsum,
    "Gemm": _trace_gemm,
    "MatMul": _trace_matmul,
}
