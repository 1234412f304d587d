"""Symbolic tensors, and reverse-mode differentiation that extends their graph with a backward pass.

Transposes are lazy. Arithmetic and sums work in storage order and propagate the permutation, and
consecutive transposes merge. A rule can therefore request any axis order, and data moves only where
two adjacent rules require different orders.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from opl.trainers.core.model import Array
from opl.trainers.engines.symbolic import kernels
from opl.trainers.engines.symbolic.operand import (
    BOOL,
    FLOAT32,
    DType,
    Operand,
    Shape,
    create_constant_operand,
    next_sequence_number,
)

# Maps a tensor's gradient to the gradient of each of its parents.
BackwardFunction: TypeAlias = Callable[["SymbolicTensor"], Sequence["SymbolicTensor"]]
# Maps (g, a, b, y) to the gradients of a and b.
BinaryGradientFunction: TypeAlias = Callable[
    ["SymbolicTensor", "SymbolicTensor", "SymbolicTensor", "SymbolicTensor"],
    tuple["SymbolicTensor", "SymbolicTensor"],
]


@dataclass(eq=False, slots=True)
class SymbolicTensor(Operand):
    """An operand that records how to propagate a gradient to its parents."""

    requires_gradient: bool = False  # whether it depends on a trained weight
    parents: Sequence[SymbolicTensor] = ()
    backward: BackwardFunction | None = None
    # The operation that produced it from `parents`, and that operation's arguments. Later
    # operations match on these in order to merge with it.
    origin_op: str = ""
    origin_data: Any = None
    sequence_number: int = field(default_factory=next_sequence_number)

    def get_storage(self) -> tuple[SymbolicTensor, Shape]:
        """Return the tensor in storage order, and the permutation that transposes it to this."""
        if self.origin_op == "transpose":
            return self.parents[0], self.origin_data
        return self, tuple(range(self.rank))

    def reshape(self, *shape: int) -> SymbolicTensor:
        if -1 in shape:
            inferred_length = self.size // -math.prod(shape)
            shape = tuple(inferred_length if length == -1 else length for length in shape)
        if shape == self.shape:
            return self
        base = self.parents[0] if self.origin_op == "reshape" else self
        if shape == base.shape:
            return base
        return attach_backward(
            base.view_as(shape), [base], lambda g: [g.reshape(*base.shape)], "reshape"
        )

    def transpose(self, *axes: int) -> SymbolicTensor:
        base, storage_order = self.get_storage()
        order = tuple(storage_order[axis] for axis in axes)
        if order == tuple(range(self.rank)):
            return base
        y = kernels.emit_transpose(base, order)
        return attach_backward(
            y, [base], lambda g: [g.transpose(*invert_permutation(order))], "transpose", order
        )

    def reshape_to_rank(self, rank: int) -> SymbolicTensor:
        """Prepend axes of length one until the tensor has `rank` axes."""
        return self.reshape(*self.get_shape_at_rank(rank))

    def expand(self, *shape: int) -> SymbolicTensor:
        y = kernels.emit_expand(self, shape)
        return attach_backward(y, [self], lambda g: [g.sum_to_shape(self.shape)])

    def sum(self, axes: Iterable[int], factor: float = 1) -> SymbolicTensor:
        """Return `factor` times the sum over `axes`, which remain with a length of one."""
        base, order = self.get_storage()
        storage_axes = {order[axis] for axis in axes if self.shape[axis] != 1}
        if not storage_axes:
            return self.scale_by(factor)
        total = kernels.emit_sum(base, storage_axes, factor)
        y = attach_backward(total, [base], lambda g: [g.scale_by(factor).expand(*base.shape)])
        return y.transpose(*order)

    def mean(self, axes: Sequence[int]) -> SymbolicTensor:
        return self.sum(axes, 1 / math.prod(self.shape[axis] for axis in axes))

    def sum_to_shape(self, shape: Shape) -> SymbolicTensor:
        """Sum over the axes that a broadcast from `shape` would expand."""
        aligned_shape = (1,) * (self.rank - len(shape)) + shape
        broadcast_axes = [axis for axis, length in enumerate(aligned_shape) if length == 1]
        return self.sum(broadcast_axes).reshape(*shape)

    def scale_by(self, factor: float) -> SymbolicTensor:
        """Multiply by `factor`, emitting no operator if it is 1."""
        return self if factor == 1 else self * factor

    def __add__(self, other: SymbolicTensor | float) -> SymbolicTensor:
        return apply_binary("Add", self, other, lambda g, a, b, y: (g, g))

    def __sub__(self, other: SymbolicTensor | float) -> SymbolicTensor:
        return apply_binary("Sub", self, other, lambda g, a, b, y: (g, -g.sum_to_shape(b.shape)))

    def __rsub__(self, other: float) -> SymbolicTensor:
        return create_constant(other) - self

    def __mul__(self, other: SymbolicTensor | float) -> SymbolicTensor:
        return apply_binary("Mul", self, other, lambda g, a, b, y: (g * b, g * a))

    def __truediv__(self, other: SymbolicTensor | float) -> SymbolicTensor:
        return apply_binary(
            "Div", self, other, lambda g, a, b, y: (g / b, -(g * y).sum_to_shape(b.shape) / b)
        )

    def __neg__(self) -> SymbolicTensor:
        return self * -1.0


def attach_backward(
    x: Operand,
    parents: Sequence[SymbolicTensor],
    backward: BackwardFunction,
    origin_op: str = "",
    origin_data: Any = None,
) -> SymbolicTensor:
    """Return `x` as a tensor that `backward` differentiates, however `x` was computed."""
    return SymbolicTensor(
        x.shape,
        x.dtype,
        x.source,
        x.output_index,
        requires_gradient=any(parent.requires_gradient for parent in parents),
        parents=parents,
        backward=backward,
        origin_op=origin_op,
        origin_data=origin_data,
    )


def detach_operand(x: Operand) -> SymbolicTensor:
    """Return `x` as a tensor with no gradient and no parents."""
    return SymbolicTensor(x.shape, x.dtype, x.source, x.output_index)


def create_constant(value: Array | float, dtype: Any = FLOAT32) -> SymbolicTensor:
    return detach_operand(create_constant_operand(value, dtype))


def apply_elementwise(
    op_type: str, inputs: Sequence[SymbolicTensor], dtype: DType | None = None, **attributes: Any
) -> SymbolicTensor:
    """Apply an elementwise operator, with no gradient."""
    return detach_operand(kernels.emit_elementwise(op_type, inputs, dtype, **attributes))


def apply_binary(
    op_type: str,
    a: SymbolicTensor,
    other: SymbolicTensor | float,
    gradient_function: BinaryGradientFunction | None = None,
) -> SymbolicTensor:
    """Apply a broadcasting operator. Without `gradient_function`, the output is boolean."""
    b = other if isinstance(other, SymbolicTensor) else create_constant(other)
    shape = a.shape if a.shape == b.shape else np.broadcast_shapes(a.shape, b.shape)
    # Compute in the storage order of a full-size operand that is lazily transposed.
    order = next(
        (x.origin_data for x in (a, b) if x.origin_op == "transpose" and x.shape == shape), None
    )
    if order is not None:
        inverse_order = invert_permutation(order)
        a, b = (
            x.reshape_to_rank(len(shape)).transpose(*inverse_order) if x.rank else x for x in (a, b)
        )
    if gradient_function is None:
        output = apply_elementwise(op_type, [a, b], BOOL)
    else:
        y = apply_elementwise(op_type, [a, b])

        def propagate_gradient(g: SymbolicTensor) -> list[SymbolicTensor]:
            return [
                gradient.sum_to_shape(x.shape) if x.requires_gradient else gradient
                for gradient, x in zip(gradient_function(g, a, b, y), (a, b), strict=True)
            ]

        output = attach_backward(y, [a, b], propagate_gradient, op_type)
    return output if order is None else output.transpose(*order)


def invert_permutation(permutation: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))


def compute_gradients(
    output: SymbolicTensor, output_gradient: SymbolicTensor, weights: Sequence[SymbolicTensor]
) -> list[SymbolicTensor]:
    """Backpropagate `output_gradient` from `output`, and return the gradients of `weights`."""
    gradients = {output: output_gradient}
    # Newest first, so that every consumer of a tensor is visited before the tensor.
    heap = [(-output.sequence_number, output)]
    while heap:
        _, tensor = heapq.heappop(heap)
        if tensor.backward is None:
            continue
        parent_gradients = tensor.backward(gradients.pop(tensor))
        for parent, gradient in zip(tensor.parents, parent_gradients, strict=True):
            if gradient.origin_op == "transpose":
                # A lazy transpose must end here, or it would spread to the saved activations.
                gradient = detach_operand(gradient)
            if parent in gradients:
                gradients[parent] = gradients[parent] + gradient
            elif parent.requires_gradient:
                gradients[parent] = gradient
                heapq.heappush(heap, (-parent.sequence_number, parent))
    return [
        gradients.get(weight) or create_constant(0.0).expand(*weight.shape) for weight in weights
    ]
