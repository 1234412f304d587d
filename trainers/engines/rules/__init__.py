"""The table of gradient rules, each of which restates an ONNX operator in differentiable terms.

In gradient formulas, `x`, `a` and `b` are inputs, `y` is the output, `g` is the gradient of `y`.
"""

from opl.trainers.engines.rules import (
    convolution,
    dense,
    elementwise,
    native_convolution,
    normalisation,
    pooling,
    reductions,
    shapes,
)
from opl.trainers.engines.rules.call import GradientRule

RULES: dict[str, GradientRule] = {
    **convolution.RULES,
    **dense.RULES,
    **elementwise.RULES,
    **normalisation.RULES,
    **pooling.RULES,
    **reductions.RULES,
    **shapes.RULES,
}
NATIVE_CONVOLUTION_RULES = RULES | native_convolution.RULES

# The operators that may be between a trained weight and the features. Those whose outputs are
# not floating-point, such as Shape, Equal or ArgMax, may be anywhere and need no rule.
DIFFERENTIABLE_OP_TYPES: frozenset[str] = frozenset(RULES)
