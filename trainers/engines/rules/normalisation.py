"""Gradient rules for batch, layer, local response, instance and group normalisation.

PyTorch exports GroupNorm as Reshape, InstanceNormalization, Reshape, Mul and Add. The rules fuse
that pattern, so that it costs as much as a single operator.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from opl.trainers.engines.rules.call import GradientRule, OperatorCall
from opl.trainers.engines.symbolic.functions import apply_unary, pad, split
from opl.trainers.engines.symbolic.operand import Shape
from opl.trainers.engines.symbolic.tensor import (
    SymbolicTensor,
    apply_binary,
    apply_elementwise,
    attach_backward,
    create_constant,
    detach_operand,
    invert_permutation,
)


class NormalisationMoments:
    """The mean and variance of `x` over `axes`, computed in the storage order of `x`."""

    def __init__(self, x: SymbolicTensor, axes: Sequence[int]) -> None:
        self._base, self._order = x.get_storage()
        self._axes = [self._order[axis] for axis in axes]
        self.mean = self._base.mean(self._axes)
        self._centred = self._base - self.mean
        self.variance = (self._centred * self._centred).mean(self._axes)

    def normalise_input(
        self, scale: SymbolicTensor | None, bias: SymbolicTensor | None, epsilon: float
    ) -> SymbolicTensor:
        """Return `scale` × (x - mean) / sqrt(variance + `epsilon`) + `bias`."""
        x = self._base
        centred = self._centred
        axes = self._axes
        scale = self._to_storage_order(scale or create_constant(1.0))
        bias = self._to_storage_order(bias or create_constant(0.0))
        inverse_count = 1 / math.prod(x.shape[axis] for axis in axes)
        variance = self.variance + epsilon
        deviation = apply_elementwise("Sqrt", [variance])
        gain = detach_operand(scale) / deviation

        def propagate_gradient(g: SymbolicTensor) -> list[SymbolicTensor]:
            # Sum first, so that all but four of these operators work on small tensors.
            parameter_shape = np.broadcast_shapes(gain.shape, bias.shape)
            g_sum = g.sum_to_shape(parameter_shape)
            g_centred_sum = (g * centred).sum_to_shape(parameter_shape)
            averaging_gain = gain * inverse_count
            mean_term = (g_sum * averaging_gain).sum(axes)
            variance_term = (g_centred_sum * averaging_gain).sum(axes) / variance
            x_gradient = g * gain - (centred * variance_term + mean_term)
            scale_gradient = (g_centred_sum / deviation).sum_to_shape(scale.shape)
            return [x_gradient, scale_gradient, g_sum.sum_to_shape(bias.shape)]

        y = centred * gain + detach_operand(bias)
        return attach_backward(y, [x, scale, bias], propagate_gradient).transpose(*self._order)

    def _to_storage_order(self, parameter: SymbolicTensor) -> SymbolicTensor:
        inverse_order = invert_permutation(self._order)
        return parameter.reshape_to_rank(self._base.rank).transpose(*inverse_order)


def compute_batch_moments(call: OperatorCall) -> NormalisationMoments:
    """Compute the per-channel moments of a BatchNormalization's input."""
    return NormalisationMoments(call[0], [0, *range(2, call[0].rank)])


def normalise_channels(call: OperatorCall, moments: NormalisationMoments) -> SymbolicTensor:
    """Apply a BatchNormalization with the batch's `moments` instead of its running statistics."""
    scale = _reshape_per_channel(call[1], call[0].rank)
    bias = _reshape_per_channel(call[2], call[0].rank)
    return moments.normalise_input(scale, bias, _get_epsilon(call))


def _reshape_per_channel(vector: SymbolicTensor, rank: int) -> SymbolicTensor:
    """Reshape `vector` to broadcast along axis 1 of a tensor with `rank` axes."""
    return vector.reshape(-1, *(1,) * (rank - 2))


def _get_epsilon(call: OperatorCall) -> float:
    return float(call.get_attribute("epsilon", 1e-5))


def _trace_batch_norm(call: OperatorCall) -> SymbolicTensor:
    """Normalise with the mean and variance that are inputs of the operator."""
    x, scale, bias, mean, variance = (call[index] for index in range(5))
    gain = scale / apply_unary("Sqrt", variance + _get_epsilon(call), lambda g, x, y: g / (y + y))
    scaled = x * _reshape_per_channel(gain, x.rank)
    return scaled + _reshape_per_channel(bias - mean * gain, x.rank)


