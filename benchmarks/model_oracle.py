"""Reference gradients from PyTorch's autograd, which runs a trunk's ONNX graph in float64.

The operators' keyword parameters are named after the ONNX attributes that they receive.
"""

import functools
import math

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch.nn import functional

from opl.trainers.core.model import FEATURES_NAME, HEAD_BIAS, HEAD_WEIGHT


def _to_tensor(array):
    return torch.tensor(array.astype(np.float64 if array.dtype.kind == "f" else array.dtype))


def _pad_for_kernel(x, kernel_shape, attributes, fill_value=0.0):
    """Pad `x` as the `pads` or `auto_pad` attribute of a convolution or pooling node specifies."""
    rank = len(kernel_shape)
    pads = attributes.get("pads", [0] * 2 * rank)
    if attributes.get("auto_pad") == b"SAME_UPPER":
        strides = attributes.get("strides", [1] * rank)
        totals = [
            max((math.ceil(size / stride) - 1) * stride + kernel_size - size, 0)
            for size, kernel_size, stride in zip(x.shape[2:], kernel_shape, strides, strict=True)
        ]
        pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
    return _apply_pad(x, pads, fill_value)


def _apply_pad(x, pads, fill_value=0.0):
    # ONNX lists all starts, then all ends. PyTorch lists (start, end) pairs from the last axis.
    rank = len(pads) // 2
    widths = [int(pads[axis + offset]) for axis in reversed(range(rank)) for offset in (0, rank)]
    return functional.pad(x, widths, value=float(fill_value))


def _apply_conv(x, weight, bias=None, **attributes):
    convolve = getattr(functional, f"conv{x.ndim - 2}d")
    x = _pad_for_kernel(x, weight.shape[2:], attributes)
    return convolve(
        x,
        weight,
        bias,
        attributes.get("strides", 1),
        0,
        attributes.get("dilations", 1),
        attributes.get("group", 1),
    )


def _apply_pool(kind, fill_value, x, kernel_shape, **attributes):
    reduce = getattr(functional, f"{kind}_pool{x.ndim - 2}d")
    x = _pad_for_kernel(x, kernel_shape, attributes, fill_value)
    return reduce(
        x, kernel_shape, attributes.get("strides", 1), ceil_mode=bool(attributes.get("ceil_mode"))
    )


def _apply_gemm(x, weight, bias=0, alpha=1, beta=1, transA=0, transB=0):
    return alpha * (x.T if transA else x) @ (weight.T if transB else weight) + beta * bias


def _apply_reshape(x, shape, allowzero=0):
    return x.reshape([size or x.shape[axis] for axis, size in enumerate(shape.tolist())])


def _apply_slice(x, starts, ends, axes=None, steps=None):
    slices = [slice(None)] * x.ndim
    for index, axis in enumerate(range(len(starts)) if axes is None else axes):
        step = 1 if steps is None else int(steps[index])
        slices[axis] = slice(int(starts[index]), int(ends[index]), step)
    return x[tuple(slices)]


def _apply_gather(x, indices, axis=0):
    return x[(slice(None),) * (axis % x.ndim) + (indices,)]


def _apply_layer_norm(x, scale, bias=None, axis=-1, epsilon=1e-5, stash_type=1):
    return functional.layer_norm(x, x.shape[axis:], scale, bias, epsilon)


def _apply_batch_norm(x, scale, bias, mean, variance, epsilon=1e-5, momentum=0.9):
    return functional.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


def _apply_unsqueeze(x, axes):
    return x.reshape(np.expand_dims(np.empty(x.shape, bool), axes.tolist()).shape)


def _create_constant_of_shape(shape, value):
    return _to_tensor(numpy_helper.to_array(value))[0].expand(shape.tolist())


_OPERATORS = {
    **{name: getattr(torch, name.lower()) for name in ("Add", "Sub", "Mul", "Neg", "Pow", "Erf")},
    **{name: getattr(torch, name.lower()) for name in ("Sqrt", "Reciprocal", "MatMul", "Where")},
    **{name: getattr(torch, name.lower()) for name in ("Relu", "Sigmoid", "Tanh")},
    "AveragePool": functools.partial(_apply_pool, "avg", 0),
    "BatchNormalization": _apply_batch_norm,
    "Cast": lambda x, to: x.double() if to == onnx.TensorProto.FLOAT else x.long(),
    "Clip": lambda x, low, high: functional.hardtanh(x, float(low), float(high)),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "ConstantOfShape": _create_constant_of_shape,
    "Conv": _apply_conv,
    "Div": lambda a, b: a / b if a.is_floating_point() else a // b,
    "Elu": lambda x, alpha=1.0: functional.elu(x, alpha),
    "Equal": torch.eq,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape.tolist())),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gather": _apply_gather,
    "Gemm": _apply_gemm,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), keepdim=True),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clip(0, 1),
    "HardSwish": functional.hardswish,
    "InstanceNormalization": lambda x, scale, bias, epsilon=1e-5: functional.instance_norm(
        x, weight=scale, bias=bias, eps=epsilon
    ),
    "LayerNormalization": _apply_layer_norm,
    "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "Max": torch.maximum,
    "MaxPool": functools.partial(_apply_pool, "max", -math.inf),
    "Pad": lambda x, pads, fill_value=None, mode=b"constant": _apply_pad(x, pads, fill_value or 0),
    "ReduceMean": lambda x, axes, keepdims=1: x.mean(axes, keepdim=bool(keepdims)),
    "Reshape": _apply_reshape,
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end]),
    "Slice": _apply_slice,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Split": lambda x, sizes=None, axis=0: (
        x.chunk(2, axis) if sizes is None else x.split(sizes.tolist(), axis)
    ),
    "Squeeze": lambda x, axes: x.squeeze(axes.tolist()),
    "Transpose": lambda x, perm: x.permute(perm),
    "Unsqueeze": _apply_unsqueeze,
}


def compute_reference_gradients(model, trained_names, feeds, targets):
    """Return the gradient of the cross-entropy loss for each weight in `trained_names`.

    `feeds` maps tensor names to arrays: the graph's input, or the outputs of a frozen prefix.
    """
    graph = onnx.load_from_string(model.trunk.graph).graph
    constants = {proto.name: numpy_helper.to_array(proto) for proto in graph.initializer}
    values = {
        name: _to_tensor(array) for name, array in (constants | model.weights | feeds).items()
    }
    weights = [values[name].requires_grad_() for name in trained_names]
    producers = {name: node for node in graph.node for name in node.output}

    def evaluate_tensor(name):
        if name and name not in values:
            node = producers[name]
            attributes = {proto.name: helper.get_attribute_value(proto) for proto in node.attribute}
            inputs = [evaluate_tensor(input_name) for input_name in node.input]
            outputs = _OPERATORS[node.op_type](*inputs, **attributes)
            if not isinstance(outputs, tuple):
                outputs = (outputs,)
            values.update(zip(node.output, outputs, strict=True))
        return values.get(name)

    logits = evaluate_tensor(FEATURES_NAME) @ values[HEAD_WEIGHT].T + values[HEAD_BIAS]
    loss = functional.cross_entropy(logits, torch.tensor(targets))
    gradients = torch.autograd.grad(loss, weights)
    return {name: gradient.numpy() for name, gradient in zip(trained_names, gradients, strict=True)}
