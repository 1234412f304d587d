"""Gradient rules for activations and elementwise arithmetic."""

import functools
import math
from collections.abc import Callable
from operator import add, sub, truediv

from opl.trainers.engines.rules.call import GradientRule, OperatorCall
from opl.trainers.engines.rules.normalisation import fold_into_norm
from opl.trainers.engines.symbolic.functions import (
    UnaryGradientFunction,
    apply_unary,
    compute_comparison_mask,
    compute_positive_mask,
    maximum,
    relu,
    to_float32,
)
from opl.trainers.engines.symbolic.operand import FLOAT32
from opl.trainers.engines.symbolic.tensor import (
    SymbolicTensor,
    apply_binary,
    apply_elementwise,
    attach_backward,
    create_constant,
)

# ONNX's defaults.
_SELU_ALPHA = 1.6732632
_SELU_GAMMA = 1.0507010

_UNARY_GRADIENTS: dict[str, UnaryGradientFunction] = {
    "Abs": lambda g, x, y: g * apply_elementwise("Sign", [x]),
    "Cos": lambda g, x, y: -g * apply_elementwise("Sin", [x]),
    "Erf": lambda g, x, y: g * apply_elementwise("Exp", [-(x * x)]) * (2 / math.sqrt(math.pi)),
    "Exp": lambda g, x, y: g * y,
    "Log": lambda g, x, y: g / x,
    "Neg": lambda g, x, y: -g,
    "Reciprocal": lambda g, x, y: -g * y * y,
    "Sigmoid": lambda g, x, y: g * y * (1 - y),
    "Sin": lambda g, x, y: g * apply_elementwise("Cos", [x]),
    "Softplus": lambda g, x, y: g * apply_elementwise("Sigmoid", [x]),
    "Softsign": lambda g, x, y: g * _compute_square(1 - apply_elementwise("Abs", [y])),
    "Sqrt": lambda g, x, y: g / (y + y),
    "Tanh": lambda g, x, y: g * (1 - y * y),
}


def _compute_square(x: SymbolicTensor) -> SymbolicTensor:
    return x * x


def _compute_minimum(a: SymbolicTensor, b: SymbolicTensor) -> SymbolicTensor:
    return -maximum(-a, -b)


def _compute_interval_mask(
    x: SymbolicTensor, low: SymbolicTensor | float, high: SymbolicTensor | float
) -> SymbolicTensor:
    """Return 1.0 where `low` < `x` < `high`, otherwise 0.0."""
    comparisons = [apply_binary("Greater", x, low), apply_binary("Less", x, high)]
    return to_float32(apply_elementwise("And", comparisons))


def _apply_hard_sigmoid(x: SymbolicTensor, alpha: float, beta: float) -> SymbolicTensor:
    return apply_unary(
        "HardSigmoid",
        x,
        lambda g, x, y: g * _compute_interval_mask(y, 0, 1) * alpha,
        alpha=alpha,
        beta=beta,
    )


def _apply_elu(x: SymbolicTensor, alpha: float) -> SymbolicTensor:
    def compute_input_gradient(
        g: SymbolicTensor, x: SymbolicTensor, y: SymbolicTensor
    ) -> SymbolicTensor:
        positive_mask = compute_positive_mask(x)
        return g * (positive_mask + (1 - positive_mask) * (y + alpha))

    return apply_unary("Elu", x, compute_input_gradient, alpha=alpha)


def _trace_unary(call: OperatorCall) -> SymbolicTensor:
    return apply_unary(call.op_type, call[0], _UNARY_GRADIENTS[call.op_type])


def _trace_cast(call: OperatorCall) -> SymbolicTensor:
    y = call.detached_outputs[0]
    if y.dtype != FLOAT32:
        raise call.create_no_gradient_error(f"to {y.dtype}, only to {FLOAT32}")
    return call[0] if call[0].dtype == FLOAT32 else y


def _trace_celu(call: OperatorCall) -> SymbolicTensor:
    alpha: float = call.get_attribute("alpha", 1.0)
    return _apply_elu(call[0] / alpha, 1.0) * alpha


def _trace_clip(call: OperatorCall) -> SymbolicTensor:
    low = call.get_optional_input(1) or create_constant(-math.inf)
    high = call.get_optional_input(2) or create_constant(math.inf)
    if low.requires_gradient or high.requires_gradient:
        return _compute_minimum(maximum(call[0], low), high)
    return apply_unary(
        "Clip", call[0], lambda g, x, y: g * _compute_interval_mask(y, low, high), low, high
    )


