"""Gradient rules for reductions and softmax."""

from collections.abc import Callable, Sequence

from opl.trainers.engines.rules.call import GradientRule, OperatorCall
from opl.trainers.engines.symbolic.functions import apply_unary, compute_comparison_mask
from opl.trainers.engines.symbolic.operand import apply_operator
from opl.trainers.engines.symbolic.tensor import (
    SymbolicTensor,
    apply_elementwise,
    attach_backward,
    detach_operand,
)


def attach_extremum_gradient(
    x: SymbolicTensor, extremum: SymbolicTensor, axes: Sequence[int]
) -> SymbolicTensor:
    """Make `extremum`, the maximum or minimum of `x` over `axes`, differentiable.

    Tied values share the gradient equally.
    """
    reduced_shape = [1 if axis in axes else length for axis, length in enumerate(x.shape)]

    def propagate_gradient(g: SymbolicTensor) -> list[SymbolicTensor]:
        mask = compute_comparison_mask("Equal", x, extremum.reshape(*reduced_shape))
        return [mask * (g.reshape(*reduced_shape) / mask.sum(axes))]

    return attach_backward(extremum, [x], propagate_gradient)


def _create_reduction_rule(
    reduce_axes: Callable[[OperatorCall, Sequence[int]], SymbolicTensor],
) -> GradientRule:
    """Return a rule that calls `reduce_axes` with the operator's axes, made non-negative."""

    def trace_reduction(call: OperatorCall) -> SymbolicTensor:
        rank = call[0].rank
        axes = call.get_attribute("axes") or call.get_constant_input(1)  # an input from opset 18 on
        if not axes:
            axes = () if call.get_attribute("noop_with_empty_axes") else range(rank)
        return reduce_axes(call, [axis % rank for axis in axes]).reshape(*call.output_shape)

    return trace_reduction


def _reduce_extremum(call: OperatorCall, axes: Sequence[int]) -> SymbolicTensor:
    return attach_extremum_gradient(call[0], call.detached_outputs[0], axes)


def _reduce_sum_square(call: OperatorCall, axes: Sequence[int]) -> SymbolicTensor:
    return (call[0] * call[0]).sum(axes)


def _reduce_l2(call: OperatorCall, axes: Sequence[int]) -> SymbolicTensor:
    # The mask avoids a division by zero, so the gradient of a zero vector is zero.
    return apply_unary(
        "Sqrt",
        _reduce_sum_square(call, axes),
        lambda g, x, y: g / (y + y + compute_comparison_mask("Equal", y, 0)),
    )


def _trace_softmax(call: OperatorCall) -> SymbolicTensor:
    axis = call.get_axis(-1)
    y = detach_operand(apply_operator("Softmax", [call[0]], axis=axis))
    return attach_backward(y, [call[0]], lambda g: [y * (g - (g * y).sum([axis]))])


def _trace_log_softmax(call: OperatorCall) -> SymbolicTensor:
    axis = call.get_axis(-1)
    y = call.detached_outputs[0]
    return attach_backward(
        y, [call[0]], lambda g: [g - apply_elementwise("Exp", [y]) * g.sum([axis])]
    )


RULES: dict[str, GradientRule] = {
    "LogSoftmax": _trace_log_softmax,
    "ReduceL2": _create_reduction_rule(_reduce_l2),
    "ReduceMax": _create_reduction_rule(_reduce_extremum),
    "ReduceMean": _create_reduction_rule(lambda call, axes: call[0].mean(axes)),
    "ReduceMin": _create_reduction_rule(_reduce_extremum),
    "ReduceSum": _create_reduction_rule(lambda call, axes: call[0].sum(axes)),
    "ReduceSumSquare": _create_reduction_rule(_reduce_sum_square),
    "Softmax": _trace_softmax,
}
