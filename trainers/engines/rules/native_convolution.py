"""A gradient rule for Conv that keeps the operator, so that a GPU runs it with cuDNN.

The input's gradient is a ConvTranspose. Stock ONNX Runtime has no operator for the weight's
gradient, which therefore remains a matrix product.
"""

import math
from collections.abc import Sequence

from opl.trainers.engines.rules.call import GradientRule, OperatorCall
from opl.trainers.engines.rules.convolution import RULES as LOWERING_RULES
from opl.trainers.engines.rules.windows import WindowAxis, build_window_table, get_window_axes
from opl.trainers.engines.symbolic.functions import gather_by_table, matmul, transpose_matrix
from opl.trainers.engines.symbolic.operand import apply_operator
from opl.trainers.engines.symbolic.tensor import SymbolicTensor, attach_backward, detach_operand

# The axis that makes a one-dimensional convolution two-dimensional.
_UNIT_AXIS = WindowAxis(1, 1, kernel_size=1, stride=1, dilation=1, pad_before=0, pad_after=0)


def _trace_native_conv(call: OperatorCall) -> SymbolicTensor:
    x, weight = call[0], call[1]
    window_axes = get_window_axes(call, weight.shape[2:])
    group_count = call.get_attribute("group", 1)
    is_supported = len(window_axes) <= 2 and all(
        axis.pad_before == axis.pad_after for axis in window_axes
    )
    if not is_supported or x.shape[1] != weight.shape[1] * group_count:
        y = LOWERING_RULES["Conv"](call)
        assert isinstance(y, SymbolicTensor)
        return y

    axes = [_UNIT_AXIS, *window_axes][-2:]
    images = x.reshape(*x.shape[:2], *(axis.input_length for axis in axes))
    kernels = weight.reshape(*weight.shape[:2], *(axis.kernel_size for axis in axes))
    attributes = {
        "group": group_count,
        "strides": [axis.stride for axis in axes],
        "dilations": [axis.dilation for axis in axes],
        "pads": 2 * [axis.pad_before for axis in axes],
    }

    def propagate_gradient(g: SymbolicTensor) -> list[SymbolicTensor]:
        x_gradient = apply_operator(
            "ConvTranspose",
            [g, kernels],
            images.shape,
            output_padding=[_count_unread_inputs(axis) for axis in axes],
            **attributes,
        )
        weight_gradient = _compute_weight_gradient(images, g, axes, group_count)
        return [detach_operand(x_gradient), weight_gradient.reshape(*kernels.shape)]

    output_shape = (*call.output_shape[:2], *(axis.output_length for axis in axes))
    output = apply_operator("Conv", [images, kernels], output_shape, **attributes)
    y = attach_backward(output, [images, kernels], propagate_gradient).reshape(*call.output_shape)
    bias = call.get_optional_input(2)
    return y + bias.reshape(-1, *(1,) * len(window_axes)) if bias else y


def _count_unread_inputs(axis: WindowAxis) -> int:
    """Return how many positions of the padded input lie beyond the last window."""
    read_length = (axis.output_length - 1) * axis.stride + (axis.kernel_size - 1) * axis.dilation
    return axis.input_length + 2 * axis.pad_before - read_length - 1


def _compute_weight_gradient(
    images: SymbolicTensor, g: SymbolicTensor, axes: Sequence[WindowAxis], group_count: int
) -> SymbolicTensor:
    """Multiply `g` by the windows of `images`, and sum over samples and pixels."""
    batch_size, channel_count = images.shape[:2]
    filters_per_group = g.shape[1] // group_count
    pixel_count = math.prod(g.shape[2:])
    table = build_window_table(axes)
    planes = detach_operand(images).reshape(batch_size, channel_count, -1)
    g = detach_operand(g).reshape(batch_size, group_count, filters_per_group, pixel_count)
    if pixel_count >= filters_per_group:
        # One product for each sample needs no transpose, and divides a long sum among the cores.
        windows = gather_by_table(planes, table, 2).reshape(
            batch_size, group_count, -1, pixel_count
        )
        return matmul(g, transpose_matrix(windows)).sum([0])
    # On a small feature map, the samples' separate products would be larger than the windows.
    windows = gather_by_table(planes.transpose(1, 2, 0), table, 1)
    windows = windows.reshape(group_count, -1, pixel_count * batch_size)
    g = g.transpose(1, 2, 3, 0).reshape(group_count, filters_per_group, -1)
    return matmul(g, transpose_matrix(windows))


RULES: dict[str, GradientRule] = {"Conv": _trace_native_conv}
