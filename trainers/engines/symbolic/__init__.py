"""Tensors that record an ONNX graph as they are combined, and their differentiation.

In gradient formulas, `x`, `a` and `b` are inputs, `y` is the output, `g` is the gradient of `y`.
"""
