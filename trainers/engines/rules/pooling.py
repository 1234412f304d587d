"""Gradient rules for max and average pooling."""

import functools

import numpy as np

from opl.trainers.core.model import Array
from opl.trainers.engines.rules.call import GradientRule, OperatorCall
from opl.trainers.engines.rules.reductions import attach_extremum_gradient
from opl.trainers.engines.rules.windows import (
    WindowAxis,
    build_window_table,
    from_pixel_major,
    get_window_axes,
    to_pixel_major,
)
from opl.trainers.engines.symbolic.functions import (
    concat,
    gather_by_table,
    maximum,
    relu,
    split_detached,
)
from opl.trainers.engines.symbolic.kernels import PADDING_INDEX
from opl.trainers.engines.symbolic.operand import Shape
from opl.trainers.engines.symbolic.tensor import (
    SymbolicTensor,
    attach_backward,
    compute_gradients,
    create_constant,
)


def _trace_max_pool(call: OperatorCall) -> SymbolicTensor:
    table = build_window_table(get_window_axes(call, call.get_attribute("kernel_shape")))
    # A tap on the padding reads another pixel of its window, which cannot change the maximum.
    table = np.where(table == PADDING_INDEX, table.max(axis=0), table)
    return _compute_window_maxima(call[0], table, call.output_shape)


def _compute_window_maxima(x: SymbolicTensor, table: Array, output_shape: Shape) -> SymbolicTensor:
    # A ReLU or a bias gives the same result after the pooling, on a fraction of the values.
    base, order = x.get_storage()
    if base.origin_op == "Relu":
        return relu(_compute_window_maxima(base.parents[0].transpose(*order), table, output_shape))
    if base.origin_op == "Add":
        unbiased, bias = (term.reshape_to_rank(x.rank).transpose(*order) for term in base.parents)
        if unbiased.shape == x.shape and set(bias.shape[2:]) == {1}:
            return _compute_window_maxima(unbiased, table, output_shape) + bias

    tap_count, window_count = table.shape
    windows = gather_by_table(to_pixel_major(x), table)
    taps = split_detached(windows, 0, [window_count] * tap_count)
    for tap in taps:
        tap.requires_gradient = True
    maxima = functools.reduce(maximum, taps)
    y = attach_backward(
        maxima, [windows], lambda g: [concat(compute_gradients(maxima, g, taps), 0)]
    )
    return from_pixel_major(y, output_shape)


def _trace_average_pool(call: OperatorCall) -> SymbolicTensor:
    window_axes = get_window_axes(call, call.get_attribute("kernel_shape"))
    table = build_window_table(window_axes)
    should_count_padding = bool(call.get_attribute("count_include_pad"))
    tap_counts = [_count_averaged_taps(axis, should_count_padding) for axis in window_axes]
    factors = 1 / functools.reduce(np.multiply.outer, tap_counts).reshape(-1, 1)
    total = gather_by_table(to_pixel_major(call[0]), table).reshape(*table.shape, -1).sum([0])
    return from_pixel_major(total * create_constant(factors), call.output_shape)


def _count_averaged_taps(axis: WindowAxis, should_count_padding: bool) -> Array:
    """Return, for each output position along `axis`, how many taps its average includes."""
    start = -axis.pad_before if should_count_padding else 0
    stop = axis.input_length + axis.pad_after if should_count_padding else axis.input_length
    indices = axis.compute_input_indices()
    tap_counts: Array = ((indices >= start) & (indices < stop)).sum(axis=0)
    return tap_counts


def _trace_global_max_pool(call: OperatorCall) -> SymbolicTensor:
    return attach_extremum_gradient(call[0], call.detached_outputs[0], range(2, call[0].rank))


RULES: dict[str, GradientRule] = {
    "AveragePool": _trace_average_pool,
    "GlobalAveragePool": lambda call: call[0].mean(range(2, call[0].rank)),
    "GlobalMaxPool": _trace_global_max_pool,
    "MaxPool": _trace_max_pool,
}
