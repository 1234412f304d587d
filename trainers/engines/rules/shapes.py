"""Gradient rules for operators that only move values: reshapes, slices, padding and embeddings."""

import math

import numpy as np

from opl.trainers.engines.rules.call import GradientRule, OperatorCall
from opl.trainers.engines.symbolic.functions import concat, gather_by_table, pad, split
from opl.trainers.engines.symbolic.operand import apply_operator
from opl.trainers.engines.symbolic.tensor import (
    SymbolicTensor,
    attach_backward,
    create_constant,
    detach_operand,
)


def _trace_concat(call: OperatorCall) -> SymbolicTensor:
    return concat([part for part in call.inputs if part and part.size], call.get_axis(0))


def _trace_gather(call: OperatorCall) -> SymbolicTensor:
    x, indices = call[0], call[1]
    axis = call.get_axis(0)
    length = x.shape[axis]
    if indices.value is not None:
        return gather_by_table(x, indices.value % length, axis).reshape(*call.output_shape)

    def propagate_gradient(g: SymbolicTensor) -> list[SymbolicTensor]:
        outer_size = math.prod(x.shape[:axis])
        inner_size = math.prod(x.shape[axis + 1 :])
        update_shape = (outer_size, indices.size, inner_size)
        zeros = create_constant(0.0).expand(outer_size, length, inner_size)
        update_indices = indices.reshape(1, -1, 1).expand(*update_shape)
        updates = g.reshape(*update_shape)
        # ScatterElements adds repeated indices sequentially, where ScatterND's threads would race.
        x_gradient = apply_operator(
            "ScatterElements", [zeros, update_indices, updates], axis=1, reduction="add"
        )
        return [detach_operand(x_gradient).reshape(*x.shape)]

    return attach_backward(call.detached_outputs[0], [x], propagate_gradient)


def _trace_pad(call: OperatorCall) -> SymbolicTensor:
    x = call[0]
    pads = call.get_constant_input(1)
    mode = call.get_attribute("mode", b"constant").decode()
    axes = call.get_constant_input(3, range(x.rank))
    pad_widths = {axis: (pads[index], pads[index + len(axes)]) for index, axis in enumerate(axes)}
    if mode == "constant":
        y = pad(x, pad_widths)
        fill_value = call.get_optional_input(2)
        if fill_value is None or (fill_value.value is not None and not fill_value.value.any()):
            return y
        padding_mask = 1 - pad(create_constant(1.0).expand(*x.shape), pad_widths)
        return y + padding_mask * fill_value
    for axis, (before, after) in pad_widths.items():
        cropped_indices = np.arange(max(-before, 0), x.shape[axis] + min(after, 0))
        table = np.pad(cropped_indices, (max(before, 0), max(after, 0)), mode)
        x = gather_by_table(x, table, axis)
    return x


def _trace_reshape(call: OperatorCall) -> SymbolicTensor:
    return call[0].reshape(*call.output_shape)


def _trace_slice(call: OperatorCall) -> SymbolicTensor:
    x = call[0]
    starts = call.get_constant_input(1)
    stops = call.get_constant_input(2)
    axes = call.get_constant_input(3, range(len(starts)))
    steps = call.get_constant_input(4, [1] * len(starts))
    for axis, start, stop, step in zip(axes, starts, stops, steps, strict=True):
        indices = range(x.shape[axis])[start:stop:step]
        if step == 1:
            x = pad(x, {axis: (-indices.start, indices.stop - x.shape[axis])})
        else:
            x = gather_by_table(x, np.array(indices), axis)
    return x


def _trace_split(call: OperatorCall) -> list[SymbolicTensor]:
    axis = call.get_axis(0)
    return split(call[0], axis, [output.shape[axis] for output in call.detached_outputs])


def _trace_tile(call: OperatorCall) -> SymbolicTensor:
    """Restate Tile as a broadcast along a new axis before each axis of the input."""
    x = call[0]
    interleaved_shape: list[int] = []
    expanded_shape: list[int] = []
    for repeat_count, length in zip(call.get_constant_input(1), x.shape, strict=True):
        interleaved_shape += (1, length)
        expanded_shape += (repeat_count, length)
    return x.reshape(*interleaved_shape).expand(*expanded_shape).reshape(*call.output_shape)


def _trace_transpose(call: OperatorCall) -> SymbolicTensor:
    return call[0].transpose(*call.get_attribute("perm", reversed(range(call[0].rank))))


RULES: dict[str, GradientRule] = {
    "Concat": _trace_concat,
    "Expand": lambda call: call[0].expand(*call.output_shape),
    "Flatten": _trace_reshape,
    "Gather": _trace_gather,
    "Pad": _trace_pad,
    "Reshape": _trace_reshape,
    "Slice": _trace_slice,
    "Split": _trace_split,
    "Squeeze": _trace_reshape,
    "Tile": _trace_tile,
    "Transpose": _trace_transpose,
    "Unsqueeze": _trace_reshape,
}