def _trace_layer_norm(call: OperatorCall) -> SymbolicTensor:
    moments = NormalisationMoments(call[0], range(call.get_axis(-1), call[0].rank))
    return moments.normalise_input(call[1], call.get_optional_input(2), _get_epsilon(call))


def _trace_local_response_norm(call: OperatorCall) -> SymbolicTensor:
    x = call[0]
    size = call.get_attribute("size")
    alpha = call.get_attribute("alpha", 1e-4)
    beta = call.get_attribute("beta", 0.75)
    squares = pad(x * x, {1: ((size - 1) // 2, size // 2)})
    shifted_squares = [split(squares, 1, [start, x.shape[1]])[1] for start in range(size)]
    square_sum = sum(shifted_squares[1:], shifted_squares[0])
    base = square_sum * (alpha / size) + call.get_attribute("bias", 1.0)
    return x * apply_binary("Pow", base, -beta, lambda g, a, b, y: (g * b * y / a, g))


@dataclass(frozen=True)
class _FusedGroupNorm:
    """A group normalisation into which `fold_into_norm` can merge a following Mul or Add."""

    moments: NormalisationMoments
    storage_shape: Shape
    order: Shape  # the permutation from storage order to (batch, channels, ...)
    epsilon: float
    group_count: int
    # Each has the shape (groups, 1) or (groups, channels per group).
    scale: SymbolicTensor | None
    bias: SymbolicTensor | None

    def emit_output(self) -> SymbolicTensor:
        """Return the normalised tensor, which refers to this object as its `origin_data`."""
        trailing_ones = (1,) * (len(self.order) - self.order[1] - 1)
        scale = self.scale.reshape(*self.scale.shape, *trailing_ones) if self.scale else None
        bias = self.bias.reshape(*self.bias.shape, *trailing_ones) if self.bias else None
        y = self.moments.normalise_input(scale, bias, self.epsilon).reshape(*self.storage_shape)
        return attach_backward(y, [y], lambda g: [g], "norm", self).transpose(*self.order)


def _trace_instance_norm(call: OperatorCall) -> SymbolicTensor:
    x = call[0]
    batch_size, group_count = x.shape[:2]
    if x.origin_op == "reshape":
        parent = x.parents[0]
        if parent.rank > 1 and parent.shape[0] == batch_size and parent.shape[1] % group_count == 0:
            x = parent  # the input of PyTorch's GroupNorm

    base, order = x.get_storage()
    batch_axis, group_axis = order[:2]
    grouped = base.reshape(*base.shape[:group_axis], group_count, -1, *base.shape[group_axis + 1 :])
    if batch_axis > group_axis:
        batch_axis += 1  # the channel axis before it is split in two
    reduced_axes = [axis for axis in range(grouped.rank) if axis not in (batch_axis, group_axis)]
    norm = _FusedGroupNorm(
        moments=NormalisationMoments(grouped, reduced_axes),
        storage_shape=base.shape,
        order=order,
        epsilon=_get_epsilon(call),
        group_count=group_count,
        scale=None if _is_filled_with(call[1], 1) else call[1].reshape(group_count, -1),
        bias=None if _is_filled_with(call[2], 0) else call[2].reshape(group_count, -1),
    )
    return norm.emit_output().reshape(*call.output_shape)


def _is_filled_with(x: SymbolicTensor, value: int) -> bool:
    return x.value is not None and bool((x.value == value).all())


def fold_into_norm(call: OperatorCall) -> SymbolicTensor | None:
    """Merge a per-channel Mul or Add into the group norm directly before it, if there is one."""
    x, operand = call[0], call[1]
    base, order = x.get_storage()
    if base.origin_op != "norm" or base.origin_data.order != order or call.output_shape != x.shape:
        return None
    if operand.get_shape_at_rank(x.rank) != (1, x.shape[1], *(1,) * (x.rank - 2)):
        return None
    norm: _FusedGroupNorm = base.origin_data
    operand = operand.reshape(norm.group_count, -1)
    if call.op_type == "Add":
        return replace(norm, bias=norm.bias + operand if norm.bias else operand).emit_output()
    scale = norm.scale * operand if norm.scale else operand
    bias = norm.bias * operand if norm.bias else None
    return replace(norm, scale=scale, bias=bias).emit_output()


RULES: dict[str, GradientRule] = {
    "BatchNormalization": _trace_batch_norm,
    "InstanceNormalization": _trace_instance_norm,
    "LayerNormalization": _trace_layer_norm,
    "LRN": _trace_local_response_norm,
}