def _trace_dropout(call: OperatorCall) -> SymbolicTensor:
    is_training = call.get_constant_input(2, False)
    if not is_training:
        return call[0]
    ratio: float = call.get_constant_input(1, 0.5)
    base, order = call[0].get_storage()
    noise = apply_elementwise("RandomUniformLike", [base])
    mask = compute_comparison_mask("GreaterOrEqual", noise, ratio)
    return (base * (mask / (1 - ratio))).transpose(*order)


def _trace_hard_sigmoid(call: OperatorCall) -> SymbolicTensor:
    return _apply_hard_sigmoid(
        call[0], call.get_attribute("alpha", 0.2), call.get_attribute("beta", 0.5)
    )


def _trace_leaky_relu(call: OperatorCall) -> SymbolicTensor:
    alpha = call.get_attribute("alpha", 0.01)
    return apply_unary(
        "LeakyRelu",
        call[0],
        lambda g, x, y: g * (compute_positive_mask(x) * (1 - alpha) + alpha),
        alpha=alpha,
    )


def _trace_pow(call: OperatorCall) -> SymbolicTensor:
    def compute_input_gradients(
        g: SymbolicTensor, base: SymbolicTensor, exponent: SymbolicTensor, y: SymbolicTensor
    ) -> tuple[SymbolicTensor, SymbolicTensor]:
        base_gradient = g * exponent * apply_elementwise("Pow", [base, exponent - 1])
        exponent_gradient = g * y * apply_elementwise("Log", [base])
        return base_gradient, exponent_gradient

    base, exponent = call[0], call[1]
    if exponent.value is not None and exponent.shape == () and exponent.value == 2:
        return _compute_square(base)
    if exponent.dtype != FLOAT32:
        exponent = to_float32(exponent)
    return apply_binary("Pow", base, exponent, compute_input_gradients)


def _trace_selu(call: OperatorCall) -> SymbolicTensor:
    gamma: float = call.get_attribute("gamma", _SELU_GAMMA)
    return _apply_elu(call[0], call.get_attribute("alpha", _SELU_ALPHA)) * gamma


def _trace_where(call: OperatorCall) -> SymbolicTensor:
    condition, a, b = call[0], call[1], call[2]

    def propagate_gradient(g: SymbolicTensor) -> list[SymbolicTensor]:
        a_gradient = g * to_float32(condition)
        return [a_gradient.sum_to_shape(a.shape), (g - a_gradient).sum_to_shape(b.shape)]

    # The forward pass uses Where and not a product, since the unselected input is often infinite.
    return attach_backward(call.detached_outputs[0], [a, b], propagate_gradient)


def _create_variadic_rule(
    combine: Callable[[SymbolicTensor, SymbolicTensor], SymbolicTensor],
) -> Callable[[OperatorCall], SymbolicTensor]:
    """Return a rule that reduces an operator's inputs with `combine`, from left to right."""
    return lambda call: functools.reduce(combine, filter(None, call.inputs))


_trace_sum = _create_variadic_rule(add)

RULES: dict[str, GradientRule] = {
    **dict.fromkeys(_UNARY_GRADIENTS, _trace_unary),
    "Add": lambda call: fold_into_norm(call) or call[0] + call[1],
    "Cast": _trace_cast,
    "CastLike": _trace_cast,
    "Celu": _trace_celu,
    "Clip": _trace_clip,
    "Div": _create_variadic_rule(truediv),
    "Dropout": _trace_dropout,
    "Elu": lambda call: _apply_elu(call[0], call.get_attribute("alpha", 1.0)),
    "HardSigmoid": _trace_hard_sigmoid,
    "HardSwish": lambda call: call[0] * _apply_hard_sigmoid(call[0], 1 / 6, 0.5),
    "Identity": lambda call: call[0],
    "LeakyRelu": _trace_leaky_relu,
    "Max": _create_variadic_rule(maximum),
    "Mean": lambda call: _trace_sum(call) / len(call.inputs),
    "Min": _create_variadic_rule(_compute_minimum),
    "Mul": lambda call: fold_into_norm(call) or call[0] * call[1],
    "Pow": _trace_pow,
    "PRelu": lambda call: relu(call[0]) - relu(-call[0]) * call[1],
    "Relu": lambda call: relu(call[0]),
    "Selu": _trace_selu,
    "Sub": _create_variadic_rule(sub),
    "Sum": _trace_sum,
    "Where": _trace_where,
}
